"""What only a multinomial model has in its file and its report, and what it refuses."""

import json

import numpy as np
import pytest
from many_classes import fit, trees, with_separation
from model_files import load_changed

import fastlogit

TREES = trees()
SEPARATED = with_separation(TREES)
CASES = {
    "plain": (TREES, {}),
    "reference": (TREES, {"reference": {"tree": "birch"}, "covariance": "HC3"}),
    "no intercept": (TREES, {"fit_intercept": False}),
    "separated": (SEPARATED, {}),
    "ridge": (TREES, {"alpha": 0.1, "reference": {"y": "birch"}}),
    "spared": (SEPARATED.assign(one=1), {"alpha": 0.1, "penalty_factor": {"soil": 0, "one": 0}}),
}


def model_of(name):
    return fit(CASES[name][0], **CASES[name][1])


@pytest.mark.parametrize(
    "name, changes",
    [
        ("plain", {"family": "binomial"}),
        ("plain", {"family": "poisson"}),
        ("plain", {"family": ["multinomial"]}),
        ("plain", {"reference": None}),
        ("plain", {"reference": "oak"}),
        ("plain", {"reference": "birch"}),
        ("plain", {"classes": ["ash", "birch"]}),
        ("plain", {"classes": ["ash"]}),
        ("plain", {"classes.1": "ash"}),
        ("plain", {"coef": []}),
        ("plain", {"coef": [1, 2, 3]}),
        ("plain", {"coef.1": [1, 2]}),
        ("plain", {"coef.1.0": "nan"}),
        ("plain", {"coef.1.0": "inf"}),
        ("plain", {"coef.0.0": 1}),
        ("plain", {"intercept": 0}),
        ("plain", {"covariance": np.eye(15).tolist()}),
        ("plain", {"fit.class_weights": []}),
        ("plain", {"fit.class_weights.0": 1}),
        ("plain", {"fit.class_weights.0": "nan"}),
        ("plain", {"fit.firth": True}),
        ("plain", {"fit.roles.offset": None}),
        ("plain", {"aliased": ["girth"]}),
        ("no intercept", {"intercept.1": 1}),
        ("separated", {"separated": ["soil[sand]"]}),
        ("separated", {"separated": ["cedar: soil[sand]"] * 2}),
        ("separated", {"undetermined": ["birch: soil[sand]"]}),
        ("separated", {"limit": None}),
        ("separated", {"limit.direction": [0, 0, 0, 0, 1]}),
        ("separated", {"limit.finite.0.1": 1}),
        ("spared", {"fit.penalty_factor.1": 1}),
    ],
)
def test_impossible_content_is_damage(name, changes, tmp_path):
    model_of(name).save(path := tmp_path / "model.json")
    with pytest.raises(ValueError, match="is damaged"):
        load_changed(json.loads(path.read_text()), changes, path)


def test_the_summary_goes_by_class():
    model = model_of("reference")
    text, html, sizes = str(model.summary()), model.summary()._repr_html_(), TREES.tree.value_counts()
    assert f"tree = 'ash' ({sizes.ash}), 'birch' ({sizes.birch}), 'cedar' ({sizes.cedar})" in text
    assert "Reference class:  'birch'" in text and "event" not in text.lower()
    rows = [line.split() for line in text.splitlines()[-10:]]
    assert rows[0][:3] == ["ash", "Intercept", f"{model.intercept[0]:#.5g}"] and rows[5][0] == "cedar"
    assert rows[-1][:3] == ["girth", f"{model.coef[2, -1]:#.5g}", f"{model.table()['stderr'][-1]:#.4g}"]
    assert html.count("<td") == 9 + 10 * 8 and ">cedar</td>" in html


def test_a_penalised_summary_says_what_its_odds_ratios_are_against():
    text = str(model_of("ridge").summary())
    assert "Reference class: 'birch' for the odds ratios" in " ".join(text.split())


@pytest.mark.parametrize("n_terms, n_classes, n_shown", [(2, 1000, 166), (400, 3, 3)])
def test_a_long_summary_shares_its_room_among_the_classes(n_terms, n_classes, n_shown):
    y = np.arange(3000) % n_classes
    model = fit(np.random.default_rng(0).normal(size=(3000, n_terms)), y, alpha=1, backend="numpy")
    text = str(model.summary())
    assert text.count("Intercept") == n_shown and text.count("\n") < 520
    assert text.endswith(f"{(n_terms + 1) * n_classes - 498:,} more coefficients in table().")


def test_what_needs_an_event_is_refused():
    model = model_of("plain")
    for offset in ("girth", np.zeros(240), np.zeros((240, 3))):
        with pytest.raises(ValueError, match="offset cannot go with a multinomial model"):
            model.predict_proba(TREES, offset=offset)
    for function in (fastlogit.evaluate, fastlogit.diagnose, fastlogit.profile_intervals, fastlogit.plot.roc):
        for role in ("offset", "trials"):
            with pytest.raises(ValueError, match=f"{role} cannot go with a multinomial model"):
                function(model, TREES, "tree", **{role: np.ones(240)})
    with pytest.raises(ValueError, match="threshold is for a binomial"):
        fastlogit.evaluate(model, TREES, "tree", threshold=0.3)
    for method in (model.odds, model.signed_distance):
        with pytest.raises(ValueError, match="needs an event"):
            method(TREES)
