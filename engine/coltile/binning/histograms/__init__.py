"""Rows and weights by code, and the drift between two such counts."""
