"""Pictures of a fit. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._errors import counted
from ._input.counts import has_fraction
from ._input.sources import is_partitioned
from ._model.model import Model, prepare_like
from ._options import require_choice, require_count
from ._path import Path
from ._validation import HUGE, Labelled, labelled_rows

__all__ = ["boundary", "calibration", "loss_curve", "odds_ratios", "path", "roc"]

_GUIDE = {"color": "0.6", "linestyle": "--", "linewidth": 1, "zorder": 1}
_LARGEST_DRAWN = 200  # log-odds
_MOST_POINTS, _MOST_NAMES = 5_000, 10  # more would hide each other


def loss_curve(model: Model, ax: Any = None) -> Any:
    """The mean objective at each epoch."""
    ax = _axes(ax)
    ax.plot(model.loss_history, marker="o" if model.epochs < 40 else None)
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set(xlabel="Epoch", ylabel="Mean objective")
    return ax


def odds_ratios(model: Model, ax: Any = None, *, level: float = 0.95) -> Any:
    """A forest plot of each term's odds ratio, with its Wald interval where there is one."""
    table = {name: np.asarray(column)[model.record.fit_intercept :] for name, column in model.table(level).items()}
    ax = _axes(ax, figsize=(6.4, 1.2 + 0.3 * len(model.terms)))
    rows, is_aliased = np.arange(len(model.terms)), np.isin(model.terms, model.aliased)
    drawn = (np.abs(table["coef"]) < _LARGEST_DRAWN) & ~is_aliased
    ends = (np.exp(np.clip(table[end][drawn], -_LARGEST_DRAWN, _LARGEST_DRAWN)) for end in ("lower", "upper"))
    ax.hlines(rows[drawn], *ends)
    ax.plot(table["odds_ratio"][drawn], rows[drawn], "o")
    for row, coef in zip(rows[~drawn], table["coef"][~drawn], strict=True):
        style = {"textcoords": "offset points", "va": "center", "color": "0.4", "style": "italic"}
        ax.annotate(_why_undrawn(model, model.terms[row], coef), (1, row), (4, 0), **style)
    ax.axvline(1, **_GUIDE)
    ax.set(xscale="log", ylim=(len(rows) - 0.5, -0.5))
    ax.set_xlabel("Odds ratio" + ("" if model.packed_covariance is None else f" ({100 * level:g}% interval)"))
    ax.set_yticks(rows, [_literal(term) for term in model.terms])
    _label_ratios(ax)
    return ax


def _why_undrawn(model: Model, term: str, coef: float) -> str:
    if term in model.aliased:
        return "aliased"
    if term in model.undetermined:
        return "undetermined"
    return f"separated: {np.exp(coef):g}" if np.isinf(coef) else f"off the scale: exp({coef:.3g})"


def _label_ratios(ax: Any) -> None:
    """Plain numbers, and few enough not to collide, over any range."""
    from matplotlib import ticker

    decades = np.ptp(np.log10(ax.get_xlim()))
    steps = ticker.LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,), numticks=7)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(4) if decades < 0.9 else steps)
    ax.xaxis.set_major_formatter("{x:.10g}" if decades < 0.9 else "{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def roc(
    model: Model, X: Any, y: Any, ax: Any = None, *, sample_weight: Any = None, offset: Any = None, trials: Any = None
) -> Any:
    """Sensitivity against the false-positive rate, over all thresholds."""
    from sklearn.metrics import auc, roc_curve

    roles = {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials}
    eta, outcome, weight, *_ = labelled_rows(model, X, roles)
    false_positives, true_positives, _ = roc_curve(outcome, np.clip(eta, -HUGE, HUGE), sample_weight=weight)
    ax = _axes(ax)
    ax.plot(false_positives, true_positives, label=f"AUC {auc(false_positives, true_positives):.3f}")
    ax.plot([0, 1], [0, 1], **_GUIDE)
    ax.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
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
    """The observed share of events against the predicted one, in bins of about equal weight."""
    require_count("bins", bins)
    roles = {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials}
    rows = labelled_rows(model, X, roles)
    predicted, outcome, weight = model.family.probabilities(rows.eta)[:, 1], rows.outcome, rows.weight
    edges = np.quantile(predicted, np.arange(1, bins) / bins, weights=weight, method="inverted_cdf")
    members = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    totals = np.bincount(members, weight)
    expected, observed = (np.bincount(members, weight * values) / totals for values in (predicted, outcome))
    # With survey weights, a bin's size is Kish's effective sample size.
    sizes = totals**2 / np.bincount(members, weight * rows.sample_weight) if _is_survey(model, rows) else totals
    ax = _axes(ax)
    ax.errorbar(expected, observed, np.sqrt(expected * (1 - expected) / sizes), marker="o", capsize=2)
    ax.axline((0, 0), slope=1, **_GUIDE)
    ax.set(xlabel="Predicted probability", ylabel="Observed share of events (± 1 standard error)")
    return ax


