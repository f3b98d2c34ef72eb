"""Samples and folds."""
