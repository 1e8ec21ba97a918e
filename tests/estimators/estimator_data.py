"""The rows of many classes that the estimators are tested on."""

import numpy as np


def simulate(n_classes, n_rows=240, width=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, width))
    return X, (X @ rng.normal(size=(width, n_classes)) + rng.gumbel(size=(n_rows, n_classes))).argmax(axis=1)


X, Y = simulate(3)
