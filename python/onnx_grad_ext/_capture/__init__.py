"""From a call of a model to a checked graph. search.py drives that."""
