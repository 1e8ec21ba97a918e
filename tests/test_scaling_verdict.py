import numpy as np
import pytest

from benchmarks.scaling import PowerLaw, report

SIZES = np.array([1, 2, 5, 10]) * 1e5
JITTER = np.array([1.04, 0.97, 1.02, 0.96])


@pytest.mark.parametrize("power, status", [(1, 0), (2, 1), (0.5, 1), (1.2, 1)])
def test_only_linear_timings_pass(power, status, capsys):
    law = PowerLaw.through(SIZES, 1e-9 * SIZES**power * JITTER)
    assert abs(law.exponent - power) < law.margin < 0.15
    assert report({("time in k", "numba"): PowerLaw.through(SIZES, SIZES), ("time in n", "numba"): law}) == status
    assert ("NOT LINEAR" in capsys.readouterr().out) == bool(status)
