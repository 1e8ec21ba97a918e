"""`screen`: each of many candidates added alone to the same covariates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._errors import counted, listing, option, warn, withholding
from .._estimate.small_fits import SmallFits, columns_of, trusted
from .._families import BINOMIAL
from .._fit import Fitter, read_arguments
from .._input.arrays import float_type, read_matrix, read_vector
from .._input.batch import Batch, Request, as_table
from .._input.columns import Column, Factor
from .._input.files import Scan
from .._input.sources import column_names, is_partitioned, read_whole, split_roles
from .._input.usable import for_fitting
from .._model.fitted import Fitted
from .._optimize.plan import compiled_rows
from .._options import Options, require_choice
from .._prepare import Prepared, prepare, request_for
from .._progress import Progress
from ..backends.arrays import ALL, Array, Index
from ..backends.caching import cached_property
from ..backends.rows import Design
from ..backends.threads import runs
from .running import DISTANCE, FAILURES, backend_for, in_batches

if TYPE_CHECKING:
    from ..backends.numba_cpu.small_fits import Results


class Candidates(NamedTuple):
    names: list[str]
    n_rows: int
    #: Some adjacent ones, as (candidates, rows) in any real dtype and order. A missing value is NaN.
    read: Callable[[slice], Array]

    @classmethod
    def of(cls, given: Any, taken: Sequence[str]) -> Candidates:
        """Of a table, every column but those that are ``taken``."""
        if isinstance(given, np.ndarray) and given.ndim == 2 and given.dtype.kind != "O":
            float_type(given.dtype)  # which refuses what is not numbers
            return cls(_numbered(given.shape[1]), len(given), lambda run: _unmasked(given[:, run]).T)
        if not is_partitioned(given) and as_table(given) is None:
            return _of_design(read_matrix(given), given.tocsc() if hasattr(given, "tocsc") else None)
        names = [name for name in column_names(given, taken)[1] if name not in taken]
        batch = read_whole(given, {}, Request(listed=names or None, missing="drop"))
        if isinstance(batch.predictors, Design):
            return _of_design(batch.predictors, None)
        remedy = f"leave it out with {option('ignore')}" if isinstance(given, Scan) else "drop it"
        columns = [_numbers(batch.predictors[name], name, remedy) for name in names]
        return cls(names, batch.n_rows, lambda run: np.array(columns[run]))


def _numbers(column: Column, name: str, remedy: str) -> Array:
    """A column with no value at all may have been read as a factor."""
    if isinstance(column, Factor) and column.levels:
        raise ValueError(
            f"candidates must be numbers, but column {name!r} has categories; make it a covariate, or {remedy}"
        )
    return np.full(len(column), np.nan) if isinstance(column, Factor) else column


def _numbered(count: int) -> list[str]:
    return [f"x{column}" for column in range(count)]


def _unmasked(cells: Array) -> Array:
    """Rows of a C-ordered array lie far apart, so they are gathered before they are turned."""
    if np.ma.is_masked(cells):
        return np.where(np.ma.getmaskarray(cells), np.nan, np.asarray(cells))
    return np.array(cells, order="K") if cells.strides[0] > cells.strides[1] else np.asarray(cells)


def _of_design(design: Design, by_columns: Any) -> Candidates:
    def read(run: slice) -> Array:
        if by_columns is not None:
            return np.asarray(by_columns[:, run].toarray().T)
        return np.asarray(design.select(1 + np.r_[run]).dense).T

    return Candidates(_numbered(design.width - 1), design.n_rows, read)


_LEAST_NOVELTY = 1e-8  # of a candidate's squares. With less left by the covariates, the general solver judges aliasing
_MOST_BENT_MOVE = 1.0  # in log-odds. Over a longer step, the third derivative at its start is no guide


class CompiledScreen:
    """A candidate starts from the covariates' optimum, and is first made orthogonal to them there.

    That changes neither its coefficient nor its error. But the covariates' own Hessian then serves to the end,
    so that a pass need sum only the candidate's row of it.
    """

    def __init__(self, covariates: Array, outcome: Array, theta: Array) -> None:
        """``covariates`` is (columns, rows), and ``theta`` their optimum, with the intercept first."""
        self._loop = SmallFits(covariates, outcome)
        self._design, self._theta, self._outcome = self._loop.design(), self._loop.centred(theta), outcome
        losses, self._residual, curvature = BINOMIAL.derivatives(self._theta @ self._design, outcome)
        weighted, self._loss = self._design * curvature, losses.sum()
        self._gradient, self._hessian = self._design @ self._residual, weighted @ self._design.T
        # The loss's second derivative in each row, and its third times each covariate.
        self._higher = np.vstack([curvature, weighted * (1 - 2 * (self._residual + outcome))])
        scale = np.sqrt(self._hessian.diagonal())[:, None]
        self._projector = np.linalg.solve(self._hessian / scale / scale.T, weighted / scale) / scale

    def fit(self, cells: Array) -> Array:
        """For (candidates, rows) in float64, which it overwrites: (coefficient, variance, likelihood ratio), or NaN."""
        shares = cells @ self._projector.T
        if not np.isnan(shares).any():
            return self._complete(cells, shares)
        is_known = ~np.isnan(cells)
        found, is_whole = np.empty((3, len(cells))), is_known.all(axis=1)
        if not is_whole.all():
            found[:, ~is_whole] = self._with_gaps(cells[~is_whole], is_known[~is_whole])
        if is_whole.any():
            found[:, is_whole] = self._complete(cells[is_whole], shares[is_whole])
        return found

    def _complete(self, cells: Array, shares: Array) -> Array:
        """``shares`` are the candidates' regressions on the covariates."""
        width, count = 1 + self._theta.size, len(cells)
        cells -= (spare := shares @ self._design)
        ranges, slopes = _ranges(cells, shares[:, 0]), cells @ self._residual
        own, bends = np.split(np.square(cells, out=spare) @ self._higher.T, [1], axis=1)
        bends = np.column_stack([bends, np.multiply(spare, cells, out=spare) @ self._higher[1]])
        own, explained = own[:, 0], np.einsum("ij,ij->i", shares @ self._hessian, shares)
        hessians = np.zeros((count, width, width))
        hessians[:, :-1, :-1], hessians[:, -1, -1] = self._hessian, own * (own > _LEAST_NOVELTY * explained)
        gradients = np.column_stack([np.tile(self._gradient, (count, 1)), slopes])
        # Chebyshev's method: the gradient is given the bend that it will meet along Newton's step, which saves a pass.
        steps = np.where(np.abs(slopes / own) * ranges < _MOST_BENT_MOVE, slopes / own, 0.0)
        gradients += steps[:, None] ** 2 / 2 * bends
        sums = np.column_stack([np.full(count, self._loss), gradients, hessians.reshape(count, -1)])
        results = self._loop.solve(self._starts(count), DISTANCE, sums=sums, candidates=(cells, ranges))
        return _estimates(results, self._loss)

    def _with_gaps(self, cells: Array, is_known: Array) -> Array:
        """Each has rows of its own, and so a fit of the covariates alone to be tested against."""
        weights, count = is_known.astype(np.float64), len(cells)
        means = np.sum(cells, axis=1, where=is_known) / is_known.sum(axis=1)
        cells = np.where(is_known, cells - means[:, None], 0.0)
        candidates = cells, _ranges(cells, means)
        results = self._loop.solve(self._starts(count), DISTANCE, weight=weights, candidates=candidates)
        if len(self._loop.columns):
            alone = self._loop.solve(self._starts(count)[:, :-1], DISTANCE, weight=weights)
            return _estimates(results, np.where(alone.are_regular, alone.sums[:, 0], np.nan))
        totals = weights @ np.column_stack([~self._outcome, self._outcome])
        return _estimates(results, -(totals * np.log(totals / totals.sum(axis=1, keepdims=True))).sum(axis=1))

    def _starts(self, count: int) -> Array:
        return np.tile(np.r_[self._theta, 0.0], (count, 1))


