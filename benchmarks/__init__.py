"""The asv suites (`suites.py`) and the commands that measure everything else. docs/performance.md lists them."""
