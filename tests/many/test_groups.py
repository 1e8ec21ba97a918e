"""`fit_groups` against `fit` on each group's rows."""

import pickle
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import fastlogit
import fastlogit._many.groups
from fastlogit._cli.commands import cli

pytestmark = pytest.mark.filterwarnings("ignore:.* groups have a note")


def shops(n_rows=900, n_groups=12, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": random.standard_normal(n_rows), "kind": random.choice(list("abc"), n_rows)})
    frame["year"], frame["count"] = 2000 + random.random(n_rows), random.integers(4, size=n_rows)
    frame["shop"] = [f"shop {number}" for number in random.integers(n_groups, size=n_rows)]
    return frame.assign(y=np.where(random.logistic(size=n_rows) < frame.x, "yes", "no"))


def awkward():
    frame = shops()
    frame.loc[frame.shop == "shop 1", "y"] = np.where(frame.x > 0, "yes", "no")[frame.shop == "shop 1"]
    frame.loc[frame.shop == "shop 2", "year"] = 2000.1
    frame.loc[frame.shop == "shop 3", "y"] = "no"
    frame.loc[(frame.shop == "shop 4") & (frame.kind == "a"), "kind"] = "b"
    return frame


def assert_each_equals_fit(frame, y, backend, **options):
    groups = fastlogit.fit_groups(frame, y, by="shop", backend=backend, **options)
    table = pd.DataFrame(groups.table())
    assert table.group.unique().tolist() == sorted(frame.shop.unique())
    for key, rows in frame.groupby("shop"):
        with warnings.catch_warnings(action="ignore"):
            try:
                theirs = fastlogit.fit(rows.drop(columns="shop"), y, backend="numpy", **options)
            except ValueError:
                assert key not in groups and table[table.group == key].coef.isna().all() and groups.notes[key]
                continue
        ours, expected = groups[key], pd.DataFrame(theirs.table())
        for found in (pd.DataFrame(ours.table()), table[table.group == key].drop(columns=["group", "note"])):
            pd.testing.assert_frame_equal(
                found.reset_index(drop=True), expected, rtol=2e-5, atol=1e-7, check_dtype=False
            )
        for name in ("terms", "classes", "n_rows", "aliased", "separated", "record"):
            assert getattr(ours._fitted, name) == getattr(theirs._fitted, name), name
        assert_allclose([ours.loglik, ours.null_loglik], [theirs.loglik, theirs.null_loglik], atol=1e-8)
    return groups


@pytest.mark.parametrize(
    "y, options",
    [
        ("y", {}),
        ("y ~ x * kind + log(year)", {"reference": {"kind": "b"}, "positive": "no"}),
        ("y ~ x + kind", {"sample_weight": "count", "covariance": None}),
        ("y ~ ns(x, 2)", {}),
        ("y ~ x", {"offset": "count", "covariance": "HC1"}),
        ("y ~ x + kind", {"alpha": 0.1}),
        ("y ~ x", {"firth": True}),
        ("kind ~ x", {"family": "multinomial"}),
    ],
    ids=str,
)
def test_each_group_equals_its_own_fit(backend, y, options):
    assert_each_equals_fit(awkward(), y, backend, **options)


@pytest.mark.parametrize("seed", range(6))
def test_tiny_groups(seed):
    assert_each_equals_fit(shops(300, 25, seed), "y ~ x + count", "numba")


def test_trials(backend):
    frame = shops().assign(y=lambda t: np.minimum(t["count"], (t.x > 0) + t.index % 2))
    assert_each_equals_fit(frame, "y ~ x", backend, trials="count")


@pytest.mark.parametrize("missing", ["drop", "indicate"])
def test_missing_values(backend, missing):
    frame = shops()
    frame.loc[::11, "x"] = frame.loc[frame.shop == "shop 5", "year"] = np.nan
    assert_each_equals_fit(frame, "y ~ x + year", backend, missing=missing)
    with pytest.raises(ValueError, match="x has 82 missing"):
        fastlogit.fit_groups(frame, "y", by="shop", backend=backend)


def test_one_warning_counts_the_notes(backend):
    with pytest.warns(fastlogit.FitWarning) as caught:
        groups = fastlogit.fit_groups(awkward(), "y", by="shop", backend=backend)
    assert len(caught) == 1 and str(caught[0].message).startswith(
        "4 of the 12 groups have a note: 1 separated, 1 aliased, 1 with one class, 1 with another reference."
    )
    assert groups.notes["shop 2"] == "aliased: year" and groups.notes["shop 1"].startswith("separated: ")
    with pytest.raises(KeyError, match="one class: every outcome is 'no'"):
        groups["shop 3"]
    assert len(groups) == 11 and {*pd.DataFrame(groups.table()).query("note != ''").group} == groups.notes.keys()


def survey(n_rows=600):
    """Region "east" is absent from one of the two units of stratum 0, and from all of stratum 1."""
    frame = shops(n_rows).assign(stratum=np.arange(n_rows) % 12, unit=np.arange(n_rows) // 12 % 2)
    is_absent = (frame.stratum == 1) | ((frame.stratum == 0) & (frame.unit == 0))
    frame["region"] = np.where((frame.kind != "a") & ~is_absent, "east", "west")
    return frame.assign(y=1 * (frame.y == "yes"), weight=100.0 * frame["count"])


def linearised_errors(frame, weight, units):
    """Binder's, of y ~ x, from the total score of every sampled unit."""
    X = sm.add_constant(frame.x).to_numpy()
    p = sm.GLM(frame.y, X, sm.families.Binomial(), var_weights=weight).fit(tol=1e-12).fittedvalues
    totals = pd.DataFrame(X * (weight * (frame.y - p)).to_numpy()[:, None]).groupby(units).sum()
    meat = sum(len(own) * own.cov().to_numpy() for _, own in totals.groupby(level=0))
    bread = np.linalg.inv(X.T @ (X * (weight * p * (1 - p)).to_numpy()[:, None]))
    return np.sqrt(np.diag(bread @ meat @ bread))


@pytest.mark.parametrize("design", [{}, {"strata": "stratum"}, {"strata": "stratum", "cluster": "unit"}], ids=str)
def test_a_group_of_a_survey_is_a_subpopulation(design):
    frame = survey()
    frame.loc[::17, "region"] = None  # in no group, but sampled all the same
    groups = fastlogit.fit_groups(frame, "y ~ x", by="region", survey_weight="weight", missing="drop", **design)
    units = [frame.stratum * ("strata" in design), frame.unit if "cluster" in design else frame.index]
    for region in ("east", "west"):
        expected = linearised_errors(frame, frame.weight * (frame.region == region), units)
        assert_allclose(groups[region].table()["stderr"], expected, rtol=1e-6)


def test_a_fraction_in_one_group_makes_survey_weights_of_all(backend):
    frame = survey().assign(weight=lambda t: np.where(t.region == "east", 100, 100.5))
    ours, theirs = (
        fastlogit.fit_groups(frame, "y ~ x", by="region", backend=backend, **{role: "weight"}).table()["stderr"]
        for role in ("sample_weight", "survey_weight")
    )
    assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    "y, options, note",
    [
        ("y ~ x + kind", {}, "kind is measured against 'b', as the group has no 'a'"),
        ("y ~ x + kind", {"alpha": 0.01}, "kind is measured against 'b', as the group has no 'a'"),
        ("y ~ x + x:kind", {}, "kind is measured against 'b', as the group has no 'a'"),
        ("y ~ x + C(code) + code:x", {}, "code is measured against 2, as the group has no 1"),
        ("y ~ x + falling", {"missing": "drop"}, None),
        ("kind ~ x", {"family": "multinomial"}, "the outcome is measured against 'b', as the group has no 'a'"),
        ("kind ~ x", {"family": "multinomial", "reference": {"kind": "c"}}, None),
        ("y ~ x + kind", {"reference": {"kind": "b"}}, None),
        ("y ~ 0 + kind + x", {}, None),
    ],
    ids=str,
)
def test_a_group_that_lacks_the_reference_has_a_note(backend, y, options, note):
    frame = shops(n_groups=3).query("shop != 'shop 0' or kind != 'a'")
    frame["code"], frame["falling"] = frame.kind.map({"a": 1, "b": 2, "c": 3}), pd.Categorical(frame.kind, list("zcba"))
    groups = fastlogit.fit_groups(frame, y, by="shop", backend=backend, **options)
    assert groups.notes == ({"shop 0": f"another reference: {note}"} if note else {})


def test_a_group_with_another_event_has_a_note(backend):
    frame = shops(n_groups=3)
    frame.loc[frame.shop == "shop 0", "y"] = frame.y.replace("no", "zero")
    notes = fastlogit.fit_groups(frame, "y ~ x", by="shop", backend=backend).notes
    assert list(notes) == ["shop 0"] and "the event is 'zero' against 'yes'" in notes["shop 0"]
    assert len(fastlogit.fit_groups(frame.query("shop != 'shop 2'"), "y ~ x", by="shop", backend=backend).notes) == 2


def test_a_group_is_handed_only_its_own_levels(monkeypatch):
    frame, prepare, widths = shops(n_groups=3), fastlogit._many.groups.prepare, []

    def counting(rows, *arguments):
        widths.extend(len(column.levels) for column in (rows.predictors["till"], rows.roles["cluster"]))
        return prepare(rows, *arguments)

    monkeypatch.setattr("fastlogit._many.groups.prepare", counting)
    frame["till"], frame["day"] = frame.shop + frame.kind, frame.shop + (frame.index % 30).astype(str)
    fastlogit.fit_groups(frame, "y ~ x + till", by="shop", cluster="day")
    assert widths == [3, 30] * 3


@pytest.mark.on_host
def test_regular_groups_never_reach_the_general_solver(monkeypatch, tmp_path):
    monkeypatch.delattr("fastlogit._many.groups.fit_prepared")
    frame = shops(90_000, 400)
    one, two = (fastlogit.fit_groups(frame, "y", by="shop", threads=threads) for threads in (1, 2))
    assert_array_equal(one.table()["stderr"], two.table()["stderr"])
    one["shop 7"].save(tmp_path / "model.json")
    twins = fastlogit.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(two))["shop 7"]
    assert_array_equal(*(twin.predict_proba(frame[:9]) for twin in twins))


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
def test_matrices(backend, container):
    frame = shops()
    groups = fastlogit.fit_groups(
        container(frame[["x", "year"]].to_numpy()), frame.y, by=frame.shop.tolist(), backend=backend
    )
    assert_allclose(
        groups.table()["coef"], fastlogit.fit_groups(frame, "y ~ x + year", by="shop").table()["coef"], rtol=1e-6
    )


