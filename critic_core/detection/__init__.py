"""Defect detection. See docs/detection.md."""
