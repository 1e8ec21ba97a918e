"""Models from the compiled loop's results alone, for fits whose options need nothing more."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import backends
from .._design.terms import Terms
from .._estimate.compiled import is_small, trusted
from .._estimate.estimation import FULL_PRECISION
from .._families import BINOMIAL
from .._families.layout import Layout
from .._model.fitted import Fitted
from .._model.packing import PackedCovariance
from .._model.record import Record
from .._options import Options
from ..backends.arrays import Array

if TYPE_CHECKING:
    from ..backends.numba_cpu.small_fits import Results


def is_plain(options: Options) -> bool:
    """Whether a fit is by maximum likelihood, with two classes, an intercept, and classical errors or none."""
    is_steered = options.alpha or options.firth or options.tol is not None or options.max_epochs or options.absorbs
    is_usual = (options.family, options.solver, options.fit_intercept) == ("binomial", "auto", True)
    return (
        is_usual and not is_steered and options.covariance_kind in ("classical", None) and options.missing != "indicate"
    )


class Regular(NamedTuple):
    """Fits of the same terms. Each array has a row for each, and is in the caller's order and units."""

    terms: Terms
    classes: tuple[Any, ...]
    coefficients: Array
    roots: Array | None  # of the covariances
    results: Results

    @classmethod
    def of(cls, terms: Terms, classes: tuple[Any, ...], results: Results, centres: Array, with_errors: bool) -> Regular:
        both = results.thetas[:, :, None]
        both = np.concatenate([both, results.inverse_roots.swapaxes(1, 2)], axis=2) if with_errors else both.copy()
        both[:, :1] -= centres[:, None] @ both[:, 1:]
        both = both.take(terms.columns, axis=1)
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
    if not (type(X) is type(y) is np.ndarray and X.ndim == 2 and y.shape == X.shape[:1] and is_small(*X.shape)):
        return None
    is_bare = not (options.reference or options.progress) and options.positive is None and is_plain(options)
    if (
        not is_bare
        or sum(value is not None for value in roles.values()) > 1
        or backends.requested(options.backend) != "numba"
    ):
        return None
    if X.dtype.kind not in "biuf" or y.dtype.kind not in "biuf":
        return None
    events = int(np.count_nonzero(outcome := y == 1))
    if not 0 < events == np.count_nonzero(y) < y.size:
        return None
    backends.load("numba")
    from ..backends.numba_cpu import small_fits

    with np.errstate(all="ignore"):
        columns, with_errors = np.ascontiguousarray(X.T, np.float64), options.covariance_kind is not None
        # As `Spread.of`, whose handling of many runs would add a tenth to this whole fit.
        least, most, centres = columns.min(axis=1), columns.max(axis=1), columns.sum(axis=1)[None] / y.size
        start = np.zeros((1, 1 + len(columns)))
        start[0, 0] = BINOMIAL.null_intercept(np.array([y.size - events, events]))
        ranges = trusted(np.maximum(most - centres, centres - least), centres)
        fits = small_fits.Fits(np.array([[0, y.size]]), centres, ranges, start, np.array([float(y.size)]))
        wanted = small_fits.ALL if with_errors else small_fits.NONE
        results = small_fits.solve(small_fits.Cells(columns, outcome), fits, FULL_PRECISION, wanted)
    if not results.passes[0]:
        return None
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
    return Regular.of(Terms(None, len(columns)), classes, results, centres, with_errors).model(0, record, y.size)
