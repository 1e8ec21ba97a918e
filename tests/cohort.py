"""A small generated cohort, with the kinds of column that formulas use."""

import numpy as np
import pandas as pd


def cohort(n_rows=600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.uniform(20, 80, n_rows).round(1),
            "income": rng.lognormal(3, 0.7, n_rows),
            "sex": rng.choice(["female", "male"], n_rows),
            "site": rng.choice([*"abcdefg"], n_rows),
            "grade": rng.integers(1, 5, n_rows),
            "smoker": rng.integers(0, 2, n_rows),
        }
    )
    risk = ((frame.age - 45) / 25) ** 2 - 1 + 0.5 * (frame.sex == "male") * frame.smoker + 0.2 * (frame.grade == 3)
    return frame.assign(died=(rng.logistic(size=n_rows) < risk).astype(int), kind=rng.choice([*"xyz"], n_rows))
