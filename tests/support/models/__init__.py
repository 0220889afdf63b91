"""Deterministic stand-ins for weights that tests cannot download. They verify a function, never image quality."""
