"""Absorbed fixed effects: factors with so many levels that no square matrix of them can be formed."""
