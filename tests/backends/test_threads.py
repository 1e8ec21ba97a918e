"""The thread pool, and how many threads it takes."""

import itertools
import threading
from operator import add

import pytest

from fastlogit.backends import threads

V1, V2 = "sys/fs/cgroup/cpu/{}cpu.cfs_{}_us", "sys/fs/cgroup/{}cpu.max"


def version_1(group, quota):
    return {V1.format(group, "quota"): f"{quota}\n", V1.format(group, "period"): "100000\n"}


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("", {}, None),
        ("0::/", {V2.format(""): "max 100000\n"}, None),
        ("0::/", {V2.format(""): "250000 100000\n"}, 3),
        ("0::/", {V2.format(""): "10000 100000\n"}, 1),
        ("0::/pod/box", {V2.format("pod/"): "100000 50000\n", V2.format("pod/box/"): "800000 100000\n"}, 2),
        ("3:cpu,cpuacct:/", version_1("", -1), None),
        ("3:cpu,cpuacct:/docker/abc\n0::/", version_1("", 400_000), 4),
        ("4:cpuset:/other\n3:cpu:/job", version_1("", -1) | version_1("job/", 200_000) | version_1("other/", 1_000), 2),
    ],
)
def test_the_quota_of_a_container(tmp_path, membership, files, expected):
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.cpu_quota(tmp_path) == expected


@pytest.mark.parametrize("quota, variable, expected", [(None, "", 64), (4, "", 4), (4, "3", 3), (99, "", 64)])
def test_the_default_is_the_tightest_limit(monkeypatch, quota, variable, expected):
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert threads.default_threads() == expected


def test_threads_work_at_once_and_are_reused():
    meeting = threading.Barrier(3, timeout=60)

    def helpers():
        return threads.fold(lambda _: (meeting.wait(), {threading.current_thread()})[1], range(3), set.union, 3)

    assert len(helpers()) == 3
    known = {*threading.enumerate()}
    assert helpers() <= known


def test_the_caller_does_it_all_if_no_thread_will_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "_idle", [])
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert threads.fold(str, range(9), add, 4) == "012345678"
    assert "".join(threads.chained([iter("ab"), iter("cd")])) == "abcd"


def test_a_helpers_error_reaches_the_caller():
    meeting, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def work(_):
        meeting.wait()
        return 1 / (threading.current_thread() is caller)

    with pytest.raises(ZeroDivisionError):
        threads.each(work, range(2), 2)


@pytest.mark.parametrize("blocks", [1, 5])
def test_ctrl_c_stops_a_helper_in_the_middle_of_its_own_passes(blocks):
    meeting, caller, ended = threading.Barrier(2, timeout=60), threading.current_thread(), []

    def endless_fit():
        meeting.wait()
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        try:
            for _ in itertools.count():
                threads.each(int, range(blocks), 2)
        finally:
            ended.append(True)
        yield

    with pytest.raises(KeyboardInterrupt):
        list(threads.chained([endless_fit(), endless_fit()]))
    assert ended
