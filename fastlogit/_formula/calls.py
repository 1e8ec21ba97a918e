"""The calls in a formula, such as ``ns(log(age), 4)``: how they are read, and their values and slopes.

Python's parser gives the syntax tree, and nothing runs it: each node that is allowed becomes an `Expression`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from .._errors import flag, listing


class Operation(NamedTuple):
    symbol: str  # one of `_OPERATIONS`
    operands: tuple[Expression, ...]


#: Text is the name of a column.
Expression: TypeAlias = Operation | str | float


class Operand(NamedTuple):
    """What a formula's operators join: a column or a call."""

    name: str
    expression: Expression
    function: str | None = None  # "C", or one of `_BASES`, which takes the expression's values
    size: int = 1  # of a basis


class _Rule(NamedTuple):
    value: Callable[..., Any]
    partials: tuple[Callable[..., Any], ...]  # the derivative by each operand


_FUNCTIONS = {
    "log": _Rule(np.log, (lambda x: 1 / x,)),
    "log1p": _Rule(np.log1p, (lambda x: 1 / (1 + x),)),
    "exp": _Rule(np.exp, (np.exp,)),
    "sqrt": _Rule(np.sqrt, (lambda x: 0.5 / np.sqrt(x),)),
    "abs": _Rule(np.abs, (np.sign,)),
}
_OPERATIONS = _FUNCTIONS | {
    "negative": _Rule(np.negative, (lambda x: -1.0,)),
    "+": _Rule(np.add, (lambda x, y: 1.0, lambda x, y: 1.0)),
    "-": _Rule(np.subtract, (lambda x, y: 1.0, lambda x, y: -1.0)),
    "*": _Rule(np.multiply, (lambda x, y: y, lambda x, y: x)),
    "/": _Rule(np.divide, (lambda x, y: 1 / y, lambda x, y: -x / y**2)),
    "^": _Rule(np.power, (lambda x, y: y * x ** (y - 1), lambda x, y: np.log(x) * x**y)),
}

#: What each basis calls its size, and the least and the most that it may be. Past those no fit is stable.
_BASES = {"poly": ("degree", 1, 25), "ns": ("df", 1, 100), "bs": ("df", 3, 100)}
_OFFERED = (*_FUNCTIONS, "I", "C", *_BASES)
_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}
_MOST_NODES = 300  # in one call's tree, which keeps its recursion far from Python's limit
_LARGEST_NUMBER = 1e308  # about the most that float64 holds
# R's names may have dots, and may be words that Python reserves. A letter after a digit is part of a number.
_NAME = re.compile(r"`[^`]*`|(?<![\w.])(?:[^\W\d]|\.(?!\d))[\w.]*")
_STAND_IN = re.compile(r"\b_(\d+)\b")


def columns_in(expression: Expression) -> tuple[str, ...]:
    if isinstance(expression, Operation):
        return tuple(dict.fromkeys(name for operand in expression.operands for name in columns_in(operand)))
    return (expression,) if isinstance(expression, str) else ()


def value(expression: Expression, columns: Mapping[str, Any]) -> Any:
    """Outside a function's domain it is not finite."""
    if isinstance(expression, Operation):
        return _OPERATIONS[expression.symbol].value(*(value(operand, columns) for operand in expression.operands))
    return columns[expression] if isinstance(expression, str) else np.float64(expression)


def slope(expression: Expression, columns: Mapping[str, Any], column: str) -> Any:
    """The derivative by one column, from the chain rule. It is a single number if it is the same in all rows."""
    if not isinstance(expression, Operation):
        return float(expression == column)
    values = [value(operand, columns) for operand in expression.operands]
    pairs = zip(expression.operands, _OPERATIONS[expression.symbol].partials, strict=True)
    return sum(partial(*values) * slope(one, columns, column) for one, partial in pairs if column in columns_in(one))


