"""Jobs of many fits on real data, each against the usual tool: `python -m benchmarks.jobs [JOB ...]`.

Both sides run at their default accuracy. A ratio is printed only if their results agree; if not, the status is 1.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import fastlogit

from . import common, datasets, glmnet, timing
from .fetching import Unavailable
from .peers.problems import Problem

# Relative. The peers' defaults stop short of the optimum, so these cannot be as tight as in `benchmarks.peers`.
_SAME_LOSS, _SAME_OBJECTIVE = 1e-2, 1e-3

Loader = Callable[[], datasets.Data]


class Contest(NamedTuple):
    peer: str
    our_seconds: float
    their_seconds: float
    do_agree: bool
    evidence: str


def tuning(load: Loader) -> Contest:
    """`LogisticRegressionCV` with five folds and ten values of C, by log loss."""
    X, y = load()
    our_seconds, (our_C, our_loss) = timing.isolated(partial(_tune, "fastlogit", X, y))
    their_seconds, (their_C, their_loss) = timing.isolated(partial(_tune, "sklearn.linear_model", X, y))
    do_agree = bool(np.isclose(our_C, their_C) and abs(their_loss / our_loss - 1) < _SAME_LOSS)
    evidence = f"C is {our_C:.3g} and {their_C:.3g}, with held-out losses of {our_loss:.4f} and {their_loss:.4f}"
    return Contest("scikit-learn", our_seconds, their_seconds, do_agree, evidence)


def _tune(module: str, X: Any, y: Any) -> tuple[float, tuple[float, float]]:
    """The seconds, then the chosen C and its held-out loss."""
    tuner = import_module(module).LogisticRegressionCV(scoring="neg_log_loss", use_legacy_attributes=False)
    seconds, _ = timing.warmed_up(partial(tuner.fit, X, y))
    return seconds, (float(tuner.C_), -float(tuner.scores_.mean(axis=0).max()))


def lasso_penalties(X: Any, y: Any) -> Any:
    """A hundred, over the two decades below the least that zeroes every coefficient."""
    slopes_at_zero = (y - y.mean()) @ X / y.size
    return np.logspace(0, -2, 100) * np.abs(slopes_at_zero).max()


def lasso_path(load: Loader) -> Contest:
    """Neither side standardises. The objectives are compared at every penalty."""
    glmnet.require()
    X, y = load()
    alphas = lasso_penalties(X, y)
    our_seconds, ours = timing.isolated(partial(_our_path, X, y, alphas))
    their_seconds, theirs = glmnet.lasso_path(X, y, alphas)
    if len(theirs) < len(ours):
        return Contest("glmnet", our_seconds, their_seconds, False, f"glmnet stopped after {len(theirs)} penalties")
    excess = _objectives(X, y, alphas, theirs) / _objectives(X, y, alphas, ours) - 1
    evidence = f"glmnet's objectives are {excess.min():+.0e} to {excess.max():+.0e} from fastlogit's"
    return Contest("glmnet", our_seconds, their_seconds, bool(np.abs(excess).max() < _SAME_OBJECTIVE), evidence)


def _our_path(X: Any, y: Any, alphas: Any) -> tuple[float, Any]:
    seconds, path = timing.warmed_up(partial(fastlogit.fit_path, X, y, alphas=alphas))
    return seconds, np.column_stack([path.intercepts, path.coefs])


def _objectives(X: Any, y: Any, alphas: Any, path: Any) -> Any:
    problems = (Problem(X, y, alpha, is_lasso=True) for alpha in alphas)
    return np.array([problem.objective(row[1:], row[0]) for problem, row in zip(problems, path, strict=True)])


def _some_speech() -> datasets.Data:
    X, y = datasets.speech()
    return X[:, :60], y


JOBS = {
    "tune-reviews": partial(tuning, datasets.reviews),
    "path-shirts": partial(lasso_path, datasets.shirts),
    "path-reviews": partial(lasso_path, datasets.reviews),
    "path-speech": partial(lasso_path, _some_speech),
}


def _report(name: str) -> bool:
    """Run a job and print how it went. False if the two sides disagree."""
    try:
        peer, ours, theirs, do_agree, evidence = JOBS[name]()
    except Unavailable as reason:
        print(f"{name:14}skipped: {reason}", flush=True)
        return True
    verdict = f"fastlogit {ours:.3g} s, {peer} {theirs:.3g} s, {theirs / ours:.2f}x" if do_agree else "RESULTS DIFFER"
    print(f"{name:14}{verdict}\n{'':14}{evidence}", flush=True)
    return do_agree


if __name__ == "__main__":
    sys.exit(common.report_each(_report, JOBS, "job", __doc__))
