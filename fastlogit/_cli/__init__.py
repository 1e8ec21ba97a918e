"""The `fastlogit` command."""

from __future__ import annotations

import shlex
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .._errors import ConvergenceError, spelling
from .._model.summary import printable

_SINGULAR = {"columns": "column", "na_values": "na_value"}  # lists in Python, and flags to repeat here


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake becomes one line and exit status 2."""
    try:
        import click
    except ImportError:
        _fail("the command line needs more packages; install fastlogit with its 'cli' extra")
    from .commands import cli

    earlier = spelling.set(_flag)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            cli.main(arguments, "fastlogit", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(error.format_message())
    except click.Abort:
        sys.exit(130)  # what a shell reports after Ctrl-C
    except (ValueError, OSError, ImportError, ConvergenceError) as error:
        _fail(str(error))
    finally:
        spelling.reset(earlier)


def _flag(name: str, value: object) -> str:
    """An option as the command line spells it: ``--unseen nan``, ``--firth`` or ``--no-header``."""
    flag = _SINGULAR.get(name, name).replace("_", "-")
    if value is None or isinstance(value, bool):
        return f"--no-{flag}" if value is False else f"--{flag}"
    return f"--{flag} {shlex.quote(str(value))}"


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", str(message))


def _fail(message: str) -> NoReturn:
    _say("error", message)
    sys.exit(2)


def _say(kind: str, message: str) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)
