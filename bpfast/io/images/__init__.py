"""Readers for image files."""
