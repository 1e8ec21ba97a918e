"""A model's report, as text and as HTML."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping
from html import escape
from itertools import compress
from typing import Any

import numpy as np

from .._errors import counted, listing
from .._input.batch import WEIGHTS
from ..backends.arrays import Array
from ..backends.block_matrix import spans
from .fitted import Fitted, reported_terms, step_sizes, stepped

_MOST_TERMS = 500  # rows; nobody reads more, and a notebook would slow down
_FEWEST_PER_CLASS = 20  # rows; rather than show less of each class, a report shows fewer classes
_MOST_NAMED = 4  # coefficients in an alert
_LONGEST_FORMULA = 500  # characters
_LINE_WIDTH = 100  # characters, at which alerts are wrapped
_LARGEST_LOG_ODDS = 700  # its exponential is still finite


class Summary:
    def __init__(self, model: Fitted, level: float, per: Mapping[str, float] | None) -> None:
        self._title = model.family.words.title
        self._facts = list(_facts(model))
        self._alerts = list(_alerts(model))
        self._rows = _rows(model, level, per)
        self._n_names = 1 + self._rows[0].index("term")  # the columns of names, which line up on the left
        hidden = int(model.is_listed.sum()) - (len(self._rows) - 1)
        self._footer = f"{counted(hidden, 'more ' + model.family.words.coefficient)} in table()." if hidden else ""

    def __str__(self) -> str:
        label_width = max(len(label) for label, _ in self._facts) + 2
        facts = [f"{label + ':':<{label_width}}{printable(text)}" for label, text in self._facts]
        alerts = [textwrap.fill(printable(alert), _LINE_WIDTH, subsequent_indent="  ") for alert in self._alerts]
        blocks = [self._title, "\n".join(facts), *alerts, _aligned(self._rows, self._n_names), self._footer]
        return "\n\n".join(block for block in blocks if block)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        left = ' style="text-align:left"'
        facts = "".join(f"<tr><th{left}>{label}</th><td{left}>{escape(text)}</td></tr>" for label, text in self._facts)
        alerts = "".join(f"<p><strong>{escape(alert)}</strong></p>" for alert in self._alerts)
        header, *body = (
            "<tr>"
            + "".join(f"<{tag}{left * (at < self._n_names)}>{escape(cell)}</{tag}>" for at, cell in enumerate(row))
            + "</tr>"
            for tag, row in zip(["th", *["td"] * (len(self._rows) - 1)], self._rows, strict=True)
        )
        table = f"<table><thead>{header}</thead><tbody>{''.join(body)}</tbody></table>"
        # These classes keep a notebook from reading a pair of dollar signs in names as a formula.
        opening = f'<div class="tex2jax_ignore mathjax_ignore"><h4>{self._title}</h4>'
        return f"{opening}<table>{facts}</table>{alerts}{table}<p>{self._footer}</p></div>"


def anova_text(anova: dict[str, Any]) -> str:
    """`Model.anova` for a terminal."""
    rows = (
        [term, "", str(df), ""] if math.isnan(p) else [term, f"{statistic:.2f}", str(df), _p_value(p)]
        for term, statistic, df, p in zip(*anova.values(), strict=True)
    )
    return "Type II Wald tests\n\n" + _aligned([[*anova], *rows], 1)


def _aligned(rows: list[list[str]], n_names: int) -> str:
    """The first row is the heading. Columns of names line up on the left."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{'<' if at < n_names else '>'}{width}}}" for at, width in enumerate(widths))
    lines = [layout.format(*row).rstrip() for row in rows]
    lines.insert(1, "-" * (sum(widths) + 2 * len(widths) - 2))
    return "\n".join(lines)


