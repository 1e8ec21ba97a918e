"""A lasso's step without a Hessian, after OWL-QN (Andrew and Gao 2007).

With the signs fixed the objective is smooth, so L-BFGS gives a step, and each coefficient is stopped at zero. But the
others' moves counted on its going further. The preconditioner says what harm that does, and so how far to go.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from ..backends.arrays import Array
from .lbfgs import Lbfgs
from .penalty import Penalty
from .preconditioner import MaskablePreconditioner

_MOST_SOLVES = 3  # each without the zeros that the last would have sent the wrong way
_HARMLESS = 0.1  # share of the step's gain
_MOST_LOST = 0.7  # of a step's slope, by stopping coefficients at zero; the rest keeps it going downhill
_TRIED_LENGTHS = 0.5 ** np.arange(8)
_MOST_HARMFUL = 8  # coefficients, at each of whose zeros the step may end


def change_within_orthant(
    x: Array, gradient: Array, penalty: Penalty, plain: MaskablePreconditioner, pairs: Lbfgs
) -> Array:
    slope = penalty.kkt_violation(gradient, x)
    signs = np.sign(np.where(x != 0, x, -slope)) * (penalty.l1 > 0)
    moving = (signs != 0) | (penalty.l1 == 0)
    for _ in range(_MOST_SOLVES):
        within = plain.within(moving)
        full = -pairs.within(moving).solve(slope, partial(_masked, within, moving), within.inverse_form)
        crossing = np.flatnonzero((x + full) * signs < 0)
        contrary = crossing[x[crossing] == 0]
        if not contrary.size or plain.form(contrary, full[None, contrary])[0] <= _HARMLESS * -(slope @ full):
            break
        moving[contrary] = False
    if not crossing.size:
        return full
    length = _best_length(x, full, slope, crossing, plain)
    change = length * full
    change[crossing] = np.where(-x[crossing] / full[crossing] <= length, -x[crossing], change[crossing])
    return change


def _masked(plain: MaskablePreconditioner, moving: Array, vector: Array) -> Array:
    return np.asarray(plain.solve(vector) * moving)


def _best_length(x: Array, full: Array, slope: Array, crossing: Array, plain: MaskablePreconditioner) -> float:
    """By the quadratic model whose minimum is the ``full`` step."""
    gain, x, move = -(slope @ full), x[crossing], full[crossing]
    zero_at, harm = -x / move, plain.diagonal[crossing] * (x + move) ** 2
    lengths = np.r_[_TRIED_LENGTHS, zero_at[np.argsort(-harm)[:_MOST_HARMFUL]], zero_at.min(where=x != 0, initial=1.0)]
    lengths = lengths[lengths > 0]
    cuts = np.where(zero_at < lengths[:, None], -x - lengths[:, None] * move, 0.0)
    lost = cuts @ slope[crossing]
    values = gain * lengths * (lengths / 2 - 1) + (1 - lengths) * lost + plain.form(crossing, cuts) / 2
    values[lost > _MOST_LOST * gain * lengths] = np.inf  # a step to the first zero loses nothing
    return float(lengths[values.argmin()])
