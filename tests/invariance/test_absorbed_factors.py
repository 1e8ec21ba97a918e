"""A fit with fixed effects does not depend on how its data or its formula is presented."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastlogit

FORMULA = "y ~ x + arm | firm + year"
pytestmark = pytest.mark.filterwarnings("ignore:Short groups")


@pytest.fixture(params=[True, False], ids=["corrected", "plain"])
def options(request):
    return {"bias_correction": request.param}


def panel(n_rows=1500):
    """Few distinct rows, so that they can be counted. One firm has no events."""
    random = np.random.default_rng(0)
    firm, year, x = (random.integers(size, size=n_rows) for size in (50, 5, 3))
    frame = pd.DataFrame({"firm": firm, "year": year, "x": x, "arm": random.choice(list("abc"), n_rows)})
    eta = random.normal(size=50)[firm] + x - 1 + (frame.arm == "b") / 2
    return frame.assign(y=1 * ((random.logistic(size=n_rows) < eta) & (firm != 7)), sector=firm // 10, known=x**2 / 5)


def assert_same(ours, theirs, frame, other_frame=None):
    assert_allclose(ours.anova()["statistic"], theirs.anova()["statistic"], rtol=1e-5)
    other = theirs.predict_proba(frame if other_frame is None else other_frame)
    assert_allclose(ours.predict_proba(frame), other, atol=1e-7)
    assert ours._fitted.n_parameters == theirs._fitted.n_parameters


@pytest.mark.parametrize("more", [{}, {"cluster": "firm"}, {"offset": "known"}], ids=str)
def test_counts_and_trials_stand_for_their_rows(options, more):
    frame, keys = panel(), ["firm", "year", "x", "arm", "known"]
    counts = frame.groupby([*keys, "y"], as_index=False).size()
    trials = frame.groupby(keys, as_index=False).y.agg(y="sum", size="size")
    rows = fastlogit.fit(frame, FORMULA, **options, **more)
    counted = fastlogit.fit(counts, FORMULA, sample_weight="size", **options, **more)
    assert_same(counted, rows, frame)
    assert_same(fastlogit.fit(trials, FORMULA, trials="size", **options, **more), rows, frame)
    assert_allclose([counted.loglik, counted.bic], [rows.loglik, rows.bic])


def test_compare_of_counts_is_that_of_their_rows(options):
    frame = panel()
    counts = frame.groupby([*frame], as_index=False).size()
    ours, theirs = (
        fastlogit.compare(*(fastlogit.fit(X, one, **options, **more) for one in ("y ~ x | year + firm", FORMULA)))
        for X, more in ((counts, {"sample_weight": "size"}), (frame, {}))
    )
    assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize(
    "formula, more",
    [
        ("y ~ x + arm | year + firm", {}),
        ("y ~ x + arm | sector + year + firm", {}),
        ("y ~ x + arm | firm + year + twin + sector", {}),
        ("y ~ x + arm | firm + year + one", {}),
        (FORMULA, {"reference": {"arm": "c", "year": 3}}),
    ],
    ids=str,
)
def test_the_same_model_in_other_words(options, formula, more):
    frame = panel().assign(twin=lambda t: -t.firm, one=1)
    assert_same(fastlogit.fit(frame, formula, **options, **more), fastlogit.fit(frame, FORMULA, **options), frame)


def test_other_labels_units_and_order_of_rows(options):
    frame = panel()
    other = frame.assign(firm="f" + (frame.firm * 7 % 50).astype(str), year=-frame.year, x=frame.x * 1e3 + 1e7)
    ours, theirs = fastlogit.fit(frame, FORMULA, **options), fastlogit.fit(other[::-1], FORMULA, **options)
    assert_same(ours, theirs, frame, other)


def test_the_other_event_turns_the_slopes(options):
    ours, theirs = (fastlogit.fit(panel(), FORMULA, positive=event, **options) for event in (0, 1))
    assert_allclose([ours.coef, ours.table()["stderr"]], [-theirs.coef, theirs.table()["stderr"]], rtol=1e-7)


def test_equal_survey_weights_change_no_slope(options):
    weighted = fastlogit.fit(panel(), FORMULA, survey_weight=np.full(1500, 37.5), **options)
    assert_allclose(weighted.coef, fastlogit.fit(panel(), FORMULA, **options).coef, rtol=1e-7)


def test_absorbed_against_terms():
    frame = panel()
    frame = frame[frame.groupby("firm").y.transform("nunique") > 1]
    ours, theirs = (fastlogit.fit(frame, one) for one in (FORMULA, "y ~ x + arm + C(firm) + C(year)"))
    assert_allclose(
        [*ours._fitted.absorbed.uncorrected, ours.aic, ours.bic], [*theirs.coef[:3], theirs.aic, theirs.bic], 1e-7
    )


def test_saved_against_loaded(options, tmp_path):
    frame = panel().assign(year=lambda t: t.year + 5 * (t.firm % 2))  # two halves that no row links
    smaller, model = (fastlogit.fit(frame, one, **options) for one in ("y ~ 1 | firm + year", FORMULA))
    model.save(path := tmp_path / "model.json")
    new = frame.assign(year=frame.year.to_numpy()[::-1])
    expected = model.decision_function(new, unseen="nan")
    assert 0 < np.isnan(expected).sum() < len(new)
    for twin in (fastlogit.load(path), pickle.loads(pickle.dumps(model))):
        assert str(twin.summary()) == str(model.summary())
        assert fastlogit.compare(smaller, twin) == fastlogit.compare(smaller, model)
        assert_array_equal(twin.decision_function(new, unseen="nan"), expected)
