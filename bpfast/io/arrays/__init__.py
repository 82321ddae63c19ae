"""Readers for files of named arrays."""
