"""Rows in memory, split into folds. A row of counts is shared out among them, and a group or cluster is kept whole."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._design.fills import filled
from .._design.terms import unpenalised_factors
from .._errors import counted, flag, listing, warn
from .._input.batch import Batch, nested, read_batch
from .._input.columns import Factor, as_factor
from .._input.sources import is_partitioned, split_roles
from .._input.usable import for_fitting, has_fraction
from .._model.scoring import is_unscored
from .._options import SECOND_CLUSTER, Options, require_count
from .._prepare import Prepared, prepare, request_for
from ..backends.arrays import Array
from ..backends.caching import cached_property
from .folds import Fold, HeldOut, held_out_fits

# Dealing observations into shuffled, stratified folds. A row stands for a count of them, all of one class.
#
# Each function yields, for each fold, how many of each row's observations it holds out.

# So many observations can be listed one by one in a few megabytes, and so get the very folds of the expanded rows.
_MOST_LISTED = 100_000
# scikit-learn weighs every group in every fold, even where each must have its own. For so many that takes no time.
_MOST_WEIGHED = 50


def deal(classes: Array, counts: Array, folds: int, seed: Any) -> Iterator[Array]:
    """By ``StratifiedKFold`` where it applies. As many folds as observations hold them out in order."""
    from sklearn.model_selection import StratifiedKFold

    if folds == counts.sum():
        return (np.bincount([row], minlength=counts.size) for row in _listed(counts))
    if _suits_scikit_learn(classes, counts, folds):
        return _by_splitter(StratifiedKFold(folds, shuffle=True, random_state=seed), classes, counts, None)
    return _in_turn(classes, counts, folds, seed)


def deal_groups(classes: Array, counts: Array, groups: Array, folds: int, seed: Any) -> Iterator[Array]:
    """By ``StratifiedGroupKFold`` where it applies and leaves no fold empty. ``groups`` are codes with no gap."""
    from sklearn.model_selection import StratifiedGroupKFold

    is_foregone = _MOST_WEIGHED < folds == groups.max() + 1
    if not is_foregone and _suits_scikit_learn(classes, counts, folds):
        splitter, places = StratifiedGroupKFold(folds, shuffle=True, random_state=seed), np.zeros(counts.size, int)
        for number, held in enumerate(_by_splitter(splitter, classes, counts, groups)):
            places[held > 0] = number
        if np.unique(places[counts > 0]).size == folds:
            return (counts * (places == number) for number in range(folds))
    table = np.zeros((groups.max() + 1, classes.max() + 1))
    np.add.at(table, (groups, classes), counts)
    places = _balanced(table[:, table.any(axis=0)], folds, seed)[groups]
    return (counts * (places == number) for number in range(folds))


def _listed(counts: Array) -> Array:
    """The row of each observation."""
    return np.repeat(np.arange(counts.size), counts)


def _suits_scikit_learn(classes: Array, counts: Array, folds: int) -> bool:
    totals = np.bincount(classes, counts)
    return bool(totals.sum() <= max(_MOST_LISTED, np.count_nonzero(counts)) and totals[totals > 0].min() >= folds)


def _by_splitter(splitter: Any, classes: Array, counts: Array, groups: Array | None) -> Iterator[Array]:
    rows = _listed(counts)
    splits = splitter.split(rows, classes[rows], None if groups is None else groups[rows])
    return (np.bincount(rows[test], minlength=counts.size) for _, test in splits)


def _in_turn(classes: Array, counts: Array, folds: int, seed: Any) -> Iterator[Array]:
    """As if each class were shuffled, and the classes then dealt out one after another, an observation to each fold."""
    from sklearn.utils import check_random_state

    random = np.random.default_rng(check_random_state(seed).randint(np.iinfo(np.int32).max))
    members = np.split(np.argsort(classes, kind="stable"), np.cumsum(np.bincount(classes))[:-1])
    ends, left = np.cumsum([0, *(counts[rows].sum() for rows in members)]), counts.copy()
    for number in range(folds):
        held, sizes = np.zeros_like(counts), np.diff((ends + folds - 1 - number) // folds)
        for place in np.flatnonzero(sizes):
            held[members[place]] = _drawn(left[members[place]], int(sizes[place]), random)
        left -= held
        yield held


def _drawn(counts: Array, size: int, random: np.random.Generator) -> Array:
    """A sample without replacement, as a count for each row. NumPy's hypergeometric stops at a billion."""
    if size <= _MOST_LISTED:
        chosen = random.choice(int(counts.sum()), size, replace=False)
        return np.bincount(np.searchsorted(np.cumsum(counts), chosen, side="right"), minlength=counts.size)
    # A coin for each observation gives a fair sample, whose size is off by about its square root.
    drawn = random.binomial(counts, size / counts.sum())
    excess = int(drawn.sum()) - size
    return drawn - _drawn(drawn, excess, random) if excess > 0 else drawn + _drawn(counts - drawn, -excess, random)


