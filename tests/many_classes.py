"""Data with several classes, and a plain likelihood to check their models against."""

import warnings

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_softmax

import fastlogit

LABELS = np.array(["ash", "birch", "cedar", "elm"])


def simulate(n_rows, n_terms, n_classes, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, n_terms))
    return X, (X @ random.normal(size=(n_terms, n_classes)) + random.gumbel(size=(n_rows, n_classes))).argmax(axis=1)


def trees(n_rows=240, n_classes=3):
    return as_trees(*simulate(n_rows, 2, n_classes))


def as_trees(X, y):
    """A factor comes before the numbers, so that the caller's order is not the design's."""
    soil = np.random.default_rng(1).choice(["clay", "loam", "sand"], len(y))
    return pd.DataFrame({"soil": soil, "height": X[:, 0] + 5, "girth": X[:, 1], "tree": LABELS[y]})


def with_separation(frame, tree="cedar"):
    """No such tree grows on sand."""
    return frame.assign(soil=frame.soil.mask((frame.soil == "sand") & (frame.tree == tree), "loam"))


def fit(X, y="tree", **options):
    with warnings.catch_warnings(action="ignore", category=fastlogit.FitWarning):
        return fastlogit.fit(X, y, family="multinomial", **options)


def least_loss(design, y, held, weight=1.0):
    """The summed loss at its least. ``held`` is (classes, columns), with NaN for the coefficients that are free."""
    is_free, is_own = np.isnan(held), np.eye(len(held))[y]

    def loss_and_gradient(x):
        theta = held.copy()
        theta[is_free] = x
        logs = log_softmax(design @ theta.T, axis=1)
        return -np.sum(weight * (logs * is_own).sum(1)), ((weight * (np.exp(logs) - is_own).T) @ design)[is_free]

    return minimize(loss_and_gradient, np.zeros(is_free.sum()), jac=True, options={"gtol": 1e-7}).fun
