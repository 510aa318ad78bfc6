"""Sparse tensors, as their indices and values."""
