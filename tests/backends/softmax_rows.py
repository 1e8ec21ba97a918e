"""Random rows of many classes, and every sum that a backend makes of them."""

import numpy as np
import scipy.sparse as sp

from fastlogit import backends
from fastlogit.backends import Design, Rows
from fastlogit.backends.blocks import Codes


def random_rows(n, d, n_classes, order="C", n_sparse=0, n_levels=0):
    random = np.random.default_rng([n, d])
    sparse = sp.random_array((n, n_sparse), density=9 / n_sparse, format="csr", rng=random) if n_sparse else None
    codes = [Codes(random.integers(n_levels + 1, size=(n, 1), dtype=np.int32), n_levels)] if n_levels else []
    design = Design(np.asarray(random.random((n, d)), order=order), sparse, blocks=codes)
    outcome = random.integers(n_classes, size=n, dtype=np.int32)
    rows = Rows(design, outcome, random.random(n), random.standard_normal((n, n_classes)))
    return rows, random.standard_normal((design.width, n_classes)) / np.sqrt(1 + d), random.random(d)


def all_sums(backend, rows, theta, centre, threads=None):
    bound, run = backends.load(backend)(rows, threads), slice(13, rows.design.n_rows - 5)
    products = bound.class_margins(theta, centre, run), bound.class_sums(rows.offset[run], centre, run)
    return *bound.softmax(theta, centre)[:2], *bound.softmax(theta, centre, "outline"), *products
