"""Pictures that need no rows: a fit's progress, and a path."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._errors import counted
from .._model.model import Model, fitted_of
from .._options import require_choice
from .._validate.path import Path
from ._canvas import GUIDE, MOST_NAMES, UNNAMED, axes, literal

_MANY_EPOCHS = 40  # from here on, a marker for each would hide the line
_MOST_CURVES = 2_000  # of a multinomial path; more would hide each other, and take minutes to draw


def loss_curve(model: Model, ax: Any = None) -> Any:
    """The mean objective at each epoch."""
    ax = axes(ax)
    ax.plot(model.loss_history, marker="o" if model.epochs < _MANY_EPOCHS else None)
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set(xlabel="Epoch", ylabel="Mean objective")
    return ax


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
        ax.axvline(model.alpha, color="0.3", linestyle=style, linewidth=1, label=label)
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
    return fitted_of(model).layout.name(row, path.terms[term])
