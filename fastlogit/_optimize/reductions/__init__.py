"""Smaller or quicker problems that do most of the work of a large one. `plan.py` says which to take."""
