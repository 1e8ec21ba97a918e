"""How many fixed effects the rows can tell apart."""

from __future__ import annotations

from itertools import combinations

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .._design.part import Part
from ..backends.arrays import Array
from .level_solver import LevelSolver
from .panel import Panel, codes_of


def count_effects(panel: Panel, solver: LevelSolver, is_used: Array) -> int:
    """Exactly, unless there are three or more factors and two are large. It may then be a little too many.

    Two factors lose one effect for each group of their levels that no row links with another (Abowd, Creecy and
    Kramarz 2002). A further factor loses at least as many as it does with any one before it.
    """
    if solver.is_exact:
        return solver.rank
    lost = np.zeros(len(panel.factors), int)
    for first, second in combinations(range(len(panel.factors)), 2):
        links = np.concatenate(list(panel.data.map(_links, first, second)), axis=1)
        groups = _groups(links, is_used.size)
        lost[second] = max(lost[second], np.unique(groups[panel.factors[second]][is_used[panel.factors[second]]]).size)
    return int(np.count_nonzero(is_used) - lost.sum())


def _links(part: Part, first: int, second: int) -> Array:
    """Pairs of levels that link the same groups as the part's rows do, but are fewer."""
    block = codes_of(part)
    groups = _groups(block.codes[:, [first, second]].T, block.shape[1])
    leaders = np.unique(groups, return_index=True)[1][groups]
    followers = np.flatnonzero(leaders != np.arange(groups.size))
    return np.array([followers, leaders[followers]])


def _groups(links: Array, n_levels: int) -> Array:
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), (n_levels, n_levels))
    return np.asarray(connected_components(graph, directed=False)[1])
