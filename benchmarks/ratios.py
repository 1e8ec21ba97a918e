"""Speed and memory as ratios: `python -m benchmarks.ratios [GROUP ...]`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import fastlogit
from fastlogit.backends import Design, Rows

from . import common

Figures = Iterator[tuple[str, float]]
_fit = partial(fastlogit.fit, backend="numba", covariance=None)


def _ratio(ours: Any, theirs: Any, **settings: Any) -> float:
    ours(), theirs()
    first, second = common.fastest(ours, theirs, **settings)
    return first / second


def epoch() -> Figures:
    """An epoch's time over a plain read of X, on 640 MB. Then the same for the default solver's pass, which centres."""
    for d in (4, 5, 20, 23, 100, 1000):
        for dtype in (np.float64, np.float32):
            for order in "CF":
                X, y = common.dense(640_000_000 // (d * dtype().itemsize), d, dtype, order)
                label = f"{d} columns, {dtype.__name__}, order {order}"
                yield label, common.epoch_over_read(X, y, "numba")
                bound = fastlogit.backends.load("numba")(Rows(Design(X), y))
                centred = partial(bound.evaluate, np.full(1 + d, 1 / d), np.full(d, 0.5))
                yield f"{label}, centred", _ratio(centred, partial(common.plain_read, X), repeats=30)


def forms() -> Figures:
    """A default fit's time over that of the same 2,000,000 x 30 numbers in a plain array."""
    import pandas as pd

    X, y = common.dense(2_000_000, 30)
    order, plain = np.lexsort((X[:, 0], y)), partial(_fit, X, y)
    yield "sorted rows", _ratio(partial(_fit, X[order], y[order]), plain)
    yield "Fortran order", _ratio(partial(_fit, np.asfortranarray(X), y), plain)
    yield "data frame", _ratio(partial(_fit, pd.DataFrame(X), y), plain)
    yield "weights", _ratio(partial(_fit, X, y, sample_weight=0.5 + np.random.default_rng(2).random(y.size)), plain)


def inference() -> Figures:
    """With standard errors: statsmodels' time over ours, and the cost of finding separation."""
    from statsmodels.api import Logit, add_constant

    from .peers.problems import PROBLEMS

    for name in ("tall", "raw units"):
        problem = PROBLEMS[name]()
        theirs = partial(Logit(problem.y, add_constant(problem.X), check_rank=False).fit, disp=0, tol=1e-2)
        ours = partial(fastlogit.fit, problem.X, problem.y)
        yield f"statsmodels over fastlogit, {name}", 1 / _ratio(ours, theirs, repeats=2, rest=0.3)
    frame, y = common.table(1_000_000)
    rare = frame.assign(of4=frame["of4"].cat.add_categories("rare"))
    rare.loc[np.flatnonzero(~y)[::50_000], "of4"] = "rare"
    X, outcome = common.dense(1_000_000, 20)
    flagged = np.c_[X[:, 1:], ~outcome & (np.arange(outcome.size) % 50_000 == 0)]
    with warnings.catch_warnings(action="ignore", category=fastlogit.SeparationWarning):
        yield (
            "a rare separating level, table",
            _ratio(partial(fastlogit.fit, rare, y), partial(fastlogit.fit, frame, y)),
        )
        with_it, without = (partial(fastlogit.fit, matrix, outcome) for matrix in (flagged, X))
        yield "a rare separating column, array", _ratio(with_it, without)


def memory() -> Figures:
    """Extra memory as a share of X, and growth in time and memory for ten times the rows."""
    X, y = common.dense(3_000_000, 50)
    fastlogit.fit(X, y)
    yield "extra memory over X, 3,000,000 x 50", common.extra_memory(partial(fastlogit.fit, X, y)) / X.nbytes
    for name, make in (("table", common.table), ("sparse", partial(common.sparse, d=100_000, per_row=30))):
        small, large = (partial(_fit, *make(n), alpha=1e-5) for n in (200_000, 2_000_000))
        yield f"{name}: time", _ratio(large, small, repeats=3)
        yield f"{name}: memory", common.extra_memory(large) / common.extra_memory(small)


def prediction() -> Figures:
    """predict_proba's time over scikit-learn's."""
    from sklearn.linear_model import LogisticRegression

    for dtype in (np.float64, np.float32):
        X, y = common.dense(10_000_000, 20, dtype)
        ours, theirs = _fit(X[:9_999], y[:9_999]), LogisticRegression().fit(X[:9_999], y[:9_999])
        for rows, settings in ((X[:1], {"repeats": 2_000}), (X, {"rest": 0.3})):
            jobs = (partial(model.predict_proba, rows) for model in (ours, theirs))
            yield f"{len(rows):,} rows, {dtype.__name__}", _ratio(*jobs, **settings)


def start() -> Figures:
    """A new process, imports included."""

    def run(fit: str, n: int, cache: str) -> None:
        script = f"import numpy as np; X, y = np.random.default_rng(0).random(({n}, 10)), np.arange({n}) % 2; {fit}"
        subprocess.run([sys.executable, "-c", script], env={**os.environ, "NUMBA_CACHE_DIR": cache}, check=True)

    ours = partial(run, "import fastlogit; fastlogit.fit(X, y)")
    theirs = partial(run, "from sklearn.linear_model import LogisticRegression as L; L().fit(X, y)")
    with tempfile.TemporaryDirectory() as cache:
        yield "1,000 x 10 over scikit-learn's", _ratio(partial(ours, 1_000, cache), partial(theirs, 1_000, cache))
        for state in ("an empty", "a full"):
            yield (
                f"500,000 x 10 with {state} cache, seconds",
                common.fastest(partial(ours, 500_000, cache), repeats=1)[0],
            )


GROUPS = {group.__name__: group for group in (epoch, forms, inference, memory, prediction, start)}

if __name__ == "__main__":
    print(common.hardware())
    for group in sys.argv[1:] or GROUPS:
        print(f"\n{group}: {GROUPS[group].__doc__}")
        for label, figure in GROUPS[group]():
            print(f"  {label:48} {figure:6.2f}", flush=True)
