"""A seed gives one awkward problem with many classes. Its columns and weights are of the kinds that two classes get."""

from dataclasses import dataclass

import numpy as np

from . import problems
from .problems import KINDS, Problem, add_outliers, draw_columns, draw_factor, draw_per_row

#: Each shape's chance, and the range of its rows, its columns and its classes.
SHAPES = {
    "tiny": (0.32, (6, 60), (1, 6), (2, 6)),
    "small": (0.47, (60, 2000), (1, 9), (2, 9)),
    "wide": (0.1, (8, 40), (40, 120), (2, 6)),
    "many columns": (0.05, (200, 700), (40, 120), (3, 6)),
    "past a Hessian": (0.04, (100, 400), (30, 100), (3, 6)),
    "tall": (0.02, (40_000, 110_000), (2, 6), (3, 5)),
}
#: With only these, and no outliers, a linear programme's verdict on each coefficient is beyond doubt.
TAME_KINDS = [problems.normal, problems.few_values, problems.rare_values]


@dataclass
class ClassProblem(Problem):
    """``events`` holds the places of the rows' classes."""

    is_tame: bool = False
    multipliers: np.ndarray | None = None  # for each numeric column, and then each factor

    def keeps_first_level(self, place):
        spared = [not self.options["alpha"]] * len(self.factors)
        if self.multipliers is not None:
            spared = list(self.multipliers[self.numeric.shape[1] :] == 0)
        return not spared[place] or (place == spared.index(True) and not self.options["fit_intercept"])

    @property
    def term_multipliers(self):
        """For each column of `X`."""
        if self.multipliers is None:
            return np.ones(self.X.shape[1])
        levels = [codes.max() + self.keeps_first_level(place) for place, codes in enumerate(self.factors)]
        return np.repeat(self.multipliers, [1] * self.numeric.shape[1] + levels)

    def options_for(self, is_table):
        if self.multipliers is None:
            return self.options
        names = [*(f"x{place}" for place in range(self.numeric.shape[1])), "f0", "f1"]
        by_name = dict(zip(names, self.multipliers, strict=False))
        by_term = np.r_[self.term_multipliers, np.ones(self.empty_columns)]
        return {**self.options, "penalty_factor": by_name if is_table else by_term}


def draw(seed):
    random = np.random.default_rng([seed, 2])
    shape = str(random.choice(list(SHAPES), p=[chance for chance, *_ in SHAPES.values()]))
    n, d, n_classes = (int(np.exp(random.uniform(*np.log(ends)))) for ends in SHAPES[shape][1:])
    n_classes, is_tame = n_classes + (n_classes == 2 and random.random() < 0.7), random.random() < 0.4
    groups, notes = draw_columns(random, shape, n, d, TAME_KINDS if is_tame else KINDS)
    numeric = np.hstack([columns for columns, _ in groups], dtype=float)
    factors = [codes for _ in range(random.choice([0, 0, 1, 1, 2])) if (codes := draw_factor(random, n)).any()]
    classes = _classes(random, [effect for _, effect in groups], factors, n_classes, notes)
    if not is_tame and random.random() < 0.25:
        notes.append(add_outliers(random, numeric))
    rows = {name: values for name, values in draw_per_row(random, n).items() if name == "sample_weight"}
    options = _options(random, shape, n, int(classes.max()) + 1)
    if is_tame and shape == "tiny" and not rows and random.random() < 0.3:
        options |= {"solver": "gd", "alpha": options["alpha"] and max(options["alpha"], 0.02)}  # or it is slow
    if options.get("covariance") == "auto" and random.random() < 0.4:
        rows["cluster"] = np.arange(n) % random.integers(2, n)
    empty_columns = 8200 // int(classes.max() + 1) if shape == "past a Hessian" else 0
    multipliers = _multipliers(random, numeric.shape[1] + len(factors)) if options["alpha"] else None
    notes += [f"{classes.max() + 1} classes"] + ([] if multipliers is None else [f"{np.sum(multipliers == 0)} spared"])
    return ClassProblem(shape, numeric, factors, classes, rows, options, empty_columns, notes, is_tame, multipliers)


def _classes(random, effects, factors, n_classes, notes):
    signal = sum(np.outer(effect, random.normal(size=n_classes)) for effect in effects)
    signal = signal + sum(random.normal(size=(codes.max() + 1, n_classes))[codes] for codes in factors)
    eta = signal * random.choice([0.2, 0.5, 1, 3]) / np.sqrt(len(effects))
    eta = eta + random.choice([0, 0, 1, 2]) * random.normal(size=n_classes)
    notes.append(pattern := str(random.choice(["overlap"] * 7 + ["complete", "apart", "apart", "beyond", "cells"])))
    if pattern != "complete":
        eta += random.gumbel(size=eta.shape)
    if pattern in ("apart", "beyond"):
        eta[_parted(random, effects, n_classes, is_mutual=pattern == "apart")] = -np.inf
    if pattern == "cells" and factors:
        eta[(random.random((factors[0].max() + 1, n_classes)) < 0.25)[factors[0]]] = -np.inf
    classes = eta.argmax(axis=1)
    if np.ptp(classes) == 0:
        classes[0] += 1
    return np.unique(classes, return_inverse=True)[1]


def _parted(random, effects, n_classes, is_mutual):
    """A mask of the classes that each row cannot be in: some of them above a cut, and perhaps the others below it."""
    lean = sum(effects[place] for place in random.choice(len(effects), random.integers(1, 3)))
    side = np.sign(lean - random.choice(lean))[:, None]
    is_low = random.permutation(n_classes) < random.integers(1, n_classes)
    return np.where(is_low, side > 0, (side < 0) & is_mutual)


def _options(random, shape, n, n_classes):
    options = {"family": "multinomial", "fit_intercept": bool(random.random() < 0.85), "alpha": 0.0}
    if random.random() < 0.5:
        options["reference"] = {"y": int(random.integers(n_classes))}
    if random.random() < {"past a Hessian": 1, "wide": 0.7, "many columns": 0.8}.get(shape, 0.4):
        options["alpha"] = float(10 ** random.uniform(-3, 2) / n)
        options["l1_ratio"] = float(random.choice([0, 0, 0.5, 1]))
        options["standardize"] = bool(random.random() < 0.2)
    else:
        options["covariance"] = random.choice(["auto", "auto", "classical", "HC0", "HC1", "HC2", "HC3", None])
    return options


def _multipliers(random, count):
    if random.random() < 0.65:
        return None
    multipliers = random.choice([0.1, 1, 1, 5], count)
    multipliers[random.choice(count, random.integers(0, 4))] = 0
    multipliers[-1] += not multipliers.any()
    return multipliers
