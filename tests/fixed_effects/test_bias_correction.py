"""The correction of the incidental-parameter bias, against a dense oracle and the exact conditional likelihood."""

import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.discrete.conditional_models import ConditionalLogit

import fastlogit

FORMULA = "y ~ x + z | person + year"


def panel(sizes, seed=0, slope=1.0, base=0.0, n_years=8):
    """``sizes`` are each person's rows. Their effects go with x."""
    random, person = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    effect, (noise, z) = random.normal(size=len(sizes))[person], random.normal(size=(2, person.size))
    frame = pd.DataFrame({"person": person, "year": np.arange(person.size) % n_years, "x": noise + effect / 2, "z": z})
    frame["y"] = 1 * (random.logistic(size=person.size) < base + effect + slope * frame.x)
    return frame.assign(w=random.uniform(1, 4, person.size), known=random.normal(size=person.size) / 3)


def varying(frame):
    return frame[frame.groupby("person").y.transform("nunique") > 1].reset_index(drop=True)


def oracle(frame, factors, weight=None, offset=0.0):
    """Fernández-Val and Weidner's estimator from a column for each level: slopes, errors and linear predictors."""
    X, y, weight = frame[["x", "z"]].to_numpy(), frame.y.to_numpy(), np.ones(len(frame)) if weight is None else weight
    blocks = [pd.get_dummies(frame[name], dtype=float).to_numpy() for name in factors]
    D = np.hstack([blocks[0], *(block[:, 1:] for block in blocks[1:])])

    def maximum(design, known):
        coef = np.zeros(design.shape[1])
        for _ in range(12):
            p = expit(design @ coef + known)
            coef += np.linalg.solve(design.T * (weight * p * (1 - p)) @ design, design.T @ (weight * (y - p)))
        return coef, design @ coef + known

    def projected(eta):
        curvature = weight * expit(eta) * expit(-eta)
        within = X - D @ np.linalg.solve(D.T * curvature @ D, D.T * curvature @ X)
        return curvature, within, np.linalg.inv(within.T * curvature @ within)

    coef, eta = maximum(np.c_[X, D], offset)
    curvature, within, inverse = projected(eta)
    skews = within * (curvature * (1 - 2 * expit(eta)))[:, None]
    score = sum(((weight * curvature) @ block / (curvature @ block) ** 2) @ (block.T @ skews) for block in blocks)
    slopes = coef[:2] + inverse @ score / 2
    eta = maximum(D, X @ slopes + offset)[1]
    return slopes, np.sqrt(projected(eta)[2].diagonal()), eta


@pytest.mark.parametrize("factors", [["person"], ["person", "year"], ["year", "person", "shop"]], ids="+".join)
def test_equals_the_dense_oracle(factors, backend):
    frame = varying(panel([16] * 60)).assign(shop=lambda t: np.random.default_rng(1).integers(5, size=len(t)))
    formula, options = f"y ~ x + z | {' + '.join(factors)}", {"offset": "known", "backend": backend}
    model = fastlogit.fit(frame, formula, **options)
    slopes, errors, eta = oracle(frame, factors, offset=frame.known.to_numpy())
    assert_allclose([model.coef, model.table()["stderr"]], [slopes, errors], rtol=1e-6)
    assert_allclose(model.decision_function(frame), eta, atol=1e-6)
    with pytest.warns(fastlogit.FitWarning, match="Short groups.*leave out bias_correction=False"):
        plain = fastlogit.fit(frame, formula, bias_correction=False, **options)
    assert (model._fitted.record.bias_correction, plain._fitted.record.bias_correction) == ("analytical", None)
    assert_allclose(
        [*model._fitted.absorbed.uncorrected, model.loglik, model.aic], [*plain.coef, plain.loglik, plain.aic]
    )


