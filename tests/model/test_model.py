import dataclasses
import json
import os
import re
import warnings
from pathlib import Path

import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy.special import expit, log_expit
from studies import altered

import fastlogit

X, Y = naive.simulate(200, 3)
MODEL = fastlogit.fit(X, np.where(Y, "yes", "no"))
FRAME = pd.DataFrame({"<b>": np.where(np.arange(200) < 5, "<i>", "plain"), "pay": X[:, 0] * 5e4, "same": X[:, 0]})
with warnings.catch_warnings(action="ignore"):
    TROUBLED = fastlogit.fit(FRAME, np.r_[[0] * 5, Y[5:]], offset=X[:, 1])


@pytest.mark.parametrize("rows", [X * 100, np.tile(X, (400, 1)).astype("f4"), np.tile(X, (400, 2))[:, :3], X[:0]])
def test_predictions(rows):
    eta = rows.astype(float) @ MODEL.coef + MODEL.intercept
    assert_allclose(MODEL.decision_function(rows), eta, atol=1e-13)
    assert_allclose(MODEL.odds(rows), np.exp(eta))
    assert_allclose(MODEL.signed_distance(rows), eta / np.linalg.norm(MODEL.coef))
    assert_allclose(MODEL.predict_proba(rows), expit(np.c_[-eta, eta]), rtol=1e-12)
    assert_allclose(MODEL.predict_log_proba(rows), log_expit(np.c_[-eta, eta]), rtol=1e-12)
    assert_array_equal(MODEL.predict(rows, threshold=0.3), np.where(expit(eta) >= 0.3, "yes", "no"))


def test_the_threshold_is_inclusive():
    assert all(MODEL.predict(row[None], chance)[0] == "yes" for row in X for chance in MODEL.predict_proba([row])[:, 1])


def test_bad_rows_are_named():
    for rows, message in [(X[:, :2], "2 columns.*has 3"), ([[0, np.nan, 0]], "x1 has 1 missing"), (X[0], "reshape")]:
        with pytest.raises(ValueError, match=message):
            MODEL.predict(rows)
    with pytest.raises(ValueError, match="threshold"):
        MODEL.predict(X, 50)
    with pytest.raises(ValueError, match="offset"):
        TROUBLED.predict(FRAME)


@pytest.mark.parametrize("model, rows", [(TROUBLED, FRAME), (fastlogit.theory.gaussian_model(0, 1, 1), X[:, :1])])
def test_a_saved_model_with_an_offset_or_with_no_fit_is_exact(tmp_path, model, rows):
    model.save(tmp_path / "model.json")
    json.loads((tmp_path / "model.json").read_text(), parse_constant=pytest.fail)
    loaded = fastlogit.load(tmp_path / "model.json")
    for field in dataclasses.fields(model._fitted):
        ours, theirs = getattr(loaded._fitted, field.name), getattr(model._fitted, field.name)
        if field.name == "packed_covariance" and ours:  # a root is saved only where it is needed
            ours, theirs = ((*one[:3], one.root()) for one in (ours, theirs))
        assert_equal(ours, theirs)
    assert_array_equal(loaded.predict_proba(rows, offset=X[:, 1]), model.predict_proba(rows, offset=X[:, 1]))
    assert str(loaded.summary()) == str(model.summary())


def test_every_kind_of_damage_is_an_error(tmp_path):
    path = tmp_path / "model.json"
    TROUBLED.save(path)
    text = path.read_text()
    content = json.loads(text)
    damaged = [text[:-30], "[]", "", json.dumps({**content, "coef": content["coef"][1:]})]
    damaged += [json.dumps({**content, key: {"a": 1}}) for key in content]
    damaged += [json.dumps({name: value for name, value in content.items() if name != key}) for key in content]
    for one in damaged:
        path.write_text(one)
        with pytest.raises(ValueError, match="damaged|not a fastlogit model"):
            fastlogit.load(path)
    path.write_text(json.dumps({**content, "version": 4}))
    with pytest.raises(ValueError, match="newer.*upgrade"):
        fastlogit.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("no space left")

    (tmp_path / "model.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        MODEL.save(tmp_path / "model.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_summary_states_the_fit_and_puts_trouble_first():
    text = str(TROUBLED.summary())
    for words in ("y = 1 (against 0)", "200 used", "none", "classical", "<b> = '<i>'"):
        assert words in text
    assert max(text.index("Separation"), text.index("Collinearity")) < text.index("odds ratio")
    assert f"{np.exp(TROUBLED.coef[1]):.8f}" in text
    html = TROUBLED.summary()._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html and "<i>" not in html
    assert "elastic net, l1_ratio = 0.5, alpha = 0.1" in str(fastlogit.fit(X, Y, alpha=0.1, l1_ratio=0.5).summary())


def test_a_model_shows_only_what_the_manual_names():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert [name for name in dir(TROUBLED) if name[0] != "_" and not re.search(rf"`{name}[`(]", manual)] == []


def test_an_undetermined_term_shows_no_sign_or_infinity():
    model = altered(TROUBLED, undetermined=("<b>[plain]",))
    assert_array_equal(model.table()["coef"][:2], [-np.inf, np.inf])
    assert_array_equal(model.table()["odds_ratio"][:2], [0, np.nan])
    assert ["<b>[plain]", "undetermined"] in map(str.split, str(model.summary()).splitlines())


def test_a_summary_writes_out_a_large_fractional_count():
    model = fastlogit.fit([[0], [1], [0], [1]], [0, 0, 1, 1], sample_weight=[1e6, 2e6, 1e6 + 0.25, 2e6])
    assert "3,000,000 events" in str(model.summary())
