"""Cross-validation, and the searches that use it to choose a configuration."""
