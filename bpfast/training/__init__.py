"""Fitting one network: its options, configuration, training loop and checkpoint."""
