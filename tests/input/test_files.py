import csv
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
from fastlogit._input import csv_layout, formats, sources

CSV_LIMIT = csv.field_size_limit()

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
    monkeypatch.setattr(formats, "_SAMPLE", 1)
    monkeypatch.setattr(sources, "_MOST_HELD", 0)
    (tmp_path / "spill").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spill"))


def assert_same_model(ours, theirs):
    assert (ours.terms, ours.classes, ours.n_rows) == (theirs.terms, theirs.classes, theirs.n_rows)
    assert (ours.aliased, ours.separated, ours._fitted.record.notes) == (
        theirs.aliased,
        theirs.separated,
        theirs._fitted.record.notes,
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
    "a last line of spaces": CLEAN + "  \t \n",
    "quotes and a last line of spaces": FRAME.to_csv(index=False, quoting=1) + "  ",
    "mixed line ends": "".join(line + ("\n", "\r\n", "\r")[at % 3] for at, line in enumerate(CLEAN.splitlines())),
    "doubled carriage returns": CLEAN.replace("\n", "\r\r\n"),
    "padding around quotes": FRAME.to_csv(index=False, quoting=1).replace(",", " , "),
    "a trailing separator below the header": CLEAN.replace("\n", ",\n").replace("left,", "left"),
    "a late trailing separator": edited(300, lambda line: line + ",,"),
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
        (edited(300, lambda line: line + ",7"), "data.csv: line 301 has 6 fields where 5"),
        (edited(300, lambda line: line[:6]).replace("\n", "\r\n"), "line 301 has 2 fields where 5"),
        (edited(0, lambda line: '"' + line), "line 1 opens a quote"),
        (edited(3, lambda line: line.replace(",", ',"', 1)), "line 4 opens a quote"),
        (edited(399, lambda line: ',"'.join(line.rsplit(",", 1))), "line 400 opens a quote"),
        (edited(400, lambda line: ',"'.join(line.rsplit(",", 1))).rstrip(), "line 401 opens a quote"),
        (FRAME.to_csv(index=False, quoting=2).replace('"no"', '"no', 1), "opens a quote"),
        (FRAME.assign(age=["1", "old"] * 200).to_csv(index=False), "'age' has 'old'.*among numbers"),
        (edited(200, lambda line: ".a" + line[2:]), "'age' has '.a' in data row 200.*na_values"),
        (FRAME.assign(age=np.resize([".a", ".b", "1", ".a", "2"], 400)).to_csv(index=False), "'.a'.*na_values"),
        (FRAME.assign(key=["aB", "Ab", *map("k{}".format, range(398))]).to_csv(index=False), "ignore= if it is an id"),
        (FRAME.to_csv(index=False, header=False), "no header.*header=False"),
        (edited(1, lambda line: line.replace("Oslo", "oslo")), "both 'oslo' and 'Oslo'"),
        (edited(1, lambda line: line.replace("Oslo", "Oslo\0")), "both 'Oslo.x00' and 'Oslo'"),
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


@pytest.mark.parametrize("delimiter", [" ", "||", "§"])
def test_unusual_delimiters(tmp_path, in_small_parts, delimiter):
    frame = FRAME.assign(city=FRAME.city.replace("Oslo", f"Os{delimiter}lo"))
    text = frame.to_csv(index=False, sep="@", quoting=2).replace("@", delimiter) + " \n"
    assert_same_model(fit_text(tmp_path, text, delimiter=delimiter), fastlogit.fit(frame, "left"))


def test_cells_of_several_lines_and_inch_marks(tmp_path, in_small_parts):
    frame = FRAME.assign(city=FRAME.city.replace({"Oslo": "Old\r\nOslo,\n\nEast", "Bergen": "tall"}))
    text = frame.to_csv(index=False).replace("tall", "6'2\"")
    assert_same_model(fit_text(tmp_path, text), fastlogit.fit(frame.replace("tall", "6'2\""), "left"))


def test_a_long_cell_leaves_the_csv_modules_limit_alone(tmp_path):
    text = FRAME.assign(note=["long\n" * CSV_LIMIT, *[""] * 399]).to_csv(index=False).replace(',"', ', "')
    assert_same_model(fit_text(tmp_path, text, ignore="note"), fastlogit.fit(FRAME, "left"))
    assert csv.field_size_limit() == CSV_LIMIT < 1_000_000


def test_so_does_a_read_that_is_left_unfinished():
    rows = csv_layout.split("a,b\n1,2\n", ",")
    assert next(rows).cells == ["a", "b"] and csv.field_size_limit() == CSV_LIMIT


def test_a_typeset_minus_sign(tmp_path):
    frame = FRAME.assign(age=FRAME.age - 40)
    text = frame.to_csv(index=False).replace("-", "\N{MINUS SIGN}")
    assert_same_model(fit_text(tmp_path, text), fastlogit.fit(frame, "left"))


def test_rows_that_leave_off_empty_cells(tmp_path, in_small_parts):
    text = FRAME.assign(note=np.resize(["seen", "", ""], 400)).to_csv(index=False).replace(",\n", "\n")
    assert_same_model(fit_text(tmp_path, text, ignore="note"), fastlogit.fit(FRAME, "left"))


@pytest.mark.parametrize("encoding", [None, "utf-8"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda packed: packed.replace(b"Oslo", b"Olso", 1),
        lambda packed: packed.replace(b"Oslo", b"O,lo", 1),
        lambda packed: packed[:-3],
        lambda packed: packed[:-8],
        lambda packed: packed[:5000],
    ],
)
def test_a_damaged_gzip_is_refused(tmp_path, spoil, encoding):
    with pytest.raises(ValueError, match="corrupt or cut short"):
        fit_text(tmp_path, spoil(gzip.compress(CLEAN.encode(), 0)), "data.csv.gz", encoding=encoding)


def test_a_file_with_no_header(tmp_path, in_small_parts):
    FRAME.to_csv(tmp_path / "bare.csv", index=False, header=False)
    model = fastlogit.fit(fastlogit.scan(tmp_path / "bare.csv", header=False), "x4")
    assert_same_model(model, fastlogit.fit(FRAME.set_axis([f"x{place}" for place in range(5)], axis=1), "x4"))


@pytest.mark.parametrize("columns", [["age", "pay", "left"], ["city", "left"], ["city", "pay", "member", "left"]])
@pytest.mark.parametrize("outcome", [FRAME.left, Y])
def test_a_first_row_is_not_taken_for_a_header(tmp_path, columns, outcome):
    FRAME.assign(left=outcome)[columns].to_csv(tmp_path / "bare.csv", index=False, header=False)
    with pytest.raises(ValueError, match="no header"):
        fastlogit.fit(fastlogit.scan(tmp_path / "bare.csv"), str(outcome[0]))


@pytest.mark.parametrize("names, header", [("0 1 2", None), ("2019 2020 left", None), ("4.5 5.5 6.5", True)])
def test_headings_that_are_numbers(tmp_path, names, header):
    frame = FRAME[["age", "pay", "left"]].set_axis(names.split(), axis=1)
    frame.to_csv(tmp_path / "data.csv", index=False)
    files = fastlogit.scan(tmp_path / "data.csv", header=header)
    assert_same_model(*(fastlogit.fit(data, frame.columns[2]) for data in (files, frame)))


@pytest.mark.parametrize(
    "written, given, decimal",
    [
        ("-99.0", "-99", "."),
        ("-99", "-99.0", "."),
        ("-9.9E+01", -99, "."),
        ("-99,0", "-99", ","),
        ("-99.0", "-99", ","),
        ("-99", "-99,0", ","),
        ("-9,5", "-9.5", ","),
        (".a", ".A", ","),
    ],
)
def test_a_missing_code_goes_by_its_value(tmp_path, in_small_parts, written, given, decimal):
    holes = FRAME.copy()
    holes.loc[3, "pay"] = holes.loc[90, "city"] = holes.loc[200, "left"] = None
    holes.to_csv(tmp_path / "data.csv", index=False, sep=";", decimal=decimal, na_rep=written)
    files = fastlogit.scan(tmp_path / "data.csv", na_values=[given])
    assert_same_model(fastlogit.fit(files, "left", missing="drop"), fastlogit.fit(holes.dropna(), "left"))


def test_missing_codes_in_parquet(tmp_path):
    coded = FRAME.astype({"pay": "f4"}).assign(grade=np.resize([1, 2], 400))
    coded.loc[0, "age"], coded.loc[1, "pay"], coded.loc[2, "city"], coded.loc[3, "grade"] = -99, -9.9, "?", -99
    coded = coded.astype({"grade": "category", "city": pd.CategoricalDtype(["Tromsø", "?", "Oslo", "Bergen"])})
    coded.to_parquet(tmp_path / "data.parquet")
    files = fastlogit.scan(tmp_path, na_values=["-99", "-9.9", "?"])
    assert_same_model(fastlogit.fit(files, "left", missing="drop"), fastlogit.fit(coded[4:], "left"))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("role, column", [("cluster", "age"), ("cluster", "site"), ("sample_weight", "age")])
def test_a_listed_column_is_a_predictor_whatever_its_role(tmp_path, in_small_parts, suffix, role, column):
    frame = FRAME.assign(site=[f"s{row % 20}" for row in range(400)])[["pay", column, "left"]]
    getattr(frame, f"to_{suffix}")(tmp_path / f"data.{suffix}", index=False)
    files = fastlogit.scan(tmp_path / f"data.{suffix}", columns=["pay", column])
    with warnings.catch_warnings(action="ignore", category=fastlogit.FitWarning):
        model = fastlogit.fit(files, "left", **{role: column})
        assert_same_model(model, fastlogit.fit(frame, "left", **{role: frame[column]}))
    observations = frame[column].repeat(frame[column] if role == "sample_weight" else 1).value_counts()
    assert fastlogit.diagnose(model, files, "left", groups=column).repeated_subjects == sum(observations > 1)


@pytest.mark.parametrize(
    "settings, message",
    [({"columns": ["age", "left"]}, "'left' is the outcome"), ({"columns": "age", "ignore": "age"}, "'age' cannot")],
)
def test_a_listed_column_that_cannot_be_a_predictor(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        fit_text(tmp_path, CLEAN, **settings)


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


def test_numbered_headings_beside_an_index_in_a_file_named_in_capitals(tmp_path):
    X, y = naive.simulate(60, 2)
    pd.DataFrame(np.c_[X, y]).to_csv(tmp_path / "ROWS.CSV.GZ", compression="gzip")
    model = fastlogit.fit(fastlogit.scan(tmp_path / "ROWS.CSV.GZ", columns=["0", "1"]), "2")
    assert_allclose(model.coef, fastlogit.fit(X, y).coef)
