"""The plain maximum with absorbed factors, against the factors as terms, statsmodels and a linear programme."""

import json
import pickle
import tracemalloc
import warnings
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

import fastlogit
from fastlogit._cli.commands import cli
from fastlogit._fixed_effects import equations

pytestmark = pytest.mark.filterwarnings("ignore:Short groups")
FORMULA = "y ~ x + z | firm + year"
fit = partial(fastlogit.fit, bias_correction=False)


def panel(n_rows=1500, n_firms=60, n_years=7, seed=0, spread=1.5):
    random = np.random.default_rng(seed)
    firm, year, city = (random.integers(size, size=n_rows) for size in (n_firms, n_years, 25))
    effect, noise = spread * random.standard_normal(n_firms)[firm], random.standard_normal((2, n_rows))
    frame = pd.DataFrame(
        {"x": noise[0] + effect / 2, "z": noise[1] + year, "firm": firm, "year": 2000 + year, "city": city}
    )
    frame["y"] = 1 * (random.logistic(size=n_rows) < effect + year / 4 + frame.x - frame.z / 2)
    return frame.assign(kind=random.choice(list("abc"), n_rows), count=random.integers(4, size=n_rows))


def varying(frame, factors=("firm", "year")):
    """Without the levels whose outcome never varies."""
    is_kept = np.logical_and.reduce([frame.groupby(name).y.transform("nunique") > 1 for name in factors])
    return frame if is_kept.all() else varying(frame[is_kept], factors)


def as_terms(frame, formula, **options):
    """With the factors first, so that it is the slopes that are aliased."""
    slopes, factors = formula.removeprefix("y ~").split("|")
    with warnings.catch_warnings(action="ignore"):
        terms = " + ".join(f"C({name.strip()})" for name in factors.split("+"))
        return fit(frame, f"y ~ {terms} + {slopes}", **options)


def assert_agrees(ours, theirs):
    ours, theirs = (pd.DataFrame(model.table()).set_index("term")[["coef", "stderr"]] for model in (ours, theirs))
    assert_allclose(ours, theirs.loc[ours.index], rtol=1e-5, atol=1e-6)


@pytest.fixture(params=["exact", "diagonal"])
def preconditioner(request, monkeypatch):
    """The second is what several large factors get."""
    if request.param == "diagonal":
        monkeypatch.setattr(equations, "_WIDEST_SQUARE", 0)


@pytest.mark.usefixtures("preconditioner")
def test_equals_statsmodels_with_indicators(backend):
    frame = panel()
    model, used = fit(frame, FORMULA, backend=backend), varying(frame)
    design = pd.get_dummies(used[["x", "z", "firm", "year"]], columns=["firm", "year"], dtype=float)
    theirs = sm.Logit(used.y, design.drop(columns="year_2000")).fit(disp=0, tol=1e-12)
    assert model.table()["term"] == ["x", "z"] and model.n_rows == len(used) < len(frame)
    assert_allclose([model.coef, model.table()["stderr"]], [theirs.params[:2], theirs.bse[:2]], rtol=1e-7)
    assert_allclose([model.loglik, model.aic, model.bic], [theirs.llf, theirs.aic, theirs.bic], rtol=1e-12)
    effects = {f"{name}_{level}": one for name, levels in model.fixed_effects.items() for level, one in levels.items()}
    assert_allclose([effects[name] for name in theirs.params.index[2:]], theirs.params[2:], atol=1e-7)
    expected = frame.y.astype(float)
    expected[used.index] = theirs.predict()
    assert_allclose(model.predict_proba(frame)[:, 1], expected, atol=1e-8)
    constant = frame.drop(used.index).groupby("firm").y.first()
    assert [effects[f"firm_{firm}"] for firm in constant.index] == list(np.where(constant, np.inf, -np.inf))


