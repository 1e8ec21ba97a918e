"""An oracle for the elastic net with a factor on each term's penalty. It shares no code with the package."""

import numpy as np
from scipy.special import expit


def solve(X, y, alpha, l1_ratio, factors, weight=None, offset=0.0, scale=1.0, total=None, intercept=True):
    """The coefficients, intercept first, by coordinate descent on each Newton step's quadratic."""
    X, weight = np.asarray(X, float), np.ones(len(y)) if weight is None else weight
    design, share = np.c_[np.full(len(y), float(intercept)), X], weight / (total or weight.sum())
    ridge = np.r_[0, alpha * (1 - l1_ratio) * np.asarray(factors) * scale**2]
    lasso = np.r_[0, alpha * l1_ratio * np.asarray(factors) * scale]
    theta = np.zeros(design.shape[1])
    for _ in range(200):
        chance, before = expit(design @ theta + offset), theta.copy()
        gradient = design.T @ (share * (chance - y))
        hessian = design.T @ (design * (share * chance * (1 - chance))[:, None])
        for _ in range(30):
            for j in np.flatnonzero(hessian.diagonal()):
                pull = hessian[j, j] * theta[j] - gradient[j] - hessian[j] @ (theta - before)
                theta[j] = np.sign(pull) * max(abs(pull) - lasso[j], 0) / (hessian[j, j] + ridge[j])
        if np.abs(theta - before).max() < 1e-11:
            return theta
    raise AssertionError("the oracle did not converge")


def deviations(X, weight=None):
    return np.sqrt(np.average((X - np.average(X, axis=0, weights=weight)) ** 2, axis=0, weights=weight))
