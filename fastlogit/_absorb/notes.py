"""The warnings of a fit with fixed effects. Each function gives any that is due, and returns it for the model."""

from __future__ import annotations

from .._errors import FitWarning, SeparationWarning, counted, listing, noted
from .bias import TOLERATED, Bias

CONDITIONAL = "use a conditional logistic regression, such as statsmodels' ConditionalLogit or R's clogit"


def of_separation(separated: tuple[str, ...], undetermined: tuple[str, ...], n_rows: int) -> list[str]:
    if not n_rows:
        return []
    cause = "The fixed effects do that together, and the slopes come from the other rows."
    if separated:
        either_way = f" Of these, {listing(undetermined)} could go to either infinity." * bool(undetermined)
        cause = (
            f"There is no finite estimate for {listing(separated)}.{either_way} Any other slopes come from the "
            "other rows. For finite estimates, drop or merge what separates."
        )
    rows = f"{counted(n_rows, 'row')} can be predicted perfectly, though the outcome varies in their levels"
    return noted(f"Separation: {rows}. {cause}", SeparationWarning)


def of_bias(bias: Bias, size: float, levels: str, remedy: str) -> list[str]:
    """``size`` is in standard errors. The ``remedy`` holds where the groups are long enough for a correction."""
    if size <= TOLERATED and not bias.has_short_groups:
        return []
    return noted(
        f"Short groups: {shortness(bias, levels)}. That biases the other coefficients away from zero, here by roughly "
        f"{size:.2g} standard errors, and their limits do not allow for it. To be rid of it, "
        f"{CONDITIONAL if bias.has_short_groups else remedy}.",
        FitWarning,
    )


def shortness(bias: Bias, levels: str) -> str:
    return f"the effect of each level of {levels} rests on about {1 / bias.leverage:,.1f} informative observations"
