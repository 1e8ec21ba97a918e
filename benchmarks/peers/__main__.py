"""Race fastlogit against its peers, then print a Markdown table and draw a figure."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

from .. import common
from ..fetching import Unavailable
from . import race, report
from .problems import GENERATED, MANY_CLASSES, PROBLEMS, TWO_CLASSES

_GROUPS = {"real": TWO_CLASSES, "classes": MANY_CLASSES, "generated": GENERATED}


def _races(names: Iterable[str]) -> Iterator[race.Race]:
    for name in names:
        try:
            yield race.run(name, PROBLEMS[name]())
        except Unavailable as reason:
            print(f"\n{name} is skipped: {reason}", flush=True)


def main() -> None:
    choices = "; ".join([*_GROUPS, *PROBLEMS])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(_GROUPS), help=choices)
    parser.add_argument("--figure", type=Path, default=Path("figures/peers.png"))
    arguments = parser.parse_args()
    names = [name for chosen in arguments.problems for name in _GROUPS.get(chosen, [chosen])]
    if unknown := [name for name in names if name not in PROBLEMS]:
        parser.error(f"no problem is called {unknown[0]!r}; choose from {choices}")
    print(common.hardware())
    if races := list(_races(dict.fromkeys(names))):
        print(f"\n{report.table(races)}")
        report.draw(races, arguments.figure)


if __name__ == "__main__":
    main()
