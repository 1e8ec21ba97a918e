"""A model's report, as text and as HTML."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from html import escape

import numpy as np

from .._errors import counted, listing
from .fitted import Fitted

_MOST_TERMS = 500  # rows; nobody reads more, and a notebook would slow down
_LARGEST_LOG_ODDS = 700  # its exponential is still finite


class Summary:
    def __init__(self, model: Fitted, level: float) -> None:
        self._facts = list(_facts(model))
        self._alerts = list(_alerts(model))
        self._rows = _rows(model, level)
        hidden = model.coef.size + model.record.fit_intercept - (len(self._rows) - 1)
        self._footer = f"{counted(hidden, 'more term')} in table()." if hidden else ""

    def __str__(self) -> str:
        label_width = max(len(label) for label, _ in self._facts) + 2
        facts = [f"{label + ':':<{label_width}}{printable(text)}" for label, text in self._facts]
        alerts = [textwrap.fill(printable(alert), 100, subsequent_indent="  ") for alert in self._alerts]
        rows = [[printable(cell) for cell in row] for row in self._rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
        lines.insert(1, "-" * (sum(widths) + 2 * len(widths) - 2))
        blocks = ["Logistic regression", "\n".join(facts), *alerts, "\n".join(lines), self._footer]
        return "\n\n".join(block for block in blocks if block)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        left = ' style="text-align:left"'
        facts = "".join(f"<tr><th{left}>{label}</th><td{left}>{escape(text)}</td></tr>" for label, text in self._facts)
        alerts = "".join(f"<p><strong>{escape(alert)}</strong></p>" for alert in self._alerts)
        header, *body = (
            f"<tr><{tag}{left}>{escape(row[0])}</{tag}>"
            + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row[1:])
            + "</tr>"
            for tag, row in zip(["th", *["td"] * (len(self._rows) - 1)], self._rows, strict=True)
        )
        table = f"<table><thead>{header}</thead><tbody>{''.join(body)}</tbody></table>"
        # These classes keep a notebook from reading a pair of dollar signs in names as a formula.
        opening = '<div class="tex2jax_ignore mathjax_ignore"><h4>Logistic regression</h4>'
        return f"{opening}<table>{facts}</table>{alerts}{table}<p>{self._footer}</p></div>"


def printable(text: str) -> str:
    """Names come from data, and must not break lines or steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _facts(model: Fitted) -> Iterator[tuple[str, str]]:
    record, roles = model.record, dict(model.record.roles)
    target = roles.get("y") or "y"
    if "trials" in roles:
        yield "Event", f"counted by {target}, out of {roles['trials'] or 'trials'}"
    else:
        yield "Event", f"{target} = {model.classes[1]!r} (against {model.classes[0]!r})"
    if not model.n_rows:
        yield "Rows", "none: the coefficients follow from theory"
        return
    weighted = "" if record.weight == model.n_rows else f" in a total weight of {record.weight:,.10g}"
    dropped = f"{record.dropped:,} dropped for missing values" if record.dropped else "0 dropped"
    yield "Rows", f"{model.n_rows:,} used, {dropped}; {counted(record.events, 'event')}{weighted}"
    if "sample_weight" in roles:
        yield "Weights", _weights(model)
    if "offset" in roles:
        yield "Offset", roles["offset"] or "given"
    yield "Penalty", _penalty(model)
    if record.penalty_factor is not None:
        yield "Penalty factors", _penalty_factors(model.terms, record.penalty_factor)
    yield "Standard errors", _errors(model)
    references = [
        f"{one.name} = {one.levels[0]!r}" for one in model.design_terms.table or () if one.levels and one.has_reference
    ]
    if references:
        yield "Reference levels", ", ".join(references)
    logliks = f"{model.loglik:,.2f} (null {model.null_loglik:,.2f})"
    if record.has_survey_weights:
        yield "Pseudo-log-likelihood", logliks
    else:
        yield "Log-likelihood", f"{logliks}; AIC {model.aic:,.2f}; BIC {model.bic:,.2f}"
    state = "converged" if model.converged else "stopped"
    yield "Fit", f"{state} after {counted(model.epochs, 'epoch')} (solver {model.solver}, backend {model.backend})"


