import io

import many_classes
import naive
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from statsmodels.stats.proportion import proportion_confint
from studies import altered

import fastlogit
from fastlogit import plot

X, Y = naive.simulate(400, 2)
FRAME = pd.DataFrame(X, columns=["$a_$", "b"])
MODEL = fastlogit.fit(FRAME, Y)


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.savefig(io.BytesIO())


def test_loss_curve(ax):
    assert_allclose(plot.loss_curve(MODEL, ax).lines[0].get_ydata(), MODEL.loss_history)


def test_roc(ax):
    across, up = plot.roc(MODEL, FRAME, Y, ax).lines[0].get_data()
    assert np.trapezoid(up, across) == pytest.approx(fastlogit.evaluate(MODEL, FRAME, Y).auc)


def test_calibration(ax):
    expected, observed = plot.calibration(MODEL, FRAME, Y, ax, bins=4).lines[0].get_data()
    assert_allclose([np.mean(expected), np.mean(observed)], Y.mean())


@pytest.mark.parametrize("y", [Y, np.zeros(400, int), np.ones(400, int)], ids=["mixed", "no events", "only events"])
def test_calibration_bars_are_wilsons_limits(ax, y):
    plot.calibration(MODEL, FRAME, y, ax, bins=4)
    events = y[np.argsort(MODEL.decision_function(FRAME))].reshape(4, 100).sum(axis=1)
    limits = np.array(ax.collections[0].get_segments())[:, :, 1]
    assert_allclose(limits.T, proportion_confint(events, 100, method="wilson"), atol=1e-12)
    assert limits.min() >= 0 and limits.max() <= 1 and "95%" in ax.get_ylabel()


@pytest.mark.parametrize("role", ["sample_weight", "survey_weight"])
def test_calibration_bars_of_survey_weights_use_the_effective_size(ax, role):
    weight = 100.0 + 900 * (np.arange(400) % 5 == 0)
    model = altered(MODEL, record=MODEL._fitted.record._replace(roles=((role, None),), has_survey_weights=True))
    plot.calibration(model, FRAME, Y, ax, bins=1, sample_weight=weight)
    size = weight.sum() ** 2 / (weight @ weight)
    expected = proportion_confint(size * np.average(Y, weights=weight), size, method="wilson")
    assert_allclose(ax.collections[0].get_segments()[0][:, 1], expected)


def test_calibration_is_square_and_closes_in_on_rare_events(ax):
    rare = np.arange(400) % 50 == 0
    plot.calibration(fastlogit.fit(X, rare), X, rare, ax, bins=4)
    highest = np.array(ax.collections[0].get_segments()).max()
    assert ax.get_xlim() == ax.get_ylim() and highest < ax.get_ylim()[1] < 0.2 and ax.get_aspect() == 1


def test_path(ax):
    assert len(plot.path(fastlogit.fit_path(FRAME, Y, alphas=5), ax).get_legend().get_texts()) == 2


def test_boundary(ax):
    line = plot.boundary(MODEL, FRAME, Y, ax).collections[-1].get_paths()[0].vertices
    assert np.abs(MODEL.decision_function(line)).max() < 1e-3
    with pytest.raises(ValueError, match="two numeric"):
        plot.boundary(fastlogit.fit(X[:, :1], Y), X[:, :1], Y, ax)


def test_calibration_bars_ignore_the_scale_of_survey_weights(ax):
    for weight in (None, np.full(400, 1234.5)):
        plot.calibration(MODEL, FRAME, Y, ax, bins=1, sample_weight=weight)
    assert_allclose(*(bars.get_segments() for bars in ax.collections))


TREES = many_classes.trees()


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_roc_of_each_class(ax):
    model = many_classes.fit(frame := many_classes.with_separation(TREES))
    areas = [np.trapezoid(*line.get_data()[::-1]) for line in plot.roc(model, frame, "tree", ax).lines[:3]]
    assert np.mean(areas) == pytest.approx(fastlogit.evaluate(model, frame, "tree").auc)
    assert legend_of(ax)[2] == f"cedar: AUC {areas[2]:.3f}"


def test_calibration_of_each_class(ax):
    plot.calibration(many_classes.fit(TREES), TREES, "tree", ax, bins=4)
    for name, bars in zip(legend_of(ax), ax.containers, strict=True):
        assert_allclose(np.mean(bars.lines[0].get_data(), axis=1), (TREES.tree == name).mean())


def test_path_of_many_classes(ax):
    path = fastlogit.fit_path(TREES, "tree", family="multinomial", alphas=4, folds=3)
    label, term = legend_of(plot.path(path, ax))[0].split(": ")
    coefs = path.coefs[:, path.best.classes.index(label), path.terms.index(term)]
    assert_allclose(ax.lines[0].get_ydata(), coefs[::-1])
    assert legend_of(plot.path(path, ax, show="cv_loss"))[0].startswith(f"best: {path.best.coef.any(axis=0).sum()} ")


def test_regions_have_the_colours_of_their_classes(ax):
    model = many_classes.fit(frame := TREES.drop(columns="soil"))
    image = plot.boundary(model, frame, "tree", ax).images[0]
    (left, right, bottom, top), pixels = image.get_extent(), image.get_array()
    corners = model.predict_proba([[left, bottom], [right, bottom], [left, top]]).argmax(axis=1)
    colours = [ax.collections[place].get_facecolor()[0, :3] for place in corners]
    assert_allclose(pixels[[0, 0, -1], [0, -1, 0], :3], colours)


def test_very_many_classes(ax):
    X, y = np.random.default_rng(0).normal(size=(900, 2)), np.arange(900) % 300
    model = many_classes.fit(X, y, alpha=1, backend="numpy")
    assert len(legend_of(plot.calibration(model, X, y, ax))) == 10
    with pytest.raises(ValueError, match="has 598"):
        plot.odds_ratios(model, ax)
    with pytest.raises(ValueError, match="colours for 10 classes"):
        plot.boundary(model, X, y, ax)
    with pytest.raises(ValueError, match="only one"):
        plot.roc(model, X[:1], y[:1], ax)
