"""The commands and their flags."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TextIO

import click

import fastlogit

from .._atomic import replacing
from .._errors import listing
from .._families import FAMILIES
from .._input.files import Scan
from .._model.model import fitted_of
from .._model.summary import anova_text
from .._options import MISSING, SANDWICHES, SOLVERS
from .output import score_columns, scored_rows, table_rows, to_json, write_csv

_SHARE = click.FloatRange(0, 1)
_UNSEEN = "[default: raise; under a penalty, warn]"
_REPORTED = "classes n_rows loglik null_loglik aic bic converged epochs backend solver aliased separated undetermined"


def _flags(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _column(*names: str, help: str, **settings: Any) -> Callable[[Any], Any]:
    return click.option(*names, metavar="COLUMN", help=help, **settings)


_files = _flags(
    click.argument("data", nargs=-1, required=True),
    _column("--ignore", multiple=True, help="Leave out this column. Repeat for more."),
    click.option("--delimiter", help="A CSV file's separator.  [default: detected]"),
    click.option("--decimal", type=click.Choice([".", ","]), help="Its decimal mark.  [default: detected]"),
    click.option("--skip", type=click.IntRange(0), help="The lines above its header.  [default: detected]"),
    click.option("--header/--no-header", default=None, help="With no header, its columns are x0, x1 and so on."),
    click.option("--encoding", help="Its encoding, such as cp1252 or utf-16.  [default: utf-8]"),
    click.option(
        "--na-value", "na_values", multiple=True, help="What it writes for a missing value.  [default: NA etc.]"
    ),
)
_per_row = _flags(
    _column("--sample-weight", help="How many times each row was observed. With any fraction, read as survey weights."),
    _column("--survey-weight", help="How many people each row of a survey stands for. Errors are then design-based."),
    _column("--offset", help="A known part of each row's log-odds."),
    _column("--trials", help="The trials in each row, of which the target counts the events."),
)
_threshold = click.option(
    "--threshold",
    type=_SHARE,
    default=0.5,
    show_default=True,
    help="Predict the event from this probability up. Binomial only.",
)
_positive = click.option("--positive", metavar="LABEL", help="The label that is the event.  [default: the later one]")
_running = _flags(
    click.option("--backend", help="numpy, numba, cuda or auto.  [default: FASTLOGIT_BACKEND, else auto]"),
    click.option("--threads", type=int, help="The most CPU threads."),
    click.option("--progress/--no-progress", default=None, help="Show a bar.  [default: after two seconds]"),
)
_csv_output = click.option(
    "-o", "--output", type=click.Path(dir_okay=False), help="The CSV file.  [default: standard output]"
)
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def _scan(flags: dict[str, Any]) -> Scan:
    """Takes the flags that are about files out of ``flags``."""
    settings = {name: flags.pop(name) for name in ("delimiter", "decimal", "skip", "header", "encoding", "na_values")}
    settings |= {name: flags.pop(name) for name in ("columns", "ignore", "categorical") if name in flags}
    return fastlogit.scan(flags.pop("data"), **{name: value for name, value in settings.items() if value != ()})


def _named_numbers(_context: click.Context, _flag: click.Parameter, pairs: tuple[str, ...]) -> dict[str, float] | None:
    numbers: dict[str, float] = {}
    for pair in pairs:
        name, _, value = pair.rpartition("=")  # a name may have an equals sign of its own
        if not name:
            raise click.BadParameter(f"{pair!r} is not of the form NAME=VALUE.")
        if name in numbers:
            raise click.BadParameter(f"{name!r} is named more than once.")
        numbers[name] = click.FLOAT(value)
    return numbers or None


def _require_safe(output: str | None, inputs: Iterable[str]) -> None:
    if output is None:
        return
    if os.path.exists(output) and any(os.path.samefile(output, path) for path in inputs):
        raise ValueError(f"--output {output} would overwrite an input")
    if not os.path.isdir(os.path.dirname(os.path.abspath(output))):
        raise ValueError(f"--output {output} is in a folder that does not exist")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(fastlogit.__version__)
def cli() -> None:
    """Logistic regression on CSV and Parquet files of any size."""
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]


@cli.command()
@_column("--target", help="The outcome. Every other column is then a predictor.")
@click.option("--formula", help="The outcome and the predictors, as in R: 'died ~ ns(age, 4) + sex * smoker'.")
@click.option(
    "--family",
    type=click.Choice([*FAMILIES]),
    default="binomial",
    show_default=True,
    help="binomial is for two classes, and multinomial for two or more.",
)
@click.option(
    "--reference",
    metavar="COLUMN=LEVEL",
    multiple=True,
    help="The level of a factor, or the class of a multinomial outcome, that the others are measured against. "
    "A class needs no COLUMN. Repeat for more.  [default: the first]",
)
@_positive
@_column(
    "--by", multiple=True, help="Fit each of this column's groups apart, and write their table as CSV. Repeat for more."
)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False), help="Save the model to this JSON file; with --by, the table."
)
@_json
@_column("--column", "columns", multiple=True, help="Use only this predictor. Repeat for more.")
@_column("--categorical", multiple=True, help="Take this column's values as categories. Repeat for more.")
@click.option(
    "--missing",
    type=click.Choice(MISSING),
    default="raise",
    help="Stop at a missing value; drop its row; or keep the row, with a term that indicates what is missing.",
)
@_per_row
@click.option("--alpha", type=float, help="The strength of the penalty.  [default: none]")
@click.option("--l1-ratio", type=_SHARE, default=0.0, help="The lasso's share of the penalty; the rest is ridge.")
@click.option(
    "--penalty-factor",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_named_numbers,
    help="Multiply the penalty of this column or term; 0 leaves it unpenalised. Repeat for more.",
)
@click.option("--standardize", is_flag=True, help="Penalise the coefficients of unit-variance columns.")
@click.option("--firth", is_flag=True, help="Use Firth's method, whose estimates are always finite.")
@click.option("--fit-intercept/--no-fit-intercept", default=True, help="Whether there is an intercept.")
@click.option(
    "--bias-correction/--no-bias-correction",
    default=True,
    help="Whether to correct the bias that fixed effects give the slopes.",
)
@click.option(
    "--covariance",
    type=click.Choice(["auto", "classical", *SANDWICHES, "none"]),
    default="auto",
    help="The kind of standard errors.",
)
@_column(
    "--cluster",
    multiple=True,
    help="Each row's cluster, for cluster-robust errors; give two for two-way. In a survey, its sampling unit.",
)
@_column("--strata", help="Each row's stratum in a survey.")
@click.option("--solver", type=click.Choice(SOLVERS), default="auto", help="gd is plain gradient descent.")
@click.option("--learning-rate", type=float, help="The step of gd.")
@click.option("--max-epochs", type=int, help="The most passes over the rows.")
@click.option("--tol", type=float, help="The distance from the optimum to stop at, in standard errors.")
@_running
@_files
def fit(target: str | None, formula: str | None, output: str | None, as_json: bool, **flags: Any) -> None:
    """Fit a model to DATA (files, folders or patterns) and print its report.

    \b
    Examples:
      fastlogit fit loans.csv --target default --ignore id --output model.json
      fastlogit fit trial.csv --formula 'died ~ ns(age, 4) + arm * sex' --reference arm=placebo

    \b
    Which weight?
      --sample-weight  if a row of weight 3 is three identical observations, as in a table of counts.
      --survey-weight  if a row is one observation that stands for others, as with sampling weights
                       or inverse probabilities. Add --strata and --cluster if the survey has them.
    """
    y, data, by = _outcome(target, formula), _scan(flags), flags.pop("by")
    _require_safe(output, data.paths)
    flags["reference"] = _references(flags["reference"], data, y, flags["family"])
    flags["covariance"] = None if flags["covariance"] == "none" else flags["covariance"]
    flags["cluster"] = flags["cluster"] if len(flags["cluster"]) > 1 else next(iter(flags["cluster"]), None)
    if by:
        _require_csv(output, as_json)
        return _write_table(fastlogit.fit_groups(data, y, by=by, **flags).table(), output, as_json)
    model = fastlogit.fit(data, y, **flags)
    if output is not None:
        model.save(output)
    click.echo(to_json(_report(model)) if as_json else model.summary())


@cli.command()
@_column("--target", help="The outcome.")
@_column("--covariate", "covariates", multiple=True, help="A column that is in every fit. Repeat for more.")
@click.option("--formula", help="The outcome and the covariates, in place of those two: 'sick ~ ns(age, 3) + sex'.")
@_positive
@_csv_output
@_json
@_column("--categorical", multiple=True, help="Take this covariate's values as categories. Repeat for more.")
@click.option(
    "--missing",
    type=click.Choice(["raise", "drop"]),
    default="raise",
    help="Stop at a missing outcome or covariate, or drop its row. A candidate's own are always left out for it.",
)
@_running
@_files
def screen(target: str | None, formula: str | None, output: str | None, as_json: bool, **flags: Any) -> None:
    """Add each other column of DATA alone to the covariates, and write its estimate and test as CSV.

    \b
    Example:
      fastlogit screen variants.parquet --target sick --covariate age --covariate sex --ignore id
    """
    y, data = _outcome(target, formula), _scan(flags)
    _require_safe(output, data.paths)
    _require_csv(output, as_json)
    flags["covariates"] = flags["covariates"] or None
    _write_table(fastlogit.screen(data, y, **flags), output, as_json)


def _outcome(target: str | None, formula: str | None) -> str:
    if (target is None) == (formula is None):
        raise ValueError("give either --target or --formula")
    if formula is not None and "~" not in formula:
        raise ValueError("--formula must have the form 'outcome ~ predictors'")
    return formula or target or ""


def _require_csv(output: str | None, as_json: bool = False) -> None:
    if output is not None and not as_json and output.lower().endswith((".parquet", ".gz", ".xlsx", ".json")):
        raise ValueError(f"--output {output} would be plain CSV; name it .csv")


def _opened(output: str | None) -> AbstractContextManager[TextIO]:
    return nullcontext(sys.stdout) if output is None else replacing(output)


def _write_table(table: dict[str, Any], output: str | None, as_json: bool) -> None:
    with _opened(output) as file:
        if as_json:
            file.write(to_json(table) + "\n")
        else:
            write_csv(file, list(table), iter([table_rows(table)]))


def _references(pairs: tuple[str, ...], data: Scan, y: str, family: str) -> dict[str, str]:
    """A name or a level may have an equals sign of its own, so the file's columns say where a name ends."""
    outcome = y.partition("~")[0].strip(" `")
    columns = data.column_names([y, outcome, *(pair.partition("=")[0] for pair in pairs)])[0] if pairs else []
    references: dict[str, str] = {}
    for pair in pairs:
        names = [name for name in columns if pair.startswith(f"{name}=")]
        if not names and FAMILIES[family].reference is None:
            raise ValueError(f"--reference {pair} is not COLUMN=LEVEL for any of the columns: {listing(columns, 30)}")
        name = max(names, key=len, default=y if y in columns else outcome)
        if name in references:
            raise ValueError(f"--reference gives {name!r} more than once; write each as COLUMN=LEVEL")
        references[name] = pair.removeprefix(f"{name}=")
    return references


