"""Penalised fits of the kinds that take many passes: text, crossed factors, correlated pixels, and few rows."""

import tracemalloc

import naive
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import fastlogit
from fastlogit._optimize.objective import HessianDiagonal
from fastlogit._optimize.preconditioners.border import factor_spans


def outcomes(X, random, strength=2.0):
    signal = X @ random.standard_normal(X.shape[1])
    return random.logistic(size=X.shape[0]) < strength * (signal - signal.mean()) / signal.std()


def words(n=3_000, d=40_000, per_row=40):
    """Zipf's law, with each row's words in no order."""
    random = np.random.default_rng(d)
    rows = [random.permutation(np.unique((d ** random.random(per_row)).astype(int) - 1)) for _ in range(n)]
    starts, columns = np.cumsum([0, *map(len, rows)]), random.permutation(d)[np.concatenate(rows)]
    X = sp.csr_array((random.random(columns.size) / 3, columns.astype(np.int32), starts.astype(np.int32)), (n, d))
    return X, outcomes(X, random)


def ratings(n=20_000):
    """Pupils by teachers. Each pupil has one age, and each teacher one school."""
    random = np.random.default_rng(1)
    pupil, teacher = random.integers(1_500, size=n), (600 * random.random(n) ** 2).astype(int)
    table = pd.DataFrame({"pupil": pupil, "age": pupil % 5, "teacher": teacher, "school": teacher % 11})
    X = sp.csr_array(pd.get_dummies(table := table.astype("category"), sparse=True, dtype=float).sparse.to_coo())
    return table, X, outcomes(X, random, 1.0)


def pixels(n=3_000, d=400):
    random = np.random.default_rng(2)
    X = np.abs(np.cumsum(random.standard_normal((n, d)), axis=1)) / 10
    return X, outcomes(X, random, 3.0)


def mostly_zeros(n=2_500, d=500):
    random = np.random.default_rng(3)
    X = random.poisson(3, (n, d)) * (random.random((n, d)) < 0.5 / np.arange(2, d + 2))
    X = random.permutation(X.astype(float), axis=1)
    y = outcomes(X, random)
    X[:, 7] = 1.7e9 + 100 * random.standard_normal(n)
    return X, y


def distance(X, y, model, alpha, factors=1.0, weight=None):
    """From a ridge's optimum, in standard errors, by Newton's decrement."""
    weight, ridge = np.ones(len(y)) if weight is None else weight, np.r_[0, factors * np.ones(X.shape[1])]
    chance, ridge = expit(X @ model.coef + model.intercept), ridge * alpha * weight.sum()
    design = sp.csr_array(sp.hstack([np.ones((len(y), 1)), X if sp.issparse(X) else sp.csr_array(X - X.mean(0))]))
    gradient = design.T @ (weight * (chance - y)) + ridge * naive.coefficients(model)
    hessian = (design.T @ (design * (weight * chance * (1 - chance))[:, None])).toarray() + np.diag(ridge)
    return np.sqrt(gradient @ np.linalg.solve(hessian, gradient))


@pytest.mark.parametrize("C, most_passes", [(1, 45), (1e4, 110)])
def test_crossed_factors_take_few_passes_and_no_hessian(backend, C, most_passes):
    table, X, y = ratings()
    fastlogit.fit(table, y, alpha=1 / y.size, backend=backend)  # the compiler's memory does not count
    for given in (X, table):
        fastlogit.fit(given[:500], y[:500], alpha=0.1, backend=backend)
        tracemalloc.start()
        model = fastlogit.fit(given, y, alpha=1 / (C * y.size), backend=backend)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert distance(X, y, model, 1 / (C * y.size)) < 1e-7
        assert model.epochs < most_passes and peak < 8 * X.shape[1] ** 2


def test_factors_are_found_among_other_columns():
    random = np.random.default_rng(0)
    blocks = [np.eye(size)[random.integers(size, size=3_000)] for size in (40, 3, 90, 50)]
    X = np.hstack([blocks[0], random.random((3_000, 2)), blocks[1], blocks[2], blocks[3][:, 1:]])
    curvature, ridge = random.random(3_000), np.full(X.shape[1], 0.5)
    diagonal = HessianDiagonal(curvature.sum(), curvature @ X, curvature @ X**2 + ridge, None)
    assert factor_spans(diagonal, ridge) == [slice(45, 135), slice(0, 40)]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_correlated_columns(backend, dtype):
    X, y = pixels()
    weight = np.arange(y.size) % 3.0
    model = fastlogit.fit(X.astype(dtype), y, alpha=1e-4, sample_weight=weight, backend=backend)
    assert distance(X.astype(dtype).astype(float), y, model, 1e-4, weight=weight) < 1e-7 and model.epochs < 50