def _is_survey(model: Model, rows: Labelled) -> bool:
    """Weights are read as the fit read its own, or if it had none, as it would have."""
    record = model.record
    return record.has_survey_weights if "sample_weight" in dict(record.roles) else has_fraction(rows.sample_weight)


def path(path: Path, ax: Any = None, *, show: str = "coefs") -> Any:
    """Against the penalty: each finite coefficient, or with ``show="cv_loss"`` the cross-validated loss."""
    require_choice("show", show, ("coefs", "cv_loss"))
    return _coefficients(path, ax) if show == "coefs" else _cv_loss(path, ax)


def _cv_loss(path: Path, ax: Any) -> Any:
    if path.cv_loss is None or path.cv_stderr is None or path.best is None or path.best_1se is None:
        raise ValueError("show='cv_loss' needs a path that was cross-validated; pass folds to fit_path")
    ax, order = _axes(ax), np.argsort(path.alphas)
    ax.errorbar(path.alphas[order], path.cv_loss[order], path.cv_stderr[order], marker="o", markersize=3, ecolor="0.8")
    for name, model, style in (("best", path.best, "--"), ("best_1se", path.best_1se, ":")):
        label = f"{name}: {counted(int(np.count_nonzero(model.coef)), 'term')}"
        ax.axvline(model.record.alpha, color="0.3", linestyle=style, linewidth=1, label=label)
    ax.set(xscale="log", xlabel="alpha", ylabel="Held-out log-loss (± 1 standard error)")
    ax.legend(fontsize="small", loc="best")
    return ax


def _coefficients(path: Path, ax: Any) -> Any:
    """The largest are named."""
    ax, order = _axes(ax), np.argsort(path.alphas)
    sizes = np.nan_to_num(np.abs(path.coefs).max(axis=0), posinf=0.0)
    ranked = np.argsort(-sizes)[: np.count_nonzero(sizes)]
    named = ax.plot(path.alphas[order], path.coefs[np.ix_(order, ranked[:_MOST_NAMES])])
    ax.plot(path.alphas[order], path.coefs[np.ix_(order, ranked[_MOST_NAMES:])], color="0.8", linewidth=0.8, zorder=1)
    ax.axhline(0, **_GUIDE)
    ax.set(xscale="log", xlabel="alpha", ylabel="Coefficient")
    ax.legend(named, [_literal(path.terms[term]) for term in ranked[:_MOST_NAMES]], fontsize="small", loc="best")
    return ax


def boundary(model: Model, X: Any, y: Any, ax: Any = None) -> Any:
    """For a model of two numeric columns: the rows, the probability of the event, and the line of even odds."""
    if model.coef.size != 2 or model.design_terms.factors() or "offset" in dict(model.record.roles):
        raise ValueError("boundary needs a model of exactly two numeric columns, with no offset")
    if is_partitioned(X):
        raise ValueError("boundary needs X in memory")
    every_row = prepare_like(model, X, {"y": y}).rows()
    shown = every_row.take(np.random.default_rng(0).permutation(every_row.design.n_rows)[:_MOST_POINTS])
    points = shown.design.centred().toarray()[:, model.design_terms.columns[1:]]
    ax = _axes(ax)
    for label, colour, rows in zip(
        model.classes, ("tab:blue", "tab:red"), (~shown.outcome, shown.outcome), strict=True
    ):
        ax.scatter(*points[rows].T, s=10, color=colour, alpha=0.7, linewidths=0, label=_literal(str(label)), zorder=2)
    _shade(model, ax)
    ax.set(xlabel=_literal(model.terms[0]), ylabel=_literal(model.terms[1]))
    ax.legend()
    return ax


def _shade(model: Model, ax: Any) -> None:
    across, up = np.meshgrid(*(np.linspace(low, high, 200) for low, high in (ax.get_xlim(), ax.get_ylim())))
    chance = model.predict_proba(np.column_stack([across.ravel(), up.ravel()]))[:, 1].reshape(across.shape)
    shading = ax.contourf(across, up, chance, np.linspace(0, 1, 11), cmap="coolwarm", alpha=0.35, zorder=0)
    ax.figure.colorbar(shading, ax=ax, label="Probability of the event")
    if chance.min() < 0.5 < chance.max():
        ax.contour(across, up, chance, [0.5], colors="black", linewidths=1.2)


def _axes(ax: Any, **figure_options: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("fastlogit.plot needs Matplotlib; install fastlogit with its 'plot' extra") from error
    return pyplot.subplots(layout="constrained", **figure_options)[1]


def _literal(text: str) -> str:
    """Matplotlib would read what lies between two dollar signs as a formula."""
    return text.replace("$", r"\$")
