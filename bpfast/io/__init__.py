"""File readers. Each library is imported only when a file of its format is read."""
