"""Follows Python while a model runs. Its hooks are in force during a recording alone."""