def _balanced(table: Array, folds: int, seed: Any) -> Array:
    """Each group's fold, given its count of each class.

    The most lopsided groups start a fold each. Every other goes to the fold that has least of its classes so far.
    """
    from sklearn.utils import check_random_state

    shuffled = check_random_state(seed).permutation(len(table))
    order, shares = shuffled[np.argsort(-table[shuffled].std(axis=1), kind="stable")], table / table.sum(axis=0)
    places, filled = np.empty(len(table), int), shares[order[:folds]]
    places[order[:folds]] = np.arange(folds)
    for group in order[folds:]:
        places[group] = (filled * shares[group]).sum(axis=1).argmin()
        filled[places[group]] += shares[group]
    return places


NOTHING_SCORED = (
    "no fold has a test row with a weight, and with a prediction that its training rows determine; "
    "where each fold meets new levels, or has more terms than rows, use a penalty"
)
#: For each row, the share of its weight that a fold trains on, and the share that it is tested on.
_Shares: TypeAlias = tuple[Array, Array]
_USUAL_FOLDS = 10  # guess enough to choose a backend by, before a splitter has been asked
_FEWEST_WEIGHTED = 20  # rows. In a smaller table of counts, those of each class could be equal by chance
_MOST_COUNTED = 2**53  # observations, beyond which float64 cannot take one from the rest
_MOST_SPLIT = 20_000_000  # observations that a splitter may list, which takes it about a gigabyte


