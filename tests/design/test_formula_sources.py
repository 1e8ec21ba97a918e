"""A formula gives one model from every kind of table, in any partitioning, and with every option."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cohort import cohort
from numpy.testing import assert_allclose, assert_array_equal

import fastlogit
from fastlogit._design.curves import SortedValues, even_quantiles
from fastlogit._input.parts import InMemory

FRAME = cohort(900)
RIGHT = "sex * ns(age, 4) + site * log(income) + C(grade) * sex + poly(income, 2) + smoker:grade"


def files(frame, cuts, folder, kind):
    for number, rows in enumerate(np.split(np.arange(len(frame)), cuts)):
        getattr(frame.iloc[rows], f"to_{kind}")(folder / f"{number}.{kind}", index=False)
    return fastlogit.scan(folder)


SOURCES = {
    "polars": lambda _: pl.from_pandas(FRAME),
    "arrow": lambda _: pa.Table.from_pandas(FRAME),
    "csv": lambda folder: files(FRAME, [], folder, "csv"),
    "csv in pieces": lambda folder: files(FRAME, [1, 40, 700], folder, "csv"),
    "parquet by age": lambda folder: files(FRAME.sort_values("age"), [0, 200, 201, 650], folder, "parquet"),
    "dask": lambda _: dd.from_pandas(FRAME.sort_values("site", ignore_index=True), npartitions=5),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("outcome, family", [("died", "binomial"), ("kind", "multinomial")])
def test_every_source_gives_the_same_model(source, outcome, family, tmp_path):
    X, options = SOURCES[source](tmp_path), {"family": family, "reference": {"site": "c", "grade": 2}}
    expected, model = (fastlogit.fit(one, f"{outcome} ~ {RIGHT}", **options) for one in (FRAME, X))
    assert model.terms == expected.terms
    assert model._fitted.design_terms.variables[1].basis.knots == expected._fitted.design_terms.variables[1].basis.knots
    assert_allclose(model.coef, expected.coef, rtol=1e-6, atol=1e-8)
    assert_allclose(model.anova()["statistic"], expected.anova()["statistic"], rtol=1e-6)
    assert_allclose(model.predict_interval(FRAME), expected.predict_interval(FRAME), rtol=1e-6)
    for name in ("effect", "stderr"):
        assert_allclose(fastlogit.effects(expected, X)[name], fastlogit.effects(expected, FRAME)[name], rtol=1e-9)
    assert_allclose(fastlogit.evaluate(model, X, outcome).log_loss, -expected.loglik / len(FRAME))


@pytest.mark.parametrize("seed", range(12))
def test_quantiles_are_exact_in_any_partitioning(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.integers(1, 300)).round(seed % 4) * 10.0 ** rng.integers(-300, 300)
    parts = InMemory(map(np.sort, np.split(values, np.sort(rng.integers(0, values.size, 4)))))
    found = even_quantiles(parts.derive(SortedValues), 7)
    assert_array_equal(found, even_quantiles(InMemory([SortedValues(np.sort(values))]), 7))
    assert_allclose(found, np.quantile(values, np.arange(8) / 7), rtol=0, atol=1e-13 * np.abs(values).max())


def test_a_domain_error_points_into_the_file_or_partition(tmp_path):
    bad = FRAME.copy()
    bad.loc[460, "income"] = -1
    with pytest.raises(ValueError, match=r"in data row 11 of .*1\.csv, where column 'income' is -1"):
        fastlogit.fit(files(bad, [450], tmp_path, "csv"), "died ~ log(income)")
    with pytest.raises(ValueError, match="in row 10 of partition 1, where"):
        fastlogit.fit(dd.from_pandas(bad, npartitions=2), "died ~ log(income)")


def test_files_and_dask_leave_other_columns_unread(tmp_path, monkeypatch):
    untidy = FRAME.assign(when=pd.Timestamp("2020-01-01"), name=FRAME.index.astype(str) + "x")
    untidy.to_csv(tmp_path / "all.csv", index=False), untidy.to_parquet(tmp_path / "all.parquet")
    asked, read = set(), pq.ParquetFile.iter_batches
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *a, **k: asked.update(k["columns"]) or read(*a, **k))
    for X in (*map(fastlogit.scan, tmp_path.iterdir()), dd.from_pandas(untidy, npartitions=2)):
        assert fastlogit.fit(X, "died ~ age + sex").terms == ("age", "sex[male]")
    assert asked == {"died", "age", "sex"}


def test_the_dot_follows_a_scans_own_choice(tmp_path):
    FRAME.rename(columns=str.upper).to_csv(path := tmp_path / "all.csv", index=False)
    assert fastlogit.fit(fastlogit.scan(path, columns=["age"]), "died ~ . + smoker").terms == ("age", "smoker")
    ignoring = fastlogit.scan(path, ignore=["site", "kind", "grade", "sex"])
    assert fastlogit.fit(ignoring, "died ~ .").terms == ("AGE", "INCOME", "SMOKER")
    with pytest.raises(ValueError, match="'site' cannot be both in the formula and ignored"):
        fastlogit.fit(ignoring, "died ~ site")


def test_interactions_with_many_levels_are_not_dense():
    from fastlogit._fit import read_arguments
    from fastlogit._prepare import prepare

    frame = FRAME.assign(firm=np.arange(900) // 3)
    design = prepare(frame, *read_arguments(frame, "died ~ C(firm) * (site + ns(age, 2))", {"alpha": 1})).rows().design
    assert design.width == 1 + 300 + 7 + 2 + 300 * 9
    assert design.stored == 900 * (2 + 3 + 2)


def by_hand(frame):
    sites = pd.get_dummies(frame.site, dtype=float).to_numpy()
    return np.column_stack([np.log(frame.income), sites, sites * np.log(frame.income).to_numpy()[:, None]])


@pytest.mark.parametrize("l1_ratio", [0, 0.5])
def test_under_a_penalty_every_level_has_a_term(backend, l1_ratio):
    options = {"alpha": 0.003, "l1_ratio": l1_ratio, "backend": backend}
    model, expected = (
        fastlogit.fit(FRAME, "died ~ log(income) * site", **options),
        fastlogit.fit(by_hand(FRAME), FRAME.died, **options),
    )
    assert_allclose(model.coef, expected.coef, atol=1e-6)
    with pytest.warns(fastlogit.FitWarning, match="'site' has 'new'.*contributes zero"):
        found = model.decision_function(FRAME[:3].assign(site="new"))
    assert_allclose(found, model.intercept + model.coef[0] * np.log(FRAME.income[:3]))


def test_terms_with_no_penalty_follow_rs_rules():
    spared = dict.fromkeys(["sex", "ns(age, 2)", "sex:ns(age, 2)"], 0)
    model = fastlogit.fit(FRAME, "died ~ sex * ns(age, 2) + site", alpha=100, l1_ratio=1, penalty_factor=spared)
    alone = fastlogit.fit(FRAME, "died ~ sex * ns(age, 2)")
    assert_allclose([model.coef[model.terms.index(name)] for name in alone.terms], alone.coef, atol=1e-6)


@pytest.mark.parametrize("intercept", ["", "- 1"])
def test_paths_and_folds_take_a_formula(intercept):
    formula, options = f"died ~ log(income) * site {intercept}", {"fit_intercept": not intercept}
    path, expected = (
        fastlogit.fit_path(FRAME, formula, alphas=4, folds=3, l1_ratio=0.5),
        fastlogit.fit_path(by_hand(FRAME), FRAME.died, alphas=4, folds=3, l1_ratio=0.5, **options),
    )
    assert_allclose(path.cv_loss, expected.cv_loss, rtol=1e-6)
    scores = fastlogit.cross_validate(FRAME, formula, folds=3, alpha=0.01)
    assert_allclose(
        scores.log_loss, fastlogit.cross_validate(by_hand(FRAME), FRAME.died, folds=3, alpha=0.01, **options).log_loss
    )


def test_functions_of_a_model_take_its_formula_or_its_outcome():
    model = fastlogit.fit(FRAME, formula := "died ~ sex * ns(age, 2)")
    assert fastlogit.evaluate(model, FRAME, formula).auc == fastlogit.evaluate(model, FRAME, "died").auc
    limits, table = fastlogit.profile_intervals(model, FRAME, "died"), model.table()
    assert_allclose(limits[:, 0], table["lower"], atol=0.2 * table["stderr"].max())
    assert fastlogit.diagnose(model, FRAME, "died").rows_per_term == 900 / 5
    assert fastlogit.compare(fastlogit.fit(FRAME, "died ~ age"), model).df == 4
    firths = [fastlogit.fit(FRAME, one, firth=True) for one in ("died ~ age", formula)]
    assert_allclose(fastlogit.compare(*firths), fastlogit.compare(*firths, FRAME, "died"), rtol=1e-6)


@pytest.mark.parametrize("codes", [np.int8, np.uint16, np.float32])
def test_a_long_table_is_encoded_as_its_pieces_are(codes):
    model = fastlogit.fit(FRAME, f"died ~ {RIGHT.removesuffix(' + smoker:grade')}")
    long = pd.concat([FRAME] * 160).astype({"grade": codes})
    assert_allclose(model.decision_function(long), np.tile(model.decision_function(FRAME), 160), atol=1e-12)
    assert_allclose(fastlogit.effects(model, long)["stderr"], fastlogit.effects(model, FRAME)["stderr"], rtol=1e-9)


def test_a_penalty_factor_for_each_whole_term():
    formula, by_name = "died ~ sex * ns(age, 2)", {"sex": 0, "ns(age, 2)": 0.5, "sex:ns(age, 2)": 3}
    ours, named = (fastlogit.fit(FRAME, formula, alpha=0.01, penalty_factor=one) for one in ([0, 0.5, 3], by_name))
    assert ours._fitted.record.penalty_factor == (0, 0.5, 0.5, 3, 3, 3, 3)
    assert_array_equal(ours.coef, named.coef)
