"""Compares the graph with the model, run with no hook, mode or stand-in."""