@dataclass(frozen=True)
class Splits:
    n_rows: int  # the caller's, before any is left out
    whole: Prepared  # for a fit to all of them
    stock: Stock
    folds: list[Fold]

    @classmethod
    def of(
        cls, X: Any, roles: Mapping[str, Any], options: Options, folds: Any, seed: int, caller: str, penalties: int = 1
    ) -> Splits:
        """``roles`` may hold ``groups``, which no model is told of. ``caller`` is for messages."""
        _require_splittable(X, roles, caller)
        is_number = isinstance(folds, str) or not (hasattr(folds, "split") or isinstance(folds, Iterable))
        if is_number:
            require_count("folds", folds, 2)
        values, named = split_roles(roles)
        request = request_for(options, named)
        given = read_batch(X, values, request)
        batch = for_fitting(given, request)
        whole = prepare(batch, {}, options, fits=penalties * (folds if is_number else _USUAL_FOLDS))
        whole = replace(whole, roles={role: name for role, name in whole.roles.items() if role != "groups"})
        stock = Stock.of(filled(batch, whole.terms.fills), whole)
        shares = _dealt(given, stock, int(folds), seed) if is_number else _as_told(X, given, stock, folds)
        if not (made := [stock.fold(*pair) for pair in shares]):
            raise ValueError("folds holds no splits; a generator of them can be used only once")
        return cls(given.n_rows, whole, stock, made)

    def held_out(self, options: Options, alphas: Sequence[float] | Array) -> Iterator[HeldOut]:
        """The fits of each fold, with NaN for the test rows whose prediction it does not determine."""
        has_new_level, is_undetermined = self._unscorable(options), np.zeros(self.n_rows, bool)
        for fit in held_out_fits(self.stock.prepared, options, self.folds, lambda _: alphas):
            is_undetermined[self.places(fit.fold)[is_unscored(fit.eta) & ~has_new_level[fit.fold]]] = True
            fit.eta[has_new_level[fit.fold]] = np.nan
            yield fit
        if count := int(is_undetermined.sum()):
            rows, cause = counted(count, "row"), "as in an empty cell of an interaction"
            warn(f"{rows} had a risk that the other folds do not determine, {cause}, and went unscored")

    def places(self, number: int) -> Array:
        """Of a fold's test rows, among the caller's."""
        return np.asarray(self.stock.places[self.folds[number].test])

    def outcome_and_weight(self, number: int) -> tuple[Array, Array]:
        """Of a fold's test rows. The weight is the part that is held out."""
        rows, fold = self.stock.prepared.rows(), self.folds[number]
        return rows.outcome[fold.test], fold.held * (1.0 if rows.weight is None else rows.weight[fold.test])

    def _unscorable(self, options: Options) -> list[Array]:
        """For each fold, a mask of the test rows with a level that it never saw and no penalty draws to zero.

        It warns of these, and of the rows whose new levels count as zero.
        """
        terms = self.whole.terms
        strict = unpenalised_factors(terms, self.whole.multipliers or np.full(terms.size, options.alpha))
        strict |= {factor.columns[0] for factor in terms.absorbed}
        masks = [self._has_unseen_level(fold, strict) for fold in self.folds]
        for name in (factor.columns[0] for factor in terms.absorbed):
            if all(self._has_unseen_level(fold, {name}).all() for fold in self.folds):
                raise ValueError(
                    f"each fold holds out whole levels of {name!r}, which then have no fixed effect to predict with; "
                    "leave out the groups or cluster that keep them whole, or the fixed effects"
                )
        forgiven = self._factors.keys() - strict
        zeroed = [self._has_unseen_level(fold, forgiven) & ~mask for fold, mask in zip(self.folds, masks, strict=True)]
        for by_fold, fate in ((masks, "and went unscored"), (zeroed, "which counted as zero")):
            rows = np.concatenate([self.places(number)[mask] for number, mask in enumerate(by_fold)])
            if rows.size:
                warn(f"{counted(np.unique(rows).size, 'row')} had a level found in no other fold, {fate}")
        return masks

    @cached_property
    def _factors(self) -> dict[str, Factor]:
        terms = self.whole.terms
        names = [variable.columns[0] for variable in (*terms.variables, *terms.absorbed) if variable.levels]
        columns = self.stock.batch.predictors if isinstance(self.stock.batch.predictors, dict) else {}
        return {name: as_factor(columns[name]) for name in names}

    def _has_unseen_level(self, fold: Fold, names: Container[str]) -> Array:
        """For each test row, whether it has a level of these factors that no training row has."""
        factors = (factor for name, factor in self._factors.items() if name in names)
        masks = (factor[fold.train > 0].counts()[factor.codes[fold.test]] == 0 for factor in factors)
        return np.logical_or.reduce([np.zeros(fold.test.size, bool), *masks])


