"""The arguments of `fit`, and of all that take its options, as each row's roles and the rest."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ._errors import option
from ._input.sources import column_names
from ._options import Options, split_arguments

_WORD = re.compile(r"`([^`]+)`|([^\W\d][\w.]*)")


def read_arguments(X: Any, y: Any, fit_options: dict[str, Any], groups: Any = None) -> tuple[dict[str, Any], Options]:
    """A formula in place of ``y`` goes into the options, and its outcome becomes ``y``."""
    if isinstance(X, str) and "~" in X and not isinstance(y, str):
        raise ValueError("X is a formula, but the table comes first: fit(table, 'y ~ x')")
    roles, options = split_arguments(fit_options)
    roles |= {"y": y} if groups is None else {"y": y, "groups": groups}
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
