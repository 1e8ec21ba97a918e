import warnings

import naive
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.linalg import null_space

import fastlogit


def quiet_fit(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=fastlogit.FitWarning):
        return fastlogit.fit(*arguments, **options)


def small_design(seed):
    """Small integers put many rows exactly on a separating hyperplane."""
    random = np.random.default_rng(seed)
    n, d = random.integers(4, 40), random.integers(1, 8)
    X = [random.integers(-2, 3, (n, d)), random.random((n, d)) < 0.25, random.standard_normal((n, d))][seed % 3]
    y = X @ random.integers(-2, 3, d) + random.choice([0.01, 0.7, 3]) * random.logistic(size=n) > 0
    y[:2] = (False, True) if y.all() or not y.any() else y[:2]
    return X.astype(float), y


def check_against_linear_programme(X, y, **options):
    model = quiet_fit(X, y, **options)
    X, first = X.toarray() if sp.issparse(X) else X, int(not options.get("fit_intercept", True))
    names, design = np.array(["Intercept", *model.terms])[first:], naive.with_ones(X)[:, first:]
    ranks = [0, *(np.linalg.matrix_rank(design[:, : column + 1]) for column in range(design.shape[1]))]
    kept = np.diff(ranks) > 0
    assert model.aliased == tuple(names[~kept])
    rows = naive.separated_rows(design, y)
    assert list(np.isinf(model.decision_function(X))) == list(rows)
    assert (model.predict(X)[rows] == y[rows]).all()
    undetermined = np.abs(null_space(np.r_[design[~rows][:, kept], np.zeros((1, kept.sum()))])).sum(1) > 1e-8
    assert model.separated == tuple(names[kept][undetermined])
    if len(names) < 20:
        assert model.undetermined == tuple(names[kept][naive.could_go_either_way(design[:, kept], y)])
    assert np.abs(design.T @ (model.predict_proba(X)[:, 1] - y)).max() < 1e-6


@pytest.mark.parametrize("start", range(0, 300, 50))
def test_the_verdict_is_a_linear_programmes(start):
    for seed in range(start, start + 50):
        X, y = small_design(seed)
        check_against_linear_programme(sp.csr_array(X) if seed % 5 == 0 else X, y, fit_intercept=seed % 7 > 0)


@pytest.mark.parametrize("seed", range(40))
def test_units_and_row_order_change_nothing(seed):
    X, y = small_design(seed)
    random = np.random.default_rng(seed)
    scale, shift = 2.0 ** random.integers(-20, 20, X.shape[1]), random.integers(-3000, 3000, X.shape[1])
    order = random.permutation(len(y))
    plain, moved = quiet_fit(X, y), quiet_fit(((X + shift) * scale)[order], y[order])
    assert plain.aliased == moved.aliased and {*plain.separated} ^ {*moved.separated} <= {"Intercept"}
    assert_allclose(moved.predict_proba((X + shift) * scale), plain.predict_proba(X), atol=1e-7)
    finite = np.isfinite(plain.coef)
    for column in ("coef", "stderr"):
        assert_allclose((moved.table()[column][1:] * scale)[finite], plain.table()[column][1:][finite], 1e-5, 1e-7)


@pytest.mark.parametrize("gap", [1e-2, 1e-5, 1e-8])
def test_a_hair_decides(gap):
    X = np.array([[-2], [-1], [0], [gap], [1], [3]]) + 1
    assert fastlogit.fit(X, [0, 0, 1, 0, 1, 1]).separated == ()
    model = quiet_fit(X, [0, 0, 0, 1, 1, 1])
    assert model.separated == ("Intercept", "x0") and model.loglik == 0


def test_the_other_terms_get_their_exact_estimates(backend):
    X, y = naive.simulate(500, 2)
    frame = pd.DataFrame({"speed": np.where(np.arange(500) < 45, "slow", "fast"), "a": X[:, 0], "b": X[:, 1]})
    y[:45] = 0
    said = 'speed = "slow" has 0 events in 45 rows.*No finite estimate exists for speed.slow.*firth=True'
    with pytest.warns(fastlogit.SeparationWarning, match=said) as caught:
        model = fastlogit.fit(frame, y, backend=backend)
    table = pd.DataFrame(model.table()).set_index("term")
    assert len(caught) == 1 and table.coef["speed[slow]"] == -np.inf and np.isnan(table.stderr["speed[slow]"])
    assert_allclose(table.drop("speed[slow]")[["coef", "stderr"]].T, naive.newton(X[45:], y[45:]), rtol=1e-6)


