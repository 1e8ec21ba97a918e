"""Advice written for Python's arguments, respelled for the command line's flags."""

from __future__ import annotations

_FLAGS = {
    "as fit does with missing='drop'": "with --missing drop",
    "pass missing='drop'": "pass --missing drop",
    "pass unseen='drop'": "pass --unseen drop",
    "pass missing='nan'": "pass --missing nan",
    "pass unseen='nan'": "pass --unseen nan",
    "pass trials": "pass --trials",
    "pass offset=": "pass --offset",
    "pass covariance='classical'": "pass --covariance classical",
    "with positive=": "with --positive",
    "firth=True": "--firth",
    "(alpha > 0)": "(--alpha)",
    "like an id; drop it (for files, pass ignore= to scan)": "like an id; leave it out with --ignore",
    "or drop it": "or leave it out with --ignore",
    "with ignore=": "with --ignore",
    "pass ignore=": "pass --ignore ",
    "in na_values": "with --na-value",
    "header=False": "--no-header",
    "header=True": "--header",
    "as categorical": "with --categorical",
    "give its encoding": "give --encoding",
    "give decimal": "give --decimal",
    "(skip) or the delimiter": "with --skip, or give --delimiter",
}


def with_flags(message: str) -> str:
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message
