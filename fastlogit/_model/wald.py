"""Wald's tests and limits for combinations of coefficients, from a model's own covariance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._design.variables import Term
from .._input.batch import Batch
from ..backends.arrays import CELLS_IN_CACHE, Array
from ..backends.block_matrix import BlockMatrix
from .fitted import Fitted
from .scoring import Scorer, Scores

# Given the others, a coefficient with under this share of its standard error has none: there are too few clusters.
_SINGULAR = 1e-12
_ORTHOGONAL = 1e-6  # a sum that is so small a share of its terms' sizes is zero but for rounding


@dataclass(frozen=True)
class Uncertainty:
    """Arrays here are (columns of the design, linear predictors), as ``theta`` is."""

    root: Array  # with one more axis. Flattened, ``root @ root.T`` is the covariance; what has no variance has zeros
    is_separated: Array
    null_direction: Array  # see `Fitted`

    @classmethod
    def of(cls, model: Fitted) -> Uncertainty:
        if (packed := model.packed_covariance) is None:
            raise ValueError(f"tests and limits need standard errors, and {_why_none(model)}")
        depth, known = model.outcome_family.depth, packed.root()
        entries = model.grid.entries()[model.is_listed][packed.places]
        root = np.zeros((model.coef_with_intercept.size, known.shape[1]))
        root[entries] = known
        is_separated = model.grid.to_design(np.isinf(model.coef_with_intercept)).reshape(-1, depth)
        return cls(root.reshape(*is_separated.shape, known.shape[1]), is_separated, model.null_direction)

    def stderr(self, gradients: Array) -> Array:
        """By the delta method, for gradients whose last two axes are those of ``theta``."""
        stderr = np.linalg.norm(np.tensordot(gradients, self.root), axis=-1)
        return np.where(gradients[..., self.is_separated].any(axis=-1), np.nan, stderr)


def is_arbitrary(rows: BlockMatrix, null_direction: Array) -> Array:
    """A mask of the rows whose product with the coefficients depends on which aliased terms were left out."""
    return np.asarray(np.abs(rows @ null_direction) > _ORTHOGONAL * (rows.mapped(np.abs) @ np.abs(null_direction)))


def _why_none(model: Fitted) -> str:
    if model.record.alpha:
        return "a penalised fit has none; fit without alpha, or with firth=True"
    if not model.converged:
        return "a fit that did not converge has none"
    return "this model has none" + ("; fastlogit.fit gives them, unless covariance=None" if model.n_rows else "")


def anova(model: Fitted, uncertainty: Uncertainty) -> dict[str, Any]:
    """Type II: each term is tested beside all others but those that contain it, as by R's ``car::Anova``."""
    terms, theta = model.design_terms, model.grid.to_design(model.coef_with_intercept)
    is_estimated = model.grid.to_design(model.is_listed).reshape(1 + terms.size, -1) & ~model.aliased_columns[:, None]
    every = np.arange(theta.size).reshape(is_estimated.shape)
    entries = {term: every[terms.columns[at]][is_estimated[terms.columns[at]]] for term, at in terms.whole()}
    interactions = [(term.key, own) for term, own in entries.items() if len(term.variables) > 1]
    root = uncertainty.root.reshape(theta.size, uncertainty.root.shape[-1])

    depth, entanglements = model.outcome_family.depth, list(_entanglements(model))

    def test(term: Term) -> float:
        key = term.key
        both = np.concatenate([*(own for larger, own in interactions if key < larger), entries[term]])
        if any(is_moved[both // depth].any() and not key <= lost for lost, is_moved in entanglements):
            return math.nan
        return _statistic(theta[both], root[both], entries[term].size)

    statistic, df = np.array([test(term) for term in entries]), np.array([own.size for own in entries.values()], int)
    return {
        "term": [term.name for term in entries],
        "statistic": statistic,
        "df": df,
        "p": _tail(statistic, df, model.degrees_of_freedom),
    }


def _entanglements(model: Fitted) -> Iterator[tuple[frozenset[str], Array]]:
    """For each null direction, the key of the term that lost coefficients, and a mask of the columns that it moves.

    Another term among those has no test, unless it lies within that one, and so is tested without it.
    """
    terms = model.design_terms
    for direction in () if model.null_directions is None else model.null_directions:
        is_lost = (direction != 0) & terms.to_caller(model.aliased_columns)
        yield from ((term.key, terms.to_design(direction != 0)) for term, at in terms.whole() if is_lost[at].any())


def _statistic(coef: Array, root: Array, n_tested: int) -> float:
    """What the last few coefficients add to the Wald statistic of the ones before them."""
    from scipy.linalg import solve_triangular

    if not n_tested or not np.isfinite(coef).all() or coef.size > root.shape[1]:
        return math.nan
    triangle = np.asarray(np.linalg.qr(root.T, "r"))
    if (np.abs(triangle.diagonal()) <= _SINGULAR * np.linalg.norm(root, axis=1)).any():
        return math.nan
    return float(np.square(solve_triangular(triangle, coef, "T")[-n_tested:]).sum())


def _tail(statistic: Array, df: Array, degrees_of_freedom: int | None) -> Array:
    """Where one coefficient is referred to Student's t, several are referred to F."""
    from scipy.special import chdtrc, fdtrc

    if degrees_of_freedom is None:
        return np.asarray(chdtrc(df, statistic))
    return np.asarray(fdtrc(df, degrees_of_freedom, statistic / np.maximum(df, 1)))


def probability_limits(batch: Batch, unseen: str | None, scorer: Scorer, uncertainty: Uncertainty, z: float) -> Scores:
    """Scores whose ``eta`` holds each row's two limits, or each class's, ``z`` standard errors from its log-odds."""
    from scipy.special import expit

    scores, (design, *_) = scorer.score_and_encode(batch, unseen)
    eta = scores.eta.reshape(batch.n_rows, uncertainty.root.shape[1])
    limits = np.empty((*eta.shape, 2))
    with np.errstate(all="ignore"):  # rows without a score or a variance come out as NaN
        for run in design.slices(CELLS_IN_CACHE, uncertainty.root[0].size):
            log_odds, stderr = _log_odds(design.take(run).centred(), eta[run], uncertainty)
            limits[run] = expit(log_odds[..., None] + stderr[..., None] * [-z, z])
    return scores._replace(eta=limits.reshape(*scores.eta.shape, 2))


def _log_odds(rows: BlockMatrix, eta: Array, uncertainty: Uncertainty) -> tuple[Array, Array]:
    """Those of the event, or of each class against all the rest, with their standard errors."""
    from scipy.special import logsumexp, softmax

    width, depth, rank = uncertainty.root.shape
    moves = (rows @ uncertainty.root.reshape(width, depth * rank)).reshape(*eta.shape, rank)
    log_odds, stderr = eta.copy(), np.sqrt(np.einsum("ikr,ikr->ik", moves, moves))
    for own in range(depth) if depth > 1 and len(eta) else ():
        rivals = np.where(np.arange(depth) == own, -np.inf, eta)
        log_odds[:, own] -= logsumexp(rivals, axis=1)
        stderr[:, own] = np.linalg.norm(moves[:, own] - np.einsum("ik,ikr->ir", softmax(rivals, 1), moves), axis=1)
    if uncertainty.is_separated.any():
        stderr[rows.mapped(np.abs) @ uncertainty.is_separated.any(axis=1).astype(float) > 0] = np.nan
    if uncertainty.null_direction.any():
        stderr[is_arbitrary(rows, uncertainty.null_direction)] = np.nan
    return log_odds, stderr
