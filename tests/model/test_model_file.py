"""Older model files keep their meaning, and impossible ones are refused.

The files in version_1_models and version_2_models were saved by the releases with those formats. The two files of
answers hold what each release said of them.
"""

import json
from pathlib import Path

import naive
import numpy as np
import pandas as pd
import pytest
from model_files import load_changed
from numpy.testing import assert_allclose

import fastlogit

FOLDER = Path(__file__).with_name("version_1_models")
ANSWERS = json.loads(FOLDER.with_name("version_1_answers.json").read_text())
SECOND_FOLDER = FOLDER.with_name("version_2_models")
SECOND_ANSWERS = json.loads(FOLDER.with_name("version_2_answers.json").read_text())
NEW_IN_3 = {"version": 3, "indeterminacy": None, "clusterings": []}
NEW_IN_RECORD_3 = {"bias_correction": None, "cluster_freedom": None}


def content_of(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def class_weights(old):
    """Before version 3, a binomial model kept only the weight of its events."""
    record = old["fit"]
    return {"class_weights": record.get("class_weights") or [record["weight"] - record["events"], record["events"]]}


@pytest.mark.parametrize("name", ANSWERS)
def test_version_1_opens_whole_and_survives_saving_again(name, tmp_path):
    answers, old = ANSWERS[name], content_of(name)
    rows = pd.DataFrame(answers["rows"]) if isinstance(answers["rows"], dict) else answers["rows"]
    fastlogit.load(FOLDER / f"{name}.json").save(tmp_path / "again.json")
    record = {**old["fit"], "has_survey_weights": False, "penalty_factor": None, "strata": None} | class_weights(old)
    record |= {"second_clusters": None, "effects": 0, "left_out": 0}
    added = {"family": "binomial", "reference": None, "undetermined": [], "covariance_root": None, "formula": None}
    again = json.loads((tmp_path / "again.json").read_text())
    features, terms = again.pop("features") or [], again.pop("terms")
    assert (old.pop("features") or []) == [
        {"name": feature["name"], "levels": feature["levels"], "has_reference": term["has_reference"][0]}
        for feature, term in zip(features, terms, strict=True)
    ]
    added |= {"fills": [], "null_directions": None, "zero_or_one": None, "absorbed": [], "fixed_effects": None}
    added["limit"] = old["limit"] and old["limit"] | {"exclusions": None, "mix": None}
    assert again == {**old, **added, **NEW_IN_3, "fit": record | NEW_IN_RECORD_3}
    for model in map(fastlogit.load, (FOLDER / f"{name}.json", tmp_path / "again.json")):
        assert_allclose(model.decision_function(rows), np.array(answers["log_odds"], float), atol=1e-12)
        assert_allclose(model.aic, float(answers["aic"]))
        table = model.table()
        assert table.pop("term") == answers["table"]["term"]
        # Version 1 gave the exponential of a penalised level's own coefficient, which is no odds ratio.
        for column in answers["table"].keys() - {"term", *["odds_ratio"] * (name == "elastic_net")}:
            assert_allclose(table[column], np.array(answers["table"][column], float), rtol=1e-12)
        assert model.terms[-1] in str(model.summary())


@pytest.mark.parametrize("name", SECOND_ANSWERS)
def test_version_2_opens_whole_and_survives_saving_again(name, tmp_path):
    answers, path = SECOND_ANSWERS[name], SECOND_FOLDER / f"{name}.json"
    rows = pd.DataFrame(answers["rows"]) if isinstance(answers["rows"], dict) else answers["rows"]
    fastlogit.load(path).save(tmp_path / "again.json")
    old, again = (json.loads(one.read_text()) for one in (path, tmp_path / "again.json"))
    fills = [fill for fill in old["fills"] if fill.pop("is_indicated")]
    effects = old["fixed_effects"] and old["fixed_effects"] | {
        "uncorrected": None,
        "adjustment": "nan",
        "leverage": 0,
        "mix": None,
    }
    old["limit"] = old["limit"] and old["limit"] | {"exclusions": None, "mix": None}
    assert again == old | NEW_IN_3 | {
        "fit": old["fit"] | NEW_IN_RECORD_3 | class_weights(old),
        "fills": fills,
        "fixed_effects": effects,
    }
    for model in map(fastlogit.load, (path, tmp_path / "again.json")):
        found = {**model.table(), "log_odds": model.decision_function(rows), "aic": model.aic}
        found |= {"limits": model.predict_interval(rows)} if "limits" in answers else {}
        # A survey's joint tests are adjusted as in any new fit.
        found |= {"anova": model.anova()["p"]} if "anova" in answers and "survey" not in name else {}
        assert found.pop("term") == answers["term"] and "regression" in str(model.summary())
        for key in found.keys() & answers.keys():
            assert_allclose(found[key], np.array(answers[key], float), rtol=1e-6, atol=1e-12, err_msg=key)


@pytest.mark.parametrize(
    "changes",
    [
        {"clusterings.0.n_clusters": 11},
        {"clusterings.0.meat": [[1.0]]},
        {"clusterings.0.leverage.0": "nan"},
        {"fit.cluster_freedom": 30},
        {"fit.bias_correction": "analytical"},
        {"indeterminacy.tolerance": 0},
        {"indeterminacy.direction": [1.0]},
    ],
    ids=str,
)
def test_impossible_content_of_version_3_is_damage(changes, tmp_path):
    X, y = naive.simulate(120, 2)
    with pytest.warns(fastlogit.CollinearityWarning):
        fastlogit.fit(np.c_[X, X.sum(axis=1)], y, cluster=np.arange(120) % 12).save(path := tmp_path / "model.json")
    with pytest.raises(ValueError, match="is damaged"):
        load_changed(json.loads(path.read_text()), changes, path)


@pytest.mark.parametrize(
    "name, changes",
    [
        ("array", {"version": True}),
        ("array", {"version": 0}),
        ("array", {"n_rows": -3}),
        ("array", {"n_rows": 0}),
        ("array", {"n_rows": 89}),
        ("array", {"fit.dropped": 4}),
        ("dropped_rows", {"fit.dropped": -1}),
        ("dropped_rows", {"fit.dropped": True}),
        ("array", {"fit.events": 91}),
        ("array", {"fit.events": -1}),
        ("fractional_weights", {"fit.weight": -1}),
        ("fractional_weights", {"fit.weight": float("inf")}),
        ("array", {"loglik": 3}),
        ("array", {"null_loglik": "inf"}),
        ("array", {"loss_history.0": -1}),
        ("array", {"fit.clusters": 5}),
        ("clustered", {"fit.clusters": 1}),
        ("clustered", {"fit.clusters": 91}),
        ("clustered", {"fit.clusters": None}),
        ("array", {"covariance.1.1": -1e-20}),
        ("clustered", {"covariance.1.1": -0.01}),
        ("array", {"covariance.0.1": 7}),
        ("array", {"covariance": None}),
        ("array", {"fit.covariance": "HC9"}),
        ("array", {"fit.covariance": "design"}),
        ("array", {"fit.missing": "guess"}),
        ("array", {"fit.roles.colour": None}),
        ("array", {"solver": "sgd"}),
        ("array", {"fit.alpha": 0.5}),
        ("elastic_net", {"fit.alpha": -1}),
        ("elastic_net", {"fit.l1_ratio": 1.5}),
        ("elastic_net", {"fit.firth": True}),
        ("array", {"aliased": ["x7"]}),
        ("array", {"aliased": ["x0"]}),
        ("aliased", {"aliased": ["twice", "twice"]}),
        ("array", {"separated": ["x0"]}),
        ("separated", {"separated": []}),
        ("separated", {"limit": None}),
        ("separated", {"limit.tolerance": -1}),
        ("no_intercept", {"intercept": 1}),
        ("table", {"features.1.levels": ["north", "north", "west"]}),
        ("table", {"features.2.levels": [3, 1, 1.0]}),
        ("table", {"features.2.name": "site"}),
        ("table", {"features.0.has_reference": True}),
    ],
)
def test_impossible_content_is_damage(name, changes, tmp_path):
    with pytest.raises(ValueError, match="is damaged"):
        load_changed(content_of(name), changes, tmp_path / "model.json")


def test_a_sandwich_variance_that_rounding_took_below_zero_is_no_damage(tmp_path):
    changes = {"covariance": np.diag([0.1, -1e-19, 0.1]).tolist()}
    assert load_changed(content_of("clustered"), changes, tmp_path / "model.json").covariance[1, 1] == -1e-19


def test_undetermined_terms_are_saved_and_must_be_separated(tmp_path):
    fastlogit.load(FOLDER / "separated.json").save(path := tmp_path / "model.json")
    content = json.loads(path.read_text())
    load_changed(content, {"undetermined": ["site[west]"]}, path).save(path)
    assert fastlogit.load(path).undetermined == ("site[west]",)
    with pytest.raises(ValueError, match="damaged.*'dose'"):
        load_changed(content, {"undetermined": ["dose"]}, path)