@pytest.mark.usefixtures("preconditioner")
@pytest.mark.parametrize(
    "formula, options",
    [
        ("y ~ x | firm", {}),
        ("y ~ x * kind + ns(z, 3) | firm + year + city", {}),
        ("y ~ kind + C(year):x | year + firm", {"reference": {"kind": "b"}}),
        (FORMULA, {"covariance": "HC0"}),
        (FORMULA, {"covariance": "HC1"}),
        (FORMULA, {"cluster": "firm"}),
        (FORMULA, {"cluster": ["firm", "city"]}),
        (FORMULA, {"sample_weight": "count"}),
        (FORMULA, {"offset": "far"}),
        (FORMULA, {"survey_weight": "city", "cluster": "firm"}),
        ("y ~ late + huge | firm + year", {}),
    ],
    ids=str,
)
def test_equals_the_factors_as_terms(formula, options):
    frame = panel(2500, spread=0.3).assign(
        far=lambda t: t.z / 3 - 9, late=lambda t: t.x + 1.7e9, huge=lambda t: t.z * 1e12
    )
    ours, theirs = fit(frame, formula, **options), as_terms(frame, formula, **options)
    assert_agrees(ours, theirs)
    assert_allclose(ours.loglik, theirs.loglik, rtol=1e-10)
    assert ours._fitted.n_parameters == theirs._fitted.n_parameters
    assert_allclose(ours.decision_function(frame), theirs.decision_function(frame), atol=1e-5)
    if "survey_weight" not in options and "city" not in options.get("cluster", ()):
        tests = [dict(zip(*list(model.anova().values())[:2], strict=True)) for model in (ours, theirs)]
        assert_allclose(list(tests[0].values()), [tests[1][term] for term in tests[0]], rtol=1e-4)


def test_trials_equal_their_rows():
    frame = panel().assign(x=lambda t: t.x.round())
    counts = frame.groupby(["firm", "year", "x"], as_index=False).y.agg(y="sum", n="size")
    assert_agrees(fit(counts, "y ~ x | firm + year", trials="n"), fit(frame, "y ~ x | firm + year"))


@pytest.mark.parametrize("missing", ["drop", "indicate"])
def test_missing_values(missing):
    frame = panel(spread=0.3).astype({"firm": float})
    frame.loc[::17, "x"] = frame.loc[::29, "firm"] = np.nan
    assert_agrees(fit(frame, FORMULA, missing=missing), as_terms(frame, FORMULA, missing=missing))
    with pytest.raises(ValueError, match="firm has 52 missing"):
        fit(frame, FORMULA)


@pytest.mark.usefixtures("preconditioner")
def test_slopes_that_the_effects_determine_are_aliased_and_named():
    frame = panel(spread=0.3).assign(
        size=lambda t: np.sin(t.firm), age=lambda t: t.year - t.firm / 7, mix=lambda t: t.x + t.year
    )
    words = "size, age, which the fixed effects determine; and mix, which earlier terms and"
    with pytest.warns(fastlogit.CollinearityWarning, match=words):
        model = fit(frame, "y ~ size + x + age + mix + z | firm + year")
    assert model.aliased == ("size", "age", "mix") and np.isnan(model.table()["stderr"][[0, 2, 3]]).all()
    assert_agrees(fit(frame, FORMULA), model)


