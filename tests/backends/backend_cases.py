"""Rows in every kind of storage, for the contracts of the backends."""

import naive
import numpy as np
import scipy.sparse as sp
from numpy.testing import assert_allclose

from fastlogit import backends
from fastlogit.backends import Design, Rows
from fastlogit.backends.arrays import Columns
from fastlogit.backends.protocol import DIAGONAL, GRADIENT, HESSIAN


def shuffled(X, copies=1):
    """As a CSR array whose rows are in no order, with each cell split into so many entries."""
    rows, columns = (np.repeat(places, copies) for places in np.nonzero(X))
    order = np.lexsort((np.random.default_rng(0).random(rows.size), rows))
    starts = np.searchsorted(rows, np.arange(len(X) + 1))
    return sp.csr_array((X[rows, columns][order] / copies, columns[order], starts), X.shape)


STORAGES = {
    "rows": lambda X: Design(X),
    "columns": lambda X: Design(np.asfortranarray(X)),
    "table": lambda X: Design(Columns([column.copy() for column in X.T])),
    "strided": lambda X: Design(np.repeat(np.repeat(X[::-1], 2, 0), 2, 1)[::-2, ::2]),
    "sparse": lambda X: Design(np.empty((len(X), 0)), sp.csr_array(X)),
    "unsorted": lambda X: Design(np.empty((len(X), 0)), shuffled(X)),
    "repeats": lambda X: Design(X[:, :1].copy(), shuffled(X[:, 1:], copies=2)),
    "mixed": lambda X: Design(X[:, :2].copy(), sp.csr_array(X[:, 2:])),
}


def in_records(values):
    """A field of a packed record array: unaligned, with a stride that is no whole number of cells."""
    records = np.zeros(len(values), [("flag", "u1"), ("field", values.dtype, values.shape[1:])])
    records["field"] = values
    return records["field"]


def unaligned(values):
    return np.frombuffer(b"." + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


# Each gives the same values from other memory.
VIEWS = {
    "reversed": lambda values: values[::-1].copy()[::-1],
    "every other": lambda values: np.repeat(values, 2, 0)[::2],
    "every third, reversed": lambda values: np.repeat(values[::-1], 3, 0)[::-3],
    "both axes reversed": lambda values: np.flip(np.flip(values).copy()),
    "records": in_records,
    "records, reversed": lambda values: in_records(values[::-1])[::-1],
    "unaligned": unaligned,
}


class Case:
    def __init__(self, backend, n=37, d=5, storage="rows", dtype="f8", extras=True):
        random = np.random.default_rng([n, d])
        X = (random.standard_normal((n, d)) * (random.random((n, d)) < 0.7)).astype(dtype)
        design = STORAGES[storage](X)
        weight, offset = (random.random(n) * 3, random.standard_normal(n)) if extras else (None, None)
        self.rows = Rows(design, random.random(n) < 0.4, weight, offset)
        self.theta = random.standard_normal(d + 1) / np.sqrt(d + 1)
        self.centre = random.standard_normal(design.n_dense)
        self.matrix = naive.with_ones(X - np.r_[self.centre, np.zeros(d - design.n_dense)])
        self.bind = backends.load(backend)

    def evaluate(self, order=GRADIENT, rows=None):
        return self.bind(rows or self.rows).evaluate(self.theta, self.centre, order)

    def check(self, orders=(GRADIENT, DIAGONAL, HESSIAN)):
        loss, gradient, hessian = naive.sums(
            self.matrix, self.rows.outcome, self.theta, self.rows.weight, self.rows.offset
        )
        second = {DIAGONAL: [hessian[0], hessian.diagonal()], HESSIAN: hessian}
        for order in orders:
            ours = self.evaluate(order)
            assert_allclose(ours.loss, loss, rtol=1e-13)
            assert_allclose(ours.gradient, gradient, rtol=1e-12, atol=1e-12)
            if order != GRADIENT:
                assert_allclose(ours.hessian, second[order], rtol=1e-12, atol=1e-12)
        assert_allclose(self.bind(self.rows).margins(self.theta, self.centre), self.matrix @ self.theta, atol=1e-13)


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert_allclose(one, other, rtol=1e-12, atol=1e-12)
