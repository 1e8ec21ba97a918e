"""A seed gives one awkward problem: its columns, outcomes, weights and options."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

SHAPES = {"tiny": 0.3, "small": 0.47, "wide": 0.09, "many columns": 0.07, "past a Hessian": 0.03, "tall": 0.04}
EPOCH, YEAR = 1.7e9, 365 * 86400


@dataclass
class Problem:
    shape: str
    numeric: np.ndarray
    factors: list  # each is an array of codes, and every code up to the greatest occurs
    events: np.ndarray
    rows: dict  # sample_weight, offset and trials
    options: dict
    empty_columns: int = 0  # after all the others
    notes: list = field(default_factory=list)

    formula = None  # one that has a formula needs a table

    @property
    def X(self):
        """With the indicators that a fit gives the factors, but without the empty columns."""
        blocks = [self.numeric]
        for place, codes in enumerate(self.factors):
            blocks.append(codes[:, None] == np.arange(0 if self.keeps_first_level(place) else 1, codes.max() + 1))
        return np.hstack(blocks, dtype=float)

    def keeps_first_level(self, place):
        return self.options["alpha"] or (place == 0 and not self.options["fit_intercept"])

    def options_for(self, is_table):
        return self.options

    def __str__(self):
        return f"{self.shape} {self.X.shape} {self.options} {list(self.rows)} {sorted(set(self.notes))}"


def draw(seed):
    random = np.random.default_rng(seed)
    shape = str(random.choice(list(SHAPES), p=list(SHAPES.values())))
    n, d = _size(shape, random)
    groups, notes = draw_columns(random, shape, n, d, KINDS)
    numeric = np.hstack([columns for columns, _ in groups], dtype=float)
    factors = [draw_factor(random, n) for _ in range(random.choice([0, 0, 1, 2]))]
    signal = sum(random.normal() * effect for _, effect in groups)
    signal = signal + sum(random.normal(size=codes.max() + 1)[codes] for codes in factors)
    log_odds = signal * random.choice([0.2, 0.5, 1, 3]) / np.sqrt(len(groups)) - random.choice([0, 0, 1, 3])
    if random.random() < 0.25:
        notes.append(add_outliers(random, numeric))
    rows = draw_per_row(random, n)
    events = random.binomial(rows.get("trials", 1), expit(log_odds + rows.get("offset", 0)))
    events[:2] = 0, 1
    empty_columns = 8200 if shape == "past a Hessian" else 0
    return Problem(shape, numeric, factors, events, rows, _options(random, shape, n), empty_columns, notes)


def draw_columns(random, shape, n, d, kinds):
    """Groups of columns, each as its kind gives it, and the kinds' names."""
    notes, groups = [], []
    while sum(columns.shape[1] for columns, _ in groups) < min(d, 12):
        kind = kinds[random.integers(len(kinds))] if random.random() < 0.7 else normal
        notes.append(kind.__name__)
        groups.append(kind(random, n))
    if d > 12:
        groups.append(_bulk(random, n, d - 12, is_sparse=shape == "past a Hessian" or random.random() < 0.3))
    return groups, notes


def _size(shape, random):
    rows, columns = {
        "tiny": ((6, 60), (1, 6)),
        "small": ((60, 5000), (1, 13)),
        "wide": ((8, 70), (70, 300)),
        "many columns": ((400, 3000), (100, 350)),
        "past a Hessian": ((100, 600), (100, 400)),
        "tall": ((100_001, 250_000), (2, 13)),
    }[shape]
    return (int(np.exp(random.uniform(*np.log(ends)))) for ends in (rows, columns))


# Each kind gives some columns, and a combination of them of about unit size that the outcome may depend on.


def normal(random, n):
    z = random.normal(size=n)
    return z[:, None], z


def raw_units(random, n):
    z = random.normal(size=n)
    return ((z + random.choice([0, 3, 2000])) * 10 ** random.uniform(-6, 9))[:, None], z


def heavy_tails(random, n):
    z = random.standard_t(random.choice([0.7, 1, 2]), n)
    return z[:, None], z


def skewed(random, n):
    z = np.exp(random.uniform(1, 3) * random.normal(size=n))
    return z[:, None], z - 1


