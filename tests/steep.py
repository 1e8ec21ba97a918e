"""A family from outside, as docs/extending.md says to add one. No kernel computes its loss."""

import math

import numpy as np
import statsmodels.api as sm
from scipy.special import log_expit

from fastlogit._families import BINOMIAL
from fastlogit._families.binomial import Binary
from fastlogit._families.loss import Derivatives


class Steep(Binary):
    """The log-odds are twice ``eta``, so whatever takes ``eta`` for the log-odds gets it wrong."""

    name = "steep"
    max_curvature, max_residual, curvature_rate, log_odds_scale = 1.0, 2.0, 2.0, 2.0

    def derivatives(self, eta, outcome):
        loss, residual, curvature = BINOMIAL.derivatives(2 * eta, outcome)
        return Derivatives(loss, 2 * residual, 4 * curvature)

    def null_intercept(self, class_weights):
        return math.log(class_weights[1] / class_weights[0]) / 2

    def log_probabilities(self, eta):
        return log_expit(np.outer(eta, [-2, 2]))

    def jacobian(self, eta, risks):
        return (2 * risks * (1 - risks))[:, None]

    def slope_jacobian(self, eta, risks, rates):
        return self.jacobian(eta, risks) * 2 * (1 - 2 * risks) * rates


def oracle(y, design):
    return sm.Logit(y, 2 * design)
