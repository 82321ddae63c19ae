"""Validated arrays: features, targets and weights in the form that the kernels read."""
