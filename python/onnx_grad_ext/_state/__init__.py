"""What one call of a model passes on to the next. plan.py has the overview."""
