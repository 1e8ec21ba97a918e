"""Files under a memory cap, and the overhead of Dask: `python -m benchmarks.partitions`. For Linux."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import fastlogit

from . import common

_ROWS, _COLUMNS, _FILES = 16_000_000, 20, 16
_CAP = 600_000_000  # bytes of resident memory; the files hold over four times as much
# getrusage would report the parent's peak, which a child inherits.
_FIT_FILES = """
import sys, fastlogit
fastlogit.fit(fastlogit.scan(sys.argv[1] + "/*.parquet"), "y").save(sys.argv[1] + "/model.json")
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def _gap(model: fastlogit.Model, reference: fastlogit.Model) -> float:
    return float(np.abs((model.table()["coef"] - reference.table()["coef"]) / reference.table()["stderr"]).max())


def files() -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    X, y = common.dense(_ROWS, _COLUMNS, order="F")
    whole = pa.table({**{f"x{column}": X[:, column] for column in range(_COLUMNS)}, "y": y})
    reference = fastlogit.fit(whole, "y")
    in_memory = common.fastest(partial(fastlogit.fit, whole, "y"), repeats=2)[0]
    with tempfile.TemporaryDirectory() as folder:
        for number in range(_FILES):
            piece = whole.slice(number * _ROWS // _FILES, _ROWS // _FILES)
            pq.write_table(piece, f"{folder}/{number:02}.parquet", use_dictionary=False)
        size, started = sum(path.stat().st_size for path in Path(folder).iterdir()), time.perf_counter()
        peak = 1024 * int(subprocess.check_output([sys.executable, "-c", _FIT_FILES, folder]))
        seconds, model = time.perf_counter() - started, fastlogit.load(f"{folder}/model.json")
    print(f"{size / 1e9:.2f} GB of Parquet: peak {peak / 1e9:.2f} GB (cap {_CAP / 1e9:.2f}), {model.epochs} passes")
    print(
        f"  {seconds:.1f} s against {in_memory:.1f} s in memory, {_gap(model, reference):.1e} standard errors from it"
    )
    return peak < _CAP and _gap(model, reference) < 0.002


def cluster() -> None:
    import dask.array as da
    from distributed import Client, LocalCluster, wait

    X, y = common.dense(4_000_000, _COLUMNS)
    reference = fastlogit.fit(X, y)
    local = _epoch(X, y)
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as workers, Client(workers) as client:
        for count in (2, 8, 32):
            lazy = client.persist(
                [da.from_array(values, chunks=(len(y) // count, -1)[: values.ndim]) for values in (X, y)]
            )
            wait(lazy)
            model, whole = fastlogit.fit(*lazy), common.fastest(partial(fastlogit.fit, *lazy), repeats=3)[0]
            print(
                f"Dask, {count:2} partitions: {_epoch(*lazy) * 1e3:4.0f} ms a pass, {local * 1e3:.0f} in memory; "
                f"a fit {whole:.2f} s and {model.epochs} passes, {_gap(model, reference):.1e} standard errors off"
            )


def _epoch(X: object, y: object) -> float:
    long, short = common.fastest(*(partial(common.descend, X, y, "numba", epochs) for epochs in (21, 1)), repeats=3)
    return (long - short) / 20


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sending large graph")  # the data is made here, to have a reference fit
    print(common.hardware())
    is_within_cap = files()
    cluster()
    sys.exit(not is_within_cap)
