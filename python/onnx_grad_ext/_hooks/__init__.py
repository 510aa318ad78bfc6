"""Finds out what Python and PyTorch's tracer do not tell: from bytecode, and around bindings."""
