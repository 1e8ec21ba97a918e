"""Minimising an `Objective`. Every method is written once, over sums that any backend can supply.

`solve.solve` is the default solver, `newton.minimise` its loop, and `descent.descend` the paper's Algorithm 1.
"""
