import gzip
import tempfile
import warnings

import naive
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fastlogit
from fastlogit._data import formats, sources

X, Y = naive.simulate(400, 2)
FRAME = pd.DataFrame(
    {
        "age": np.round(40 + 10 * X[:, 0]).astype(int),
        "city": np.resize(["Oslo", "Tromsø", "Bergen"], 400),
        "pay": np.round(3000 + 500 * X[:, 1], 2),
        "member": np.arange(400) % 7 < 3,
        "left": np.where(Y, "yes", "no"),
    }
)
CLEAN = FRAME.to_csv(index=False)


@pytest.fixture
def in_small_parts(monkeypatch, tmp_path):
    monkeypatch.setattr(formats, "CELLS", 350)
    monkeypatch.setattr(sources, "_MOST_HELD", 0)
    (tmp_path / "spill").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spill"))


def assert_same_model(ours, theirs):
    assert (ours.terms, ours.classes, ours.n_rows) == (theirs.terms, theirs.classes, theirs.n_rows)
    assert (ours.aliased, ours.separated, ours._record.notes) == (
        theirs.aliased,
        theirs.separated,
        theirs._record.notes,
    )
    for column in ("coef", "stderr"):
        assert_allclose(ours.table()[column], theirs.table()[column], rtol=1e-6, atol=1e-9)


def fit_text(tmp_path, text, name="data.csv", **settings):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return fastlogit.fit(fastlogit.scan(tmp_path / name, **settings), "left")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"covariance": "HC3", "sample_weight": "w"},
        {"cluster": "w", "offset": "age"},
        {"firth": True},
        {"alpha": 0.01, "l1_ratio": 0.5, "standardize": True},
        {"solver": "gd", "max_epochs": 5, "tol": 0},
    ],
)
def test_files_give_the_model_of_the_whole(tmp_path, in_small_parts, suffix, options, backend):
    frame = FRAME.assign(months=FRAME.age * 12 + 1, w=np.arange(400) % 25).sort_values("city")
    frame.loc[frame.index[-4:], ["city", "left"]] = "Vardø", "no"
    frame.loc[frame.index[:70], "pay"] = np.nan
    frame = frame.drop(columns="months") if "offset" in options else frame
    for number, start in enumerate([0, 150, 300, 450]):
        piece = frame[start : start + 150].iloc[:, :: -1 if number else 1]
        piece.to_csv(tmp_path / f"{number}.csv", index=False)
        piece.to_parquet(tmp_path / f"{number}.parquet")
    files = fastlogit.scan(tmp_path / f"*.{suffix}")
    with warnings.catch_warnings(action="ignore", category=fastlogit.FitWarning):
        ours, theirs = (
            fastlogit.fit(data, "left", missing="drop", backend=backend, **options) for data in (files, frame)
        )
    assert_same_model(ours, theirs)
    assert_allclose(ours.odds(files, missing="nan"), ours.odds(frame, missing="nan"))
    assert not list((tmp_path / "spill").iterdir())


def test_parquet_keeps_its_category_order(tmp_path, in_small_parts):
    frame = FRAME.assign(city=pd.Categorical(FRAME.city, ["Tromsø", "Oslo", "Bergen"]))
    frame.to_parquet(tmp_path / "data.parquet", row_group_size=100)
    assert_same_model(fastlogit.fit(fastlogit.scan(tmp_path), "left"), fastlogit.fit(frame, "left"))


def edited(line, change):
    lines = CLEAN.split("\n")
    lines[line] = change(lines[line])
    return "\n".join(lines)


