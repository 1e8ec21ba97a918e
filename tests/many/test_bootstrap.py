"""`bootstrap` against `fit` on the same resamples, and its validation against scikit-learn and statsmodels."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import brier_score_loss, roc_auc_score
from studies import altered

import fastlogit


def patients(n_rows=300):
    random = np.random.default_rng(3)
    frame = pd.DataFrame({"x": random.standard_normal(n_rows), "kind": random.choice(list("abc"), n_rows)})
    frame["year"], frame["count"] = 2000 + random.random(n_rows), random.integers(1, 4, n_rows)
    return frame.assign(ward=np.arange(n_rows) // 10, y=1 * (random.logistic(size=n_rows) < frame.x))


def weights_of(result):
    return np.array([weights for _, weights in result._refits.resampler.each(np.ones(len(result.coefs), bool))])


@pytest.mark.parametrize(
    "formula, options",
    [
        ("y ~ kind + x + year", {}),
        ("y ~ x", {"offset": "count"}),
        ("y ~ x + kind", {"alpha": 0.02, "l1_ratio": 1.0, "standardize": True, "penalty_factor": {"x": 0}}),
        ("y ~ x", {"firth": True}),
        ("y ~ x", {"fit_intercept": False}),
        ("kind ~ x", {"family": "multinomial"}),
    ],
    ids=str,
)
def test_each_resample_equals_a_fit_to_its_rows(backend, formula, options):
    frame = patients()
    result = fastlogit.bootstrap(fastlogit.fit(frame, formula, **options), frame, formula, resamples=5, backend=backend)
    for copies, coef, intercept in zip(weights_of(result), result.coefs, result.intercepts, strict=True):
        rows = frame.loc[frame.index.repeat(copies.astype(int))]
        theirs = fastlogit.fit(rows, formula, **options)
        assert len(rows) == len(frame)
        assert_allclose(coef, theirs.coef, atol=1e-4)
        assert_allclose(intercept, theirs.intercept, rtol=1e-3, atol=1e-4)
    assert np.isfinite(result.validation["corrected"]).all() and len(pd.DataFrame(result.table())) == len(
        theirs.table()["term"]
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"cluster": "ward"}, {"sample_weight": "count"}, {"survey_weight": "count"}, {"trials": "count"}],
    ids=str,
)
def test_the_errors_are_near_the_analytic_ones(options):
    frame = patients(1500)
    frame = frame.loc[frame.index // 5 * 5].reset_index(drop=True) if "cluster" in options else frame
    model = fastlogit.fit(frame, "y ~ x + kind", **options)
    ours = fastlogit.bootstrap(model, frame, "y").table()
    assert_allclose(ours["stderr"], model.table()["stderr"], rtol=0.1)
    assert_allclose((ours["upper"] - ours["lower"]) / 3.92, ours["stderr"], rtol=0.12)


def test_the_seed_alone_decides_the_resamples():
    frame = patients(3000)
    model = fastlogit.fit(frame, "y ~ x + kind")
    one, two, plain, other = (
        fastlogit.bootstrap(model, frame, "y", resamples=100, **options).coefs
        for options in (
            {"backend": "numba", "threads": 1},
            {"backend": "numba", "threads": 2},
            {"backend": "numpy"},
            {"seed": 2},
        )
    )
    assert_array_equal(one, two)
    assert_allclose(one, plain, atol=1e-5)
    assert not np.isin(one, other).any()


def test_separated_resamples_and_lost_levels_are_counted(backend):
    frame = patients(60).assign(rare=lambda t: 1.0 * (t.index < 3), copy=lambda t: t.x)
    frame.loc[:2, "y"] = [0, 1, 1]
    with warnings.catch_warnings(action="ignore"):
        model = fastlogit.fit(frame, "y ~ x + copy + rare")
    with pytest.warns(fastlogit.FitWarning, match="of the 80 resamples had no finite fit"):
        result = fastlogit.bootstrap(model, frame, "y", resamples=80, backend=backend)
    copies = weights_of(result)
    has_low, has_high, rare = copies[:, 0] > 0, copies[:, 1:3].any(axis=1), result.coefs[:, 2]
    assert_array_equal(
        [rare == np.inf, rare == -np.inf, np.isnan(rare)],
        [has_high & ~has_low, has_low & ~has_high, ~has_low & ~has_high],
    )
    assert result.n_failed == np.count_nonzero(~(has_low & has_high)) and not result.coefs[:, 1].any()
    table = pd.DataFrame(result.table()).set_index("term")
    assert table.upper["rare"] == np.inf and np.isnan(table.stderr["copy"]) and np.isfinite(table.stderr["rare"])


def test_validation_follows_harrell():
    frame = patients(150).assign(x=lambda t: t.x.round(1), year=lambda t: t.year.round())  # with ties
    X, y = frame[["x", "year", "count"]].to_numpy(), frame.y.to_numpy()
    model = fastlogit.fit(X, y)
    result = fastlogit.bootstrap(model, X, y, resamples=10)

    def scores(eta, y):
        slope = sm.Logit(y, sm.add_constant(eta)).fit(disp=0).params[1]
        return np.array([roc_auc_score(y, eta), brier_score_loss(y, 1 / (1 + np.exp(-eta))), slope])

    gaps = []
    for copies, coef, intercept in zip(weights_of(result).astype(int), result.coefs, result.intercepts, strict=True):
        eta = (X * coef).sum(axis=1) + intercept
        gaps.append(scores(eta.repeat(copies), y.repeat(copies)) - scores(eta, y))
    apparent = scores((X * model.coef).sum(axis=1) + model.intercept, y)
    assert result.validation["metric"] == ["auc", "brier", "calibration_slope"]
    assert_allclose(
        [result.validation[name] for name in ("apparent", "corrected")],
        [apparent, apparent - np.mean(gaps, 0)],
        atol=1e-6,
    )


@pytest.mark.filterwarnings("ignore::fastlogit.FitWarning")
def test_validation_counts_separated_resamples_and_those_that_lack_a_level():
    """With one factor, each fit predicts its levels' own rates. A level that it lacks gets the overall rate."""
    events, sizes = [20, 1, 2, 1, 1], [50, 2, 3, 4, 2]
    level, y = (
        np.repeat(np.arange(5), sizes),
        np.concatenate([np.arange(n) < k for k, n in zip(events, sizes, strict=True)]),
    )
    frame = pd.DataFrame({"level": level, "y": y})
    result, gaps = fastlogit.bootstrap(fastlogit.fit(frame, "y ~ C(level)"), frame, "y", resamples=20), []
    for copies in weights_of(result):
        drawn = np.bincount(level, copies)
        p = np.divide(np.bincount(level, copies * y), drawn, out=np.full(5, y.mean()), where=drawn > 0)[level]
        gaps.append(brier_score_loss(y, p, sample_weight=copies) - brier_score_loss(y, p))
    assert result.n_failed > 15 and np.isnan(result.coefs).any()
    assert_allclose(result.validation["optimism"][1], np.mean(gaps), atol=1e-4)
    assert result.validation["optimism"][0] > 0.02 and result.validation["corrected"][2] < 0.4


