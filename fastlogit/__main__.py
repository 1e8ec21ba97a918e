"""``python -m fastlogit``."""

from ._cli import main

main()
