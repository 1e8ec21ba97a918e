"""The arguments of `fit`, and of all that take its options, as each row's roles and the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ._errors import flag, option
from ._input.sources import column_names
from ._options import SECOND_CLUSTER, Options, split_arguments

_WORD = re.compile(r"`([^`]+)`|([^\W\d][\w.]*)")
_MOST_LISTED = 5  # a longer list is surely of labels


def read_arguments(
    X: Any, y: Any, fit_options: dict[str, Any], more_roles: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], Options]:
    """A formula in place of ``y`` goes into the options, and its outcome becomes ``y``."""
    if isinstance(X, str) and "~" in X and not isinstance(y, str):
        raise ValueError("X is a formula, but the table comes first: fit(table, 'y ~ x')")
    roles, options = split_arguments(fit_options)
    roles |= {"y": y, **(more_roles or {})}
    if (pair := _two_clusterings(X, roles["cluster"])) is not None:
        if pair[1] is not None and (roles["survey_weight"] is not None or roles["strata"] is not None):
            raise ValueError(f"a survey has one kind of sampling unit, so its {flag('cluster')} cannot be two")
        roles["cluster"], roles[SECOND_CLUSTER] = pair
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
    if formula.intercept and not options.fit_intercept:
        raise ValueError(f"the formula asks for an intercept, but {option('fit_intercept', False)} for none")
    fit_intercept = options.fit_intercept and formula.intercept is not False
    return roles | {"y": formula.outcome}, replace(options, formula=formula, fit_intercept=fit_intercept)


def _two_clusterings(X: Any, cluster: Any) -> tuple[Any, Any] | None:
    """A list may hold two names of columns, two vectors, or else each row's label."""
    if not isinstance(cluster, list | tuple) or not 0 < len(cluster) <= _MOST_LISTED:
        return None
    names = [one for one in cluster if isinstance(one, str)]
    if not all(isinstance(one, str) or hasattr(one, "__len__") for one in cluster):
        return None
    if len(names) == len(cluster) and {*names}.isdisjoint(column_names(X, names)[0]):
        return None
    if len(cluster) > 2:
        raise ValueError(f"{flag('cluster')} takes one clustering or two, but was given {len(cluster)}")
    return cluster[0], cluster[1] if len(cluster) == 2 else None
