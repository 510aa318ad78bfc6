"""The Python objects that a model can reach: saving them, comparing them and putting them back."""
