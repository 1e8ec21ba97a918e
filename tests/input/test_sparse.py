import tracemalloc

import naive
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fastlogit

X, Y = naive.simulate(300, 4)
X = np.round(X * (np.abs(X) > 0.8))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
def test_every_format(form, kind, backend):
    matrix = kind(X.astype(np.int8)).asformat(form)
    model = fastlogit.fit(matrix, Y, backend=backend)
    assert_allclose([model.table()["coef"], model.table()["stderr"]], naive.newton(X, Y), rtol=1e-6)
    assert_allclose(model.odds(matrix), model.odds(X))


def test_repeated_unsorted_wide_indices_are_summed_and_left_alone(backend):
    indices = np.tile(np.array([3, 2, 1, 0, 3], np.int64), 300)
    matrix = sp.csr_array((np.c_[X[:, ::-1] - [1, 0, 0, 0], np.ones(300)].ravel(), indices.copy(), np.arange(301) * 5))
    assert_allclose(fastlogit.fit(matrix, Y, backend=backend).coef, naive.newton(X, Y)[0][1:], rtol=1e-6)
    assert (matrix.indices == indices).all()


def test_a_timestamp_among_sparse_columns():
    dense = X * [1, 1, 60, 1] + [0, 0, 1.7e9, 0]
    model = fastlogit.fit(sp.csr_array(dense), Y)
    assert_allclose([model.table()["coef"], model.table()["stderr"]], naive.newton(dense, Y), rtol=1e-6)
    assert_allclose(model.decision_function(dense), model.decision_function(sp.csr_array(dense)))


def test_bad_entries():
    matrix = sp.csr_array(X)
    matrix.data[matrix.indices == 1] = np.nan
    with pytest.raises(ValueError, match=f"x1 has {np.count_nonzero(X[:, 1])} missing"):
        fastlogit.fit(matrix, Y)
    assert fastlogit.fit(matrix, Y, missing="drop", alpha=0.1).n_rows == np.count_nonzero(X[:, 1] == 0)
    matrix.indices[0] = -7
    with pytest.raises(ValueError, match="damaged"):
        fastlogit.fit(matrix, Y)


def test_a_million_columns(backend):
    matrix, y = sp.random_array((5000, 1_000_000), density=1e-5, format="csr", rng=0), np.arange(5000) % 2
    fastlogit.fit(sp.csr_array(X), Y, backend=backend)
    tracemalloc.start()
    model = fastlogit.fit(matrix, y, alpha=1e-3, backend=backend)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert naive.optimality_violation(matrix, y, model, 1e-3, 0) < 1e-4 and peak < 400e6
    with pytest.raises(ValueError, match="add a penalty"):
        fastlogit.fit(matrix, y)
