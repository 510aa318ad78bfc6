"""NumPy in the middle of a model."""
