"""Estimation: the optimum of a likelihood or its limit, with the checks for rank and separation."""
