"""A design of several blocks against the plain matrix that it stands for, and the orders of its coefficients."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from fastlogit._design.terms import Term, Terms, Variable
from fastlogit.backends import Design
from fastlogit.backends.blocks import Codes


@pytest.mark.parametrize("seed", range(12))
def test_a_design_acts_as_its_matrix(seed):
    random = np.random.default_rng(seed)
    n, d = random.integers(1, 200), random.integers(4)
    dense = random.standard_normal((n, d)).astype(random.choice(["f4", "f8"]))
    sparse = sp.random_array((n, 30), density=random.choice([0.02, 0.5]), format="csr", dtype="f4", random_state=seed)
    codes = random.integers(4, size=(n, 1), dtype="i4")
    design = Design(dense, sparse, blocks=[Codes(codes, 3)])
    matrix = np.c_[np.ones(n), dense, sparse.toarray(), np.eye(4)[codes[:, 0], :3]]
    theta, weights, centre = random.standard_normal(design.width), random.random(n), random.standard_normal(d)
    assert_allclose(design.times(theta), matrix @ theta, atol=1e-12)
    assert_array_equal(design.counts(), np.count_nonzero(matrix, axis=0))
    found = [cell for cells in design.cells_where(lambda values: values > 0.9) for cell in zip(*cells, strict=True)]
    assert sorted(found) == [(row, 1 + at, matrix[row, 1 + at]) for row, at in np.argwhere(matrix[:, 1:] > 0.9)]

    rows, columns = random.integers(n, size=9), np.flatnonzero(random.random(design.width) < 0.4)
    assert_array_equal(design.take(rows).select(columns).centred().toarray(), matrix[rows][:, np.union1d(0, columns)])

    matrix[:, design.centrable] -= centre
    assert_allclose(design.centred(centre).transposed_times(weights), weights @ matrix, atol=1e-12)
    assert_allclose(design.centred(centre).gram(weights), matrix.T * weights @ matrix, atol=1e-12)


VARIABLES = Variable("g", ("a", "b", "c"), has_reference=True), Variable("x"), Variable("h", (1, 2)), Variable("z")
TERMS = Terms.of_table([Term((variable,)) for variable in VARIABLES])


def test_terms_map_between_the_callers_order_and_the_designs():
    assert TERMS.design_names().tolist() == ["Intercept", "x", "z", "g[b]", "g[c]", "h[1]", "h[2]"]
    assert TERMS.to_caller(TERMS.design_names()).tolist() == ["Intercept", *TERMS.names]
    assert [(term.name, columns.tolist()) for term, columns in TERMS.factors()] == [("g", [3, 4]), ("h", [5, 6])]
    values = np.arange(7.0)
    assert_array_equal(TERMS.to_caller(np.diag(values)), np.diag(TERMS.to_caller(values)))


def test_free_coefficients_remember_the_callers_order():
    free = TERMS.free(fit_intercept=False).restricted(np.array([0, 1, 3]))
    assert free.gather(TERMS.design_names())[free.in_caller_order()].tolist() == ["g[c]", "x", "z"]
    assert free.expand(np.array([7, 8, 9])).tolist() == [0, 7, 8, 0, 9, 0, 0]
    assert free.compacted().expand(np.array([7, 8, 9])).tolist() == [0, 7, 8, 9]
