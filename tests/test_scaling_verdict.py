import numpy as np
import pytest

from benchmarks.scaling import SWEEPS, PowerLaw, report

SIZES = np.geomspace(1e5, 1e6, 8)
JITTER = np.array([1, -1, 0.5, -1, 1, 0, -1, 0.5])


@pytest.mark.parametrize(
    "power, noise, verdict",
    [
        (1, 0.04, "linear"),
        (2, 0.04, "not linear"),
        (0.5, 0.04, "not linear"),
        (1.25, 0.04, "not linear"),
        (1.14, 0.04, "inconclusive"),
        (1.17, 0.04, "inconclusive"),
        (1, 0.4, "inconclusive"),
    ],
)
def test_the_verdict_is_the_intervals(power, noise, verdict, capsys):
    law = PowerLaw.through(SIZES, 1e-9 * SIZES**power * np.exp(noise * JITTER))
    assert abs(law.exponent - power) < law.margin
    status = report({("time in k", "numba"): PowerLaw.through(SIZES, SIZES), ("time in n", "numba"): law})
    assert status == (verdict != "linear")
    assert capsys.readouterr().out.endswith(f"  {verdict}\n")


@pytest.mark.parametrize("sweep", SWEEPS.values(), ids=SWEEPS)
def test_a_sweep_grows_one_size_tenfold(sweep):
    first, *_, last = sweep.shapes()
    assert sorted(np.divide(last, first)) == [1, 1, 1, 10]