def test_survey_weights_make_heavy_observations_and_not_many():
    frame = varying(panel([16] * 60))
    expected = oracle(frame, ["person", "year"], frame.w.to_numpy())[0]
    for scale in (1, 1e4):
        assert_allclose(fastlogit.fit(frame, FORMULA, survey_weight=frame.w * scale).coef, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "sizes, base",
    [([6] * 200, 0), ([40] * 120, -4), (np.random.default_rng(0).geometric(0.1, 200), 0)],
    ids=["short", "rare", "unbalanced"],
)
def test_is_near_the_conditional_estimates(sizes, base):
    frame = panel(sizes, base=base)
    model, used = fastlogit.fit(frame, "y ~ x | person"), varying(frame)
    exact = ConditionalLogit(used.y, used[["x"]], groups=used.person)
    score, stderr = exact.score(model.coef)[0], model.table()["stderr"][0]
    assert abs(score * stderr) < 0.2 < 0.4 < abs(exact.score(model._fitted.absorbed.uncorrected)[0] * stderr)


@pytest.mark.parametrize(
    "sizes, formula, options",
    [([8] * 500, "y ~ x | person", {}), ([20] * 200, FORMULA, {"cluster": "year"})],
    ids=["one-way", "two-way and clustered"],
)
def test_limits_cover_and_are_not_too_wide(sizes, formula, options):
    fits = [fastlogit.fit(panel(sizes, seed, n_years=20), formula, backend="numpy", **options) for seed in range(60)]
    errors = np.array([model.table()["stderr"][0] for model in fits])
    ours, plain = (np.array([(model.coef[0], model._fitted.absorbed.uncorrected[0]) for model in fits]).T - 1) / errors
    assert abs(ours.mean()) < 0.4 and 0.75 < ours.std() < 1.25 and plain.mean() > 1


def test_a_sandwich_does_not_take_the_correction_for_variance():
    frame = panel([20] * 3000, n_years=20)
    classical, clustered = (fastlogit.fit(frame, FORMULA, cluster=one).table()["stderr"][0] for one in (None, "year"))
    assert clustered < 1.4 * classical


@pytest.mark.parametrize(
    "sizes, slope, base, words",
    [
        ([2] * 300, 0.0, 0, "about 2.0 informative observations, as in matched"),
        ([3] * 80, 1.0, 0, "as in matched"),
        ([8] * 3000, 2.0, 0, "could still be off"),
        ([4000] * 3 + [2] * 4000, 0.3, 0, "could still be off"),
        ([20] * 5000, 3.5, -7, "could still be off"),
    ],
    ids=["pairs", "triples", "short panel", "pairs beside huge groups", "rare and strong"],
)
def test_groups_too_short_for_it_are_refused(sizes, slope, base, words):
    frame = panel(sizes, slope=slope, base=base)
    with pytest.raises(ValueError, match=f"too short.*'person'.*{words}.*conditional.*bias_correction=False"):
        fastlogit.fit(frame, "y ~ x | person")
    assert fastlogit.fit(frame, "y ~ 1 | person")._fitted.record.bias_correction is None


def test_a_slope_that_only_pairs_tell_of_is_refused():
    frame = panel([2000] * 3 + [2] * 100)
    with pytest.raises(ValueError, match="the bias is about"):
        fastlogit.fit(frame.assign(x=frame.x * (frame.person > 2)), "y ~ x | person")


@pytest.mark.parametrize("sizes", [[10] * 5000, [12] * 20_000], ids=["10 rows", "12 rows"])
def test_large_panels_of_moderate_length_are_corrected(sizes):
    table = fastlogit.fit(panel(sizes), "y ~ x | person").table(0.999)
    assert table["lower"][0] < 1 < table["upper"][0]


def test_a_few_short_groups_beside_long_ones_are_not_refused():
    frame = panel([40] * 50 + [1] * 300 + [2] * 10)
    assert abs(fastlogit.fit(frame, "y ~ x | person").coef[0] - 1) < 0.2


def test_aliased_and_separated_slopes_leave_the_others_corrected():
    frame = panel([16] * 60).assign(fixed=lambda t: t.person % 3, rare=lambda t: t.y * (t.index % 97 == 0))
    with pytest.warns(fastlogit.FitWarning, match="Collinearity|Separation"):
        model = fastlogit.fit(frame, "y ~ fixed + x + rare + z | person + year")
    assert model.coef[0] == 0 and model.coef[2] == model._fitted.absorbed.uncorrected[2] == np.inf
    slopes, errors, _ = oracle(varying(frame[frame.rare == 0]), ["person", "year"])
    assert_allclose([model.coef[[1, 3]], model.table()["stderr"][[1, 3]]], [slopes, errors], rtol=1e-6)


