"""The model file: versioned, strict JSON that is exact to the bit. docs/model_file.md describes it."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from .._atomic import replacing
from .._design.fills import Fill
from .._design.terms import Term, Terms, Variable
from .._families import FAMILIES, Family
from .._formula.bases import Basis, Polynomials, Spline
from .._formula.calls import Operand, parse_call
from ..backends.arrays import Array
from .consistency import contradictions
from .covariance import Clustering, PackedCovariance
from .fitted import Fitted
from .record import FixedEffects, Indeterminacy, Limit, Record

LABEL = (str, int, float, bool)


def numbers(content: dict[str, Any], name: str, shape: tuple[int, ...]) -> Array:
    spelled = np.array(content[name], object)
    if spelled.shape == (0,) and shape[:1] == (0,):  # an empty list does not show how long its rows would be
        return np.empty(shape)
    is_numeric = all(type(one) in (int, float) or one in ("inf", "-inf", "nan") for one in spelled.flat)
    require(spelled.shape == shape and is_numeric, name)
    return spelled.astype(np.float64)


def item(content: dict[str, Any], name: str, kind: Any) -> Any:
    # To Python, though not to JSON, true and false are integers.
    require(isinstance(content[name], kind) and isinstance(content[name], bool) == (kind is bool), name)
    return content[name]


def items(content: dict[str, Any], name: str, kind: Any) -> tuple[Any, ...]:
    require(all(isinstance(one, kind) for one in item(content, name, list)), name)
    return tuple(content[name])


def require(condition: Any, name: str) -> None:
    if not condition:
        raise ValueError(f"its {name!r} is not valid")


def spell_terms(terms: Terms) -> dict[str, Any]:
    places = {variable.name: place for place, variable in enumerate(terms.variables)}
    table = [
        {
            "features": [places[variable.name] for variable in term.variables],
            "has_reference": [variable.has_reference for variable in term.variables],
        }
        for term in terms.table or ()
    ]
    return {
        "formula": terms.formula,
        "features": None if terms.table is None else [_spell_variable(variable) for variable in terms.variables],
        "terms": table,
        "fills": [fill._asdict() for fill in terms.fills],
        "zero_or_one": terms.zero_or_one,
        "densified": terms.densified,
        "absorbed": [{"name": factor.name, "levels": factor.levels} for factor in terms.absorbed],
    }


def _spell_variable(variable: Variable) -> dict[str, Any]:
    basis = variable.basis
    fixed = {"centres": basis.centres, "norms": basis.norms} if isinstance(basis, Polynomials) else None
    return {
        "name": variable.name,
        "levels": variable.levels,
        "is_call": variable.formula is not None,
        "basis": {"knots": basis.knots} if isinstance(basis, Spline) else fixed,
    }


def terms_from_version_1(features: list[dict[str, Any]] | None) -> dict[str, Any]:
    """Each feature was a column, and a term by itself."""
    table = [{"features": [at], "has_reference": [one["has_reference"]]} for at, one in enumerate(features or ())]
    plain = features and [{**one, "is_call": False, "basis": None} for one in features]
    return {"formula": None, "features": plain, "terms": table, "fills": [], "zero_or_one": None, "absorbed": []}


def read_terms(content: dict[str, Any], n_terms: int) -> Terms:
    densified = items(content, "densified", int)
    require(list(densified) == sorted(set(densified)) and all(0 <= one < n_terms for one in densified), "densified")
    if content["features"] is None:
        require(not any(content[name] for name in ("formula", "terms", "fills", "zero_or_one", "absorbed")), "features")
        return Terms(None, n_terms, densified)
    variables = [_read_variable(one) for one in item(content, "features", list)]
    table = [_read_term(one, variables) for one in item(content, "terms", list)]
    require(sum(term.size for term in table) == n_terms and len({*table}) == len(table), "terms")
    fills = tuple(_read_fill(one) for one in item(content, "fills", list))
    zero_or_one = None if content["zero_or_one"] is None else items(content, "zero_or_one", str)
    absorbed = tuple(_read_variable(one | {"is_call": False, "basis": None}) for one in item(content, "absorbed", list))
    terms = Terms.of_table(table, item(content, "formula", str | None), fills, zero_or_one, absorbed)
    require(len({one.name for one in absorbed if one.levels}) == len(absorbed), "absorbed")
    require(terms.formula or not absorbed, "absorbed")
    require({*(zero_or_one or ())} <= {*(terms.predictors or ())}, "zero_or_one")
    require(zero_or_one is not None or not (terms.formula or fills), "zero_or_one")
    require(len(terms.variables) == len(variables) and not densified, "features")
    require(terms.formula is not None or all(term.column is not None or term.factor for term in table), "formula")
    require(not fills or _are_used(terms), "fills")
    return terms


def _read_variable(content: dict[str, Any]) -> Variable:
    """A call is read from its name, by the parser that read the formula. Nothing is run."""
    name, levels = item(content, "name", str), None if content["levels"] is None else items(content, "levels", LABEL)
    require(levels is None or 0 < len(levels) == len(set(levels)), "levels")
    if not item(content, "is_call", bool):
        require(content["basis"] is None, "basis")
        return Variable(name, levels)
    call = parse_call(name)
    require((call.function == "C") == (levels is not None), "levels")
    if call.function in (None, "C"):
        require(content["basis"] is None, "basis")
        return Variable(name, levels, formula=call.expression)
    return Variable(name, formula=call.expression, basis=_read_basis(item(content, "basis", dict), call))


def _read_basis(content: dict[str, Any], call: Operand) -> Basis:
    if call.function == "poly":
        centres, norms = numbers(content, "centres", (call.size,)), numbers(content, "norms", (call.size + 1,))
        require(np.isfinite(np.r_[centres, norms]).all() and norms.min() > 0, "basis")
        return Polynomials(tuple(centres.tolist()), tuple(norms.tolist()))
    knots = numbers(content, "knots", (len(content["knots"]),))
    spline, gaps = Spline(str(call.function), tuple(knots.tolist())), np.diff(knots)
    require(spline.size == call.size and np.isfinite(knots).all() and gaps.min() >= 0 and gaps[[0, -1]].all(), "knots")
    return spline


def _read_term(content: dict[str, Any], variables: list[Variable]) -> Term:
    places, flags = items(content, "features", int), items(content, "has_reference", bool)
    require(len({*places}) == len(flags) > 0 and all(0 <= place < len(variables) for place in places), "terms")
    term = Term(tuple(variables[at]._replace(has_reference=flag) for at, flag in zip(places, flags, strict=True)))
    require(all(variable.levels or not variable.has_reference for variable in term.variables), "has_reference")
    return term


def _read_fill(content: dict[str, Any]) -> Fill:
    is_level, value = item(content, "is_level", bool), content["value"]
    require(isinstance(value, LABEL) if is_level else isinstance(value, float) and math.isfinite(value), "fills")
    return Fill(item(content, "column", str), value, is_level)


def _are_used(terms: Terms) -> bool:
    """Whether each fill is for a predictor of its own, which has its level or its indicator."""
    variables = [*terms.variables, *terms.absorbed]
    levels = {variable.columns[0]: variable.levels for variable in variables if variable.levels}
    columns = {fill.column for fill in terms.fills} & {*(terms.predictors or ())}
    return len(columns) == len(terms.fills) and all(
        fill.value in levels.get(fill.column, (fill.value,)) if fill.is_level else fill.indicator in terms.names
        for fill in terms.fills
    )


FORMAT, VERSION = "fastlogit-model", 3
_MOST_BLANK_ROWS = 100  # of NaN in a covariance that is written whole; more would be most of the file
_RECORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(["alpha", "l1_ratio", "weight"], int | float),
    **dict.fromkeys(["standardize", "firth", "fit_intercept", "has_survey_weights"], bool),
    "missing": str,
    **dict.fromkeys(["covariance", "bias_correction"], str | None),
    **dict.fromkeys(["clusters", "second_clusters", "strata", "cluster_freedom"], int | None),
    **dict.fromkeys(["dropped", "effects", "left_out"], int),
}


def save(model: Fitted, path: str | os.PathLike[str]) -> None:
    text = json.dumps(_to_json(model), allow_nan=False)
    with replacing(path) as file:
        file.write(text + "\n")


def read(path: str | os.PathLike[str]) -> Fitted:
    name = os.fspath(path)
    try:
        content = json.loads(Path(path).read_bytes(), parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is damaged, or is not a fastlogit model: it is not JSON ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{name} is not a fastlogit model")
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"{name} has format version {version}, newer than this release's {VERSION}; upgrade fastlogit")
    try:
        require(item(content, "version", int) >= 1, "version")
        for migrate in (_from_version_1, _from_version_2)[content["version"] - 1 :]:
            content = migrate(content)
        model = _from_json(content)
        for contradiction in contradictions(model):
            raise ValueError(contradiction)
        return model
    except KeyError as error:
        raise ValueError(f"{name} is damaged: it lacks {error}") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is damaged: {error}") from None


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is no number in strict JSON")


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 was binomial. It read weights as frequencies, had no undetermined terms, and penalised all alike."""
    added: dict[str, Any] = {"has_survey_weights": False, "penalty_factor": None, "class_weights": [], "strata": None}
    added |= {"second_clusters": None, "effects": 0, "left_out": 0}
    content = content | terms_from_version_1(content["features"]) | {"fit": content["fit"] | added}
    content |= dict.fromkeys(["reference", "covariance_root", "null_directions", "fixed_effects"])
    return content | {"family": "binomial", "undetermined": []}


