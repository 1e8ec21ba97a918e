"""Models from the compiled loop's results alone, for fits whose options need nothing more."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import backends
from .._design.terms import Terms
from .._estimate.compiled import SmallFits
from .._estimate.estimation import FULL_PRECISION
from .._families import BINOMIAL
from .._families.layout import Layout
from .._model.fitted import Fitted
from .._model.packing import PackedCovariance
from .._model.record import Record
from .._optimize.plan import compiled_rows, log
from .._options import Options
from ..backends.arrays import Array

if TYPE_CHECKING:
    from ..backends.numba_cpu.small_fits import Results


def needs_no_assembly(options: Options) -> bool:
    return options.is_plain and options.covariance_kind in ("classical", None) and options.missing != "indicate"


class Regular(NamedTuple):
    """Fits of the same terms. Each array has a row for each, and is in the caller's order and units."""

    terms: Terms
    classes: tuple[Any, ...]
    coefficients: Array
    roots: Array | None  # of the covariances
    results: Results

    @classmethod
    def of(
        cls, terms: Terms, classes: tuple[Any, ...], results: Results, fits: SmallFits, with_errors: bool
    ) -> Regular:
        both = results.thetas[:, :, None]
        both = np.concatenate([both, results.inverse_roots.swapaxes(1, 2)], axis=2) if with_errors else both.copy()
        both = fits.uncentred(both).take(terms.columns, axis=1)
        return cls(terms, classes, both[:, :, 0], both[:, :, 1:] if with_errors else None, results)

    def model(self, fit: int, record: Record, n_rows: int, log_constant: float = 0.0) -> Fitted:
        """The record gives the weight of each class."""
        results, coefficients = self.results, self.coefficients[fit]
        class_weights, size = np.array(record.class_weights), coefficients.size
        null_loss = BINOMIAL.constant_loss(BINOMIAL.null_intercept(class_weights), class_weights)
        packed = None if self.roots is None else PackedCovariance.of_root(size, np.arange(size), self.roots[fit].copy())
        return Fitted.of(
            BINOMIAL,
            Layout(self.terms, self.classes),
            coefficients,
            record,
            backend="numba",
            solver="auto",
            loss_history=results.histories[fit, : results.passes[fit]] / record.weight,
            n_rows=n_rows,
            loglik=log_constant - float(results.sums[fit, 0]),
            null_loglik=log_constant - null_loss,
            packed_covariance=packed,
        )


def small_array_fit(X: Any, roles: dict[str, Any], options: Options) -> Fitted | None:
    """A small array and labels of 0 and 1 on Numba, with none of the work that other input needs. Otherwise None.

    Bad input is never regular, so it too is left to the general path, which names the fault.
    """
    y = roles["y"]
    if not (type(X) is type(y) is np.ndarray and X.ndim == 2 and y.shape == X.shape[:1]):
        return None
    if not 0 < len(X) <= compiled_rows(options.family, backends.requested(options.backend), X.shape[1]):
        return None
    is_bare = not (options.reference or options.progress) and options.positive is None and needs_no_assembly(options)
    if not is_bare or sum(value is not None for value in roles.values()) > 1:
        return None
    if X.dtype.kind not in "biuf" or y.dtype.kind not in "biuf":
        return None
    events = int(np.count_nonzero(outcome := y == 1))
    if not 0 < events == np.count_nonzero(y) < y.size:
        return None
    backends.load("numba")
    with np.errstate(all="ignore"):
        fits, with_errors = SmallFits(X.T, outcome), options.covariance_kind is not None
        start = np.zeros((1, 1 + X.shape[1]))
        start[0, 0] = math.log(events / (y.size - events))
        results = fits.solve(start, FULL_PRECISION, with_errors, null_weights=np.array([float(y.size)]))
    if not results.passes[0]:
        return None
    log.debug("a small array: the compiled loop, as the fit is small and plain")
    classes = tuple(np.array([0, 1], y.dtype).tolist())
    record = Record(
        l1_ratio=float(options.l1_ratio),
        standardize=bool(options.standardize),
        missing=options.missing,
        covariance=options.covariance_kind,
        weight=float(y.size),
        class_weights=(float(y.size - events), float(events)),
        roles=(("y", None),),
    )
    return Regular.of(Terms(None, X.shape[1]), classes, results, fits, with_errors).model(0, record, y.size)
