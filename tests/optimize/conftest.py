import naive
import numpy as np
import pytest

from fastlogit._optimize.penalty import elastic_net
from fastlogit._optimize.problem import Problem
from fastlogit._options import Options
from fastlogit._prepare import prepare


@pytest.fixture
def problem_of():
    """Makes a `Problem` from arrays, or from the shape of simulated ones."""

    def make(X, y=None, alpha=0.0, l1_ratio=0.0):
        X, y = naive.simulate(*X) if y is None else (X, y)
        prepared = prepare(X, {"y": y}, Options(backend="numpy"))
        penalty = elastic_net(alpha * len(y), l1_ratio, np.r_[0.0, np.ones(X.shape[1])])
        return Problem(prepared.data, prepared.terms.free(True), penalty)

    with np.errstate(all="ignore"):
        yield make
