"""The warnings of a fit with fixed effects. Each function gives any that is due, and returns it for the model."""

from __future__ import annotations

from typing import NamedTuple

from .._errors import CollinearityWarning, FitWarning, SeparationWarning, counted, listing, warn

# Observations for each effect. The slopes are too large by about one part in as many, so with fewer, by 5% or more.
_SHORT_GROUPS = 20
_ABOUT_PAIRS = 2.05  # with fewer, that bias is 95% or more, and is put in words


class Findings(NamedTuple):
    """Names of terms."""

    aliased: tuple[str, ...]
    absorbed: tuple[str, ...]  # those that the fixed effects alone determine
    separated: tuple[str, ...]
    undetermined: tuple[str, ...]


def of_aliasing(found: Findings) -> list[str]:
    if not found.aliased:
        return []
    others = [name for name in found.aliased if name not in found.absorbed]
    causes = ((found.absorbed, "the fixed effects"), (others, "earlier terms and the fixed effects"))
    left_out = "; and ".join(f"{listing(names)}, which {cause} determine" for names, cause in causes if names)
    return _given(f"Collinearity: left out {left_out}.", CollinearityWarning)


def of_separation(found: Findings, n_rows: int) -> list[str]:
    if not n_rows:
        return []
    cause = "The fixed effects do that together, and the slopes come from the other rows."
    if found.separated:
        either_way = f" Of these, {listing(found.undetermined)} could go to either infinity." * bool(found.undetermined)
        cause = (
            f"There is no finite estimate for {listing(found.separated)}.{either_way} Any other slopes come from the "
            "other rows. For finite estimates, drop or merge what separates."
        )
    rows = f"{counted(n_rows, 'row')} can be predicted perfectly, though the outcome varies in their levels"
    return _given(f"Separation: {rows}. {cause}", SeparationWarning)


def of_bias(observations: float, n_effects: int, n_slopes: int) -> list[str]:
    """The incidental parameter problem (Neyman and Scott 1948). With pairs the slopes are doubled (Andersen 1973)."""
    if not n_slopes or observations >= _SHORT_GROUPS * n_effects:
        return []
    each = observations / n_effects
    size = "to about twice their true size or more" if each < _ABOUT_PAIRS else f"by roughly {1 / (each - 1):.0%}"
    return _given(
        f"Short groups: there are only {each:.3g} observations for each fixed effect. That biases the slopes away "
        f"from zero, {size}, and their intervals do not allow for it. For matched pairs or sets, use a conditional "
        "logistic regression.",
        FitWarning,
    )


def _given(message: str, category: type[Warning]) -> list[str]:
    warn(message, category)
    return [message]
