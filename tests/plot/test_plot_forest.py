import io
import warnings
from itertools import combinations

import many_classes
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from studies import altered

import fastlogit
from fastlogit import plot

TIMES, DAGGER, INDENT = " \N{MULTIPLICATION SIGN} ", "\N{DAGGER}", "\N{EM SPACE}"


def people(n_rows=600):
    random = np.random.default_rng(0)
    age, dose = random.uniform(20, 80, n_rows), random.normal(size=n_rows)
    factors = {"sex": random.choice(["f", "m"], n_rows), "school": random.integers(1, 4, n_rows)}
    return pd.DataFrame({"age": age, "dose": dose, **factors, "y": random.logistic(size=n_rows) < age / 20 - 2 + dose})


PEOPLE = people()
MODEL = fastlogit.fit(PEOPLE, "y ~ ns(dose, 2) + sex * age + C(school)", reference={"school": 2})


def drawn(model, **options):
    ax = plot.odds_ratios(model, Figure().subplots(), **options)
    ax.figure.savefig(io.BytesIO(), dpi=100)
    return ax


def read(ax):
    """Each row's label, and the value that is level with it."""
    values = {text.xy[1]: text.get_text() for text in ax.texts}
    return [(label.get_text().strip(), values.get(label.get_position()[1])) for label in ax.get_yticklabels()]


def labels(ax):
    return [label for label, _ in read(ax)]


def test_rows_agree_with_the_table():
    ax = drawn(MODEL, level=0.9, per={"age": 10})
    table = pd.DataFrame(MODEL.table(0.9, per={"age": 10})).set_index("term")
    ratios = table.loc[["sex[m]", "age", "school[1]", "school[3]", "sex[m]:age"], "odds_ratio":].to_numpy()
    sex, age, first, third, both = ("{:.2f} ({:.2f} to {:.2f})".format(*row) for row in ratios)
    assert read(ax) == [
        *[(f"sex{DAGGER}", None), ("f", "reference"), ("m", sex), (f"age (per 10){DAGGER}", age)],
        *[("school", None), ("2", "reference"), ("1", first), ("3", third), (f"sex[m]{TIMES}age (per 10)", both)],
    ]
    assert_allclose(ax.lines[0].get_xdata(), ratios[:, 0])
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], ratios[:, 1:])
    assert_allclose(ax.lines[1].get_xydata(), [[1, ax.get_yticks()[row]] for row in (1, 5)])
    assert ax.texts[0].get_text() == "Odds ratio (90% CI)"
    assert ax.texts[-1].get_text().startswith("Also adjusted for ns(dose, 2).")


def test_levels_of_an_interaction_have_their_own_ratios():
    model = fastlogit.fit(PEOPLE.assign(old=np.digitize(PEOPLE.age, [40, 60])), "y ~ C(old) * C(school)")
    ax = drawn(model, terms="old:school")
    names = ["old[{}]:school[{}]".format(*label.split(TIMES)) for label in labels(ax)[1:]]
    assert_allclose(np.log(ax.lines[0].get_xdata()), [model.coef[model.terms.index(name)] for name in names])


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        (["age:sex", "school"], [f"sex[m]{TIMES}age", "school", "2", "1", "3"]),
        (["school[3]", "school[1]", "school[3]"], ["school", "2", "3", "1"]),
        (["school[1]", "school[2]"], ["school", "1", "2"]),
        ("C(school)", ["school", "2", "1", "3"]),
        ("ns(dose,2)", ["ns(dose, 2)", "basis 1", "basis 2"]),
        ("dose", ["ns(dose, 2)", "basis 1", "basis 2"]),
    ],
)
def test_terms_choose_and_order(terms, expected):
    assert labels(drawn(MODEL, terms=terms)) == expected


def test_a_polynomial_that_is_written_out_is_a_curve():
    model = fastlogit.fit(PEOPLE, "y ~ age + I(age^2) + exp(dose)")
    assert labels(drawn(model)) == ["exp(dose)"]
    assert labels(drawn(model, terms="age")) == ["age"]


def test_refusals():
    with pytest.raises(ValueError, match="terms names 'school.7.'.* 'sex', 'age', 'school'"):
        drawn(MODEL, terms=["school[7]"])
    with pytest.raises(ValueError, match="no odds ratio to draw"):
        drawn(MODEL, terms=[])
    with pytest.raises(ValueError, match="see plot.effect"):
        drawn(fastlogit.fit(PEOPLE, "y ~ poly(age, 2)"))
    with pytest.raises(ValueError, match="per names 'dose'"):
        drawn(MODEL, per={"dose": 2})


