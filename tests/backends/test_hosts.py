"""A fit works however Python was started, and whatever state Numba's cache is in."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import naive
import numba
import numpy as np
import pytest

import fastlogit
from fastlogit import backends

pytestmark = pytest.mark.on_host

SET_UP = """
import atexit, threading, numpy as np
X, y = np.random.default_rng(0).normal(size=(250_000, 8)), np.arange(250_000) % 2
def work():
    import fastlogit
    model = fastlogit.fit(X, y, threads=2)
    print(model.backend, model.coef[0])
def after_the_main_thread(job):
    threading.Thread(target=lambda: (threading.main_thread().join(), job())).start()
"""


def run(script, folder=None, **settings):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=os.environ | settings, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout.split()


@pytest.fixture(scope="module")
def slope():
    return naive.newton(np.random.default_rng(0).normal(size=(250_000, 8)), np.arange(250_000) % 2)[0][1]


@pytest.mark.parametrize("when", ["after_the_main_thread", "atexit.register"])
def test_a_fit_as_python_exits(when, slope):
    name, found = run(f"{SET_UP}{when}(work)")
    assert (name, float(found)) == ("numba", pytest.approx(slope, rel=1e-6))


def test_other_libraries_can_be_imported_after_the_main_thread():
    job = "print(fastlogit.cross_validate(X[:99], y[:99], folds=2).n_rows, __import__('pandas').__name__)"
    assert run(f"{SET_UP}import fastlogit\nafter_the_main_thread(lambda: {job})") == ["99", "pandas"]


def test_with_the_jit_turned_off(slope):
    name, found = run(f"{SET_UP}work()", NUMBA_DISABLE_JIT="1")
    assert (name, float(found)) == ("numpy", pytest.approx(slope, rel=1e-6))


def test_numba_by_name_is_refused_with_the_jit_turned_off(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert "numba" not in backends.available()
    with pytest.raises(fastlogit.BackendError, match="NUMBA_DISABLE_JIT"):
        fastlogit.fit(*naive.simulate(50, 2), backend="numba")


def test_many_fits_with_the_jit_turned_off(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    (X, y), noise = naive.simulate(200, 1), np.random.default_rng(0).normal(size=(200, 300))
    model = fastlogit.fit(X, y)
    groups = fastlogit.fit_groups(np.tile(X, (300, 1)), np.tile(y, 300), by=np.arange(300).repeat(200))
    assert (groups[299].backend, groups[299].coef) == ("numpy", pytest.approx(model.coef))
    assert fastlogit.bootstrap(model, X, y, resamples=300) and fastlogit.screen(noise, y) is not None


# One short kernel stands for them all, since the others take seconds to compile. This says whether it was compiled.
COMPILES = """
import numpy as np
from numba.core.event import install_recorder
from fastlogit.backends.numba_cpu import compiler, sparse
def compiles():
    kernel = compiler.Kernel(sparse._find_repeat.function)
    with install_recorder("numba:compile") as recorder:
        assert kernel("indices", np.array([1, 1]), np.array([0, 2]), 0, 1, np.full(2, -1))
    return bool(recorder.buffer)
"""


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    exec(COMPILES, names := {})
    yield names["compiles"]
    monkeypatch.undo()
    numba.config.reload_config()


DAMAGE = {
    "empty": lambda content: b"",
    "short": lambda content: content[: len(content) // 2],
    "garbage": lambda content: np.random.default_rng(0).bytes(len(content)),
    "a hole": lambda content: content[: len(content) // 8] + bytes(16) + content[len(content) // 8 + 16 :],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_rebuilt(compiles, tmp_path, damage):
    assert [compiles(), compiles()] == [True, False]
    for pattern in ("*.nbc", "*.nbi", "*.sha256"):
        [path] = tmp_path.rglob(pattern)
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
        assert [compiles(), compiles()] == [True, False]


def test_a_cache_that_cannot_be_mended_is_left_alone(compiles, tmp_path):
    compiles()
    [path] = tmp_path.rglob("*.nbi")
    path.unlink(), path.mkdir()
    assert [compiles(), compiles()] == [True, True]


def test_each_processor_has_its_own_files(compiles, tmp_path):
    assert compiles()
    other = {"NUMBA_CPU_NAME": "generic"} if numba.config.CPU_NAME != "generic" else {"NUMBA_CPU_NAME": ""}
    assert run(f"{COMPILES}print(compiles())", **other) == ["True"]
    assert len([*tmp_path.rglob("*.nbi")]) == 2 and not compiles()


@pytest.mark.parametrize("name", ["code.zip", "code.pyz"])
def test_from_an_archive(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        for package in (fastlogit, backends):
            root = Path(package.__file__).parent
            for inner in (path.relative_to(root) for path in root.rglob("*.py")):
                if inner.parts[0] != "backends":
                    archive.write(root / inner, Path(*package.__name__.split("."), inner))
    script = f"{COMPILES}print(sparse.__file__.startswith({str(tmp_path / name)!r}), compiles())"
    assert run(script, tmp_path, PYTHONPATH=str(tmp_path / name), XDG_CACHE_HOME=str(tmp_path))[0] == "True"