class Stock(NamedTuple):
    """The rows that folds are dealt from. A row that counts trials is here twice: as its events, and as the others."""

    batch: Batch
    prepared: Prepared
    counts: Array  # of each row's observations. Where weights are not frequencies, a row with any weight is one
    places: Array  # among the caller's rows

    @classmethod
    def of(cls, batch: Batch, prepared: Prepared) -> Stock:
        weight = np.ones(batch.n_rows) if batch.weight is None else batch.weight
        if prepared.has_survey_weights or has_fraction(weight) or _are_class_weights(batch):
            counts = weight > 0
        else:
            batch, prepared = _by_outcome(batch, prepared, weight) if "trials" in batch.roles else (batch, prepared)
            counts = prepared.rows().weights()
        if counts.sum() > _MOST_COUNTED:
            raise ValueError(
                f"the rows stand for {counts.sum():.3g} observations, which are too many to deal into folds; "
                f"if the weights are not counts, give them as {flag('survey_weight')}"
            )
        places = np.arange(batch.n_rows) if batch.origin.kept is None else batch.origin.kept
        return cls(batch, prepared, counts.astype(np.int64), places)

    @property
    def classes(self) -> Array:
        """What the folds are stratified by. A survey's row of trials goes by its commoner outcome."""
        return np.asarray(self.prepared.rows().outcome + 0.5).astype(np.int32)

    @property
    def has_counts(self) -> bool:
        """Whether the observations are anything other than the usable rows."""
        return bool((self.counts > 1).any() or (np.diff(self.places) == 0).any())

    def share(self, counts: Array) -> Array:
        """Of each row's observations."""
        return np.asarray(counts / np.maximum(self.counts, 1))

    def fold(self, train: Array, test: Array) -> Fold:
        rows, weight = np.flatnonzero(test * self.counts), self.batch.weight
        fold = Fold.of(train, rows, test[rows])
        if weight is None or not self.prepared.has_survey_weights or not (total := weight @ train):
            return fold
        return fold._replace(scale=self.prepared.weight_unit * (self.counts @ train) / total)  # to a mean of 1 again


def _are_class_weights(batch: Batch) -> bool:
    """Whether the weights go by the class alone. They then count nothing, and copies would leak across folds."""
    y, weight = batch.roles["y"], batch.weight
    if weight is None or not isinstance(y, Factor):
        return False
    codes, weight = y.codes[weight > 0], weight[weight > 0]
    by_class = np.zeros(len(y.levels))
    by_class[codes] = weight
    return bool(weight.size >= _FEWEST_WEIGHTED and np.ptp(weight) > 0 and (by_class[codes] == weight).all())


def _by_outcome(batch: Batch, prepared: Prepared, frequencies: Array) -> tuple[Batch, Prepared]:
    """Rows of trials, as rows of one outcome whose weights count it."""
    events, trials = batch.numbers("y"), batch.numbers("trials")
    assert events is not None and trials is not None
    counts = np.column_stack([events, trials - events]) * frequencies[:, None]
    rows, sides = np.nonzero(counts)
    return batch.take(rows), prepared.relabelled(rows, sides == 0, counts[rows, sides])


def _require_splittable(X: Any, roles: Mapping[str, Any], caller: str) -> None:
    if roles.get(SECOND_CLUSTER) is not None and roles.get("groups") is None:
        raise ValueError(f"{caller} cannot keep two kinds of cluster within folds; name the one to keep as groups")
    if is_partitioned(X):
        raise ValueError(f"{caller} needs X in memory; it cannot run over scanned files or Dask partitions")


def _groups(batch: Batch) -> Factor | None:
    """Without ``groups``, any clusters are kept together in their place."""
    groups = batch.roles.get("groups", batch.roles.get("cluster"))
    return groups if isinstance(groups, Factor) else None


def _dealt(given: Batch, stock: Stock, folds: int, seed: int) -> Iterator[_Shares]:
    """Rows and groups that were left out count towards the most folds, so that ``len(X)`` always leaves one out."""
    classes, counts, groups = stock.classes, stock.counts, _groups(stock.batch)
    if groups is None:
        total, noun = int(counts.sum()), "observation" if stock.has_counts else "row"
        _require_at_most(folds, max(total, given.n_rows), noun)
        _require_two_of_each(stock, np.bincount(classes, counts), noun)
        held = deal(classes, counts, min(folds, total), seed)
    else:
        used, codes = np.unique(groups.codes, return_inverse=True)
        _require_at_most(folds, len(groups.levels) if used.size > 1 else 1, "group")
        classes_in_groups = np.unique(classes.astype(np.int64) * used.size + codes) // used.size
        _require_two_of_each(stock, np.bincount(classes_in_groups), "group")
        held = deal_groups(classes, counts, codes, min(folds, used.size), seed)
    return ((1 - share, share) for share in map(stock.share, held))


def _require_at_most(folds: int, most: int, noun: str) -> None:
    if folds > most:
        raise ValueError(f"folds={folds} needs at least as many {noun}s, but there are {most:,}")


