"""How often the 95% limits of a slope beside fixed effects cover its true value: ``python -m benchmarks.coverage``."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import fastlogit
from fastlogit._model.model import fitted_of

_RUNS = 400


class Study(NamedTuple):
    sizes: Any  # each person's rows
    slope: float = 1.0
    base: float = 0.0  # the mean log-odds
    n_years: int = 1  # if there are several, they are absorbed too


_STUDIES = {
    "20,000 people by 24 rows": Study([24] * 20_000),
    "1,500 by 6": Study([6] * 1500),
    "600 by 12, with a slope of 2": Study([12] * 600, slope=2),
    "3,000 of unequal length, 12.5 on average": Study(np.random.default_rng(0).geometric(0.08, 3000)),
    "600 by 50, with a mean log-odds of -5": Study([50] * 600, base=-5),
    "3 by 2,000 beside 500 pairs": Study([2000] * 3 + [2] * 500),
    "300 people by 10 years, both absorbed": Study([10] * 300, n_years=10),
    "150 by 8, with a slope of 2": Study([8] * 150, slope=2),
    "1,000 by 12, with a slope of 2 and a mean log-odds of -5": Study([12] * 1000, slope=2, base=-5),
}


def _panel(study: Study, random: np.random.Generator) -> pd.DataFrame:
    person = np.repeat(np.arange(len(study.sizes)), study.sizes)
    year, effect = np.arange(person.size) % study.n_years, random.normal(size=len(study.sizes))[person]
    if study.n_years > 1:
        effect += random.normal(size=study.n_years)[year]
    x = random.normal(size=person.size) + effect / 2
    y = random.logistic(size=person.size) < study.base + effect + study.slope * x
    return pd.DataFrame({"person": person, "year": year, "x": x, "y": y})


def _errors(study: Study, seed: int) -> Any:
    """Of the uncorrected and the corrected slope, in standard errors. NaN if the groups were refused as too short."""
    formula = "y ~ x | person + year" if study.n_years > 1 else "y ~ x | person"
    try:
        model = fastlogit.fit(_panel(study, np.random.default_rng(seed)), formula)
    except ValueError:
        return np.full(2, np.nan)
    effects = fitted_of(model).absorbed
    assert effects is not None and effects.uncorrected is not None
    return (np.r_[effects.uncorrected, model.coef] - study.slope) / model.table()["stderr"]


def main() -> None:
    print("| Panel | Accepted | Bias before | Bias after | Coverage |\n|---|---|---|---|---|")
    for name, study in _STUDIES.items():
        errors = np.array([_errors(study, seed) for seed in range(_RUNS)])
        before, after = errors[~np.isnan(errors[:, 0])].T
        found = f"{before.mean():.1f} | {after.mean():.1f} | {np.mean(np.abs(after) < 1.96):.0%}"
        print(f"| {name} | {after.size / _RUNS:.0%} | {found} |", flush=True)


if __name__ == "__main__":
    main()
