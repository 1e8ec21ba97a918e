"""Families: each is a whole likelihood. See `family.py`."""

from .binomial import BINOMIAL
from .family import Family
from .multinomial import Multinomial

#: By the names that `fit` takes.
FAMILIES: dict[str, Family] = {family.name: family for family in (BINOMIAL, Multinomial())}

__all__ = ["BINOMIAL", "FAMILIES", "Family", "Multinomial"]
