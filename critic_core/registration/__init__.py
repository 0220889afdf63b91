"""Correspondence between the reference and the generated image."""
