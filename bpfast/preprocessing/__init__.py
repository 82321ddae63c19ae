"""Fitted transforms from a user's columns to a network's inputs."""
