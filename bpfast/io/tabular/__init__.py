"""Readers of rows and columns. Each returns a `Table`."""
