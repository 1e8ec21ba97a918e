"""Is the cost O(kdn)? `python -m benchmarks.scaling` prints each exponent and draws the log-log figure.

It exits with status 1 if an exponent lies outside 0.85 to 1.15. Every size is beyond the cache.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import common

LINEAR = (0.85, 1.15)
_FACTORS = (1, 2, 5, 10)


class PowerLaw(NamedTuple):
    sizes: Sequence[float]
    costs: Sequence[float]
    exponent: float
    margin: float  # of its 95% interval

    @classmethod
    def through(cls, sizes: Sequence[float], costs: Sequence[float]) -> PowerLaw:
        from scipy import stats

        line = stats.linregress(np.log(sizes), np.log(costs))
        return cls(sizes, costs, float(line.slope), float(line.stderr * stats.t.ppf(0.975, len(sizes) - 2)))

    @property
    def is_linear(self) -> bool:
        return LINEAR[0] <= self.exponent <= LINEAR[1]


class Sweep(NamedTuple):
    smallest: int
    shape: Callable[[int], tuple[int, int, int]]  # size -> epochs, columns, rows
    unit: str


SWEEPS = {
    "time in k": Sweep(10, lambda k: (k, 64, common.rows(250_000)), "seconds"),
    "time in d": Sweep(250, lambda d: (4, d, common.rows(60_000)), "seconds"),
    "time in n": Sweep(common.rows(250_000), lambda n: (4, 64, n), "seconds"),
    "memory in d": Sweep(250, lambda d: (1, d, common.rows(60_000)), "bytes"),
    "memory in n": Sweep(common.rows(250_000), lambda n: (1, 64, n), "bytes"),
}


def measure(name: str, backend: str) -> PowerLaw:
    """Time or peak host memory, data included, of Algorithm 1 with early stopping off."""
    sweep = SWEEPS[name]
    sizes = [sweep.smallest * factor for factor in _FACTORS]
    shapes = [sweep.shape(size) for size in sizes]
    data = {(n, d): common.dense(n, d) for _, d, n in set(shapes)}
    jobs = [partial(common.descend, *data[n, d], backend, k) for k, d, n in shapes]
    jobs[0]()
    if sweep.unit == "seconds":
        return PowerLaw.through(sizes, common.fastest(*jobs, repeats=3 if backend == "numpy" else 7))
    held = [sum(array.nbytes for array in data[n, d]) for _, d, n in shapes]
    return PowerLaw.through(sizes, [size + common.extra_memory(job) for size, job in zip(held, jobs, strict=True)])


def report(laws: dict[tuple[str, str], PowerLaw]) -> int:
    """Print the exponents, and return the exit status."""
    for (name, backend), law in laws.items():
        verdict = "linear" if law.is_linear else "NOT LINEAR"
        print(f"{backend:6} {name:12} {law.exponent:5.2f} ± {law.margin:.2f}  {verdict}")
    return int(not all(law.is_linear for law in laws.values()))


def draw(laws: dict[tuple[str, str], PowerLaw], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(15, 3.6), layout="constrained")
    axes = dict(zip(SWEEPS, figure.subplots(1, len(SWEEPS)), strict=True))
    for (name, backend), law in laws.items():
        axes[name].loglog(law.sizes, law.costs, "o-", label=f"{backend}: {law.exponent:.2f} ± {law.margin:.2f}")
        axes[name].set(title=name, xlabel=name[-1], ylabel=SWEEPS[name].unit)
        axes[name].set_xticks(law.sizes, [f"{size / 1e6:g}M" if size >= 1e4 else f"{size:g}" for size in law.sizes])
        axes[name].set_xticks([], minor=True)
        axes[name].legend(title="exponent", fontsize="small", loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", type=Path, default=Path("figures/scaling.png"))
    figure = parser.parse_args().figure
    laws = {
        (name, backend): measure(name, backend)
        for backend in filter(common.can_time, common.BACKENDS)
        for name in SWEEPS
    }
    draw(laws, figure)
    return report(laws)


if __name__ == "__main__":
    sys.exit(main())
