"""Numbered rows that can be read by span: those that have the data, and those that wrap a plan."""
