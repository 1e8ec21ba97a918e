import pytest


@pytest.fixture(autouse=True)
def _no_backend_from_outside(monkeypatch):
    monkeypatch.delenv("FASTLOGIT_BACKEND", raising=False)


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="a backend to test, in place of numpy and numba")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.getoption("backend") or ["numpy", "numba"])
