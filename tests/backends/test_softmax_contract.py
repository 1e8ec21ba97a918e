"""What every backend must do for many classes. `--backend NAME` runs it on any, as for `test_contract.py`."""

from dataclasses import replace

import naive
import numpy as np
import pytest
from backend_cases import STORAGES, VIEWS, Case, assert_same
from numpy.testing import assert_allclose

from fastlogit import backends
from fastlogit.backends import Design, Rows
from fastlogit.backends.arrays import ALL
from fastlogit.backends.blocks import Codes, Dense
from fastlogit.backends.protocol import DIAGONAL, GRADIENT


class Classes(Case):
    """The same designs, with so many classes."""

    def __init__(self, backend, n=37, d=5, n_classes=3, storage="rows", dtype="f8", extras=True):
        super().__init__(backend, n, d, storage, dtype, extras)
        self.random = np.random.default_rng([n, d, n_classes])
        outcome = self.random.integers(n_classes, size=n, dtype=np.int32)
        offset = self.random.standard_normal((n, n_classes)) if extras else None
        self.rows = replace(self.rows, outcome=outcome, offset=offset)
        self.theta = self.random.standard_normal((d + 1, n_classes)) / np.sqrt(d + 1)

    def evaluate(self, order=GRADIENT, rows=None):
        return self.bind(rows or self.rows).softmax(self.theta, self.centre, order)

    def check(self, orders=(GRADIENT, DIAGONAL)):
        rows = self.rows
        loss, gradient, outline = naive.softmax_sums(self.matrix, rows.outcome, self.theta, rows.weight, rows.offset)
        for order in orders:
            ours = self.evaluate(order)
            assert_allclose(ours.loss, loss, rtol=1e-13)
            assert_allclose(ours.gradient, gradient, rtol=1e-12, atol=1e-12, strict=True)
            if order == GRADIENT:
                assert ours.hessian is None
            else:
                assert_allclose(ours.hessian, outline, rtol=1e-12, atol=1e-12, strict=True)

    def check_products(self, run=ALL):
        bound, matrix = self.bind(self.rows), self.matrix[run]
        values = self.random.standard_normal((len(matrix), self.theta.shape[1]))
        assert_allclose(bound.class_margins(self.theta, self.centre, run), matrix @ self.theta, atol=1e-13, strict=True)
        assert_allclose(bound.class_sums(values, self.centre, run), matrix.T @ values, atol=1e-12, strict=True)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dtype, n_classes", [("f4", 3), ("f8", 10)])
def test_equals_the_oracle(backend, storage, dtype, n_classes):
    case = Classes(backend, n_classes=n_classes, storage=storage, dtype=dtype)
    case.check()
    case.check_products()


@pytest.mark.parametrize("storage", ["rows", "columns"])
@pytest.mark.parametrize("n, d", [(1, 1), (2, 0), (7, 2), (9, 8), (19, 9), (13, 17), (11, 139), (530, 1)])
def test_awkward_sizes(backend, storage, n, d):
    case = Classes(backend, n, d, storage=storage, extras=False)
    case.check()
    case.check_products()


@pytest.mark.parametrize("storage", ["rows", "mixed"])
@pytest.mark.parametrize("n_classes", [2, 4, 5, 7, 8, 9, 17, 33, 131])
def test_any_number_of_classes(backend, storage, n_classes):
    case = Classes(backend, 11, 9, n_classes, storage)
    case.check()
    case.check_products()