@pytest.mark.parametrize("order", "CF")
def test_a_dense_matrix_that_is_mostly_zeros(backend, order):
    X, y = mostly_zeros()
    given = np.asarray(X, order=order)
    assert distance(X, y, fastlogit.fit(given, y, alpha=1e-3, backend=backend), 1e-3) < 1e-5
    lasso, centred = fastlogit.fit(given, y, alpha=1e-3, l1_ratio=1, backend=backend), X - X.mean(0)
    assert_allclose(lasso.coef, fastlogit.fit(centred, y, alpha=1e-3, l1_ratio=1, backend=backend).coef, atol=1e-6)
    given[5, 300] = np.nan
    with pytest.raises(ValueError, match="x300"):
        fastlogit.fit(given, y, alpha=1e-3, backend=backend)


@pytest.mark.parametrize("scale", [0, 3])
def test_more_columns_than_rows(backend, scale):
    random = np.random.default_rng(4)
    X, y = naive.simulate(50, 600)
    X, weight, factors = (X + 3) * 10 ** random.uniform(-scale, scale, 600), np.arange(50) % 4.0, 1 + random.random(600)
    X[1] = X[2]
    options = {"sample_weight": weight, "penalty_factor": factors, "backend": backend}
    path = fastlogit.fit_path(X, y, l1_ratio=0, alphas=[0.01, 1, 0.1], **options)
    for alpha, model in zip(path.alphas, path.models, strict=True):
        assert distance(X, y, model, alpha, factors, weight) < 1e-6
    assert scale or path.models[0].epochs <= 2


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_a_path_on_text_equals_separate_fits(backend, l1_ratio):
    X, y = words()
    before, weight = X.indices.copy(), 1.0 * (np.arange(y.size) % 5 > 0)
    options = {"l1_ratio": l1_ratio, "sample_weight": weight, "backend": backend}
    path = fastlogit.fit_path(X, y, alphas=np.geomspace(2e-3, 1e-4, 8), **options)
    for alpha, model in zip(path.alphas, path.models, strict=True):
        assert naive.optimality_violation(X[weight > 0], y[weight > 0], model, alpha, l1_ratio) < 1e-3
    assert_allclose(path.coefs[-1], fastlogit.fit(X, y, alpha=path.alphas[-1], **options).coef, atol=1e-3)
    assert_array_equal(X.indices, before)


def test_a_lasso_path_shares_its_work():
    X, y = pixels()
    path = fastlogit.fit_path(X, y, alphas=np.geomspace(0.1, 1e-3, 60), tol=1e-3)
    assert sum(model.epochs for model in path.models) < 5 * 60
    for alpha, model in zip(path.alphas, path.models, strict=True):
        assert naive.optimality_violation(X, y, model, alpha, 1.0) < 1e-2


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_unpenalised_terms_among_many(backend, l1_ratio):
    X, y = words()
    spared, factors = np.argsort(-np.bincount(X.indices))[[2, 9, 30]], np.ones(X.shape[1])
    factors[spared] = 0
    model = fastlogit.fit(X, y, alpha=2e-4, l1_ratio=l1_ratio, penalty_factor=factors, backend=backend)
    slopes = X.T @ (expit(X @ model.coef + model.intercept) - y) / y.size / 2e-4 + (1 - l1_ratio) * factors * model.coef
    pull = l1_ratio * factors
    assert np.where(model.coef != 0, np.abs(slopes + pull * np.sign(model.coef)), np.abs(slopes) - pull).max() < 1e-3


def test_folds_side_by_side_give_the_bits_of_one_thread():
    X, y = words()
    alone, shared = (
        fastlogit.fit_path(X, y, l1_ratio=0, alphas=[1e-2, 1e-3, 3e-4, 1e-4], folds=3, backend="numba", threads=threads)
        for threads in (1, None)
    )
    assert_array_equal(alone.cv_loss, shared.cv_loss)


