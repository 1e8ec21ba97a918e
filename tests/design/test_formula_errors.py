"""What a formula may not hold, and rows that it cannot use."""

import numpy as np
import pandas as pd
import pytest
from cohort import cohort
from numpy.testing import assert_allclose, assert_array_equal

import fastlogit

FRAME = cohort()


@pytest.mark.parametrize(
    "formula, message",
    [
        ("died ~ sin(age)", "calls sin, which is not offered; the functions are log"),
        ("died ~ np.log(age)", "calls np.log, which is not offered; write log"),
        ("died ~ age + (1 | site)", "no random effects"),
        ("died ~ age ~ sex", "more than one ~|outcome ~ predictors|cannot be read"),
        ("died ~ age > 3", "has >, which is not offered"),
        ("died ~ log(tanh(age))", "calls tanh"),
        ("died ~ factor(grade)", r"write C\(column\)"),
        ("died ~ age + offset(income)", "name the column with offset"),
        ("died ~ C(site, Treatment('b'))", "one argument; choose its reference level with reference"),
        ("died ~ log(age, 2)", "exactly one argument"),
        ("died ~ log(ns(age, 3))", "must stand alone"),
        ("died ~ C(age + 1)", "where a name should be"),
        ("died ~ ns(age)", r"the form ns\(x, df\)"),
        ("died ~ ns(age, knots=3)", "has knots=3"),
        ("died ~ ns(age, 2.5)", "whole number from 1 to 100"),
        ("died ~ bs(age, 2)", "whole number from 3 to 100"),
        ("died ~ poly(age, 10^9)", "degree that is a whole number"),
        ("died ~ poly(grade, 4)", "needs over 4 different values, but has 4"),
        ("died ~ ns(I(smoker * (grade - 1) * (grade - 2) * (grade - 3)), 3)", "no room for knots"),
        ("died ~ ns(0 * age, 3)", "values that vary"),
        ("died ~ I(age > 65)", "age > 65, which is not arithmetic"),
        ("died ~ I(age[0])", "not arithmetic"),
        ("died ~ I('age')", "not arithmetic"),
        ("died ~ I(age +)", "cannot be read"),
        ("died ~ I(age # comment)", "has a '#'"),
        ("died ~ I(2)", "uses no column"),
        ("died ~ I(" + "age + " * 400 + "age)", "too long"),
        ("died ~ age + 2", "has 2, which is no term"),
        ("died ~ age^income", "whole number above 0"),
        ("died ~ site / sex", "has /, which is not offered"),
        ("died ~ sex %in% site", "has %in%"),
        ("died ~ (age + sex", "cannot be read"),
        ("died ~ age sex", "cannot be read"),
        ("died ~", "cannot be read"),
        ("~ age", "outcome ~ predictors"),
        ("log(died) ~ age", "one column to the left"),
        ("died ~ age + weight", "names 'weight', but the columns are 'age'"),
        ("died ~ . - identifier", "names 'identifier'"),
        ("died ~ age + I(died * 2)", "'died' is the formula's outcome"),
        ("died ~ log(sex)", "column 'sex' must be numeric"),
        ("died ~ 0", "nothing to fit"),
    ],
)
def test_a_mistake_is_named(formula, message):
    with pytest.raises(ValueError, match=message):
        fastlogit.fit(FRAME, formula)


@pytest.mark.parametrize("code", ["open({path!r}, 'w')", "I(open({path!r}, 'w'))", "{{open({path!r}, 'w')}}"])
def test_nothing_is_run(code, tmp_path):
    with pytest.raises(ValueError, match="calls open"):
        fastlogit.fit(FRAME, "died ~ age + " + code.format(path=str(tmp_path / "made")))
    assert not [*tmp_path.iterdir()]


