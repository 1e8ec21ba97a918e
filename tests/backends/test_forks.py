"""A fork while another thread is at work."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.on_host, pytest.mark.skipif(sys.platform != "linux", reason="needs fork")]

# `pause` holds the other thread at some point until a fork has begun, and a little beyond.
SCRIPT = """
import os, signal, sys, threading, time, numpy as np, fastlogit
from fastlogit import backends, fit
paused, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)
def pause():
    if not paused.is_set():
        paused.set(), forking.wait(), time.sleep(0.1)
def work(): fit(np.random.default_rng(0).normal(size=(99, 8)), np.arange(99) % 2, backend="numba")
check = work
{}
threading.Thread(target=work).start()
assert paused.wait(60)
if not (child := os.fork()):
    signal.alarm(60), check(), os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""

MOMENTS = {
    "importing Numba": """
sys.addaudithook(lambda event, details: event == "import" and details[0] == "numba.core.types" and pause())
""",
    "importing on first use": """
sys.addaudithook(lambda event, details: event == "import" and details[0] == "narwhals.dataframe" and pause())
work = check = lambda: fit([[0], [0], [1], [1]], range(4), trials=[4] * 4)
""",
    "compiling a kernel": """
from numba.core.caching import Cache
load = Cache.load_overload
Cache.load_overload = lambda *arguments: (pause(), load(*arguments))[1]
""",
    "compiling something else": """
from numba.core.compiler_lock import global_compiler_lock
work = global_compiler_lock(pause)
""",
    "filling a cached property": """
from fastlogit._design.terms import Terms
columns = Terms.columns.func
Terms.columns.func = lambda terms: (pause(), columns(terms))[1]
""",
    "limiting BLAS": """
import scipy.linalg, threadpoolctl
from fastlogit.backends.threads import serial_blas
threadpoolctl.threadpool_limits(2, "blas")
work = serial_blas()(pause)
def check():
    serial_blas()(int)()
    assert {one["num_threads"] for one in threadpoolctl.threadpool_info() if one["user_api"] == "blas"} == {2}
""",
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_the_child_carries_on(moment):
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(MOMENTS[moment])], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
