import subprocess
import sys

import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastlogit

X, Y = naive.simulate(200, 3)


def test_weights_offsets_and_ridge(backend):
    weight, offset = np.arange(200) % 4 * 0.7, np.linspace(18, 22, 200)
    model = fastlogit.fit(X, Y, sample_weight=weight, offset=offset, alpha=0.02, backend=backend)
    assert_allclose(naive.coefficients(model), naive.newton(X, Y, weight, offset, alpha=0.02)[0], atol=1e-8)
    assert (model.n_rows, model.covariance) == (150, None)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_weights_changes_no_estimate(scale):
    model = fastlogit.fit(X, Y, sample_weight=np.full(200, scale))
    assert_allclose(naive.coefficients(model), naive.newton(X, Y)[0], atol=1e-7)


def test_a_weightless_row_is_no_row():
    weight = np.r_[np.ones(200), 0, 0]
    model = fastlogit.fit(np.r_[X, [[np.nan, 0, 0], [1e300, 1, 1]]], np.r_[Y, 1, 7], sample_weight=weight)
    assert_allclose(naive.coefficients(model), naive.newton(X, Y)[0], atol=1e-8)
    model = fastlogit.fit(np.r_[X, [[1e300, 0, 0], [0, 1, 1]]], np.r_[Y, 0, 1], sample_weight=weight)
    assert_allclose(naive.coefficients(model), naive.newton(X, Y)[0], atol=1e-8)


def test_trials_are_expanded_rows(backend):
    trials = np.arange(200) % 5
    events = np.random.default_rng(1).binomial(trials, 0.4)
    table = fastlogit.fit(X, events, trials=trials, backend=backend).table()
    expected = naive.newton(np.r_[X, X], np.repeat([1, 0], 200), np.r_[events, trials - events])
    assert_allclose([table["coef"], table["stderr"]], expected, rtol=1e-6)


def test_no_intercept(backend):
    model = fastlogit.fit(np.c_[np.ones(200), X], Y, fit_intercept=False, backend=backend)
    assert_allclose([model.coef, model.table()["stderr"]], naive.newton(X, Y), rtol=1e-6)
    assert (model.intercept, model.null_loglik) == (0, pytest.approx(-200 * np.log(2)))


def test_with_no_intercept_the_first_factor_keeps_every_level():
    frame = pd.DataFrame({"x": X[:, 0], "g": [*"abcd"] * 50, "h": [*"uuvvv"] * 40})
    without, usual = fastlogit.fit(frame, Y, fit_intercept=False), fastlogit.fit(frame, Y)
    assert without.terms == ("x", "g[a]", "g[b]", "g[c]", "g[d]", "h[v]")
    assert_allclose(without.predict_proba(frame), usual.predict_proba(frame))
    assert without.aic == pytest.approx(usual.aic)
    assert "Reference levels: h = 'u'\n" in str(without.summary())
    assert_allclose(*(fastlogit.cross_validate(frame, Y, folds=2, fit_intercept=one).brier for one in (True, False)))


@pytest.mark.parametrize("rate_type, trials_type", [("f8", "i8"), ("f4", "f4"), ("f4", "i8")])
def test_counts_that_are_whole_but_for_rounding(rate_type, trials_type):
    trials = 40 + np.arange(200) % 61
    events = np.minimum(np.arange(200) % 67, trials)
    rate, typed = (events / trials).astype(rate_type), trials.astype(trials_type)
    exact = fastlogit.fit(X, events, trials=trials)
    for y, total in [(rate * typed, typed), (typed - (1 - rate) * typed, typed), (events, trials / 100 * 100)]:
        assert not np.array_equal([y, total], [events, trials])
        model = fastlogit.fit(X, y, trials=total)
        assert (model.loglik, *model.coef) == (exact.loglik, *exact.coef)


def test_labels_that_look_like_proportions_need_the_event_named():
    model = fastlogit.fit(X, np.where(Y, 0.75, 0.25), positive=0.75)
    assert_allclose(naive.coefficients(model), naive.newton(X, Y)[0], atol=1e-8)


