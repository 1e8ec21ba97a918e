"""Arrow's types and dictionaries, in every container that holds them."""

import uuid
from decimal import Decimal

import naive
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import fastlogit

X, Y = naive.simulate(120, 1)
# The labels first appear in the opposite of their sorted order.
FRAME = pd.DataFrame(
    {"y": np.where(Y, "sold", "kept"), "x": X[:, 0], "shop": np.resize(["west", "north", "east"], 120)}
)
FRAME = FRAME.sort_values(["y", "shop"], ascending=False, ignore_index=True)


def via_parquet(table, folder, **options):
    pq.write_table(table, folder / "data.parquet", row_group_size=50, **options)
    return fastlogit.scan(folder / "data.parquet")


def via_polars_parquet(table, folder):
    pl.from_arrow(table).write_parquet(folder / "data.parquet")
    return fastlogit.scan(folder / "data.parquet")


def in_pandas(table, _=None):
    return table.to_pandas(types_mapper=pd.ArrowDtype)


CONTAINERS = {
    "table": lambda table, _: table,
    "pandas": in_pandas,
    "pandas and back": lambda table, _: pa.Table.from_pandas(in_pandas(table)),
    "polars": lambda table, _: pl.from_arrow(table),
    "polars and back": lambda table, _: pa.table(pl.from_arrow(table)),
    "parquet": via_parquet,
    "polars' parquet": via_polars_parquet,
}


def assert_same_model(ours, theirs):
    assert (ours.terms, ours.classes) == (theirs.terms, theirs.classes)
    assert_allclose(ours.coef, theirs.coef, rtol=1e-6)


@pytest.mark.parametrize("container", CONTAINERS)
def test_an_unordered_dictionary_decides_neither_event_nor_reference(tmp_path, container):
    table = pa.table({name: pa.array(FRAME[name]).dictionary_encode() for name in ("y", "shop")} | {"x": FRAME.x})
    expected = fastlogit.fit(FRAME[["y", "shop", "x"]], "y")
    assert_same_model(fastlogit.fit(CONTAINERS[container](table, tmp_path), "y"), expected)


def test_a_dictionary_given_as_the_outcome():
    coded = pa.array(FRAME.y).dictionary_encode()
    ordered = pa.DictionaryArray.from_arrays(coded.indices, coded.dictionary, ordered=True)
    assert fastlogit.fit(X, coded).classes == ("kept", "sold")
    assert fastlogit.fit(X, ordered).classes == ("sold", "kept")


@pytest.mark.parametrize("container", ["table", "pandas", "parquet"])
def test_a_dictionary_of_integers_is_a_factor(tmp_path, container):
    table = pa.table({"size": pa.array([10, 9, 2] * 40).dictionary_encode(), "y": pa.array(1 - Y).dictionary_encode()})
    model = fastlogit.fit(CONTAINERS[container](table, tmp_path), "y")
    assert (model.terms, model.classes) == (("size[9]", "size[10]"), (0, 1))


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("levels", [[2, 9, 10], [0.5, 1.5, 2.5], [False, True], [*pd.date_range("2020", periods=2)]])
def test_pandas_categories_survive_parquet(tmp_path, ordered, levels):
    frame = FRAME.assign(
        y=pd.Categorical(FRAME.y, ["sold", "kept"], ordered),
        shop=pd.Categorical(FRAME.shop, ["north", "unused", "west", "east"], ordered),
        size=pd.Categorical(np.resize(levels[::-1], 120), levels, ordered),
    )
    files = via_parquet(pa.Table.from_pandas(frame), tmp_path)
    for data in (files, pq.read_table(tmp_path / "data.parquet")):
        assert_same_model(model := fastlogit.fit(data, "y"), fastlogit.fit(frame, "y"))
        assert_allclose(model.odds(data), model.odds(frame))


def test_categories_that_the_file_does_not_list_are_sorted(tmp_path):
    table = pa.Table.from_pandas(FRAME.astype({"y": "category", "shop": "category"}))
    assert_same_model(fastlogit.fit(via_parquet(table, tmp_path, use_dictionary=False), "y"), fastlogit.fit(FRAME, "y"))


WORDS, COUNTS = pa.array(["b", "a", "a", "c"] * 30), pa.array([3, 1, 1, 2] * 30)


@pytest.mark.parametrize("container", ["table", "pandas"])
@pytest.mark.parametrize(
    "values, plain",
    [
        (WORDS.cast(pa.string_view()), WORDS),
        (WORDS.cast(pa.binary()), WORDS),
        (WORDS.cast(pa.binary_view()), WORDS),
        (pc.run_end_encode(WORDS), WORDS),
        (pc.run_end_encode(COUNTS), COUNTS),
        (pa.array(COUNTS.to_numpy().astype("f2")), COUNTS),
        (pa.array(map(Decimal, COUNTS.to_pylist()), pa.decimal256(9, 2)), COUNTS),
    ],
    ids=lambda values: str(values.type),
)
def test_other_layouts_of_numbers_and_text(values, plain, container):
    table = pa.table({"v": values})
    table = table if container == "table" else pd.DataFrame({"v": pd.arrays.ArrowExtensionArray(values)})
    assert_same_model(fastlogit.fit(table, Y), fastlogit.fit(pa.table({"v": plain}), Y))


@pytest.mark.parametrize(
    "values, cause",
    [
        (pa.array([uuid.UUID(int=255 - row).bytes for row in range(120)], pa.binary(16)), "bytes that are not"),
        (pa.array([b"\xff", b"a"] * 60), "bytes that are not UTF-8"),
        (pa.array([[("k", 1)]] * 120, pa.map_(pa.string(), pa.int8())), "(lists, records|map<)"),
        (pa.array([[1]] * 120), "lists, records"),
        (pa.array(pd.interval_range(0, 120)), "Arrow type extension<pandas.interval"),
        (pa.array([1] * 120, pa.time32("s")), "dates or times"),
    ],
)
def test_types_that_are_no_predictors(tmp_path, values, cause):
    table = pa.table({"v": values, "x": X[:, 0], "y": Y})
    with pytest.raises(ValueError, match=f"column 'v' .*{cause}.*or drop it"):
        fastlogit.fit(table, "y")
    with pytest.raises(ValueError, match=f"column 'v' .*{cause}.*leave it out with ignore="):
        fastlogit.fit(via_parquet(table, tmp_path), "y")
    assert fastlogit.fit(fastlogit.scan(tmp_path, ignore="v"), "y").terms == ("x",)
