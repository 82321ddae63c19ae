"""Per-example gradients, and the diagnostics of a model that are built on them."""