def test_only_an_intercept(backend):
    assert fastlogit.fit(np.empty((4, 0)), [0, 1, 1, 1], backend=backend).intercept == pytest.approx(np.log(3))


@pytest.mark.parametrize("no, yes", [(False, True), ("no", "yes"), (-1, 1), (0.5, 2.5), (-0.5, 0.5), (b"a", b"b")])
def test_any_two_labels(no, yes):
    y = np.where(Y, yes, no)
    expected = naive.newton(X, Y)[0]
    assert_allclose(naive.coefficients(fastlogit.fit(X, y)), expected, atol=1e-8)
    assert_allclose(naive.coefficients(fastlogit.fit(X, y, positive=no)), -expected, atol=1e-8)


@pytest.mark.parametrize("dtype", [">f8", ">f4", "f2", "i1", "u8", "?", np.longdouble, object])
def test_any_real_dtype(backend, dtype):
    odd = np.abs(np.round(2 * X)).astype(dtype)
    odd.flags.writeable = False
    model = fastlogit.fit(odd, Y, backend=backend)
    assert_allclose(naive.coefficients(model), naive.newton(odd.astype(float), Y)[0], atol=1e-8)


def test_lists_and_memory_maps(tmp_path, backend):
    np.save(tmp_path / "X.npy", X)
    for given in (X.tolist(), np.load(tmp_path / "X.npy", mmap_mode="r")):
        assert_allclose(fastlogit.fit(given, list(Y), backend=backend).coef, naive.newton(X, Y)[0][1:], atol=1e-8)


def test_dropping_missing_rows():
    holes, y = X.copy(), Y.astype(float)
    holes[3, 1] = y[5] = np.nan
    model = fastlogit.fit(np.ma.masked_invalid(holes), y, missing="drop")
    assert_allclose(
        naive.coefficients(model), naive.newton(np.delete(X, [3, 5], 0), np.delete(Y, [3, 5]))[0], atol=1e-8
    )
    assert "198 used, 2 dropped" in str(model.summary())


def spoiled(value):
    copy = X.copy()
    copy[[5, 9], 2] = value
    return copy


