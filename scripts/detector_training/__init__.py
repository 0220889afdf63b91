"""Synthetic data and training for the detector's networks. CONTRIBUTING.md has the commands."""
