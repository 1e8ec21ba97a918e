"""Separation in hundreds of directions, and with weights that are all but zero."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import linprog, nnls
from scipy.special import xlogy

import fastlogit
from fastlogit import LogisticRegression
from fastlogit._estimate import maximum
from fastlogit._estimate.separation import alternatives, limit, search

pytestmark = pytest.mark.filterwarnings("ignore::fastlogit.FitWarning")


def levels_and_classes(seed, n_rows=150, n_levels=25, n_classes=4):
    """Most levels lack some class."""
    random = np.random.default_rng(seed)
    level, x = np.arange(n_rows) % n_levels, random.normal(size=n_rows)
    eta = 3 * random.normal(size=(n_levels, n_classes))[level] + np.outer(x, np.arange(n_classes))
    y = np.argmax(eta + random.gumbel(size=eta.shape), axis=1)
    return np.c_[x, np.eye(n_levels)[level, 1:]], y


def beside_rare_levels(n_rows, n_rare, unit):
    """Returns X, y, and the slope from the rows that have no column to themselves."""
    random = np.random.default_rng(3)
    x = random.normal(size=(n_rows, 1))
    y = random.logistic(size=n_rows) < 0.8 * x[:, 0]
    X = sp.hstack([x * unit, sp.eye_array(n_rows, n_rare)], format="csr")
    return X, y, fastlogit.fit(x[n_rare:], y[n_rare:]).coef[0] / unit


@pytest.mark.parametrize("seed", range(3))
def test_the_interior_point_agrees_with_the_active_set(seed, monkeypatch):
    X, y = levels_and_classes(seed)
    monkeypatch.setattr(maximum, "_MANY_TERMS", np.inf)  # so that the search must find the ties by itself
    models = []
    for quick in (0, np.inf):
        monkeypatch.setattr(search, "_QUICK_ACTIVE_SET", quick)
        models.append(fastlogit.fit(X, y, family="multinomial", backend="numpy"))
    interior, active = models
    assert interior.separated == active.separated and interior.undetermined == active.undetermined
    assert interior.loglik == pytest.approx(active.loglik)
    assert_allclose(
        interior._fitted.limit.direction,
        active._fitted.limit.direction,
        atol=0.01 * np.abs(active._fitted.limit.direction).max(),
    )


def test_signs_among_crossed_levels_are_those_of_a_linear_programme(monkeypatch):
    random = np.random.default_rng(0)
    first, second = np.divmod(np.arange(160), 4)
    X = np.c_[np.ones(160), np.eye(40)[first, 1:], np.eye(4)[second, 1:]]
    y = random.integers(5, size=40)[first] > second
    signed = X * np.where(y, 1, -1)[:, None]
    can_go = [
        [linprog(-way * one, -signed, 0 * y, bounds=(-1, 1)).fun < -1e-7 for way in (1, -1)] for one in np.eye(43)
    ]
    model = fastlogit.fit(X[:, 1:], y, backend="numpy")
    either = set(np.array(["Intercept", *model.terms])[np.all(can_go, axis=1)])
    assert set(model.undetermined) == either and len(either) < len(model.separated)

    monkeypatch.setattr(limit, "_MOST_WORK", 0)
    monkeypatch.setattr(limit, "_LEAST_WORK", 0)
    assert set(fastlogit.fit(X[:, 1:], y, backend="numpy").undetermined) > either  # no sign is claimed without proof


def test_hundreds_of_directions_need_no_long_call(monkeypatch):
    def short_nnls(matrix, *arguments, **options):
        assert alternatives.cost(*matrix.shape) < alternatives.LONGEST_CALL
        return nnls(matrix, *arguments, **options)

    monkeypatch.setattr("scipy.optimize.nnls", short_nnls)
    shop = np.arange(1500) % 130
    table = pd.DataFrame({"shop": pd.Categorical(shop), "sales": np.cos(np.arange(1500)), "region": shop % 5})
    model = fastlogit.fit(table, "region ~ .", family="multinomial", backend="numpy")
    assert model.loglik == 0 and (model.predict(table) == table.region).all()


def test_wording_the_warning_searches_only_a_few_columns(monkeypatch):
    widths = []

    def counted(problem, *arguments):
        widths.append(problem.free.size)
        return search.find_separation(problem, *arguments)

    monkeypatch.setattr("fastlogit._inference.separation.find_separation", counted)
    a, b, y = np.random.default_rng(1).integers([15, 15, 2], size=(700, 3)).T
    table = pd.DataFrame({"a": pd.Categorical(a), "b": pd.Categorical(b), "y": y})
    share = table.groupby(["a", "b"], observed=True).y.transform("mean")
    assert fastlogit.fit(table, "y ~ a * b").loglik == pytest.approx(np.sum(xlogy(y, share) + xlogy(1 - y, 1 - share)))
    assert max(widths, default=0) <= 80


@pytest.mark.parametrize("n_levels, n_classes", [(1600, 2), (150, 20)])
def test_plain_separation_that_cannot_be_afforded_is_refused_before_any_hessian(n_levels, n_classes, monkeypatch):
    monkeypatch.setattr(maximum, "_attempt", None)
    level = np.arange(3 * n_levels) % n_levels
    table = pd.DataFrame({"level": pd.Categorical(level), "y": level % n_classes})
    with pytest.raises(ValueError, match=r"separates the classes.*alpha=0\.0001"):
        fastlogit.fit(table, "y ~ level", family="multinomial" if n_classes > 2 else "binomial", backend="numpy")


def test_ten_thousand_classes_are_refused_even_with_a_penalty():
    with pytest.raises(ValueError, match=r"10,000 classes.*merge the rare classes"):
        fastlogit.fit(np.arange(30_000.0)[:, None], np.arange(30_000) % 10_000, family="multinomial", alpha=1e-3)


@pytest.mark.parametrize("light_level", [0, 2])
@pytest.mark.parametrize("weight", [1e-20, 1e-28, 5e-79])
def test_a_level_of_tiny_weights_leaves_the_others_as_they_are(light_level, weight):
    random = np.random.default_rng(2)
    table = pd.DataFrame({"x": random.normal(size=300), "level": pd.Categorical(np.arange(300) % 3)})
    table["y"] = random.logistic(size=300) < table.x
    rest = table[table.level != light_level]
    model = fastlogit.fit(table, "y ~ .", survey_weight=np.where(table.level == light_level, weight, 2.5))
    assert_allclose(model.predict_proba(rest), fastlogit.fit(rest, "y ~ .").predict_proba(rest), rtol=1e-6)
    assert np.abs(model.coef).max() < 5


@pytest.mark.parametrize("n_rare, is_exact", [(650, True), (1600, False)])
def test_no_penalty_leaves_a_slope_in_small_units_alone(n_rare, is_exact):
    X, y, slope = beside_rare_levels(3000, n_rare, 1e-5)
    estimator = LogisticRegression(C=np.inf).fit(X, y)
    assert estimator.coef_[0, 0] == pytest.approx(slope, rel=1e-6 if is_exact else 5e-3)
    assert bool(estimator.model_.separated) == is_exact
