import gc
import pickle
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit
from studies import altered

import fastlogit
from fastlogit import compare
from fastlogit._inference import kept_rows


def patients(n=60, seed=0):
    """Nearly all who are treated recover."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.normal(50, 10, n), "dose": rng.normal(size=n), "ward": rng.choice([*"uvw"], n)})
    frame["treated"] = 1.0 * (rng.random(n) < 0.2)
    return frame, 1 * (rng.random(n) < expit((frame.age - 50) / 10 + frame.dose + 6 * frame.treated)).to_numpy()


FRAME, Y = patients()
X = FRAME[["age", "dose", "treated"]].to_numpy()
DESIGN, COUNTS, OFFSET = np.c_[np.ones(60), X], 1 + np.arange(60) % 3, np.sin(np.arange(60))


def firth(X, y=Y, **options):
    with warnings.catch_warnings(action="ignore", category=fastlogit.CollinearityWarning):
        return fastlogit.fit(X, y, firth=True, **options)


def by_definition(design, kept, y=Y, weight=1.0, offset=0.0, offset_if_confined=None, starts=1):
    design = design / np.abs(design).mean(axis=0)

    def highest(columns, offset):
        def loss(coef):
            eta = design[:, columns] @ coef + offset
            information = (design.T * weight * expit(eta) * expit(-eta)) @ design
            return np.sum(weight * (np.logaddexp(0, eta) - y * eta)) - np.linalg.slogdet(information)[1] / 2

        guesses = np.random.default_rng(0).normal(size=(starts, len(columns))) * np.linspace(0, 3, starts)[:, None]
        return -min(minimize(loss, guess, jac="3-point").fun for guess in guesses)

    confined = highest(kept, offset if offset_if_confined is None else offset_if_confined)
    return 2 * (highest(range(design.shape[1]), offset) - confined)


@pytest.mark.parametrize(
    "columns, expected",
    [
        (["age", "dose", "ward"], [12.21297392, 1, 0.0004745832238]),
        (["age", "dose", "treated"], [1.21008366, 2, 0.5460515848]),
        (["dose"], [19.12670601, 4, 0.0007421477157]),
    ],
)
def test_equals_anova_in_logistf(columns, expected):
    smaller, larger = firth(FRAME[columns]), firth(FRAME)
    assert_allclose(compare(smaller, larger), expected, rtol=1e-7)
    assert_allclose(compare(smaller, larger, FRAME, Y), expected, rtol=1e-7)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array, np.float32])
def test_arrays_without_a_middle_column(container):
    found = compare(firth(container(X[:, [0, 2]])), firth(container(X)))
    assert found.statistic == pytest.approx(by_definition(DESIGN, [0, 1, 3]), rel=1e-5)


def test_the_coding_of_the_terms_changes_nothing():
    expected = compare(firth(FRAME.drop(columns="dose")), firth(FRAME))
    recoded = FRAME.assign(age=1.7e9 + 3600 * FRAME.age, dose=FRAME.dose / 1e6, ward=FRAME.ward.replace("u", "z"))
    for smaller, larger in [
        (firth(FRAME.drop(columns="dose")), firth(recoded)),
        (firth(FRAME.drop(columns="dose")), firth(FRAME, fit_intercept=False)),
        (firth(FRAME.drop(columns="dose"), positive=0), firth(FRAME)),
        (firth(FRAME.assign(dose=2 * FRAME.age)), firth(FRAME.assign(first=FRAME.age - FRAME.dose).iloc[:, ::-1])),
    ]:
        assert_allclose(compare(smaller, larger), expected, rtol=1e-6)


def test_a_line_within_a_curve():
    hinges = np.c_[np.minimum(X[:, 0], 50), np.maximum(X[:, 0], 50)]
    expected = by_definition(np.c_[DESIGN[:, :2], hinges[:, 1]], [0, 1])
    assert compare(firth(X[:, :1]), firth(hinges)).statistic == pytest.approx(expected, rel=1e-6)


def test_no_predictors_and_no_intercept():
    assert compare(firth(X[:, :0]), firth(X)).statistic == pytest.approx(by_definition(DESIGN, [0]))
    smaller = firth(X[:, :2], fit_intercept=False)
    assert compare(smaller, firth(X, fit_intercept=False)).statistic == pytest.approx(by_definition(X, [0, 1]))
    assert compare(smaller, firth(X)).statistic == pytest.approx(by_definition(DESIGN, [1, 2]))


@pytest.mark.parametrize(
    "y, roles, weight",
    [
        (Y, {"sample_weight": COUNTS - 1}, COUNTS - 1),
        (Y * COUNTS // 2, {"trials": COUNTS}, COUNTS),
        (Y, {"offset": OFFSET}, 1.0),
    ],
)
def test_frequencies_trials_and_offsets(y, roles, weight):
    frame = FRAME.drop(columns="ward")
    smaller, larger = firth(frame[["age", "dose"]], y, **roles), firth(frame, y, **roles)
    expected = by_definition(DESIGN, [0, 1, 2], y / roles.get("trials", 1), weight, roles.get("offset", 0.0))
    assert compare(smaller, larger).statistic == pytest.approx(expected)
    assert compare(smaller, larger, frame, y, **roles).statistic == pytest.approx(expected)


def test_events_of_trials_against_their_non_events():
    events, larger = Y * COUNTS // 2, firth(X, Y * COUNTS // 2, trials=COUNTS)
    ours, theirs = (compare(firth(X[:, :2], y, trials=COUNTS), larger) for y in (events, COUNTS - events))
    assert_allclose(ours, theirs)


def test_an_offset_can_hold_a_coefficient_at_a_value():
    frame, held = FRAME.drop(columns="ward"), 2 * X[:, 2]
    smaller, larger = firth(frame[["age", "dose"]], offset=held), firth(frame)
    expected = by_definition(DESIGN, [0, 1, 2], offset_if_confined=held)
    assert compare(smaller, larger, frame, Y, offset=held).statistic == pytest.approx(expected)
    assert compare(firth(X[:, :2], offset=-held, positive=0), larger).statistic == pytest.approx(expected)


def test_the_highest_of_several_confined_maxima():
    rng = np.random.default_rng(52)
    X = rng.standard_t(1.5, size=(rng.integers(10, 40), 3)).round(2)
    y = 1 * (rng.random(len(X)) < expit(2 * X[:, 0] + X[:, 1]))
    with np.errstate(all="ignore"):
        expected = by_definition(np.c_[np.ones(len(X)), X], [0, 1, 3], y, starts=8)
    assert compare(firth(X[:, [0, 2]], y), firth(X, y)).statistic == pytest.approx(expected, rel=1e-5)


def test_models_that_are_not_nested_are_refused():
    for smaller, message in [
        (firth(FRAME[["ward"]]), r"not nested.*ward\[v\], ward\[w\]$"),
        (firth(X[:, :1], offset=OFFSET), "not nested.*offsets"),
        (firth(X[::-1, :1], Y[::-1]), "same order"),
        (fastlogit.fit(X[:, :1], Y), "larger is a Firth fit and smaller is not"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(smaller, firth(X))


def test_the_kept_rows_are_a_copy_that_goes_with_its_model():
    gc.collect()
    before, cells = len(kept_rows._kept), X.copy()
    smaller, larger = firth(cells[:, :2]), firth(cells)
    cells[:] = 0
    assert compare(smaller, larger).statistic == pytest.approx(by_definition(DESIGN, [0, 1, 2]))
    assert len(kept_rows._kept) == before + 2
    del smaller, larger
    gc.collect()
    assert len(kept_rows._kept) == before


def test_models_from_elsewhere_need_their_own_data(tmp_path):
    smaller, larger = firth(FRAME[["age"]]), firth(FRAME)
    expected = compare(smaller, larger)
    larger.save(tmp_path / "model.json")
    for copy in (fastlogit.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(larger))):
        with pytest.raises(ValueError, match="pass X and y"):
            compare(smaller, copy)
        assert_allclose(compare(smaller, copy, FRAME, Y), expected)
    for data, message in [
        ((FRAME[1:], Y[1:]), "larger was fitted to"),
        ((FRAME.assign(dose=OFFSET), Y), "larger was fitted to"),
        ((FRAME,), "together"),
        ((dd.from_pandas(FRAME.assign(y=Y), 2), "y"), "Dask"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(smaller, larger, *data)
    with pytest.raises(ValueError, match="arrays of different widths"):
        compare(firth(X[:, :1]), firth(X), X, Y)


def test_large_fits_and_scanned_files(tmp_path, monkeypatch):
    frame, y = patients(5000)
    for name, rows in (("a.csv", slice(700)), ("b.csv", slice(700, None))):
        frame.assign(y=y)[rows].to_csv(tmp_path / name, index=False)
    files, smaller = fastlogit.scan(tmp_path), firth(frame.drop(columns="ward"), y)
    expected = compare(smaller, firth(frame, y))
    assert_allclose(compare(smaller, firth(files, "y")), expected, rtol=1e-6)
    monkeypatch.setattr(kept_rows, "MOST_KEPT", 5000)
    with pytest.raises(ValueError, match="pass X and y"):
        compare(smaller, larger := firth(frame, y))
    assert_allclose(compare(smaller, larger, files, "y"), expected, rtol=1e-6)


def test_declared_survey_weights_are_not_offered_classical_errors():
    model = firth(X)
    survey = altered(
        model, record=model._fitted.record._replace(roles=(("survey_weight", None),), has_survey_weights=True)
    )
    with pytest.raises(ValueError, match=r"larger has survey weights.*anova\(\) and table\(\)$"):
        compare(firth(X[:, :1]), survey)
