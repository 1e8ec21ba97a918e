"""Weights with fractions are survey weights."""

import dask.array as da
import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import fastlogit

X, Y = naive.simulate(120, 2, seed=5)
WEIGHT, HOMES = np.random.default_rng(5).uniform(50, 900, 120), np.arange(120) % 24


def sandwich(weight, y=Y, groups=None, leverage_power=0, coef=None):
    """With each row, or each group, as one observation."""
    design = naive.with_ones(X)
    chance = expit(design @ (naive.newton(X, y, weight)[0] if coef is None else coef))
    curvature = weight * chance * (1 - chance)
    bread = np.linalg.inv(design.T @ (design * curvature[:, None]))
    spare = 1 - curvature * ((design @ bread) * design).sum(1)
    scores = design * (weight * (y - chance) / spare ** (leverage_power / 2))[:, None]
    scores = scores if groups is None else pd.DataFrame(scores).groupby(groups).sum().to_numpy()
    return bread @ scores.T @ scores @ bread


@pytest.mark.parametrize("groups, units", [(None, 120), (HOMES, 24)])
def test_errors_are_design_based_with_t_limits(backend, groups, units):
    model = fastlogit.fit(X, Y, sample_weight=WEIGHT, cluster=groups, backend=backend)
    coef, expected = naive.newton(X, Y, WEIGHT)[0], sandwich(WEIGHT, groups=groups) * units / (units - 1)
    assert_allclose(model.covariance, expected, rtol=1e-6)
    table, stderr, student = model.table(0.9), np.sqrt(expected.diagonal()), stats.t(units - 3)
    assert_allclose(table["p"], 2 * student.sf(np.abs(coef / stderr)), rtol=1e-5)
    assert_allclose(table["upper"], coef + student.ppf(0.95) * stderr, rtol=1e-6)
    assert f"t on {units - 3} degrees" in str(model.summary())


def test_weightless_rows_and_aliased_terms_take_no_degrees_of_freedom():
    weight = WEIGHT * (np.arange(120) >= 20)
    with pytest.warns(fastlogit.CollinearityWarning):
        table = fastlogit.fit(np.c_[X, X[:, 0]], Y, sample_weight=weight).table()
    assert_allclose(table["stderr"][:3] ** 2, sandwich(weight).diagonal() * 100 / 99, rtol=1e-6)
    assert_allclose(table["p"], 2 * stats.t(97).sf(np.abs(table["z"])))


def test_a_row_of_trials_is_one_unit():
    trials = 1 + np.arange(120) % 5
    events = np.random.default_rng(0).binomial(trials, expit(X[:, 0]))
    model = fastlogit.fit(X, events, trials=trials, sample_weight=WEIGHT)
    assert_allclose(model.covariance, sandwich(WEIGHT * trials, events / trials) * 120 / 119, rtol=1e-6)


@pytest.mark.parametrize("kind, power, factor", [("HC0", 0, 1), ("HC1", 0, 120 / 117), ("HC2", 1, 1), ("HC3", 2, 1)])
def test_named_sandwiches_take_a_row_as_one_heavy_row(kind, power, factor):
    model = fastlogit.fit(X, Y, sample_weight=WEIGHT, covariance=kind)
    assert_allclose(model.covariance, sandwich(WEIGHT, leverage_power=power) * factor, rtol=1e-6)


def test_classical_errors_read_them_as_frequencies():
    model = fastlogit.fit(X, Y, sample_weight=WEIGHT, covariance="classical")
    assert_allclose(model.table()["stderr"], naive.newton(X, Y, WEIGHT)[1], rtol=1e-6)
    assert "read as frequencies" in str(model.summary()) and np.isfinite(model.aic)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rounding_noise_is_no_fraction(dtype):
    counts = 1 + np.arange(120) % 60
    noisy = (counts / 100).astype(dtype) * np.array(100, dtype)
    assert (noisy != counts).any()
    stderr = fastlogit.fit(X, Y, sample_weight=noisy).table()["stderr"]
    assert_allclose(stderr, naive.newton(X, Y, counts)[1], rtol=1e-6)