@pytest.mark.parametrize(
    "change, message",
    [
        ({"X": spoiled(np.nan)}, "x2 has 2 missing"),
        ({"X": spoiled(np.nan), "alpha": 0.1, "l1_ratio": 1.0}, "x2 has 2 missing"),
        ({"X": spoiled(np.nan), "alpha": 0.1, "standardize": True}, "x2 has 2 missing"),
        ({"X": spoiled(np.nan), "solver": "gd", "tol": 0, "max_epochs": 3, "learning_rate": 1}, "x2 has 2 missing"),
        ({"X": spoiled(np.nan), "firth": True}, "x2 has 2 missing"),
        ({"X": spoiled(-np.inf), "missing": "drop"}, "x2 has 2 infinite"),
        ({"X": spoiled(1e200)}, "x2 are too large"),
        ({"X": np.ma.masked_greater(X, 2)}, "missing"),
        ({"X": X[:, 0]}, "two dimensions"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"X": X + 1j}, "real numbers"),
        ({"X": X.astype(str)}, "data frame"),
        ({"X": [[1, 2], [3]]}, "same number"),
        ({"X": "data.csv"}, "scan"),
        ({"y": Y[1:]}, "199 values.*200 rows"),
        ({"y": None}, "y is required"),
        ({"y": "outcome"}, "not a table"),
        ({"y": np.ones(200)}, "one class: 1.0"),
        ({"y": np.arange(200) % 3}, "3 classes: 0, 1, 2"),
        ({"y": ["a", "b", np.nan, None] * 50}, "y has 100 missing"),
        ({"y": np.where(Y, np.inf, 0)}, "infinite"),
        ({"y": np.c_[Y, Y]}, "one value a row"),
        ({"y": np.where(Y, 0.8, 0.1)}, "proportions.*trials"),
        ({"y": Y / 2}, "proportions.*trials"),
        ({"y": np.linspace(0, 1, 200)}, "proportions.*trials"),
        ({"y": Y / 2, "trials": np.full(200, 9)}, "count events"),
        ({"y": Y * 3.001, "trials": np.full(200, 9)}, "has 3.001"),
        ({"sample_weight": np.r_[0.5, np.full(199, 1e308)]}, "sample_weight adds up"),
        ({"positive": 2}, "positive=2"),
        ({"sample_weight": Y}, "one class"),
        ({"sample_weight": np.r_[np.ones(199), -1]}, "sample_weight.*row 199"),
        ({"sample_weight": np.zeros(200)}, "no rows"),
        ({"offset": np.full(200, np.inf)}, "offset has 200 infinite"),
        ({"trials": np.full(200, 1.5)}, "trials must hold counts"),
        ({"trials": np.ones(200), "y": Y * 2}, "count events"),
        ({"trials": np.ones(200), "y": Y * 0}, "no trial is an event"),
        ({"alpha": -1}, "alpha"),
        ({"alpha": np.nan}, "alpha"),
        ({"l1_ratio": 2}, "l1_ratio"),
        ({"tol": "tight"}, "tol"),
        ({"solver": "sgd"}, "solver"),
        ({"max_epochs": 0}, "max_epochs"),
        ({"threads": 1.5}, "threads"),
        ({"firth": "yes"}, "firth"),
        ({"missing": "ignore"}, "missing"),
        ({"learning_rate": 0.1}, "solver='gd'"),
        ({"solver": "gd", "tol": 0}, "max_epochs"),
        ({"firth": True, "alpha": 1}, "firth"),
        ({"covariance": "HC0", "alpha": 1}, "alpha=0"),
        ({"covariance": "HC3", "cluster": Y}, "cluster"),
    ],
)
def test_bad_input_is_named(backend, change, message):
    with pytest.raises(ValueError, match=message):
        fastlogit.fit(**{"X": X, "y": Y, "backend": backend, **change})


def test_a_fit_cut_short():
    with pytest.warns(fastlogit.ConvergenceWarning, match="max_epochs=2") as caught:
        model = fastlogit.fit(X, Y, max_epochs=2)
    assert (model.converged, model.epochs, model.covariance, caught[0].filename) == (False, 2, None, __file__)
    assert not fastlogit.fit(X, Y, max_epochs=2, tol=0).converged
    assert fastlogit.fit(X, Y, tol=0).converged


def test_progress_goes_to_standard_error_only_when_wanted(capsys):
    fastlogit.fit(X, Y)
    assert capsys.readouterr() == ("", "")
    fastlogit.fit(X, Y, progress=True)
    out, err = capsys.readouterr()
    assert not out and "fitting" in err


@pytest.mark.on_host
def test_a_small_fit_loads_nothing_heavy():
    script = """if True:
        import sys, fastlogit
        assert not {"numpy", "scipy"} & set(sys.modules)
        fastlogit.fit([[0], [1], [0], [1]], [0, 0, 1, 1]).predict([[1]])
        assert not {"numba", "sklearn", "pandas", "narwhals", "tqdm"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_share_of_no_penalty_is_refused_unless_alpha_says_so():
    X, y = naive.simulate(80, 2)
    with pytest.raises(ValueError, match="l1_ratio only divides a penalty.*alpha"):
        fastlogit.fit(X, y, l1_ratio=1)
    assert_allclose(fastlogit.fit(X, y, l1_ratio=1, alpha=0).coef, fastlogit.fit(X, y).coef)


def test_a_debugger_may_look_at_a_fits_variables():
    def trace(frame, event, argument):
        if frame.f_code.co_filename.endswith("_fit.py"):
            (frame.f_back if frame.f_code.co_name.startswith("<") else frame).f_locals[f"__{event}__"] = None
            return trace

    X, y = naive.simulate(80, 2)
    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        model = fastlogit.fit(X, y)
    finally:
        sys.settrace(earlier)
    assert_allclose(model.coef, fastlogit.fit(X, y).coef)
