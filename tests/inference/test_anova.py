import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from studies import FAR_AND_NEAR, fit, patients, saved_and_loaded, with_calendar

TABLE = patients()


# car::Anova(m, test.statistic = "Wald"), and for the last two with vcov. = sandwich::vcovHC(m, "HC3") and
# vcovCL(m, d$ward, type = "HC0")
@pytest.mark.parametrize(
    ("formula", "options", "df", "statistic"),
    [
        (
            "arm * sex * x",
            {},
            {"arm": 2, "sex": 1, "x": 1, "arm:sex": 2, "arm:x": 2, "sex:x": 1, "arm:sex:x": 2},
            [36.15877, 0.2467943, 53.97723, 0.6500205, 0.6132929, 1.920049, 0.2182559],
        ),
        (
            "ns(x, 3) * smoker + site",
            {},
            {"ns(x, 3)": 3, "smoker": 1, "site": 5, "ns(x, 3):smoker": 3},
            [59.16529, 4.125398, 15.64321, 1.221881],
        ),
        ("0 + arm * x", {}, {"arm": 3, "x": 1, "arm:x": 2}, [37.44313, 55.75387, 0.5826818]),
        ("sex + sex:arm + site:x", {}, {"sex": 1, "sex:arm": 4, "site:x": 6}, [0.0392993, 37.6233, 58.7049]),
        (
            "arm * x + sex",
            {"covariance": "HC3"},
            {"arm": 2, "x": 1, "sex": 1, "arm:x": 2},
            [35.62677, 54.14241, 0.2485198, 0.5725606],
        ),
        (
            "arm * x + sex",
            {"cluster": "ward"},
            {"arm": 2, "x": 1, "sex": 1, "arm:x": 2},
            [42.3043, 37.80324, 0.3409621, 0.6990026],
        ),
    ],
)
def test_type_two_tests_are_those_of_car(formula, options, df, statistic):
    table = fit(TABLE, f"y ~ {formula}", **options).anova()
    assert list(zip(table["term"], table["df"], strict=True)) == list(df.items())
    assert_allclose(table["statistic"], statistic, rtol=1e-5)
    chi_squared = stats.chi2.sf(statistic, list(df.values()))
    if "cluster" in options:
        assert (table["p"] > chi_squared).all()  # test_clusters.py has their values
    else:
        assert_allclose(table["p"], chi_squared, rtol=1e-4)


def test_an_empty_cell_costs_its_interaction_a_degree_of_freedom():
    # car::Anova(m, test.statistic = "Wald", singular.ok = TRUE, vcov. = vcov(m, complete = FALSE))
    table = fit(TABLE[(TABLE.arm != "c") | (TABLE.sex != "m")], "y ~ arm * sex + x").anova()
    assert table["df"].tolist() == [2, 1, 1, 1]
    assert_allclose(table["statistic"], [30.54522, 0.01116548, 46.94487, 0.1826516], rtol=1e-5)


def test_a_term_that_is_wholly_aliased_has_no_test():
    table = fit(TABLE, "y ~ x + I(2 * x) + arm").anova()
    assert table["df"].tolist() == [1, 0, 2]
    assert_allclose(table["p"], np.insert(fit(TABLE, "y ~ x + arm").anova()["p"], 1, np.nan), rtol=1e-5)


def test_a_survey_refers_to_f_on_the_degrees_of_freedom_of_its_design():
    # car::Anova(svyglm(..., svydesign(~ward, strata = ~region, weights = ~weight, data = d)), test.statistic = "F")
    table = fit(TABLE, "y ~ arm * x + sex", survey_weight="weight", strata="region", cluster="ward").anova()
    assert_allclose(table["statistic"] / table["df"], [16.71728, 30.0286, 0.3061474, 0.2069397], rtol=1e-5)
    assert table["p"][2] == pytest.approx(0.5868614, rel=1e-5)


def test_a_surveys_joint_test_is_hotellings_on_the_freedom_of_its_t_tests():
    table = fit(TABLE, "y ~ site", survey_weight="weight", strata="region", cluster="ward").anova()
    freedom, df = 28 - 4 + 1 - 6, 5
    assert_allclose(table["p"], stats.f.sf(table["statistic"] / df * freedom / (freedom + df - 1), df, freedom))


def wald(model, *prefixes):
    """That all the coefficients are zero whose names start so."""
    table = model.table()
    is_tested = np.array([term.startswith(prefixes) for term in table["term"]])
    coef = table["coef"][is_tested]
    return coef @ np.linalg.solve(model.covariance[np.ix_(is_tested, is_tested)], coef)


@pytest.mark.parametrize("reference", ["I", "II"])
def test_many_classes_are_tested_together_whichever_is_the_reference(reference):
    first = fit(TABLE, "stage ~ x * site + dose", family="multinomial")
    table = fit(TABLE, "stage ~ x * site + dose", family="multinomial", reference={"stage": reference}).anova()
    crossed = wald(first, "x:")
    assert table["df"].tolist() == [2, 10, 2, 10]
    expected = [wald(first, "x") - crossed, wald(first, "site", "x:") - crossed, wald(first, "dose"), crossed]
    assert_allclose(table["statistic"], expected, rtol=1e-5)


def test_each_column_of_an_array_has_the_test_of_its_coefficient():
    model = fit(TABLE[["x", "dose", "smoker"]].to_numpy(), TABLE.y)
    assert_allclose(model.anova()["p"], model.table()["p"][1:])


def test_a_separated_term_has_no_test_and_the_others_rest_on_the_other_rows():
    table = TABLE.assign(y=TABLE.y * (TABLE.arm != "c"))
    rest = fit(table[table.arm != "c"], "y ~ arm + x + site").anova()
    assert_allclose(fit(table, "y ~ arm + x + site").anova()["statistic"], [np.nan, *rest["statistic"][1:]], rtol=1e-5)


def test_a_term_with_more_coefficients_than_the_clusters_can_test_has_no_test():
    model = fit(TABLE, "y ~ x + site", cluster="region")
    assert_allclose(model.anova()["statistic"], [wald(model, "x"), np.nan])


@pytest.mark.parametrize(("far", "near"), FAR_AND_NEAR)
def test_columns_far_from_zero_cost_no_digits(far, near, tmp_path):
    table = with_calendar(TABLE)
    model, expected = fit(table, far, cluster="ward"), fit(table, near, cluster="ward").anova()["statistic"]
    for one in (model, saved_and_loaded(model, tmp_path)):  # the lower powers of a year do depend on its origin
        assert_allclose(one.anova()["statistic"][-2:], expected[-2:], rtol=1e-4)