def test_one_fraction_in_any_partition_decides():
    weight = np.r_[np.full(119, 4e6), 4e6 + 0.1]
    model = fastlogit.fit(da.from_array(X, chunks=(50, 2)), Y, sample_weight=weight)
    assert_allclose(model.covariance, sandwich(weight) * 120 / 119, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"firth": True}, {"firth": True, "covariance": None}, {"alpha": 0.1}])
@pytest.mark.parametrize("scale", [1e-200, 1e7])
def test_their_scale_changes_nothing(scale, options):
    one, other = (fastlogit.fit(X, Y, sample_weight=weight, **options) for weight in (WEIGHT, scale * WEIGHT))
    for column in ("coef", "stderr", "p"):
        assert_allclose(one.table()[column], other.table()[column], rtol=1e-6)
    found = fastlogit.diagnose(other, X, Y, sample_weight=scale * WEIGHT)
    assert (found.rows_per_term, found.events_per_term) == (60, min(Y.sum(), 120 - Y.sum()) / 2)


def test_firth_sees_weights_with_a_mean_of_one():
    weight = np.array([7, 3, 1, 9]) * 0.03
    model = fastlogit.fit([[0], [0], [1], [1]], [0, 1, 0, 1], sample_weight=weight, firth=True)
    cells = weight / weight.mean() + 0.5
    assert model.coef[0] == pytest.approx(np.log(cells[3] / cells[2] * cells[0] / cells[1]))


def test_firth_gets_the_same_sandwich():
    model = fastlogit.fit(X, Y, sample_weight=WEIGHT, firth=True)
    assert_allclose(model.covariance, sandwich(WEIGHT, coef=naive.coefficients(model)) * 120 / 119, rtol=1e-6)


@pytest.mark.parametrize("options", [{"sample_weight": WEIGHT}, {"covariance": "HC0"}, {"cluster": HOMES}])
def test_firths_sandwich_is_not_sure_of_a_level_without_events(options):
    level = np.arange(120) < 50
    model = fastlogit.fit(np.c_[level, ~level], Y * ~level, fit_intercept=False, firth=True, **options)
    assert model.covariance[0, 0] == pytest.approx(1 / 0.5 + 1 / 50.5, rel=0.1)  # Woolf's, with halves added


def test_the_summary_gives_the_reading_and_the_total_but_no_aic():
    model = fastlogit.fit(X, Y, sample_weight=WEIGHT)
    text = str(model.summary())
    assert "survey weights" in text and f"total {WEIGHT.sum():,.10g}" in text and "design-based" in text
    assert "AIC" not in text and np.isnan([model.aic, model.bic]).all()
    assert model.loglik == pytest.approx(WEIGHT @ model.predict_log_proba(X)[np.arange(120), Y])


@pytest.mark.filterwarnings("ignore:Few clusters")
@pytest.mark.parametrize("clusters", [2, 3])
def test_without_degrees_of_freedom_there_are_no_tests(clusters):
    with pytest.warns(fastlogit.FitWarning, match=f"{clusters} clusters leave no degrees of freedom"):
        model = fastlogit.fit(X, Y, sample_weight=WEIGHT, cluster=HOMES % clusters)
    assert np.isnan([model.table()[column] for column in ("p", "lower", "upper")]).all()
    assert "nan" not in str(model.summary())


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"covariance": "HC1"}, "robust"),
        ({"cluster": HOMES}, "cluster"),
        ({"cluster": HOMES, "sample_weight": WEIGHT}, "cluster"),
        ({"sample_weight": WEIGHT}, "survey weights"),
        ({"sample_weight": WEIGHT, "covariance": None}, "survey weights"),
    ],
)
def test_compare_needs_a_true_likelihood(options, cause):
    with pytest.raises(ValueError, match=f"smaller.*{cause}.*Wald"):
        fastlogit.compare(fastlogit.fit(X[:, :1], Y, **options), fastlogit.fit(X, Y, **options))


def test_cross_validation_reads_them_as_the_fit_would():
    tiny, large = (
        fastlogit.cross_validate(X, Y, folds=2, firth=True, sample_weight=weight, covariance="classical").log_loss
        for weight in (WEIGHT / 1e4, WEIGHT)
    )
    assert_allclose(large, fastlogit.cross_validate(X, Y, folds=2, sample_weight=WEIGHT).log_loss, rtol=1e-3)
    assert not np.allclose(tiny, large, rtol=1e-2)
