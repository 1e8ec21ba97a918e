"""Run the differential test for as long as asked: ``python tests/run_differential.py --cases 5000``."""

import argparse
import itertools
import math
import sys
import time
from collections import Counter

from differential import class_judge, judge, panel_judge

JUDGES = {"binomial": judge, "multinomial": class_judge, "fixed-effects": panel_judge}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--cases", type=int, help="stop after this many")
parser.add_argument("--minutes", type=float, default=math.inf, help="or after this long")
parser.add_argument("--model", "--family", choices=JUDGES, default="binomial", help="the kind of model to fit")
arguments = parser.parse_args()
chosen = JUDGES[arguments.model]

shapes, fits, failures, deadline = Counter(), Counter(), 0, time.monotonic() + 60 * arguments.minutes
try:
    for seed in itertools.islice(itertools.count(arguments.first), arguments.cases):
        if time.monotonic() > deadline:
            break
        try:
            shape, fit = chosen.check(seed)
            shapes[shape], fits[fit] = shapes[shape] + 1, fits[fit] + 1
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {error}\n    {chosen.set_up(seed)[0]}", flush=True)
except KeyboardInterrupt:
    pass
print(f"{shapes.total():,} passed and {failures:,} failed\n{dict(shapes)}\n{dict(fits)}")
sys.exit(bool(failures))
