"""Time to within a millionth of the optimal objective, with each peer at the loosest tolerance that gets there."""

from __future__ import annotations

import argparse
import multiprocessing
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from .. import common

_GAP, _PATIENCE = 1e-6, 60  # seconds for all of one contestant's tries


def _contest(name: str, contestant: Callable[..., Any], best: float | None) -> tuple[float, float]:
    """The least time, and the objective."""
    warnings.simplefilter("ignore")
    problem = _problems[name]
    fit = contestant(problem)
    for tol in (10.0**-power for power in range(1, 13)):
        objective = problem.objective(*fit(tol))
        if best is None or objective <= best * (1 + _GAP):
            once = common.fastest(partial(fit, tol), repeats=1)[0]
            return min(once, *common.fastest(partial(fit, tol), repeats=min(300, 1 + int(3 / once)))), objective
    raise ValueError("never reached the optimum")


_problems: dict[str, Any] = {}  # filled before forking, so that X is shared and not sent


def _isolated(*arguments: Any) -> tuple[float, float]:
    """In a process of its own, so that no library's idle threads slow another."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(_contest, arguments).get(_PATIENCE)


def _race(name: str) -> dict[str, float]:
    from .contestants import PEERS, ours
    from .problems import PROBLEMS

    _problems.clear()
    _problems[name] = PROBLEMS[name]()
    seconds, best = _isolated(name, ours, None)
    print("\n{}, {:,} x {:,}".format(name, *_problems[name].X.shape), f"\n  {'fastlogit':30}{seconds * 1e3:10.1f} ms")
    times = {"fastlogit": seconds}
    for peer, (contestant, entered) in PEERS.items():
        if name in entered:
            try:
                times[peer], objective = _isolated(name, contestant, best)
                beaten = "  WITH A LOWER OBJECTIVE" if objective < best * (1 - 1e-8) else ""
                print(f"  {peer:30}{times[peer] * 1e3:10.1f} ms {times[peer] / seconds:6.1f}x{beaten}", flush=True)
            except (ImportError, ValueError, multiprocessing.TimeoutError) as error:
                print(f"  {peer:30}{str(error) or 'out of time'}", flush=True)
    return times


def _draw(results: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    rivals = {
        name: min(times.keys() - {"fastlogit"}, key=times.get) for name, times in results.items() if len(times) > 1
    }
    ratios = [results[name][rival] / results[name]["fastlogit"] for name, rival in rivals.items()]
    ax = Figure(figsize=(7.5, 3.4), layout="constrained").subplots()
    labels = [f"{ratio:.1f}x {rival}" for ratio, rival in zip(ratios, rivals.values(), strict=True)]
    ax.bar_label(ax.barh(list(rivals), ratios), labels, padding=4)
    ax.axvline(1, color="black", linewidth=1)
    ax.set(xlabel="The fastest peer's time over fastlogit's", xlim=(0, 1.7 * max(ratios, default=1)))
    ax.invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    ax.figure.savefig(path, dpi=100)


def main() -> None:
    from .problems import PROBLEMS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS), help=", ".join(PROBLEMS))
    parser.add_argument("--figure", type=Path, default=Path("figures/peers.png"))
    arguments = parser.parse_args()
    print(common.hardware())
    _draw({name: _race(name) for name in arguments.problems}, arguments.figure)


if __name__ == "__main__":
    main()