def _weights(model: Fitted) -> str:
    record = model.record
    reading = "survey weights, as some are fractions" if record.has_survey_weights else "frequencies"
    return f"read as {reading}; total {record.weight:,.10g}" + (" over all trials" * ("trials" in dict(record.roles)))


def _errors(model: Fitted) -> str:
    kind, freedom = model.record.covariance, model.degrees_of_freedom
    clusters = f" ({model.record.clusters} clusters)" if model.record.clusters else ""
    if freedom is not None:
        tests = f"t on {counted(freedom, 'degree')} of freedom" if freedom > 0 else "no degrees of freedom for tests"
        return f"design-based{clusters}; {tests}"
    return {None: "none", "classical": "classical", "cluster": f"cluster-robust{clusters}"}.get(
        kind, f"robust ({kind})"
    )


def _penalty(model: Fitted) -> str:
    record = model.record
    if not record.alpha:
        return "Firth's" if record.firth else "none"
    kind = {0: "ridge", 1: "lasso"}.get(record.l1_ratio, f"elastic net, l1_ratio = {record.l1_ratio:g}")  # type: ignore[call-overload]
    return f"{kind}, alpha = {record.alpha:g}" + (", on standardised columns" if record.standardize else "")


def _penalty_factors(terms: tuple[str, ...], multipliers: tuple[float, ...]) -> str:
    """The least come first, so that a short list shows the terms with no penalty."""
    order = np.argsort(multipliers, kind="stable")
    unusual = [f"{terms[place]} = {multipliers[place]:g}" for place in order if multipliers[place] != 1]
    if not unusual:
        return "1 for every term"
    return listing(unusual) + ("; 1 for the rest" if len(unusual) < len(terms) else "")


def _alerts(model: Fitted) -> Iterator[str]:
    if not model.converged:
        yield "Not converged: max_epochs ended the fit, so these may not be the best coefficients."
    yield from model.record.notes


def _rows(model: Fitted, level: float) -> list[list[str]]:
    table, with_errors = model.table(level), model.packed_covariance is not None
    interval, ratio = f"{100 * level:g}% interval", "z" if model.degrees_of_freedom is None else "t"
    rows = [
        ["term", "coef", "stderr", ratio, "p", "odds ratio", interval]
        if with_errors
        else ["term", "coef", "odds ratio"]
    ]
    # Of very many terms, those that a lasso kept come first.
    shown = np.sort(np.argsort(table["coef"] == 0, kind="stable")[:_MOST_TERMS])
    for term, coef, stderr, z, p, lower, upper, _ in ([column[row] for column in table.values()] for row in shown):
        if term in model.aliased:
            cells = ["aliased"]
        elif term in model.undetermined:
            cells = ["undetermined"]
        elif not with_errors:
            cells = [f"{coef:.5g}", _odds_ratio(coef)]
        elif math.isinf(coef):
            cells = [f"{coef:+}", "", "", "", _odds_ratio(coef), "separated"]
        elif math.isnan(p):
            cells = [f"{coef:#.5g}", f"{stderr:#.4g}", "", "", _odds_ratio(coef)]
        else:
            chance = "<1e-16" if p < 1e-16 else f"{p:.1e}" if p < 1e-3 else f"{p:.3f}"
            ends = f"{_odds_ratio(lower)} to {_odds_ratio(upper)}"
            cells = [f"{coef:#.5g}", f"{stderr:#.4g}", f"{z:.2f}", chance, _odds_ratio(coef), ends]
        rows.append([term, *cells, *[""] * (len(rows[0]) - 1 - len(cells))])
    return rows


def _odds_ratio(log_odds: float) -> str:
    """With enough digits to show how far it is from 1, as in 1.0000213."""
    if 0 < abs(log_odds) < 0.1:
        return f"{math.exp(log_odds):.{min(15, 2 - math.floor(math.log10(abs(log_odds))))}f}"
    if abs(log_odds) > _LARGEST_LOG_ODDS:
        return "inf" if log_odds > 0 else "0"
    return f"{math.exp(log_odds):#.4g}".removesuffix(".")
