"""`plot.effect` against brute force, and the other pictures of a model with a formula."""

import io

import many_classes
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.special import expit, logit, ndtri
from studies import altered

import fastlogit
from fastlogit import plot
from fastlogit._inference.effects import risk_curves


def patients(n_rows=300):
    random = np.random.default_rng(0)
    a, b = random.lognormal(size=n_rows), random.normal(size=n_rows)
    frame = pd.DataFrame({"a": a, "b": b, "ward": random.choice(["$x_$", "y", "z"], n_rows)})
    frame["smokes"], frame["w"] = random.integers(0, 2, n_rows), random.integers(1, 4, n_rows)
    return frame.assign(died=(random.logistic(size=n_rows) < b + 1 - np.log(a) ** 2) * 1)


PATIENTS, TREES = patients(), many_classes.trees()
MODEL = fastlogit.fit(PATIENTS, "died ~ ns(b, 3) + log(a) * ward + smokes")
FOREST = many_classes.fit(TREES, "tree ~ soil * height + girth")


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.savefig(io.BytesIO())


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def brute_force(model, X, settings, weights=None, **options):
    """The risk and its 90% limits: (3, classes)."""

    def risk(change):
        theta = model._fitted.coef_with_intercept.copy()
        theta[model._fitted.is_listed] += change
        chances = altered(model, intercept=theta[..., 0], coef=theta[..., 1:]).predict_proba(rows, **options)
        return np.average(chances, axis=0, weights=weights)[model.family != "multinomial" :]

    rows, steps = X.assign(**settings), 1e-6 * np.eye(len(model.covariance))
    gradient = np.array([logit(risk(step)) - logit(risk(-step)) for step in steps]) / 2e-6
    half_width = ndtri(0.95) * np.sqrt(np.diag(gradient.T @ model.covariance @ gradient))
    return expit(logit(risk(0)) + np.outer([0, -1, 1], half_width))


@pytest.mark.parametrize(
    ("model", "X", "variable", "by"),
    [
        (MODEL, PATIENTS, "b", "ward"),
        (MODEL, PATIENTS, "ward", "a"),
        (MODEL, PATIENTS, "smokes", "b"),
        (FOREST, TREES, "height", "soil"),
    ],
)
def test_curves_agree_with_brute_force(model, X, variable, by):
    curves = risk_curves(model, X, variable, by, 0.9, {}, 10)
    for group, point in ((0, -1), (2, 1)):
        expected = brute_force(model, X, {variable: curves.points[point], by: curves.groups[group]})
        assert_allclose([one[group, point] for one in curves[-3:]], expected, rtol=1e-5)


def test_a_line_and_its_band(ax):
    assert plot.effect(MODEL, PATIENTS, "b", ax=ax, level=0.9) is ax
    (across, up), band = ax.lines[0].get_data(), ax.collections[0].get_paths()[0].vertices
    assert_allclose([across[0], across[-1]], [PATIENTS.b.min(), PATIENTS.b.max()])
    drawn = [up[20], *np.unique(band[band[:, 0] == across[20], 1])]
    assert_allclose(drawn, brute_force(MODEL, PATIENTS, {"b": across[20]})[:, 0], rtol=1e-5)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b", "Average probability of died (90% CI)")
    assert ax.get_ylim()[0] == 0
    assert ax.get_ylim()[1] <= 1


@pytest.mark.parametrize("role", ["sample_weight", "trials"])
def test_points_and_bars_with_weights_and_an_offset(ax, role):
    roles = {role: PATIENTS.w, "offset": PATIENTS.b}
    model = fastlogit.fit(PATIENTS, "died ~ a + ward * smokes", **roles)
    plot.effect(model, PATIENTS, "ward", "smokes", ax, level=0.9, **roles)
    expected = brute_force(model, PATIENTS, {"ward": "z", "smokes": 1}, PATIENTS.w, offset=PATIENTS.b)
    assert_allclose([ax.lines[1].get_ydata()[2], *ax.collections[1].get_segments()[2][:, 1]], expected[:, 0], 1e-5)
    assert ax.lines[0].get_xdata()[2] < 2 < ax.lines[1].get_xdata()[2]
    assert legend_of(ax) == ["0", "1"]


def test_a_numeric_by_has_its_quartiles(ax):
    plot.effect(MODEL, PATIENTS, "smokes", "a", ax)
    assert_allclose([*map(float, legend_of(ax))], PATIENTS.a.quantile([0.25, 0.5, 0.75]), rtol=0.02)
    assert ax.get_legend().get_title().get_text() == "a (quartiles)"


