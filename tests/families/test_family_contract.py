"""What every family must do. A new family is one more entry in `CASES`."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import steep
from many_classes import as_trees, simulate, with_separation
from numpy.testing import assert_allclose, assert_equal
from scipy import optimize, sparse, special, stats
from sklearn import metrics, model_selection
from studies import altered, saved_and_loaded

import fastlogit
from fastlogit._families import FAMILIES
from fastlogit._options import Options
from fastlogit._prepare import prepare
from fastlogit.backends.protocol import DIAGONAL, HESSIAN

pytestmark = pytest.mark.filterwarnings("ignore::fastlogit.SeparationWarning", "ignore::fastlogit.CollinearityWarning")


@dataclass
class Case:
    family: str
    simulate: Callable  # from the numbers of rows and terms to X, and the place of each row's class
    oracle: Callable  # from y and a design to statsmodels' model
    reported: slice  # the classes that have effects, limits, metrics and penalised coefficients
    own: Callable  # from a label to the options that single out that class

    def __post_init__(self):
        self.X, self.y = self.simulate(300, 3)
        self.trees, self.fit = as_trees(*self.simulate(240, 2)), partial(fastlogit.fit, family=self.family)
        self.is_own = np.eye(self.y.max() + 1)[self.y]

    def fitted(self, situation):
        """The model, and its data."""
        X, y, options = SITUATIONS[situation](self)
        return self.fit(X, y, **options), X


def against(label):
    return {"reference": {"y": label}}


CASES = {
    "binomial": Case("binomial", partial(simulate, n_classes=2), sm.Logit, slice(1, 2), lambda y: {"positive": y}),
    "steep": Case("steep", partial(simulate, n_classes=2), steep.oracle, slice(1, 2), lambda y: {"positive": y}),
    "two classes": Case("multinomial", partial(simulate, n_classes=2), sm.MNLogit, slice(None), against),
    "four classes": Case("multinomial", partial(simulate, n_classes=4), sm.MNLogit, slice(None), against),
}
COUNTS, FRACTIONS, CLUSTERS = np.arange(300) % 3, np.linspace(0.1, 3, 300), np.arange(300) // 4
SPARED = {"alpha": 0.1, "penalty_factor": {"soil": 0, "one": 0}}
SITUATIONS = {
    "plain": lambda case: (case.trees, "tree", {}),
    "robust": lambda case: (case.trees, "tree", {"covariance": "HC3", **case.own("birch")}),
    "no intercept": lambda case: (case.trees, "tree", {"fit_intercept": False}),
    "no terms": lambda case: (case.trees[["tree"]], "tree", {}),
    "aliased": lambda case: (case.trees.assign(twice=2 * case.trees.girth), "tree", {}),
    "separated": lambda case: (with_separation(case.trees, "birch"), "tree", {}),
    "separated, singled out": lambda case: (with_separation(case.trees, "birch"), "tree", case.own("birch")),
    "wholly separated": lambda case: (case.trees.sort_values("girth"), np.sort(case.trees.tree), {}),
    "ridge": lambda case: (case.trees, "tree", {"alpha": 0.1, **case.own("birch")}),
    "lasso": lambda case: (case.trees, "tree", {"alpha": 0.02, "l1_ratio": 1}),
    "spared": lambda case: (with_separation(case.trees, "birch").assign(one=1), "tree", SPARED),
    "sparse": lambda case: (sparse.csr_array(case.X), case.y, {"alpha": 0.03, "l1_ratio": 1}),
    "wide": lambda case: (*case.simulate(15, 70), {}),
    "frequencies": lambda case: (case.X, case.y, {"sample_weight": COUNTS}),
    "survey": lambda case: (case.X, case.y, {"sample_weight": FRACTIONS}),
    "survey, clustered": lambda case: (case.X, case.y, {"sample_weight": FRACTIONS, "cluster": CLUSTERS}),
    "survey, robust": lambda case: (case.X, case.y, {"sample_weight": FRACTIONS, "covariance": "HC1"}),
    "survey, ridge": lambda case: (case.X, case.y, {"sample_weight": FRACTIONS, "alpha": 0.1}),
    "descent": lambda case: (case.X, case.y, {"solver": "gd", "tol": 0, "max_epochs": 3}),
    "boolean labels": lambda case: (case.X, case.y > 0, case.own(True)),
    "mixed labels": lambda case: (case.X, np.array([1, "1", 2.5, "a: b"], object)[case.y], {}),
}


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    monkeypatch.setitem(FAMILIES, "steep", steep.Steep())
    return CASES[request.param]


def rows_and_points(case, backend="numpy"):
    """A weighted part, some coefficients that leave many of its rows all but certain, and a step."""
    roles, options = {"y": case.y, "sample_weight": 1 + COUNTS}, Options(family=case.family, backend=backend)
    data = prepare(case.X, roles, options).data
    return next(data.map(lambda part: part)), *np.random.default_rng(0).normal(size=(2, data.size))


def differences(function, at, along):
    return np.array([(function(at + 1e-6 * one) - function(at - 1e-6 * one)) / 2e-6 for one in along])


def test_derivatives_are_those_of_the_loss(case, backend):
    part, theta, step = rows_and_points(case, backend)
    family, loss, axes = part.family, part.loss, np.eye(theta.size)
    value, gradient, hessian = loss.evaluate(theta, HESSIAN)
    assert_allclose(value, -(1 + COUNTS) @ family.log_probabilities(part.times(theta))[np.arange(300), case.y])
    assert_allclose(gradient, differences(lambda at: loss.evaluate(at, HESSIAN).loss, theta, axes), 1e-6, 1e-5)
    assert_allclose(hessian, differences(lambda at: loss.evaluate(at, HESSIAN).gradient, theta, axes), 1e-6, 1e-5)
    assert_allclose(loss.evaluate(theta, DIAGONAL).hessian[1], hessian.diagonal())
    assert_allclose(loss.hessian_times(theta, step), hessian @ step)
    assert_allclose(sum(moves.T @ weighted for _, moves, weighted in loss.curved(theta, axes)), hessian, atol=1e-10)


@pytest.mark.parametrize("length", [1e-3, 0.1, 1])
def test_no_curvature_changes_by_more_than_its_bound(case, length):
    """Row by row, as one row's curvature could hide behind the others'."""
    part, theta, step = rows_and_points(case)
    for row in (part.take(np.array([at])).centred(part.centre) for at in range(0, 300, 7)):
        bound = row.loss.curvature_change(theta, length * step, False) * (1 + 1e-9)
        before, after = (row.loss.hessian(at, None) for at in (theta, theta + length * step))
        for less, more in ((before, after), (after, before)):
            assert np.linalg.eigvalsh(np.exp(bound) * more - less)[0] > -1e-9 * np.exp(bound) * more.trace()
        _, residual, curvature = row.loss.derivatives(theta)
        assert curvature.max() <= part.family.max_curvature and np.abs(residual).max() <= part.family.max_residual
        gradient = row.loss.evaluate(theta, HESSIAN).gradient
        assert np.abs(length * before @ step).max() <= bound * np.abs(gradient).max()


def test_the_jacobians_are_those_of_the_risks(case):
    family = rows_and_points(case)[0].family
    eta, rates = np.random.default_rng(0).normal(size=(2, family.n_predictors, 20))
    axes, risks = np.eye(family.n_predictors)[:, :, None], family.risks(eta)

    def slopes(at):
        return (family.jacobian(at, family.risks(at)) * rates).sum(axis=1)

    assert_allclose(family.jacobian(eta, risks), differences(family.risks, eta, axes).swapaxes(0, 1), atol=1e-8)
    assert_allclose(family.slope_jacobian(eta, risks, rates), differences(slopes, eta, axes).swapaxes(0, 1), atol=1e-8)


def test_odds_ratios_are_ratios_of_odds(case):
    model = case.fit(case.X, case.y)
    odds = [chances[1:] / chances[0] for chances in model.predict_proba(np.array([[0, 0, 0], [0, 0, 1.0]]))]
    assert_allclose(model.table()["odds_ratio"][3::4], odds[1] / odds[0])


def test_errors_of_effects_follow_from_the_covariance(case):
    model = case.fit(case.X, case.y)
    is_listed, found = model._fitted.is_listed, fastlogit.effects(model, case.X)

    def effects(listed):
        both = np.zeros(is_listed.shape)
        both[is_listed] = listed
        return fastlogit.effects(altered(model, intercept=both[..., 0], coef=both[..., 1:]), case.X)["effect"]

    gradients = differences(effects, model.table()["coef"], np.eye(is_listed.sum()))
    assert_allclose(found["stderr"] ** 2, (gradients.T @ model.covariance @ gradients).diagonal(), rtol=1e-5)


@pytest.mark.parametrize("kind", ["classical", "HC0"])
def test_estimates_and_likelihood_ratios_are_the_oracles(case, kind, backend):
    model, counts = case.fit(case.X, case.y, covariance=kind, backend=backend), np.bincount(case.y)
    designs, errors = (sm.add_constant(case.X[:, :width]) for width in (1, 3)), kind.replace("classical", "nonrobust")
    smaller, theirs = (case.oracle(case.y, design).fit(disp=0, cov_type=errors) for design in designs)
    assert (model.family, model.converged) == (case.family, True) and len(pickle.dumps(model)) < case.X.nbytes
    assert_allclose(model.table()["coef"], theirs.params.T.ravel(), atol=1e-7)
    assert_allclose(model.table()["stderr"], theirs.bse.T.ravel(), rtol=1e-5)
    assert_allclose(model.covariance, theirs.cov_params(), rtol=1e-5, atol=1e-8)
    assert_allclose(model.predict_proba(case.X)[:, case.reported].squeeze(), theirs.predict(), atol=1e-7)
    assert_allclose([model.loglik, model.aic, model.bic], [theirs.llf, theirs.aic, theirs.bic])
    assert_allclose(model.null_loglik, counts @ np.log(counts / 300))
    ratio, df = 2 * (theirs.llf - smaller.llf), theirs.params.size - smaller.params.size
    found = fastlogit.compare(case.fit(case.X[:, :1], case.y, **case.own(1)), case.fit(case.X, case.y))
    assert_allclose(found, [ratio, df, stats.chi2.sf(ratio, df)], rtol=1e-7)


def test_an_aliased_column_changes_nothing(case):
    with pytest.warns(fastlogit.CollinearityWarning, match="left out x3, which"):
        model = case.fit(np.c_[case.X, case.X.sum(axis=1)], case.y)
    assert model.aliased == ("x3",) and not model.coef[..., 3].any()
    assert_allclose(model.coef[..., :3], case.fit(case.X, case.y).coef, atol=1e-7)


@pytest.mark.parametrize("situation", SITUATIONS)
def test_predictions_agree_with_each_other(case, situation):
    model, X = case.fitted(situation)
    chances, classes = model.predict_proba(X), np.array(model.classes, object)
    assert_allclose(chances.sum(axis=1), 1)
    assert_allclose(np.exp(model.predict_log_proba(X)), chances, rtol=1e-12)
    assert list(model.predict(X)) == list(classes[chances.argmax(axis=1)])
    assert model.predict_proba(X[:0]).shape == model.predict_log_proba(X[:0]).shape == (0, classes.size)
    assert model.predict(X[:0]).shape == (0,)


@pytest.mark.parametrize("situation", SITUATIONS)
def test_files_and_pickles_are_exact_and_immutable(case, situation, tmp_path):
    model, X = case.fitted(situation)
    names = "family alpha terms coef intercept covariance aliased separated undetermined n_rows loglik null_loglik aic"
    for copy in (model, saved_and_loaded(model, tmp_path), pickle.loads(pickle.dumps(model))):
        for name in [*names.split(), "bic", "backend", "solver", "converged", "epochs", "loss_history"]:
            assert_equal(getattr(copy, name), getattr(model, name), name)
        assert_equal([copy.table(), copy.decision_function(X)], [model.table(), model.decision_function(X)])
        assert (repr(copy.classes), str(copy.summary())) == (repr(model.classes), str(model.summary()))
        assert not any(np.ndim(values) and values.flags.writeable for values in (copy.coef, copy.intercept))
        with pytest.raises(AttributeError):
            copy.intercept = 0


@pytest.mark.parametrize("situation", ["plain", "ridge", "aliased", "separated", "wholly separated"])
def test_the_summary_shows_each_coefficient_or_why_it_has_none(case, situation):
    model = case.fitted(situation)[0]
    table, lines = model.table(), str(model.summary()).splitlines()
    for term, coef, line in zip(table["term"], table["coef"], lines[-len(table["term"]) :], strict=True):
        assert term in line.split() and term in model.summary()._repr_html_()
        assert line.endswith(" aliased") == (term in model.aliased)
        assert line.endswith((" separated", " undetermined")) == np.isinf(coef)
        if np.isfinite(coef) and term not in model.aliased:
            assert float(line.split(term)[1].split()[0]) == pytest.approx(coef, rel=1e-3)
    assert sum(line.endswith(" undetermined") for line in lines) == len(model.undetermined)
    assert [bool(model.aliased), bool(model.separated)] == [word in situation for word in ("aliased", "separated")]


@pytest.mark.parametrize("situation", ["plain", "separated", "spared"])
def test_rows_that_cannot_be_scored(case, situation):
    model, frame = case.fitted(situation)
    rows = frame[:4].assign(soil=["peat", None, "sand", "clay"], girth=[1, 1, 1, np.nan])
    for method in (model.decision_function, model.predict_proba, model.predict_log_proba):
        scores = method(rows, unseen="nan", missing="nan")
        assert np.isnan(scores[[0, 1, 3]]).all()
        assert_allclose(scores[2], method(rows[2:3])[0])
    assert pd.isna(model.predict(rows, unseen="nan", missing="nan")).tolist() == [True, True, False, True]
    spoilt = pd.concat([rows[:2], frame])
    found = fastlogit.evaluate(model, spoilt, "tree", unseen="drop", missing="drop")
    assert (found.n_rows, found.dropped) == (240, 2) and found == fastlogit.evaluate(model, frame, "tree")
    for message, call in {
        "missing='nan'": partial(model.predict, rows, unseen="nan"),
        "peat": partial(model.predict, rows, missing="nan"),
        "unseen='drop'": partial(fastlogit.evaluate, model, spoilt, "tree", missing="drop"),
        "y has 'oak', but the model's classes are": partial(fastlogit.evaluate, model, frame, ["oak"] * 240),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_new_level_counts_as_zero_under_a_penalty(case):
    model, row = case.fitted("ridge")[0], pd.DataFrame({"soil": ["peat"], "height": 4, "girth": 1, "tree": "ash"})
    for score in (partial(model.predict, row), partial(fastlogit.evaluate, model, row, "tree")):
        with pytest.warns(fastlogit.FitWarning, match="contributes zero"):
            score()
        with pytest.raises(ValueError, match="'peat' in 1 row"):
            score(unseen="raise")
    with pytest.warns(fastlogit.FitWarning, match="contributes zero"):
        assert_allclose(model.decision_function(row)[0], model.intercept + model.coef[..., -2:] @ [4, 1])


def in_parts(frame, source, folder):
    if source == "dask":
        return dd.from_pandas(frame, npartitions=4)
    if source == "folders":
        frame.to_parquet(folder, partition_cols=["tree"], index=False)
        return fastlogit.scan(sorted(folder.glob("*/*.parquet"), reverse=True))
    for start in range(0, 240, 60):
        getattr(frame[start : start + 60], f"to_{source}")(folder / f"{start:03}.{source}", index=False)
    return fastlogit.scan(folder)


@pytest.mark.parametrize("source", ["csv", "parquet", "folders", "dask"])
@pytest.mark.parametrize("situation", ["robust", "lasso", "separated"])
def test_partitions_that_lack_a_class(case, situation, source, tmp_path):
    frame, y, options = SITUATIONS[situation](case)
    frame = frame.sort_values(y, ascending=False, ignore_index=True)  # the first class to appear is the last in order
    parts = in_parts(frame, source, tmp_path)
    model, expected = (case.fit(X, y, **options) for X in (parts, frame))
    assert (model.classes, model.separated) == (expected.classes, expected.separated)
    pd.testing.assert_frame_equal(pd.DataFrame(model.table()), pd.DataFrame(expected.table()), atol=1e-6)
    assert_allclose(model.predict_proba(parts), expected.predict_proba(frame), atol=1e-7)
    assert list(model.predict(parts)) == list(expected.predict(frame))
    assert fastlogit.evaluate(model, parts, y) == pytest.approx(fastlogit.evaluate(model, frame, y))
    if (situation, source) == ("separated", "csv"):
        path = partial(fastlogit.fit_path, family=case.family, alphas=3, l1_ratio=0.5)
        assert_allclose(*(path(X, y).coefs for X in (parts, frame)), atol=1e-5)
        assert_allclose(*(fastlogit.profile_intervals(expected, X, y) for X in (parts, frame)), atol=1e-5)
        assert_allclose(*(fastlogit.diagnose(expected, X, y).vif for X in (parts, frame)))


def test_a_dask_array_with_an_empty_chunk(case):
    X, y, chunks = case.X[np.argsort(case.y)], np.sort(case.y), (20, 0, 200, 80)
    model = case.fit(lazy := da.from_array(X, (chunks, 3)), da.from_array(y, (chunks,)))
    assert_allclose(model.coef, case.fit(X, y).coef, atol=1e-7)
    assert_allclose(model.predict_proba(lazy), model.predict_proba(X))


@pytest.mark.parametrize("situation", ["plain", "ridge"])
def test_effects_are_changes_in_the_mean_prediction(case, situation):
    model, frame = case.fitted(situation)

    def mean(**columns):
        return model.predict_proba(frame.assign(**columns))[:, case.reported].mean(axis=0)

    levels = [mean(soil=level) - mean(soil="clay") for level in ("loam", "sand")]
    slopes = [(mean(**{x: frame[x] + 1e-5}) - mean(**{x: frame[x] - 1e-5})) / 2e-5 for x in ("height", "girth")]
    assert_allclose(fastlogit.effects(model, frame)["effect"], np.transpose(levels + slopes).ravel(), atol=1e-8)


@pytest.mark.parametrize("situation", ["plain", "robust", "aliased", "survey, clustered"])
def test_limits_hold_their_prediction_and_widen_with_the_level(case, situation):
    model, X = case.fitted(situation)
    chances = model.predict_proba(X)[:, case.reported]
    inner, outer = (model.predict_interval(X, level).reshape(*chances.shape, 2) for level in (0.5, 0.95))
    assert (np.diff([outer[..., 0], inner[..., 0], chances, inner[..., 1], outer[..., 1]], axis=0) > 0).all()
    assert 0 <= outer.min() < outer.max() <= 1


@pytest.mark.parametrize("kind", ["classical", "HC0", "HC1", "HC2", "HC3", "clustered"])
def test_frequencies_are_repeated_rows(case, kind):
    def results(rows, **weight):
        errors = {"cluster": rows % 25} if kind == "clustered" else {"covariance": kind}
        model = case.fit(X := case.X[rows], y := case.y[rows], **weight, **errors)
        scores, effects = fastlogit.evaluate(model, X, y, **weight), fastlogit.effects(model, X, **weight)
        figures = [model.loglik, model.null_loglik, model.bic, *scores.values(), *effects["effect"], *effects["stderr"]]
        return np.r_[model.table()["coef"], model.covariance.ravel(), figures]

    rows = np.arange(300)
    assert_allclose(results(rows, sample_weight=COUNTS), results(np.repeat(rows, COUNTS)), rtol=1e-6, atol=1e-8)


def direct_metrics(case, model, rows, weight):
    X, y, is_own, weighted = case.X[rows], case.y[rows], case.is_own[rows], {"sample_weight": weight}
    chances, predicted = model.predict_proba(X), model.predict(X)
    tables = metrics.multilabel_confusion_matrix(y, predicted, **weighted)[case.reported]
    ones, binomial = np.ones(len(y)), sm.families.Binomial()
    shifts = [
        sm.GLM(is_event, ones, binomial, special.logit(chance), freq_weights=weight).fit().params[0]
        for is_event, chance in zip(is_own.T, chances.T, strict=True)
    ]

    def loss(x):
        return -weight @ (special.log_softmax(x[0] * np.log(chances) + np.r_[0, x[1:]], axis=1) * is_own).sum(axis=1)

    return {
        "accuracy": metrics.accuracy_score(y, predicted, **weighted),
        "f1": metrics.f1_score(y, predicted, average=None, **weighted)[case.reported].mean(),
        "sensitivity": metrics.recall_score(y, predicted, average=None, **weighted)[case.reported].mean(),
        "specificity": np.mean(tables[:, 0, 0] / tables[:, 0].sum(axis=1)),
        "auc": metrics.roc_auc_score(is_own, chances, **weighted),
        "log_loss": metrics.log_loss(y, chances, **weighted),
        "brier": metrics.mean_squared_error(is_own, chances, **weighted) * (len(shifts) if len(shifts) > 2 else 1),
        "calibration_slope": optimize.minimize(loss, np.zeros(len(shifts)), jac="3-point").x[0],
        "calibration_intercept": np.abs(shifts).mean() if len(shifts) > 2 else shifts[1],
    }


@pytest.mark.parametrize("alpha", [None, 0.3])
def test_evaluate(case, alpha):
    model = case.fit(case.X[:100], case.y[:100], alpha=alpha, **case.own(1))
    found = fastlogit.evaluate(model, case.X, case.y, sample_weight=1 + COUNTS)
    assert found == pytest.approx(direct_metrics(case, model, slice(None), 1 + COUNTS), rel=1e-5)
    assert np.isnan(fastlogit.evaluate(model, case.X, np.ones(300)).auc)


@pytest.mark.parametrize("weight", [np.ones(300), FRACTIONS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("groups", [None, CLUSTERS], ids=["rows", "groups"])
def test_cross_validation_takes_scikit_learns_folds(case, groups, weight):
    found = fastlogit.cross_validate(case.X, case.y, folds=3, groups=groups, sample_weight=weight, family=case.family)
    kind = model_selection.StratifiedKFold if groups is None else model_selection.StratifiedGroupKFold
    for fold, (train, test) in enumerate(kind(3, shuffle=True, random_state=1).split(case.X, case.y, groups)):
        model = case.fit(case.X[train], case.y[train], sample_weight=weight[train])
        scores = {name: values[fold] for name, values in found.items()}
        assert scores == pytest.approx(direct_metrics(case, model, test, weight[test]), rel=1e-5)
        assert_allclose(found.predictions[test], model.predict_proba(case.X[test]), atol=1e-6)


def test_a_level_that_only_one_fold_has(case):
    frame = case.trees.assign(soil=["bog", *case.trees.soil[1:]])
    with pytest.warns(fastlogit.FitWarning, match="1 row had a level.*went unscored"):
        found = fastlogit.cross_validate(frame, "tree", folds=3, family=case.family)
    assert (found.n_rows, found.dropped) == (239, 1)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_a_path_starts_at_zero_and_meets_the_optimality_conditions(case, l1_ratio):
    X, y = case.X, case.y
    scale = FAMILIES[case.family].log_odds_scale  # by which a residual exceeds the error in the probability
    path = fastlogit.fit_path(X, y, l1_ratio=l1_ratio, alphas=9, folds=3, family=case.family)
    assert_allclose(
        path.alphas[0] * l1_ratio, np.abs(X.T @ (case.is_own - case.is_own.mean(axis=0))).max() / 300 * scale
    )
    assert not path.coefs[0].any() and path.coefs[1].any()
    for model, *listed in zip(path.models, path.alphas, path.coefs, path.intercepts, strict=True):
        assert_equal([model.alpha, model.coef, model.intercept], listed)
        residuals, coef = (case.is_own - model.predict_proba(X))[:, case.reported], np.atleast_2d(model.coef)
        pull, lasso = scale * residuals.T @ X / 300 - model.alpha * (1 - l1_ratio) * coef, model.alpha * l1_ratio
        assert_allclose(pull, np.where(coef, lasso * np.sign(coef), pull.clip(-lasso, lasso)), atol=1e-6)
        assert_allclose(residuals.mean(axis=0), 0, atol=1e-6)
    held_out = partial(fastlogit.cross_validate, X, y, folds=3, l1_ratio=l1_ratio, family=case.family)
    assert_allclose(path.cv_loss, [held_out(alpha=alpha).pooled.log_loss for alpha in path.alphas], rtol=1e-5)
    assert path.best is path.models[path.cv_loss.argmin()] and path.best.family == case.family
