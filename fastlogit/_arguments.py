"""The arguments of `fit`, and of all that take its options, as each row's roles and the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ._errors import flag, option
from ._families import FAMILIES
from ._input.batch import BY
from ._input.sources import column_names
from ._options import SECOND_CLUSTER, Options, require_choice, split_arguments

_WORD = re.compile(r"`([^`]+)`|([^\W\d][\w.]*)")
_MOST_LISTED = len(BY)  # a longer list is surely of labels


def read_arguments(
    X: Any, y: Any, fit_options: dict[str, Any], more_roles: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], Options]:
    """A formula in place of ``y`` goes into the options, and its outcome becomes ``y``."""
    if isinstance(X, str) and "~" in X and not isinstance(y, str):
        raise ValueError("X is a formula, but the table comes first: fit(table, 'y ~ x')")
    roles, options = split_arguments(fit_options)
    require_choice("family", options.family, tuple(FAMILIES))
    refuses = FAMILIES[options.family].refuses
    for name, reason in refuses.items():
        if options.firth if name == "firth" else fit_options.get(name) is not None:
            raise ValueError(f"{flag(name)} cannot go with {option('family', options.family)}: {reason}")
    roles |= {"y": y, **(more_roles or {})}
    if len(clusters := as_several(X, roles["cluster"])) > 2:
        raise ValueError(f"{flag('cluster')} takes one clustering or two, but was given {len(clusters)}")
    if clusters[1:] and (roles["survey_weight"] is not None or roles["strata"] is not None):
        raise ValueError(f"a survey has one kind of sampling unit, so its {flag('cluster')} cannot be two")
    roles |= dict(zip(("cluster", SECOND_CLUSTER), clusters, strict=False))
    if not (isinstance(y, str) and "~" in y):
        return roles, options
    words = [quoted or bare for quoted, bare in _WORD.findall(y)]
    columns, offered = column_names(X, [y, *words])
    if y in columns:
        return roles, options
    if not columns:
        raise ValueError("a formula needs X to be a table with named columns, such as a data frame or scanned files")
    from ._formula.formula import Formula

    taken = {name for name in roles.values() if isinstance(name, str)}
    formula = Formula.parse(y, columns, [name for name in offered if name not in taken])
    if formula.absorbed and (because := refuses.get("fixed effects")):
        raise ValueError(f"fixed effects after | cannot go with {option('family', options.family)}: {because}")
    if formula.intercept and not options.fit_intercept:
        raise ValueError(f"the formula asks for an intercept, but {option('fit_intercept', False)} for none")
    fit_intercept = options.fit_intercept and formula.intercept is not False
    return roles | {"y": formula.outcome}, replace(options, formula=formula, fit_intercept=fit_intercept)


def as_several(X: Any, given: Any) -> list[Any]:
    """The columns that an argument stands for. A list may hold names of columns, or vectors, or each row's label."""
    if not isinstance(given, list | tuple) or not 0 < len(given) <= _MOST_LISTED:
        return [given]
    if not all(isinstance(one, str) for one in given):
        return list(given) if all(hasattr(one, "__len__") for one in given) else [given]
    columns = column_names(X, given)[0]
    return list(given) if columns and (len(given) <= 2 or not {*given}.isdisjoint(columns)) else [given]
