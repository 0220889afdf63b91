"""Builds training triplets from product photos in the paper's nine steps. Every model is optional."""
