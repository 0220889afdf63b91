"""Attention maps of the two condition images."""
