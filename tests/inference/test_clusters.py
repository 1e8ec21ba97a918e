import tracemalloc

import dask.dataframe as dd
import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logit
from studies import fit

import fastlogit
from benchmarks.clusters import rejections, study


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


def three_covariances(design, chance, frame):
    """By school, by family, and by both."""
    bread = np.linalg.inv(design.T @ (design * (chance * (1 - chance))[:, None]))
    scores = pd.DataFrame(design * (frame.passed.to_numpy() - chance)[:, None])
    keys = frame.school.astype(int), frame.family, [frame.school.astype(int), frame.family]
    sums = (scores.groupby(key).sum().to_numpy() for key in keys)
    first, second, pairs = (bread @ one.T @ one @ bread * len(one) / (len(one) - 1) for one in sums)
    return np.array([first, second, first + second - pairs])


@pytest.mark.parametrize("source", ["names", "vectors", "dask"])
def test_two_way_clusters(source):
    frame = pupils(1800, 60, 25).astype({"school": str})
    given = dd.from_pandas(frame, npartitions=3) if source == "dask" else frame
    cluster = [frame.school, frame.family.to_numpy()] if source == "vectors" else ["school", "family"]
    model = fastlogit.fit(given, "passed ~ age", cluster=cluster)
    expected = three_covariances(naive.with_ones(frame[["age"]]), model.predict_proba(frame)[:, 1], frame)
    assert_allclose(model.covariance.diagonal(), np.einsum("wii->wi", expected).max(axis=0), rtol=1e-6)
    assert "two-way, 60 by 25 clusters" in str(model.summary())


def test_two_ways_take_the_largest_of_three_variances_where_one_is_negative():
    frame = pupils(1800, 60, 25)
    model = fastlogit.fit(frame, "passed ~ age + school + C(family)", cluster=["school", "family"])
    columns = pd.get_dummies(frame[["age", "school", "family"]], columns=["school", "family"], drop_first=True)
    expected = three_covariances(naive.with_ones(columns), model.predict_proba(frame)[:, 1], frame)
    variances = np.einsum("wii->wi", expected)
    assert variances.min() < 0
    assert_allclose(model.table()["stderr"] ** 2, variances.max(axis=0), rtol=1e-5)
    assert_allclose(model.covariance.diagonal(), variances.max(axis=0), rtol=1e-5)
    assert np.linalg.eigvalsh(model.covariance).min() > -1e-12


def test_many_equal_clusters_get_students_t_and_hotellings_f():
    frame = pupils(1800, 5, 150)
    model = fastlogit.fit(frame, "passed ~ age + school", cluster="family")
    table, tests = model.table(), model.anova()
    assert_allclose(table["p"], 2 * stats.t.sf(np.abs(table["z"]), 149))
    assert_allclose(table["upper"] - table["coef"], stats.t.ppf(0.975, 149) * table["stderr"])
    assert_allclose(tests["p"], [table["p"][1], stats.f.sf(tests["statistic"][1] * 146 / (149 * 4), 4, 146)])


