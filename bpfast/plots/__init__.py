"""Plots of data, models and results, as matplotlib figures."""
