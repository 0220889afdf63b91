"""Generators of the example workflows, help pages and illustrations. `regenerate.py` runs them."""
