"""A seed gives one awkward panel. Its slopes and weights are of the kinds that other fits get."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from .class_problems import TAME_KINDS
from .problems import KINDS, Problem, add_outliers, draw_columns, draw_factor, draw_per_row

#: Each shape's chance, and the range of its rows, its columns and the levels of its first absorbed factor.
SHAPES = {
    "tiny": (0.3, (12, 80), (1, 4), (2, 10)),
    "small": (0.56, (80, 2000), (1, 8), (3, 40)),
    "many levels": (0.12, (300, 1500), (1, 5), (60, 200)),
    "tall": (0.02, (40_000, 120_000), (1, 4), (3, 20)),
}


@dataclass
class Panel(Problem):
    """The last ``n_absorbed`` of its factors come after the ``|``."""

    n_absorbed: int = 1
    is_tame: bool = False

    @property
    def absorbed(self):
        return self.factors[-self.n_absorbed :]

    @property
    def slopes(self):
        """The columns of the terms before the ``|``."""
        return self.X[:, : -sum(codes.max() for codes in self.absorbed) or None]

    def keeps_first_level(self, place):
        return False

    @property
    def formula(self):
        names = [f"x{place}" for place in range(self.numeric.shape[1])]
        names += [f"f{place}" for place in range(len(self.factors))]
        return f"y ~ {' + '.join(names[: -self.n_absorbed])} | {' + '.join(names[-self.n_absorbed :])}"


def draw(seed):
    random = np.random.default_rng([seed, 3])
    shape = str(random.choice(list(SHAPES), p=[chance for chance, *_ in SHAPES.values()]))
    n, d, levels = (int(np.exp(random.uniform(*np.log(ends)))) for ends in SHAPES[shape][1:])
    is_tame = random.random() < 0.5
    groups, notes = draw_columns(random, shape, n, d, TAME_KINDS if is_tame else KINDS)
    absorbed = _absorbed(random, n, levels, notes)
    ordinary = [codes for _ in range(random.random() < 0.2) if (codes := draw_factor(random, n)).any()]
    log_odds = sum(random.normal() * effect for _, effect in groups) / np.sqrt(len(groups))
    log_odds = log_odds + sum(_effect(random, codes) for codes in ordinary + absorbed) * random.choice([0.3, 1])
    log_odds = log_odds * random.choice([0.3, 1, 1, 2]) - random.choice([0, 0, 1, 2])
    rows = draw_per_row(random, n)
    events = random.binomial(rows["trials"], expit(log_odds + rows.get("offset", 0)))
    if random.random() < 0.25:
        notes.append("constant level")
        is_constant = absorbed[-1] == random.choice(absorbed[-1])
        events[is_constant] = rows["trials"][is_constant] * random.integers(2)
    events[:2] = 0, 1
    numeric = np.hstack([columns for columns, _ in groups], dtype=float)
    if not is_tame and random.random() < 0.2:
        notes.append(add_outliers(random, numeric))
    for _ in range(random.choice([0, 0, 1, 2])):
        kind = SLOPE_KINDS[random.integers(len(SLOPE_KINDS))]
        column = kind(random, numeric, absorbed, events / rows["trials"])
        numeric = np.insert(numeric, random.integers(numeric.shape[1] + 1), column, axis=1)
        notes.append(kind.__name__)
    options = {"bias_correction": False, "covariance": random.choice(["auto", "auto", "classical", "HC0", None])}
    if options["covariance"] == "auto" and random.random() < 0.7:
        rows["cluster"] = absorbed[0] if random.random() < 0.5 else np.arange(n) % random.integers(2, n)
    notes.append(f"levels {[int(codes.max()) + 1 for codes in absorbed]}")
    return Panel(shape, numeric, ordinary + absorbed, events, rows, options, 0, notes, len(absorbed), is_tame)


def _absorbed(random, n, levels, notes):
    shares = np.arange(1.0, levels + 1) ** -random.choice([0, 0, 1, 2])
    factors = [random.choice(levels, n, p=shares / shares.sum())]
    for _ in range(random.choice([0, 1, 1, 2])):
        kind = FACTOR_KINDS[random.integers(len(FACTOR_KINDS))]
        factors.append(kind(random, factors))
        notes.append(kind.__name__)
    return [np.unique(factors[place], return_inverse=True)[1] for place in random.permutation(len(factors))]


def _effect(random, codes):
    return random.normal(size=codes.max() + 1)[codes]


# Each kind of factor gives codes, in some relation to those of the factors before it.


def crossed(random, factors):
    return random.integers(random.integers(1, 13), size=factors[0].size)


def rare_levels(random, factors):
    return draw_factor(random, factors[0].size)


def nested(random, factors):
    return factors[-1] // random.integers(1, 5)


def unlinked(random, factors):
    """The levels fall into groups that share no row, unless one or two rows join them."""
    groups = factors[0] % random.integers(2, 4)
    groups[random.choice(groups.size, random.choice([0, 0, 1, 2]))] = 0
    return 3 * random.integers(random.integers(2, 5), size=groups.size) + groups


def chained(random, factors):
    """Each level shares rows only with its neighbours."""
    return (factors[0] + random.integers(2, size=factors[0].size)) // random.integers(1, 4)


def cohorts(random, factors):
    """After two others it is their difference, as a cohort is that of the year and the age."""
    return factors[0] - factors[-1] if len(factors) > 1 else crossed(random, factors)


FACTOR_KINDS = [crossed, crossed, rare_levels, nested, unlinked, chained, cohorts]


# Each kind of slope gives one column that is aliased or that separates. Whole effects keep the sums exact.


def of_the_levels(random, numeric, absorbed, share):
    return sum(np.round(4 * _effect(random, codes)) for codes in absorbed[random.integers(len(absorbed)) :])


def copy_and_levels(random, numeric, absorbed, share):
    return numeric[:, random.integers(numeric.shape[1])] + of_the_levels(random, numeric, absorbed, share)


def flag_of_one_outcome(random, numeric, absorbed, share):
    return 1.0 * ((share == random.integers(2)) & (random.random(share.size) < random.choice([0.03, 0.2, 1])))


def flag_and_levels(random, numeric, absorbed, share):
    """It separates only together with the effects."""
    return flag_of_one_outcome(random, numeric, absorbed, share) + of_the_levels(random, numeric, absorbed, share)


SLOPE_KINDS = [of_the_levels, copy_and_levels, flag_of_one_outcome, flag_and_levels]
