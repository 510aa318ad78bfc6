"""Python's numbers and text, where only run time knows them, and their way into PyTorch's calls."""
