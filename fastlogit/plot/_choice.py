"""``terms=``: which coefficients a forest plot shows, and in what order."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from .._design.terms import Terms
from .._design.variables import Term, Variable
from .._errors import listing


class Group(NamedTuple):
    """Some of one term's coefficients."""

    term: Term
    start: int  # the place of the term's first coefficient in `Terms.names`
    members: list[int]  # counted from there; or `REFERENCE`


REFERENCE = -1
_Pick = tuple[int, int]  # the number of a term, and one of its members


def chosen(terms: Terms, names: str | Iterable[str] | None) -> list[Group]:
    """By default, all but the curves. A factor's levels always come with their reference."""
    whole = [Group(term, at.start - 1, _members(term)) for term, at in terms.whole()]
    if names is None:
        curves = _curves(terms)
        groups = [group for group in whole if group.term.size and not group.term.key & curves]
    else:
        picks = dict.fromkeys(_named(whole, [names] if isinstance(names, str) else names))
        runs = groupby(picks, lambda pick: pick[0])
        groups = [_part(whole[number], [member for _, member in run]) for number, run in runs]
    if not groups:
        hint = "; a curve has no single one, so see plot.effect" if names is None and terms.size else ""
        raise ValueError(f"odds_ratios has no odds ratio to draw{hint}")
    return groups


def _by_column(variable: Variable) -> Variable:
    """So that ``age`` can name ``ns(age, 4)``."""
    return variable._replace(name=variable.columns[0]) if len(variable.columns) == 1 else variable


def _members(term: Term) -> list[int]:
    return [REFERENCE] * bool(term.factor and term.factor.has_reference) + [*range(term.size)]


def _part(whole: Group, members: list[int]) -> Group:
    lacks_reference = REFERENCE in whole.members and REFERENCE not in members
    return whole._replace(members=[REFERENCE] * lacks_reference + members)


def _curves(terms: Terms) -> set[str]:
    """The variables whose coefficients cannot change one at a time: a basis, or such as ``age + I(age^2)``."""
    numeric = [variable for variable in terms.variables if not variable.levels]
    uses = Counter(variable.columns for variable in numeric)
    return {one.name for one in numeric if (one.basis and one.size > 1) or uses[one.columns] > 1}


def _named(whole: list[Group], names: Iterable[str]) -> Iterator[_Pick]:
    exact: dict[str, list[_Pick]] = {}
    loose: defaultdict[frozenset[str], list[_Pick]] = defaultdict(list)
    for number, group in enumerate(whole):
        for term in (group.term, Term(tuple(map(_by_column, group.term.variables)))):
            for name, members in _spellings(term, group.members):
                picks = [(number, member) for member in members]
                loose[_loosely(name)] += picks
                if term is group.term:
                    exact[name] = picks
    for name in names:
        if not isinstance(name, str) or not (picks := exact.get(name) or loose[_loosely(name)]):
            known = listing((repr(group.term.name) for group in whole), 30)
            raise ValueError(f"terms names {name!r}, which is no term or coefficient; the model's terms are {known}")
        yield from picks


def _spellings(term: Term, members: list[int]) -> Iterator[tuple[str, list[int]]]:
    """Of the whole term and of each member."""
    names = Term((term.variables[0]._replace(has_reference=False),)).names if REFERENCE in members else term.names
    yield term.name, members
    yield from ((name, [member]) for name, member in zip(names, members, strict=True))


def _loosely(name: str) -> frozenset[str]:
    """Spaces do not count, nor the ``C()`` around a factor, nor the order within an interaction."""
    return frozenset(re.sub(r"\s|\bC\((.*?)\)", r"\1", name).split(":"))