def printable(text: str) -> str:
    """Names come from data, and must not break lines or steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _facts(model: Fitted) -> Iterator[tuple[str, str]]:
    record, roles = model.record, dict(model.record.roles)
    if model.design_terms.formula is not None:
        yield "Formula", textwrap.shorten(model.design_terms.formula, _LONGEST_FORMULA, placeholder=" ...")
    yield from model.family.facts(model.classes, record.class_weights, roles, bool(record.alpha))
    if not model.n_rows:
        yield "Rows", "none: the coefficients follow from theory"
        return
    weighted = "" if record.weight == model.n_rows else f" in a total weight of {record.weight:,.10g}"
    dropped = f"{record.dropped:,} dropped for missing values" if record.dropped else "0 dropped"
    outcomes = model.family.describe_totals(record.class_weights)
    yield "Rows", f"{model.n_rows:,} used, {dropped}; {outcomes}{weighted}"
    yield from _fixed_effects(model)
    if record.missing == "indicate":
        gaps = listing(fill.column for fill in model.design_terms.fills)
        yield "Missing values", f"indicated, in {gaps}" if gaps else "none in training"
    if roles.keys() & WEIGHTS:
        yield "Weights", _weights(model)
    if "offset" in roles:
        yield "Offset", roles["offset"] or "given"
    yield "Penalty", _penalty(model)
    if record.penalty_factor is not None:
        yield "Penalty factors", _penalty_factors(model.terms, record.penalty_factor)
    yield "Standard errors", _errors(model)
    if model.packed_covariance is not None:
        better = "; for a Firth fit, compare() and profile_intervals() are more accurate"
        yield "p-values", "Wald's" + better * (record.firth and record.covariance == "classical")
    terms = reported_terms(model.design_terms, record.fit_intercept) if record.alpha else model.design_terms.table
    variables = (variable for term in terms or () for variable in term.variables)
    if references := {f"{one.name} = {one.levels[0]!r}": None for one in variables if one.levels and one.has_reference}:
        has_all_levels = terms != model.design_terms.table
        scope = " for the odds ratios; a penalised level has a coefficient too" if has_all_levels else ""
        yield "Reference levels", ", ".join(references) + scope
    logliks = f"{model.loglik:,.2f} (null {model.null_loglik:,.2f})"
    if record.has_survey_weights:
        yield "Pseudo-log-likelihood", logliks
    else:
        yield "Log-likelihood", f"{logliks}; AIC {model.aic:,.2f}; BIC {model.bic:,.2f}"
    state = "converged" if model.converged else "stopped"
    yield "Fit", f"{state} after {counted(model.epochs, 'epoch')} (solver {model.solver}, backend {model.backend})"


def _fixed_effects(model: Fitted) -> Iterator[tuple[str, str]]:
    if model.absorbed is None:
        return
    factors = model.design_terms.absorbed
    yield "Fixed effects", ", ".join(f"{factor.name} ({counted(factor.size, 'level')})" for factor in factors)
    if model.terms:
        method = "analytical (Fern\N{LATIN SMALL LETTER A WITH ACUTE}ndez-Val and Weidner)"
        yield "Bias correction", method if model.record.bias_correction else "none"
    counts = (int(np.isinf(model.absorbed.values[span]).sum()) for span in spans([factor.size for factor in factors]))
    found = [f"{counted(count, 'level')} of {one.name}" for one, count in zip(factors, counts, strict=True) if count]
    if found:
        rows = counted(model.record.left_out, "row")
        yield "Left out", f"{rows}, in {' and '.join(found)} whose outcome never varies"


def _weights(model: Fitted) -> str:
    record, roles = model.record, dict(model.record.roles)
    reading = "survey weights" if record.has_survey_weights else "frequencies"
    reason = ", as some are fractions" if record.has_survey_weights and "survey_weight" not in roles else ""
    return f"read as {reading}{reason}; total {record.weight:,.10g}" + " over all trials" * ("trials" in roles)


def _errors(model: Fitted) -> str:
    record, kind, freedom = model.record, model.record.covariance, model.degrees_of_freedom
    counts = {"clusters": record.clusters, "stratum" if record.strata == 1 else "strata": record.strata}
    units = " in ".join(f"{count} {noun}" for noun, count in counts.items() if count)
    if record.second_clusters:
        units = f"two-way, {record.clusters} by {record.second_clusters} clusters"
    clusters = f" ({units})" if units else ""
    if kind == "design" and freedom is not None:
        tests = f"t on {counted(freedom, 'degree')} of freedom" if freedom > 0 else "no degrees of freedom for tests"
        return f"design-based{clusters}; {tests}"
    if kind == "cluster":
        bound = "up to " if model.packed_covariance and model.packed_covariance.clusterings else ""
        tests = f"; t on {bound}{counted(freedom, 'degree')} of freedom" if freedom else ""
        return f"cluster-robust{clusters}{tests}"
    return {None: "none", "classical": "classical"}.get(kind, f"robust ({kind})")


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
    if model.packed_covariance and any(one.n_unseen for one in model.packed_covariance.clusterings):
        table = model.table()
        if lost := [*compress(model.names(model.is_listed), np.isnan(table["p"]) & ~np.isnan(table["stderr"]))]:
            yield (
                f"Single clusters: one cluster alone informs {listing(lost, _MOST_NAMED)}. Clustering cannot show how "
                "uncertain such an estimate is, so it has no p-value or limits, nor has a prediction that rests on it."
            )


def _rows(model: Fitted, level: float, per: Mapping[str, float] | None) -> list[list[str]]:
    is_shown, headings = _shown(model), _headings(model, level)
    table, steps = model.table(level, per, is_shown), step_sizes(model.design_terms, per)[np.nonzero(is_shown)[-1]]
    rows, aliased, undetermined = [["term", *headings]], set(model.aliased), set(model.undetermined)
    for place, (term, name) in enumerate(zip(table["term"], model.names(is_shown), strict=True)):
        if term in aliased or name in undetermined:
            cells = ["aliased" if term in aliased else "undetermined"]
        else:
            numbers = {key: column[place] for key, column in table.items()}
            cells = _cells(numbers, "stderr" in headings, model.family.log_odds_scale)
        rows.append([stepped(term, steps[place]), *(cells + [""] * len(headings))[: len(headings)]])
    if model.absorbed is not None and (plain := model.absorbed.uncorrected) is not None:
        slopes = (plain[is_shown[1:]] * steps).tolist()
        cells = [f"{slope:#.5g}" if row[2] else "" for slope, row in zip(slopes, rows[1:], strict=True)]
        return [[*row, cell] for row, cell in zip(rows, ["uncorrected", *cells], strict=True)]
    for heading, labels in model.layout.labels(is_shown).items():
        firsts = [str(label) if not place or label != labels[place - 1] else "" for place, label in enumerate(labels)]
        rows = [[first, *row] for first, row in zip([heading, *firsts], rows, strict=True)]
    return rows


def _shown(model: Fitted) -> Array:
    """A mask of the coefficients that there is room for. Of very many terms, those that a lasso kept come first."""
    is_listed, coefficients = np.atleast_2d(model.is_listed, model.coef_with_intercept)
    classes, is_shown = np.flatnonzero(is_listed.any(axis=1)), np.zeros_like(is_listed)
    if classes.size:
        columns = np.flatnonzero(is_listed[classes[0]])
        each = min(columns.size, max(_MOST_TERMS // classes.size, _FEWEST_PER_CLASS))
        for row in classes[: _MOST_TERMS // each]:
            is_shown[row, columns[np.argsort(coefficients[row, columns] == 0, kind="stable")[:each]]] = True
    return is_shown.reshape(model.is_listed.shape)


def _headings(model: Fitted, level: float) -> list[str]:
    if model.packed_covariance is not None:
        ratio = "z" if model.degrees_of_freedom is None else "t"
        return ["coef", "stderr", ratio, "p", "odds ratio", f"{100 * level:g}% interval"]
    return ["coef", "odds ratio"]


def _cells(row: dict[str, Any], with_errors: bool, scale: float) -> list[str]:
    """``scale`` is the family's `log_odds_scale`."""
    coef, stderr, p, odds_ratio = row["coef"], row["stderr"], row["p"], _odds_ratio(scale * row["coef"])
    if not with_errors:
        with np.errstate(divide="ignore"):
            return [f"{coef:.5g}", _odds_ratio(np.log(row["odds_ratio"]))]
    if math.isinf(coef):
        return [f"{coef:+}", "", "", "", odds_ratio, "separated"]
    if math.isnan(p):
        return [f"{coef:#.5g}", f"{stderr:#.4g}", "", "", odds_ratio]
    ends = " to ".join(filter(None, (_odds_ratio(scale * row[end]) for end in ("lower", "upper"))))
    return [f"{coef:#.5g}", f"{stderr:#.4g}", f"{row['z']:.2f}", _p_value(p), odds_ratio, ends]


def _p_value(p: float) -> str:
    return "<1e-16" if p < 1e-16 else f"{p:.1e}" if p < 1e-3 else f"{p:.3f}"


def _odds_ratio(log_odds: float) -> str:
    """With enough digits to show how far it is from 1, as in 1.0000213."""
    if math.isnan(log_odds):
        return ""
    if 0 < abs(log_odds) < 0.1:
        return f"{math.exp(log_odds):.{min(15, 2 - math.floor(math.log10(abs(log_odds))))}f}"
    if abs(log_odds) > _LARGEST_LOG_ODDS:
        return "inf" if log_odds > 0 else "0"
    return f"{math.exp(log_odds):#.4g}".removesuffix(".")
