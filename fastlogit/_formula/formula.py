"""`Formula`: the terms that a formula expands to, by R's rules. formulaic parses its operators and brackets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product
from typing import Any, NamedTuple, TypeAlias

from .._errors import flag, listing
from .calls import Operand, columns_in, parse_call

#: Whole terms, or as many as the table has columns. No model with more can be read, and ``.^9`` would fill the memory.
_MOST_TERMS = 10_000
_MOST_PAIRS = 100 * _MOST_TERMS  # of terms crossed in one step, most of which may give the same few. It takes a second
_ADVICE = {
    "/": "write a + a:b for nesting, or I(a / b) for a ratio",
    "in": "write b:a",
}
_USUAL_ADVICE = "the operators are + - * : ^ |, and a name with spaces or signs needs backticks"

#: An ordered set of terms. Each is the set of its operands' numbers.
_Terms: TypeAlias = dict[frozenset[int], None]


class Formula(NamedTuple):
    text: str
    outcome: str
    terms: tuple[tuple[Operand, ...], ...]  # main effects first, then interactions by their order
    intercept: bool | None  # None if the formula does not say
    absorbed: tuple[Operand, ...] = ()  # the factors after |, each as if in C()

    @classmethod
    def parse(cls, text: str, columns: Sequence[str], dot: Sequence[str]) -> Formula:
        """``columns`` are all the table's, and ``dot`` those that ``.`` stands for, which may include the outcome."""
        left, right = _sides(text)
        outcome = _outcome(left)
        right, absorbed = (right.args[0], _absorbed(right.args[1])) if _symbol(right) == "|" else (right, ())
        taken = {outcome, *(factor.name for factor in absorbed)}
        expansion = _Expansion([name for name in dot if name not in taken], max(_MOST_TERMS, len(columns)))
        numbered, operands = sorted(expansion.terms(right), key=len), list(expansion.operands)
        named = {*taken, *(name for operand in operands for name in columns_in(operand.expression))}
        if absent := sorted(named - {*columns}):
            raise ValueError(
                f"the formula names {listing(map(repr, absent))}, but the columns are "
                f"{listing(map(repr, columns), 30)}; put backticks around a name with spaces or signs"
            )
        terms = tuple(tuple(operands[number] for number in sorted(term)) for term in numbered)
        formula = cls(" ".join(text.splitlines()).strip(), outcome, terms, expansion.intercept, absorbed)
        if outcome in formula.columns:
            raise ValueError(f"column {outcome!r} is the formula's outcome, so it cannot also be a predictor")
        return formula

    @property
    def operands(self) -> list[Operand]:
        return list(dict.fromkeys(chain.from_iterable(self.terms)))

    @property
    def columns(self) -> list[str]:
        """The predictors, and any absorbed factors."""
        operands = [*self.operands, *self.absorbed]
        return list(dict.fromkeys(name for operand in operands for name in columns_in(operand.expression)))

    @property
    def categorical(self) -> list[str]:
        """The columns that it uses only in ``C()``."""
        others = {name for one in self.operands if one.function != "C" for name in columns_in(one.expression)}
        return [name for name in self.columns if name not in others]


def _sides(text: str) -> tuple[Any, Any]:
    from formulaic.errors import FormulaParsingError
    from formulaic.parser import DefaultOperatorResolver
    from formulaic.parser.algos import tokenize, tokens_to_ast

    try:
        tree: Any = tokens_to_ast(_with_one_bar(map(_offered, tokenize(text))), DefaultOperatorResolver())
    except FormulaParsingError as error:
        reason = str(error).partition("\n")[0].removesuffix(".")
        raise ValueError(
            f"the formula {text[:200]!r} cannot be read. {reason}; put backticks around a name with spaces or signs"
        ) from None
    if _symbol(tree) != "~" or len(tree.args) != 2:
        raise ValueError(f"the formula {text[:200]!r} must have the form outcome ~ predictors")
    return tree.args[0], tree.args[1]


def _offered(token: Any) -> Any:
    if _kind(token) == "operator" and token.token.strip("~+-*:^|"):
        shown = f"%{token.token}%" if token.token.isalpha() else token.token
        raise ValueError(f"the formula has {shown}, which is not offered; {_ADVICE.get(token.token, _USUAL_ADVICE)}")
    return token


def _with_one_bar(tokens: Iterable[Any]) -> Iterator[Any]:
    depth, has_bar = 0, False
    for token in tokens:
        depth += (token.token == "(") - (token.token == ")") if _kind(token) == "context" else 0
        if _kind(token) == "operator" and "|" in token.token:
            if depth:
                raise ValueError(
                    "the formula has | in brackets, but there are no random effects; absorb fixed effects as in "
                    "y ~ x | site, or name the factor as the cluster"
                )
            if has_bar or token.token.count("|") > 1:
                raise ValueError("the formula has more than one |; write y ~ x | firm + year")
            has_bar = True
        yield token


def _absorbed(node: Any) -> tuple[Operand, ...]:
    if _symbol(node) == "+" and len(node.args) == 2:
        return tuple(dict.fromkeys(chain.from_iterable(map(_absorbed, node.args))))
    if _kind(node) == "name":
        return (Operand(node.token, node.token, "C"),)
    if _kind(node) == "python" and (call := parse_call(node.token)).function == "C":
        return (call._replace(name=str(call.expression)),)
    raise ValueError(
        "after | the formula must have only columns joined by +, as in y ~ x | firm + year; "
        "to absorb the combinations of two factors, make one column of them"
    )