def test_a_separated_reference_level():
    with pytest.warns(fastlogit.SeparationWarning, match='g = "a" has 2 events in 2 rows'):
        model = fastlogit.fit(pd.DataFrame({"g": list("aabbcc")}), [1, 1, 0, 1, 0, 1])
    assert list(naive.coefficients(model)) == [np.inf, -np.inf, -np.inf]


def test_complete_separation_names_few_columns_and_predicts_well():
    X = np.random.default_rng(0).standard_normal((6000, 8))
    y = X[:, 2] + X[:, 5] > 0
    with pytest.warns(fastlogit.SeparationWarning, match="combination of x2, x5 predicts .* 3,000 of 3,000"):
        model = fastlogit.fit(X[:3000], y[:3000], covariance=None)
    assert np.mean(model.predict(X[3000:]) == y[3000:]) > 0.99
    assert np.corrcoef(model.signed_distance(X), X[:, 2] + X[:, 5])[0, 1] > 0.999


def test_more_columns_than_rows():
    X, y = naive.simulate(25, 200)
    model = quiet_fit(X, y, covariance=None)
    assert len(model.aliased) == 176 and len(model.separated) == 25 and (model.predict(X) == y).all()


@pytest.mark.parametrize("events", [0, 1])
def test_one_rare_level_among_many_rows(events):
    X, y = naive.simulate(300_000, 8)
    X[:, 3], y[1000:1007] = 0, np.arange(7) < events
    X[1000:1007, 3] = 1
    model = quiet_fit(X, y, covariance=None)
    assert model.separated == (() if events else ("x3",))


@pytest.mark.parametrize("seed", range(4))
def test_many_levels(seed):
    random = np.random.default_rng(seed)
    codes, x = random.integers(90, size=500), random.standard_normal(500)
    check_against_linear_programme(np.c_[x, codes[:, None] == np.arange(1, 90)], random.logistic(size=500) < x - 1)


@pytest.mark.filterwarnings("ignore::fastlogit.FitWarning")
def test_max_epochs_holds_through_aliasing_and_separation():
    X, y = naive.simulate(100, 2)
    X = np.c_[X, X[:, 0], y * (np.arange(100) < 9)]
    assert all(fastlogit.fit(X, y, max_epochs=limit).epochs <= limit for limit in range(1, 25))


def test_rows_with_both_outcomes_are_never_separated():
    model = quiet_fit([[0], [1], [2]], [0, 2, 5], trials=[5, 5, 5])
    assert_allclose(model.predict_proba([[0], [1], [2]])[:, 1], [0, 0.4, 1])
    assert fastlogit.fit([[0], [1], [2]], [0, 2, 4], trials=[5, 5, 5]).separated == ()


@pytest.mark.parametrize(
    "redundant",
    [
        lambda X: 3 * X[:, 0] - X[:, 1] + 2020,
        lambda X: np.full(len(X), 0.1),
        lambda X: (X[:, 0] + 0.3) - X[:, 0],
        lambda X: X[:, 1] * 1.1 + 1.7e9,
    ],
)
@pytest.mark.parametrize("n", [300, 100_000])
def test_a_determined_column_is_aliased(redundant, n):
    X, y = naive.simulate(n, 3)
    with pytest.warns(fastlogit.CollinearityWarning, match="x2") as caught:
        model = fastlogit.fit(np.c_[X[:, :2], redundant(X), X[:, 2]], y)
    table = model.table()
    assert (len(caught), model.aliased, model.coef[2]) == (1, ("x2",), 0) and np.isnan(table["stderr"][3])
    assert_allclose(np.delete([table["coef"], table["stderr"]], 3, 1), naive.newton(X, y), rtol=1e-6)


