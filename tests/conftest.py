import pytest


@pytest.fixture(autouse=True)
def _default_backend(monkeypatch, request):
    """None comes from outside, unless the command line names one."""
    monkeypatch.delenv("FASTLOGIT_BACKEND", raising=False)
    if (name := request.config.getoption("default_backend")) and not request.node.get_closest_marker("on_host"):
        monkeypatch.setenv("FASTLOGIT_BACKEND", name)


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="a backend to test, in place of numpy and numba")
    parser.addoption("--default-backend", help="the backend of every fit that names none, in place of auto")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.getoption("backend") or ["numpy", "numba"])