def _symbol(node: Any) -> str | None:
    """A tree's operator, or None for a token."""
    return node.operator.symbol if hasattr(node, "operator") else None


def _kind(node: Any) -> str | None:
    """A token's: "operator", "name", "value", or "python" for a call. What was in backticks is a name."""
    return node.kind.value if _symbol(node) is None else None


def _outcome(node: Any) -> str:
    if _kind(node) != "name":
        raise ValueError(
            "the formula must have one column to the left of ~; make the outcome a column of the table, "
            f"and if it counts events, give {flag('trials')}"
        )
    return str(node.token)


class _Expansion:
    """Operands are numbered as they first appear, which is the order that they take within an interaction."""

    def __init__(self, dot: Sequence[str], most: int) -> None:
        self._dot, self._most, self._is_adding = dot, most, True
        self.operands: dict[Operand, int] = {}
        self.intercept: bool | None = None
        self._has_dot = False  # a formula may then take away a column to be sure of it, or raise a lone one to a power

    def terms(self, node: Any) -> _Terms:
        try:
            return self._expand(node)
        except RecursionError:
            raise ValueError("the formula is nested too deeply") from None

    def _expand(self, node: Any) -> _Terms:
        symbol = _symbol(node)
        if symbol is None:
            return self._token(node)
        if symbol in ("+", "-"):
            return self._sum(node)
        if symbol in ("^", "**"):
            return self._power(self._expand(node.args[0]), node.args[1])
        if symbol == "~":
            raise ValueError("the formula has more than one ~")
        left, right = map(self._expand, node.args)
        if len(left) == 1 and left == right:
            self._refuse_power(left, 2)
        return self._gathered(chain(*((left, right) if symbol == "*" else ()), self._crossed(left, right)))

    def _token(self, token: Any) -> _Terms:
        kind, text = _kind(token), token.token
        if kind == "name":
            return self._numbered([Operand(text, text)])
        if kind == "python":
            return self._numbered([parse_call(text)])
        if text == ".":
            self._has_dot = True
            return self._numbered(Operand(name, name) for name in self._dot)
        if text not in ("0", "1"):
            raise ValueError(f"the formula has {text}, which is no term; write I(...) for arithmetic, or `backticks`")
        self.intercept = (text == "1") == self._is_adding
        return {}

    def _numbered(self, operands: Iterable[Operand]) -> _Terms:
        return dict.fromkeys(frozenset([self.operands.setdefault(one, len(self.operands))]) for one in operands)

    def _sum(self, node: Any) -> _Terms:
        """By a loop, as a long sum is a deep tree."""
        steps = []
        while _symbol(node) in ("+", "-"):
            steps.append((_symbol(node), node.args[-1]))
            node = node.args[0] if len(node.args) == 2 else None
        total = {} if node is None else self._expand(node)
        for sign, operand in reversed(steps):
            if sign == "+":
                total |= self._expand(operand)
                self._require_room(len(total))
            else:
                self._remove(operand, total)
        return total

    def _remove(self, node: Any, total: _Terms) -> None:
        self._is_adding = not self._is_adding
        known, removed = len(self.operands), self._expand(node)
        if not self._has_dot and (new := [term for term in removed if min(term) >= known]):
            raise ValueError(
                f"the formula takes away {listing(map(self._name, new))}, which it does not have; "
                "for a difference, write I(a - b)"
            )
        for term in removed:
            total.pop(term, None)
        self._is_adding = not self._is_adding

    def _power(self, base: _Terms, exponent: Any) -> _Terms:
        if _kind(exponent) != "value" or not exponent.token.isdigit() or not int(exponent.token):
            raise ValueError("^ in a formula takes a whole number above 0, as in (a + b + c)^2; a power is I(x^2)")
        if len(base) == 1 and int(exponent.token) > 1:
            self._refuse_power(base, int(exponent.token))
        terms = base
        for _ in range(min(int(exponent.token), len(base)) - 1):
            terms = self._gathered(self._crossed(base, terms))
        return terms

    def _refuse_power(self, base: _Terms, power: int) -> None:
        name = self._name(next(iter(base)))
        if not self._has_dot or len(self._dot) > 1:
            raise ValueError(
                f"the formula crosses {name} with itself, which adds no term; for a power, write I({name}^{power})"
            )

    def _name(self, term: frozenset[int]) -> str:
        return ":".join(operand.name for operand, number in self.operands.items() if number in term)

    def _crossed(self, left: _Terms, right: _Terms) -> Iterable[frozenset[int]]:
        if len(left) * len(right) > _MOST_PAIRS:
            self._require_room(len(left) * len(right))
        return (ours | theirs for ours, theirs in product(left, right))

    def _gathered(self, terms: Iterable[frozenset[int]]) -> _Terms:
        gathered = dict.fromkeys(terms)
        self._require_room(len(gathered))
        return gathered

    def _require_room(self, count: int) -> None:
        if count > self._most:
            raise ValueError(f"the formula expands to more than {self._most:,} terms; use fewer interactions")
