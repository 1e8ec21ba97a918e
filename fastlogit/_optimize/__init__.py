"""Minimising an `Objective`. Every method is written once, over sums that any backend can supply.

`solve.py` is the default solver, `plan.py` chooses its route, and `newton.py` is its loop. `descent.py` is the paper's
Algorithm 1.
"""
