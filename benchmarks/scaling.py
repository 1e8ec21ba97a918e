"""Is the cost O(kdn)? `python -m benchmarks.scaling` prints each exponent and draws the log-log figure.

A cost is called linear only if the whole 95% interval of its exponent lies within 0.85 to 1.15. The exit status is 1
if any cost is not linear or is inconclusive.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import common

LINEAR = (0.85, 1.15)
# Eight sizes leave six degrees of freedom for the interval. Four would leave two, and a t quantile of 4.3.
_FACTORS = np.geomspace(1, 10, 8)
_REPEATS = {"numpy": 3, "cuda": 3}  # whose descents are long enough to average out a busy spell
_USUAL_REPEATS = 7
# A GPU needs so many times the rows and the epochs to outweigh its launches. The data then starts on the card.
_CARD_ROWS, _CARD_EPOCHS, _CARD_STRETCH = 6, 8, 1 << 25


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
    def verdict(self) -> str:
        lower, upper = self.exponent - self.margin, self.exponent + self.margin
        if LINEAR[0] <= lower and upper <= LINEAR[1]:
            return "linear"
        return "not linear" if upper < LINEAR[0] or lower > LINEAR[1] else "inconclusive"


class Shape(NamedTuple):
    epochs: int
    columns: int
    rows: int
    classes: int = 2


class Sweep(NamedTuple):
    smallest: Shape
    axis: str  # the field of the shape that grows
    unit: str

    def shapes(self) -> list[Shape]:
        first = getattr(self.smallest, self.axis)
        return [self.smallest._replace(**{self.axis: round(first * factor)}) for factor in _FACTORS]


# With two classes the smallest X is 120 MB, so that no size comes from the cache. The columns and the classes start
# high enough that their own work outweighs the work that each row needs in any case.
_TALL, _WIDE = Shape(4, 64, common.rows(250_000)), Shape(4, 250, common.rows(60_000))
SWEEPS = {
    "time in k": Sweep(_TALL._replace(epochs=12), "epochs", "seconds"),
    "time in d": Sweep(_WIDE, "columns", "seconds"),
    "time in n": Sweep(_TALL, "rows", "seconds"),
    "time in classes": Sweep(Shape(2, 128, common.rows(10_000), 4 if common.IS_SMOKE else 100), "classes", "seconds"),
    "memory in d": Sweep(_WIDE._replace(epochs=1), "columns", "bytes"),
    "memory in n": Sweep(_TALL._replace(epochs=1), "rows", "bytes"),
}


def cases() -> list[tuple[str, str]]:
    """Each sweep and backend that can be measured here."""
    names = [name for name, sweep in SWEEPS.items() if sweep.axis != "classes" or common.HAS_MANY_CLASSES]
    pairs = [(name, backend) for backend in filter(common.can_time, common.BACKENDS) for name in names]
    return [(name, backend) for name, backend in pairs if backend != "cuda" or SWEEPS[name].unit == "seconds"]


def measure(name: str, backend: str) -> PowerLaw:
    """Time or peak host memory, data included, of Algorithm 1 with early stopping off."""
    sweep = SWEEPS[name]
    shapes = sweep.shapes()
    if backend == "cuda":
        shapes = [one._replace(rows=_CARD_ROWS * one.rows, epochs=_CARD_EPOCHS * one.epochs) for one in shapes]
    sizes = [getattr(shape, sweep.axis) for shape in shapes]
    n_cells = shapes[-1].rows * shapes[-1].columns
    cells = _cells_on_card(n_cells) if backend == "cuda" else np.random.default_rng(0).random(n_cells)
    data = [_data(cells, shape) for shape in shapes]
    jobs = [_descent(X, y, shape, backend) for (X, y), shape in zip(data, shapes, strict=True)]
    jobs[0]()
    if sweep.unit == "seconds":
        return PowerLaw.through(sizes, common.fastest(*jobs, repeats=_REPEATS.get(backend, _USUAL_REPEATS)))
    held = [X.nbytes + y.nbytes for X, y in data]
    return PowerLaw.through(sizes, [size + common.extra_memory(job) for size, job in zip(held, jobs, strict=True)])


def _cells_on_card(count: int) -> Any:
    """The same random stretch over and over, which is far longer than the card's cache."""
    from numba import cuda

    cells, stretch = cuda.device_array(count), cuda.to_device(np.random.default_rng(0).random(_CARD_STRETCH))
    for start in range(0, count, stretch.size):
        cells[start : start + stretch.size].copy_to_device(stretch[: count - start])
    return cells


def _data(cells: Any, shape: Shape) -> tuple[Any, Any]:
    """The sizes share their cells. An epoch's cost does not depend on the labels, so they are random."""
    y = np.random.default_rng(1).permutation(shape.rows) % shape.classes
    X, y = cells[: shape.rows * shape.columns].reshape(shape.rows, shape.columns), y if shape.classes > 2 else y > 0
    if isinstance(X, np.ndarray):
        return X, y
    from numba import cuda

    return X, cuda.to_device(y)


def _descent(X: Any, y: Any, shape: Shape, backend: str) -> Callable[[], object]:
    family = {"family": "multinomial"} if shape.classes > 2 else {}
    return partial(common.descend, X, y, backend, shape.epochs, **family)


def report(laws: dict[tuple[str, str], PowerLaw]) -> int:
    """Print the exponents, and return the exit status."""
    for (name, backend), law in laws.items():
        print(f"{backend:6} {name:16} {law.exponent:5.2f} ± {law.margin:.2f}  {law.verdict}")
    return int(any(law.verdict != "linear" for law in laws.values()))


def draw(laws: dict[tuple[str, str], PowerLaw], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(11, 6.6), layout="constrained")
    axes = dict(zip(SWEEPS, figure.subplots(2, len(SWEEPS) // 2).flat, strict=True))
    for (name, backend), law in laws.items():
        ax = axes[name]
        ax.loglog(law.sizes, law.costs, "o-", label=f"{backend}: {law.exponent:.2f} ± {law.margin:.2f}")
        ax.set(title=name, xlabel=SWEEPS[name].axis, ylabel=SWEEPS[name].unit)
        ax.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=EngFormatter(sep=""))
        ax.xaxis.set_minor_formatter(NullFormatter())
        ax.legend(title="exponent", fontsize="small", loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", type=Path, default=Path("figures/scaling.png"))
    figure = parser.parse_args().figure
    print(common.hardware())
    laws = {case: measure(*case) for case in cases()}
    draw(laws, figure)
    return report(laws)


if __name__ == "__main__":
    sys.exit(main())
