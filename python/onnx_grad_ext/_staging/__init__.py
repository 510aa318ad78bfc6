"""Turns Python's branches and loops into those of the graph."""
