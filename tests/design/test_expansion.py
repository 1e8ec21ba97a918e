"""Which terms and columns a formula expands to."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from studies import fit, new_patients, patients

TABLE = patients()
NUMBERS = TABLE[["y", "x", "dose", "exposure"]].set_axis(["y", "a", "b", "c"], axis=1)


# terms(y ~ ..., data = data.frame(y, a, b, c)), with 1 for its intercept
@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("b:a + c + a", "1 c a b:a"),
        ("a * b * c", "1 a b c a:b a:c b:c a:b:c"),
        ("(a + b + c)^2", "1 a b c a:b a:c b:c"),
        ("(c + b + a)^3 - b:a", "1 c b a c:b c:a c:b:a"),
        ("(a + b):(b + c)", "1 b a:b a:c b:c"),
        ("a * (b + c) - a", "1 b c a:b a:c"),
        ("a + b - a + a", "1 b a"),
        ("a:b + b:a + a", "1 a a:b"),
        ("a * b:c", "1 a b:c a:b:c"),
        (". - b", "1 a c"),
        ("c * .", "1 c a b c:a c:b"),
        (".^2 - a:c", "1 a b c a:b b:c"),
        ("a + b + c - (b - c)", "1 a c"),
        ("a + (b - a)", "1 a b"),
        ("-1 + a", "a"),
        ("a - 1 + b", "a b"),
        ("a + 0", "a"),
        ("0 + a + 1", "1 a"),
        ("a - 0", "1 a"),
        ("a + -1", "a"),
        ("(a - 1) * b", "a b a:b"),
        ("a + b - (b - 1)", "1 a"),
        ("1", "1"),
    ],
)
def test_terms_and_their_order_are_those_of_r(formula, expected):
    for text in (f"y ~ {formula}", f"y~{formula}".replace(" ", "")):
        assert " ".join(fit(NUMBERS, text).table()["term"]).replace("Intercept", "1") == expected


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        *((f"a + {square}", r"I\(a\^2\)") for square in ("a^2", "a**2", "a * a", "a:a", "b:a^2")),
        ("log(b)^3", r"I\(log\(b\)\^3\)"),
        ("a - b", r"takes away b.*I\(a - b\)"),
        ("a + strata(b)", "conditional"),
    ],
)
def test_arithmetic_that_r_would_drop_in_silence_is_refused(formula, advice):
    with pytest.raises(ValueError, match=advice):
        fit(NUMBERS, f"y ~ {formula}")


def test_a_dot_may_stand_for_one_column_or_lack_what_is_taken_away():
    assert fit(NUMBERS[["y", "a"]], "y ~ .^2").terms == ("a",)
    assert fit(NUMBERS, "y ~ . - c", offset="c").terms == ("a", "b")


# colnames(model.matrix(~ ..., d)), with brackets around the levels
@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("arm * sex", "1 arm[b] arm[c] sex[m] arm[b]:sex[m] arm[c]:sex[m]"),
        ("sex:arm", "1 sex[f]:arm[a] sex[m]:arm[a] sex[f]:arm[b] sex[m]:arm[b] sex[f]:arm[c] sex[m]:arm[c]"),
        ("x:arm", "1 x:arm[a] x:arm[b] x:arm[c]"),
        ("x + x:arm", "1 x x:arm[b] x:arm[c]"),
        ("arm + arm:sex", "1 arm[b] arm[c] arm[a]:sex[m] arm[b]:sex[m] arm[c]:sex[m]"),
        ("0 + arm + sex", "arm[a] arm[b] arm[c] sex[m]"),
        ("0 + x + arm", "x arm[a] arm[b] arm[c]"),
        ("0 + x:arm + sex", "sex[f] sex[m] x:arm[a] x:arm[b] x:arm[c]"),
        ("0 + x:arm + x:sex", "x:arm[a] x:arm[b] x:arm[c] x:sex[m]"),
        ("0 + arm * sex", "arm[a] arm[b] arm[c] sex[m] arm[b]:sex[m] arm[c]:sex[m]"),
        ("x:dose + x:sex", "1 x:dose x:sex[m]"),
        (
            "sex:x + sex:arm:x",
            "1 sex[f]:x sex[m]:x sex[f]:x:arm[b] sex[m]:x:arm[b] sex[f]:x:arm[c] sex[m]:x:arm[c]",
        ),
        (
            "sex * x * arm - sex:x",
            "1 sex[m] x arm[b] arm[c] sex[m]:arm[b] sex[m]:arm[c] x:arm[b] x:arm[c] "
            "sex[m]:x:arm[a] sex[m]:x:arm[b] sex[m]:x:arm[c]",
        ),
        (
            "poly(x, 2):sex",
            "1 poly(x, 2)[1]:sex[f] poly(x, 2)[2]:sex[f] poly(x, 2)[1]:sex[m] poly(x, 2)[2]:sex[m]",
        ),
    ],
)
def test_levels_get_a_coefficient_by_the_rules_of_r(formula, expected):
    assert " ".join(fit(TABLE, f"y ~ {formula}").table()["term"]).replace("Intercept", "1") == expected


def column_named(name, table):
    """What a coefficient's name says that it multiplies."""
    product = np.ones(len(table))
    for piece in name.split(":") if name != "Intercept" else ():
        column, _, level = piece.removesuffix("]").partition("[")
        product = product * (table[column].astype(str) == level if level else table[column])
    return product