@pytest.mark.parametrize("d, n_factors, has_more", [(0, 1, False), (2, 3, False), (9, 11, False), (2, 2, True)])
def test_factors_as_codes(backend, d, n_factors, has_more):
    case = Classes(backend, d=d, n_classes=5)
    levels = case.random.integers(4, size=(37, n_factors))  # level 0 is the reference
    codes = Codes(np.where(levels, levels - 1 + 3 * np.arange(n_factors), 3 * n_factors).astype("i4"), 3 * n_factors)
    more = case.random.standard_normal((37, 2 * has_more))
    case.rows = replace(case.rows, design=Design(case.rows.design.dense, blocks=[codes, Dense(more)]))
    case.matrix = np.c_[case.matrix, np.eye(4)[levels][:, :, 1:].reshape(37, -1), more]
    case.theta = case.random.standard_normal((case.matrix.shape[1], 5)) / 3
    case.check()
    case.check_products(slice(3, 30))


def test_sparse_indices_of_64_bits(backend):
    case = Classes(backend, storage="unsorted")
    entries = case.rows.design.blocks[1].entries
    entries.indices, entries.indptr = entries.indices.astype("i8"), entries.indptr.astype("i8")
    case.check()


@pytest.mark.parametrize("storage", ["rows", "table", "unsorted", "mixed"])
@pytest.mark.parametrize("run", [slice(0, 8), slice(5, 6), slice(3, 30), slice(20, None), slice(30, 99)], ids=str)
def test_products_over_a_run_of_rows(backend, storage, run):
    Classes(backend, storage=storage).check_products(run)


@pytest.mark.parametrize("view", ["reversed", "every other", "both axes reversed", "records", "unaligned"])
@pytest.mark.parametrize("d", [5, 9])
def test_any_strides(backend, view, d):
    case, view = Classes(backend, 11, d), VIEWS[view]
    rows = case.rows
    case.rows = Rows(Design(view(rows.design.dense)), *map(view, (rows.outcome, rows.weight, rows.offset)))
    case.theta, case.centre = view(case.theta), view(case.centre)
    case.check([DIAGONAL])


def test_matrices_in_fortran_order(backend):
    case = Classes(backend)
    case.rows, case.theta = replace(case.rows, offset=np.asfortranarray(case.rows.offset)), case.theta.copy("F")
    case.check([GRADIENT])
    values = case.rows.offset
    assert_same([case.bind(case.rows).class_sums(values, case.centre, ALL)], [case.matrix.T @ values])


@pytest.mark.parametrize("storage", ["rows", "columns"])
def test_the_centre_is_subtracted_from_each_cell(backend, storage):
    case = Classes(backend, d=9)
    steps = np.round(case.matrix[:, 1:] * 8)
    case.rows = replace(case.rows, design=STORAGES[storage](steps + 2.0**50))
    case.matrix, case.centre, case.theta = naive.with_ones(steps), np.full(9, 2.0**50), case.theta / 8
    case.check([GRADIENT])


def test_equals_numerical_derivatives(backend):
    case = Classes(backend, 9, 1)
    bound, here = case.bind(case.rows), case.evaluate(DIAGONAL)
    for place, nudge in zip(np.ndindex(2, 3), 1e-5 * np.eye(6).reshape(6, 2, 3), strict=True):
        above, below = (bound.softmax(case.theta + sign * nudge, case.centre) for sign in (1, -1))
        assert_allclose((above.loss - below.loss) / 2e-5, here.gradient[place], rtol=1e-6)
        assert_allclose((above.gradient - below.gradient)[place] / 2e-5, here.hessian[1][place], rtol=1e-6)


def test_weights_are_repeats_and_may_be_zero(backend):
    case, counts = Classes(backend, extras=False), np.arange(37) % 3
    weighted = case.bind(case.rows).rebind(replace(case.rows, weight=counts.astype(float)))
    repeated = case.rows.take(np.repeat(np.arange(37), counts))
    assert_same(weighted.softmax(case.theta, case.centre, DIAGONAL), case.evaluate(DIAGONAL, repeated))


@pytest.mark.parametrize("storage", ["rows", "sparse"])
def test_each_gradient_is_a_new_array(backend, storage):
    case = Classes(backend, storage=storage)
    bound, theta = case.bind(case.rows), case.theta.copy()
    first = bound.softmax(case.theta, case.centre).gradient
    kept, second = first.copy(), bound.softmax(-case.theta, case.centre).gradient
    assert np.array_equal(first, kept) and not np.shares_memory(first, second)
    assert np.array_equal(case.theta, theta)


