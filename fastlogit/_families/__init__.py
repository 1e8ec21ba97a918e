"""Families: what the outcome is, and how its loss depends on the linear predictor."""

from .binomial import BINOMIAL, Binomial
from .family import Family

__all__ = ["BINOMIAL", "Binomial", "Family"]
