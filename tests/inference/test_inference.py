import warnings

import naive
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit
from statsmodels.stats.outliers_influence import variance_inflation_factor

import fastlogit

X, Y = naive.simulate(240, 3)
DESIGN, GROUPS = naive.with_ones(X), np.arange(240) % 30


def test_equals_statsmodels():
    trials, offset = 1 + np.arange(240) % 6, X[::-1, 0]
    events = np.random.default_rng(0).binomial(trials, expit(X[:, 0] + offset))
    ours = fastlogit.fit(X, events, trials=trials, offset=offset)
    theirs, null = (
        sm.GLM(np.c_[events, trials - events], design, sm.families.Binomial(), offset=offset).fit(tol=1e-13)
        for design in (DESIGN, DESIGN[:, :1])
    )
    table = ours.table(0.9)
    assert_allclose([table["coef"], table["z"], table["p"]], [theirs.params, theirs.tvalues, theirs.pvalues], rtol=1e-5)
    assert_allclose(np.c_[table["lower"], table["upper"]], theirs.conf_int(0.1), rtol=1e-6)
    assert_allclose([ours.loglik, ours.null_loglik, ours.aic], [theirs.llf, null.llf, theirs.aic])
    assert_allclose(ours.bic, 4 * np.log(trials.sum()) - 2 * theirs.llf)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3", "cluster"])
def test_sandwiches_treat_weights_as_repeats(backend, kind, storage):
    counts = np.arange(240) % 4
    design, y, groups = (np.repeat(values, counts, axis=0) for values in (DESIGN + [0, 100, 0, 0], Y, GROUPS))
    chance = expit(design @ naive.newton(design[:, 1:], y)[0])
    bread = np.linalg.inv(design.T @ (design * (chance * (1 - chance))[:, None]))
    spare = 1 - chance * (1 - chance) * ((design @ bread) * design).sum(1)
    factor = {"HC1": len(y) / (len(y) - 4), "HC2": 1 / spare, "HC3": spare**-2, "cluster": 30 / 29}.get(kind, 1)
    scores = design * ((y - chance) * np.sqrt(factor))[:, None]
    scores = pd.DataFrame(scores).groupby(groups).sum().to_numpy() if kind == "cluster" else scores
    options = {"cluster": GROUPS} if kind == "cluster" else {"covariance": kind}
    model = fastlogit.fit(storage(X + [100, 0, 0]), Y, sample_weight=counts, backend=backend, **options)
    assert_allclose(model.covariance, bread @ scores.T @ scores @ bread, rtol=1e-5)


def test_few_clusters():
    with pytest.warns(fastlogit.FitWarning, match="only 4 clusters"):
        fastlogit.fit(X, Y, cluster=GROUPS % 4)
    with pytest.raises(ValueError, match="at least two"):
        fastlogit.fit(X, Y, cluster=GROUPS * 0)


def test_firth_adds_a_half_to_each_cell():
    model = fastlogit.fit([[0], [0], [1], [1]], [0, 1, 0, 1], sample_weight=[7, 3, 0, 9], firth=True)
    assert_allclose(naive.coefficients(model), np.log([3.5 / 7.5, 9.5 / 0.5 * 7.5 / 3.5]), rtol=1e-7)


def test_firth_solves_its_score_equations(backend):
    y = X[:, 0] > 0.3
    model = fastlogit.fit(X, y, firth=True, backend=backend)
    chance = model.predict_proba(X)[:, 1]
    inverse = np.linalg.inv(DESIGN.T @ (DESIGN * (chance * (1 - chance))[:, None]))
    leverage = chance * (1 - chance) * ((DESIGN @ inverse) * DESIGN).sum(1)
    assert np.abs(DESIGN.T @ (y - chance + leverage * (0.5 - chance))).max() < 1e-7
    assert_allclose(model.covariance, inverse, rtol=1e-6)


def deviance_when_held(design, y, column, value):
    def loss(free):
        eta = design @ np.insert(free, column, value)
        return np.sum(np.logaddexp(0, eta) - y * eta)

    return 2 * optimize.minimize(loss, np.zeros(design.shape[1] - 1), tol=1e-10).fun


def test_profile_intervals_end_where_the_test_rejects():
    model = fastlogit.fit(X[:40] + 3, Y[:40])
    for column, ends in enumerate(fastlogit.profile_intervals(model, X[:40] + 3, Y[:40], level=0.9)):
        assert ends[0] < naive.coefficients(model)[column] < ends[1]
        rises = [
            deviance_when_held(naive.with_ones(X[:40] + 3), Y[:40], column, end) + 2 * model.loglik for end in ends
        ]
        assert_allclose(rises, stats.chi2.ppf(0.9, 1), rtol=1e-5)


def test_profile_intervals_of_separated_aliased_and_firth_fits():
    x, y = np.repeat([[0.0, 0], [1, 2]], 10, axis=0), np.r_[[0] * 6, [1] * 14]
    with warnings.catch_warnings(action="ignore"):
        model = fastlogit.fit(x, y)
    _, slope, aliased = fastlogit.profile_intervals(model, x, y)
    assert slope[1] == np.inf and np.isnan(aliased).all()
    rise = deviance_when_held(naive.with_ones(x[:, :1]), y, 1, slope[0]) + 2 * model.loglik
    assert rise == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-4)

    def penalised(intercept, slope):
        chances = expit([intercept, intercept + slope])
        return -2 * (np.log(chances) @ [4.5, 10.5] + np.log(1 - chances) @ [6.5, 0.5])

    model = fastlogit.fit(x[:, :1], y, firth=True)
    for end in fastlogit.profile_intervals(model, x[:, :1], y)[1]:
        rise = optimize.minimize_scalar(penalised, args=(end,)).fun - penalised(model.intercept, model.coef[0])
        assert rise == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-4)