def few_values(random, n):
    z = random.integers(-2, 3, n)
    return z[:, None], z


def rare_values(random, n):
    z = np.zeros(n)
    rows = random.choice(n, random.integers(1, 12))
    z[rows] = 1 if random.random() < 0.6 else random.normal(size=rows.size)
    return z[:, None], 2 * z


def start_and_end(random, n):
    start = EPOCH + random.uniform(0, random.choice([0.01, 3]) * YEAR, n).round()
    length = random.exponential(size=n)
    end = start + (length * random.choice([1, 60, 3600])).round(2)
    return np.c_[start, end] * random.choice([1, 1, 1000]), length - 1


def near_copy(random, n):
    z, difference = random.normal(size=(2, n))
    return np.c_[z, z + difference * 10 ** random.uniform(-9, -2)] * 10 ** random.uniform(0, 6), z + difference


def powers(random, n):
    years = random.integers(random.choice([1990, 2015]), 2025, n).astype(float)
    z = (years - years.mean()) / (years.std() + 1)
    return np.column_stack([years**power for power in range(1, random.integers(3, 5))]), z + z**2 - 1


def total(random, n):
    parts = np.exp(random.normal(size=(n, 2))) * 10 ** random.uniform(-2, 5)
    return np.c_[parts, parts.sum(1)], (parts[:, 0] - parts[:, 1]) / parts.mean()


def constant(random, n):
    return np.full((n, 1), random.choice([1, 1, 0.1, 0])), np.zeros(n)


KINDS = [raw_units, heavy_tails, skewed, few_values, rare_values, start_and_end, near_copy, powers, total, constant]


def _bulk(random, n, d, is_sparse):
    z = random.normal(size=(n, d))
    z[:, 1:] += random.choice([0, 1]) * z[:, :-1]
    if is_sparse:
        z *= random.random((n, d)) < 0.04
    return z * 10 ** (random.choice([0, 0, 2]) * random.uniform(-1, 1, d)), z[:, :10].sum(1) / 2


def draw_factor(random, n):
    """With levels that grow ever rarer, any of which may come first."""
    shares = random.permutation(np.arange(1.0, random.integers(3, 14)) ** -random.uniform(0, 4))
    return np.unique(random.choice(shares.size, n, p=shares / shares.sum()), return_inverse=True)[1]


def add_outliers(random, numeric):
    """Codes for a missing value, or a slipped decimal point, in a cell or across a row."""
    is_whole_row = random.random() < 0.4
    for row in random.choice(len(numeric), random.integers(1, 3)):
        columns = slice(0, 12) if is_whole_row else random.integers(min(12, numeric.shape[1]))
        if random.random() < 0.5:
            numeric[row, columns] = random.choice([-999, 999_999, 999_999_999])
        else:
            numeric[row, columns] *= 10.0 ** random.integers(2, 8)
    return "far rows" if is_whole_row else "far cells"


def draw_per_row(random, n):
    rows, kind = {}, random.choice(["none"] * 5 + ["counts", "wide counts", "wide fractions"])
    if kind == "counts":
        rows["sample_weight"] = random.integers(1, 5, n).astype(float)
    if kind == "wide counts":
        rows["sample_weight"] = np.ceil(np.exp(3 * random.normal(size=n)))
    if kind == "wide fractions":
        rows["sample_weight"] = np.exp(3 * random.normal(size=n)) * 10 ** random.uniform(-6, 3)
    if random.random() < 0.1:
        rows["offset"] = random.normal(size=n)
    rows["trials"] = random.integers(1, 9, n) if random.random() < 0.1 else np.ones(n, int)
    return rows


def _options(random, shape, n):
    options = {"fit_intercept": bool(random.random() < 0.85), "alpha": 0.0}
    if random.random() < {"past a Hessian": 1, "wide": 0.8, "many columns": 0.8}.get(shape, 0.35):
        options["alpha"] = float(10 ** random.uniform(-3, 2) / n)
        options["l1_ratio"] = float(random.choice([0, 0, 0.5, 1]))
        options["standardize"] = bool(random.random() < 0.2)
    elif shape in ("tiny", "small") and random.random() < 0.15:
        options["firth"] = True
    else:
        options["covariance"] = random.choice(["auto", "classical", "HC0", None])
    return options