def _require_two_of_each(stock: Stock, totals: Array, noun: str) -> None:
    if stock.prepared.rows().outcome.dtype.kind == "f":  # a survey's row of trials may have both classes
        return
    if rare := listing(repr(stock.prepared.classes[place]) for place in np.flatnonzero(totals == 1)):
        remedy = "; merge or drop the rare classes" if len(totals) > 2 else ""
        raise ValueError(f"folds need two {noun}s of each class, to train on and to test, but {rare} has one{remedy}")


def _as_told(X: Any, given: Batch, stock: Stock, folds: Any) -> Iterator[_Shares]:
    """A splitter's folds, or the caller's own."""
    is_blind, groups = _is_blind(folds), _groups(stock.batch)
    if is_blind and stock.has_counts and groups is None:
        yield from _of_observations(stock, folds)
        return
    splits = folds.split(X, *_outcomes_and_groups(given, is_blind)) if hasattr(folds, "split") else folds
    for split in splits:
        train, test = (times[stock.places] for times in _times_chosen(split, given.n_rows))
        if groups is not None and (is_blind or "groups" in given.roles):
            _require_whole(groups, train, test, "group" if "groups" in given.roles else "cluster")
        yield train, test


def _is_blind(folds: Any) -> bool:
    """Whether this is a splitter that takes any row for any other, and so can be handed observations in their place."""
    from sklearn import model_selection as splitters

    return type(folds) in (
        splitters.KFold,
        splitters.LeaveOneOut,
        splitters.LeavePOut,
        splitters.RepeatedKFold,
        splitters.RepeatedStratifiedKFold,
        splitters.ShuffleSplit,
        splitters.StratifiedKFold,
        splitters.StratifiedShuffleSplit,
    )


def _of_observations(stock: Stock, splitter: Any) -> Iterator[_Shares]:
    if (total := stock.counts.sum()) > max(_MOST_SPLIT, stock.counts.size):
        raise ValueError(f"{type(splitter).__name__} would have to list {total:,} observations; give folds a number")
    rows = np.repeat(np.arange(stock.counts.size), stock.counts)
    for split in splitter.split(rows, stock.classes[rows]):
        train, test = (stock.share(np.bincount(rows[chosen], minlength=stock.counts.size)) for chosen in split)
        yield train, test


def _outcomes_and_groups(given: Batch, is_blind: bool) -> tuple[Array, Array | None]:
    """For a splitter. A missing label passes for the last one, as its row is in no fit."""
    y, groups, strata = given.roles["y"], None if is_blind else _groups(given), given.roles.get("strata")
    outcomes = np.array(y.levels)[y.codes] if isinstance(y, Factor) else 2 * y >= given.roles["trials"]
    if groups is not None and isinstance(strata, Factor) and "groups" not in given.roles:
        return outcomes, nested(strata, groups).codes
    return outcomes, None if groups is None else np.array(groups.levels)[groups.codes]


def _times_chosen(split: Any, n_rows: int) -> tuple[Array, Array]:
    """How often a split trains on each row, and how often it tests it."""
    try:
        train, test = (np.bincount(np.arange(n_rows)[_as_index(rows)], minlength=n_rows) for rows in split)
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"each split in folds must be a pair (train, test) of positions among the {n_rows:,} rows of X, "
            f"or of masks of them ({error}); for a fold number in each row, use scikit-learn's PredefinedSplit"
        ) from None
    if shared := int(np.count_nonzero(train * test)):
        raise ValueError(f"a split in folds has {counted(shared, 'row')} among both its training and its test rows")
    return train, test


def _as_index(rows: Any) -> Array:
    index = np.asarray(rows)
    return index if index.size else index.astype(np.intp)


def _require_whole(groups: Factor, train: Array, test: Array, noun: str) -> None:
    if (torn := np.flatnonzero(groups[train > 0].counts() * groups[test > 0].counts())).size:
        raise ValueError(
            f"folds puts the {noun} {groups.levels[torn[0]]!r} among both the training and the test rows; "
            f"give folds a number, or a splitter that keeps {noun}s whole, such as GroupKFold"
        )
