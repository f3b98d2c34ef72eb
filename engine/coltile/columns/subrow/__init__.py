"""Choose rows, and copy them from many columns at once."""
