"""Data sets, and the training sets and folds made from them."""
