"""A table for the tests of formulas, of surveys and of reading a model.

The table comes from arithmetic and not from NumPy's generators, whose streams may change, since tests hold numbers
that R 4.5 gave for it. There it is ``d``, and ``glm`` was run with ``epsilon = 1e-14``.
"""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit

import fastlogit


def _uniforms(count):
    """Park and Miller's generator."""
    return np.array([pow(48271, step + 10, 2**31 - 1) for step in range(count)]) / (2**31 - 1)


def patients(n_rows=480):
    draws = iter(_uniforms(13 * n_rows).reshape(13, n_rows))

    def pick(values):
        return np.array(values)[(next(draws) * len(values)).astype(int)]

    columns = {"arm": pick(list("abc")), "x": 4 * next(draws) - 2, "dose": 1 + 2 * next(draws), "smoker": pick([0, 1])}
    columns |= {"site": pick(list("klmnop")), "sex": pick(list("fm")), "stage": pick(["I", "II", "III"])}
    columns |= {"weight": 1 + 4 * next(draws), "count": pick([0, 1, 2, 3]), "n": pick([1, 2, 3, 4])}
    table = pd.DataFrame(columns).assign(region=np.arange(n_rows) % 4, ward=np.arange(n_rows) % 28)
    risk = expit(0.7 * table.x + 0.8 * (table.arm == "b") - 0.5 * table.smoker + 0.3 * np.sin(table.ward))
    events = np.floor(table.n * risk + 2 * next(draws) - 0.5).clip(0, table.n).astype(int)
    return table.assign(y=(next(draws) < risk).astype(int), events=events, exposure=next(draws) - 0.5)


def new_patients():
    """``new`` in R. The first and the last lie beyond the range of each numeric column but ``smoker``."""
    numbers = {"x": [-3, -1, 0.5, 2.5], "dose": [0.5, 1.5, 2, 4], "smoker": [0, 1, 1, 0]}
    return pd.DataFrame({**numbers, "arm": list("abcb"), "site": list("kmpl"), "sex": "m"})


def indicators(column, levels):
    return np.column_stack([column == level for level in levels]).astype(float)


def fit(X, y, **options):
    """To full precision, and without the warnings of aliasing and separation."""
    with warnings.catch_warnings(action="ignore", category=fastlogit.FitWarning):
        return fastlogit.fit(X, y, tol=1e-8, **options)


def with_calendar(table):
    """Columns far from zero, each beside a centred copy."""
    since, seconds = np.round(7 * table.x), 1e5 * table.x
    return table.assign(since=since, year=2005 + since, seconds=seconds, stamp=1.7e9 + seconds)


#: Pairs of formulas for the same model, of which the first is ill-conditioned.
FAR_AND_NEAR = [
    ("y ~ year + I(year^2) + I(year^3) + arm", "y ~ since + I(since^2) + I(since^3) + arm"),
    ("y ~ stamp * arm + dose", "y ~ seconds * arm + dose"),
    ("y ~ stamp * site", "y ~ seconds * site"),
]


def saved_and_loaded(model, folder):
    model.save(folder / "model.json")
    return fastlogit.load(folder / "model.json")


def altered(model, **fields):
    """A model that no fit gave."""
    return fastlogit.Model(replace(model._fitted, **fields))
