"""``per=``, a formula in the model file, and the command line."""

import json
import pickle

import numpy as np
import pytest
from cohort import cohort
from model_files import load_changed
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import fastlogit
from fastlogit._cli import main

FRAME = cohort()
FORMULA = "died ~ sex * ns(age, 3) + poly(income, 2) + C(grade) + smoker:grade + bs(log(income), 4):smoker"


@pytest.mark.parametrize("step", [10, -0.5])
def test_per_is_a_change_of_units(step):
    formula = "died ~ age * sex + log(income)"
    model, rescaled = fastlogit.fit(FRAME, formula), fastlogit.fit(FRAME.assign(age=FRAME.age / step), formula)
    table, expected = model.table(0.9, per={"age": step}), rescaled.table(0.9)
    assert table.pop("term") == expected["term"]
    for name, column in table.items():
        assert_allclose(column, expected[name], rtol=1e-6)
    assert_array_equal([table["odds_lower"], table["odds_upper"]], np.exp([table["lower"], table["upper"]]))
    assert f"age:sex[male] (per {step})" in str(model.summary(per={"age": step}))


@pytest.mark.parametrize(
    "per, message",
    [
        ({"age": 10}, r"enters through ns\(age, 3\)"),
        ({"sex": 2}, "is no numeric term; those are 'smoker', 'grade'"),
        ({"smoker": 0}, "finite number other than 0"),
        (10, "must be a mapping"),
    ],
)
def test_steps_that_mean_nothing(per, message):
    with pytest.raises(ValueError, match=message):
        fastlogit.fit(FRAME, FORMULA).table(per=per)


def test_the_summary_says_that_a_firth_fits_p_values_are_walds():
    assert "Wald's; for a Firth fit, compare()" in str(fastlogit.fit(FRAME, "died ~ age", firth=True).summary())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = fastlogit.fit(FRAME.assign(age=FRAME.age.mask(FRAME.index % 9 == 0)), FORMULA, missing="indicate")
    model.save(path := tmp_path_factory.mktemp("saved") / "model.json")
    return model, path


def test_a_saved_formula_is_exact(saved):
    model, path = saved
    for copy in (fastlogit.load(path), pickle.loads(pickle.dumps(model))):
        assert copy._fitted.design_terms == model._fitted.design_terms and str(copy.summary()) == str(model.summary())
        assert_array_equal(copy.predict_interval(FRAME), model.predict_interval(FRAME))
        assert_equal(copy.anova(), model.anova())


@pytest.mark.parametrize(
    "changes",
    [
        {"features.1.name": "ns(eval(age), 3)"},
        {"features.1.name": "ns(age, 4)"},
        {"features.1.name": "ns(height, 3)"},
        {"features.1.basis.knots": [20, 60, 40, 80]},
        {"features.1.basis.knots": [20, 40, 60, "inf"]},
        {"features.1.basis": None},
        {"features.1.is_call": False},
        {"features.3.basis.norms.1": 0},
        {"features.0.levels": None},
        {"terms.0.features": [99]},
        {"terms.1.has_reference": [True]},
        {"terms.0.has_reference": [False]},
        {"fills.0.value": "old"},
        {"fills.0.column": "height"},
        {"formula": None},
        {"fit.strata": 3},
        {"covariance_root": [[1.0]] * 22},
    ],
    ids=str,
)
def test_a_damaged_formula_is_refused(saved, changes, tmp_path):
    with pytest.raises(ValueError, match="is damaged"):
        load_changed(json.loads(saved[1].read_text()), changes, tmp_path / "changed.json")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.assign(weight=1 + FRAME.index % 3, unit=FRAME.index % 5).to_csv("data.csv", index=False)
    return lambda *arguments: main(arguments) or capsys.readouterr().out


