"""Which files are read and how, and that no row or file is lost on the way."""

import bz2
import gzip
import io
import lzma
import subprocess
import sys
import zipfile

import naive
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import fastlogit
from fastlogit._cli import main
from fastlogit._input import formats

X, Y = naive.simulate(240, 2)
FRAME = pd.DataFrame({"dose": X[:, 0].round(3), "site": np.resize(["north", "far east", "west"], 240), "died": Y})
PLAIN = FRAME.replace("far east", "east")
CSV = FRAME.to_csv(index=False).encode()


@pytest.fixture(autouse=True)
def in_small_parts(monkeypatch):
    monkeypatch.setattr(formats, "CELLS", 350)
    monkeypatch.setattr(formats, "_SAMPLE", 1)


def written(folder, content, name="data.csv", **settings):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return fastlogit.scan(folder / name, **settings)


def assert_same_fit(files, table, y="died", **options):
    ours, theirs = (fastlogit.fit(data, y, **options) for data in (files, table))
    assert (ours.terms, ours.classes, ours.n_rows) == (theirs.terms, theirs.classes, theirs.n_rows)
    assert ours._fitted.record.dropped == theirs._fitted.record.dropped
    assert_allclose(ours.coef, theirs.coef, rtol=1e-6)


# Rows of empty cells

GAPS = FRAME.astype({"died": "Int64"}).mask(pd.Series(FRAME.index.isin([0, 5, 6, 130, 239])), axis=0)
WRITERS = {
    "pandas": lambda table: table.to_csv(index=False),
    "tabs": lambda table: table.to_csv(index=False, sep="\t", lineterminator="\r\n"),
    "doubled returns": lambda table: table.to_csv(index=False, lineterminator="\r\r\n"),
    "padded quotes": lambda table: table.to_csv(index=False, quoting=1).replace(",", " , "),
    "polars": lambda table: pl.from_pandas(table).write_csv(),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("columns", [["dose", "site"], ["dose"], ["site"]], ids="-".join)
def test_an_empty_row_keeps_its_place_among_predictions(tmp_path, writer, columns):
    model, files = fastlogit.fit(FRAME[columns], Y), written(tmp_path, WRITERS[writer](GAPS[columns]))
    assert_allclose(model.odds(files, missing="nan"), model.odds(GAPS, missing="nan"))
    with pytest.raises(ValueError, match="has 5 missing"):
        model.odds(files)


@pytest.mark.parametrize("width", [1, 2])
def test_so_does_an_empty_first_row_where_there_is_no_header(tmp_path, width):
    rows = np.r_[np.full((1, width), np.nan), X[1:, :width]]
    files = written(tmp_path, pl.DataFrame(rows, nan_to_null=True).write_csv(include_header=False), header=False)
    model = fastlogit.fit(X[:, :width], Y)
    assert_allclose(model.odds(files, missing="nan"), model.odds(rows, missing="nan"))


def test_a_blank_line_is_no_row(tmp_path):
    model, files = fastlogit.fit(FRAME, "died"), written(tmp_path, CSV.replace(b"\n", b"\n\n  \n", 40) + b" \n" * 999)
    assert_allclose(model.odds(files), model.odds(FRAME))


def test_the_command_line_writes_a_line_for_an_empty_row(tmp_path, capsys):
    (model := fastlogit.fit(FRAME, "died")).save(tmp_path / "model.json")
    main(["predict", str(tmp_path / "model.json"), *written(tmp_path, GAPS.to_csv(index=False)).paths, "--missing=nan"])
    scores = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert_allclose(scores.probability, model.predict_proba(GAPS, missing="nan")[:, 1])


@pytest.mark.parametrize("missing", ["drop", "indicate"])
def test_empty_rows_count_among_those_dropped(tmp_path, missing):
    files = written(tmp_path, GAPS.to_csv(index=False))
    assert_same_fit(files, GAPS, missing=missing)
    assert fastlogit.evaluate(fastlogit.fit(files, "died", missing=missing), files, "died").dropped == 5


# Folders and patterns

PACKERS = {
    "gz": gzip.compress,
    "BZ2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda text: pa.compress(text, "zstd", asbytes=True),
    "lz4": lambda text: pa.compress(text, "lz4", asbytes=True),
}


@pytest.mark.parametrize("ending", PACKERS)
def test_a_folder_reads_compressed_files_and_passes_over_documents(tmp_path, ending):
    FRAME[:100].to_csv(tmp_path / "a.csv", index=False)
    written(tmp_path, PACKERS[ending](FRAME[100:].to_csv(index=False).encode()), f"b.csv.{ending}")
    for name in ("README.txt", "model.json", "_SUCCESS", "_metadata", ".a.csv.crc", "clean.py"):
        written(tmp_path, "words", name)
    assert_same_fit(fastlogit.scan(tmp_path), FRAME)


@pytest.mark.parametrize("ending", PACKERS)
def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path, ending):
    with pytest.raises(ValueError, match="cannot be read|cut short"):
        fastlogit.fit(written(tmp_path, PACKERS[ending](CSV)[:-30], f"data.csv.{ending}"), "died")