def test_a_trial_of_ten_equal_clusters_gets_the_two_sample_t_test():
    """The arms have the same mean, so that their clusters are equally informative."""
    events = np.array([10, 14, 20, 26, 30, 16, 18, 20, 22, 24])
    sites = pd.DataFrame({"site": np.arange(10), "arm": np.arange(10) // 5, "events": events, "n": 50})
    table = fastlogit.fit(sites, "events ~ arm", trials="n", cluster="site").table()
    on_log_odds = events / 50 / (0.4 * 0.6)
    limits = stats.ttest_ind(on_log_odds[5:], on_log_odds[:5]).confidence_interval()
    assert_allclose([table["lower"][1], table["upper"][1]], limits, rtol=1e-5)


@pytest.mark.parametrize("n_schools", [12, 120, 270])
def test_what_one_cluster_alone_shows_has_no_test(n_schools):
    model = fastlogit.fit(pupils(40 * n_schools, n_schools, 25), "passed ~ age + school", cluster="school")
    assert np.isnan(model.anova()["p"]).tolist() == [False, True]
    assert np.isnan(model.table()["p"][2:]).all() and model.table()["p"][1] == pytest.approx(model.anova()["p"][0])
    assert "Single clusters: one cluster alone informs" in str(model.summary())


@pytest.mark.parametrize("strata", [None, "area"])
@pytest.mark.parametrize("n_families", [20, 300])
def test_a_survey_keeps_its_own_tests_but_for_what_rests_on_very_few_units(n_families, strata, tmp_path):
    frame = pupils(9000, 30, n_families).assign(one=lambda t: t.family == 0, two=lambda t: t.family.isin([1, 2]))
    frame = frame.assign(area=frame.family % 5, weight=1 + frame.index % 7)
    design = {"survey_weight": "weight", "cluster": "family", "strata": strata}
    fastlogit.fit(frame, "passed ~ age + one + two", **design).save(tmp_path / "model.json")
    model = fastlogit.load(tmp_path / "model.json")
    table, freedom = model.table(), n_families - (5 if strata else 1) - 3
    assert table["p"][1] == pytest.approx(2 * stats.t.sf(abs(table["z"][1]), freedom))
    assert np.isnan(table["p"][2]) and "one cluster alone informs one." in str(model.summary())
    assert table["upper"][3] - table["coef"][3] > stats.t.ppf(0.975, 1.5) * table["stderr"][3]
    assert_allclose(model.anova()["p"], table["p"][1:])


@pytest.mark.parametrize("options", [{}, {"family": "multinomial"}, {"cluster": ["family", "school"]}], ids=str)
def test_few_treated_clusters_among_many(options):
    frame = pupils(9000, 30, 300).assign(one=lambda t: t.family == 0, three=lambda t: t.family < 3)
    one, three = (
        fastlogit.fit(frame, f"passed ~ {name}", **{"cluster": "family"} | options) for name in ("one", "three")
    )
    assert np.isnan([one.table()["p"][1], one.anova()["p"][0]]).all()
    table = fastlogit.fit(frame, "passed ~ three", cluster="family").table()
    half_width = (table["upper"] - table["coef"])[1]
    assert half_width == pytest.approx(stats.t.ppf(0.975, 2) * 1.5**0.5 * table["stderr"][1], 0.05)
    assert (three.table()["upper"] - three.table()["coef"])[1] > 0.99 * half_width


def test_one_ways_own_effects_are_judged_by_the_other_way():
    frame = pupils(1800, 12, 60)
    model = fastlogit.fit(frame, "passed ~ age + school", cluster=["school", "family"])
    assert np.isfinite([*model.table()["p"], *model.anova()["p"], *model.predict_interval(frame[:3]).flat]).all()


@pytest.mark.parametrize("design", ["equal", "unequal", "two-way"])
def test_tests_and_limits_hold_their_level_with_ten_clusters(design):
    assert rejections(design, 10, draws=200).max() <= 0.11  # four standard errors above 5%


@pytest.mark.parametrize("cluster", ["site", ["site", "firm"]])
@pytest.mark.parametrize("design", ["equal", "unequal"])
def test_no_answer_depends_on_the_coding(design, cluster):
    frame = study(design, 12, np.random.default_rng(3))

    def answers(formula, level):
        model = fastlogit.fit(frame, formula, cluster=cluster, reference={"g": level})
        tests, slopes = (pd.DataFrame(one) for one in (model.anova(), fastlogit.effects(model, frame)))
        return np.r_[
            tests.sort_values("term").p, slopes.p[slopes.variable == "x"], logit(model.predict_interval(frame[:9])).flat
        ]

    assert_allclose(answers("y ~ arm + g + x", "a"), answers("y ~ x + g + arm", "d"), rtol=1e-5, equal_nan=False)


def test_few_clusters_are_warned_of_in_the_summary_too():
    with pytest.warns(fastlogit.FitWarning, match="only 9 clusters"):
        model = fastlogit.fit(pupils(300, 9, 25), "passed ~ age", cluster="school")
    assert "only 9 clusters" in str(model.summary())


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


def test_few_treated_clusters_among_hundreds_that_are_also_terms():
    """So many shares of the Hessian, each as large as it, would not fit in memory together."""
    random, site, period = np.random.default_rng(1), np.repeat(np.arange(300), 20), np.arange(6000) % 4
    frame = pd.DataFrame({"site": site, "period": period, "y": random.random(6000) < 0.5})
    frame["treated"] = 1 * ((site < 2) & (period >= 2))
    as_terms = fit(frame, "y ~ treated + C(site) + C(period)", cluster="site").table()
    absorbed = fit(frame, "y ~ treated | site + period", cluster="site", bias_correction=False).table()
    assert as_terms["upper"][1] - as_terms["coef"][1] > 10 * as_terms["stderr"][1]
    assert as_terms["p"][1] == pytest.approx(absorbed["p"][0], 0.05)
