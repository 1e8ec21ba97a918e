"""The seeds that every run of the tests takes. `tests/run_differential.py` takes as many as asked."""

import pytest

from . import class_judge, panel_judge
from .judge import check

#: Each of these once showed a fault. A change to `problems.draw` gives the seeds other problems.
FOUND = [81, 226, 451, 531, 865, 968, 1045, 1204, 1633, 1911, 2643, 3132, 3200, 3763, 4209, 4656, 4957, 5403]
FOUND += [10163, 10547, 11238, 11614, 12010, 12125, 13714, 14514, 24282, 779, 1730, 30233, 34405, 34585, 658]
FOUND += [40552, 42502, 42575]
#: The same for many classes, and `class_problems.draw`.
FOUND_WITH_CLASSES = [92, 524, 1210, 1423, 1516, 1747, 1782, 3667, 2323, 9209, 10262]


#: The same for fixed effects.
FOUND_IN_PANELS = [98, 420, 513, 699, 835, 935, 1008, 1010, 1332, 1545, 1748, 1793, 1872]


@pytest.mark.parametrize("seed", [*range(80), *FOUND])
def test_the_fit_keeps_its_promises(seed):
    check(seed)


@pytest.mark.parametrize("seed", [*range(60), *FOUND_WITH_CLASSES])
def test_a_fit_of_many_classes_keeps_its_promises(seed):
    class_judge.check(seed, "numpy")  # Numba would compile a kernel for each layout, which takes far longer


@pytest.mark.parametrize("seed", [*range(60), *FOUND_IN_PANELS])
def test_a_fit_with_fixed_effects_keeps_its_promises(seed):
    panel_judge.check(seed)