def test_a_penalised_factor_is_against_its_reference_with_no_interval():
    model = fastlogit.fit(PEOPLE, "y ~ sex", alpha=0.01)
    ax = drawn(model)
    (_, reference), (_, ratio) = read(ax)[1:]
    assert reference == "reference" and float(ratio) == pytest.approx(np.exp(np.diff(model.coef)[0]), abs=0.005)
    assert "Penalised" in ax.texts[-1].get_text()


@pytest.mark.parametrize("alpha", [0, 0.1])
def test_classes_are_against_the_reference(alpha):
    model = many_classes.fit(*many_classes.simulate(200, 2, 3), alpha=alpha, reference={"y": 1})
    chances = model.predict_proba([[0, 0], [0, 3], [1, 0]])
    odds, ax = chances[:, [0, 2]] / chances[:, [1]], drawn(model, per={"x1": 3}, terms=["x1", "x0"])
    assert_allclose(ax.lines[0].get_xdata(), (odds[1:] / odds[0]).T.ravel())
    assert labels(ax) == ["0 against 1", "x1 (per 3)", "x0", "2 against 1", "x1 (per 3)", "x0"]


def test_what_has_no_ratio_says_why():
    frame = PEOPLE[["dose", "y"]].assign(copy=PEOPLE.dose, sure=PEOPLE.y * (PEOPLE.age > 75))
    with warnings.catch_warnings(action="ignore"):
        model = fastlogit.fit(frame, "y")
    assert read(drawn(model))[1:] == [("copy", "aliased"), ("sure", "separated: \N{INFINITY}")]
    assert read(drawn(altered(model, undetermined=("sure",)), terms="sure")) == [("sure", "undetermined")]
    assert read(drawn(model, per={"dose": 1000}))[0][1].startswith("off the scale")
    trees = many_classes.fit(many_classes.with_separation(many_classes.trees()))
    assert read(drawn(trees, terms="soil[sand]"))[-1] == ("sand", "separated: 0")


def test_a_very_long_interval_ends_in_arrows():
    ax = drawn(fastlogit.fit(PEOPLE, "y ~ dose + C(school)"), level=1 - 1e-15, per={"dose": 100}, terms="dose")
    assert [line.get_marker() for line in ax.lines[2:-1]] == [">"]
    assert ax.collections[0].get_segments()[0][1, 0] == pytest.approx(ax.get_xlim()[1])


def assert_legible(ax):
    texts = [*ax.texts, *ax.get_yticklabels(), *ax.get_xticklabels(), ax.xaxis.label]
    boxes, figure = [artist.get_window_extent() for artist in (*texts, *ax.figure.axes)], ax.figure.bbox.padded(1)
    assert all(figure.contains(*box.min) and figure.contains(*box.max) for box in boxes)
    assert not [pair for pair in combinations(boxes, 2) if pair[0].overlaps(pair[1])]


@pytest.mark.parametrize("step", [1e-5, 0.05, 1, -3, 30, 150])
def test_one_is_always_a_tick(step):
    ax = drawn(fastlogit.fit(PEOPLE, "y ~ dose"), per={"dose": step})
    assert "1" in [label.get_text() for label in ax.get_xticklabels()]
    assert ax.get_xticks().size > 1
    assert ax.get_xlim()[0] < 1 < ax.get_xlim()[1]
    assert_legible(ax)


@pytest.mark.parametrize("layout", ["new", None, "constrained", "tight", "tight afterwards"])
def test_nothing_collides_or_falls_off(layout):
    names = {"dose": "Dose in $a_$ of the drug, as the pharmacy recorded it on the day"}
    model = fastlogit.fit(PEOPLE.assign(site=[f"site {row % 12}" for row in range(600)]).rename(columns=names), "y")
    if layout == "new":
        pyplot = pytest.importorskip("matplotlib.pyplot")
        pyplot.switch_backend("agg")
        pyplot.close((ax := plot.odds_ratios(model, terms=model.terms[1:])).figure)
    else:
        figure = Figure((10, 5), layout=None if layout == "tight afterwards" else layout)
        ax = plot.odds_ratios(model, figure.subplots(1, 2)[0], terms=model.terms[1:])
    if layout == "tight afterwards":
        ax.figure.tight_layout()
    ax.figure.savefig(io.BytesIO(), dpi=100)
    assert_legible(ax)