@pytest.mark.parametrize(
    "formula",
    [
        "sex * x * smoker",
        "site * x + arm * sex + dose",  # sparse, coded and dense blocks, against the order of the design
        "arm:sex:x + site + dose:site",
        "0 + x:site + C(count) * sex",
        "(arm + sex + x)^3",
    ],
)
def test_each_coefficient_belongs_to_the_column_that_it_names(formula, backend):
    model = fit(TABLE[:400], f"y ~ {formula}", backend=backend)
    table = model.table()
    design = np.column_stack([column_named(name, TABLE) for name in table["term"]])
    expected = sm.Logit(TABLE.y[:400].to_numpy(), design[:400]).fit(disp=False)
    assert_allclose(table["coef"], expected.params, atol=1e-7)
    assert_allclose(table["stderr"], expected.bse, rtol=1e-5)
    assert_allclose(model.decision_function(TABLE[400:]), design[400:] @ expected.params, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "function"),
    [
        ("log(dose)", lambda x, dose: np.log(dose)),
        ("log1p(dose)", lambda x, dose: np.log(1 + dose)),
        ("exp(x/3)", lambda x, dose: np.exp(x / 3)),
        ("sqrt(abs(x))", lambda x, dose: np.abs(x) ** 0.5),
        ("I(-x^2)", lambda x, dose: -(x**2)),
        ("I(dose^-2 * x)", lambda x, dose: x / dose**2),
        ("I(2^dose^0.5)", lambda x, dose: 2 ** np.sqrt(dose)),
        ("I(x - dose - 1e-1/dose/2)", lambda x, dose: x - dose - 0.05 / dose),
    ],
)
def test_a_call_is_the_column_that_it_computes(call, function):
    new = new_patients()
    model, plain = fit(TABLE, f"y ~ {call}"), fit(TABLE.assign(made=function(TABLE.x, TABLE.dose)), "y ~ made")
    assert_allclose(model.coef, plain.coef, rtol=1e-7)
    expected = plain.decision_function(new.assign(made=function(new.x, new.dose)))
    assert_allclose(model.decision_function(new), expected, rtol=1e-7)


def test_backticks_and_dots_name_columns():
    odd = TABLE.rename(columns={"x": "x + 1", "dose": "dose.mg", "sex": "sex at birth", "y": "is ill"})
    model = fit(odd, "`is ill` ~ `x + 1` * `sex at birth` + log(dose.mg) + I(`x + 1`^2)")
    assert_allclose(model.coef, fit(TABLE, "y ~ x * sex + log(dose) + I(x^2)").coef)


def test_a_factor_with_one_level_adds_nothing():
    table = TABLE.assign(country="uk")
    model, without = fit(table, "y ~ country * x * arm"), fit(table, "y ~ x * arm")
    assert model.terms == without.terms
    assert_allclose(model.coef, without.coef)