@pytest.mark.parametrize("source", ["files", "dask"])
def test_groups_may_span_parts(source, tmp_path):
    frame = shops().sort_values("kind")
    for number in range(3):
        frame[300 * number :][:300].to_csv(tmp_path / f"{number}.csv", index=False)
    given = fastlogit.scan(tmp_path) if source == "files" else dd.from_pandas(frame, npartitions=3, sort=False)
    ours, theirs = (pd.DataFrame(fastlogit.fit_groups(X, "y", by="shop").table()) for X in (given, frame))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-6)


def test_several_columns_and_declared_order():
    frame = shops(n_groups=2).astype({"kind": pd.CategoricalDtype(list("cab"))})
    groups = fastlogit.fit_groups(frame, "y ~ x", by=["kind", "shop"])
    assert list(groups) == [(kind, f"shop {number}") for kind in "cab" for number in (0, 1)]
    assert_allclose(
        groups["a", "shop 1"].coef, fastlogit.fit(frame.query("kind == 'a' and shop == 'shop 1'"), "y ~ x").coef
    )


def test_an_infinite_value_stops_only_its_own_group(backend):
    frame = shops(n_groups=3)
    frame.loc[frame.index[frame.shop == "shop 1"][0], "x"] = np.inf
    with pytest.warns(fastlogit.FitWarning, match="1 of the 3 groups"):
        groups = fastlogit.fit_groups(frame, "y ~ x", by="shop", backend=backend)
    assert list(groups) == ["shop 0", "shop 2"] and "x has 1 infinite value" in groups.notes["shop 1"]