def test_a_lasso_on_crossed_factors():
    _, X, y = ratings()
    model = fastlogit.fit(X, y, alpha=1 / y.size, l1_ratio=1)
    assert naive.optimality_violation(X, y, model, 1 / y.size, 1.0) < 1e-7 and model.epochs < 250


def test_a_faint_lasso_on_levels_that_are_seen_once():
    """Stopping so many coefficients at zero can turn a step uphill."""
    random = np.random.default_rng(2)
    codes = [np.unique(random.integers(size, size=12_000), return_inverse=True)[1] for size in (200, 900, 16_000)]
    X = sp.hstack([sp.csr_array((np.ones(one.size), (np.arange(one.size), one))) for one in codes], format="csr")
    y, share = outcomes(X, random, 1.2), X.mean(axis=0)
    model = fastlogit.fit(X, y, alpha=2e-5, l1_ratio=1, standardize=True)
    assert naive.optimality_violation(X, y, model, 2e-5, 1.0, np.sqrt(share * (1 - share))) < 1e-5


@pytest.mark.parametrize("seed", range(12))
def test_a_faint_lasso_on_skewed_and_copied_columns_converges(seed):
    random = np.random.default_rng(seed)
    X, y = naive.simulate(int(random.integers(60, 250)), 300, seed)
    X = np.exp(X * random.uniform(0.3, 2)) * 10 ** random.uniform(-2, 2, 300)
    X[:, :80] = X[:, 80:160] * (1 + 10 ** random.uniform(-8, -2) * random.standard_normal((y.size, 80)))
    alpha, l1_ratio = 10 ** random.uniform(-8, -3), random.choice([0.5, 1.0])
    model = fastlogit.fit(X, y, alpha=alpha, l1_ratio=l1_ratio)
    assert naive.optimality_violation(X, y, model, alpha, l1_ratio) < 0.01 and model.epochs < 400


def test_a_badly_scaled_sparse_ridge():
    random = np.random.default_rng(5)
    X = sp.random_array((1_500, 1_200), density=0.01, format="csr", rng=random)
    y, X = outcomes(X, random), sp.csr_array(X * 10 ** random.uniform(-3, 3, 1_200))
    model = fastlogit.fit(X, y, alpha=1e-3)
    assert distance(X, y, model, 1e-3) < 1e-7 and model.epochs < 300


def test_counts_of_words_are_neither_sorted_nor_misread(backend):
    X, y = words(500, 2_000)
    X = sp.csr_matrix((np.ceil(9 * X.data).astype(np.int64), X.indices, X.indptr), X.shape)
    before, fitted = X.indices.copy(), fastlogit.LogisticRegression(backend=backend).fit(X, y)
    scores = fitted.decision_function(X)
    assert_array_equal(X.indices, before)
    assert_allclose(scores, X.toarray() @ fitted.coef_[0] + fitted.intercept_)
    assert distance(X.astype(float), y, fitted.model_, 1 / 500) < 1e-7


@pytest.mark.parametrize("alpha", [10.0, 1e-5])
def test_a_costly_row_space_waits_until_the_fit_has_proved_slow(alpha, caplog):
    random = np.random.default_rng(0)
    X = random.standard_normal((600, 1_500))
    y = outcomes(X, random)
    with caplog.at_level("DEBUG", logger="fastlogit"):
        model = fastlogit.fit(X, y, alpha=alpha)
    assert ("601 coefficients" in caplog.text) == (alpha < 1)
    assert distance(X, y, model, alpha) < 1e-6


def test_a_lasso_on_copied_columns_ends_without_a_root_of_its_hessian(caplog):
    X = sp.random(1_500, 700, density=8 / 700, random_state=0, format="csr")
    y, X = outcomes(X, np.random.default_rng(0)), sp.hstack([X, X[:, :350]], format="csr")
    with caplog.at_level("DEBUG", logger="fastlogit"):
        model = fastlogit.fit(X, y, alpha=0.1 / y.size, l1_ratio=1)
    assert "an accurate root" not in caplog.text
    assert naive.optimality_violation(X, y, model, 0.1 / y.size, 1.0) < 1e-7
