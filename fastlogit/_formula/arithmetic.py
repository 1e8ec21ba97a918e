"""Arithmetic on columns, as in ``log(income / 1000)``: its values and its slopes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Operation(NamedTuple):
    symbol: str  # one of `OPERATIONS`
    operands: tuple[Expression, ...]


#: Text is the name of a column.
Expression: TypeAlias = Operation | str | float


class _Rule(NamedTuple):
    value: Callable[..., Any]
    partials: tuple[Callable[..., Any], ...]  # the derivative by each operand


FUNCTIONS = {
    "log": _Rule(np.log, (lambda x: 1 / x,)),
    "log1p": _Rule(np.log1p, (lambda x: 1 / (1 + x),)),
    "exp": _Rule(np.exp, (np.exp,)),
    "sqrt": _Rule(np.sqrt, (lambda x: 0.5 / np.sqrt(x),)),
    "abs": _Rule(np.abs, (np.sign,)),
}
OPERATIONS = FUNCTIONS | {
    "negative": _Rule(np.negative, (lambda x: -1.0,)),
    "+": _Rule(np.add, (lambda x, y: 1.0, lambda x, y: 1.0)),
    "-": _Rule(np.subtract, (lambda x, y: 1.0, lambda x, y: -1.0)),
    "*": _Rule(np.multiply, (lambda x, y: y, lambda x, y: x)),
    "/": _Rule(np.divide, (lambda x, y: 1 / y, lambda x, y: -x / y**2)),
    "^": _Rule(np.power, (lambda x, y: y * x ** (y - 1), lambda x, y: np.log(x) * x**y)),
}


def columns_in(expression: Expression) -> tuple[str, ...]:
    return (expression,) if isinstance(expression, str) else tuple(dict.fromkeys(_leaves(expression)))


def _leaves(expression: Expression) -> Iterator[str]:
    for operand in expression.operands if isinstance(expression, Operation) else ():
        yield from columns_in(operand)


def value(expression: Expression, columns: Mapping[str, Any]) -> Any:
    """Outside a function's domain it is not finite."""
    if isinstance(expression, Operation):
        return OPERATIONS[expression.symbol].value(*(value(operand, columns) for operand in expression.operands))
    return columns[expression] if isinstance(expression, str) else np.float64(expression)


def slope(expression: Expression, columns: Mapping[str, Any], column: str) -> Any:
    """The derivative by one column, from the chain rule. It is a single number if it is the same in all rows."""
    if not isinstance(expression, Operation):
        return float(expression == column)
    values = [value(operand, columns) for operand in expression.operands]
    pairs = zip(expression.operands, OPERATIONS[expression.symbol].partials, strict=True)
    return sum(partial(*values) * slope(one, columns, column) for one, partial in pairs if column in columns_in(one))
