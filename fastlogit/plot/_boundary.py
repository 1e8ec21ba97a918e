"""The rows of a model with two columns, over what it predicts across their plane."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._input.sources import is_partitioned
from .._model.model import Model, prepare_like
from ..backends.arrays import Array
from ._canvas import MOST_NAMES, axes, literal

_MOST_POINTS = 5_000  # more would hide each other
_STEPS, _STEPS_FOR_REGIONS = 200, 600  # across the plane. A region's edge is not interpolated, so it needs more


def boundary(model: Model, X: Any, y: Any, ax: Any = None) -> Any:
    """For a model of two numeric columns: the rows, the probability of the event, and the line of even odds.

    For a multinomial model: the rows, and the region in which each class is the likeliest.
    """
    if len(model.terms) != 2 or model.design_terms.factors() or "offset" in dict(model.record.roles):
        raise ValueError("boundary needs a model of exactly two numeric columns, with no offset")
    if len(model.classes) > MOST_NAMES:
        raise ValueError(f"boundary has colours for {MOST_NAMES} classes, but the model has {len(model.classes):,}")
    if is_partitioned(X):
        raise ValueError("boundary needs X in memory")
    every_row = prepare_like(model, X, {"y": y}).rows()
    shown = every_row.take(np.random.default_rng(0).permutation(every_row.design.n_rows)[:_MOST_POINTS])
    points = shown.design.centred().toarray()[:, model.design_terms.columns[1:]]
    ax, style = axes(ax), {"s": 10, "alpha": 0.7, "linewidths": 0, "zorder": 2}
    for place, (label, colour) in enumerate(zip(model.classes, _colours(model), strict=True)):
        ax.scatter(*points[shown.outcome == place].T, color=colour, label=literal(label), **style)
    (_shade_regions if model.is_multinomial else _shade_chances)(model, ax)
    ax.set(xlabel=literal(model.terms[0]), ylabel=literal(model.terms[1]))
    ax.legend()
    return ax


def _colours(model: Model) -> list[str]:
    return [f"C{place}" for place in range(len(model.classes))] if model.is_multinomial else ["tab:blue", "tab:red"]


def _chances_in_view(model: Model, ax: Any, steps: int) -> tuple[Array, Array, Array]:
    across, up = np.meshgrid(*(np.linspace(low, high, steps) for low, high in (ax.get_xlim(), ax.get_ylim())))
    return across, up, model.predict_proba(np.column_stack([across.ravel(), up.ravel()])).reshape(steps, steps, -1)


def _shade_chances(model: Model, ax: Any) -> None:
    across, up, chances = _chances_in_view(model, ax, _STEPS)
    chance = chances[..., 1]
    shading = ax.contourf(across, up, chance, np.linspace(0, 1, 11), cmap="coolwarm", alpha=0.35, zorder=0)
    ax.figure.colorbar(shading, ax=ax, label="Probability of the event")
    if chance.min() < 0.5 < chance.max():
        ax.contour(across, up, chance, [0.5], colors="black", linewidths=1.2)


def _shade_regions(model: Model, ax: Any) -> None:
    from matplotlib.colors import to_rgba_array

    likeliest = _chances_in_view(model, ax, _STEPS_FOR_REGIONS)[2].argmax(axis=2)
    image = to_rgba_array(_colours(model), alpha=0.2)[likeliest]
    ax.imshow(image, origin="lower", extent=(*ax.get_xlim(), *ax.get_ylim()), aspect="auto", zorder=0)