@pytest.mark.parametrize("name", ["b.txt", "b.dat", "b.dta", "b.csv.zip", "b.jsonl", "part-0", "_b.csv", "data.csv.gz"])
def test_a_folder_names_a_file_that_it_would_lose_or_count_twice(tmp_path, name):
    written(tmp_path, CSV), written(tmp_path, CSV, name)
    with pytest.raises(ValueError, match=f"{name}.*with a pattern"):
        fastlogit.scan(tmp_path)


def test_a_pattern_takes_in_the_folders_that_it_matches(tmp_path):
    (tmp_path / "b.parquet").mkdir()
    FRAME[:100].to_parquet(tmp_path / "a.parquet")
    FRAME[100:].to_parquet(tmp_path / "b.parquet/part-0.parquet")
    for pattern in ("*.parquet", "**/*.parquet", "**"):
        assert_same_fit(fastlogit.scan(tmp_path / pattern), FRAME)
    (tmp_path / "c.parquet").symlink_to(tmp_path / "gone")
    with pytest.raises(ValueError, match="c.parquet is a broken link"):
        fastlogit.scan(tmp_path)


# Spaces between the cells


def as_r_writes(table, row_names=True, sep=" "):
    def cell(value):
        return '"{}"'.format(value.replace('"', '\\"')) if isinstance(value, str) else "NA" if pd.isna(value) else value

    rows = ([str(1 + at)] * row_names + list(row) for at, row in enumerate(table.itertuples(index=False)))
    return "".join(sep.join(str(cell(value)) for value in row) + "\n" for row in [table.columns, *rows])


QUOTED = FRAME.replace({"west": 'the "old", wild west'}).assign(dose=FRAME.dose.mask(FRAME.index == 200))
HOLES = PLAIN.assign(dose=PLAIN.dose.mask(PLAIN.index == 2))
SPACED = {
    "aligned": (PLAIN, PLAIN.to_string(index=False)),
    "aligned, with an index": (PLAIN, PLAIN.to_string()),
    "a title, CRLF and blank lines": (PLAIN, f"Who died\n\n{PLAIN.to_string(index=False)}\n \n".replace("\n", " \r\n")),
    "tabs and spaces": (PLAIN, PLAIN.to_csv(index=False, sep="\t").replace("\tw", " \t\tw").replace("\tn", "  n")),
    "decimal commas": (PLAIN, PLAIN.to_csv(index=False, sep=" ", decimal=",")),
    "a commented header": (PLAIN, "# " + PLAIN.to_csv(index=False, sep=" ")),
    "single spaces and an empty cell": (HOLES, HOLES.to_csv(index=False, sep=" ")),
    "write.table": (QUOTED, as_r_writes(QUOTED)),
    "write.table with tabs": (FRAME, as_r_writes(FRAME, sep="\t")),
    "write.table with no row names": (QUOTED, as_r_writes(QUOTED, row_names=False)),
}


@pytest.mark.parametrize("form", SPACED)
def test_files_separated_by_spaces(tmp_path, form):
    table, text = SPACED[form]
    assert_same_fit(written(tmp_path, text, "data.txt"), table, missing="drop")


def test_spaces_and_no_header(tmp_path):
    files = written(tmp_path, PLAIN.to_string(index=False, header=False), header=False)
    assert_same_fit(files, PLAIN.set_axis(["x0", "x1", "x2"], axis=1), "x2")


@pytest.mark.parametrize("row", [2, 200])
@pytest.mark.parametrize("table, fault", [(PLAIN, ""), (PLAIN, "far east")])
def test_among_spaces_a_cell_that_is_lost_or_split_is_refused(tmp_path, row, table, fault):
    text = table.assign(site=table.site.mask(table.index == row, fault)).to_string(index=False)
    with pytest.raises(ValueError, match=f"line {row + 2} has [24] fields where 3.*write NA"):
        fastlogit.fit(written(tmp_path, text), "died", missing="drop")


@pytest.mark.parametrize("name", ["site", "study site"])
def test_one_column_of_phrases_is_not_split(tmp_path, name):
    table = pd.DataFrame({name: FRAME.site.replace({"north": "up north", "west": "out west"})})
    model = fastlogit.fit(table, Y)
    assert_allclose(model.odds(written(tmp_path, table.to_csv(index=False))), model.odds(table))


# Other programs' files


