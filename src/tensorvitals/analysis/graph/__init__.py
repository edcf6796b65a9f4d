"""Groups and exports a model's traced graph."""
