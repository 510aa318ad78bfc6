"""Every hook into PyTorch, and every use of one of its private names.

Only the two in `entry` are permanent. The others are in force during an export alone.
"""
