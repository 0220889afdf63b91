"""File, thread, cache, progress and validation utilities."""
