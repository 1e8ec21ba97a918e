"""``poly``, ``ns`` and ``bs`` have R's columns, so they have its coefficients too."""

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline
from studies import fit, new_patients, patients

from fastlogit._formula.bases import Polynomials, Spline

TABLE = patients().assign(
    floored=lambda table: table.x.clip(lower=0),  # so many ties that a knot falls on the lower end
    capped=lambda table: table.dose.clip(upper=2.2),  # and on the upper
    rounded=lambda table: table.x.round(),
)
NEW = new_patients().assign(floored=lambda new: new.x, capped=lambda new: new.dose, rounded=lambda new: new.x.round())

# m <- glm(y ~ ..., binomial, d); coef(m); predict(m, new)
FROM_R = {
    "poly(x, 3)": ([-0.001647626, 17.88116, 0.2632518, 3.013596], [-4.24856, -0.5820955, 0.1922708, 2.92507]),
    "ns(x, 1)": ([-1.412136, 3.434579], [-2.106088, -0.7242214, 0.3121782, 1.694044]),
    "ns(x, 4)": ([-1.494046, 1.805334, 1.424301, 3.485594, 2.909829], [-2.259549, -0.7049292, 0.2347492, 2.806497]),
    "bs(x, 3)": ([-1.750094, 2.278325, 1.081766, 3.537888], [-4.24856, -0.5820955, 0.1922708, 2.92507]),
    "bs(x, 5)": (
        [-1.811642, 1.099982, 1.129248, 2.591343, 2.099821, 4.325448],
        [-6.498975, -0.6234869, 0.3350846, 6.720216],
    ),
    "ns(log(dose), 2)": ([0.2748314, -0.6131999, -0.220521], [0.6647387, 0.06139141, -0.04833774, -0.1520839]),
    "ns(floored, 3)": ([-0.5869578, 0.5407268, 2.332802, 1.989937], [-8.405702, -3.193206, 0.161229, 2.536689]),
    "bs(floored, 5)": (
        [-0.5990516, 0.7732404, -0.07221642, 2.295508, 0.231248, 3.434955],
        [-31965.46, -1404.234, 0.05861615, 9.57484],
    ),
    "ns(capped, 3)": ([0.5551635, 0.1920345, -1.583719, 0.1501015], [1.609716, -0.1729163, 0.2742452, -6.70553]),
    "ns(rounded, 3)": ([-1.458532, 1.231442, 3.644815, 2.11896], [-2.456107, -0.5576128, -0.03935359, 1.467076]),
}


@pytest.mark.parametrize("call", FROM_R)
def test_coefficients_and_predictions_within_and_beyond_the_knots_are_those_of_r(call):
    model, (coefficients, log_odds) = fit(TABLE, f"y ~ {call}"), FROM_R[call]
    assert_allclose(naive.coefficients(model), coefficients, rtol=2e-6)
    assert_allclose(model.decision_function(NEW), log_odds, rtol=2e-6)


def test_a_natural_spline_is_the_one_through_its_values_at_the_quantiles():
    model, knots = fit(TABLE, "y ~ ns(x, 5)"), np.quantile(TABLE.x, np.linspace(0, 1, 6))
    through = CubicSpline(knots, model.decision_function(TABLE[:6].assign(x=knots)), bc_type="natural")
    assert_allclose(model.decision_function(TABLE), through(TABLE.x), atol=1e-10)


def test_polynomials_of_a_high_degree_are_orthonormal():
    powers = np.polynomial.legendre.legvander(TABLE.x / 2, 9)
    columns, triangle = np.linalg.qr(powers)
    expected = fit((columns * np.sign(triangle.diagonal()))[:, 1:], TABLE.y)
    assert_allclose(fit(TABLE, "y ~ poly(x, 9)").coef, expected.coef, atol=1e-6)


@pytest.mark.parametrize("call", ["poly(x, 4)", "ns(x, 4)", "bs(x, 6)"])
def test_a_basis_does_not_depend_on_the_origin_or_the_unit(call):
    moved = fit(TABLE.assign(x=1.7e9 + 1e4 * TABLE.x), f"y ~ {call}")
    assert_allclose(moved.coef, fit(TABLE, f"y ~ {call}").coef, atol=1e-6)


@pytest.mark.parametrize("call", ["poly(x, 2)", "ns(x, 3)"])
def test_a_basis_comes_from_the_fitted_rows_each_counted_once_whatever_its_survey_weight(call):
    table = TABLE.assign(y=TABLE.y.mask(TABLE.x > 1))
    model = fit(table, f"y ~ {call}", survey_weight="count", missing="drop")
    unweighted = fit(table[(table["count"] > 0) & table.y.notna()], f"y ~ {call}")
    assert model._fitted.design_terms.variables == unweighted._fitted.design_terms.variables


@pytest.mark.parametrize(
    "basis",
    [Polynomials((0.3, -0.2, 0.1), (2.0, 1.1, 0.9, 0.8)), Spline("ns", (-1, 0, 0.5, 2)), Spline("bs", (-1, 0, 0, 2))],
    ids=["poly", "ns", "bs with a double knot"],
)
def test_slopes_are_the_derivatives_of_the_values(basis):
    x, step = np.linspace(-3, 4, 29), 1e-7
    assert_allclose(basis.slopes(x), (basis.values(x + step) - basis.values(x - step)) / (2 * step), atol=1e-5)
