"""The options of a fit, checked before any data is touched."""

from __future__ import annotations

import math
import reprlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ._errors import flag, listing, option
from .backends.arrays import Array

if TYPE_CHECKING:
    from ._formula.formula import Formula

#: fit's arguments that have a value for each row, beside X and y.
ROW_ARGUMENTS = ("sample_weight", "survey_weight", "offset", "trials", "cluster", "strata")
#: The role of the second of two clusterings, as messages call it.
SECOND_CLUSTER = "cluster[1]"
SOLVERS = ("auto", "gd")
MISSING = ("raise", "drop", "indicate")
SANDWICHES = ("HC0", "HC1", "HC2", "HC3")
#: Once checked, values by name or by position.
PenaltyFactor: TypeAlias = dict[str, float] | Array


@dataclass(frozen=True)
class Options:
    family: str = "binomial"
    formula: Formula | None = None
    reference: Mapping[str, Any] | None = None
    solver: str = "auto"
    learning_rate: float | None = None
    max_epochs: int | None = None
    tol: float | None = None
    alpha: float = 0.0
    l1_ratio: float = 0.0
    penalty_factor: PenaltyFactor | None = None
    standardize: bool = False
    firth: bool = False
    fit_intercept: bool = True
    bias_correction: bool = True
    covariance: str | None = "auto"
    clustered: bool = False
    positive: Any = None
    missing: str = "raise"
    backend: str | None = None
    threads: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        if not (self.reference is None or isinstance(self.reference, Mapping)):
            wanted = "a mapping from a factor's name to a level, or from the outcome's to a class"
            raise ValueError(f"{flag('reference')} must be {wanted}, not {self.reference!r}")
        require_choice("solver", self.solver, SOLVERS)
        require_choice("covariance", self.covariance, ("auto", "classical", *SANDWICHES, None))
        require_choice("missing", self.missing, MISSING)
        require_number("alpha", self.alpha, 0)
        require_number("l1_ratio", self.l1_ratio, 0, 1)
        if self.tol is not None:
            require_number("tol", self.tol, 0)
        if self.learning_rate is not None:
            require_number("learning_rate", self.learning_rate, 0, inclusive=False)
        if self.max_epochs is not None:
            require_count("max_epochs", self.max_epochs)
        if self.threads is not None:
            require_count("threads", self.threads)
        for name in ("standardize", "firth", "fit_intercept", "bias_correction", "progress"):
            value = getattr(self, name)
            if not isinstance(value, bool | np.bool_) and (name, value) != ("progress", None):
                raise ValueError(f"{name} must be True or False, not {value!r}")
        self._require_compatible()
        if self.absorbs:
            self._require_absorbable()

    def _require_compatible(self) -> None:
        if self.learning_rate is not None and self.solver != "gd":
            raise ValueError(f"learning_rate needs {option('solver', 'gd')}; the default solver chooses its own steps")
        if self.only_descends and self.max_epochs is None:
            raise ValueError(f"{option('solver', 'gd')} with {option('tol', 0)} needs max_epochs, or it never stops")
        if self.firth and self.alpha:
            raise ValueError(f"{option('firth', True)} is a penalty of its own and cannot be combined with alpha")
        if self.penalty_factor is not None and not self.alpha:
            raise ValueError(f"{flag('penalty_factor')} multiplies a penalty, so it needs {flag('alpha')} above 0")
        if self.firth and self.solver == "gd":
            raise ValueError(f"{option('firth', True)} needs {option('solver', 'auto')}")
        if self.alpha and (self.clustered or self.covariance not in ("auto", None)):
            asked = "cluster" if self.clustered else f"covariance={self.covariance!r}"
            raise ValueError(f"{asked} needs alpha=0: a penalty biases the estimates, so standard errors would mislead")
        if self.clustered and self.covariance not in ("auto", "HC0"):
            raise ValueError(f"cluster gives cluster-robust errors and cannot go with covariance={self.covariance!r}")

    def _require_absorbable(self) -> None:
        for is_asked, asked, reason in (
            (self.alpha, "a penalty", "make the factors terms, which a penalty allows at any size"),
            (self.firth, option("firth", True), "it needs every row's leverage; make the factors terms"),
            (self.solver == "gd", option("solver", "gd"), "they have a solver of their own"),
            (self.covariance in ("HC2", "HC3"), option("covariance", self.covariance), "it needs every row's leverage"),
        ):
            if is_asked:
                raise ValueError(f"fixed effects after | cannot go with {asked}: {reason}")

    @property
    def absorbs(self) -> bool:
        """Whether the formula has fixed effects."""
        return self.formula is not None and bool(self.formula.absorbed)

    @property
    def is_plain(self) -> bool:
        """Whether a fit is by the default solver and maximum likelihood, with an intercept and no limits."""
        is_steered = self.tol is not None or self.max_epochs or self.solver != "auto"
        return self.fit_intercept and not (self.alpha or self.firth or self.absorbs or is_steered)

    @property
    def only_descends(self) -> bool:
        """Whether to run epochs of Algorithm 1 and ask no questions."""
        return self.solver == "gd" and self.tol == 0

    @property
    def covariance_kind(self) -> str | None:
        if self.clustered:
            return "cluster"
        if self.covariance == "auto":
            return None if self.alpha else "classical"
        return self.covariance


