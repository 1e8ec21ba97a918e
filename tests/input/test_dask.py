import os
import signal
import warnings

import dask
import dask.array as da
import dask.dataframe as dd
import naive
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import fastlogit
from fastlogit._design.dataset import Dataset
from fastlogit._input.dask_order import wait_for_scheduler

X, Y = naive.simulate(60_000, 4)
# Some tests take the threaded scheduler while the module's cluster is up, of which older Dask warns.
pytestmark = pytest.mark.filterwarnings("ignore:Running on a single-machine scheduler")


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


ROWS = pd.DataFrame({"key": np.arange(3_000)[::-1], "a": X[:3_000, 0], "y": Y[:3_000], "w": np.arange(3_000) % 3 + 1})
EXTRA = pd.DataFrame({"key": np.arange(3_000), "b": X[:3_000, 1], "lift": X[:3_000, 2], "site": np.arange(3_000) % 30})
WHOLE = ROWS.merge(EXTRA, on="key")


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    chosen, shuffle = ("threads", "disk") if request.param == "threads" else (request.getfixturevalue("client"), "p2p")
    with dask.config.set({"scheduler": chosen, "dataframe.shuffle.method": shuffle}):
        yield


def merged():
    return dd.from_pandas(ROWS, npartitions=4).merge(dd.from_pandas(EXTRA, npartitions=3), on="key")


def fit_apart(frame, predictors=lambda values: values, vectors=lambda values: values):
    roles = {"sample_weight": vectors(frame.w), "offset": vectors(frame.lift / 2), "cluster": vectors(frame.site)}
    return fastlogit.fit(predictors(frame[["a", "b"]]), vectors(frame.y), **roles)


def test_rows_stay_paired_through_a_merge(scheduler):
    lazy = merged()
    lazy, whole = lazy[lazy.a > -1], WHOLE[WHOLE.a > -1]
    assert_same_model(model := fit_apart(lazy), fit_apart(whole))
    ours, theirs = (
        fastlogit.evaluate(model, one[["a", "b"]], one.y, offset=one.lift, sample_weight=one.w) for one in (lazy, whole)
    )
    assert ours.log_loss == pytest.approx(theirs.log_loss)


@pytest.mark.parametrize("as_array", [lambda one: one, lambda one: one.values], ids=["frames", "arrays"])
def test_columns_of_one_parquet_set(scheduler, tmp_path, as_array):
    dd.from_pandas(WHOLE, npartitions=6).to_parquet(tmp_path)
    assert_same_model(fit_apart(dd.read_parquet(tmp_path), as_array, as_array), fit_apart(WHOLE, as_array, as_array))


def test_slices_of_one_array_share_its_shuffle(scheduler):
    lazy = merged()[["a", "b", "y"]].to_dask_array()
    assert_allclose(fastlogit.fit(lazy[:, :2], lazy[:, 2]).coef, fastlogit.fit(WHOLE[["a", "b"]], WHOLE.y).coef)


def test_a_source_that_differs_each_time_runs_once():
    def in_any_order():
        return np.random.default_rng().permutation(np.c_[X[:500], Y[:500]])

    lazy = da.from_delayed(dask.delayed(in_any_order)(), (500, 5), float).map_blocks(
        np.random.default_rng().permutation
    )
    with dask.config.set(scheduler="threads"):
        assert_allclose(fastlogit.fit(lazy[:, :4], lazy[:, 4]).coef, fastlogit.fit(X[:500], Y[:500]).coef)


def test_mixed_kinds_and_partitions(scheduler):
    lazy, labels = dd.from_pandas(WHOLE, npartitions=4), pd.Categorical.from_codes(WHOLE.y, ["well", "ill"])
    expected = fastlogit.fit(WHOLE[["a", "b"]], WHOLE.y).coef
    pairs = [
        (lazy[["a", "b"]].values, lazy.y.repartition(npartitions=3)),
        (lazy[["a", "b"]].values, labels),
        (lazy[["a", "b"]], da.from_array(WHOLE.y.to_numpy(), chunks=700)),
        (lazy[["a", "b"]], dd.from_pandas(WHOLE.assign(y=labels), npartitions=7)[["y"]]),
        (lazy.set_index("key")[["a", "b"]], dd.from_pandas(ROWS, npartitions=2).set_index("key").y),
    ]
    for predictors, outcome in pairs:
        assert_allclose(fastlogit.fit(predictors, outcome).coef, expected)


def test_one_series_in_two_roles(scheduler):
    ours, theirs = (fastlogit.fit(one[["a"]], one.y, sample_weight=one.w, offset=one.w) for one in (merged(), WHOLE))
    assert_same_model(ours, theirs)


