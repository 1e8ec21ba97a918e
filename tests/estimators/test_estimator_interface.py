"""The estimators' parameters and messages, and other tools' use of them."""

import numpy as np
import pandas as pd
import pytest
from estimator_data import X, Y
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastlogit
from fastlogit import LogisticRegression, LogisticRegressionCV

# Other tools warn of what is deprecated in the libraries that they use.
with_other_tools = pytest.mark.filterwarnings("ignore")
each_estimator = pytest.mark.parametrize("estimator", [LogisticRegression(), LogisticRegressionCV(Cs=2, cv=2)])
each_outcome = pytest.mark.parametrize("y", [Y, Y > 0])


def test_alpha_is_the_inverse_of_c():
    for alpha, C in [(4, 0.25), (0, np.inf)]:
        assert_allclose(LogisticRegression(alpha=alpha).fit(X, Y).coef_, LogisticRegression(C=C).fit(X, Y).coef_)
    for alphas, Cs in [(3, [1e-4, 1, 1e4]), ([100, 0], [0.01, np.inf])]:
        new, old = LogisticRegressionCV(alphas=alphas).fit(X, Y), LogisticRegressionCV(Cs=Cs).fit(X, Y)
        for name in ("Cs_", "C_", "alphas_", "alpha_", "coef_"):
            assert_allclose(getattr(new, name), getattr(old, name))


@pytest.mark.parametrize("name", ["LogisticRegression", "LogisticRegressionCV"])
def test_scikit_learns_own_defaults_are_taken(name):
    defaults, ours = getattr(linear_model, name)().get_params(), getattr(fastlogit, name)
    defaults.pop("multi_class", None)
    assert_allclose(ours(**defaults).fit(X, Y).coef_, ours().fit(X, Y).coef_)


@pytest.mark.parametrize(
    "estimator, message",
    [
        (LogisticRegression(C=0), "C must"),
        (LogisticRegression(C=np.nan), "C must"),
        (LogisticRegression(alpha=-1), "alpha must"),
        (LogisticRegression(C=2, alpha=2), "C and alpha"),
        (LogisticRegression(l1_ratio=2), "l1_ratio must"),
        (LogisticRegression(max_iter=-1), "max_iter must"),
        (LogisticRegression(class_weight="even"), "class_weight must"),
        (LogisticRegression(class_weight={0: -1}), "class_weight must"),
        (LogisticRegression(class_weight=dict.fromkeys(range(3), 0)), "class_weight leaves"),
        (LogisticRegressionCV(Cs=[1, -1]), "Cs must"),
        (LogisticRegressionCV(alphas=[np.inf]), "alphas must"),
        (LogisticRegressionCV(Cs=2, alphas=[1]), "Cs and alphas"),
        (LogisticRegressionCV(l1_ratios=[2]), "l1_ratios must"),
    ],
)
def test_errors_name_the_estimators_parameters(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, Y)


@pytest.mark.parametrize("settings", [{"penalty": None, "C": 3}, {"penalty": "l2", "l1_ratio": 0.5}])
def test_a_parameter_that_penalty_overrides_is_named(settings):
    with pytest.warns(fastlogit.FitWarning, match=f"{[*settings][1]}=.* has no effect"):
        LogisticRegression(**settings).fit(X, Y)


def test_advice_on_tables_needs_none_of_fits_options():
    frame = pd.DataFrame({"a": X[:, 0], "g": [*"pq"] * 120})
    fitted, holed = LogisticRegression(C=np.inf).fit(frame, Y), frame.assign(a=frame.a.shift())
    for attempt, ending in [
        (lambda: LogisticRegression().fit(holed, Y), "or leave those rows out$"),
        (lambda: fitted.predict(holed), "or leave those rows out$"),
        (lambda: fitted.predict(frame.assign(g="r")), "finite C"),
        (lambda: LogisticRegression().fit(frame.assign(g=[f"id{row}" for row in range(240)]), Y), "an id; drop it"),
    ]:
        with pytest.raises(ValueError, match=ending):
            attempt()
    with pytest.raises(ValueError, match="missing='drop'"):
        fastlogit.fit(holed, Y > 0)


@pytest.mark.parametrize("estimator", [LogisticRegression(), LogisticRegression(class_weight={0: 0, 1: 0})])
def test_nan_gets_scikit_learns_error(estimator):
    with pytest.raises(ValueError, match="X contains NaN"):
        estimator.fit(np.where(X > 2, np.nan, X), Y)


def test_scikit_learns_twin_takes_the_terms_of_a_table():
    frame = pd.DataFrame({"a": X[:, 0], "g": [*"pq"] * 120})
    estimator = LogisticRegression().fit(frame, Y)
    encoded = pd.get_dummies(frame).set_axis(["a", "g[p]", "g[q]"], axis=1)
    assert_allclose(estimator.to_sklearn().predict_proba(encoded), estimator.predict_proba(frame))


@with_other_tools
@each_estimator
@each_outcome
def test_shap(estimator, y):
    explanation = pytest.importorskip("shap").Explainer(estimator.fit(X, y), X[:50])(X[:5])
    assert_allclose(explanation.values.sum(axis=1) + explanation.base_values, estimator.decision_function(X[:5]))


@with_other_tools
@each_estimator
@each_outcome
def test_eli5(estimator, y):
    eli5, twin = pytest.importorskip("eli5"), estimator.fit(X, y).to_sklearn()
    weights = eli5.format_as_dataframe(eli5.explain_weights(twin)).weight
    assert_allclose(np.sort(weights), np.sort(np.c_[estimator.coef_, estimator.intercept_], axis=None))
    explained = eli5.explain_prediction(twin, X[0]).targets[0]
    assert_allclose(explained.proba, estimator.predict_proba(X)[0, int(explained.target)])


@with_other_tools
@each_estimator
@each_outcome
def test_onnx(estimator, y):
    skl2onnx, runtime, rows = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime"), X.astype(np.float32)
    pipeline = make_pipeline(StandardScaler(), estimator).fit(X, y)
    exported = skl2onnx.to_onnx(make_pipeline(pipeline[:-1], pipeline[-1].to_sklearn()), rows)
    labels, probabilities = runtime.InferenceSession(exported.SerializeToString()).run(None, {"X": rows})
    assert (labels == pipeline.predict(X)).all()
    assert_allclose(pd.DataFrame(probabilities), pipeline.predict_proba(X), atol=1e-5)
