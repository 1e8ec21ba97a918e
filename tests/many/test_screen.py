"""`screen` against statsmodels and `fit`, one candidate at a time."""

import io
import tracemalloc
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chi2, chi2_contingency

import fastlogit
from fastlogit._cli.commands import cli


def study(n_rows=500, count=12):
    random = np.random.default_rng(5)
    covariates = random.standard_normal((n_rows, 3)) * [1, 1e4, 1] + [0, 0, 2000]
    genotypes = random.binomial(2, random.uniform(0.05, 0.5, count), (n_rows, count)).astype(np.int8)
    return genotypes, 1 * (random.logistic(size=n_rows) < covariates[:, 0] + 2 * genotypes[:, 0] - 2), covariates


def by_statsmodels(candidates, y, covariates):
    found = []
    for cells in candidates.T.astype(float):
        rows = ~np.isnan(cells)
        base = np.c_[np.ones(len(y)), covariates - covariates.mean(axis=0)][rows]
        smaller, larger = (sm.Logit(y[rows], X).fit(disp=0) for X in (base, np.c_[base, cells[rows]]))
        found.append([larger.params[-1], larger.bse[-1], chi2.sf(2 * (larger.llf - smaller.llf), 1)])
    return np.transpose(found)


def assert_as(result, expected):
    coef, stderr, p = expected
    assert_allclose((result["coef"] - coef) / stderr, 0, atol=2e-4)
    assert_allclose([result["stderr"], result["p"]], [stderr, p], rtol=3e-4)


@pytest.mark.parametrize("n_covariates", [0, 3])
@pytest.mark.parametrize("has_gaps", [False, True])
def test_equals_statsmodels(backend, n_covariates, has_gaps):
    genotypes, y, covariates = study()
    cells, covariates = np.c_[genotypes, covariates[:, 0] + genotypes[:, 1] / 20 + 30], covariates[:, :n_covariates]
    cells[::7, ::3] += np.nan if has_gaps else 0.0
    result = fastlogit.screen(cells, y, covariates=covariates if n_covariates else None, backend=backend)
    assert list(result) == ["term", "coef", "stderr", "z", "p", "method", "statistic"]
    assert {*result["method"]} == {"ml"}
    assert_as(result, by_statsmodels(cells, y, covariates))


def test_the_statistic_ranks_candidates_whose_p_underflows(backend):
    y = np.arange(4000) % 2
    cells = np.column_stack([y ^ (np.arange(4000) < mistakes) for mistakes in (100, 400)])
    result = fastlogit.screen(cells, y, backend=backend)
    tests = [chi2_contingency(pd.crosstab(column, y), False, "log-likelihood") for column in cells.T]
    assert not result["p"].any()
    assert_allclose(result["statistic"], [test.statistic for test in tests], rtol=1e-8)


def test_firth_takes_over_where_a_candidate_separates(backend):
    genotypes, y, covariates = study(200, 3)
    hopeless = {
        "constant": np.ones(200),
        "aliased": 2 * covariates[:, 0],
        "missing": np.full(200, np.nan),
        "infinite": np.where(genotypes[:, 0], np.inf, 0),
        "one class": np.where(y, np.nan, genotypes[:, 1]),
    }
    cells = np.column_stack([genotypes, y * (np.arange(200) < 20), *hopeless.values()])
    with pytest.warns(fastlogit.FitWarning, match="5 candidates had no estimate.*x4, x5, x6"):
        result = fastlogit.screen(cells, y, covariates=covariates, backend=backend)
    assert result["method"] == ["ml", "ml", "ml", "firth", *hopeless] and np.isnan(result["p"][4:]).all()
    smaller, larger = (fastlogit.fit(X, y, firth=True) for X in (covariates, np.c_[covariates, cells[:, 3]]))
    expected = [larger.coef[-1], larger.table()["stderr"][-1], fastlogit.compare(smaller, larger).p]
    assert_allclose([result[name][3] for name in ("coef", "stderr", "p")], expected, rtol=1e-5)


def test_covariates_that_are_aliased_or_separated(backend):
    genotypes, y, covariates = study()
    is_rare, genotypes = (np.arange(500) < 30) & (y == 0), genotypes.astype(float)
    genotypes[::7, ::2] = np.nan
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = fastlogit.screen(
            genotypes, y, covariates=np.c_[covariates, covariates[:, 0], is_rare], backend=backend
        )
    assert [one.category for one in caught] == [fastlogit.CollinearityWarning, fastlogit.SeparationWarning]
    assert_as(result, by_statsmodels(genotypes[~is_rare], y[~is_rare], covariates[~is_rare]))


