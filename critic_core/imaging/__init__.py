"""Boxes, transforms, filters, resampling and morphology."""
