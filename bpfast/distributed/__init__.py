"""Partitioned data. All code that uses Dask is in this package."""
