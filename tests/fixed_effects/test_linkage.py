"""What the rows of a panel leave undetermined, against the rank of its indicator columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastlogit
from fastlogit._fixed_effects import equations, fitting

pytestmark = pytest.mark.filterwarnings("ignore::fastlogit.FitWarning")


@pytest.fixture(params=["exact", "diagonal"])
def preconditioner(request, monkeypatch):
    """The second is what several large factors get."""
    if request.param == "diagonal":
        monkeypatch.setattr(equations, "_WIDEST_SQUARE", 0)


def panel(n_rows=3000, seed=0):
    """Workers in two markets, each with four firms of its own."""
    random = np.random.default_rng(seed)
    worker, year, product = (random.integers(size, size=n_rows) for size in (20, 6, 3))
    frame = pd.DataFrame({"worker": worker, "firm": worker // 10 * 4 + random.integers(4, size=n_rows), "year": year})
    frame["x"] = random.normal(size=n_rows)
    frame["y"] = 1 * (random.logistic(size=n_rows) < frame.x)
    pairs = {"wy": worker * 6 + year, "wp": worker * 3 + product, "yp": year * 3 + product}
    return frame.assign(age=year + worker % 5, market=worker // 10, treated=worker % 2, late=frame.x + 1.7e9, **pairs)


def indicators(frame, factors):
    return pd.get_dummies(frame[factors], columns=factors, dtype=float).to_numpy()


@pytest.mark.usefixtures("preconditioner")
@pytest.mark.parametrize(
    "terms, absorbed",
    [
        ([], ["worker", "year"]),
        ([], ["worker", "firm"]),
        ([], ["market", "year", "firm", "worker"]),
        ([], ["worker", "age", "year"]),
        ([], ["wy", "wp", "yp"]),
        (["worker"], ["firm"]),
        (["age"], ["worker", "year"]),
    ],
    ids=str,
)
def test_counts_and_predictions_go_by_the_span_of_the_rows(terms, absorbed):
    frame, factors = panel(), [*terms, *absorbed]
    model = fastlogit.fit(frame, f"y ~ {' + '.join(['late', *map('C({})'.format, terms)])} | {' + '.join(absorbed)}")
    design = np.unique(indicators(frame, factors), axis=0)
    assert model._fitted.n_parameters == 1 + np.linalg.matrix_rank(design)
    random = np.random.default_rng(1)
    new = pd.concat([frame, frame.assign(**{name: random.permutation(frame[name]) for name in factors})])
    rows = indicators(new, factors)
    is_outside = np.abs(rows - rows @ (np.linalg.pinv(design, 1e-9) @ design)).max(axis=1) > 1e-8
    assert_array_equal(np.isnan(model.decision_function(new, unseen="nan")), is_outside)


def test_a_worker_whose_outcome_never_varies_links_nothing():
    frame = pd.concat([panel(), pd.DataFrame({"worker": 99, "firm": [0, 7], "x": 0.0, "y": 1})])
    model = fastlogit.fit(frame, "y ~ x | worker + firm")
    assert_array_equal(model.predict_proba(frame[-2:])[:, 1], 1)
    with pytest.raises(ValueError, match="no training rows link"):
        model.predict_proba(pd.DataFrame({"worker": [0], "firm": [7], "x": [0.0]}))


def test_a_row_may_keep_a_collinearity_with_the_effects_but_not_break_it():
    frame = panel().assign(tenure=lambda t: t.year + t.worker / 7)
    model = fastlogit.fit(frame, "y ~ x + tenure | worker + year")
    new = frame[[*model._fitted.design_terms.predictors]].iloc[[0, 0, 0]].assign(x=1e6)
    new["tenure"] += [0, 1e-6, 1]
    assert np.isnan(model.decision_function(new, unseen="nan")).tolist() == [False, False, True]


@pytest.mark.parametrize("formula", ["y ~ x | worker + year + market", "y ~ late + rare | year + worker"])
def test_effects_at_both_infinities_give_no_prediction(formula):
    frame = panel().query("worker != 0 or year != 0").assign(rare=lambda t: t.y * (t.index % 97 == 0))
    frame.loc[frame.worker == 0, "y"], frame.loc[frame.year == 0, ["y", "rare"]] = 1, 0
    model, new = fastlogit.fit(frame, formula), frame[:3].assign(worker=[0, 0, 1], year=[0, 1, 0], market=0, rare=0)
    assert_array_equal(model.decision_function(new, unseen="nan"), [np.nan, np.inf, -np.inf])
    with pytest.raises(ValueError, match="at inf and another at -inf"):
        model.predict(new)


@pytest.mark.parametrize(
    "formula, left_out",
    [
        ("y ~ treated:C(year) | worker + year", {"treated:year[2]"}),
        ("y ~ C(year):C(treated) | worker + year", {"year[2]:treated[1]"}),
        ("y ~ C(treated):C(year) | worker", {"treated[0]:year[2]", "treated[1]:year[2]"}),
        ("y ~ C(worker) + C(year) + treated:C(year)", {"year[2]:treated"}),
    ],
)
def test_an_interaction_with_an_aliased_margin_loses_its_reference_level(formula, left_out):
    model = fastlogit.fit(panel(), formula, reference={"year": 2})
    assert {frozenset(name.split(":")) for name in model.aliased} == {frozenset(name.split(":")) for name in left_out}


def test_the_reference_level_of_an_absorbed_factor_is_at_zero():
    assert fastlogit.fit(panel(), "y ~ x | worker + year", reference={"year": 2}).fixed_effects["year"][2] == 0


@pytest.mark.parametrize("n_loose", [-1, 500], ids=["refits", "small problem"])
@pytest.mark.parametrize("seed", range(2))
def test_the_signs_of_many_separated_levels_are_those_of_the_factors_as_terms(seed, n_loose, monkeypatch):
    monkeypatch.setattr(fitting, "_MOST_LOOSE", n_loose)
    random = np.random.default_rng(100 + seed)
    frame = panel(400, seed).assign(shop=random.integers(8, size=400))
    frame.loc[frame.shop <= 1, "y"], frame.loc[frame.shop == 2, "y"] = 0, 1
    frame.loc[frame.worker == 0, ["shop", "y"]] = np.resize([[1, 0], [2, 1]], ((frame.worker == 0).sum(), 2))
    ours = fastlogit.fit(frame, "y ~ x + C(shop) | worker + year", bias_correction=False)
    theirs = fastlogit.fit(frame, "y ~ C(worker) + C(year) + x + C(shop)")
    assert ours.undetermined == ("shop[1]",) == tuple(name for name in theirs.undetermined if "shop" in name)
    assert_allclose(ours.coef[[0, *range(2, 8)]], theirs.coef[[-8, *range(-6, 0)]], rtol=1e-6)


def test_thousands_of_levels_among_the_terms_are_refused():
    with pytest.raises(ValueError, match="largest is row, with 2,999.*absorb it too"):
        fastlogit.fit(panel().assign(row=np.arange(3000)), "y ~ x + C(row) | firm")


def test_new_levels_beside_effects_at_both_infinities():
    frame = panel()
    frame.loc[frame.worker == 0, "y"], frame.loc[frame.worker == 1, "y"] = 1, 0
    model, new = fastlogit.fit(frame, "y ~ x | worker + year"), frame[:3].assign(worker=[77, 78, 0], year=[9, 9, 1])
    assert_array_equal(model.decision_function(new, unseen="nan"), [np.nan, np.nan, np.inf])
    with pytest.raises(ValueError, match="77"):
        model.predict(new)


def test_compare_finds_from_the_rows_whether_effects_are_nested():
    frame = panel()
    coarse, fine, crossed = (
        fastlogit.fit(frame, f"y ~ x | {factor}", bias_correction=False) for factor in ("market", "worker", "year")
    )
    as_terms = (fastlogit.fit(frame, f"y ~ x + C({factor})") for factor in ("market", "worker"))
    assert_allclose(fastlogit.compare(coarse, fine, frame, "y"), fastlogit.compare(*as_terms, frame, "y"), rtol=1e-6)
    with pytest.raises(ValueError, match="not nested"):
        fastlogit.compare(crossed, fine, frame, "y")