def test_every_kind_of_input(tmp_path):
    genotypes, y, covariates = study(count=4)
    expected = by_statsmodels(genotypes, y, covariates)
    table, others = pd.DataFrame(genotypes, columns=list("pqrs")), pd.DataFrame(covariates, columns=list("abc"))
    whole = pd.concat([table, others], axis=1).assign(y=y)
    whole.to_csv(tmp_path / "study.csv", index=False)
    for candidates, outcome, given in (
        (sp.csr_array(genotypes), y, covariates),
        (genotypes.tolist(), y.tolist(), others),
        (table, "y", others.assign(y=y)),
        (table.assign(y=y), "y", others),
        (table, "y ~ a + b + c", whole),
        (whole, "y", ["a", "b", "c"]),
        (whole, "y ~ a + b + c", None),
        (fastlogit.scan(tmp_path / "study.csv"), "y", ["a", "b", "c"]),
    ):
        result = fastlogit.screen(candidates, outcome, covariates=given)
        assert result["term"] in (list("pqrs"), ["x0", "x1", "x2", "x3"])
        assert_as(result, expected)


def test_a_column_with_no_values_is_missing_and_not_text():
    genotypes, y, _ = study()
    with pytest.warns(fastlogit.FitWarning, match="1 candidate had no estimate"):
        result = fastlogit.screen(pd.DataFrame({"p": genotypes[:, 0], "q": None}), y)
    assert result["method"] == ["ml", "missing"]


def test_masked_candidates_and_missing_covariates(backend):
    genotypes, y, covariates = study()
    covariates[:9, 1], mask = np.nan, np.arange(genotypes.size).reshape(500, -1) % 31 == 0
    with pytest.raises(ValueError, match="x1 has 9 missing"):
        fastlogit.screen(genotypes, y, covariates=covariates, backend=backend)
    result = fastlogit.screen(
        np.ma.array(genotypes, mask=mask), y, covariates=covariates, missing="drop", backend=backend
    )
    assert_as(result, by_statsmodels(np.where(mask, np.nan, genotypes)[9:], y[9:], covariates[9:]))


@pytest.mark.on_host
def test_a_memory_map_is_never_widened_and_threads_change_nothing(tmp_path, monkeypatch):
    genotypes, y, covariates = study(2000, 20)
    np.save(tmp_path / "genotypes.npy", np.tile(genotypes, 600))
    mapped = np.load(tmp_path / "genotypes.npy", mmap_mode="r")
    monkeypatch.delattr("fastlogit._many.screening._Base.test")
    first = fastlogit.screen(mapped, y, covariates=covariates, threads=2)
    tracemalloc.start()
    second = fastlogit.screen(mapped, y, covariates=covariates, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes / 2
    assert_array_equal(first["p"], second["p"])


def test_mistakes_are_named():
    genotypes, y, _ = study()
    for candidates, outcome, words in (
        (genotypes[1:], y, "y has 500 values, but candidates has 499 rows"),
        (genotypes, np.arange(500) % 3, "two classes"),
        (pd.DataFrame({"id": list("ab") * 250}), y, "column 'id' has categories"),
        (dd.from_pandas(pd.DataFrame(genotypes), npartitions=2), y, "compute"),
    ):
        with pytest.raises(ValueError, match=words):
            fastlogit.screen(candidates, outcome, backend="numba")


@pytest.mark.parametrize("shuffled", ["candidates", "y", "covariates"])
def test_rows_that_pandas_would_match_by_label_must_be_in_one_order(shuffled):
    genotypes, y, covariates = study()
    given = {"candidates": pd.DataFrame(genotypes), "y": pd.Series(y), "covariates": pd.Series(covariates[:, 0])}
    assert_as(fastlogit.screen(**given), by_statsmodels(genotypes, y, covariates[:, :1]))
    with pytest.raises(ValueError, match="the index of (y|covariates) differs from the index of candidates"):
        fastlogit.screen(**given | {shuffled: given[shuffled][::-1]})


@pytest.mark.parametrize("flags", [["--target", "y", "--covariate", "a"], ["--formula", "y ~ a"]])
def test_the_command(flags, tmp_path):
    genotypes, y, covariates = study(count=2)
    table = pd.DataFrame(genotypes, columns=["p", "q"]).assign(
        id=[f"row {row}" for row in range(500)], a=covariates[:, 0], y=y
    )
    table.to_csv(data := tmp_path / "study.csv", index=False)
    printed = CliRunner().invoke(cli, ["screen", str(data), "--ignore", "id", *flags], catch_exceptions=False).output
    assert_as(pd.read_csv(io.StringIO(printed)), by_statsmodels(genotypes, y, covariates[:, :1]))
