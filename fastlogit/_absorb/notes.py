"""The warnings of a fit with fixed effects. Each function gives any that is due, and returns it for the model."""

from __future__ import annotations

from .._errors import CollinearityWarning, FitWarning, SeparationWarning, counted, listing, warn

# Observations for each effect. The slopes are too large by about one part in as many, so with fewer, by 5% or more.
_SHORT_GROUPS = 20


def of_aliasing(aliased: tuple[str, ...], absorbed: tuple[str, ...]) -> list[str]:
    """Those that are ``absorbed`` are determined by the fixed effects alone."""
    others = [name for name in aliased if name not in absorbed]
    causes = ((absorbed, "the fixed effects determine"), (others, "earlier terms and the fixed effects determine"))
    found = "; and ".join(f"{listing(names)}, which {cause}" for names, cause in causes if names)
    return _given(f"Collinearity: left out {found}.", CollinearityWarning) if aliased else []


def of_separation(n_rows: int, separated: tuple[str, ...], undetermined: tuple[str, ...]) -> list[str]:
    if not n_rows:
        return []
    message = (
        f"Separation: {counted(n_rows, 'row')} can be predicted perfectly, though the outcome varies in their levels. "
    )
    if not separated:
        return _given(
            message + "The fixed effects do that together, and the slopes come from the other rows.", SeparationWarning
        )
    either_way = f" Of these, {listing(undetermined)} could go to either infinity." if undetermined else ""
    remedy = "Any other slopes come from the other rows. For finite estimates, drop or merge what separates."
    return _given(
        f"{message}There is no finite estimate for {listing(separated)}.{either_way} {remedy}", SeparationWarning
    )


def of_bias(observations: float, n_effects: int, n_slopes: int) -> list[str]:
    """The incidental parameter problem (Neyman and Scott 1948). With pairs the slopes are doubled (Andersen 1973)."""
    if not n_slopes or observations >= _SHORT_GROUPS * n_effects:
        return []
    each = observations / n_effects
    size = "to about twice their true size or more" if each < 2.05 else f"by roughly {1 / (each - 1):.0%}"
    return _given(
        f"Short groups: there are only {each:.3g} observations for each fixed effect. That biases the slopes away "
        f"from zero, {size}, and their intervals do not allow for it. For matched pairs or sets, use a conditional "
        "logistic regression.",
        FitWarning,
    )


def _given(message: str, category: type[Warning]) -> list[str]:
    warn(message, category)
    return [message]
