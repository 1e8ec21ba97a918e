"""Tests of the softmax pass that need a GPU or the simulator, and so run only when this file is named."""

from dataclasses import replace

import naive
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from on_device import on_device

from fastlogit import backends
from fastlogit._design.dataset import Binding, Part
from fastlogit._design.free import Free
from fastlogit._families.multinomial import Multinomial
from fastlogit.backends import Design, Rows
from fastlogit.backends.arrays import ALL
from fastlogit.backends.numba_cuda import backend as cuda_backend
from fastlogit.backends.numba_cuda import class_passes, memory
from fastlogit.backends.numba_cuda.matrix import adopt
from fastlogit.backends.numba_cuda.runtime import SIMULATED, THREADS, CudaKernel
from fastlogit.backends.protocol import DIAGONAL, GRADIENT, HESSIAN


def problem(n, n_dense, n_classes, n_sparse=0, density=0.5, layout="C"):
    random = np.random.default_rng([n, n_dense, n_classes])
    dense = np.asarray(random.standard_normal((n, n_dense)), order=layout)
    sparse = sp.csr_array(sp.random(n, n_sparse, density, random_state=random)) if n_sparse else None
    outcome, offset = random.integers(n_classes, size=n, dtype=np.int32), random.standard_normal((n, n_classes))
    rows = Rows(Design(dense, sparse), outcome, random.random(n), offset)
    theta = random.standard_normal((rows.design.width, n_classes)) / np.sqrt(1 + n_dense)
    return rows, theta, random.standard_normal(n_dense)


def assert_as_numpy(bound, method, *arguments):
    ours, theirs = (getattr(one, method)(*arguments) for one in (bound, backends.load("numpy")(bound.rows)))
    for one, other in zip(ours, theirs, strict=True) if method == "softmax" else [(ours, theirs)]:
        if other is not None:
            assert_allclose(one, other, rtol=1e-11, atol=1e-11, strict=True)


@pytest.fixture
def short_runs(monkeypatch):
    for module in (class_passes, cuda_backend):
        monkeypatch.setattr(module, "RUN_CELLS", 30)


@pytest.mark.usefixtures("short_runs")
def test_runs_add_up_and_bound_the_memory(monkeypatch):
    rows, theta, centre = problem(27, 1, 3, n_sparse=1)
    bind, sizes, allocate = backends.load("cuda"), [], memory._lent

    def noted(shape, *rest, **options):
        sizes.append(shape)
        return allocate(shape, *rest, **options)

    monkeypatch.setattr(memory, "_lent", noted)
    bound = bind(rows).rebind(replace(rows, offset=-rows.offset))
    assert_as_numpy(bound, "softmax", theta, centre, GRADIENT)
    assert_as_numpy(bound, "softmax", theta, centre, DIAGONAL)
    assert_as_numpy(bound, "class_margins", theta, centre, slice(2, 25))
    assert_as_numpy(bound, "class_sums", rows.offset[2:25], centre, slice(2, 25))
    assert (30,) in sizes and (27 * 3,) not in sizes and (23 * 3,) not in sizes


@pytest.mark.parametrize("layout, n_classes", [("C", 3), ("F", THREADS)])
def test_x_is_read_by_one_kernel_up_to_the_widest_tile(layout, n_classes, monkeypatch):
    widest = max(width for width in range(1, 1000) if class_passes.Tile.of(width, n_classes))
    bind, readers, launch = backends.load("cuda"), [], CudaKernel.__call__

    def noted(kernel, first, *rest):
        readers.extend([kernel] * (first.shape == (19, width - 1)))
        launch(kernel, first, *rest)

    monkeypatch.setattr(CudaKernel, "__call__", noted)
    for width, reads in ((widest, 1), (widest + 1, 2)):
        rows, theta, centre = problem(19, width - 1, n_classes, layout=layout)
        readers.clear()
        assert_as_numpy(bind(rows), "softmax", theta, centre)
        assert len(readers) == reads


def test_long_sparse_columns_are_summed_in_pieces():
    rows, _, centre = problem(600, 0, 2, n_sparse=3)
    assert_as_numpy(backends.load("cuda")(rows), "class_sums", rows.offset[50:], centre, slice(50, None))


@pytest.mark.parametrize("dtype, layout", [("f8", "C"), ("f4", "F")])
def test_a_device_array_is_scored_without_classes(dtype, layout, monkeypatch):
    rows, theta, _ = problem(11, 3, 3)
    X = np.asarray(rows.design.dense, dtype, layout)
    bound = backends.load("cuda")(Rows(Design(adopt(on_device(X, monkeypatch))), np.zeros(11, bool)))
    assert_allclose(bound.class_margins(theta, np.zeros(3), ALL), naive.with_ones(X) @ theta, atol=1e-13)
    assert bound.class_margins(theta, np.zeros(3), slice(11, None)).shape == (0, 3)


@pytest.mark.skipif(SIMULATED, reason="too slow for the simulator")
@pytest.mark.parametrize("shape", [(70, 512, 1000), (600, 2, 22, 30_000, 0.002), (20_000, 100, 10)], ids=str)
def test_large_problems(shape):
    rows, theta, centre = problem(*shape)
    for order in (GRADIENT, DIAGONAL):
        assert_as_numpy(backends.load("cuda")(rows), "softmax", theta, centre, order)


@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize(
    "n_dense, n_sparse, columns",
    [(3, 0, [0, 1, 2, 3]), (3, 0, [2]), (3, 2, [0]), (3, 2, [0, 1, 3]), (40, 0, [0, 7])],
    ids=str,
)
def test_what_newtons_method_asks_is_as_on_the_host(n_dense, n_sparse, columns):
    rows, theta, centre = problem(14, n_dense, 3, n_sparse)
    is_rival = rows.outcome[:, None] != np.arange(3)
    offset = np.where(is_rival & (rows.offset > 0.5), -np.inf, rows.offset)
    rows = replace(rows, weight=rows.weight * (np.arange(14) > 1), offset=offset)
    ours, theirs = (
        Part(rows, Multinomial(3), Binding(name, None)).centred(np.r_[0, centre, np.zeros(n_sparse)]).loss
        for name in ("cuda", "numpy")
    )
    theta, step = theta.ravel(), np.cos(np.arange(theta.size))
    free = Free.of_columns(np.array(columns), rows.design.width, 3).restricted(slice(1, None))
    for method, *arguments in (
        ("hessian", theta, free),
        ("hessian_times", theta, step),
        ("curvature_change", theta, step, False),
        ("curvature_change", 200 * theta, step, True),
    ):
        assert_allclose(*(getattr(one, method)(*arguments) for one in (ours, theirs)), rtol=1e-11, atol=1e-13)
    for one, other in zip(*(part.evaluate(theta, HESSIAN, free) for part in (ours, theirs)), strict=True):
        assert_allclose(one, other, rtol=1e-11, atol=1e-13)