@pytest.mark.usefixtures("preconditioner")
def test_nested_and_unlinked_factors_are_counted_once():
    frame = panel(3000, spread=0.3).assign(sector=lambda t: t.firm // 10, year=lambda t: t.year + 10 * (t.firm % 2))
    formula = "y ~ x | firm + year + sector"
    ours, theirs = fit(frame, formula), as_terms(frame, formula)
    assert_agrees(ours, theirs)
    assert ours._fitted.n_parameters == theirs._fitted.n_parameters == 1 + 60 + 14 - 2


def separated_rows(frame, columns):
    """The most that any direction predicts perfectly, by a linear programme."""
    design = pd.get_dummies(frame[columns], columns=["firm", "year"], dtype=float).to_numpy()
    (n_rows, width), signed = design.shape, design * (2 * frame.y.to_numpy()[:, None] - 1)
    bounds = [(None, None)] * width + [(0, 1)] * n_rows
    found = linprog(
        np.r_[np.zeros(width), -np.ones(n_rows)], np.c_[-signed, np.eye(n_rows)], np.zeros(n_rows), bounds=bounds
    )
    return found.x[width:] > 0.5


def check_small_panel(seed):
    """Returns the kind of separation that it had."""
    random = np.random.default_rng(seed)
    frame = panel(int(random.integers(40, 160)), int(random.integers(3, 20)), int(random.integers(2, 16)), seed)
    frame["z"] = frame.z if seed % 2 else 1.0 * (random.random(len(frame)) < 0.08)
    if (used := varying(frame)).empty:
        return "nothing left"
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = fit(frame, FORMULA)
    is_separated, eta = separated_rows(frame, ["x", "z", "firm", "year"]), model.decision_function(frame)
    assert_array_equal(eta[is_separated], np.where(frame.y, np.inf, -np.inf)[is_separated])
    assert np.isfinite(eta[~is_separated]).all()
    is_more = is_separated.sum() > len(frame) - len(used)
    assert is_more == any(one.category is fastlogit.SeparationWarning for one in caught)
    theirs, names = as_terms(used, FORMULA), {"x", "z"}
    for field in ("aliased", "separated", "undetermined"):
        assert {*getattr(model, field)} == names & {*getattr(theirs, field)}, field
    assert_allclose(model.loglik, theirs.loglik, atol=1e-7)
    if not model.undetermined:
        assert_agrees(model, theirs)
    return "slopes" if model.separated else "effects" if is_more else "none"


@pytest.mark.usefixtures("preconditioner")
def test_small_panels_with_every_kind_of_separation():
    assert {*map(check_small_panel, range(40))} >= {"none", "effects", "slopes"}


def test_leaving_out_one_level_can_make_another_constant():
    chain = pd.DataFrame(
        {"firm": [-1, -1, -2, -2, -3, -3], "year": [2000, -1, -1, -2, -2, 2001], "y": [1, 1, 0, 1, 0, 1]}
    )
    chain.loc[len(chain)] = [-3, 2002, 1]
    frame = pd.concat([panel(spread=0.3), chain.assign(x=0.5, z=-1.0)], ignore_index=True)
    model = fit(frame, FORMULA)
    assert model.n_rows == 1500 and "7 rows, in 3 levels of firm and 2 levels of year" in str(model.summary())
    assert_array_equal(model.predict_proba(frame[1500:])[:, 1], chain.y)


def test_matched_pairs_are_said_to_be_biased():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"pair": np.arange(4000) // 2, "x": random.standard_normal(4000)})
    frame["y"] = random.logistic(size=4000) < frame.x
    with pytest.warns(fastlogit.FitWarning, match="'pair' rests on about 2.0 .*conditional"):
        model = fit(frame, "y ~ x | pair")
    pairs = frame.astype(float).groupby("pair").diff().dropna().query("y != 0")
    assert_allclose(model.coef, 2 * sm.Logit(pairs.y > 0, pairs.x).fit(disp=0).params, rtol=1e-6)
    assert "Short groups" in str(model.summary())
    with warnings.catch_warnings(action="error"):
        fit(panel(2500, 20, spread=0.3), FORMULA)


@pytest.mark.parametrize("source", ["csv", "parquet", "dask"])
def test_levels_may_span_parts(source, tmp_path, monkeypatch):
    monkeypatch.setattr("fastlogit._input.sources._MOST_HELD", 0)
    frame = panel().sort_values("y")
    for number, rows in enumerate(np.array_split(np.arange(len(frame)), 4)):
        getattr(frame.iloc[rows], "to_csv" if source == "csv" else "to_parquet")(
            tmp_path / f"{number}.{source}", index=False
        )
    given = (
        dd.from_pandas(frame, npartitions=4, sort=False) if source == "dask" else fastlogit.scan(str(tmp_path / "*"))
    )
    ours, theirs = (fit(X, FORMULA, cluster=["firm", "city"]) for X in (given, frame))
    assert_agrees(ours, theirs)
    assert_allclose(ours.decision_function(frame), theirs.decision_function(frame), atol=1e-7)


def test_the_same_bits_on_any_number_of_threads():
    frame = panel(150_000, 900, 12)
    one, two = (fit(frame, FORMULA, backend="numba", threads=threads) for threads in (1, 2))
    assert_array_equal(one.covariance, two.covariance)
    assert one.fixed_effects == two.fixed_effects


def test_a_large_fit_solves_every_level_s_equation():
    frame = panel(600_000, 20_000, 9)
    model = fit(frame, FORMULA, covariance=None)
    residual = frame.y - model.predict_proba(frame)[:, 1]
    assert max(residual.groupby(frame[name]).sum().abs().max() for name in ("firm", "year")) < 1e-5
    assert_allclose(residual @ frame[["x", "z"]], 0, atol=1e-3)


def test_memory_grows_with_the_rows_and_not_with_the_levels_squared():
    frame = panel(60_000, 6000, 3000, spread=0.3).assign(y=lambda t: np.arange(len(t)) % 2)
    tracemalloc.start()
    with warnings.catch_warnings(action="ignore"):
        model = fit(frame, FORMULA, backend="numpy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.converged and peak < 600 * len(frame)


def test_a_model_survives_a_file_and_a_pickle(tmp_path):
    frame = panel().astype({"firm": str})
    model = fit(frame, FORMULA, cluster=["firm", "city"])
    model.save(path := tmp_path / "model.json")
    for twin in (fastlogit.load(path), pickle.loads(pickle.dumps(model))):
        assert twin.fixed_effects == model.fixed_effects and str(twin.summary()) == str(model.summary())
        assert_array_equal(twin.decision_function(frame), model.decision_function(frame))
    content = json.loads(path.read_text())
    for damage in (
        {"fixed_effects": None},
        {"absorbed": content["absorbed"][:1]},
        {"fit": content["fit"] | {"effects": 0}},
    ):
        path.write_text(json.dumps(content | damage))
        with pytest.raises(ValueError, match="damaged"):
            fastlogit.load(path)


def test_a_new_level_is_refused_or_unscored():
    frame = panel()
    model, new = fit(frame, FORMULA), varying(frame)[:3].assign(year=[2000, 1999, 2001])
    with pytest.raises(ValueError, match="column 'year' has 1999 in 1 row"):
        model.predict(new)
    assert np.isnan(model.decision_function(new, unseen="nan")).tolist() == [False, True, False]
    assert_allclose(fastlogit.evaluate(model, varying(frame), "y").log_loss, -model.loglik / model.n_rows)


def test_effects_alone_and_the_likelihood_ratio():
    frame = panel(spread=0.3)
    alone, model = fit(frame, "y ~ 1 | firm + year"), fit(frame, FORMULA)
    assert alone.table()["term"] == [] and "Fixed effects" in str(alone.summary())
    theirs = fastlogit.compare(as_terms(frame, "y ~ 1 | firm + year"), as_terms(frame, FORMULA))
    assert_allclose(fastlogit.compare(alone, model), theirs, rtol=1e-7)
    assert fastlogit.compare(fit(frame, "y ~ x + z + C(year)"), model).df == 59
    assert fit(frame[["y", "x", "z", "firm", "year"]], "y ~ . | C(firm) + year").terms == ("x", "z")


def test_max_epochs_ends_the_fit_with_a_warning():
    with pytest.warns(fastlogit.ConvergenceWarning):
        model = fit(panel(), FORMULA, max_epochs=2)
    assert not model.converged and model.covariance is None and model.epochs == 2


@pytest.mark.parametrize(
    "formula, options, words",
    [
        ("y ~ x | firm:year", {}, "make one column of them"),
        ("y ~ x | log(year)", {}, "only columns joined by"),
        ("y ~ x | firm | year", {}, "more than one"),
        ("y ~ x || firm", {}, "more than one"),
        ("y ~ x | frim", {}, "names 'frim'"),
        ("y ~ x | y", {}, "outcome"),
        ("y ~ x |", {}, "cannot be read"),
        ("y ~ z | x", {}, "never varies within a level of 'x'"),
        (FORMULA, {"alpha": 0.1}, "cannot go with a penalty"),
        (FORMULA, {"firth": True}, "cannot go with firth"),
        (FORMULA, {"family": "multinomial"}, "two classes only"),
        (FORMULA, {"solver": "gd"}, "cannot go with solver"),
        (FORMULA, {"covariance": "HC3"}, "leverage"),
    ],
)
def test_mistakes_are_named(formula, options, words):
    with pytest.raises(ValueError, match=words):
        fit(panel(200), formula, **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, frame: model.predict_interval(frame),
        lambda model, frame: fastlogit.effects(model, frame),
        lambda model, frame: fastlogit.diagnose(model, frame, "y"),
        lambda model, frame: fastlogit.profile_intervals(model, frame, "y"),
        lambda _, frame: fastlogit.fit_path(frame, FORMULA),
    ],
)
def test_what_cannot_take_fixed_effects_says_so(call):
    frame = panel()
    with pytest.raises(ValueError, match=r"fixed effects after \|"):
        call(fit(frame, FORMULA), frame)


def test_a_test_that_depends_on_what_was_left_out_is_nan():
    frame = panel(spread=0.3).assign(region=lambda t: t.city // 5)
    with pytest.warns(fastlogit.CollinearityWarning):
        model = fit(frame, "y ~ x + C(region) + C(city) | firm")
    assert np.isnan(model.anova()["p"]).tolist() == [False, True, False]


def test_separation_beside_a_column_far_from_zero():
    frame = panel(spread=0.3).assign(late=lambda t: t.x + 1.7e9, rare=lambda t: 1 * (t.y & (t.city == 0)))
    with pytest.warns(fastlogit.SeparationWarning, match="no finite estimate for rare"):
        model = fit(frame, "y ~ late + rare | firm + year")
    assert model.coef[1] == np.inf and not model.undetermined
    assert_array_equal(np.isinf(model.decision_function(frame)), frame.rare)
    assert_agrees(fit(frame[frame.rare == 0], "y ~ late | firm + year"), model)


def test_a_large_factor_among_the_terms_points_to_fixed_effects():
    frame = pd.DataFrame({"person": np.arange(18_000) // 2, "y": np.arange(18_000) % 2}).astype({"person": "category"})
    with pytest.raises(ValueError, match=r"'person' has 9,000 levels.*'y ~ ... \| person'"):
        fit(frame, "y")
    with pytest.warns(fastlogit.FitWarning, match=r"may be slow.*1,000 levels.*\| person"):
        fit(frame[:2000], "y")


def test_the_command_absorbs_and_takes_two_clusters(tmp_path):
    (frame := panel()).to_csv(data := tmp_path / "panel.csv", index=False)
    flags = ["--formula", FORMULA, "--cluster", "firm", "--cluster", "city", "--output", str(tmp_path / "model.json")]
    assert "Fixed effects:" in CliRunner().invoke(cli, ["fit", str(data), *flags], catch_exceptions=False).output
    assert_agrees(fastlogit.load(tmp_path / "model.json"), fastlogit.fit(frame, FORMULA, cluster=["firm", "city"]))


@pytest.mark.parametrize("value", [1e5, 1e7, 1e12])
@pytest.mark.parametrize("outcome", [0, 1])
def test_a_far_out_row_is_neither_separated_nor_in_the_way(value, outcome):
    frame = panel(spread=0.3)
    frame.loc[0, ["x", "y"]] = value, outcome
    ours, theirs = fit(frame, FORMULA), as_terms(frame, FORMULA)
    assert_allclose(ours.loglik, theirs.loglik, rtol=1e-9)
    assert_allclose(ours.coef, theirs.coef[-2:], rtol=1e-4)


def test_dates_can_be_absorbed_and_be_clusters():
    frame = panel(spread=0.3).assign(day=lambda t: pd.to_datetime(t.city, unit="D"))
    ours, theirs = (fit(frame, f"y ~ x | firm + {name}", cluster=["firm", name]) for name in ("day", "city"))
    assert_agrees(ours, theirs)
    assert ours.fixed_effects["day"]["1970-01-03"] == pytest.approx(theirs.fixed_effects["city"][2])
    assert_allclose(ours.decision_function(pl.from_pandas(frame)), theirs.decision_function(frame), atol=1e-8)


@pytest.mark.parametrize("corrects", [False, True])
def test_cross_validation_scores_each_fold_by_a_fit_to_the_others(corrects, backend):
    """One firm has one row, and so no effect when that is held out. Others have one outcome in some folds."""
    frame, options = panel(3000), {"bias_correction": corrects, "backend": backend}
    frame.loc[0, "firm"] = 99
    splits = [(np.arange(3000) % 3 != fold, np.arange(3000) % 3 == fold) for fold in range(3)]
    with pytest.warns(fastlogit.FitWarning, match="1 row .* went unscored"):
        found = fastlogit.cross_validate(frame, FORMULA, folds=splits, **options)
    assert found.dropped == 1
    for train, test in splits:
        expected = fastlogit.fit(frame[train], FORMULA, **options).predict_proba(frame[test], unseen="nan")
        assert_allclose(found.predictions[test], expected, atol=1e-6)


@pytest.mark.parametrize("role", ["groups", "cluster"])
def test_folds_cannot_hold_out_whole_levels_of_an_absorbed_factor(role):
    with pytest.raises(ValueError, match="each fold holds out whole levels of 'firm'"):
        fastlogit.cross_validate(panel(), FORMULA, folds=3, **{role: "firm"})


@pytest.mark.filterwarnings("ignore:.*went unscored")
def test_a_folds_error_says_that_it_is_a_folds():
    with pytest.raises(ValueError, match="in a fold's training rows, the groups are too short"):
        fastlogit.cross_validate(panel(n_firms=300), "y ~ x | firm", folds=3)


def test_folds_give_each_warning_once():
    frame = panel(3000, spread=0.3)
    frame["flag"] = 1.0 * ((frame.y == 1) & (frame.x > 1.5))
    with pytest.warns(fastlogit.SeparationWarning, match="4 of the 4 folds") as caught:
        fastlogit.cross_validate(frame, "y ~ x + flag | firm", folds=4)
    assert len(caught) == 1