_KEYWORDS = {field.name for field in fields(Options)} - {"formula", "clustered"}


def split_arguments(fit_options: dict[str, Any]) -> tuple[dict[str, Any], Options]:
    """fit's keyword arguments, as those with a value for each row and the rest."""
    rows = {name: fit_options.get(name) for name in ROW_ARGUMENTS}
    rest = {name: value for name, value in fit_options.items() if name not in rows}
    if unknown := rest.keys() - _KEYWORDS:
        raise ValueError(f"{', '.join(sorted(unknown))} is not one of fit's options")
    if rest.get("penalty_factor") is not None:
        rest["penalty_factor"] = _checked_penalty_factor(rest["penalty_factor"])
    if not (has_alpha := rest.get("alpha") is not None):
        rest["alpha"] = 0.0
    options = Options(**rest, clustered=rows["cluster"] is not None)
    if options.l1_ratio and not has_alpha:
        raise ValueError(
            f"{flag('l1_ratio')} only divides a penalty between lasso and ridge; give its strength as {flag('alpha')}"
        )
    if rows["survey_weight"] is not None or rows["strata"] is not None:
        _require_survey(rows, options)
    return rows, options


def _require_survey(rows: dict[str, Any], options: Options) -> None:
    survey, sample, strata = map(flag, ("survey_weight", "sample_weight", "strata"))
    if rows["survey_weight"] is not None and rows["sample_weight"] is not None:
        raise ValueError(f"give {survey} for a survey's weights or {sample} for frequencies, but not both")
    if rows["strata"] is not None and (options.alpha or options.covariance != "auto"):
        asked = "a penalty" if options.alpha else f"a choice of {flag('covariance')}"
        raise ValueError(f"{strata} only changes design-based standard errors, so it cannot go with {asked}")
    if options.covariance == "classical":
        raise ValueError(
            f"{survey} cannot go with {option('covariance', 'classical')}, whose errors would be far too small; "
            f"if the weights are frequencies, give them as {sample}"
        )


def _checked_penalty_factor(given: Any) -> PenaltyFactor:
    """A pandas Series is a mapping if its index has text, and otherwise goes by position."""
    is_series = hasattr(given, "keys") and getattr(given, "ndim", None) == 1
    if not (isinstance(given, Mapping) or (is_series and any(isinstance(key, str) for key in given.index))):
        return _multipliers(given, None)
    names = [str(key) for key, _ in given.items()]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{flag('penalty_factor')} names {listing(map(repr, repeated))} more than once")
    return dict(zip(names, _multipliers([value for _, value in given.items()], names).tolist(), strict=True))


def _multipliers(given: Any, names: list[str] | None) -> Array:
    cells = np.array(given, object)
    if cells.ndim != 1:
        wanted = "a list with a number for each term, or a mapping from names to numbers"
        raise ValueError(f"{flag('penalty_factor')} must be {wanted}, not {reprlib.repr(given)}")
    for place, value in enumerate(cells):
        if not (isinstance(value, float | int | Real | np.bool_) and 0 <= float(value) < math.inf):
            where = f"at position {place}" if names is None else f"for {names[place]!r}"
            raise ValueError(f"{flag('penalty_factor')} must be a finite number of at least 0 {where}, not {value!r}")
    return cells.astype(np.float64)


def require_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_number(name: str, value: Any, low: float, high: float = math.inf, *, inclusive: bool = True) -> None:
    if isinstance(value, float | int | Real) and not isinstance(value, bool) and math.isfinite(value):
        number = float(value)
        if low < number < high or (inclusive and number in (low, high)):
            return
    if high == math.inf:
        wanted = f"a finite number {'of at least' if inclusive else 'above'} {low}"
    else:
        wanted = f"a number {'from' if inclusive else 'strictly between'} {low} {'to' if inclusive else 'and'} {high}"
    raise ValueError(f"{name} must be {wanted}, not {value!r}")


def require_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
