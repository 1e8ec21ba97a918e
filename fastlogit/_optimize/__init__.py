"""Minimising a `Problem`. Every method is written once, over sums that any backend can supply.

`solve` is the default solver and `descend` the paper's Algorithm 1.
"""

from .descent import descend
from .problem import Goal, Meter, Point, Problem, Solution
from .strategy import solve, warm_up

__all__ = ["Goal", "Meter", "Point", "Problem", "Solution", "descend", "solve", "warm_up"]