@cli.command()
@click.argument("model_file", metavar="MODEL")
@click.option("--level", type=float, default=0.95, show_default=True, help="The confidence of the limits.")
@click.option(
    "--per",
    metavar="NAME=STEP",
    multiple=True,
    callback=_named_numbers,
    help="Give this column's odds ratio for a step of this size, such as age=10. Repeat for more.",
)
@click.option("--anova", is_flag=True, help="Add a Wald test of each whole factor, curve and interaction.")
@_json
def summary(model_file: str, level: float, per: dict[str, float] | None, anova: bool, as_json: bool) -> None:
    """Print a saved model's report."""
    model = fastlogit.load(model_file)
    tests = {"anova": model.anova()} if anova else {}
    if as_json:
        click.echo(to_json(_report(model, level, per) | tests))
    else:
        click.echo("\n\n".join([str(model.summary(level, per=per)), *map(anova_text, tests.values())]))


def _report(model: fastlogit.Model, level: float = 0.95, per: dict[str, float] | None = None) -> dict[str, Any]:
    report = {"table": model.table(level, per=per), **{name: getattr(model, name) for name in _REPORTED.split()}}
    if (fitted := fitted_of(model)).absorbed is not None:
        report |= {"left_out": fitted.record.left_out, "notes": fitted.record.notes}
        report |= {"bias_correction": fitted.record.bias_correction, "uncorrected": fitted.absorbed.uncorrected}
    if (reference := fitted.family.reference_class(model.classes)) is not None:
        report["reference"] = None if model.alpha else reference
    return report


