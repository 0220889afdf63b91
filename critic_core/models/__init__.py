"""Neural networks and their loaders."""
