"""An estimator's rows, read by scikit-learn's rules.

scikit-learn makes numbers of any column that it can, be it categorical or text that spells numbers. The exception
here is an unordered categorical, whose owner has said that its codes are no quantity.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import assert_all_finite, column_or_1d, validate_data

from .._design.dataset import Part
from .._design.terms import Term, Terms
from .._errors import advising, counted, listing, warn
from .._families import FAMILIES
from .._families.binomial import are_proportions
from .._families.multinomial import doubt_about
from .._input.arrays import is_on_device, on_host, read_for_device, read_vector, with_dtype, without_torch_extras
from .._input.batch import Batch, Request, read_batch
from .._input.columns import Column, Factor, Levels, as_factor, as_numbers, reads_as_number
from .._input.dask_order import in_fixed_order
from .._input.sources import require_paired
from .._input.tables import as_predictor, as_table, read_series
from .._input.usable import has_fraction, read_for_fitting
from .._options import Options
from .._prepare import Prepared, prepare
from ..backends.arrays import Array
from ..backends.vectors import DeviceVector, extremes, fetched, looked_up

_FEWEST_CODES = 3  # two codes give the same predictions as numbers, but for the scale of their penalty
_ARRAY_RULES: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "ensure_all_finite": False}
_OUTRIGHT_ID = 0.9  # different labels for each row
_ADVICE = {
    "id": "drop it",
    "missing": "leave those rows out",
    "reference": "",
    "level": "by making it the first category",
    "ridge": "a smaller C",
    "separation": (
        "The estimator's coef_ is far along the separating direction, and its model_ has the limit. "
        "For finite estimates use a penalty, such as C=1, or merge or drop what separates."
    ),
}


class Training(NamedTuple):
    X: Any  # as `validated` gives it
    y: Array
    sample_weight: Array | None
    classes: Array
    prepared: Prepared  # with the classes' weights too, which may leave a class with none

    @classmethod
    def read(cls, estimator: Any, X: Any, y: Any, sample_weight: Any, options: Options, fits: int = 1) -> Training:
        if y is None:
            raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None")
        require_paired(X, y=y, sample_weight=sample_weight)
        is_declared = _is_categorical(y)
        X = validated(estimator, X, _has_labels(X), reset=True)
        y = _as_vector(y, is_on_device(X))
        labels = _labels(y, is_declared)
        family = FAMILIES["multinomial" if len(labels.levels) > 2 else "binomial"]
        with in_own_words(X):
            prepared = prepare(_read_for_training(X, labels), {}, options, family, fits)
        if prepared.terms.table is None and not prepared.terms.densified and hasattr(estimator, "feature_names_in_"):
            prepared = replace(prepared, terms=named_terms(prepared.terms, estimator.feature_names_in_))
        classes = _as_given(prepared.classes, y, labels)
        if (weight := sample_weight) is not None:
            weight = sample_weight = checked_weights(sample_weight, y.size, is_on_device(X))
        if estimator.class_weight is not None:
            weight = _with_class_weights(estimator.class_weight, classes, prepared.part(), weight)
        if weight is not None:
            prepared = replace(prepared.weighted_by(weight), has_survey_weights=has_fraction(weight))
        return cls(X, y, sample_weight, classes, prepared)

    @property
    def places(self) -> Array:
        """Of each row's class in `classes`."""
        return self.prepared.rows().outcome.astype(np.intp)

    def on_host(self) -> Training:
        """With labels and weights that scikit-learn's splitters and scorers can take."""
        return self._replace(y=fetched(self.y), sample_weight=fetched(self.sample_weight))


def validated(estimator: Any, X: Any, is_table: bool, reset: bool) -> Any:
    """X as scikit-learn takes it. A table that it would refuse for its text goes on as it is, as does a GPU array."""
    X = without_torch_extras(in_fixed_order(X, "X"))
    if is_table and (frame := as_frame(X)) is not None:
        X = frame.to_native()  # scikit-learn finds no names in a record batch
    if sparse.issparse(X) and X.format == "csr" and X.dtype.kind in "iu":  # such as counts of words
        X = with_dtype(X, np.float64)
    rules = {"skip_check_array": True} if is_table or is_on_device(X) else _ARRAY_RULES
    return validate_data(estimator, X, reset=reset, **rules)


