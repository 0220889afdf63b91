"""Text detection, recognition and line matching."""
