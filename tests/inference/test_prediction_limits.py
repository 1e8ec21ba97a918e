import naive
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.special import expit, logit, softmax
from studies import FAR_AND_NEAR, fit, new_patients, patients, saved_and_loaded, with_calendar

from fastlogit._model import covariance

TABLE, NEW = patients(), new_patients()
X = TABLE[["x", "dose", "smoker"]].to_numpy()


def test_limits_through_splines_and_interactions_are_those_of_r():
    # p <- predict(m, new, se.fit = TRUE); plogis(p$fit - qnorm(0.95) * p$se.fit), and with +
    limits = fit(TABLE, "y ~ ns(x, 2) * arm + site:dose").predict_interval(NEW, 0.9)
    assert_allclose(limits[:, 0], [0.0224252, 0.5358525, 0.2454174, 0.5015748], rtol=1e-5)
    assert_allclose(limits[:, 1], [0.3251197, 0.7628605, 0.4957855, 0.9717275], rtol=1e-5)


def test_a_survey_has_t_limits():
    # p <- predict(svyglm(...), new); plogis(coef(p) - qt(0.975, m$df.residual) * SE(p)), and with +
    limits = fit(TABLE, "y ~ x + sex", survey_weight="weight", strata="region", cluster="ward").predict_interval(NEW)
    assert_allclose(limits[:, 0], [0.06004956, 0.2556292, 0.4928019, 0.7093703], rtol=1e-5)
    assert_allclose(limits[:, 1], [0.232962, 0.4181643, 0.6311292, 0.8965193], rtol=1e-5)


@pytest.mark.parametrize("container", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_limits_for_matrices_with_an_offset_are_those_of_statsmodels(container, fit_intercept):
    design, offset = naive.with_ones(X) if fit_intercept else X, TABLE.exposure.to_numpy()
    theirs = sm.GLM(TABLE.y.to_numpy(), design, sm.families.Binomial(), offset=offset).fit(cov_type="HC0", tol=1e-12)
    model = fit(container(X), TABLE.y, offset=offset, covariance="HC0", fit_intercept=fit_intercept)
    expected = theirs.get_prediction(design, offset=offset).conf_int()
    assert_allclose(model.predict_interval(container(X), offset=offset), expected, rtol=1e-5)


@pytest.mark.parametrize("reference", ["I", "III"])
def test_each_class_has_limits_from_its_odds_against_the_rest(reference):
    design = naive.with_ones(X)
    theirs = sm.MNLogit(TABLE.stage.factorize(sort=True)[0], design).fit(disp=False)

    def log_odds(theta):
        return logit(softmax(design @ np.vstack([np.zeros(4), theta.reshape(2, 4)]).T, axis=1))

    theta = theirs.params.T.ravel()
    gradient = np.stack([log_odds(theta + step) - log_odds(theta - step) for step in 1e-6 * np.eye(8)], axis=-1) / 2e-6
    stderr = np.sqrt(np.einsum("nki,ij,nkj->nk", gradient, theirs.cov_params(), gradient))
    expected = expit(log_odds(theta)[..., None] + stderr[..., None] * stats.norm.ppf([0.025, 0.975]))
    model = fit(X, TABLE.stage, family="multinomial", reference={"y": reference})
    assert_allclose(model.predict_interval(X), expected, rtol=1e-5)


def test_two_classes_have_the_same_limits_in_either_family():
    limits = fit(TABLE, "y ~ x * site").predict_interval(NEW)
    both = fit(TABLE, "y ~ x * site", family="multinomial").predict_interval(NEW)
    assert_allclose(both, np.stack([1 - limits[:, ::-1], limits], axis=1), rtol=1e-5)


def test_an_aliased_term_changes_nothing():
    expected = fit(TABLE, "y ~ x + arm").predict_interval(NEW)
    assert_allclose(fit(TABLE, "y ~ x + I(2 * x) + arm").predict_interval(NEW), expected, rtol=1e-6)


def test_only_separated_rows_have_no_limits():
    table = TABLE.assign(y=TABLE.y * (TABLE.arm != "c"))
    expected = fit(table[table.arm != "c"], "y ~ x + arm").predict_interval(NEW, unseen="nan")
    assert np.isnan(expected).any(axis=1).tolist() == [False, False, True, False]
    assert_allclose(fit(table, "y ~ x + arm").predict_interval(NEW), expected, rtol=1e-6)


@pytest.mark.parametrize(("far", "near"), FAR_AND_NEAR)
def test_columns_far_from_zero_cost_no_digits(far, near, tmp_path):
    table = with_calendar(TABLE)
    model, expected = fit(table, far), fit(table, near).predict_interval(table)
    for one in (model, saved_and_loaded(model, tmp_path)):
        assert_allclose(one.predict_interval(table), expected, atol=1e-5)


def test_a_model_with_many_coefficients_keeps_its_root_only_where_digits_depend_on_it(monkeypatch):
    monkeypatch.setattr(covariance, "_MOST_ROOTED", 3)
    table = with_calendar(TABLE.assign(x=TABLE.x / 2))
    far, near = (fit(table, formula) for formula in FAR_AND_NEAR[0])
    assert_allclose(far.predict_interval(table), near.predict_interval(table), atol=1e-5)
    assert near._fitted.packed_covariance.exact_root is None
