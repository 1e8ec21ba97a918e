"""Counts that arithmetic or a file format has left a little off."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastlogit

CELLS = pd.DataFrame({"dose": [0, 0, 1, 1, 1], "y": [1, 0, 1, 0, 1], "n": [12.0, 45, 33, 21, 0]})
WOOLF = np.sqrt((1 / CELLS.n[:4]).sum())  # the standard error of a log odds ratio


@pytest.mark.parametrize("zero", [4e-15, -4e-15, 16.0**-65])
@pytest.mark.parametrize("as_array", [False, True])
def test_a_count_near_zero_is_zero(zero, as_array):
    X = CELLS[["dose"]].to_numpy() if as_array else CELLS[["dose"]]
    model = fastlogit.fit(X, CELLS.y, sample_weight=CELLS.n.replace(0, zero))
    assert_allclose(model.table()["stderr"][1], WOOLF)


def test_a_level_or_class_that_only_a_zero_count_has_is_not_in_the_model():
    cells = CELLS.assign(n=CELLS.n.replace(0, 1e-14), dose=[*"aabbc"], y=[1, 0, 1, 0, 2])
    assert fastlogit.fit(cells, "y", sample_weight="n").terms == ("dose[b]",)


def test_counts_that_came_from_shares_become_whole():
    shares = (CELLS.n / CELLS.n.sum()).astype("f4")
    exact, noisy = (fastlogit.fit(CELLS[["dose"]], CELLS.y, sample_weight=n) for n in (CELLS.n, shares * CELLS.n.sum()))
    assert (noisy.loglik, noisy.bic) == (exact.loglik, exact.bic)


@pytest.mark.parametrize(
    "weights", [(CELLS.n + 1) * 1e-20, (CELLS.n + 1) * 1e-10, CELLS.n + 0.5, CELLS.n.replace(0, 1e-4)]
)
def test_weights_that_are_all_tiny_or_fractional_are_survey_weights(weights):
    ours, theirs = (
        fastlogit.fit(CELLS[["dose"]], CELLS.y, **{role: weights}) for role in ("sample_weight", "survey_weight")
    )
    assert_allclose(ours.table()["stderr"], theirs.table()["stderr"])


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_that_holds_only_counts_near_zero(tmp_path, order):
    cells = CELLS.assign(n=CELLS.n.replace(0, 16.0**-65))
    for name, rows in zip("ab", [cells[:4], cells[4:]][::order], strict=True):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    assert_allclose(fastlogit.fit(fastlogit.scan(tmp_path), "y", sample_weight="n").table()["stderr"][1], WOOLF)
