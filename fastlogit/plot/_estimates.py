"""Pictures that need no rows: a fit's progress, its odds ratios, and a path."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._design.grid import qualified
from .._errors import counted
from .._model.fitted import coefficient_names, tabulate
from .._model.model import Model
from .._options import require_choice
from .._path import Path
from ._canvas import GUIDE, MOST_NAMES, UNNAMED, axes, literal

_LARGEST_DRAWN = 200  # log-odds
_MOST_RATIOS = 500  # of many classes, in a figure that is then four metres tall
_MOST_CURVES = 2_000  # of a multinomial path; more would hide each other, and take minutes to draw


def loss_curve(model: Model, ax: Any = None) -> Any:
    """The mean objective at each epoch."""
    ax = axes(ax)
    ax.plot(model.loss_history, marker="o" if model.epochs < 40 else None)
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set(xlabel="Epoch", ylabel="Mean objective")
    return ax


def odds_ratios(model: Model, ax: Any = None, *, level: float = 0.95) -> Any:
    """A forest plot of each term's odds ratio, with its Wald interval where there is one.

    A multinomial model's are those of each class against the reference class, under a penalty too.
    """
    table = _slopes(model, level)
    names, coefs, rows = coefficient_names(table), table["coef"], np.arange(len(table["term"]))
    ax = axes(ax, figsize=(6.4, 1.2 + 0.3 * rows.size))
    drawn = (np.abs(coefs) < _LARGEST_DRAWN) & ~np.isin(table["term"], model.aliased)
    ends = (np.exp(np.clip(table[end][drawn], -_LARGEST_DRAWN, _LARGEST_DRAWN)) for end in ("lower", "upper"))
    ax.hlines(rows[drawn], *ends)
    ax.plot(np.exp(coefs[drawn]), rows[drawn], "o")
    for row in rows[~drawn]:
        style = {"textcoords": "offset points", "va": "center", "color": "0.4", "style": "italic"}
        ax.annotate(_why_undrawn(model, table["term"][row], names[row], coefs[row]), (1, row), (4, 0), **style)
    for first in rows[:: len(model.terms) or 1][1:]:  # of each class
        ax.axhline(first - 0.5, **UNNAMED)
    ax.axvline(1, **GUIDE)
    ax.set(xscale="log", ylim=(len(rows) - 0.5, -0.5), xlabel=_ratio_title(model, level))
    ax.set_yticks(rows, [literal(name) for name in names])
    _label_ratios(ax)
    return ax


def _slopes(model: Model, level: float) -> dict[str, Any]:
    """A table without the intercepts, and with each class's coefficients less those of the reference class."""
    is_shown = model.grid.listed(fit_intercept=False, is_penalised=False)
    if not model.is_multinomial:
        return tabulate(model, is_shown, level)
    if (count := int(is_shown.sum())) > _MOST_RATIOS:
        raise ValueError(f"odds_ratios draws up to {_MOST_RATIOS} ratios, but the model has {count:,}; use its table()")
    contrasts = model.coef - model.coef[model.family.reference]
    return tabulate(model, is_shown, level) | {"coef": contrasts[is_shown[:, 1:]]}


def _why_undrawn(model: Model, term: str, name: str, coef: float) -> str:
    if term in model.aliased:
        return "aliased"
    if name in model.undetermined:
        return "undetermined"
    return f"separated: {np.exp(coef):g}" if np.isinf(coef) else f"off the scale: exp({coef:.3g})"


def _ratio_title(model: Model, level: float) -> str:
    against = f" against {literal(model.classes[model.family.reference])}" if model.is_multinomial else ""
    return f"Odds ratio{against}" + ("" if model.packed_covariance is None else f" ({100 * level:g}% interval)")


def _label_ratios(ax: Any) -> None:
    """Plain numbers, and few enough not to collide, over any range."""
    from matplotlib import ticker

    decades = np.ptp(np.log10(ax.get_xlim()))
    steps = ticker.LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,), numticks=7)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(4) if decades < 0.9 else steps)
    ax.xaxis.set_major_formatter("{x:.10g}" if decades < 0.9 else "{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def path(path: Path, ax: Any = None, *, show: str = "coefs") -> Any:
    """Against the penalty: each finite coefficient, or with ``show="cv_loss"`` the cross-validated loss."""
    require_choice("show", show, ("coefs", "cv_loss"))
    return _coefficients(path, ax) if show == "coefs" else _cv_loss(path, ax)


def _cv_loss(path: Path, ax: Any) -> Any:
    if path.cv_loss is None or path.cv_stderr is None or path.best is None or path.best_1se is None:
        raise ValueError("show='cv_loss' needs a path that was cross-validated; pass folds to fit_path")
    ax, order = axes(ax), np.argsort(path.alphas)
    ax.errorbar(path.alphas[order], path.cv_loss[order], path.cv_stderr[order], marker="o", markersize=3, ecolor="0.8")
    for name, model, style in (("best", path.best, "--"), ("best_1se", path.best_1se, ":")):
        label = f"{name}: {counted(int(np.atleast_2d(model.coef).any(axis=0).sum()), 'term')}"
        ax.axvline(model.record.alpha, color="0.3", linestyle=style, linewidth=1, label=label)
    ax.set(xscale="log", xlabel="alpha", ylabel="Held-out log-loss (± 1 standard error)")
    ax.legend(fontsize="small", loc="best")
    return ax


def _coefficients(path: Path, ax: Any) -> Any:
    """The largest are named."""
    ax, order, coefs = axes(ax), np.argsort(path.alphas), path.coefs.reshape(path.alphas.size, -1)
    sizes = np.nan_to_num(np.abs(coefs).max(axis=0), posinf=0.0)
    ranked = np.argsort(-sizes)[: np.count_nonzero(sizes)][: _MOST_CURVES if path.coefs.ndim > 2 else None]
    named = ax.plot(path.alphas[order], coefs[np.ix_(order, ranked[:MOST_NAMES])])
    ax.plot(path.alphas[order], coefs[np.ix_(order, ranked[MOST_NAMES:])], **UNNAMED)
    ax.axhline(0, **GUIDE)
    ax.set(xscale="log", xlabel="alpha", ylabel="Coefficient")
    ax.legend(named, [literal(_name(path, place)) for place in ranked[:MOST_NAMES]], fontsize="small", loc="best")
    return ax


def _name(path: Path, place: int) -> str:
    """Of a coefficient, by its place in a flattened ``coef``."""
    model, (row, term) = path.models[0], divmod(place, len(path.terms))
    return qualified(model.classes[row], path.terms[term]) if model.is_multinomial else path.terms[term]