@pytest.mark.parametrize("n_classes", [3, 11])
def test_an_offset_of_minus_infinity_rules_a_class_out(backend, n_classes):
    case = Classes(backend, n_classes=n_classes)
    is_out = case.random.random((37, n_classes)) < 0.5
    is_out[0], is_out[np.arange(37), case.rows.outcome] = True, False
    case.rows = replace(case.rows, offset=np.where(is_out, -np.inf, case.rows.offset))
    case.check()


def one_row(backend, etas, own, weight=None):
    """The sums, and what the oracle makes them, where the only column is the intercept's."""
    outcome, theta = np.array([own], np.int32), np.array([etas], float)
    bound = backends.load(backend)(Rows(Design(np.empty((1, 0))), outcome, weight))
    return bound.softmax(theta, np.empty(0), DIAGONAL), naive.softmax_sums(np.ones((1, 1)), outcome, theta, weight)


@pytest.mark.parametrize("weight", [None, np.full(1, 2.0)])
@pytest.mark.parametrize("lead", [40.0, 250.0, 1e6])
@pytest.mark.parametrize("own", [0, 1], ids=["wrong", "right"])
def test_tails_keep_their_relative_precision(backend, lead, own, weight):
    for ours, theirs in zip(*one_row(backend, [0, lead, -1, 2], own, weight), strict=True):
        assert_allclose(ours, theirs, rtol=1e-13, atol=1e-128)


@pytest.mark.parametrize("etas", [[0, 0, 0], [7, 7, -50], [-50, 1e6, 1e6], [-1e6, -1e6], [1, 1 + 2e-16, 1], [0] * 1500])
@pytest.mark.parametrize("own", [0, 1])
def test_ties_for_the_likeliest_class(backend, etas, own):
    for ours, theirs in zip(*one_row(backend, etas, own), strict=True):
        assert_allclose(ours, theirs, rtol=1e-13, atol=1e-128)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("storage", ["rows", "columns", "sparse"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("slope, weight", [(0.0, None), (1.0, None), (1.0, np.zeros(9))])
def test_a_bad_cell_reaches_the_gradient(backend, storage, bad, slope, weight):
    X = np.ones((9, 5))
    X[8, 2] = bad
    design = STORAGES[storage](X)
    bound = backends.load(backend)(Rows(design, np.zeros(9, np.int32), weight))
    sums = bound.softmax(np.tile([slope, -slope, -slope], (6, 1)), np.zeros(design.n_dense))
    assert not np.isfinite(sums.gradient).all()


@pytest.mark.parametrize("storage", ["rows", "mixed"])
def test_the_other_sums_ignore_the_classes(backend, storage):
    case = Classes(backend, storage=storage)
    bound, weights, theta = case.bind(case.rows), np.arange(37.0) % 4, case.theta[:, 0]
    gram, design = case.matrix.T * weights @ case.matrix, case.rows.design
    assert_same([bound.gram(weights, case.centre), bound.margins(theta, case.centre)], [gram, case.matrix @ theta])
    assert_same([bound.border(weights, case.centre, np.arange(design.centrable.stop, 6))], [gram])
    assert_allclose(bound.select(np.array([0, 1, 4])).centred().toarray(), design.centred().toarray()[:, [0, 1, 4]])


@pytest.mark.parametrize("storage", ["rows", "mixed"])
def test_the_same_bits_on_any_number_of_threads(backend, storage):
    case = Classes(backend, 150, 9, storage=storage)
    first, *others = (case.bind(case.rows, count).softmax(case.theta, case.centre, DIAGONAL) for count in (1, 2, 5))
    assert all(np.array_equal(*pair) for other in others for pair in zip(first, other, strict=True))