def _from_version_2(content: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had no bias correction or indeterminacy, normal tails for clusters, and a fill for every predictor."""
    added = {"uncorrected": None, "adjustment": "nan", "leverage": 0.0, "mix": None}
    effects = content["fixed_effects"] and content["fixed_effects"] | added
    fills = [fill for fill in content["fills"] if item(fill, "is_indicated", bool)]
    content = content | {"limit": content["limit"] and content["limit"] | {"exclusions": None, "mix": None}}
    record = content["fit"] | {"bias_correction": None, "cluster_freedom": None}
    events = item(record, "events", int | float)  # all that a binomial model kept of its classes' weights
    record["class_weights"] = record["class_weights"] or [item(record, "weight", int | float) - events, events]
    return content | {"fixed_effects": effects, "fills": fills, "indeterminacy": None, "clusterings": [], "fit": record}


def _to_json(model: Fitted) -> dict[str, Any]:
    record, packed = model.record, model.packed_covariance
    clusterings = packed.clusterings if packed else ()
    return {
        "format": FORMAT,
        "version": VERSION,
        "family": model.family.name,
        "classes": model.classes,
        "reference": model.family.reference_class(model.classes),
        **spell_terms(model.design_terms),
        **{name: _spell(getattr(model, name)) for name in ("intercept", "coef")},
        "covariance": _spell_covariance(packed) if packed else None,
        "covariance_root": _spell(packed.exact_root) if packed and packed.needs_exact_root else None,
        "clusterings": [_spell_fields(one) | {"n_clusters": one.n_clusters} for one in clusterings],
        "null_directions": _spell(model.null_directions),
        "indeterminacy": _spell_fields(model.indeterminacy),
        "limit": _spell_fields(model.limit),
        "fixed_effects": _spell_fields(model.absorbed),
        **{name: getattr(model, name) for name in ("aliased", "separated", "undetermined")},
        **{name: getattr(model, name) for name in ("backend", "solver", "converged", "n_rows")},
        **{name: _spell(getattr(model, name)) for name in ("loglik", "null_loglik", "loss_history")},
        "fit": {**record._asdict(), "roles": dict(record.roles), "events": record.class_weights[-1]},
    }


def _spell(values: Array | float | None) -> Any:
    """JSON has no infinity or NaN, so those become the strings "inf", "-inf" and "nan"."""
    if values is None:
        return None
    array = np.asarray(values, np.float64)
    spelled, special = array.astype(object), ~np.isfinite(array)
    spelled[special] = [str(value) for value in array[special].tolist()]
    return spelled.tolist()


def _spell_fields(fields: Limit | FixedEffects | Indeterminacy | Clustering | None) -> Any:
    return None if fields is None else {name: _spell(value) for name, value in fields._asdict().items()}


def _spell_covariance(packed: PackedCovariance) -> Any:
    if packed.size - packed.places.size <= _MOST_BLANK_ROWS:
        return _spell(packed.unpacked())
    return {"places": packed.places.tolist(), "cells": _spell(packed.cells.ravel())}


def _from_json(content: dict[str, Any]) -> Fitted:
    classes = items(content, "classes", LABEL)
    family = _read_family(content, classes)
    by_class = family.shape
    n_terms = len(content["coef"][0] if by_class and content["coef"] else content["coef"])
    coef, intercept = numbers(content, "coef", (*by_class, n_terms)), numbers(content, "intercept", by_class)
    require(not (np.isnan(coef).any() or np.isnan(intercept).any()), "coef")
    terms, record = read_terms(content, n_terms), _read_record(content["fit"], n_terms, len(classes))
    n_levels = sum(factor.size for factor in terms.absorbed)
    require(content["covariance"] is not None or content["clusterings"] == [], "clusterings")
    size = int(family.layout(terms, classes).listed(record.fit_intercept, bool(record.alpha)).sum())
    return Fitted(
        coef=coef,
        intercept=intercept if by_class else float(intercept),
        classes=classes,
        backend=item(content, "backend", str),
        solver=item(content, "solver", str),
        converged=item(content, "converged", bool),
        loss_history=numbers(content, "loss_history", (len(content["loss_history"]),)),
        n_rows=item(content, "n_rows", int),
        loglik=float(numbers(content, "loglik", ())),
        null_loglik=float(numbers(content, "null_loglik", ())),
        aliased=items(content, "aliased", str),
        separated=items(content, "separated", str),
        undetermined=items(content, "undetermined", str),
        packed_covariance=None if content["covariance"] is None else _read_covariance(content, size),
        design_terms=terms,
        record=record,
        limit=_read_limit(content["limit"], (*by_class, 1 + n_terms), len(classes)),
        family=family,
        null_directions=_read_null_directions(content, 1 + n_terms),
        absorbed=_read_fixed_effects(content["fixed_effects"], n_levels, n_terms),
        indeterminacy=_read_indeterminacy(content["indeterminacy"], 1 + n_terms + n_levels),
    )


def _read_family(content: dict[str, Any], classes: tuple[Any, ...]) -> Family:
    name, reference = item(content, "family", str), content["reference"]
    require(name in FAMILIES, "family")
    require(len(set(classes)) == len(classes) >= 2, "classes")
    require(reference is None if FAMILIES[name].reference is None else reference in classes, "reference")
    require((family := FAMILIES[name].among(classes, reference, "y")).n_classes == len(classes), "classes")
    return family


def _read_record(content: dict[str, Any], n_terms: int, n_classes: int) -> Record:
    roles = tuple((role, item(content["roles"], role, str | None)) for role in content["roles"])
    settings = {name: item(content, name, kind) for name, kind in _RECORD_TYPES.items()}
    if content["penalty_factor"] is not None:
        settings["penalty_factor"] = tuple(numbers(content, "penalty_factor", (n_terms,)).tolist())
    settings["class_weights"] = tuple(numbers(content, "class_weights", (n_classes,)).tolist())
    require(item(content, "events", int | float) == settings["class_weights"][-1], "events")
    return Record(**settings, roles=roles, notes=items(content, "notes", str))


def _read_covariance(content: dict[str, Any], size: int) -> PackedCovariance:
    packed = _read_cells(content, size)
    clusterings = tuple(_read_clustering(one, packed.places.size) for one in item(content, "clusterings", list))
    require(len({one.meat.shape for one in clusterings}) <= 1, "clusterings")
    packed = packed._replace(clusterings=clusterings)
    if content["covariance_root"] is None:
        return packed
    rank = np.size(content["covariance_root"][:1])
    return packed._replace(exact_root=numbers(content, "covariance_root", (packed.places.size, rank)))


def _read_clustering(content: dict[str, Any], n_places: int) -> Clustering:
    size = len(content["meat"])
    shapes: dict[str, tuple[int, ...]] = {"root": (n_places, size), "meat": (size, size)}
    shapes |= {} if content["leverage"] is None else {"leverage": (size,), "overlap": (size, size)}
    arrays = {name: numbers(content, name, shape) for name, shape in shapes.items()}
    require(all(np.isfinite(array).all() for array in arrays.values()), "clusterings")
    return Clustering(item(content, "n_clusters", int), **arrays)


def _read_cells(content: dict[str, Any], size: int) -> PackedCovariance:
    if not isinstance(packed := content["covariance"], dict):
        return PackedCovariance.of(numbers(content, "covariance", (size, size)))
    places = items(packed, "places", int)
    require(list(places) == sorted(set(places)) and all(0 <= place < size for place in places), "places")
    cells = numbers(packed, "cells", (len(places) ** 2,))
    return PackedCovariance(size, np.array(places, int), cells.reshape(len(places), len(places)))


def _read_null_directions(content: dict[str, Any], width: int) -> Array | None:
    if content["null_directions"] is None:
        return None
    directions = numbers(content, "null_directions", (len(content["null_directions"]), width))
    require(np.isfinite(directions).all() and content["aliased"], "null_directions")
    return directions


def _read_indeterminacy(content: dict[str, Any] | None, width: int) -> Indeterminacy | None:
    if content is None:
        return None
    direction, tolerance = numbers(content, "direction", (width,)), float(numbers(content, "tolerance", ()))
    require(np.isfinite(direction).all() and 0 < tolerance < math.inf, "indeterminacy")
    return Indeterminacy(direction, tolerance)


def _read_fixed_effects(content: dict[str, Any] | None, n_levels: int, n_terms: int) -> FixedEffects | None:
    require((content is None) == (not n_levels), "fixed_effects")
    if content is None:
        return None
    values, tolerance = numbers(content, "values", (n_levels,)), float(numbers(content, "tolerance", ()))
    direction = None if content["direction"] is None else numbers(content, "direction", (n_levels,))
    require(np.isfinite(values if direction is None else direction).all() and 0 <= tolerance < 1, "fixed_effects")
    uncorrected = None if content["uncorrected"] is None else numbers(content, "uncorrected", (n_terms,))
    adjustment, leverage = (float(numbers(content, name, ())) for name in ("adjustment", "leverage"))
    require(not math.isinf(adjustment) and 0 <= leverage < math.inf, "fixed_effects")
    mix = None if content["mix"] is None else numbers(content, "mix", (1 + n_terms + n_levels,))
    return FixedEffects(values, direction, tolerance, uncorrected, adjustment, leverage, mix)


def _read_limit(content: dict[str, Any] | None, shape: tuple[int, ...], n_classes: int) -> Limit | None:
    if content is None:
        return None
    finite, direction = (numbers(content, name, shape) for name in ("finite", "direction"))
    tolerance = float(numbers(content, "tolerance", ()))
    require(math.isfinite(finite.sum() + direction.sum() + tolerance) and tolerance >= 0, "limit")
    exclusions = None if content["exclusions"] is None else numbers(content, "exclusions", (n_classes, shape[-1]))
    mix = None if content["mix"] is None else numbers(content, "mix", shape)
    return Limit(finite, direction, tolerance, exclusions, mix)
