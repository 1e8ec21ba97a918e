import tracemalloc

import dask.dataframe as dd
import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastlogit


def pupils(n_rows, n_schools, n_families):
    random = np.random.default_rng(8)
    school = pd.Categorical(random.permutation(n_rows) % n_schools)
    columns = {"age": random.normal(12, 2, n_rows), "school": school, "family": random.permutation(n_rows) % n_families}
    return pd.DataFrame({**columns, "passed": random.random(n_rows) < 0.5})


@pytest.mark.parametrize("n_families", [25, 900], ids=["few large clusters", "many small clusters"])
@pytest.mark.parametrize("source", ["memory", "files", "dask"])
def test_clusters_may_span_parts(source, n_families, tmp_path):
    frame = pupils(1800, 60, n_families).astype({"school": str})
    for number in range(3):
        frame[number::3].to_parquet(tmp_path / f"{number}.parquet", index=False)
    given = {"memory": frame, "files": fastlogit.scan(tmp_path), "dask": dd.from_pandas(frame, npartitions=3)}[source]
    model = fastlogit.fit(given, "passed", cluster="family")
    design = naive.with_ones(pd.get_dummies(frame[["age", "school"]], drop_first=True))
    chance = model.predict_proba(frame)[:, 1]
    bread = np.linalg.inv(design.T @ (design * (chance * (1 - chance))[:, None]))
    scores = pd.DataFrame(design).mul(frame.passed - chance, axis=0).groupby(frame.family).sum().to_numpy()
    expected = bread @ scores.T @ scores @ bread * n_families / (n_families - 1)
    assert_allclose(model.covariance, expected, rtol=1e-5, atol=1e-8)


def test_memory_grows_with_the_data_and_not_with_clusters_times_terms():
    frame = pupils(40_000, 250, 20_000)
    tracemalloc.start()
    fastlogit.fit(frame, "passed", cluster="family", backend="numpy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 250 * 8 / 2