@cli.command()
@click.argument("model_file", metavar="MODEL")
@_csv_output
@_column("--keep", multiple=True, help="Copy this column, such as an id, to the output. Repeat for more.")
@_threshold
@_column("--offset", help="A known part of each row's log-odds.  [default: as in the fit]")
@click.option("--unseen", type=click.Choice(["raise", "nan"]), help=f"nan: no score for a new level.  {_UNSEEN}")
@click.option(
    "--missing", type=click.Choice(["raise", "nan"]), default="raise", help="nan: no score if one is missing."
)
@_files
def predict(model_file: str, output: str | None, keep: tuple[str, ...], **flags: Any) -> None:
    """Write each row's probability of the event, or of each class, and its predicted label, as CSV in DATA's order."""
    model, data = fitted_of(fastlogit.load(model_file)), _scan(flags)
    _require_safe(output, [model_file, *data.paths])
    _require_csv(output)
    scores = score_columns(model)
    if len({*keep} - {*scores}) < len(keep):
        raise ValueError(f"--keep must name each column once, and none of those that are written: {listing(scores)}")
    with _opened(output) as file:
        write_csv(file, [*keep, *scores], scored_rows(model, data, keep, **flags))


@cli.command()
@click.argument("model_file", metavar="MODEL")
@_column("--target", help="The outcome. This and the next four are as in the fit, by default.")
@_per_row
@_threshold
@click.option("--unseen", type=click.Choice(["raise", "drop"]), help=f"Stop at, or drop, a new level.  {_UNSEEN}")
@click.option("--missing", type=click.Choice(["raise", "drop"]), help="Likewise.  [default: as in the fit]")
@_json
@_files
def evaluate(model_file: str, target: str | None, as_json: bool, **flags: Any) -> None:
    """Score a saved model against the known outcomes in DATA."""
    model, data = fastlogit.load(model_file), _scan(flags)
    target = target or dict(fitted_of(model).record.roles).get("y")
    if target is None:
        raise ValueError("the model does not record its outcome's column; give --target")
    for role in ("sample_weight", "survey_weight", "trials"):
        if flags[role] == "1" and "1" not in data.column_names([target])[0]:  # each row counts once
            flags[role] = 1
    metrics = fastlogit.evaluate(model, data, target, **flags)
    counts = {"n_rows": metrics.n_rows, "dropped": metrics.dropped}
    lines = [f"{name:<23}{value:.4f}" for name, value in metrics.items()]
    lines += [f"{name:<23}{count:,}" for name, count in counts.items()]
    click.echo(to_json({**metrics, **counts}) if as_json else "\n".join(lines))


@cli.command()
def backends() -> None:
    """List the backends, and say why any cannot run here."""
    for name in fastlogit.backends.names():
        obstacle = fastlogit.backends.obstacle(name)
        click.echo(f"{name:<7}{'available' if obstacle is None else f'unavailable: {obstacle}'}")
