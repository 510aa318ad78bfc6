"""Python numbers and text that only run time knows, and how they are passed to PyTorch."""