def parse_call(text: str) -> Operand:
    """Its name is the same however the call is spaced."""
    return _Reader(text).operand()


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._names: list[str] = []

    def operand(self) -> Operand:
        call = self._tree()
        function = self._name(call.func) if isinstance(call, ast.Call) else None
        if isinstance(call, ast.Call) and function in _BASES:
            operand = self._basis(call, function)
        elif isinstance(call, ast.Call) and function == "C":
            operand = Operand(self._written(call), self._name(self._only_argument(call)), "C")
        else:
            operand = Operand(self._written(call), self._expression(call))
        if not columns_in(operand.expression):
            self._refuse("uses no column")
        return operand

    def _tree(self) -> ast.expr:
        source = _NAME.sub(self._stand_in, self._text).replace("^", "**")
        if "#" in source:  # Python would skip what follows
            self._refuse("has a '#'; put backticks around a name that does")
        try:
            tree = ast.parse(source, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            self._refuse("cannot be read; it may hold columns, numbers, + - * / ^ and the functions offered")
        if sum(1 for _ in ast.walk(tree)) > _MOST_NODES:
            self._refuse("is too long; compute it as a column of the table")
        return tree

    def _stand_in(self, match: re.Match[str]) -> str:
        self._names.append(match[0])
        return f"_{len(self._names) - 1}"

    def _written(self, node: ast.AST) -> str:
        text = ast.unparse(node).replace(" ** ", "^").replace(" / ", "/")  # as R spaces them
        return _STAND_IN.sub(lambda match: self._names[int(match[1])], text)

    def _name(self, node: ast.expr) -> str:
        if not isinstance(node, ast.Name) or not _STAND_IN.fullmatch(node.id):
            self._refuse(f"has {self._written(node)} where a name should be")
        return self._written(node).strip("`")

    def _basis(self, call: ast.Call, function: str) -> Operand:
        keyword, least, most = _BASES[function]
        sizes = [*call.args[1:], *(one.value for one in call.keywords)]
        if others := [one for one in call.keywords if self._written(one).partition("=")[0] != keyword]:
            self._refuse(f"has {self._written(others[0])}, but takes only {function}(x, {keyword})")
        if not call.args or len(sizes) != 1:
            self._refuse(f"must have the form {function}(x, {keyword})")
        size = sizes[0].value if isinstance(sizes[0], ast.Constant) else None
        if type(size) is not int or not least <= size <= most:
            self._refuse(f"needs a {keyword} that is a whole number from {least} to {most}")
        name = f"{function}({self._written(call.args[0])}, {size})"
        return Operand(name, self._expression(call.args[0]), function, size)

    def _expression(self, node: ast.expr) -> Expression:
        match node:
            case ast.Name():
                return self._name(node)
            case ast.Constant(value=int() | float() as number) if abs(number) < _LARGEST_NUMBER:
                return float(number)
            case ast.UnaryOp(op=ast.UAdd()):
                return self._expression(node.operand)
            case ast.UnaryOp(op=ast.USub()):
                return Operation("negative", (self._expression(node.operand),))
            case ast.BinOp() if type(node.op) in _SYMBOLS:
                return Operation(_SYMBOLS[type(node.op)], (self._expression(node.left), self._expression(node.right)))
            case ast.Call():
                return self._call(node)
        self._refuse(f"has {self._written(node)}, which is not arithmetic (+ - * / ^); make it a column of the table")

    def _call(self, call: ast.Call) -> Expression:
        function = self._name(call.func)
        if function not in _OFFERED:
            self._refuse(f"calls {function}, which is not offered; {_instead(function)}")
        if function not in (*_FUNCTIONS, "I"):
            self._refuse(f"has {function} inside another call, but it must stand alone")
        argument = self._expression(self._only_argument(call))
        return argument if function == "I" else Operation(function, (argument,))

    def _only_argument(self, call: ast.Call) -> ast.expr:
        if len(call.args) != 1 or call.keywords:
            function = self._name(call.func)
            hint = f"; choose its reference level with {flag('reference')}" if function == "C" else ""
            self._refuse(f"must give {function} exactly one argument{hint}")
        return call.args[0]

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self._text[:200]} in the formula {reason}") from None


def _instead(function: str) -> str:
    """For the functions that people bring from R and patsy."""
    if function in ("factor", "as.factor"):
        return "write C(column)"
    if function == "strata":
        return (
            "matched sets need a conditional logistic regression, which fastlogit does not have. If the sets are "
            f"large, absorb them as in y ~ x | set. The {flag('strata')} option is only for a survey's design"
        )
    if function in ("offset", "cluster"):
        return f"name the column with {flag(function)}"
    if function.removeprefix("np.") in _FUNCTIONS:
        return f"write {function.removeprefix('np.')}"
    if function == "relevel":
        return f"choose a reference level with {flag('reference')}"
    return f"the functions are {listing(_OFFERED)}"
