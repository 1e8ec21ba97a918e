"""Logistic regression that is fast and can be trusted."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import _forks  # noqa: F401  (its hooks must be in place before any import below can be under way)

__version__ = "0.1.0.dev0"

if TYPE_CHECKING:
    from . import backends, plot, theory
    from ._errors import (
        CollinearityWarning,
        ConvergenceError,
        ConvergenceWarning,
        FitWarning,
        SeparationWarning,
    )
    from ._estimators.cross_validated import LogisticRegressionCV
    from ._estimators.plain import LogisticRegression
    from ._fit import fit
    from ._inference.diagnostics import diagnose
    from ._inference.effects import effects
    from ._inference.likelihood_ratio import compare
    from ._inference.profile import profile_intervals
    from ._input.files import scan
    from ._many.bootstrap import bootstrap
    from ._many.groups import fit_groups
    from ._many.screening import screen
    from ._model.model import Model, load
    from ._validate.path import fit_path
    from ._validate.validation import cross_validate, evaluate
    from .backends import BackendError

__all__ = [
    "BackendError",
    "CollinearityWarning",
    "ConvergenceError",
    "ConvergenceWarning",
    "FitWarning",
    "LogisticRegression",
    "LogisticRegressionCV",
    "Model",
    "SeparationWarning",
    "backends",
    "bootstrap",
    "compare",
    "cross_validate",
    "diagnose",
    "effects",
    "evaluate",
    "fit",
    "fit_groups",
    "fit_path",
    "load",
    "plot",
    "profile_intervals",
    "scan",
    "screen",
    "theory",
]

# Each name is imported on first use, so that a program pays only for the libraries it needs.
_HOMES = {
    "_input.files": ["scan"],
    "_errors": ["CollinearityWarning", "ConvergenceError", "ConvergenceWarning", "FitWarning", "SeparationWarning"],
    "_estimators.cross_validated": ["LogisticRegressionCV"],
    "_estimators.plain": ["LogisticRegression"],
    "_fit": ["fit"],
    "_many.bootstrap": ["bootstrap"],
    "_many.groups": ["fit_groups"],
    "_many.screening": ["screen"],
    "_model.model": ["Model", "load"],
    "_validate.path": ["fit_path"],
    "_inference.diagnostics": ["diagnose"],
    "_inference.effects": ["effects"],
    "_inference.profile": ["profile_intervals"],
    "_inference.likelihood_ratio": ["compare"],
    "_validate.validation": ["cross_validate", "evaluate"],
    "backends": ["BackendError"],
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fastlogit' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f".{home}", __name__), name))
    return import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
