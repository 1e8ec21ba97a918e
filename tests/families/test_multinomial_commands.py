"""Many classes on the command line."""

import io
import json
import warnings

import pandas as pd
import pytest
from many_classes import fit, trees
from numpy.testing import assert_allclose

import fastlogit
from fastlogit._cli import main, output

# In reverse order of class, so that the first to appear is not the reference.
TREES = trees().sort_values("tree", ascending=False, ignore_index=True)
MODEL = fit(TREES)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TREES.to_csv("trees.csv", index=False)
    MODEL.save("model.json")

    def run(command):
        with warnings.catch_warnings(action="always"):
            main(command.split())
        return capsys.readouterr()

    return run


FIT = "fit trees.csv --target tree --family multinomial"


@pytest.mark.parametrize("reference", ["birch", "tree=birch"])
def test_fit(run, reference):
    report = json.loads(run(f"{FIT} --reference {reference} --json").out)
    expected = fit(TREES, reference={"tree": "birch"}).table()
    pd.testing.assert_frame_equal(pd.DataFrame(report["table"]), pd.DataFrame(expected))
    assert report["reference"] == "birch"


@pytest.mark.parametrize("labels", [("<=5", "6", "7"), (1, 2, 3), ("01", "02", "x"), ("2020-01-01", "2021-01-01", "b")])
def test_labels_that_look_like_something_else(run, labels):
    TREES.assign(tree=TREES.tree.map(dict(zip(MODEL.classes, labels, strict=True)))).to_csv("trees.csv", index=False)
    declared = "--categorical tree" * isinstance(labels[0], str)
    assert f"Reference class:  {labels[0]!r}" in run(f"{FIT} {declared} --reference {labels[0]} -o new.json").out
    scores = json.loads(run("evaluate new.json trees.csv --json").out)
    assert scores == pytest.approx({**fastlogit.evaluate(MODEL, TREES, "tree"), "n_rows": 240, "dropped": 0})


@pytest.mark.parametrize("most_scores", [100, 10_000])
def test_predict_has_a_column_for_each_class(run, monkeypatch, most_scores):
    monkeypatch.setattr(output, "_MOST_SCORES", most_scores)
    TREES.assign(id=TREES.index, girth=TREES.girth.mask(TREES.index == 99)).to_csv("trees.csv", index=False)
    scores = pd.read_csv(io.StringIO(run("predict model.json trees.csv --keep id --missing nan").out), index_col="id")
    assert list(scores) == ["probability_ash", "probability_birch", "probability_cedar", "prediction"]
    assert list(scores.index) == list(range(240)) and scores.loc[99].isna().all()
    assert_allclose(scores.drop(99).iloc[:, :3], MODEL.predict_proba(TREES.drop(99)))
    assert list(scores.prediction.drop(99)) == list(MODEL.predict(TREES.drop(99)))


def test_advice_on_separation_names_the_flag(run):
    TREES.assign(girth=TREES.girth + 20 * (TREES.tree == "ash")).to_csv("trees.csv", index=False)
    assert "choose another with --reference." in run(FIT).err


@pytest.mark.parametrize(
    "command, message",
    [
        ("fit trees.csv --target tree", "pass --family multinomial"),
        ("fit trees.csv --target tree --family ordinal", "'binomial', 'multinomial'"),
        ("fit trees.csv --target girth --family multinomial", "--categorical"),
        (f"{FIT} --reference oak", "--reference gives 'oak'"),
        (f"{FIT} --firth", "--firth cannot go with --family multinomial"),
        (f"{FIT} --positive ash", "--positive cannot go with --family multinomial"),
        ("predict model.json trees.csv --offset girth", "--offset cannot go with a multinomial model"),
        ("predict model.json trees.csv --threshold 0.3", "--threshold is for a binomial model"),
        ("predict model.json trees.csv --keep probability_ash", "--keep must name"),
        ("evaluate model.json trees.csv --trials girth", "--trials cannot go with a multinomial model"),
    ],
)
def test_mistakes(run, capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        run(command)
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