def test_aliasing_follows_the_tables_order():
    frame = pd.DataFrame({"g": list("ab") * 10, "is_b": [0, 1] * 10})
    y = [0, 0, 1, 1] * 5
    assert quiet_fit(frame, y).aliased == ("is_b",) and quiet_fit(frame[["is_b", "g"]], y).aliased == ("g[b]",)


def test_a_contrast_between_two_levels_with_no_events_has_no_sign():
    frame = pd.DataFrame({"ward": np.repeat(["east", "north", "west"], 6), "fell": [0] * 12 + [0, 1] * 3})
    said = r'sign of ward\[north\] is undetermined. One cause is the reference level, ward = "east"'
    with pytest.warns(fastlogit.SeparationWarning, match=said):
        model = fastlogit.fit(frame, "fell")
    assert model.undetermined == ("ward[north]",)
    assert_allclose(model.table()["odds_ratio"], [0, np.nan, np.inf])
    assert list(fastlogit.profile_intervals(model, frame, "fell")[1]) == [-np.inf, np.inf]


@pytest.mark.parametrize("far", [1e6, 1e11])
@pytest.mark.parametrize("events", [0, 1])
def test_a_far_out_value_decides_nothing_about_a_level(far, events):
    """Two rare levels have only events, but for the far row in the second, which may be a non-event."""
    X, y = naive.simulate(150, 2)
    X, y[:10] = np.c_[X, np.arange(150) < 5, (np.arange(150) >= 5) & (np.arange(150) < 10)], 1
    X[9, 0], y[9] = far * np.sign(naive.newton(X[10:, :2], y[10:])[0][1]) * (2 * events - 1), events
    assert quiet_fit(X, y).separated == (("x2", "x3") if events else ("x2",))


def test_only_the_warning_quotes_the_values_at_which_the_classes_part(tmp_path):
    dose = np.array([1.2345, 2.3456, 3.4567, 7.6543, 8.7654, 9.8765])
    with pytest.warns(fastlogit.SeparationWarning, match="x0 > 3.4567 has 3 events in 3 rows"):
        model = fastlogit.fit(dose[:, None], dose > 5)
    model.save(tmp_path / "model.json")
    kept = (tmp_path / "model.json").read_text() + str(model.summary())
    assert "the upper range of x0 has 3 events" in kept and not any(str(value) in kept for value in dose)


def test_survey_weights_are_not_counted_as_rows():
    with pytest.warns(fastlogit.SeparationWarning, match="x0 > 0 has 2 events in 2 rows"):
        fastlogit.fit([[0], [0], [0], [1], [1]], [0, 1, 0, 1, 1], sample_weight=[0.5, 9.1, 3, 70.2, 4])


def test_a_rare_level_has_no_sign_where_another_column_separates_every_row():
    random = np.random.default_rng(0)
    weeks, is_rare = random.integers(28, 44, 3000).astype(float), np.isin(np.arange(3000), [7, 1501])
    weeks[is_rare] = 40
    frame = pd.DataFrame({"weeks": weeks, "clinic": np.where(is_rare, "rare", np.resize(["a", "b"], 3000))})
    assert "clinic[rare]" in quiet_fit(frame, weeks < 37).undetermined


@pytest.mark.parametrize("seed", range(20))
def test_a_constant_of_ones_own_separates_as_an_intercept_does(seed):
    X, y = small_design(3 * seed)
    X = X + 1.7e7 * (np.arange(X.shape[1]) == 0)
    own, usual = quiet_fit(np.c_[np.ones(len(y)), X], y, fit_intercept=False), quiet_fit(X, y)
    assert list(np.isinf(own.coef)) == list(np.isinf(naive.coefficients(usual)))
    assert_allclose(own.predict_proba(np.c_[np.ones(len(y)), X]), usual.predict_proba(X), atol=1e-4)


def test_the_verdict_does_not_rest_on_scipys_nnls(monkeypatch):
    """Some versions stop short of the optimum without saying so."""
    monkeypatch.setattr("scipy.optimize.nnls", lambda matrix, target, maxiter: (np.zeros(matrix.shape[1]), 1.0))
    for seed in range(70, 80):
        check_against_linear_programme(*small_design(seed))
