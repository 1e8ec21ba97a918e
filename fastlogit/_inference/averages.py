"""Predictions averaged over rows, as they would be with some columns changed, and their gradients.

Arrays here have the rows last. Their "events" are the classes whose probabilities the family reports.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._design.frame import Cells, Frame
from .._design.variables import Term
from .._model.scoring import Scorer
from ..backends.arrays import Array
from ..backends.block_matrix import BlockMatrix
from ..backends.caching import cached_property

_MOST_VECTORS = 16  # of weights that share one product with the design


class Risk(NamedTuple):
    """The probabilities, with these columns at these values in every row."""

    settings: Mapping[str, Any]


class Slope(NamedTuple):
    """Their derivatives by a column."""

    column: str


class UnitSlope(NamedTuple):
    """Their derivatives by one linear predictor. Any column that enters only as itself has a combination of these."""

    predictor: int


Quantity = Risk | Slope | UnitSlope


class Averages(NamedTuple):
    """Weighted sums over rows. The first axis runs through the quantities."""

    weight: float
    values: Array  # (quantities, events)
    gradients: Array  # (quantities, events, columns of the design, linear predictors); or with no columns
    # The last two have no columns unless some coefficient lacks an estimate.
    cells: Array  # (quantities, columns): the design as a risk has it, or its slopes
    observed: Array  # (columns,): the design as it is

    def plus(self, other: Averages) -> Averages:
        for ours, theirs in zip(self[1:], other[1:], strict=True):
            ours += theirs
        return self._replace(weight=self.weight + other.weight)


class Averager:
    """What all runs of rows share."""

    def __init__(self, scorer: Scorer, quantities: Sequence[Quantity], with_gradients: bool, with_cells: bool):
        self.scorer, self.quantities = scorer, quantities
        self.with_gradients, self.with_cells = with_gradients, with_cells
        vectors = [one for one in (scorer.theta, scorer.direction, scorer.probes) if one is not None]
        #: A row for each linear predictor. Under separation, as many more for its direction, and then any probes.
        self.coefficients = np.ascontiguousarray(np.column_stack(vectors).T)
        self.depth, self.n_events = scorer.family.depth, len(scorer.family.events)
        self._terms: defaultdict[str, dict[int, tuple[Term, Array]]] = defaultdict(dict)
        for number, (term, places) in enumerate(scorer.terms.whole()):
            for name in (name for variable in term.variables for name in variable.columns):
                self._terms[name][number] = term, scorer.terms.columns[places]

    def terms_using(self, names: tuple[str, ...]) -> list[tuple[Term, Array]]:
        """Each with its columns in the design."""
        return list({number: pair for name in names for number, pair in self._terms[name].items()}.values())

    def totals(self, frame: Frame, matrix: BlockMatrix, weight: Array, offset: Array | None) -> Averages:
        """Over one run of rows."""
        count, depth, run = len(self.quantities), self.depth, _Run(self, frame, matrix, weight, offset)
        gradients = np.zeros((count, self.n_events, self.coefficients.shape[1] * self.with_gradients, depth))
        observed = matrix.transposed_times(run.uneven_weight) if self.with_cells else np.empty(0)
        cells = np.outer([isinstance(quantity, Risk) for quantity in self.quantities], observed)
        totals = Averages(float(weight.sum()), np.zeros((count, self.n_events)), gradients, cells, observed)
        step = max(1, _MOST_VECTORS // (self.n_events * depth))
        for first in range(0, count, step):
            run.fill(totals, range(first, min(first + step, count)))
        return totals


class _Change(NamedTuple):
    """One quantity in each row, with its derivatives by the linear predictors. All are weighted."""

    values: Array  # (events, rows)
    by_eta: Array  # (events, linear predictors, rows)
    cells: list[tuple[Cells, Array]]  # of the terms that are changed or differentiated, and their columns


class _Run:
    def __init__(
        self, shared: Averager, frame: Frame, matrix: BlockMatrix, weight: Array, offset: Array | None
    ) -> None:
        self._shared, self._frame, self._weight, self._matrix = shared, frame, weight, matrix
        self._products = np.ascontiguousarray((self._matrix @ shared.coefficients.T).T)
        if offset is not None:
            self._products[0] += offset
        self._family = shared.scorer.family
        self._removed: tuple[tuple[str, ...], Array] | None = None

    def fill(self, totals: Averages, numbers: range) -> None:
        shared, depth = self._shared, self._shared.depth
        quantities = [shared.quantities[number] for number in numbers]
        changes = [self._risk(one) if isinstance(one, Risk) else self._slope(one) for one in quantities]
        totals.values[numbers] = [change.values.sum(axis=1) for change in changes]
        if shared.with_gradients:
            sums = self._matrix.transposed_times(np.concatenate([_flat(change.by_eta) for change in changes]).T)
            totals.gradients[numbers] = sums.reshape(-1, len(numbers), shared.n_events, depth).transpose(1, 2, 0, 3)
        for number, quantity, change in zip(numbers, quantities, changes, strict=True):
            self._amend(totals.gradients[number], totals.cells[number], change, isinstance(quantity, Risk))

    def _amend(self, gradient: Array, sums: Array, change: _Change, is_risk: bool) -> None:
        """A risk has its own cells in place of the design's. A slope depends on its cells beside the design's."""
        for cells, columns in change.cells:
            if self._shared.with_cells:
                own = cells.transposed_times(self.uneven_weight[None])[0]
                sums[columns] = own if is_risk else sums[columns] + own
            if self._shared.with_gradients:
                own = cells.transposed_times(_flat(change.by_eta if is_risk else self._jacobian))
                own = own.reshape(self._shared.n_events, self._shared.depth, columns.size).transpose(0, 2, 1)
                gradient[:, columns] = own if is_risk else gradient[:, columns] + own

    def _risk(self, risk: Risk) -> _Change:
        terms = self._shared.terms_using(names := tuple(risk.settings))
        frame = self._frame.setting(risk.settings, (one for term, _ in terms for one in term.variables))
        cells = [(frame.cells(term), columns) for term, columns in terms]
        eta, risks = self._response(self._without(names) + self._times(cells))
        by_eta = self._family.jacobian(eta, risks)
        by_eta *= self._weight
        return _Change(risks * self._weight, by_eta, cells)

    def _slope(self, slope: Slope | UnitSlope) -> _Change:
        if isinstance(slope, UnitSlope):
            cells, rates = [], np.eye(self._shared.depth)[slope.predictor, :, None]
        else:
            cells = [
                (self._frame.cells(term, (variable, slope.column)), columns)
                for term, columns in self._shared.terms_using((slope.column,))
                for variable in term.variables
                if slope.column in variable.columns
            ]
            rates = self._times(cells)[: self._shared.depth]
        by_eta = self._family.slope_jacobian(*self._observed, rates * self._weight)
        return _Change((self._jacobian * rates).sum(axis=1), by_eta, cells)

    @cached_property
    def uneven_weight(self) -> Array:
        """In a balanced design, cells that are not zero would add up to zero with the weights themselves."""
        return np.asarray(self._weight * (2 + np.cos(np.arange(self._weight.size))))

    @cached_property
    def _observed(self) -> tuple[Array, Array]:
        return self._response(self._products)

    def _response(self, products: Array) -> tuple[Array, Array]:
        """The linear predictors and the risks, from the rows' products with the `Averager.coefficients`."""
        family, scorer = self._family, self._shared.scorer
        if scorer.direction is None:
            return products, family.risks(products)
        eta, moves, probed = np.split(products, [family.depth, 2 * family.depth])
        risks = family.risks(eta := family.in_the_limit(eta.T, moves.T, scorer.tolerance).T)
        return eta, np.where(scorer.is_unsettled(probed.T), np.nan, risks) if len(probed) else risks

    @cached_property
    def _jacobian(self) -> Array:
        """Of the probabilities by the linear predictors, weighted."""
        return np.asarray(self._family.jacobian(*self._observed) * self._weight)

    def _without(self, names: tuple[str, ...]) -> Array:
        """The products without the terms that use these columns. The last are kept, for a factor's next level."""
        if self._removed is None or names != self._removed[0]:
            cells = [(self._frame.cells(term), columns) for term, columns in self._shared.terms_using(names)]
            self._removed = names, self._products - self._times(cells)
        return self._removed[1]

    def _times(self, cells: list[tuple[Cells, Array]]) -> Array:
        first, *rest = (one.times(self._shared.coefficients[:, columns]) for one, columns in cells)
        return np.asarray(sum(rest, first))


def _flat(by_eta: Array) -> Array:
    return by_eta.reshape(-1, by_eta.shape[-1])