@pytest.mark.parametrize("name, level", [("person", 3), ("year", 0), ("year", 5)])
def test_a_level_with_next_to_no_weight_changes_nothing(name, level):
    frame = panel([24] * 40)
    weight = np.where(frame[name] == level, 1e-28, 1.5)
    expected = fastlogit.fit(frame[frame[name] != level], FORMULA).coef
    assert_allclose(fastlogit.fit(frame, FORMULA, survey_weight=weight).coef, expected, rtol=1e-6)


@pytest.mark.parametrize("source", ["files", "dask"])
def test_levels_may_span_parts(source, tmp_path, monkeypatch):
    monkeypatch.setattr("fastlogit._input.sources._MOST_HELD", 0)
    frame = panel([16] * 60).sort_values("y", ignore_index=True).assign(rare=lambda t: t.y * (t.index % 97 == 0))
    given = dd.from_pandas(frame, npartitions=3)
    if source == "files":
        given.to_parquet(tmp_path, write_index=False)
        given = fastlogit.scan(tmp_path)
    with pytest.warns(fastlogit.SeparationWarning):
        ours, theirs = (fastlogit.fit(X, "y ~ x + rare | person + year", survey_weight="w") for X in (given, frame))
    assert_allclose([ours.coef, ours.table()["stderr"]], [theirs.coef, theirs.table()["stderr"]], rtol=1e-6)
    assert ours.undetermined == theirs.undetermined == ()


def test_compare_follows_the_conditional_likelihood_ratio():
    frame = varying(panel([6] * 200, slope=0.4))
    smaller, larger = (fastlogit.fit(frame, f"y ~ {terms} | person") for terms in ("1", "x"))
    exact = ConditionalLogit(frame.y, frame[["x"]], groups=frame.person)
    expected = 2 * (exact.loglike(larger.coef) - exact.loglike(np.zeros(1)))
    assert fastlogit.compare(smaller, larger).statistic == pytest.approx(expected, rel=0.05)
    assert 2 * (larger.loglik - smaller.loglik) > 1.15 * expected


class TestAsTerms:
    @pytest.mark.parametrize("formula", ["y ~ x + C(person)", "y ~ x + C(person) | year"])
    def test_the_warning_gives_the_size_of_the_bias(self, formula):
        frame = varying(panel([8] * 100, n_years=3))
        with pytest.warns(fastlogit.FitWarning, match=r"'person'.*by roughly 1\.\d standard.*\| (year \+ )?person'"):
            model = fastlogit.fit(frame, formula)
        assert "Short groups" in str(model.summary())

    def test_pairs_are_sent_to_the_conditional_likelihood(self):
        frame = panel([2] * 100, slope=0.0)  # in most, the outcome never varies
        with pytest.warns(fastlogit.FitWarning) as caught:
            fastlogit.fit(frame, "y ~ x + C(person)")
        assert any("about 2.0" in str(one.message) and "conditional" in str(one.message) for one in caught)

    @pytest.mark.parametrize(
        "sizes, formula, options",
        [
            ([100] * 30, "y ~ x + C(person)", {}),
            ([300] * 8 + [2] * 12 + [1] * 20, "y ~ x + C(person)", {}),
            ([4] * 50, "y ~ C(person)", {}),
            ([4] * 50, "y ~ x + C(person)", {"alpha": 0.01}),
            ([4] * 50, "y ~ x + C(person)", {"sample_weight": np.full(200, 500)}),
        ],
        ids=["long", "a few rare levels", "no slopes", "penalised", "counts"],
    )
    def test_no_false_alarm(self, sizes, formula, options):
        with warnings.catch_warnings(record=True, action="always") as caught:
            fastlogit.fit(panel(sizes), formula, **options)
        assert not [one for one in caught if "Short groups" in str(one.message)]

    def test_the_estimates_stay_the_plain_maximum(self):
        frame = varying(panel([8] * 100))
        with pytest.warns(fastlogit.FitWarning, match="Short groups"):
            model = fastlogit.fit(frame, "y ~ x + C(person)")
        design = np.c_[frame.x, pd.get_dummies(frame.person, dtype=float)]
        assert_allclose(model.coef[0], sm.Logit(frame.y, design).fit(disp=0).params.iloc[0], rtol=1e-6)
