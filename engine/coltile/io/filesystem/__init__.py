"""Paths and URLs, and the bytes behind them."""
