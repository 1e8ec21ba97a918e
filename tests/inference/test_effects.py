import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.special import softmax
from studies import FAR_AND_NEAR, fit, indicators, patients, saved_and_loaded, with_calendar

import fastlogit
from fastlogit._inference.effects import risk_curves

TABLE = patients()
FORMULA = "arm + x + smoker + log(dose) + I(x^2 / dose) + arm:smoker + x:site"
STEP = 1e-4


def design(table):
    """The columns of `FORMULA`."""
    arms, x, smoker = indicators(table.arm, "bc"), table[["x"]].to_numpy(), table[["smoker"]].to_numpy()
    calls = np.log(table.dose), table.x**2 / table.dose
    return np.column_stack(
        [np.ones(len(x)), arms, x, smoker, *calls, arms * smoker, x * indicators(table.site, "lmnop")]
    )


def contrasts(table):
    """For each effect of `FORMULA`, two versions of the table and the distance between them."""
    found = {("arm", level): (table.assign(arm=level), table.assign(arm="a"), 1) for level in "bc"}
    found |= {("site", level): (table.assign(site=level), table.assign(site="k"), 1) for level in "lmnop"}
    found["smoker", None] = table.assign(smoker=1), table.assign(smoker=0), 1
    for name in ("x", "dose"):
        found[name, None] = *(table.assign(**{name: table[name] + step}) for step in (STEP, -STEP)), 2 * STEP
    return found


def labels(found):
    return list(zip(found["variable"], found["level"], strict=True))


def assert_same_effects(found, expected, rtol=1e-6):
    for column in ("effect", "stderr"):
        assert_allclose(found[column], expected[column], rtol=rtol, atol=1e-9)


def test_effects_are_those_of_marginaleffects():
    # avg_slopes(glm(y ~ x * arm + smoker + log(dose), binomial, d))
    found = fastlogit.effects(fit(TABLE, "y ~ x * arm + smoker + log(dose)"), TABLE)
    assert labels(found) == [("x", None), ("arm", "b"), ("arm", "c"), ("smoker", None), ("dose", None)]
    assert_allclose(found["effect"], [0.1409034, 0.272537, -0.0191554, -0.09633129, -0.05376896], rtol=1e-5)
    assert_allclose(found["stderr"], [0.01475781, 0.04962428, 0.05264546, 0.04072098, 0.0356574], rtol=1e-5)


@pytest.mark.parametrize(
    ("outcome", "options", "weight"),
    [
        ("y", {"sample_weight": "count", "offset": "exposure"}, TABLE["count"]),
        ("events", {"trials": "n", "sample_weight": "count"}, TABLE.n * TABLE["count"]),
        ("y", {"survey_weight": "weight", "strata": "region", "cluster": "ward"}, TABLE.weight),
        ("y", {"firth": True}, None),
        ("stage", {"family": "multinomial", "sample_weight": "count"}, TABLE["count"]),
    ],
    ids=["weights and offset", "trials", "survey", "firth", "multinomial"],
)
def test_effects_and_their_errors_agree_with_numerical_derivatives(outcome, options, weight):
    model = fit(TABLE, f"{outcome} ~ {FORMULA}", **options)
    found, pairs = fastlogit.effects(model, TABLE, level=0.9), contrasts(TABLE)
    order = [pairs[label] for label in labels(found)[: len(pairs)]]
    designs = np.array([[design(after), design(before)] for after, before, _ in order])
    offset = TABLE[["exposure"]].to_numpy() if "offset" in options else 0

    def averages(coef):
        eta = designs @ coef.reshape(-1, designs.shape[-1]).T + offset
        risks = np.average(softmax(np.insert(eta, 0, 0, axis=-1), axis=-1), axis=2, weights=weight)
        by_class = (risks[:, 0] - risks[:, 1]).T / [distance for *_, distance in order]
        return by_class.ravel() if (model.family == "multinomial") else by_class[1]

    coef = model.table()["coef"]
    gradient = np.array([averages(coef + step) - averages(coef - step) for step in STEP * np.eye(coef.size)]) / STEP / 2
    effect, stderr = averages(coef), np.sqrt(np.diag(gradient.T @ model.covariance @ gradient))
    assert_same_effects(found, {"effect": effect, "stderr": stderr}, rtol=1e-5)
    law = stats.t(28 - 4 + 1 - coef.size) if "strata" in options else stats.norm
    assert_allclose(found["p"], 2 * law.sf(np.abs(effect / stderr)), rtol=1e-3)
    assert_allclose(found["upper"], effect + law.ppf(0.95) * stderr, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"alpha": 0.01, "l1_ratio": 0.5}], ids=["plain", "penalised"])
