import os
import signal
import warnings

import dask.array as da
import dask.dataframe as dd
import naive
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import fastlogit
from fastlogit._data.dataset import Dataset

X, Y = naive.simulate(60_000, 4)


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **settings) as cluster,
        Client(cluster) as client,
    ):
        yield client


def assert_same_model(ours, theirs):
    assert (ours.terms, ours.aliased, ours.separated) == (theirs.terms, theirs.aliased, theirs.separated)
    for column in ("coef", "stderr"):
        assert_allclose(ours.table()[column], theirs.table()[column], rtol=1e-5, atol=1e-8)


def test_arrays(client, backend):
    lazy = da.from_array(X, chunks=(17_000, 3))
    model = fastlogit.fit(lazy, da.from_array(Y, chunks=9_000), sample_weight=1 + Y, backend=backend)
    assert_same_model(model, fastlogit.fit(X, Y, sample_weight=1 + Y))
    assert_allclose(model.decision_function(lazy), model.decision_function(X))


def test_frames_with_separation_aliasing_and_clusters(client):
    frame = pd.DataFrame({"a": X[:, 0], "twice": 2 * X[:, 0], "g": np.repeat(list("cab"), 20_000), "y": Y})
    frame = frame.assign(site=np.arange(60_000) % 50)
    frame.loc[59_990:, ["g", "y"]] = "rare", 0
    with warnings.catch_warnings(action="ignore", category=fastlogit.FitWarning):
        lazy = dd.from_pandas(frame, npartitions=4)
        ours = fastlogit.fit(lazy[lazy.g != "c"], "y", cluster="site")
        assert_same_model(ours, fastlogit.fit(frame[frame.g != "c"], "y", cluster="site"))
    assert (ours.aliased, ours.separated) == (("twice",), ("g[rare]",))


def test_mistakes_are_named(client):
    lazy = dd.from_pandas(
        pd.DataFrame({"a": np.where(np.arange(60_000) % 20_000, X[:, 0], np.nan), "y": Y}), npartitions=3
    )
    with pytest.raises(ValueError, match="a has 3 missing"):
        fastlogit.fit(lazy, "y")
    with pytest.raises(ValueError, match="offset must be the name of a column"):
        fastlogit.fit(lazy, "y", offset=Y)


def test_a_worker_killed_in_mid_fit(client, monkeypatch):
    evaluate, passes = Dataset.evaluate, []

    def sabotaged(*arguments):
        passes.append(None)
        if len(passes) == 3:
            busiest = max(client.has_what().items(), key=lambda held: len(held[1]))[0]
            os.kill(client.run(os.getpid)[busiest], signal.SIGKILL)
        return evaluate(*arguments)

    expected = fastlogit.fit(X, Y)
    monkeypatch.setattr(Dataset, "evaluate", sabotaged)
    assert_same_model(fastlogit.fit(da.from_array(X, chunks=(10_000, 4)), da.from_array(Y, chunks=10_000)), expected)
    assert len(passes) > 3
