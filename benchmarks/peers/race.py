"""Time to within a millionth of the optimal objective, with each peer at the loosest tolerance that gets there."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from .. import timing
from . import contestants
from .contestants import Contestant
from .problems import REAL, Problem

_GAP = 1e-6
_BEATEN = -1e-8  # an excess below this is more than rounding, so fastlogit stopped short
_PATIENCE, _PATIENCE_IF_REAL = 60, 40  # seconds for all of one peer's tries; the real problems are smaller


class Finish(NamedTuple):
    seconds: float
    objective: float


class Race(NamedTuple):
    name: str
    shape: tuple[int, int]
    ours: Finish
    peers: dict[str, Finish]
    defaults: Finish | None  # scikit-learn's, wherever they stop

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    def ratio(self, finish: Finish) -> float:
        return finish.seconds / self.ours.seconds

    def excess(self, finish: Finish) -> float:
        """How far an objective lies above fastlogit's, as a share of it."""
        return finish.objective / self.ours.objective - 1


def run(name: str, problem: Problem) -> Race:
    """Each time is printed as it is taken."""
    print("\n{}, {:,} x {:,}".format(name, *problem.X.shape), flush=True)
    ours = _finish(contestants.our_estimator if name in REAL else contestants.ours, problem)
    race = Race(name, problem.X.shape, ours, {}, None)
    print(f"  {'fastlogit':32}{ours.seconds * 1e3:10.1f} ms", flush=True)
    if name in REAL:
        defaults = _finish(contestants.scikit_learn_defaults, problem)
        _announce(race, "scikit-learn's defaults", defaults, f"{race.excess(defaults):.0e} above the optimum")
        race = race._replace(defaults=defaults)
    return race._replace(peers=dict(_peers(race, problem)))


def _peers(race: Race, problem: Problem) -> Iterator[tuple[str, Finish]]:
    goal, patience = race.ours.objective * (1 + _GAP), _PATIENCE_IF_REAL if race.name in REAL else _PATIENCE
    for peer, contestant in contestants.entered_in(race.name).items():
        try:
            finish = _finish(contestant, problem, goal, patience)
        except (ImportError, ValueError, TimeoutError) as error:
            print(f"  {peer:32}{error}", flush=True)
        else:
            _announce(race, peer, finish, "WITH A LOWER OBJECTIVE" if race.excess(finish) < _BEATEN else "")
            yield peer, finish


def _announce(race: Race, who: str, finish: Finish, remark: str) -> None:
    print(f"  {who:32}{finish.seconds * 1e3:10.1f} ms {race.ratio(finish):7.2f}x  {remark}".rstrip(), flush=True)


def _finish(
    contestant: Contestant, problem: Problem, goal: float = math.inf, patience: float = timing.PATIENCE
) -> Finish:
    return timing.isolated(partial(_tighten, contestant, problem, goal), patience)


def _tighten(contestant: Contestant, problem: Problem, goal: float) -> Finish:
    fit = contestant(problem)
    for tol in (10.0**-power for power in range(1, 13)):
        seconds, solution = timing.timed(partial(fit, tol))
        if (objective := problem.objective(*solution)) <= goal:
            return Finish(min(seconds, timing.least_time(partial(fit, tol))), objective)
    raise ValueError(f"ended {objective / goal - 1:.0e} above the optimum at its tightest")