def _ranges(centred: Array, means: Array) -> Array:
    return trusted(np.maximum(centred.max(axis=1), -centred.min(axis=1)), means)


def _estimates(results: Results, null_loss: Array | float) -> Array:
    found = np.array([results.thetas[:, -1], results.variances, 2 * (null_loss - results.sums[:, 0])])
    return np.where(results.are_regular & np.isfinite(found).all(axis=0), found, np.nan)


# Cells: of the candidates that are read together, and of those that are worked on together in cache.
_READ_AT_ONCE, _FITTED_AT_ONCE = 1 << 21, 1 << 18
_FEWEST_READ = 16  # candidates, so that a memory map in C order is not read a byte from each page
_ML, _FIRTH = "ml", "firth"


def screen(
    candidates: Any,
    y: Any,
    *,
    covariates: Any = None,
    positive: Any = None,
    missing: str = "raise",
    backend: str | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Columns for ``pd.DataFrame``: term, coef, stderr, z, p, method, statistic, with a row for each candidate.

    Each is added alone to the covariates, in a full fit, and ``p`` is that of the likelihood-ratio ``statistic``,
    which still ranks candidates whose ``p`` has underflowed to 0. ``method`` is "ml"; or "firth" where the candidate
    separates the classes; or, where there is no estimate, the reason.

    Args:
        candidates: An array, which may be a memory map or be masked; a sparse matrix; a table; or scanned files.
            A missing value leaves its row out for that candidate.
        y: Labels of two classes; or the name of their column, or a formula, in the table that has the covariates.
        covariates: An array or a table, or the names of some columns of the candidates' table.
        positive: As in `fit`, and so for the last three.
        missing: "raise", or "drop" to leave out the rows where ``y`` or a covariate is missing.
    """
    from scipy.special import chdtrc

    require_choice("missing", missing, ("raise", "drop"))
    settings = {"positive": positive, "missing": missing, "backend": backend, "threads": threads, "progress": progress}
    candidates, covariates = _as_columns(candidates, "candidates"), _as_columns(covariates, "covariates")
    _require_aligned(candidates=candidates, covariates=covariates, y=y)
    batch, options, taken = _read_covariates(candidates, y, covariates, settings)
    columns = Candidates.of(candidates, taken)
    if columns.n_rows != batch.n_rows:
        raise ValueError(f"y has {counted(batch.n_rows, 'value')}, but candidates has {counted(columns.n_rows, 'row')}")
    count = len(columns.names)
    options = replace(options, backend=backend_for(backend, batch.n_rows, 2, count), progress=False)
    base, found, methods = _Base.of(batch, options), np.full((3, count), np.nan), [_ML] * count
    with Progress(progress, "screening", "candidates", count) as bar:
        _fit_compiled(base, columns, found, bar)
        for place in np.flatnonzero(np.isnan(found[0])).tolist():
            cells = np.asarray(columns.read(slice(place, place + 1))[0][base.rows], np.float64)
            found[:, place], methods[place] = base.test(cells)
            bar.advance()
    if failed := [name for name, method in zip(columns.names, methods, strict=True) if method not in (_ML, _FIRTH)]:
        warn(f"{counted(len(failed), 'candidate')} had no estimate, and 'method' says why: {listing(failed)}")
    coef, stderr, statistic = found[0], np.sqrt(found[1]), np.maximum(found[2], 0.0)
    tests = {"z": coef / stderr, "p": chdtrc(1, statistic), "method": methods, "statistic": statistic}
    return {"term": columns.names, "coef": coef, "stderr": stderr, **tests}


def _as_columns(given: Any, name: str) -> Any:
    """A series or a vector is one column."""
    if is_partitioned(given) and not isinstance(given, Scan):
        raise ValueError(f"screen needs {name} in memory or in files; compute() the Dask collection first")
    if isinstance(given, np.ndarray) and given.ndim == 1:
        return given[:, None]
    return given.to_frame() if hasattr(type(given), "to_frame") else given


def _require_aligned(**arguments: Any) -> None:
    for (own_name, own), (name, other) in combinations(arguments.items(), 2):
        if hasattr(own, "iloc") and (table := as_table(own)) is not None:
            table.require_aligned(other, name, own_name)


def _read_covariates(
    candidates: Any, y: Any, covariates: Any, settings: dict[str, Any]
) -> tuple[Batch, Options, list[str]]:
    """With the names of the candidates' columns that are used up as the outcome and the covariates."""
    names = [covariates] if isinstance(covariates, str) else covariates
    are_names = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if isinstance(y, str) and covariates is not None and not are_names and y in column_names(candidates, [y])[0]:
        request = request_for(Options(positive=settings["positive"]), {"y": y})
        values = read_whole(candidates, {}, replace(request, listed=[])).roles["y"]
        if y not in column_names(covariates, [y])[0]:
            return *_read_covariates(candidates, values, covariates, settings)[:2], [y]
    is_shared = are_names or (covariates is None and isinstance(y, str))
    table = candidates if is_shared else covariates
    table = np.empty((len(read_vector(y, "y")), 0)) if table is None else table
    roles, options = read_arguments(table, y, {**settings, "covariance": None})
    if options.absorbs or not options.fit_intercept or (options.formula and are_names):
        raise ValueError("a formula in screen must name the covariates itself, and have an intercept and no |")
    given, named = split_roles(roles)
    request = request_for(options, named)
    narrowed = replace(request, listed=list(names or ())) if is_shared and not options.formula else request
    batch = read_whole(table, given, narrowed)
    used = [*named.values(), *(batch.predictors if is_shared and isinstance(batch.predictors, dict) else ())]
    return batch, options, used


class _Attempt(NamedTuple):
    model: Fitted
    prepared: Prepared


@dataclass(frozen=True)
class _Base:
    """The covariates, and the general solver's fits of them with a candidate."""

    rows: Index  # of the caller's, those that are used
    columns: Array  # (columns, rows), without any that are aliased
    outcome: Array
    options: Options

    @classmethod
    def of(cls, batch: Batch, options: Options) -> _Base:
        """Warns if the covariates themselves are aliased or separated."""
        rows = np.flatnonzero(~batch.missing_rows()) if options.missing == "drop" else ALL
        prepared = prepare(for_fitting(batch, request_for(options, {})), {}, options)
        model, part = Fitter(prepared, options).fit(), prepared.part()
        plain = Options(backend=options.backend, threads=options.threads, progress=False)
        return cls(rows, columns_of(part)[~model.aliased_columns[1:]], part.rows.outcome, plain)

    def fit(self, rows: Index, *candidate: Array, firth: bool = False) -> _Attempt:
        options = replace(self.options, firth=firth)
        with withholding([]):
            prepared = prepare(np.vstack([self.columns, *candidate])[:, rows].T, {"y": self.outcome[rows]}, options)
            return _Attempt(Fitter(prepared, options).fit(), prepared)

    @cached_property
    def alone(self) -> _Attempt:
        return self.fit(ALL)

    @cached_property
    def alone_by_firth(self) -> _Attempt:
        return self.fit(ALL, firth=True)

    def test(self, cells: Array) -> tuple[tuple[float, float, float], str]:
        """The candidate's coefficient, variance and likelihood ratio, and the method."""
        rows = np.flatnonzero(~np.isnan(cells)) if np.isnan(cells).any() else ALL
        try:
            return self._test(cells, rows)
        except FAILURES as error:
            return (np.nan, np.nan, np.nan), str(error).replace(f"x{len(self.columns)}", "this candidate")

    def _test(self, cells: Array, rows: Index) -> tuple[tuple[float, float, float], str]:
        _require_testable(cells[rows], self.outcome[rows])
        model = self.fit(rows, cells).model
        if model.terms[-1] in model.aliased:
            raise ValueError("aliased")
        if model.terms[-1] not in model.separated:
            ratio = 2 * (model.loglik - (self.alone if rows is ALL else self.fit(rows)).model.loglik)
            return (*_last_term(model), ratio), _ML
        from .._inference.likelihood_ratio import penalised_ratio

        smaller = self.alone_by_firth if rows is ALL else self.fit(rows, firth=True)
        larger = self.fit(rows, cells, firth=True)
        ratio = penalised_ratio(smaller.model, smaller.prepared.data, larger.model, larger.prepared.data)
        return (*_last_term(larger.model), ratio), _FIRTH


def _require_testable(cells: Array, outcome: Array) -> None:
    """Of the rows where the candidate has a value. The message becomes its method."""
    if not cells.size:
        raise ValueError("missing")
    if np.isinf(cells).any():
        raise ValueError("infinite")
    if cells.min() == cells.max():
        raise ValueError("constant")
    if outcome.min() == outcome.max():
        raise ValueError("one class")


def _last_term(model: Fitted) -> tuple[float, float]:
    assert model.packed_covariance is not None
    return float(model.coef[-1]), float(model.packed_covariance.variances()[-1])


def _fit_compiled(base: _Base, candidates: Candidates, found: Array, bar: Progress) -> None:
    """Rows that the covariates separate say nothing of a candidate, so they are left out."""
    model = base.alone.model
    overlap: Any = ALL
    if model.separated:
        overlap = np.flatnonzero(np.isfinite(model.scorer.linear_predictor(base.columns.T)))
        if not overlap.size or np.ptp(base.outcome[overlap].view(np.int8)) == 0:
            return
        model = base.fit(overlap).model
    is_kept, outcome = ~model.aliased_columns, base.outcome[overlap]
    if model.separated or outcome.size > compiled_rows(model.family.name, model.backend, is_kept.sum(), in_batch=True):
        return
    loop = CompiledScreen(base.columns[is_kept[1:]][:, overlap], outcome, model.coef_with_intercept[is_kept])

    def fit(batch: slice) -> int:
        cells = candidates.read(batch)[:, base.rows][:, overlap]
        for run in runs(len(cells), _FITTED_AT_ONCE // outcome.size):
            found[:, batch][:, run] = loop.fit(np.array(cells[run], np.float64, order="C"))
        return int(np.count_nonzero(~np.isnan(found[0, batch])))

    at_once = max(_FEWEST_READ, _READ_AT_ONCE // candidates.n_rows)
    in_batches(fit, runs(found.shape[1], at_once), base.options.threads, bar)
