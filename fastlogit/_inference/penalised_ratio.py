"""The penalised likelihood ratio of two Firth fits (Heinze and Schemper 2002).

Both maxima are taken under the larger model's penalty. The two fits' own penalties are determinants of different
sizes, so their difference would change with the units of the columns.
"""

from __future__ import annotations

import numpy as np

from .._design.dataset import Dataset
from .._errors import ConvergenceError
from .._estimate.firth import Firth
from .._estimate.firth_search import local_maxima
from .._estimate.slice import minimise_within
from .._estimate.wide import narrowed
from .._model.fitted import Fitted
from .._optimize.state import Solution
from ..backends.arrays import Array
from ..backends.blas import serial_blas
from .nesting import nesting
from .profile import PRECISE


def penalised_ratio(smaller: Fitted, smaller_rows: Dataset, larger: Fitted, larger_rows: Dataset) -> float:
    """Twice the penalised log-likelihood that the larger model loses when it is confined to the smaller one."""
    with np.errstate(all="ignore"), serial_blas():
        inner, outer, through, across = nesting(smaller, smaller_rows, larger, larger_rows)
        firth = Firth(narrowed(outer))
        overall = _climb(firth, outer.from_raw(larger.scorer.theta), None)
        confined = _highest_within(firth, through + across @ inner.from_raw(smaller.scorer.theta), across)
        return 2 * (firth.evaluate(confined.x).value - firth.evaluate(overall.x).value)


def _highest_within(firth: Firth, start: Array, across: Array) -> Solution:
    """The penalised likelihood can have several maxima there, as it can overall."""
    first = _climb(firth, start, across)
    best = next(iter(local_maxima(firth, first, across)), first)
    return first if best is first else _climb(firth, best.x, across)


def _climb(firth: Firth, start: Array, across: Array | None) -> Solution:
    solution = minimise_within(firth, start, across, PRECISE)
    if solution.outcome == "gave up":
        raise ConvergenceError("the penalised likelihood's maximum could not be reached; use the Wald tests in anova()")
    return solution