def test_a_penalised_model_has_no_band(ax):
    frame = PATIENTS.assign(died=np.where(PATIENTS.died, "yes", "no"))
    plot.effect(fastlogit.fit(frame, "died ~ a + b", alpha=0.1), frame, "b", ax=ax)
    assert (len(ax.lines), len(ax.collections), ax.get_ylabel()) == (1, 0, "Average probability of died = yes")


def test_many_levels_run_down_the_side(ax):
    frame = PATIENTS.assign(site=[f"The hospital at number {row % 30}" for row in range(300)])
    model = fastlogit.fit(frame, "died ~ site", alpha=0.01)
    plot.effect(model, frame, "site", ax=ax).figure.draw_without_rendering()
    names, boxes = zip(*((text.get_text(), text.get_window_extent()) for text in ax.get_yticklabels()), strict=True)
    assert_allclose(ax.lines[0].get_xdata(), model.predict_proba(pd.DataFrame({"site": names}))[:, 1])
    assert all(box.x0 > 0 and box.count_overlaps(boxes) == 1 for box in boxes)


def test_classes_have_colours_and_groups_have_dashes(ax):
    plot.effect(FOREST, TREES, "height", "soil", ax)
    assert legend_of(ax) == ["ash", "birch", "cedar", "soil = clay", "soil = loam", "soil = sand"]
    keys = ax.get_legend().legend_handles
    [line] = [
        one for one in ax.lines if (one.get_color(), one.get_linestyle()) == (keys[2].get_color(), keys[4].get_ls())
    ]
    chances = FOREST.predict_proba(TREES.assign(soil="loam", height=TREES.height.max()))
    assert line.get_ydata()[-1] == pytest.approx(chances[:, 2].mean())


def test_classes_beyond_ten_are_unnamed(ax):
    X, y = many_classes.simulate(400, 2, 12)
    plot.effect(many_classes.fit(X, y, alpha=0.1), X, "x0", ax=ax)
    assert len(legend_of(ax)) == 10
    assert_allclose(sum(line.get_ydata() for line in ax.lines), 1)


@pytest.mark.parametrize(
    ("variable", "by", "message"),
    [("w", None, "variable='w' is not a predictor"), ("a", "w", "by='w' is not"), ("a", "a", "another column")],
)
def test_refusals(ax, variable, by, message):
    with pytest.raises(ValueError, match=message):
        plot.effect(MODEL, PATIENTS, variable, by, ax)


@pytest.mark.parametrize("formula", ["a + b", "a * b", "poly(a, 2) + b", "poly(log(a), 2) + b", "sqrt(a):b"])
def test_boundary_of_a_formula(ax, formula):
    model = fastlogit.fit(PATIENTS, f"died ~ {formula}")
    plot.boundary(model, PATIENTS, "died", ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")
    assert_allclose(
        *(np.sort(one, 0) for one in (ax.collections[1].get_offsets(), PATIENTS.query("died == 1")[["a", "b"]]))
    )
    a, b = ax.collections[-1].get_paths()[0].vertices.T
    assert np.median(np.abs(model.decision_function(pd.DataFrame({"a": a, "b": b})))) < 1e-3


def test_boundary_refuses_what_is_no_plane(ax):
    for formula in ("died ~ poly(a, 2)", "died ~ a + C(smokes)", "died ~ a + I(b * w)"):
        with pytest.raises(ValueError, match="two numeric"):
            plot.boundary(fastlogit.fit(PATIENTS, formula), PATIENTS, "died", ax)
    with pytest.raises(ValueError, match="all over the rectangle"):
        plot.boundary(fastlogit.fit(band := PATIENTS.eval("b = a - w"), "died ~ log(a - b)"), band, "died", ax)
    gappy = PATIENTS.assign(a=PATIENTS.a.mask(PATIENTS.w == 1))
    with pytest.raises(ValueError, match="missing value"):
        plot.boundary(fastlogit.fit(gappy, "died ~ a + b", missing="indicate"), gappy, "died", ax)


def test_path_of_a_formula(ax):
    path = fastlogit.fit_path(PATIENTS, "died ~ poly(a, 2) + b * smokes", alphas=4)
    first = legend_of(plot.path(path, ax))[0]
    assert_allclose(ax.lines[0].get_ydata(), path.coefs[::-1, path.terms.index(first)])