def test_dates_are_labels_however_they_come():
    frame = shops(n_groups=2)
    frame["day"] = pd.to_datetime(frame.shop.map({"shop 0": "2020-02-01", "shop 1": "2020-11-01"}))
    expected = fastlogit.fit_groups(frame, "y ~ x", by="shop").table()["coef"]
    for by in ("day", frame.day, frame.day.to_numpy(), frame.day.dt.date, frame.day.dt.date.tolist()):
        groups = fastlogit.fit_groups(frame, "y ~ x", by=by)
        assert list(groups) == ["2020-02-01", "2020-11-01"]
        assert_allclose(groups.table()["coef"], expected)
    for formula in ("y ~ x + C(day)", "y ~ x | day"):
        for table in (frame, frame.assign(day=frame.day.dt.date)):
            plain = fastlogit.fit(table, formula, bias_correction=False)
            assert_allclose(plain.coef[0], fastlogit.fit(frame, "y ~ x + shop").coef[0], 1e-6)
    with pytest.raises(ValueError, match="'day' holds dates"):
        fastlogit.fit(frame, "y ~ x + day")


def test_mistakes_are_named():
    frame = shops()
    for options, words in (
        ({"by": "shp"}, "by='shp' is not a column"),
        ({"by": ["shop"] * 9}, "by takes up to 8 columns"),
        ({"by": None}, "by is required"),
        ({"by": frame.shop.where(frame.index > 1)}, "by has 2 missing"),
        ({"by": "shop", "reference": {"kind": "z"}}, "no group could be fitted.*'z'"),
        ({"by": "shop", "backend": "nope"}, "backend='nope' is unknown"),
    ):
        with pytest.raises(ValueError, match=words):
            fastlogit.fit_groups(frame, "y ~ x + kind", **options)


def test_the_command(tmp_path):
    (frame := shops(n_groups=2)).to_csv(data := tmp_path / "shops.csv", index=False)
    flags = ["--formula", "y ~ x", "--by", "shop", "--by", "kind", "--output", str(tmp_path / "table.csv")]
    assert not CliRunner().invoke(cli, ["fit", str(data), *flags], catch_exceptions=False).output
    table = pd.read_csv(tmp_path / "table.csv")
    assert table.group[0] == "shop 0 / a"
    assert_allclose(table.coef, fastlogit.fit_groups(frame, "y ~ x", by=["shop", "kind"]).table()["coef"])
