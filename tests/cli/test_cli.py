import io
import json
import subprocess
import sys
import warnings
from pathlib import Path

import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastlogit
from fastlogit._cli import main

X, Y = naive.simulate(200, 2)
FRAME = pd.DataFrame({"id": [f"{row:04}" for row in range(200)], "x": X[:, 0], "g": [*"ab"] * 100, "y": Y})
MODEL = fastlogit.fit(FRAME.drop(columns="id"), "y")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("data.csv", index=False)
    MODEL.save("model.json")

    def run(command):
        main(command.split())
        return capsys.readouterr().out

    return run


def test_fit(run):
    table = json.loads(run("fit data.csv --target y --ignore id --json --output new.json"))["table"]
    pd.testing.assert_frame_equal(pd.DataFrame(table), pd.DataFrame(MODEL.table()))
    assert_allclose(fastlogit.load("new.json").coef, MODEL.coef)
    assert "y = 0 (against 1)" in run("fit data.csv --target Y --column x --positive 0 --firth").replace("Y =", "y =")


def test_predict_keeps_order_and_ids(run):
    scores = pd.read_csv(io.StringIO(run("predict model.json data.csv --keep id --threshold 0.3")), dtype={"id": str})
    assert list(scores.id) == list(FRAME.id) and list(scores.prediction) == list(MODEL.predict(FRAME, 0.3))
    assert_allclose(scores.probability, MODEL.predict_proba(FRAME)[:, 1])


def test_a_file_with_no_header_and_a_missing_code(run):
    FRAME.assign(x=FRAME.x.mask(FRAME.index < 3, -99)).to_csv("bare.csv", index=False, header=False)
    report = json.loads(run("fit bare.csv --no-header --target x3 --ignore x0 --na-value -99 --missing drop --json"))
    assert_allclose(report["table"]["coef"], fastlogit.fit(FRAME[3:].drop(columns="id"), "y").table()["coef"])


def test_an_id_can_be_left_out_for_a_model_that_goes_by_position(run):
    fastlogit.fit(X[:, :1], Y).save("array.json")
    scores = pd.read_csv(io.StringIO(run("predict array.json data.csv --ignore id --ignore g --ignore y --keep id")))
    assert_allclose(scores.probability, fastlogit.load("array.json").predict_proba(X[:, :1])[:, 1])


def test_output_is_never_a_formula(run):
    FRAME[:5].assign(id=["=1+1", " @x", "-5", "-a", "a\r=b"]).to_csv("data.csv", index=False, quoting=1)
    run("predict model.json data.csv --keep id --output scores.csv")
    assert list(pd.read_csv("scores.csv").id) == ["'=1+1", "' @x", "-5", "'-a", "a\r=b"]


def test_evaluate_and_backends(run):
    assert json.loads(run("evaluate model.json data.csv --json")) == pytest.approx(
        {**fastlogit.evaluate(MODEL, FRAME, "y"), "n_rows": 200, "dropped": 0}
    )
    assert "numpy  available" in run("backends")


@pytest.mark.parametrize(
    "command, message",
    [
        ("fit data.csv", "--target"),
        ("fit absent.csv --target y", "absent.csv"),
        ("fit data.csv --target z", "no column 'z'"),
        ("fit data.csv --target y --alpha -1", "alpha"),
        ("fit data.csv --target y --backend gpu", "gpu"),
        ("fit data.csv --target y --output data.csv", "overwrite"),
        ("fit data.csv --target y --output absent/model.json", "folder"),
        ("predict data.csv data.csv", "not a fastlogit model"),
        ("predict absent.json data.csv", "absent.json"),
        ("predict model.json new.csv --output old.csv", "--unseen nan"),
        ("fit bare.csv --target 1", "--no-header"),
        ("fit indexed.csv --target y", "pass --ignore 'unnamed 1'"),
        ("fit odd.csv --target y --column x", "with --na-value"),
        ("predict model.json odd.csv", "with --na-value if it marks a missing value\n"),
        ("fit odd.csv --target y --ignore x", "an id; leave it out with --ignore"),
    ],
)
def test_a_mistake_is_one_line(run, capsys, command, message):
    FRAME.assign(g="c").to_csv("new.csv", index=False)
    FRAME.to_csv("bare.csv", index=False, header=False)
    FRAME.assign(id="k" + FRAME.id, x=[*FRAME.x[1:], ".a"]).to_csv("odd.csv", index=False)
    FRAME.to_csv("indexed.csv")
    Path("old.csv").write_text("old")
    with pytest.raises(SystemExit, match="2"):
        run(command)
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1 and Path("old.csv").read_text() == "old"


def test_flags_are_named_only_while_a_command_runs(run):
    with pytest.raises(SystemExit):
        run("fit data.csv --target z")
    with pytest.raises(ValueError, match="header=False"):
        fastlogit.fit(fastlogit.scan("data.csv"), "z")


def test_warnings_go_to_standard_error_and_json_stays_strict(run):
    FRAME.assign(y=np.where(FRAME.g == "b", 1, Y)).to_csv("data.csv", index=False)
    command = [sys.executable, "-m", "fastlogit", "fit", "data.csv", "--target=y", "--ignore=id", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout, parse_constant=pytest.fail)["table"]["coef"][2] == "inf"
    assert done.stderr.startswith('warning: Separation: g = "b"') and "--firth" in done.stderr


def test_a_new_level_under_a_penalty(run, capsys):
    run("fit data.csv --target y --ignore id --alpha 0.1 --output ridge.json")
    FRAME.assign(g=FRAME.g.mask(FRAME.index < 7, "c")).to_csv("new.csv", index=False)
    with warnings.catch_warnings(action="ignore", category=fastlogit.FitWarning):
        assert len(run("predict ridge.json new.csv").splitlines()) == 201
    assert run("evaluate ridge.json new.csv --unseen drop").split()[-4:] == ["n_rows", "193", "dropped", "7"]
    with pytest.raises(SystemExit):
        run("predict ridge.json new.csv --unseen raise")
    printed = capsys.readouterr()
    assert not printed.out and "'c' in 7 rows" in printed.err
