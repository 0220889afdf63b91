"""Align a patch and blend it into the generated image."""
