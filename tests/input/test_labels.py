"""Which labels are the same, and which must stay apart."""

import uuid
from decimal import Decimal

import naive
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fastlogit
from fastlogit._input.columns import match

X, Y = naive.simulate(120, 1)
ID = 10**17


@pytest.mark.parametrize(
    "label, known, place",
    [
        (str(ID + 1), [ID, ID + 1], 1),
        (str(ID + 2), [ID, ID + 1], -1),
        (ID + 1, [str(ID), str(ID + 1)], 1),
        (float(ID + 1), [ID, ID + 1], -1),  # it could be either
        (float(ID + 1), [5, ID + 1], 1),
        ("1e+17", [5, ID], 1),
        ("0.10000000000000001", [0.2, 0.1], 1),
        ("1.00000000000000000010", ["1.0000000000000000002", "1.0000000000000000001"], 1),
        ("1.0000000000000000001", [1, 2], -1),
        ("0.1", [0.5, float(np.float32(0.1))], 1),
        ("0.50000001", [0.5, 1.5], -1),
        ("5.00", [4, 5], 1),
        ("07", ["7", "8"], -1),
        ("1.10", ["1.1", "2"], -1),
        (7, ["07", "7"], 1),
        (7, ["07", "007"], -1),
        ("TRUE", [False, True], 1),
        (True, ["false", "true"], 1),
        ("b", [" a", " b"], 1),
        ("2020-01-01 01:00:00+01:00", ["2020-01-01T01:00", "2020-01-01"], 1),
        ("2020-01-01", ["2020-01-01 00:00:00.000000001", "2020-01-01 00:00:00"], 1),
        ("-1 days +23:00:00", ["1 days 23:00:00", "-1 days 23:00:00"], 1),
        ("2020-13-01", ["2020-01-13"], -1),
    ],
)
def test_a_label_matches_the_one_that_means_the_same(label, known, place):
    assert match([label], known) == [place]


@pytest.mark.parametrize("dtype, first", [("f8", ID), ("f4", 10**8)])
def test_ids_that_floats_have_merged_are_refused(dtype, first):
    table = pd.DataFrame({"x": X[:, 0], "y": Y, "shop": (first + 3 * (np.arange(120) % 12)).astype(dtype)})
    for formula, roles in (("y ~ x | shop", {}), ("y ~ x", {"cluster": "shop"})):
        with pytest.raises(ValueError, match="'shop'.* too many digits.*as text"):
            fastlogit.fit(table, formula, **roles)
    assert len(fastlogit.fit(table.assign(shop=np.resize([1e16, 1e18, 1e20], 120)), "y ~ C(shop)").terms) == 2


def test_spaces_around_labels_are_read_alike_in_a_table_and_its_file(tmp_path):
    table = pd.DataFrame({"job": np.resize(["clerk", " nurse", "nurse ", "caf\u00e9", "cafe\u0301"], 120)})
    table["y"] = np.where(Y, " yes", "no")
    table.to_csv(tmp_path / "data.csv", index=False)
    files = fastlogit.scan(tmp_path / "data.csv")
    ours, theirs = fastlogit.fit(table, "y"), fastlogit.fit(files, "y")
    assert ours.terms == theirs.terms == ("job[clerk]", "job[nurse]")
    assert ours.classes == ("no", " yes")  # so that a prediction equals the table's label
    assert_allclose(ours.odds(files), theirs.odds(table))
    assert fastlogit.evaluate(ours, files, "y").auc == fastlogit.evaluate(theirs, table, "y").auc
    assert fastlogit.fit(table, "y", reference={"job": " nurse"}, positive="no").terms[1] == "job[clerk]"
    assert fastlogit.fit(X, np.where(Y, np.resize(["yes", "yes "], 120), "no")).classes == ("no", "yes")


def test_durations_are_in_order_of_length():
    table = pd.DataFrame({"y": Y, "wait": pd.to_timedelta(np.resize([10, 2, 2.5], 120), "D")})
    assert fastlogit.fit(table, "y ~ C(wait)").terms == ("wait[2 days 12:00:00]", "wait[10 days 00:00:00]")


def test_objects_in_polars_can_be_labels():
    keys = pl.Series([uuid.UUID(int=row % 3) for row in range(120)], dtype=pl.Object)
    assert len(fastlogit.fit(pl.DataFrame({"y": Y, "key": keys}), "y ~ C(key)").terms) == 2


@pytest.mark.parametrize("convert", [lambda table: table, pl.from_pandas])
def test_long_decimals_are_numbers_where_they_are_not_labels(convert):
    long = [Decimal(f"{value:.25f}") for value in X[:, 0]]
    assert_allclose(fastlogit.fit(convert(pd.DataFrame({"x": long})), Y).coef, fastlogit.fit(X, Y).coef)
    assert_allclose(fastlogit.fit(X, Y, offset=long).coef, fastlogit.fit(X, Y).coef - 1)