@pytest.mark.filterwarnings("ignore::fastlogit.FitWarning")
def test_wholly_separated_resamples_lower_the_slope():
    X, y = np.arange(20.0)[:, None], (np.arange(20) >= 10) | (np.arange(20) == 3)
    result = fastlogit.bootstrap(fastlogit.fit(X, y), X, y, resamples=40)
    is_finite = np.isfinite(result.coefs[:, 0])
    of_the_finite = np.mean(result.model.coef[0] / result.coefs[is_finite, 0])
    assert result.n_failed > 8
    assert_allclose(result.validation["corrected"][2], of_the_finite * is_finite.mean(), atol=0.05)


@pytest.mark.filterwarnings("ignore::fastlogit.FitWarning")
def test_a_rare_level_hardly_lowers_the_slope_of_a_large_study():
    frame = patients(3000).assign(rare=lambda t: t.index < 2)
    frame.loc[:1, "y"] = [0, 1]
    result = fastlogit.bootstrap(fastlogit.fit(frame, "y ~ x + rare"), frame, "y", resamples=20)
    assert result.n_failed > 8 and result.validation["corrected"][2] > 0.95


@pytest.mark.filterwarnings("ignore::fastlogit.FitWarning")
def test_indicator_columns_have_no_estimate_in_a_resample_that_lacks_their_reference(backend):
    frame = patients(80)
    X = np.column_stack([frame.x, frame.index >= 40, (frame.index >= 2) & (frame.index < 40)])
    y = np.r_[0, 1, frame.y[2:]]
    result = fastlogit.bootstrap(fastlogit.fit(X, y), X, y, resamples=30, backend=backend)
    is_lacking = ~weights_of(result)[:, :2].any(axis=1)
    assert is_lacking.any()
    assert_array_equal(np.isnan(np.c_[result.intercepts, result.coefs]), np.outer(is_lacking, [1, 0, 1, 1]))


