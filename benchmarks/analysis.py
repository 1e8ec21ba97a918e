"""A whole analysis against statsmodels: `python -m benchmarks.analysis [STUDY ...]`.

Each side goes from a pandas table to a formula's fit, a Wald test of each term, and average marginal effects. A ratio
is printed only if the two log-likelihoods agree; if not, the status is 1.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import fastlogit

from . import common, timing
from .fetching import r_table

ROWS = 1_000_000
_TURNS = 4  # of which the first compiles
_SAME_LOGLIK = 1e-9  # relative


class Study(NamedTuple):
    load: Callable[[], Any]
    formula: str  # in the words that patsy shares

    def table(self, n_rows: int) -> Any:
        """Real rows, drawn with replacement."""
        real = self.load()
        return real.iloc[np.random.default_rng(0).integers(0, len(real), n_rows)].reset_index(drop=True)


def _smokers() -> Any:
    """Did a smoker die within ten years? NHEFS: Hernán and Robins (2020), as nhefs_complete in R's causaldata."""
    table = r_table("causaldata", "nhefs_complete")[["death", "age", "sex", "qsmk", "education", "wt71"]]
    return table.assign(sex=table["sex"].map({0: "male", 1: "female"}))


def _flights() -> Any:
    """Did a flight arrive over 15 minutes late? `datasets.flights` has the credit."""
    table = r_table("nycflights13", "flights").dropna(subset="arr_delay")
    table = table.assign(late=(table["arr_delay"] > 15).astype(int), departure=table["hour"] + table["minute"] / 60)
    return table[["late", "departure", "origin", "distance"]]


STUDIES = {
    "smokers": Study(_smokers, "death ~ bs(age, df=5) + sex * qsmk + C(education) + log(wt71)"),
    "flights": Study(_flights, "late ~ origin * bs(departure, df=5) + log(distance)"),
}


def ours(table: Any, formula: str) -> float:
    model = fastlogit.fit(table, formula)
    model.anova()
    fastlogit.effects(model, table)
    return model.loglik


def _theirs(table: Any, formula: str) -> float:
    """Its effects are the slopes by each column of the design, and do not see through a spline."""
    import statsmodels.formula.api as smf

    result = smf.logit(formula.replace("log(", "np.log("), table).fit(disp=False)
    result.wald_test_terms(scalar=True)
    result.get_margeff()
    return float(result.llf)


def _time_theirs(table: Any, formula: str) -> tuple[float, float]:
    """Once, after its imports, as a run can take minutes."""
    import_module("statsmodels.formula.api")
    return timing.timed(partial(_theirs, table, formula))


def _growth(study: Study) -> tuple[float, float]:
    """Of the time and the extra memory, for ten times the rows.

    Ten small runs are set against one large one, since the least of many short times would be luckier.
    """
    small, large = (partial(ours, study.table(n_rows), study.formula) for n_rows in (ROWS, 10 * ROWS))
    turns = [(timing.timed(lambda: [small() for _ in range(10)])[0], timing.timed(large)[0]) for _ in range(_TURNS)]
    ten_small, one_large = np.min(turns, axis=0)
    return 10 * one_large / ten_small, common.extra_memory(large) / common.extra_memory(small)


def _report(name: str) -> bool:
    """False if the two sides disagree."""
    study = STUDIES[name]
    table = study.table(ROWS)
    our_time, our_loglik = timing.isolated(partial(timing.warmed_up, partial(ours, table, study.formula)))
    their_time, their_loglik = timing.isolated(partial(_time_theirs, table, study.formula))
    if not math.isclose(our_loglik, their_loglik, rel_tol=_SAME_LOGLIK):
        print(f"{name:9}RESULTS DIFFER: the log-likelihoods are {our_loglik} and {their_loglik}")
        return False
    print(f"{name:9}fastlogit {our_time:.3f} s, statsmodels {their_time:.2f} s, {their_time / our_time:.1f}x")
    time, memory = timing.isolated(partial(_growth, study))
    print(f"{'':9}ten times the rows take {time:.2f} times the time and {memory:.2f} times the memory", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(common.report_each(_report, STUDIES, "study", __doc__))
