import io
import warnings
from dataclasses import replace

import naive
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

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


def test_odds_ratios_mark_what_has_none(ax):
    with warnings.catch_warnings(action="ignore"):
        model = fastlogit.fit(FRAME.assign(copy=FRAME.b, sure=(X[:, 0] > 1) * Y), Y)
    assert_allclose(plot.odds_ratios(model, ax).lines[0].get_xdata(), np.exp(model.coef[:2]))
    assert [text.get_text() for text in ax.texts] == ["aliased", "separated: inf"]


def test_roc(ax):
    across, up = plot.roc(MODEL, FRAME, Y, ax).lines[0].get_data()
    assert np.trapezoid(up, across) == pytest.approx(fastlogit.evaluate(MODEL, FRAME, Y).auc)


def test_calibration(ax):
    expected, observed = plot.calibration(MODEL, FRAME, Y, ax, bins=4).lines[0].get_data()
    assert_allclose([np.mean(expected), np.mean(observed)], Y.mean())


def test_path(ax):
    assert len(plot.path(fastlogit.fit_path(FRAME, Y, alphas=5), ax).get_legend().get_texts()) == 2


def test_boundary(ax):
    line = plot.boundary(MODEL, FRAME, Y, ax).collections[-1].get_paths()[0].vertices
    assert np.abs(MODEL.decision_function(line)).max() < 1e-3
    with pytest.raises(ValueError, match="two numeric"):
        plot.boundary(fastlogit.fit(X[:, :1], Y), X[:, :1], Y, ax)


def test_an_undetermined_term_has_no_sign(ax):
    with warnings.catch_warnings(action="ignore"):
        model = replace(fastlogit.fit(FRAME.assign(sure=(X[:, 0] > 1) * Y), Y), undetermined=("sure",))
    assert [text.get_text() for text in plot.odds_ratios(model, ax).texts] == ["undetermined"]


def test_calibration_bars_ignore_the_scale_of_survey_weights(ax):
    for weight in (None, np.full(400, 1234.5)):
        plot.calibration(MODEL, FRAME, Y, ax, bins=1, sample_weight=weight)
    assert_allclose(*(bars.get_segments() for bars in ax.collections))