def test_a_formula_may_not_expand_without_limit():
    rng = np.random.default_rng(0)
    wide = pd.DataFrame(rng.normal(size=(3000, 40))).add_prefix("x").assign(y=rng.integers(0, 2, 3000))
    wide["a"], wide["b"] = np.arange(3000) // 2, np.arange(3000) % 1500
    for formula, message in [
        ("y ~ .^30", "more than 10,000 terms"),
        ("y ~ " + " * ".join(wide.columns[:30]), "more than 10,000 terms"),
        ("y ~ C(a) * C(b)", "2,247,001 coefficients.*largest term is a:b"),
        ("y ~ ns(x1, 30):ns(x2, 30):ns(x3, 30)", "27,000 computed columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            fastlogit.fit(wide, formula)


def test_a_long_sum_is_no_trouble():
    rng = np.random.default_rng(0)
    wide = pd.DataFrame(rng.normal(size=(30, 1500))).add_prefix("x")
    model = fastlogit.fit(wide.assign(y=np.arange(30) % 2), "y ~ " + " + ".join(wide.columns), alpha=1)
    assert model.terms == tuple(wide.columns)


@pytest.mark.parametrize(
    "call, value",
    [("log(x)", 0), ("sqrt(x)", -2), ("log1p(x)", -1), ("I(age/x)", 0), ("ns(log(x), 3)", -5), ("exp(x)", 900)],
)
def test_a_value_outside_a_domain_names_its_column_and_row(call, value):
    good = FRAME.assign(x=FRAME.income / 50)
    bad = good.copy()
    bad.loc[[3, 5], "age"], bad.loc[[5, 417], "x"] = np.nan, value  # rows that are left out do not count, or shift it
    with pytest.raises(ValueError, match=f"in row 417, where .*column 'x' is {value}$"):
        fastlogit.fit(bad, f"died ~ age + {call}", missing="drop")
    with pytest.raises(ValueError, match=f"in row 1, where .*column 'x' is {value}$"):
        fastlogit.fit(good, f"died ~ {call}").predict_proba(bad[416:419])


@pytest.mark.parametrize(
    "formula", ["died ~ ns(age, 3)", "died ~ income + site:age", "died ~ site + I(age^0 * income)"]
)
@pytest.mark.parametrize("value, kind", [(np.nan, "missing"), (np.inf, "infinite")])
def test_a_bad_value_is_named_by_its_column(formula, value, kind):
    bad = FRAME.copy()
    bad.loc[row := (bad.site == "a").argmax(), "age"] = value
    with pytest.raises(ValueError, match=f"^age has 1 {kind}"):
        fastlogit.fit(bad, formula)
    model = fastlogit.fit(FRAME, formula)
    with pytest.raises(ValueError, match=f"^age has 1 {kind}"):
        model.predict_proba(bad)
    if kind == "missing":
        assert np.flatnonzero(np.isnan(model.decision_function(bad, missing="nan"))).tolist() == [row]


def test_only_the_columns_in_use_are_read():
    untidy = FRAME.assign(when=pd.Timestamp("2020-01-01"), name=FRAME.index.astype(str) + "x", gaps=np.nan)
    expected = fastlogit.fit(FRAME[["age", "sex", "died"]], "died")
    for formula in ("died ~ age + sex", "died ~ . - when - name - gaps - kind - income - (site + grade + smoker)"):
        model = fastlogit.fit(untidy, formula, missing="drop")
        assert_array_equal(model.coef, expected.coef)
        assert_array_equal(model.predict_proba(FRAME[["sex", "age"]]), expected.predict_proba(FRAME))


def test_a_column_with_a_tilde_is_no_formula():
    assert fastlogit.fit(FRAME[["age", "died"]].rename(columns={"died": "died ~ 5y"}), "died ~ 5y").terms == ("age",)


def test_odd_names():
    names = {"age": "age (years)", "income": "class", "grade": "grade.2", "sex": "größe", "died": "a+b"}
    formula = "`a+b` ~ `age (years)` + log(class) + I(`age (years)`^2 / 1e3) + C(grade.2) + größe"
    model = fastlogit.fit(FRAME.rename(columns=names), formula)
    assert model.terms[:4] == ("age (years)", "log(class)", "I(`age (years)`^2/1000.0)", "grade.2[2]")
    assert_allclose(model.coef, fastlogit.fit(FRAME, "died ~ age + log(income) + I(age^2/1000) + C(grade) + sex").coef)


def test_a_column_may_not_share_a_calls_name():
    with pytest.raises(ValueError, match="same term, 'log\\(age\\)'"):
        fastlogit.fit(FRAME.assign(**{"log(age)": FRAME.income}), "died ~ `log(age)` + sex:log(age)")


def test_a_role_is_a_predictor_only_if_the_formula_names_it():
    frame = FRAME[["age", "died"]].assign(clinic=np.arange(600) // 20)
    assert fastlogit.fit(frame, "died ~ .", cluster="clinic").terms == ("age",)
    assert fastlogit.fit(frame, "died ~ . + clinic", cluster="clinic").terms == ("age", "clinic")


def test_a_formula_needs_a_table():
    with pytest.raises(ValueError, match="needs X to be a table"):
        fastlogit.fit(np.ones((5, 2)), "x0 ~ x1")
    with pytest.raises(ValueError, match="must be a table, as in training, with the columns age"):
        fastlogit.fit(FRAME, "died ~ log(age)").predict([[40.0]])
    with pytest.raises(ValueError, match="the table comes first"):
        fastlogit.fit("died ~ age", FRAME)
    with pytest.raises(ValueError, match="asks for an intercept"):
        fastlogit.fit(FRAME, "died ~ 1 + age", fit_intercept=False)
