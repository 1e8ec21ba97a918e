"""What every backend must do. `pytest tests/backends/test_contract.py --backend NAME` runs it on any."""

from dataclasses import replace

import naive
import numpy as np
import pandas as pd
import pytest
from backend_cases import STORAGES, VIEWS, Case, assert_same
from numpy.testing import assert_allclose

import fastlogit
from fastlogit import backends
from fastlogit.backends import Descent, Design, Rows
from fastlogit.backends.arrays import Columns
from fastlogit.backends.blocks import Codes, Dense
from fastlogit.backends.protocol import DIAGONAL, GRADIENT, HESSIAN

REPEATS = {
    "one row": lambda X: np.broadcast_to(X[0], X.shape),
    "one column": lambda X: np.broadcast_to(X[:, :1].copy(), X.shape),
    "one cell": lambda X: np.broadcast_to(X.max(), X.shape),
    "sliding window": lambda X: np.lib.stride_tricks.sliding_window_view(X.ravel(), X.shape[1])[: len(X)][::-1],
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_equals_the_oracle(backend, storage, dtype):
    Case(backend, storage=storage, dtype=dtype).check()


@pytest.mark.parametrize("storage", ["rows", "unsorted", "repeats", "mixed"])
def test_the_border_is_some_columns_of_the_gram_matrix(backend, storage):
    case = Case(backend, 41, 12, storage)
    design, weights = case.rows.design, case.rows.weight
    later = np.arange(design.centrable.stop, design.width)[::3]
    expected = (case.matrix.T * weights @ case.matrix)[:, np.r_[: design.centrable.stop, later]]
    assert_allclose(case.bind(case.rows).border(weights, case.centre, later), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("storage", ["rows", "unsorted", "repeats", "mixed"])
def test_columns_are_selected_in_the_order_given(backend, storage):
    case, columns = Case(backend, 41, 12, storage), np.array([0, 1, 9, 4, 12, 5])
    design = case.bind(case.rows).select(columns)
    assert_allclose(design.centred().toarray(), case.rows.design.centred().toarray()[:, columns])


@pytest.mark.parametrize("storage", ["rows", "columns"])
@pytest.mark.parametrize("n, d", [(1, 1), (2, 0), (7, 2), (33, 3), (70, 4), (9, 8), (19, 9), (13, 17), (530, 1)])
def test_awkward_sizes(backend, storage, n, d):
    Case(backend, n, d, storage, extras=False).check()


@pytest.mark.parametrize("storage", ["rows", "columns", "mixed"])
def test_wide_rows(backend, storage):
    Case(backend, 11, 139, storage).check([GRADIENT, DIAGONAL])


def check_dense(backend, arrange, n=11, d=9, dtype="f8"):
    """Eleven rows leave a remainder after every unrolled loop."""
    case = Case(backend, n, d, dtype=dtype)
    dense = arrange(case.rows.design.dense)
    case.rows, case.matrix = replace(case.rows, design=Design(dense)), naive.with_ones(np.array(dense) - case.centre)
    case.check([HESSIAN])


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("d, dtype", [(3, "f8"), (9, "f4")])
def test_any_strides(backend, view, d, dtype):
    check_dense(backend, VIEWS[view], d=d, dtype=dtype)
    check_dense(backend, lambda X: VIEWS[view](X.T.copy()).T, d=d, dtype=dtype)


@pytest.mark.parametrize("repeat", REPEATS)
def test_cells_that_share_memory(backend, repeat):
    check_dense(backend, REPEATS[repeat])


@pytest.mark.parametrize("n, d", [(1, 9), (5, 1)])
def test_the_stride_of_a_single_row_or_column(backend, n, d):
    check_dense(backend, np.flip, n, d)


@pytest.mark.parametrize("view", ["reversed", "every other", "records", "unaligned"])
def test_any_strides_in_columns_sparse_buffers_and_vectors(backend, view):
    case, view = Case(backend, 11, storage="mixed"), VIEWS[view]
    rows, sparse = case.rows, case.rows.design.sparse
    sparse.data, sparse.indices, sparse.indptr = map(view, (sparse.data, sparse.indices, sparse.indptr))
    design = Design(Columns([view(column) for column in rows.design.dense.T]), sparse)
    case.rows = Rows(design, *map(view, (rows.outcome, rows.weight, rows.offset)))
    case.theta, case.centre = view(case.theta), view(case.centre)
    case.check()


def test_constant_vectors_that_are_broadcast(backend):
    case = Case(backend, 11)
    case.rows = Rows(case.rows.design, *(np.broadcast_to(value, 11) for value in (0.25, 2.0, -0.5)))
    case.check([GRADIENT])


@pytest.mark.parametrize("storage", ["rows", "table"])
def test_rows_taken_backwards(backend, storage):
    case = Case(backend, 21, 9, storage)
    case.rows, case.matrix = case.rows.take(slice(None, None, -2)), case.matrix[::-2]
    case.check([DIAGONAL])


@pytest.mark.parametrize("wrap", [np.asarray, lambda X: pd.DataFrame(X, copy=False)], ids=["array", "frame"])
@pytest.mark.parametrize("view", ["reversed", "records"])
def test_a_descent_and_its_scores_on_a_view(backend, view, wrap):
    X, y = naive.simulate(11, 9)
    given = wrap(VIEWS[view](X))
    model = fastlogit.fit(given, VIEWS[view](y), backend=backend, solver="gd", learning_rate=0.7, max_epochs=2, tol=0)
    theta = naive.algorithm_1(X, y, 0.7, 2)[0]
    assert_same((naive.coefficients(model), model.decision_function(given)), (theta, naive.with_ones(X) @ theta))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_gram_matrix_ignores_the_rows_own_weights_and_offsets(backend, storage, is_weighted):
    case, weights = Case(backend, storage=storage), np.arange(37.0) % 4 if is_weighted else None
    gram = case.matrix.T * (weights if is_weighted else 1) @ case.matrix
    ours = [case.bind(case.rows).gram(weights, case.centre, order) for order in (HESSIAN, DIAGONAL)]
    assert_same(ours, [gram, [gram[0], gram.diagonal()]])
    assert_same([case.bind(case.rows).gram_times(weights, case.centre, case.theta)], [gram @ case.theta])


@pytest.mark.parametrize("d, n_factors, has_more", [(0, 1, False), (2, 3, False), (9, 11, False), (2, 2, True)])
def test_factors_as_codes(backend, d, n_factors, has_more):
    case, random = Case(backend, d=d), np.random.default_rng(n_factors)
    levels = random.integers(4, size=(37, n_factors))  # level 0 is the reference
    codes = Codes(np.where(levels, levels - 1 + 3 * np.arange(n_factors), 3 * n_factors).astype("i4"), 3 * n_factors)
    more = random.standard_normal((37, 2 * has_more))
    case.rows = replace(case.rows, design=Design(case.rows.design.dense, blocks=[codes, Dense(more)]))
    case.matrix = np.c_[case.matrix, np.eye(4)[levels][:, :, 1:].reshape(37, -1), more]
    width = case.matrix.shape[1]
    case.theta = random.standard_normal(width) / 3
    case.check()
    bound, descent = case.bind(case.rows), Descent(*np.outer([0.3, 0.1, 0.01], np.ones(width)), 50.0)
    assert_same([bound.gram(None, case.centre)], [case.matrix.T @ case.matrix])
    assert_same(bound.descend(case.theta, descent, 2), backends.Backend.descend(bound, case.theta, descent, 2))


@pytest.mark.parametrize("storage", ["rows", "mixed"])
def test_the_largest_move_is_of_rows_that_have_weight_and_are_not_saturated(backend, storage):
    case = Case(backend, storage=storage)
    moves = np.abs(case.matrix @ case.theta)
    first, second, third = np.argsort(-moves)[:3]
    case.rows.weight[first], case.rows.offset[second] = 0.0, -150.0
    bound = case.bind(case.rows)
    found = [bound.largest_move(case.theta, case.centre, start) for start in (None, -case.theta)]
    assert_allclose(found, moves[[second, third]], rtol=1e-13)
    assert np.isnan(bound.largest_move(case.theta * np.nan, case.centre, None))


@pytest.mark.parametrize("storage", ["rows", "columns", "mixed"])
def test_squared_lengths_and_sums_by_group(backend, storage):
    case, random = Case(backend, storage=storage), np.random.default_rng(0)
    bound, root, factors = case.bind(case.rows), random.standard_normal((6, 4)), random.standard_normal((37, 3))
    assert_allclose(bound.squared_lengths(root, case.centre), np.square(case.matrix @ root).sum(1), rtol=1e-12)
    groups = random.choice([0, 1, 3], 37)  # group 2 has no rows
    expected = np.einsum("ig,ij,ik->gjk", np.eye(4)[groups], case.matrix, factors)
    ours = [bound.group_sums(some, case.centre, groups, 4).toarray() for some in (factors[:, 0], factors)]
    assert_same(ours, [expected[:, :, 0], expected.reshape(4, -1)])


def test_a_long_sparse_column(backend):
    Case(backend, 800, 2, "sparse").check([HESSIAN])


def test_shares_of_events(backend):
    case = Case(backend)
    case.rows = replace(case.rows, outcome=np.linspace(0, 1, 37))
    case.check()


def test_equals_numerical_derivatives(backend):
    case = Case(backend, d=2)
    bound, here = case.bind(case.rows), case.evaluate(HESSIAN)
    for position, nudge in enumerate(1e-5 * np.eye(3)):
        above, below = (bound.evaluate(case.theta + sign * nudge, case.centre) for sign in (1, -1))
        assert_allclose((above.loss - below.loss) / 2e-5, here.gradient[position], rtol=1e-7)
        assert_allclose((above.gradient - below.gradient) / 2e-5, here.hessian[position], rtol=1e-7)


@pytest.mark.parametrize("storage", ["rows", "table", "mixed"])
def test_sums_add_over_parts(backend, storage):
    case = Case(backend, storage=storage)
    first, second = (case.evaluate(HESSIAN, case.rows.take(rows)) for rows in (slice(0, 10), np.arange(10, 37)))
    assert_same(first.plus(second), case.evaluate(HESSIAN))


def test_weights_are_repeats(backend):
    case, counts = Case(backend, extras=False), np.arange(37) % 3
    weighted = case.bind(case.rows).rebind(replace(case.rows, weight=counts.astype(float)))
    repeated = case.rows.take(np.repeat(np.arange(37), counts))
    assert_same(weighted.evaluate(case.theta, case.centre, HESSIAN), case.evaluate(HESSIAN, repeated))


@pytest.mark.parametrize("weight", [None, np.ones(2)])
@pytest.mark.parametrize("eta", [40.0, 250.0, 1e6])
def test_huge_linear_predictors(backend, eta, weight):
    bind, X = backends.load(backend), np.array([[1.0], [-1.0]])
    right, wrong = (
        bind(Rows(Design(X), np.array(outcome), weight)).evaluate(np.array([0, eta]), np.zeros(1), HESSIAN)
        for outcome in ([True, False], [False, True])
    )
    assert_allclose([wrong.loss, wrong.gradient[1]], [2 * eta, 2], rtol=1e-15)
    assert_allclose([right.loss, -right.gradient[1], right.hessian[1, 1]], 2 * np.exp(-eta), rtol=1e-13, atol=1e-129)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("storage", ["rows", "columns", "sparse"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_cell_reaches_the_gradient(backend, storage, bad):
    X = np.ones((9, 3))
    X[8, 2] = bad
    design = STORAGES[storage](X)
    sums = backends.load(backend)(Rows(design, np.ones(9, bool))).evaluate(np.zeros(4), np.zeros(design.n_dense))
    assert not np.isfinite(sums.gradient).all()


@pytest.mark.parametrize("storage", ["rows", "mixed"])
def test_descent_follows_its_specification(backend, storage):
    case = Case(backend, storage=storage)
    descent = Descent(np.r_[0.3, 0.3, 0.0, 0.3, 0.3, 0.3], np.r_[0, [0.1] * 5], np.r_[0, [0.05] * 5], 50.0)
    bound, start = case.bind(case.rows), np.zeros(6)
    assert_same(bound.descend(start, descent, 4), backends.Backend.descend(bound, start, descent, 4))
    assert not start.any()


def test_algorithm_1(backend):
    X, y = naive.simulate(41, 3)
    model = fastlogit.fit(X, y, backend=backend, solver="gd", learning_rate=0.7, max_epochs=6, tol=0)
    assert_same((naive.coefficients(model), model.loss_history), naive.algorithm_1(X, y, 0.7, 6))
    assert (model.backend, model.epochs, model.converged, model.covariance) == (backend, 6, False, None)


def test_default_fit(backend):
    X, y = naive.simulate(100, 3)
    table = fastlogit.fit(X * [1, 1e4, 1] + [0, 0, 2020], y, backend=backend).table()
    assert_allclose([table["coef"], table["stderr"]], naive.newton(X * [1, 1e4, 1] + [0, 0, 2020], y), rtol=1e-6)


@pytest.mark.parametrize("options", [{"covariance": "HC3"}, {"alpha": 0.03, "l1_ratio": 1.0}, {"firth": True}])
def test_a_table_gets_the_same_model(backend, options):
    X, y = naive.simulate(45, 1)
    frame = pd.DataFrame({"group": list("abc") * 15, "x": X[:, 0], "z": X[::-1, 0]})
    ours, theirs = (fastlogit.fit(frame, y, backend=name, **options).table() for name in (backend, "numpy"))
    assert_allclose([ours["coef"], ours["stderr"]], [theirs["coef"], theirs["stderr"]], atol=1e-7)


def test_separation(backend):
    with pytest.warns(fastlogit.SeparationWarning):
        model = fastlogit.fit([[0], [0], [0], [1], [1]], [0, 1, 1, 1, 1], backend=backend)
    assert_allclose(naive.coefficients(model), [np.log(2), np.inf])