SAVED_BY_PEOPLE = {
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Staff report\n\n" + CLEAN,
    "padded title": "Staff report,,,,\n,,,,\n" + CLEAN,
    "title and semicolons": "Staff, by city\n" + FRAME.to_csv(index=False, sep=";", decimal=","),
    "empty rows": edited(9, lambda line: f"\n,,,,\n{line}") + "\n\n",
    "a line of spaces": edited(9, lambda line: f"  \n{line}"),
    "padding": CLEAN.replace(",", " , "),
    "capitals": CLEAN.replace("left", "LEFT").replace("True", "TRUE"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "signs": edited(3, lambda line: "+" + line),
}


@pytest.mark.parametrize("form", SAVED_BY_PEOPLE)
def test_forms_that_give_the_clean_model(tmp_path, in_small_parts, form):
    assert_same_model(fit_text(tmp_path, SAVED_BY_PEOPLE[form]), fastlogit.fit(FRAME, "left"))


def test_compression_encodings_and_odd_names(tmp_path):
    expected = fastlogit.fit(FRAME, "left")
    assert_same_model(fit_text(tmp_path, gzip.compress(CLEAN.encode()), "data.csv.gz"), expected)
    assert_same_model(fit_text(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252"), expected)
    assert_same_model(fit_text(tmp_path, CLEAN.encode("utf-16"), encoding="utf-16"), expected)
    assert_same_model(fit_text(tmp_path, CLEAN, "it's [d]ata.csv"), expected)
    hostile = 'x"); DROP TABLE t; --'
    assert fit_text(tmp_path, FRAME.rename(columns={"age": hostile}).to_csv(index=False)).terms[0] == hostile


@pytest.mark.parametrize(
    "text, message",
    [
        (edited(390, lambda line: "old" + line[2:]), "data.csv: column 'age' has 'old' in data row 390"),
        (FRAME.assign(age=["old"] * 100 + [1, 2] * 150).to_csv(index=False), "'age' has 'old' among numbers"),
        (edited(5, lambda line: "N/A" + line[2:]), "age has 1 missing"),
        (edited(5, lambda line: line.rsplit(",", 2)[0]), "member has 1 missing"),
        (edited(300, lambda line: line + ",7"), "data.csv"),
        (edited(1, lambda line: line.replace("Oslo", "oslo")), "both 'oslo' and 'Oslo'"),
        (FRAME.assign(pay=FRAME.pay.map("{:,.0f}".format)).to_csv(index=False), "'pay' has '.,...'.*decimal"),
        (FRAME.assign(pay=FRAME.age.map("${}".format)).to_csv(index=False), "not a plain number"),
        (FRAME.assign(day="31/01/2024").to_csv(index=False), "'day' holds dates"),
        (FRAME.to_csv(index=False, decimal=","), "'pay' has .*give decimal"),
        (
            FRAME.assign(pay=FRAME.pay.map("{:,.0f}".format).str.replace(",", ".")).to_csv(index=False, sep=";"),
            "thousands",
        ),
        (b"PK\x03\x04 and so on", "workbook"),
        (FRAME.to_csv(), "column 1 has no heading"),
        (CLEAN.replace("pay", "age"), "duplicate column names: 'age'"),
        (CLEAN.replace("left", "gone"), "no column 'left'"),
        (CLEAN.encode("latin-1"), "not UTF-8"),
        (b"PAR1 and then nothing", "cannot be read"),
        (CLEAN.split("\n")[0], "no rows"),
        ("", "empty"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_forms_that_are_refused_by_name(tmp_path, in_small_parts, text, message):
    with pytest.raises(ValueError, match=message):
        fit_text(tmp_path, text)


def test_quotes_are_only_double_and_may_come_late(tmp_path):
    frame = pd.concat([FRAME] * 60, ignore_index=True)
    frame.loc[10:50, "city"], frame.loc[300:340, "city"] = "'s-Hertogenbosch", "Martins'"
    frame.loc[23_000:, "city"] = 'The "big", old one'
    assert_same_model(fit_text(tmp_path, frame.to_csv(index=False)), fastlogit.fit(frame, "left"))


def test_levels_that_look_missing_or_numeric(tmp_path, in_small_parts):
    frame = FRAME.assign(
        pain=["None"] * 200 + ["None", "Mild"] * 100, picks=np.resize(["1,2", "none", "other", "all"], 400)
    )
    assert_same_model(fit_text(tmp_path, frame.to_csv(index=False)), fastlogit.fit(frame, "left"))
    regions = FRAME.assign(city=FRAME.city.replace("Oslo", "NA"))
    assert_same_model(fit_text(tmp_path, regions.to_csv(index=False), na_values=[]), fastlogit.fit(regions, "left"))
    with pytest.raises(ValueError, match="age has"):
        fit_text(tmp_path, CLEAN, na_values=["40"])


def test_declared_codes_match_numbers(tmp_path, in_small_parts):
    frame = FRAME.assign(city=np.resize([10.0, 2.0, 1.0], 400), left=Y)
    model = fit_text(tmp_path, frame.to_csv(index=False), categorical=["city", "left"])
    assert model.terms[1:3] == ("city[2]", "city[10]")
    assert dict(fastlogit.evaluate(model, frame, "left")) == dict(
        fastlogit.evaluate(model, fastlogit.scan(tmp_path / "data.csv"), "left")
    )


def test_parquet_as_other_tools_write_it(tmp_path):
    expected = fastlogit.fit(FRAME[["age", "pay", "member", "left", "city"]], "left")
    FRAME.rename_axis("id").iloc[np.r_[1:400, 0]].to_parquet(tmp_path / "hive", partition_cols=["city"])
    (tmp_path / "hive/_temporary").mkdir()
    FRAME.to_parquet(tmp_path / "hive/_temporary/half.parquet")
    assert_same_model(fastlogit.fit(fastlogit.scan(tmp_path / "hive"), "left"), expected)
    polars = pl.from_pandas(FRAME).sort("left", descending=True).cast({"left": pl.Categorical, "city": pl.Categorical})
    polars.write_parquet(tmp_path / "polars.parquet")
    assert_same_model(fastlogit.fit(fastlogit.scan(tmp_path / "polars.parquet"), "left"), fastlogit.fit(FRAME, "left"))


def test_parquet_with_a_stray_word_or_another_type(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    FRAME.assign(age="old").to_parquet(tmp_path / "b.parquet")
    with pytest.raises(ValueError, match="b.parquet: column 'age'"):
        fastlogit.fit(fastlogit.scan(tmp_path), "left")
    FRAME.assign(age=["unknown", *"123" * 133]).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(ValueError, match="'unknown' among numbers"):
        fastlogit.fit(fastlogit.scan(tmp_path / "b.parquet"), "left")


def test_choosing_columns(tmp_path, in_small_parts):
    text = FRAME.assign(day="2024-01-31", floor=np.resize(["1", "2", "3+"], 400)).to_csv(index=False)
    model = fit_text(tmp_path, text, ignore=["day", "city"], categorical=["floor"])
    assert model.terms == ("age", "pay", "member", "floor[2]", "floor[3+]")
    assert fit_text(tmp_path, text, columns=["pay"]).terms == ("pay",)


def test_files_that_disagree_or_change(tmp_path, monkeypatch):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME.drop(columns="pay").to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(ValueError, match="b.csv.*disagree on columns: 'pay'"):
        fastlogit.fit(fastlogit.scan(tmp_path), "left")

    class Meddler(fastlogit.backends.load("numpy")):
        def evaluate(self, *arguments):
            (tmp_path / "a.csv").write_text("changed")
            return super().evaluate(*arguments)

    monkeypatch.setitem(fastlogit.backends._factories, "meddler", lambda: Meddler)
    with pytest.raises(ValueError, match="a.csv changed"):
        fastlogit.fit(fastlogit.scan(tmp_path / "a.csv"), "left", backend="meddler")


def test_what_cannot_be_scanned(tmp_path):
    with pytest.raises(ValueError, match="no file matches s3://"):
        fastlogit.scan("s3://bucket/data.parquet")
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match="sample_weight must be the name of a column"):
        fastlogit.fit(fastlogit.scan(tmp_path), "left", sample_weight=Y)
    with pytest.raises(ValueError, match="cross_validate"):
        fastlogit.cross_validate(fastlogit.scan(tmp_path), "left")
