"""Columns as one matrix, in row, column or tile order."""
