"""Under aliasing, an answer is either the same however the model is coded, or NaN."""

import tracemalloc
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from cohort import cohort
from numpy.testing import assert_allclose

import fastlogit
from fastlogit._inference.effects import risk_curves

pytestmark = pytest.mark.filterwarnings("ignore::fastlogit.CollinearityWarning")
FRAME = cohort(900).assign(when=lambda frame: 1.7e9 + 1e5 * frame.age)
GAPPED = FRAME[(FRAME.kind != "x") | (FRAME.sex != "female")]
NESTED = FRAME.assign(region=np.where(FRAME.site < "d", "north", "south"))


@pytest.mark.parametrize("right", ["kind * sex + age", "0 + kind:sex + when", "kind * sex * age"])
@pytest.mark.parametrize("order", [*permutations("xyz")], ids="".join)
def test_only_the_empty_cell_has_no_answer(right, order, tmp_path):
    formula = f"died ~ {right}"
    fastlogit.fit(GAPPED.assign(kind=pd.Categorical(GAPPED.kind, order)), formula).save(tmp_path / "model.json")
    model, usual = fastlogit.load(tmp_path / "model.json"), fastlogit.fit(GAPPED, formula)
    limits = model.predict_interval(FRAME, unseen="nan")
    assert np.isnan(limits[:, 0]).tolist() == (~FRAME.index.isin(GAPPED.index)).tolist()
    assert_allclose(limits, usual.predict_interval(FRAME, unseen="nan"), rtol=1e-5)

    def effect_of_sex(fit, kinds):
        found = fastlogit.effects(fit, GAPPED[GAPPED.kind.isin(kinds)])
        return [found[name][found["variable"].index("sex")] for name in ("effect", "stderr")]

    assert np.isnan([effect_of_sex(model, ["x"]), effect_of_sex(model, [*"xyz"])]).all()
    assert_allclose(effect_of_sex(model, [*"yz"]), effect_of_sex(usual, [*"yz"]), rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize("family", ["binomial", "multinomial"])
@pytest.mark.parametrize("reference", "adg")
def test_a_factor_has_no_test_or_effect_beside_one_nested_in_it(reference, family):
    model = fastlogit.fit(NESTED, "died ~ region + site + age", reference={"site": reference}, family=family)
    tests, alone = model.anova(), fastlogit.fit(NESTED, "died ~ site + age").anova()
    assert np.isnan(tests["p"]).tolist() == [True, False, False] and tests["df"].tolist() == [1, 5, 1]
    assert_allclose(tests["p"][2], alone["p"][1], rtol=1e-5)
    found = pd.DataFrame(fastlogit.effects(model, NESTED))
    assert set(found.variable[found.effect.notna()]) == {"age"}
    with pytest.raises(ValueError, match="rests on aliased terms"):
        risk_curves(model, NESTED, "region", None, 0.95, {}, 10)


def test_a_line_beside_its_spline_changes_no_effect():
    both, alone = (fastlogit.fit(FRAME, f"died ~ {line} ns(age, 3)") for line in ("age +", ""))
    for name in ("effect", "stderr"):
        assert_allclose(fastlogit.effects(both, FRAME)[name], fastlogit.effects(alone, FRAME)[name], rtol=1e-5)
    curves = [risk_curves(model, FRAME, "age", None, 0.95, {}, 10).upper for model in (both, alone)]
    assert_allclose(*curves, rtol=1e-5)


def test_a_slope_that_is_infinite_in_some_row_has_no_mean():
    assert np.isnan(fastlogit.effects(fastlogit.fit(FRAME, "died ~ sqrt(grade - 1)"), FRAME)["effect"]).all()


def test_a_predictor_that_is_also_the_offset():
    model = fastlogit.fit(FRAME, "died ~ grade", offset="grade")
    with pytest.raises(ValueError, match="both a predictor and the offset"):
        fastlogit.effects(model, FRAME)
    assert fastlogit.effects(model, FRAME, offset=FRAME.grade)["effect"][0] < 0


def test_effects_do_not_make_a_sparse_matrix_dense():
    rng = np.random.default_rng(0)
    X = scipy.sparse.csr_array(rng.random((4000, 500)) < 0.01)
    model = fastlogit.fit(X, rng.random(4000) < 0.5, alpha=0.01)
    fastlogit.effects(model, X)
    tracemalloc.start()
    fastlogit.effects(model, X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 4000 * 500 / 3


def shifts(n_rows=400):
    """Each lasts a minute or so, and they lie years apart."""
    random = np.random.default_rng(1)
    start, length = 1.7e9 + random.integers(0, 10**8, n_rows), random.integers(1, 200, n_rows)
    return np.c_[start, length, start + length], random.logistic(size=n_rows) < length / 60 - 1


def shares(n_rows=400):
    random = np.random.default_rng(2)
    X = random.dirichlet(np.ones(3), n_rows)
    return X, random.logistic(size=n_rows) < 3 * X[:, 0] - 1


@pytest.mark.parametrize(
    "options",
    [{}, {"firth": True}, {"family": "multinomial"}, {"alpha": 0.1, "penalty_factor": [0, 0, 0, 1]}],
    ids=str,
)
@pytest.mark.parametrize("storage", [np.asarray, scipy.sparse.csr_array, lambda X: pd.DataFrame(X).add_prefix("v")])
@pytest.mark.parametrize(("problem", "slip"), [(shifts, 5.0), (shares, 0.01)])
def test_only_a_row_that_breaks_a_collinearity_is_withheld(problem, slip, storage, options, tmp_path):
    X, y = problem()
    X = np.c_[X, np.cos(np.arange(len(X)))]
    fastlogit.fit(storage(X[:300]), y[:300], **options).save(tmp_path / "model.json")
    model, new = fastlogit.load(tmp_path / "model.json"), X[300:].copy()
    new[7, 1] += slip
    with pytest.raises(ValueError, match="does not determine the prediction for 1 row.*left out [xv]2.*unseen='nan'"):
        model.predict(storage(new))
    assert np.flatnonzero(np.isnan(model.predict_proba(storage(new), unseen="nan")[:, 0])).tolist() == [7]
    assert fastlogit.evaluate(model, storage(new), y[300:], unseen="drop").dropped == 1


@pytest.mark.parametrize("stored", [np.float32, lambda X: X.round(6), lambda X: X + 1e3 * (X - X[::-1])])
@pytest.mark.parametrize("trained", [np.float64, np.float32])
def test_a_collinearity_that_holds_to_rounding_is_no_alarm(trained, stored):
    X, y = shares()
    model, alone, new = fastlogit.fit(trained(X), y), fastlogit.fit(trained(X)[:, :2], y), stored(X)
    assert_allclose(model.decision_function(new), alone.decision_function(new[:, :2]), rtol=1e-5, atol=1e-6)


def test_a_column_that_never_varied_says_nothing_of_other_values():
    model = fastlogit.fit(FRAME.assign(year=2020, rare=0), "died ~ age + year + rare")
    new = FRAME[:3].assign(year=[2020, 2021, 2020], rare=[0, 0, 1])
    assert np.isnan(model.decision_function(new, unseen="nan")).tolist() == [False, True, True]


@pytest.mark.filterwarnings("ignore::fastlogit.SeparationWarning")
def test_more_terms_than_rows_determine_only_combinations_of_those_rows():
    X = np.random.default_rng(0).normal(size=(21, 9000))
    model = fastlogit.fit(X[:20], np.arange(20) % 2)
    new = np.array([X[3], (X[1] + X[5]) / 2, X[20]])
    assert np.isnan(model.decision_function(new, unseen="nan")).tolist() == [False, False, True]


@pytest.mark.filterwarnings("ignore::fastlogit.SeparationWarning")
@pytest.mark.parametrize(
    "options",
    [{}, {"family": "multinomial"}, {"fit_intercept": False}, {"alpha": 0.1, "penalty_factor": {"site": 0, "kind": 0}}],
    ids=str,
)
@pytest.mark.parametrize(
    "reference", [{"site": "a", "kind": "x"}, {"site": "b", "kind": "x"}, {"site": "c", "kind": "z"}]
)
def test_a_level_of_only_events_with_a_level_of_none_has_no_prediction(reference, options, tmp_path):
    frame = FRAME[(FRAME.site != "a") | (FRAME.kind != "x")]
    frame = frame.assign(died=frame.died.mask(frame.site == "a", 1).mask(frame.kind == "x", 0))
    fastlogit.fit(frame, "died ~ site + kind + age", reference=reference, **options).save(tmp_path / "model.json")
    model, new = fastlogit.load(tmp_path / "model.json"), pd.DataFrame({"site": [*"aab"], "kind": [*"xyx"], "age": 50})
    assert_allclose(model.predict_proba(new, unseen="nan")[:, 1], [np.nan, 1, 0])
    with pytest.raises(ValueError, match="1 row: each has separated terms that pull it opposite ways"):
        model.predict(new)


@pytest.mark.parametrize("absorbed", ["", "| site"])
def test_one_collinearity_does_not_narrow_what_another_allows(absorbed):
    random = np.random.default_rng(3)
    parts = random.dirichlet(np.ones(3), len(FRAME))
    frame = FRAME.assign(a=parts[:, 0], b=parts[:, 1], c=parts[:, 2], base=random.normal(0, 1e4, len(FRAME)))
    frame["total"] = frame.base + frame.age
    model = fastlogit.fit(frame, f"died ~ a + b + c + base + age + total {absorbed}")
    new = frame.round({"a": 5, "b": 5, "c": 5})
    new.loc[5, "c"] += 0.05
    new.loc[9, "total"] += 5
    assert np.flatnonzero(np.isnan(model.decision_function(new, unseen="nan"))).tolist() == [5, 9]


@pytest.mark.filterwarnings("ignore::fastlogit.SeparationWarning")
def test_an_effect_has_no_error_when_every_coefficient_is_infinite():
    frame = FRAME.assign(died=FRAME.sex == "female")
    assert np.isnan(fastlogit.effects(fastlogit.fit(frame, "died ~ sex"), frame)["stderr"]).all()
