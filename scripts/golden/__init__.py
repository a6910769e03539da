"""Tiny models with random weights, for the scripts that write test data."""
