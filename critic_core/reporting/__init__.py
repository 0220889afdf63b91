"""Reports and visualizations of a result."""
