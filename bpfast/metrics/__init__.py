"""Mergeable statistics, from which the reported metrics are computed."""
