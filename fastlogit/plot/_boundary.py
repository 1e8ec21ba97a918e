"""The rows of a model with two columns, over what it predicts across their plane."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from .._design.terms import Term
from .._errors import listing
from .._input.batch import Batch
from .._input.sources import is_partitioned
from .._model.fitted import Fitted
from .._model.model import Model, fitted_of, prepare_like, require_no_fixed_effects
from ..backends.arrays import Array
from ._canvas import MOST_NAMES, axes, literal

_MOST_POINTS = 5_000  # more would hide each other
_STEPS, _STEPS_FOR_REGIONS = 200, 600  # across the plane. A region's edge is not interpolated, so it needs more


def boundary(
    model: Model, X: Any, y: Any, ax: Any = None, *, sample_weight: Any = None, survey_weight: Any = None
) -> Any:
    """For a model of two numeric columns: the rows, the probability of the event, and the line of even odds.

    A formula's curves and interactions may bend that line. For a multinomial model: the rows, and the region in
    which each class is the likeliest. Rows with a weight of 0 are not drawn.
    """
    fitted = fitted_of(model)
    columns = _two_columns(fitted)
    if len(fitted.classes) > MOST_NAMES:
        raise ValueError(f"boundary has colours for {MOST_NAMES} classes, but the model has {len(fitted.classes):,}")
    if is_partitioned(X):
        raise ValueError("boundary needs X in memory")
    roles = {"y": y, "sample_weight": sample_weight, "survey_weight": survey_weight}
    every_row = prepare_like(reader := _reader(fitted, columns), X, roles).rows()
    every_row = every_row.take(every_row.with_weight())
    shown = every_row.take(np.random.default_rng(0).permutation(every_row.design.n_rows)[:_MOST_POINTS])
    points = shown.design.centred().toarray()[:, reader.design_terms.columns[1:]]
    ax, style = axes(ax), {"s": 10, "alpha": 0.7, "linewidths": 0, "zorder": 2}
    has_event = len(fitted.family.events) == 1
    for place, label in enumerate(fitted.classes):
        colour = ("tab:blue", "tab:red")[place] if has_event else f"C{place}"
        ax.scatter(*points[shown.outcome == place].T, color=colour, label=literal(label), **style)
    if any(variable.formula not in (None, *columns) for variable in fitted.design_terms.variables):
        ax.margins(0)  # beyond the rows, a logarithm or a root may not exist
    (_shade_chances if has_event else _shade_regions)(fitted, ax)
    ax.set(xlabel=literal(columns[0]), ylabel=literal(columns[1]))
    ax.legend()
    return ax


def _two_columns(model: Fitted) -> list[str]:
    require_no_fixed_effects(model, "boundary")
    terms = model.design_terms
    columns, has_factor = terms.predictors or list(terms.names), any(one.levels for one in terms.variables)
    if len(columns) != 2 or has_factor or "offset" in dict(model.record.roles):
        raise ValueError("boundary needs a model of exactly two numeric columns, with no offset")
    if any(fill.indicator for fill in terms.fills):
        raise ValueError("boundary has no place for rows with a missing value; fit with missing='drop' to draw it")
    if model.indeterminacy is not None:
        raise ValueError(f"boundary needs predictions all over the plane, but {listing(model.aliased)} is aliased")
    return columns


def _reader(model: Fitted, columns: list[str]) -> Fitted:
    """A model whose design is just the two columns, whatever a formula makes of them."""
    terms = model.design_terms
    if terms.formula is None:
        return model
    bare = terms.with_table([*map(Term.numeric, columns)])
    return replace(model, design_terms=bare, coef=np.zeros((*model.coef.shape[:-1], 2)), limit=None)


def _chances_in_view(model: Fitted, ax: Any, steps: int) -> tuple[Array, Array, Array]:
    across, up = np.meshgrid(*(np.linspace(low, high, steps) for low, high in (ax.get_xlim(), ax.get_ylim())))
    X = Batch(dict(zip(_two_columns(model), (across.ravel(), up.ravel()), strict=True)), {}, {}, steps**2)
    try:
        return across, up, Model(model).predict_proba(X, unseen="nan").reshape(steps, steps, -1)
    except ValueError as error:
        raise ValueError("boundary needs a formula that has a value all over the rectangle around the rows") from error


def _shade_chances(model: Fitted, ax: Any) -> None:
    across, up, chances = _chances_in_view(model, ax, _STEPS)
    chance = chances[..., 1]
    shading = ax.contourf(across, up, chance, np.linspace(0, 1, 11), cmap="coolwarm", alpha=0.35, zorder=0)
    ax.figure.colorbar(shading, ax=ax, label="Probability of the event")
    if np.nanmin(chance) < 0.5 < np.nanmax(chance):
        ax.contour(across, up, chance, [0.5], colors="black", linewidths=1.2)


def _shade_regions(model: Fitted, ax: Any) -> None:
    from matplotlib.colors import to_rgba_array

    likeliest = _chances_in_view(model, ax, _STEPS_FOR_REGIONS)[2].argmax(axis=2)
    image = to_rgba_array([f"C{place}" for place in range(len(model.classes))], alpha=0.2)[likeliest]
    ax.imshow(image, origin="lower", extent=(*ax.get_xlim(), *ax.get_ylim()), aspect="auto", zorder=0)