@pytest.mark.filterwarnings("ignore::fastlogit.FitWarning")
def test_limits_hold_their_level_with_ten_clusters():
    """Plain percentiles cover about 90% of the time."""
    random, ward, covered = np.random.default_rng(0), np.arange(300) // 30, []
    for _ in range(300):
        X = random.standard_normal((300, 2)) + random.standard_normal((10, 2))[ward]
        y = random.logistic(size=300) < 0.7 * random.standard_normal(10)[ward]
        model = fastlogit.fit(X, y, backend="numba")
        table = fastlogit.bootstrap(model, X, y, cluster=ward, resamples=300, backend="numba", threads=1).table()
        covered.append((table["lower"] < 0) & (table["upper"] > 0))
    assert 0.93 < np.mean(covered) < 0.98


@pytest.mark.parametrize("formula, family", [("y ~ kind + x", "binomial"), ("count ~ kind + x", "multinomial")])
def test_penalised_odds_limits_are_against_the_reference(formula, family):
    """So faint a penalty leaves the odds ratios as they are without it."""
    frame, options = patients(), {"family": family, "reference": {"kind": "b"}}
    plain, ridge = (
        pd.DataFrame(fastlogit.bootstrap(model, frame, formula, resamples=20).table())
        for model in (fastlogit.fit(frame, formula, alpha=alpha, **options) for alpha in (0, 1e-7))
    )
    both = plain.merge(ridge, on=[name for name in ("class", "term") if name in plain]).query("term != 'Intercept'")
    assert len(both) == (3 if family == "binomial" else 6)
    for name in ("odds_ratio", "odds_lower", "odds_upper"):
        assert_allclose(both[f"{name}_y"], both[f"{name}_x"], rtol=1e-3)


def test_fewer_than_ten_clusters_are_warned_of():
    frame = patients()
    with pytest.warns(fastlogit.FitWarning, match="only 6 clusters"):
        fastlogit.bootstrap(fastlogit.fit(frame, "y ~ x"), frame, "y", cluster=frame.ward // 5, resamples=3)


def test_a_pickle_holds_the_validation_and_no_rows(backend):
    frame = patients(3000)
    result = fastlogit.bootstrap(
        fastlogit.fit(frame, "y ~ x"), frame, "y", cluster="ward", resamples=5, backend=backend
    )
    twin = pickle.loads(content := pickle.dumps(pickle.loads(pickle.dumps(result))))
    assert len(content) < 5000 and frame.x[7].tobytes() not in content
    np.testing.assert_equal([twin.table(), twin.validation], [result.table(), result.validation])


def test_validation_refuses_rows_that_have_changed(backend):
    X, y = patients()[["x"]].to_numpy(copy=True), patients().y
    result = fastlogit.bootstrap(fastlogit.fit(X, y), X, y, resamples=5, backend=backend)
    X *= 2
    with pytest.raises(ValueError, match="has changed since bootstrap ran"):
        _ = result.validation


def test_an_l1_ratio_without_a_penalty_in_an_old_model_changes_nothing():
    frame = patients()
    model = fastlogit.fit(frame, "y ~ x")
    old = altered(model, record=model._fitted.record._replace(l1_ratio=1.0))
    assert_array_equal(*(fastlogit.bootstrap(one, frame, "y", resamples=3).coefs for one in (model, old)))


@pytest.mark.filterwarnings("ignore::fastlogit.FitWarning")
def test_mistakes_are_named():
    frame = patients()
    model = fastlogit.fit(frame, "y ~ x")
    for given, rows, options, words in (
        (model, frame[1:], {}, "must be the data that the model was fitted to"),
        (model, frame.assign(x=frame.x * 10), {}, "must be the data that the model was fitted to"),
        (model, frame, {"offset": frame.x}, "must be the data|without an offset"),
        (fastlogit.fit(frame, "y ~ x", survey_weight=frame["count"]), frame, {}, "pass survey_weight"),
        (model, frame, {"cluster": np.zeros(300)}, "cluster must have at least two"),
        (model, frame, {"resamples": 0}, "resamples must be"),
        (
            fastlogit.fit(frame, "y ~ x", cluster=frame.ward),
            frame,
            {},
            "fitted with cluster, so bootstrap needs it too",
        ),
        (fastlogit.fit(frame, "y ~ x", survey_weight="count", strata="kind"), frame, {}, "within strata"),
        (fastlogit.fit(frame, "y ~ x | kind"), frame, {}, "fixed effects"),
        (fastlogit.fit(frame.assign(x=frame.y), "y ~ x"), frame, {}, "separated"),
    ):
        with pytest.raises(ValueError, match=words):
            fastlogit.bootstrap(given, rows, "y", **options)
