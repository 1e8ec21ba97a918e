"""Saying what separation does to the coefficients, and which choice of a reference made it worse."""

from __future__ import annotations

import numpy as np

from .._design.dataset import Dataset
from .._design.free import Free
from .._errors import advice, listing
from .._families.layout import Layout
from .._prepare import Prepared
from ..backends.arrays import Array

_MOST_SURELY_SETTLED = 100  # infinite coefficients. With more, the work allowed for their signs may run out


def lost_estimates(prepared: Prepared, free: Free, signs: Array, undetermined: tuple[str, ...]) -> list[str]:
    """``free`` holds the coefficients that are not aliased."""
    term, n_infinite = "unpenalised term" if any(prepared.multipliers or ()) else "term", int(np.count_nonzero(signs))
    sentence = f"No finite estimate exists for {prepared.layout.describe_infinite(free, signs, term)}."
    if not undetermined:
        return [sentence]
    if n_infinite > _MOST_SURELY_SETTLED:
        return [sentence, f"For {len(undetermined):,} of these, even the sign is undetermined, or could not be proved."]
    return [sentence, prepared.layout.describe_signs(undetermined, n_infinite)]


def poor_references(layout: Layout, tied: Dataset, levels: list[str], chooser: str) -> list[str]:
    """``levels`` are the reference levels that lack an outcome, and ``chooser`` is the option for them."""
    if not tied.totals.n_rows:  # where every row is separated, no other reference would do better
        return []
    sentences, cause = [], f"One cause is the reference level{'s' * (len(levels) > 1)}, {listing(levels)}"
    how = advice("level", f"with {chooser}")
    if levels:
        sentences += [f"{cause}{tied.family.words.other_level}, {how}."]
    if (reference := tied.family.reference) is not None and not tied.totals.class_weights[reference]:
        label, remedy = layout.classes[reference], advice("reference", f", so choose another with {chooser}")
        sentences += [f"The reference class, {label!r}, is told apart from all the others{remedy}."]
    return sentences
