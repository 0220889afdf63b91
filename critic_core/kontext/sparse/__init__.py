"""Sparse sampling with a key-value cache (fast mode)."""
