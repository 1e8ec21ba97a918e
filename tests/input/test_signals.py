"""What a process leaves on disk when a signal ends it."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import fastlogit
from fastlogit._input.parts import OnDisk

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
ROWS = "x,y\n" + "".join(f"{row % 7},{row % 3 % 2}\n" for row in range(3_000))


def run(folder, script):
    (folder / "data.csv").write_text(ROWS, "utf-16")
    environment = {**os.environ, "TMPDIR": str(folder)}
    return subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, timeout=60).returncode


def test_spilled_rows_go_with_the_process(tmp_path):
    script = """if True:
        import os, signal, fastlogit
        from fastlogit._input import parts, sources
        sources._MOST_HELD = 0
        parts._Spill.load = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        fastlogit.fit(fastlogit.scan("data.csv", encoding="utf-16"), "y")"""
    assert run(tmp_path, script) == -signal.SIGKILL
    assert os.listdir(tmp_path) == ["data.csv"]


def test_spilled_parts_share_one_descriptor():
    before = len(os.listdir("/dev/fd"))
    parts = OnDisk.of(np.full(9, number) for number in range(300))
    assert len(os.listdir("/dev/fd")) <= before + 1
    assert list(parts.keep([299, 7]).map(np.sum)) == [299 * 9, 7 * 9]


PREDICT = "main('predict model.json data.csv --ignore y --encoding utf-16 --output out'.split())"
SAVE = "fastlogit.load('model.json').save('out')"


@pytest.mark.parametrize(
    "write, name, handler, is_fatal",
    [(PREDICT, "SIGTERM", "SIG_DFL", True), (SAVE, "SIGHUP", "SIG_DFL", True), (SAVE, "SIGHUP", "SIG_IGN", False)],
)
def test_no_output_is_left_half_written(tmp_path, write, name, handler, is_fatal):
    fastlogit.fit([[0], [0], [1], [1], [1]], [0, 1, 0, 1, 1]).save(tmp_path / "model.json")
    (tmp_path / "out").write_text("old")
    script = f"""if True:
        import os, signal, fastlogit
        from fastlogit._cli import main
        signal.signal(signal.{name}, signal.{handler})
        os.fsync = lambda _: os.kill(os.getpid(), signal.{name})
        {write}
        assert signal.getsignal(signal.{name}) == signal.{handler}
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL"""
    assert run(tmp_path, script) == (-getattr(signal, name) if is_fatal else 0)
    assert sorted(os.listdir(tmp_path)) == ["data.csv", "model.json", "out"]
    assert ((tmp_path / "out").read_text() == "old") == is_fatal
