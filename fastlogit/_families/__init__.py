"""Families: what the outcome is, and how its loss depends on the linear predictor."""

from .binomial import BINOMIAL
from .family import Family, ScalarFamily
from .multinomial import Multinomial

#: By the names that `fit` takes.
FAMILIES: dict[str, Family] = {family.name: family for family in (BINOMIAL, Multinomial())}

__all__ = ["BINOMIAL", "FAMILIES", "Family", "Multinomial", "ScalarFamily"]
