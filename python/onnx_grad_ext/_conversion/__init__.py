"""Rewrites the source of the model's functions, so that a recording sees what Python would hide."""
