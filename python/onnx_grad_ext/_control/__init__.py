"""Python's own control flow, where it depends on what only run time knows."""
