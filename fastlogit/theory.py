"""The paper's mathematics: the sigmoid, its origin in two Gaussian classes, and the cost of Algorithm 1."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special

from ._design.terms import Terms
from ._families.binomial import BINOMIAL
from ._families.layout import Layout
from ._model.fitted import Fitted
from ._model.model import Model
from ._model.record import Record
from ._options import require_count, require_number

__all__ = ["cost", "gaussian_model", "logit", "sigmoid"]


def sigmoid(log_odds: Any) -> Any:
    """``1 / (1 + exp(-log_odds))``, without overflow."""
    return special.expit(log_odds)


def logit(probability: Any) -> Any:
    """The log-odds: the inverse of `sigmoid`."""
    if np.any(np.less(probability, 0) | np.greater(probability, 1)):
        raise ValueError("probability must lie from 0 to 1")
    return special.logit(probability)


def gaussian_model(mean0: Any, mean1: Any, covariance: Any, prior: float = 0.5) -> Model:
    """The exact posterior for two Gaussian classes that share a covariance. ``prior`` is the chance of class 1."""
    require_number("prior", prior, 0, 1, inclusive=False)
    mean0, mean1 = (np.atleast_1d(np.asarray(mean, np.float64)) for mean in (mean0, mean1))
    covariance = np.atleast_2d(np.asarray(covariance, np.float64))
    if mean0.ndim != 1 or mean1.shape != mean0.shape or covariance.shape != 2 * mean0.shape:
        shapes = f"{mean0.shape}, {mean1.shape} and {covariance.shape}"
        raise ValueError(f"mean0, mean1 and covariance must have shapes (d,), (d,) and (d, d), not {shapes}")
    if not math.isfinite(mean0.sum() + mean1.sum() + covariance.sum()):
        raise ValueError("mean0, mean1 and covariance must be finite")
    if not np.allclose(covariance, covariance.T, rtol=1e-8, atol=1e-12 * np.abs(covariance).max()):
        raise ValueError("covariance must be symmetric")
    try:
        coef = linalg.cho_solve(linalg.cho_factor(covariance), mean1 - mean0)
    except linalg.LinAlgError:
        raise ValueError("covariance must be positive definite") from None
    coefficients = np.r_[logit(prior) - coef @ (mean0 + mean1) / 2, coef]
    return Model(Fitted.of(BINOMIAL, Layout(Terms(None, coef.size), (0, 1)), coefficients, Record()))


class Cost(NamedTuple):
    flops: int
    memory: int  # bytes, in float64


def cost(n: int, d: int, epochs: int) -> Cost:
    """What Algorithm 1 needs for n rows and d columns: O(epochs * d * n) flops and O(d * n) memory."""
    for name, value, least in (("n", n, 1), ("d", d, 1), ("epochs", epochs, 0)):
        require_count(name, value, least)
    n, width = int(n), int(d) + 1
    # A multiply and an add a cell for the linear predictors, and again for the gradient; four operations a row
    # for the sigmoid and residual; two a coefficient for the step.
    flops = int(epochs) * (4 * n * width + 4 * n + 2 * width)
    return Cost(flops, 8 * (n * width + 2 * width))  # X and y; the coefficients and the gradient