@pytest.mark.parametrize(("outcome", "family"), [("y", "binomial"), ("stage", "multinomial")])
def test_effects_through_curves_are_changes_in_the_mean_prediction(outcome, family, options):
    formula = f"{outcome} ~ ns(x, 3) * smoker + bs(log(dose), 4) + arm + site:poly(dose, 1):x"
    model, pairs = fit(TABLE, formula, family=family, **options), contrasts(TABLE)
    found = fastlogit.effects(model, TABLE)
    changes = [
        (model.predict_proba(after) - model.predict_proba(before)).mean(axis=0) / distance
        for after, before, distance in map(pairs.get, labels(found)[: len(pairs)])
    ]
    assert_allclose(
        found["effect"], np.transpose(changes)[0 if (model.family == "multinomial") else 1 :].ravel(), atol=1e-7
    )
    assert np.isnan(found["stderr"]).tolist() == [bool(options)] * len(found["stderr"])


@pytest.mark.parametrize("container", [np.asarray, np.float32, sparse.csr_array, sparse.csc_matrix])
def test_effects_for_matrices_are_those_of_statsmodels(container):
    X = np.column_stack([TABLE.x * (TABLE.arm == "b"), TABLE.dose + 20, TABLE.smoker]).astype(np.float32).astype(float)
    logit = sm.Logit(TABLE.y.to_numpy(), sm.add_constant(X)).fit(disp=False)
    slopes, differences = logit.get_margeff(), logit.get_margeff(dummy=True)
    expected = {
        "effect": [*slopes.margeff[:2], differences.margeff[2]],
        "stderr": [*slopes.margeff_se[:2], differences.margeff_se[2]],
    }
    assert_same_effects(fastlogit.effects(fit(container(X), TABLE.y), container(X)), expected, rtol=1e-5)


def test_frequencies_count_as_copies_of_rows():
    model, copies = fit(TABLE, f"y ~ {FORMULA}"), TABLE.loc[TABLE.index.repeat(TABLE["count"])]
    assert_same_effects(fastlogit.effects(model, TABLE, sample_weight="count"), fastlogit.effects(model, copies))


def test_partitions_and_long_tables_give_the_same_effects(tmp_path):
    model, ordered = fit(TABLE, f"y ~ {FORMULA}", sample_weight="count"), TABLE.sort_values(["smoker", "arm"])
    for number, rows in enumerate([ordered[:30], ordered[30:300], ordered[300:]]):
        rows.to_parquet(tmp_path / f"{number}.parquet", index=False)
    for X in (fastlogit.scan(tmp_path), dd.from_pandas(TABLE, npartitions=3), pd.concat([TABLE] * 100)):
        assert_same_effects(fastlogit.effects(model, X), fastlogit.effects(model, TABLE))


def test_a_zero_one_column_gives_a_difference_among_those_who_all_have_a_one():
    model, smokers = fit(TABLE, "y ~ smoker * x"), TABLE[TABLE.smoker == 1]
    change = model.predict_proba(smokers) - model.predict_proba(smokers.assign(smoker=0))
    assert_allclose(fastlogit.effects(model, smokers)["effect"][0], change[:, 1].mean())


def test_a_continuous_column_gives_a_slope_where_it_is_held_at_zero():
    model = fit(TABLE, "y ~ x + arm")
    at_zero, beside_zero = (fastlogit.effects(model, TABLE.assign(x=value)) for value in (0.0, 1e-9))
    assert_same_effects(at_zero, beside_zero)


