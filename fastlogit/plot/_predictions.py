"""Pictures of predictions against known outcomes. With many classes, each is set against the rest."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._input.counts import has_fraction
from .._metrics import Labelled, contests
from .._model.model import Model
from .._options import require_count
from .._validation import labelled_rows
from ..backends.arrays import Array
from ._canvas import GUIDE, MOST_NAMES, UNNAMED, axes, literal


def roc(
    model: Model, X: Any, y: Any, ax: Any = None, *, sample_weight: Any = None, offset: Any = None, trials: Any = None
) -> Any:
    """Sensitivity against the false-positive rate, over all thresholds. Of many classes, the commonest are named."""
    from sklearn.metrics import auc, roc_curve

    rows = labelled_rows(model, X, {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials})
    if model.is_multinomial and np.unique(rows.outcome).size < 2:
        raise ValueError("roc needs rows of two classes or more, but y has only one")
    ax, named, lines, names = axes(ax), _named_classes(model, rows), [], []
    for place, is_event, scores in contests(rows, model.family):
        curve = roc_curve(is_event, scores, sample_weight=rows.weight)[:2]
        if place in named:
            names.append(f"{literal(model.classes[place])}: " * model.is_multinomial + f"AUC {auc(*curve):.3f}")
            lines += ax.plot(*curve, label=names[-1])
        else:
            ax.plot(*curve, **UNNAMED)
    ax.plot([0, 1], [0, 1], **GUIDE)
    ax.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
    if model.is_multinomial:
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
    offset: Any = None,
    trials: Any = None,
) -> Any:
    """The observed share of events against the predicted one, in bins of about equal weight.

    A multinomial model gets a curve for each of its commonest classes.
    """
    require_count("bins", bins)
    rows = labelled_rows(model, X, {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials})
    ax, named, probabilities = axes(ax), _named_classes(model, rows), model.family.probabilities(rows.eta)
    is_survey = _is_survey(model, rows)
    binned = (_binned(probabilities[:, place], rows.outcome == place, rows, bins, is_survey) for place in named)
    curves = [ax.errorbar(*points, marker="o", capsize=2) for points in binned]
    ax.axline((0, 0), slope=1, **GUIDE)
    share = "in the class" if model.is_multinomial else "of events"
    ax.set(xlabel="Predicted probability", ylabel=f"Observed share {share} (± 1 standard error)")
    if model.is_multinomial:
        names = [literal(model.classes[place]) for place in named]
        ax.legend(curves, names, loc="upper left", fontsize="small", title=_legend_title(rows))
    return ax


def _binned(predicted: Array, is_event: Array, rows: Labelled, bins: int, is_survey: bool) -> tuple[Array, ...]:
    """Each bin's expected and observed share of events, and the standard error of the second."""
    weight = rows.weight
    edges = np.quantile(predicted, np.arange(1, bins) / bins, weights=weight, method="inverted_cdf")
    members = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    totals = np.bincount(members, weight)
    expected, observed = (np.bincount(members, weight * values) / totals for values in (predicted, is_event))
    # With survey weights, a bin's size is Kish's effective sample size.
    sizes = totals**2 / np.bincount(members, weight * rows.sample_weight) if is_survey else totals
    return expected, observed, np.sqrt(expected * (1 - expected) / sizes)


def _is_survey(model: Model, rows: Labelled) -> bool:
    """Weights are read as the fit read its own, or if it had none, as it would have."""
    record = model.record
    return record.has_survey_weights if "sample_weight" in dict(record.roles) else has_fraction(rows.sample_weight)


def _named_classes(model: Model, rows: Labelled) -> list[int]:
    """The place of the event, or those of the commonest classes."""
    if not model.is_multinomial:
        return [1]
    weights = np.bincount(rows.outcome, rows.weight)
    return sorted(np.argsort(-weights, kind="stable")[: min(MOST_NAMES, np.count_nonzero(weights))].tolist())


def _legend_title(rows: Labelled) -> str | None:
    n_classes = np.unique(rows.outcome).size
    return f"Commonest of {n_classes:,}" if n_classes > MOST_NAMES else None