def test_a_whole_analysis_on_the_command_line(run):
    design = ["--survey-weight", "weight", "--strata", "site", "--cluster", "unit"]
    references = ["--reference", "sex=male", "--reference", "grade=3"]
    printed = run("fit", "data.csv", "--formula", "died ~ age * sex + C(grade)", *design, *references, "-o", "m.json")
    assert "design-based (35 clusters in 7 strata); t on 22 degrees" in printed and "age:sex[female]" in printed
    assert run("summary", "m.json") == printed
    roles = {"survey_weight": 1 + FRAME.index % 3, "strata": "site", "cluster": FRAME.index % 5}
    expected = fastlogit.fit(FRAME, "died ~ age * sex + C(grade)", reference={"sex": "male", "grade": 3}, **roles)
    report = json.loads(run("summary", "m.json", "--json", "--anova", "--per", "age=10", "--level", "0.9"))
    assert_allclose(report["table"]["odds_upper"], expected.table(0.9, per={"age": 10})["odds_upper"])
    assert_allclose(report["anova"]["p"], expected.anova()["p"])
    assert f"{expected.anova()['statistic'][2]:.2f}   3" in run("summary", "m.json", "--anova")
    scores = [float(line.split(",")[0]) for line in run("predict", "m.json", "data.csv").splitlines()[1:]]
    assert_allclose(scores, expected.predict_proba(FRAME)[:, 1])
    assert_allclose(json.loads(run("evaluate", "m.json", "data.csv", "--json"))["log_loss"], -expected.loglik / 1200)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "either --target or --formula"),
        (["--target", "died", "--formula", "died ~ age"], "either --target or --formula"),
        (["--formula", "died"], "must have the form"),
        (["--formula", "died ~ sex", "--reference", "male"], "is not COLUMN=LEVEL"),
        (["--formula", "died ~ sex", "--reference", "sex=male", "--reference", "sex=female"], "more than once"),
        (["--formula", "died ~ sex", "--strata", "site"], "--strata describes a survey, so it needs --survey-weight"),
    ],
)
def test_mistakes_on_the_command_line(run, capsys, arguments, message):
    with pytest.raises(SystemExit):
        run("fit", "data.csv", *arguments)
    assert message in capsys.readouterr().err


def compared(smaller, larger):
    return fastlogit.compare(*(fastlogit.fit(FRAME, f"died ~ {right}") for right in (smaller, larger)))


@pytest.mark.parametrize(
    "smaller, larger, df",
    [
        ("age", "ns(age, 3)", 2),
        ("ns(age, 2)", "ns(age, 4)", 2),
        ("ns(age, 2)", "bs(age, 4)", 2),
        ("poly(age, 2)", "poly(age, 3) + sex", 2),
        ("poly(age, 3)", "bs(age, 5)", 2),
        ("bs(age, 3)", "poly(age, 4)", 1),
        ("age", "0 + sex + age", 1),
        ("log(grade)", "C(grade)", 2),
        ("age + sex", "sex + sex:age", 1),
        ("age * smoker", "smoker * ns(age, 2)", 2),
    ],
)
def test_nested_curves_are_compared_without_a_doubt(smaller, larger, df):
    assert compared(smaller, larger).df == df


def test_curves_that_are_not_nested():
    with pytest.raises(ValueError, match=r"ns\(age, 3\) in smaller is not nested in ns\(age, 10\)"):
        compared("ns(age, 3)", "ns(age, 10)")
    with pytest.raises(ValueError, match=r"larger lacks log\(age\)"):
        compared("log(age)", "poly(age, 2)")
    for smaller, larger in [("income", "0 + poly(age, 5) + income"), ("0 + income", "0 + ns(age, 3) + ns(income, 2)")]:
        with pytest.raises(ValueError, match="larger lacks an intercept"):
            compared(smaller, larger)


@pytest.mark.parametrize(("outcome", "family"), [("died", "binomial"), ("kind", "multinomial")])
def test_the_rows_settle_whether_other_terms_are_nested(outcome, family):
    frame = FRAME.assign(region=np.where(FRAME.site < "d", "north", "south"))
    region, sex, site = (
        fastlogit.fit(frame, f"{outcome} ~ {name}", family=family) for name in ("region", "sex", "site + age + income")
    )
    with pytest.raises(ValueError, match="larger lacks region.*pass X and y"):
        fastlogit.compare(region, site)
    assert fastlogit.compare(region, site, frame, outcome).statistic == 2 * (site.loglik - region.loglik)
    with pytest.raises(ValueError, match="not nested"):
        fastlogit.compare(sex, site, frame, outcome)


def test_arrays_are_nested_by_their_values():
    X, y = FRAME[["age", "income", "grade", "smoker"]].to_numpy(), FRAME.died
    larger = fastlogit.fit(np.c_[X[:, 1:], (X[:, 0] - 45) ** 2], y)
    assert fastlogit.compare(fastlogit.fit(np.float32(X[:, [2]] - 3 * X[:, [1]]), y), larger).df == 3
    assert fastlogit.compare(fastlogit.fit(X[::-1, [3]], y[::-1]), larger).df == 3
    with pytest.raises(ValueError, match="larger lacks the values of smaller's x1"):
        fastlogit.compare(fastlogit.fit(X[:, [3, 0]], y), larger)
    with pytest.raises(ValueError, match="larger lacks x0"):
        fastlogit.compare(fastlogit.fit(X[:, [1]], y), fastlogit.fit(FRAME, "died ~ sex + ns(age, 2)"))


def test_an_offset_must_be_in_the_larger_model_too():
    smaller = fastlogit.fit(FRAME, "died ~ age", offset="smoker")
    assert fastlogit.compare(smaller, fastlogit.fit(FRAME, "died ~ age + smoker")).df == 1
    with pytest.raises(ValueError, match="the difference in their offsets"):
        fastlogit.compare(smaller, fastlogit.fit(FRAME, "died ~ ns(age, 3)"))
