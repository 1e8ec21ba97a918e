"""The `fastlogit` command."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .._errors import ConvergenceError
from .._model.summary import printable


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake becomes one line and exit status 2."""
    try:
        import click
    except ImportError:
        _fail("the command line needs more packages; install fastlogit with its 'cli' extra")
    from .commands import cli

    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            cli.main(arguments, "fastlogit", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(error.format_message())
    except click.Abort:
        sys.exit(130)
    except (ValueError, OSError, ImportError, ConvergenceError) as error:
        _fail(str(error))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", str(message))


def _fail(message: str) -> NoReturn:
    _say("error", message)
    sys.exit(2)


def _say(kind: str, message: str) -> None:
    from .wording import with_flags

    print(f"{kind}: {printable(with_flags(message))}", file=sys.stderr)
