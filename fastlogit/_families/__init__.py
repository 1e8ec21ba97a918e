"""Families: what the outcome is, and how its loss depends on the linear predictor."""

from .binomial import BINOMIAL
from .family import Family

__all__ = ["BINOMIAL", "Family"]
