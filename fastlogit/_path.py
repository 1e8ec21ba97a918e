"""`fit_path`: fits along a sequence of penalties, each started from the last."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from ._design.prepare import prepare
from ._fit import Fitter
from ._model.model import Model
from ._options import require_count, split_arguments
from ._progress import Progress
from .backends.arrays import Array

# A ridge never reaches zero, so its path starts where this share of lasso would.
_LEAST_L1_RATIO = 1e-3
# The last penalty as a share of the first, as in glmnet. With more terms than rows it ends before the fit is perfect.
_DEPTH, _DEPTH_IF_WIDE = 1e-4, 1e-2
_NUDGE = 1 + 1e-12  # keeps rounding from letting a coefficient in at the very first penalty


@dataclass(frozen=True, eq=False)
class Path:
    alphas: Array  # (k,)
    coefs: Array  # (k, d)
    intercepts: Array  # (k,)
    terms: tuple[str, ...]
    models: tuple[Model, ...] = field(repr=False)


def fit_path(X: Any, y: Any, *, l1_ratio: float = 1.0, alphas: Any = 100, **fit_options: Any) -> Path:
    """Fit at each of ``alphas``, or at that many values from the least that zeroes every coefficient downwards."""
    if "alpha" in fit_options:
        raise ValueError("fit_path takes alphas, not alpha")
    roles, options = split_arguments({**fit_options, "alpha": 1.0, "l1_ratio": l1_ratio})
    chosen = None if isinstance(alphas, Integral) else _checked(alphas)
    if chosen is None:
        require_count("alphas", alphas)
    fitter = Fitter(prepare(X, {"y": y, **roles}, options), replace(options, progress=False))
    chosen = _grid(fitter, int(alphas)) if chosen is None else chosen
    models: dict[int, Model] = {}
    with Progress(options.progress, "fitting the path", "fits", chosen.size) as progress:
        for place, model in fitter.path(chosen):
            models[place] = model
            progress.advance()
    ordered = tuple(models[place] for place in range(chosen.size))
    coefs, intercepts = np.array([model.coef for model in ordered]), np.array([model.intercept for model in ordered])
    return Path(chosen, coefs, intercepts, ordered[0].terms, ordered)


def _checked(alphas: Any) -> Array:
    values = np.array(alphas)
    if (
        values.dtype.kind not in "iuf"
        or values.ndim != 1
        or not values.size
        or not (np.isfinite(values) & (values > 0)).all()
    ):
        raise ValueError(f"alphas must be a count, or a list of finite numbers above 0, not {alphas!r}")
    return values.astype(np.float64)


def _grid(fitter: Fitter, count: int) -> Array:
    """Evenly spaced in logarithm."""
    data = fitter.prepared.data
    largest = (fitter.least_zeroing_penalty() or 1.0) / max(fitter.options.l1_ratio, _LEAST_L1_RATIO) * _NUDGE
    return np.asarray(largest * np.geomspace(1, _DEPTH if data.totals.n_rows > data.width else _DEPTH_IF_WIDE, count))