@pytest.mark.parametrize("other", [(X[1:], Y[1:]), (X, Y[::-1]), (X * 2, Y), (X[:, ::-1], Y), (X, 1 - Y)])
def test_profile_intervals_refuse_other_data(other):
    with pytest.raises(ValueError, match="fitted to"):
        fastlogit.profile_intervals(fastlogit.fit(X, Y), *other)


def test_compare_refuses_what_is_not_nested():
    smaller, larger = fastlogit.fit(X[:, :1], Y), fastlogit.fit(X, Y)
    for pair, message in [
        ((larger, smaller), "more terms"),
        ((smaller, fastlogit.fit(X[1:], Y[1:])), "same rows"),
        ((smaller, fastlogit.fit(X, Y, alpha=1)), "penalty"),
    ]:
        with pytest.raises(ValueError, match=message):
            fastlogit.compare(*pair)


def test_diagnose_finds_nothing_in_good_data():
    found = fastlogit.diagnose(fastlogit.fit(X, Y), X, Y, groups=np.arange(240))
    assert (found.findings, found.rows_per_term, found.repeated_subjects) == ((), 80, 0)
    assert found.events_per_term == min(Y.sum(), 240 - Y.sum()) / 3
    assert_allclose(found.correlation, np.corrcoef(X.T))
    assert_allclose(found.vif, [variance_inflation_factor(DESIGN, column) for column in (1, 2, 3)])


def test_diagnose_finds_each_limit():
    frame = pd.DataFrame({"a": X[:50, 0], "b": X[:50, 0] + X[:50, 1] / 9, "c": X[:50, 2], "y": Y[:50]})
    said = str(fastlogit.diagnose(fastlogit.fit(frame, "y"), frame.assign(who=GROUPS[:50]), "y", groups="who"))
    for words in ("16.7 rows a term", "events a term", "a and b (0.99", "a (VIF", "20 subjects"):
        assert words in said
    counts = {"y": Y * 8 + 1, "trials": np.full(240, 10)}
    assert "counts vary" in str(fastlogit.diagnose(fastlogit.fit(X, **counts), X, **counts))


def test_diagnose_gives_determined_terms_an_infinite_vif():
    doubled = np.c_[X, X[:, 0] - X[:, 2]]
    vif = fastlogit.diagnose(fastlogit.fit(doubled, Y, alpha=0.1), doubled, Y).vif
    assert list(np.isinf(vif)) == [True, False, True, True]


def test_a_rare_reference_level_is_no_collinearity():
    frame = pd.DataFrame({"a": X[:, 0], "g": ["a", "a", *"bc" * 119], "y": np.r_[0, 1, Y[2:]]})
    found = fastlogit.diagnose(fastlogit.fit(frame, "y"), frame, "y")
    design = naive.with_ones(pd.get_dummies(frame[["a", "g"]], drop_first=True))
    assert_allclose(found.vif, [variance_inflation_factor(design, column) for column in (1, 2, 3)])
    assert found.vif[1] > 10 and found.correlation[1, 2] < -0.9 and not found.findings


@pytest.mark.parametrize("options", [{}, {"alpha": 0.1}, {"fit_intercept": False}])
def test_levels_that_sum_to_one_or_are_absent_are_no_collinearity(options):
    frame = pd.DataFrame({"g": [*"abc"] * 80, "h": [*"uv"] * 120, "y": Y})
    model = fastlogit.fit(frame, "y", **options)
    for rows in (frame, frame[frame.g != "a"], frame[frame.g != "c"]):
        said = str(fastlogit.diagnose(model, rows, "y"))
        assert "VIF" not in said and "correlated" not in said


def test_factors_that_nearly_copy_each_other_have_a_high_generalised_vif():
    frame = pd.DataFrame({"g": [*"abc"] * 80, "h": [*"bca" * 2, *"abc" * 78]})
    correlation = np.corrcoef(pd.get_dummies(frame, drop_first=True).T)
    whole, first, second = map(np.linalg.det, (correlation, correlation[:2, :2], correlation[2:, 2:]))
    said = str(fastlogit.diagnose(fastlogit.fit(frame, Y, alpha=0.1), frame, Y))
    assert f"g (generalised VIF {np.sqrt(first * second / whole):.0f})" in said and "g[a] and h[a]" in said


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"cluster": np.arange(100) // 2}, "clustered"),
        ({"covariance": "HC1"}, "robust"),
        ({"sample_weight": np.linspace(1, 2, 100)}, "survey weights"),
    ],
)
def test_a_profile_needs_a_true_likelihood(options, cause):
    X, y = naive.simulate(100, 2)
    with pytest.raises(ValueError, match=f"{cause}.*Wald"):
        fastlogit.profile_intervals(fastlogit.fit(X, y, **options), X, y)


@pytest.mark.parametrize("right", ["year * z", "year + I(year^2)", "year * z + other"])
def test_diagnose_finds_no_fault_that_centring_would_cure(right):
    table = pd.DataFrame({"year": 2000 + X[:, 0], "z": X[:, 1] > 0, "other": X[:, 2], "y": Y})
    assert not fastlogit.diagnose(fastlogit.fit(table, f"y ~ {right}"), table, "y").findings
    table["twin"] = table.year + np.cos(table.index) / 20
    text = str(fastlogit.diagnose(fastlogit.fit(table, f"y ~ {right} + twin"), table, "y"))
    assert "year and twin" in text and "twin (VIF" in text and "year and I(" not in text