def test_a_change_that_needs_an_empty_cell_has_no_effect():
    table = TABLE[(TABLE.arm != "c") | (TABLE.sex != "m")]
    found = fastlogit.effects(fit(table, "y ~ arm * sex + x"), table)
    assert labels(found) == [("arm", "b"), ("arm", "c"), ("sex", "m"), ("x", None)]
    assert np.isnan(found["effect"]).tolist() == np.isnan(found["stderr"]).tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("formula", "has_none"),
    [("y ~ arm * x", [False, True, True]), ("y ~ x + I(x^2) + I(x^4)", [True])],
    ids=["difference", "slope"],
)
def test_an_aliased_term_is_moved_even_if_its_cells_add_up_to_zero(formula, has_none):
    balanced = TABLE.assign(arm=np.repeat(list("abc"), 160), x=[-1.0, 1.0] * 160 + [0.0] * 160)
    assert np.isnan(fastlogit.effects(fit(balanced, formula), balanced)["effect"]).tolist() == has_none


def test_separated_rows_add_nothing_to_a_slope_and_their_level_has_no_error():
    table = TABLE.assign(y=TABLE.y * (TABLE.arm != "c"))
    rest, model = table[table.arm != "c"], fit(table, "y ~ x + arm")
    found, among_rest = fastlogit.effects(model, table), fastlogit.effects(fit(rest, "y ~ x + arm"), rest)
    for column in ("effect", "stderr"):
        assert_allclose(found[column][0], among_rest[column][0] * len(rest) / len(table), rtol=1e-6)
    assert_allclose(found["effect"][2], -model.predict_proba(table.assign(arm="a"))[:, 1].mean())
    assert np.isnan(found["stderr"]).tolist() == [False, False, True]


@pytest.mark.parametrize(("far", "near"), FAR_AND_NEAR)
def test_columns_far_from_zero_cost_no_digits(far, near, tmp_path):
    table = with_calendar(TABLE)
    model, expected = fit(table, far), fastlogit.effects(fit(table, near), table)
    for one in (model, saved_and_loaded(model, tmp_path)):
        found = fastlogit.effects(one, table)
        assert_allclose([found["effect"], found["stderr"]], [expected["effect"], expected["stderr"]], rtol=1e-5)


def test_an_empty_cell_at_a_reference_level_leaves_no_effect_to_chance():
    table = TABLE[(TABLE.arm != "a") | (TABLE.sex != "m")]
    model = fit(table, "y ~ arm * sex + x")
    found = fastlogit.effects(model, table)
    assert np.isnan(found["effect"]).tolist() == np.isnan(found["stderr"]).tolist() == [True, True, True, False]
    assert np.isnan(risk_curves(model, table, "arm", None, 0.95, {}, 10).risk).ravel().tolist() == [True, False, False]


def test_a_curve_has_no_point_in_an_empty_cell():
    table = TABLE[(TABLE.arm != "c") | (TABLE.sex != "m")]
    risk = risk_curves(fit(table, "y ~ arm * sex + x"), table, "arm", "sex", 0.95, {}, 10).risk[..., 0]
    assert np.isnan(risk).tolist() == [[False] * 3, [False, False, True]]


def test_a_curve_takes_its_variable_to_be_known_and_its_quartiles_from_known_values():
    table = TABLE.assign(x=TABLE.x.mask(TABLE.index % 3 == 0))
    model = fastlogit.fit(table, "y ~ x + arm", missing="indicate")
    curves = risk_curves(model, table, "arm", "x", 0.95, {}, 10)
    assert_allclose(curves.groups, table.x.quantile([0.25, 0.5, 0.75]))
    assert_allclose(curves.risk[0, 1], model.predict_proba(table.assign(x=curves.groups[0], arm="b"))[:, 1].mean())


def test_a_matrix_cannot_say_what_a_constant_column_is():
    model = fastlogit.fit(TABLE[["x"]].to_numpy(), TABLE.y)
    with pytest.warns(fastlogit.FitWarning, match="only 0s or only 1s in x0"):
        fastlogit.effects(model, [[0.0]])