def saved(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("sheet.xml", "")


FOREIGN = [
    *(
        ("Stata", "a.dta", saved(lambda buffer, version=version: FRAME.to_stata(buffer, version=version)))
        for version in (114, 118)
    ),
    ("Stata", "a.csv.gz", gzip.compress(saved(FRAME.to_stata))),
    ("SPSS", "a.sav", b"$FL2@(#) IBM SPSS STATISTICS"),
    ("SPSS", "a.zsav", b"$FL3@(#) IBM SPSS STATISTICS"),
    ("SPSS", "a.por", b"0" * 40 + b"ASCII SPSS PORT FILE"),
    ("SAS", "a.sas7bdat", bytes(12) + b"\xc2\xea\x81\x60"),
    ("SAS", "a.XPT", b"HEADER RECORD*******LIBRARY HEADER RECORD!!!!!!!"),
    ("R data", "a.rds", gzip.compress(b"X\n\0\0\0\3")),
    ("Excel", "a.xlsx", saved(zipped)),
    ("zip archive", "a.csv.zip", saved(zipped)),
    ("Feather", "a.feather", saved(FRAME.to_feather)),
    ("JSON", "a.jsonl", FRAME.to_json(orient="records", lines=True).encode()),
    ("compressed with bzip2", "a.csv", bz2.compress(CSV)),
    ("Parquet file that was compressed", "a.parquet.gz", gzip.compress(FRAME.to_parquet())),
]


@pytest.mark.parametrize("kind, name, content", FOREIGN, ids=[name for _, name, _ in FOREIGN])
@pytest.mark.parametrize("y", ["died", "died ~ dose"])
def test_other_formats_are_named(tmp_path, kind, name, content, y):
    with pytest.raises(ValueError, match=f"{name}: it is (an? )?{kind}.*; ") as caught:
        fastlogit.fit(written(tmp_path, content, name), y)
    assert "encoding" not in str(caught.value)


def test_text_under_another_formats_name_is_read(tmp_path):
    assert_same_fit(written(tmp_path, CSV, "export.xls"), FRAME)


def test_periods_in_parquet_before_pandas_has_defined_them(tmp_path):
    table = FRAME.assign(site=pd.period_range("2020-01", periods=3, freq="M")[np.arange(240) % 3])
    table.to_parquet(tmp_path / "a.parquet")
    command = [sys.executable, "-m", "fastlogit", "fit", tmp_path / "a.parquet", "--formula", "died ~ C(site)"]
    assert "site[2020-03]" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


# The order of categories

ORDERED = PLAIN.assign(
    site=pd.Categorical(PLAIN.site, ["west", "north", "east"], ordered=True),
    died=pd.Categorical.from_codes(Y, ["well", "ill"], ordered=True),
)


@pytest.mark.parametrize("load", [fastlogit.scan, pq.read_table])
@pytest.mark.parametrize(
    "column, remedy", [("died", {"positive": "ill"}), ("site", {"reference": {"site": "west"}})], ids=["event", "level"]
)
def test_an_order_that_folders_lose_must_be_given(tmp_path, load, column, remedy):
    ORDERED.to_parquet(tmp_path / "data", partition_cols=[column])
    with pytest.raises(ValueError, match=f"'{column}' was saved as ordered.*{next(iter(remedy))}"):
        fastlogit.fit(load(tmp_path / "data"), "died")
    ours, theirs = fastlogit.fit(load(tmp_path / "data"), "died", **remedy), fastlogit.fit(ORDERED, "died")
    assert dict(zip(ours.terms, ours.coef, strict=True)) == pytest.approx(
        dict(zip(theirs.terms, theirs.coef, strict=True))
    )
    assert (
        fastlogit.evaluate(theirs, load(tmp_path / "data"), "died").auc
        == fastlogit.evaluate(theirs, ORDERED, "died").auc
    )


def test_so_must_one_that_a_file_does_not_list(tmp_path):
    ORDERED.to_parquet(tmp_path / "text.parquet", use_dictionary=False)
    ORDERED.assign(died=pd.Categorical(Y, [1, 0], ordered=True)).to_parquet(tmp_path / "numbers.parquet")
    for name in ("text", "numbers"):
        with pytest.raises(ValueError, match="'died' was saved as ordered"):
            fastlogit.fit(fastlogit.scan(tmp_path / f"{name}.parquet"), "died ~ dose")
    for formula in ("died ~ dose", "died ~ dose | site"):  # neither has a reference level
        assert_same_fit(fastlogit.scan(tmp_path / "text.parquet"), ORDERED, formula, positive="ill")


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_file_that_lacks_some_categories_does_not_change_their_order(tmp_path, names):
    is_first = (ORDERED.died == "ill") & (ORDERED.site != "west")
    fewer = ORDERED[is_first].assign(
        site=lambda rows: rows.site.cat.remove_unused_categories(),
        died=lambda rows: rows.died.cat.remove_unused_categories(),
    )
    fewer.to_parquet(tmp_path / f"{names[0]}.parquet", index=False)
    ORDERED[~is_first].to_parquet(tmp_path / f"{names[1]}.parquet", index=False)
    for data in (fastlogit.scan(tmp_path), pq.read_table(tmp_path)):
        assert_same_fit(data, ORDERED)


def test_a_folders_number_serves_a_model_that_has_it_as_a_number(tmp_path):
    table = FRAME.assign(year=np.repeat([2020, 2021, 2022], 80))
    table.to_parquet(tmp_path / "data", partition_cols=["year"])
    model = fastlogit.fit(table, "died")
    assert_allclose(model.odds(fastlogit.scan(tmp_path / "data")), model.odds(table))
