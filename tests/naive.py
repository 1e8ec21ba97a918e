"""The slow, obvious oracle. It shares no code with the package."""

import numpy as np
from scipy.optimize import linprog
from scipy.special import expit


def with_ones(X):
    return np.column_stack([np.ones(len(X)), np.asarray(X, np.float64)])


def sums(design, outcome, theta, weight=None, offset=None):
    """Loss, gradient and Hessian, a row at a time."""
    loss, gradient, hessian = 0.0, np.zeros(len(theta)), np.zeros((len(theta), len(theta)))
    for row, x in enumerate(design):
        eta = x @ theta + (0 if offset is None else offset[row])
        share, count = float(outcome[row]), 1 if weight is None else weight[row]
        loss += count * (share * np.logaddexp(0, -eta) + (1 - share) * np.logaddexp(0, eta))
        gradient += count * ((1 - share) * expit(eta) - share * expit(-eta)) * x
        hessian += count * expit(eta) * expit(-eta) * np.outer(x, x)
    return loss, gradient, hessian


def softmax_sums(design, outcome, theta, weight=None, offset=None):
    """The multinomial loss, its gradient, and the first row and diagonal of each class's Hessian, a row at a time."""
    loss, gradient, outline = 0.0, np.zeros(theta.shape), np.zeros((2, *theta.shape))
    is_other = 1 - np.eye(theta.shape[1])
    for row, (x, own) in enumerate(zip(design, outcome, strict=True)):
        eta, count = x @ theta + (0 if offset is None else offset[row]), 1 if weight is None else weight[row]
        chances = np.exp(eta - eta.max()) / np.exp(eta - eta.max()).sum()
        against = is_other @ chances  # one less a chance would lose the tail
        loss += count * np.logaddexp.reduce(np.r_[0.0, np.delete(eta, own) - eta[own]])
        gradient += count * np.outer(x, np.where(is_other[own], chances, -against))
        outline += count * np.multiply.outer([x, x * x], chances * against)
    return loss, gradient, outline


def newton(X, y, weight=None, offset=0.0, alpha=0.0):
    """The coefficients, intercept first, and their standard errors."""
    mean, scale = np.mean(X, axis=0, dtype=np.float64), np.std(X, axis=0, dtype=np.float64)
    design, theta = with_ones((X - mean) / scale), np.zeros(1 + X.shape[1])
    weight = np.ones(len(y)) if weight is None else weight
    ridge = alpha * weight.sum() * np.r_[0, scale**-2]
    for _ in range(200):
        chance = expit(design @ theta + offset)
        hessian = design.T @ (design * (weight * chance * (1 - chance))[:, None]) + np.diag(ridge)
        step = np.linalg.solve(hessian, design.T @ (weight * (chance - y)) + ridge * theta)
        theta -= step / max(1, np.abs(step).max() / 2)
        if step @ hessian @ step < 1e-18:
            break
    to_raw = np.diag(np.r_[1, 1 / scale])
    to_raw[0, 1:] = -mean / scale
    return to_raw @ theta, np.sqrt(np.diag(to_raw @ np.linalg.inv(hessian) @ to_raw.T))


def algorithm_1(X, y, rate, epochs):
    design, theta, history = with_ones(X), np.zeros(1 + X.shape[1]), []
    for _ in range(epochs):
        eta = design @ theta
        history.append(np.mean(np.logaddexp(0, eta) - y * eta))
        theta = theta - rate * design.T @ (expit(eta) - y) / len(y)
    return theta, np.array(history)


def optimality_violation(X, y, model, alpha, l1_ratio, scale=1.0):
    """How far the elastic net's optimality conditions are from holding, as a share of alpha."""
    residual = expit(X @ model.coef + model.intercept) - y
    slope = X.T @ residual / len(y) / scale + alpha * (1 - l1_ratio) * model.coef * scale
    lasso = alpha * l1_ratio
    excess = np.where(model.coef != 0, np.abs(slope + lasso * np.sign(model.coef)), np.abs(slope) - lasso)
    return max(excess.max(), abs(residual.mean())) / alpha


def separated_rows(design, y):
    """Which rows some direction puts strictly on their own side, and none on the wrong one: a linear programme."""
    signed, (n, d) = design * np.where(y, 1, -1)[:, None], design.shape
    bounds = [(None, None)] * d + [(0, 1)] * n
    result = linprog(np.r_[np.zeros(d), -np.ones(n)], np.c_[-signed, np.eye(n)], np.zeros(n), bounds=bounds)
    return result.x[d:] > 0.5


def could_go_either_way(design, y):
    """Which coefficients are positive in one direction that puts no row on the wrong side, and negative in another."""
    signed = design * np.where(y, 1, -1)[:, None]

    def can_be_positive(combination):
        return -linprog(-combination, -signed, np.zeros(len(y)), bounds=(-1, 1)).fun > 1e-7

    return np.array([can_be_positive(unit) and can_be_positive(-unit) for unit in np.eye(design.shape[1])], bool)


def simulate(n, d, seed=0, intercept=-0.5):
    random = np.random.default_rng(seed)
    X = random.standard_normal((n, d))
    y = random.random(n) < expit(X @ random.standard_normal(d) / np.sqrt(max(d, 1)) * 1.5 + intercept)
    return X, y.astype(int)


def coefficients(model):
    return np.r_[model.intercept, model.coef]
