"""Pictures of predictions against known outcomes. With many classes, each is set against the rest."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._input.batch import WEIGHTS
from .._input.usable import has_fraction
from .._model.covariance import normal_quantile
from .._model.fitted import Fitted
from .._model.model import Model, fitted_of
from .._options import require_count
from .._validate.validation import Labelled, contests, labelled_rows
from ..backends.arrays import Array
from ._canvas import GUIDE, MOST_NAMES, UNNAMED, axes, literal

_SQUARE = (4.8, 4.8)  # inches, the height of Matplotlib's usual figure
_WIDEST_CLOSE_UP = 0.5  # a wider range of probabilities is shown from 0 to 1; that of a rare event needs a close-up
_MARGIN = 0.03  # of an axis, so that a point at either end is drawn whole
_TICKS = 6  # at most, and the same on both axes, which Matplotlib would otherwise space by their labels' shapes
_POINTS = {"marker": "o", "markersize": 4, "linewidth": 1.2, "elinewidth": 0.8, "capsize": 2}
_DIAGONAL = GUIDE | {"color": "0.3"}


def roc(
    model: Model,
    X: Any,
    y: Any,
    ax: Any = None,
    *,
    sample_weight: Any = None,
    survey_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
) -> Any:
    """Sensitivity against the false-positive rate, over all thresholds. Of many classes, the commonest are named."""
    fitted = fitted_of(model)
    from sklearn.metrics import auc, roc_curve

    roles = {"y": y, "sample_weight": sample_weight, "survey_weight": survey_weight, "offset": offset, "trials": trials}
    rows = labelled_rows(fitted, X, roles)
    labels = [f"{literal(label)}: " for label in fitted.family.event_labels(fitted.classes)]
    if labels and np.unique(rows.outcome).size < 2:
        raise ValueError("roc needs rows of two classes or more, but y has only one")
    ax, named, lines, names = axes(ax), _named_classes(fitted, rows), [], []
    for place, is_event, scores in contests(rows, fitted.family):
        curve = roc_curve(is_event, scores, sample_weight=rows.weight)[:2]
        if place in named:
            names.append((labels[place] if labels else "") + f"AUC {auc(*curve):.3f}")
            lines += ax.plot(*curve, label=names[-1])
        else:
            ax.plot(*curve, **UNNAMED)
    ax.plot([0, 1], [0, 1], **GUIDE)
    ax.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
    if labels:
        ax.legend(lines, names, loc="lower right", fontsize="small", title=_legend_title(rows))
    else:
        ax.legend(loc="lower right")
    return ax


def calibration(
    model: Model,
    X: Any,
    y: Any,
    ax: Any = None,
    *,
    bins: int = 10,
    sample_weight: Any = None,
    survey_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
) -> Any:
    """The observed share of events against the predicted one, in bins of about equal weight, with 95% limits.

    A multinomial model gets a curve for each of its commonest classes.
    """
    fitted = fitted_of(model)
    require_count("bins", bins)
    roles = {"y": y, "sample_weight": sample_weight, "survey_weight": survey_weight, "offset": offset, "trials": trials}
    rows = labelled_rows(fitted, X, roles)
    ax, named = axes(ax, figsize=_SQUARE), _named_classes(fitted, rows)
    probabilities = fitted.family.probabilities(rows.eta)
    is_survey = survey_weight is not None or _is_survey(fitted, rows)
    binned = [_binned(probabilities[:, place], rows.outcome == place, rows, bins, is_survey) for place in named]
    curves = [ax.errorbar(expected, observed, bars, **_POINTS) for expected, observed, bars in binned]
    _frame(ax)
    ax.set(xlabel="Predicted probability", ylabel=f"Observed share {fitted.family.words.share}, with 95% limits")
    if labels := fitted.family.event_labels(fitted.classes):
        names = [literal(labels[place]) for place in named]
        ax.legend(curves, names, loc="best", fontsize="small", title=_legend_title(rows))
    return ax


def _binned(predicted: Array, is_event: Array, rows: Labelled, bins: int, is_survey: bool) -> tuple[Array, ...]:
    """Each bin's expected and observed share of events, and how far the limits lie below and above the second."""
    weight = rows.weight
    edges = np.quantile(predicted, np.arange(1, bins) / bins, weights=weight, method="inverted_cdf")
    members = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    totals = np.bincount(members, weight)
    expected, observed = (np.bincount(members, weight * values) / totals for values in (predicted, is_event))
    # With survey weights, a bin's size is Kish's effective sample size.
    sizes = totals**2 / np.bincount(members, weight * rows.sample_weight) if is_survey else totals
    return expected, observed, np.abs(_wilson_limits(observed, sizes) - observed)


def _wilson_limits(shares: Array, sizes: Array) -> Array:
    """The lower and the upper. They keep some width where a bin has no events, as Wald's would not."""
    pull = normal_quantile(0.95) ** 2 / sizes
    middle, half_width = shares + pull / 2, np.sqrt(pull * shares * (1 - shares) + pull**2 / 4)
    return np.asarray(np.clip([middle - half_width, middle + half_width] / (1 + pull), 0, 1))


def _frame(ax: Any) -> None:
    """A square around all that is drawn, whose diagonal is perfect calibration."""
    low, high = min(ax.dataLim.min), max(ax.dataLim.max)
    if high - low > _WIDEST_CLOSE_UP:
        low, high = 0.0, 1.0
    limits = (low - _MARGIN * (high - low), high + _MARGIN * (high - low))
    ax.axline((low, low), slope=1, **_DIAGONAL)
    ax.set(xlim=limits, ylim=limits, aspect="equal")
    ax.locator_params(nbins=_TICKS)


def _is_survey(model: Fitted, rows: Labelled) -> bool:
    """Weights are read as the fit read its own, or if it had none, as it would have."""
    had_weights = any(role in WEIGHTS for role, _ in model.record.roles)
    return model.record.has_survey_weights if had_weights else has_fraction(rows.sample_weight)


def _named_classes(model: Fitted, rows: Labelled) -> list[int]:
    """The place of the event, or those of the commonest classes."""
    events = np.array(model.family.events)
    weights = np.bincount(rows.outcome, rows.weight, len(model.classes))[events]
    count = np.clip(np.count_nonzero(weights), 1, MOST_NAMES)
    return sorted(events[np.argsort(-weights, kind="stable")[:count]].tolist())


def _legend_title(rows: Labelled) -> str | None:
    n_classes = np.unique(rows.outcome).size
    return f"Commonest of {n_classes:,}" if n_classes > MOST_NAMES else None
