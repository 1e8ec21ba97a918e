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


def two_way_meat(scores, first, second):
    sums = (pd.DataFrame(scores).groupby(keys).sum().to_numpy() for keys in (first, second, [first, second]))
    return sum(sign * one.T @ one * len(one) / (len(one) - 1) for sign, one in zip((1, 1, -1), sums, strict=True))


@pytest.mark.parametrize("source", ["names", "vectors", "dask"])
def test_two_way_clusters(source):
    frame = pupils(1800, 60, 25).astype({"school": str})
    given = dd.from_pandas(frame, npartitions=3) if source == "dask" else frame
    cluster = [frame.school, frame.family.to_numpy()] if source == "vectors" else ["school", "family"]
    model = fastlogit.fit(given, "passed ~ age", cluster=cluster)
    design, chance = naive.with_ones(frame[["age"]]), model.predict_proba(frame)[:, 1]
    bread = np.linalg.inv(design.T @ (design * (chance * (1 - chance))[:, None]))
    meat = two_way_meat(design * (frame.passed.to_numpy() - chance)[:, None], frame.school, frame.family)
    assert_allclose(model.covariance, bread @ meat @ bread, rtol=1e-6)
    assert "two-way, 60 by 25 clusters" in str(model.summary())


def test_a_negative_two_way_variance_is_owned_up_to():
    frame = pupils(1800, 60, 25)
    with pytest.warns(fastlogit.FitWarning, match="negative variance"):
        model = fastlogit.fit(frame, "passed ~ age + school + C(family)", cluster=["school", "family"])
    design = naive.with_ones(
        pd.get_dummies(frame[["age", "school", "family"]], columns=["school", "family"], drop_first=True)
    )
    chance = model.predict_proba(frame)[:, 1]
    bread = np.linalg.inv(design.T @ (design * (chance * (1 - chance))[:, None]))
    meat = two_way_meat(design * (frame.passed.to_numpy() - chance)[:, None], frame.school.astype(int), frame.family)
    variances = (bread @ meat @ bread).diagonal()
    assert_allclose(model.covariance.diagonal()[variances > 0], variances[variances > 0], rtol=1e-5)
    scores = pd.DataFrame(design * (frame.passed.to_numpy() - chance)[:, None])
    sums = [scores.groupby(frame[name], observed=True).sum().to_numpy() for name in ("school", "family")]
    either = (bread @ sum(one.T @ one * len(one) / (len(one) - 1) for one in sums) @ bread).diagonal()
    assert_allclose(model.covariance.diagonal()[variances < 0], either[variances < 0], rtol=1e-5)
    assert np.linalg.eigvalsh(model.covariance).min() > -1e-12


def test_a_list_of_clusterings_that_cannot_be_used():
    frame = pupils(300, 30, 25)
    one = [fastlogit.fit(frame, "passed ~ age", cluster=given).covariance for given in ("school", ["school"])]
    assert_allclose(*one)
    with pytest.raises(ValueError, match="one clustering or two"):
        fastlogit.fit(frame, "passed ~ age", cluster=["school", "family", "age"])
    with pytest.raises(ValueError, match=r"cluster\[1\]='famly' is not a column"):
        fastlogit.fit(frame, "passed ~ age", cluster=["school", "famly"])
    with pytest.raises(ValueError, match="one kind of sampling unit"):
        fastlogit.fit(frame, "passed ~ 1", cluster=["school", "family"], survey_weight="age")
    with pytest.raises(ValueError, match="name the one to keep as groups"):
        fastlogit.cross_validate(frame, "passed ~ age", cluster=["school", "family"])