def _is_matrix(X: Any) -> bool:
    return isinstance(X, np.ndarray) or sparse.issparse(X)


def precision(X: Any) -> type[np.floating[Any]]:
    """Of the results for a `validated` X."""
    dtype = X.__cuda_array_interface__["typestr"] if is_on_device(X) else X.dtype if _is_matrix(X) else np.float64
    return np.float32 if np.dtype(dtype) == np.float32 else np.float64


@contextmanager
def in_own_words(X: Any) -> Iterator[None]:
    """Messages advise only what an estimator can do, and a NaN in a matrix gets scikit-learn's own error."""
    try:
        with advising(**_ADVICE):
            yield
    except ValueError:
        if _is_matrix(X):
            assert_all_finite(X, input_name="X")
        raise


def as_frame(X: Any) -> Any:
    """A narwhals data frame, or None."""
    is_batch = type(X).__name__ == "RecordBatch"
    frame = nw.from_native(nw.dependencies.get_pyarrow().table(X) if is_batch else X, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def _has_labels(X: Any) -> bool:
    """Whether X is a table with a column that is not to be numbers."""
    if (frame := as_frame(X)) is None:
        return False
    others = (name for name, dtype in frame.schema.items() if not (dtype.is_numeric() or dtype == nw.Boolean))
    columns = {str(name): read_series(frame.get_column(name), f"column {name!r}") for name in others}
    return any(isinstance(column, Factor) for column in _as_meant(columns, X).values())


def _read_for_training(X: Any, y: Factor) -> Batch:
    table = None if isinstance(X, np.ndarray) else as_table(X)
    batch = read_for_fitting(X, {"y": y}, Request(features=None if table is None else table.names))
    if not isinstance(batch.predictors, dict):
        return batch
    columns = {name: as_predictor(column, name) for name, column in _as_meant(batch.predictors, X).items()}
    return replace(batch, predictors=columns)


def read_for_model(X: Any, request: Request) -> Batch:
    batch = read_batch(X, {}, request)
    if not isinstance(batch.predictors, dict):
        return batch
    numeric = batch.predictors.keys() - set(request.categorical)
    converted = {name: _numbers_if_possible(batch.predictors[name]) for name in numeric}
    return replace(batch, predictors=batch.predictors | converted)


def _as_meant(columns: dict[str, Column], X: Any) -> dict[str, Column]:
    """Columns of the table X: as numbers where they can be, unless they are unordered codes."""
    frame = as_frame(X)
    categorical = (name for name, dtype in frame.schema.items() if dtype == nw.Categorical)
    unordered = {str(name) for name in categorical if not nw.is_ordered_categorical(frame.get_column(name))}

    def is_coded(name: str, column: Column) -> bool:
        return name in unordered and isinstance(column, Factor) and len(column.levels) >= _FEWEST_CODES

    return {name: one if is_coded(name, one) else _numbers_if_possible(one) for name, one in columns.items()}


def _numbers_if_possible(column: Column) -> Column:
    # Unused categories count too, so that a fold which lacks the level "3+" is read as the others are.
    if not isinstance(column, Factor) or not all(map(reads_as_number, column.levels)):
        return column
    return np.asarray(np.array([*map(float, column.levels), np.nan])[column.codes])  # code -1 is a missing value


def named_terms(terms: Terms, names: Array) -> Terms:
    """A matrix's terms under the names of the frame that it was, unless those would be ambiguous."""
    if len({"Intercept", *names}) <= terms.size:
        return terms
    return Terms(tuple(map(Term.numeric, names.tolist())), terms.size)


def _as_vector(y: Any, on_device: bool) -> Any:
    """Numbers for an X that is on a GPU stay there, or go there."""
    y = without_torch_extras(y)
    if not (on_device and is_on_device(y) and len(y.__cuda_array_interface__["shape"]) == 1):
        y = column_or_1d(on_host(y), warn=True)
    return read_for_device(y, "y") if on_device and (is_on_device(y) or y.dtype.kind in "biuf") else y


def _as_given(classes: tuple[Any, ...], y: Array, labels: Factor) -> Array:
    """In y's own type."""
    if y.dtype.kind in "biuf":
        return np.array(classes, y.dtype)
    return np.asarray(y[[labels.is_level(label).argmax() for label in classes]])


def _is_categorical(y: Any) -> bool:
    if isinstance(y, np.ndarray):
        return False
    if isinstance(series := nw.from_native(y, series_only=True, pass_through=True), nw.Series):
        return series.dtype in (nw.Categorical, nw.Enum)
    return hasattr(y, "categories")  # pandas' own, outside a series


def _labels(y: Array, is_declared: bool) -> Factor:
    """A categorical dtype vouches that the labels are classes, however many. They are sorted all the same."""
    labels = as_factor(y if isinstance(y, DeviceVector) else read_vector(y, "y"))
    if len(found := labels.levels) <= 2:
        if are_proportions(found):
            raise ValueError(
                f"Unknown label type: continuous. y holds proportions ({listing(found)}), not classes; give "
                "each row once for each class with sample_weight, or use fastlogit.fit with trials"
            )
        return labels
    if any(isinstance(label, float) and np.isfinite(label) and not label.is_integer() for label in found):
        raise ValueError(
            f"Unknown label type: continuous. y has fractions among its {counted(len(found), 'different value')} "
            f"({listing(found, 3)}). Group them into classes; or if they are classes, convert them to text"
        )
    if not is_declared and not _warn_of_doubt(labels):
        return labels
    order = sorted(range(len(found)), key=lambda code: (isinstance(found[code], str), found[code]))
    return Factor([found[code] for code in order], np.r_[np.argsort(order), -1][labels.codes], declared=True)


def _warn_of_doubt(labels: Factor) -> bool:
    """Only an outright id is refused. Ensembles and folds drop a dtype, which would leave no way to insist."""
    is_finite = all(np.isfinite(label) for label in labels.levels if isinstance(label, float))  # or else it is refused
    if not is_finite or (doubt := doubt_about(Levels.of(labels), "y")) is None:
        return False
    if len(labels.levels) > _OUTRIGHT_ID * len(labels):
        raise ValueError(f"{doubt}. Group them into classes; or if they are classes, give y a categorical dtype")
    warn(f"{doubt}. Each is fitted as a class of its own")
    return True


def checked_weights(given: Any, n_rows: int, on_device: bool = False) -> Array:
    values = np.full(n_rows, given) if np.isscalar(given) else given
    weight = as_numbers((read_for_device if on_device else read_vector)(values, "sample_weight"), "sample_weight")
    if weight.size != n_rows or not (np.isfinite(few := extremes(weight)) & (few >= 0)).all():
        raise ValueError(f"sample_weight must hold {n_rows:,} finite values, none of them negative")
    if not few.any():
        raise ValueError("sample_weight must have at least one weight that is not zero")
    return weight


def _with_class_weights(class_weight: Any, classes: Array, part: Part, weight: Array | None) -> Array:
    if isinstance(class_weight, str) and class_weight == "balanced":  # scikit-learn 1.6 cannot balance weighted rows
        totals = part.reweighted(weight).class_totals()[0]
        by_class = np.divide(totals.mean(), totals, out=np.zeros(totals.size), where=totals > 0)
    elif isinstance(class_weight, dict):
        by_class = compute_class_weight(class_weight, classes=classes, y=classes)
    else:
        raise ValueError(f"class_weight must be 'balanced' or a dict from classes to weights, not {class_weight!r}")
    if not (np.isfinite(by_class) & (by_class >= 0)).all():
        raise ValueError(f"class_weight must hold finite weights, none of them negative, not {class_weight!r}")
    outcome = part.rows.outcome
    of_rows: Array = looked_up(by_class, outcome if isinstance(outcome, DeviceVector) else outcome.astype(np.intp))
    weight = of_rows if weight is None else of_rows * weight
    if not extremes(weight).any():
        raise ValueError("class_weight leaves no row with any weight")
    return weight