def test_rows_that_cannot_be_paired_are_refused(scheduler):
    lazy, plain, persisted = merged(), dd.from_pandas(WHOLE, npartitions=2), merged().persist()
    wait_for_scheduler(persisted)
    cases = [
        (lazy[["a", "b"]].values, lazy.y.values, "same shuffle"),
        (lazy[["a", "b"]].values, lazy.y, "same shuffle"),
        (lazy[["a", "b"]].values, WHOLE.y, "same shuffle"),
        (lazy[["a", "b"]], plain.y, "index of y differs|numbers the rows afresh"),  # by the partition that fails first
        (lazy[["a", "b"]], persisted.y, "numbers the rows afresh"),
        (plain[["a"]], dd.from_pandas(WHOLE[::-1], npartitions=2, sort=False).y, "index of y differs"),
        (plain[["a"]], plain.y[plain.w > 1], "y has 2,000 values, but X has 3,000 rows"),
        (plain.set_index("site")[["a"]], plain.assign(y=plain.y + 0).set_index("site").y, "repeated labels"),
    ]
    for predictors, outcome, message in cases:
        with pytest.raises(ValueError, match=message):
            fastlogit.fit(predictors, outcome)


def test_persisting_is_a_remedy(scheduler):
    lazy = merged().shuffle("site").persist()
    assert_allclose(fastlogit.fit(lazy[["a"]].values, lazy.y.values).coef, fastlogit.fit(WHOLE[["a"]], WHOLE.y).coef)


def test_predictions_after_a_merge_need_it_persisted(scheduler):
    model, lazy = fastlogit.fit(WHOLE, "y ~ a + b"), merged().shuffle("site")
    with pytest.raises(ValueError, match="persist"):
        model.decision_function(lazy)
    lazy = lazy.persist()
    assert_allclose(model.decision_function(lazy), model.decision_function(lazy.compute()))


def one_frame():
    return dd.from_pandas(WHOLE, npartitions=4)


def numbered_afresh():
    """Every partition's index starts at 0, as from CSV files."""
    return dd.from_map(lambda start: WHOLE[start : start + 750].reset_index(drop=True), range(0, 3_000, 750))


IN_ANY_ORDER = {
    "merge": merged,
    "merge and assign": lambda: merged().assign(a=lambda frame: frame.a + 0 * frame.b),
    "sort with ties": lambda: one_frame().sort_values("site", ignore_index=True),
    "index with ties": lambda: one_frame().set_index("site"),
    "index with ties, then more steps": lambda: one_frame().set_index("site").fillna(0).astype(float),
}
IN_ONE_ORDER = {
    "plain": one_frame,
    "numbered afresh": numbered_afresh,
    "repeated index": lambda: dd.from_pandas(WHOLE.set_index("site"), npartitions=4),
    "filter": lambda: one_frame().query("a > -1").reset_index(drop=True),
    "sample": lambda: one_frame().sample(frac=0.8, random_state=0),
    "repartition": lambda: numbered_afresh().repartition(npartitions=3),
    "merge with a table in memory": lambda: dd.from_pandas(ROWS, npartitions=4).merge(EXTRA, on="key"),
    "unique index": lambda: one_frame().set_index("key"),
    "sort without ties": lambda: one_frame().sort_values("a"),
    "persisted merge": lambda: merged().persist(),
}


@pytest.fixture
def locally():
    with dask.config.set({"scheduler": "threads", "dataframe.shuffle.method": "disk"}):
        yield


@pytest.mark.parametrize("kind", IN_ANY_ORDER)
def test_pieces_persisted_apart_are_refused(locally, kind):
    lazy = IN_ANY_ORDER[kind]()
    with pytest.raises(ValueError, match=r"persist\(\) that whole frame"):
        fastlogit.fit(lazy[["a"]].persist(), lazy.y.persist())
    expected, whole = fastlogit.fit(WHOLE[["a"]], WHOLE.y).coef, lazy.persist()
    assert_allclose(fastlogit.fit(*dask.persist(lazy[["a"]], lazy.y)).coef, expected)
    assert_allclose(fastlogit.fit(((whole[["a"]] + 1 - 1) * 2 / 2).persist(), whole.y).coef, expected)


@pytest.mark.parametrize("kind", IN_ONE_ORDER)
def test_pieces_in_one_order_may_be_persisted_apart(locally, kind):
    lazy = IN_ONE_ORDER[kind]()
    table = lazy.compute()
    assert_same_model(fastlogit.fit(lazy[["a"]].persist(), lazy.y.persist()), fastlogit.fit(table[["a"]], table.y))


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


def test_columns_of_a_categorised_frame():
    frame = pd.DataFrame({"a": X[:600, 0], "g": [*"pq"] * 300, "unused": [*"rst"] * 200, "y": Y[:600]})
    lazy = dd.from_pandas(frame, npartitions=3).categorize(["g", "unused"])
    assert_same_model(fastlogit.fit(lazy[["a", "g"]], lazy["y"]), fastlogit.fit(frame[["a", "g"]], frame["y"]))
