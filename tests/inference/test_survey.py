import dask.dataframe as dd
import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from studies import fit, patients

import fastlogit

TABLE = patients()
DESIGN = {"survey_weight": "weight", "strata": "region", "cluster": "ward"}
#: It lacks a whole region and a ward of another, and has only one ward of a third.
IN_DOMAIN = TABLE.eval("dose < 2.5 and region != 3 and ward != 4 and (region != 1 or ward == 1)")


def assert_matches(model, stderr, p, degrees_of_freedom):
    assert_allclose(model.table()["stderr"], stderr, rtol=1e-5)
    assert_allclose(model.table()["p"], p, rtol=1e-4)
    assert model._fitted.degrees_of_freedom == degrees_of_freedom


def assert_same_errors(model, expected):
    assert_allclose(model.covariance, expected.covariance, rtol=1e-5, atol=1e-10)
    assert model._fitted.degrees_of_freedom == expected._fitted.degrees_of_freedom


# summary(svyglm(y ~ x + sex, svydesign(~ward or ~1, strata = ~region or NULL, weights = ~weight, data = d),
#                family = quasibinomial))
@pytest.mark.parametrize(
    ("strata", "cluster", "stderr", "p", "degrees_of_freedom"),
    [
        ("region", "ward", [0.1398921, 0.1147182, 0.193085], [0.9965242, 1.432619e-05, 0.7467236], 22),
        ("region", None, [0.1525719, 0.09380181, 0.2076489], [0.9967783, 3.628797e-11, 0.7611783], 474),
        (None, "ward", [0.1340538, 0.1089713, 0.1912171], [0.9963678, 4.383246e-06, 0.7439686], 25),
        (None, None, [0.1521999, 0.09356086, 0.2074634], [0.9967704, 3.228943e-11, 0.7609704], 477),
    ],
)
@pytest.mark.parametrize("scale", [1, 1e6])
def test_errors_are_those_of_svyglm(strata, cluster, stderr, p, degrees_of_freedom, scale, backend):
    weight = scale * TABLE.weight
    model = fit(TABLE, "y ~ x + sex", survey_weight=weight, strata=strata, cluster=cluster, backend=backend)
    assert_allclose(naive.coefficients(model), [-0.0006163781, 0.6357982, -0.06314791], rtol=1e-6)
    assert_matches(model, stderr, p, degrees_of_freedom)


def test_trials_are_those_of_svyglm():
    # svyglm(cbind(events, n - events) ~ x + sex, ...)
    model = fit(TABLE, "events ~ x + sex", trials="n", **DESIGN)
    assert_matches(model, [0.0960763, 0.05460298, 0.1321265], [0.6952409, 1.270895e-11, 0.7149189], 22)


def in_parts(table, source, folder):
    """The first file has only rows from outside the domain, and clusters span the others."""
    if source == "dask":
        return dd.from_pandas(table, npartitions=3)
    outside, inside = table[~IN_DOMAIN], table[IN_DOMAIN]
    for number, rows in enumerate([outside[:200], inside[:50], pd.concat([outside[200:], inside[50:]])]):
        getattr(rows, f"to_{source}")(folder / f"{number}.{source}", index=False)
    return fastlogit.scan(folder)


@pytest.mark.parametrize("source", ["memory", "parquet", "csv", "dask"])
@pytest.mark.parametrize(("column", "outside"), [("weight", 0), ("x", np.nan), ("y", np.nan)])
def test_rows_outside_a_domain_still_count_as_sampled(column, outside, source, tmp_path):
    # svyglm(y ~ x + sex, subset(design, ...))
    table = TABLE.assign(**{column: TABLE[column].where(IN_DOMAIN, outside)})
    X = table if source == "memory" else in_parts(table, source, tmp_path)
    model = fit(X, "y ~ x + sex", missing="drop", **DESIGN)
    assert_matches(model, [0.2172469, 0.1521083, 0.3295787], [0.7963065, 0.0009242567, 0.9970479], 9)


def linearised(design, is_own, chances, weight, strata, cluster):
    """Binder's covariance, for any number of classes with the first as the reference."""
    scores = np.einsum("i,ik,ij->ikj", weight, (is_own - chances)[:, 1:], design).reshape(len(design), -1)
    curvature = (chances[:, :, None] * (np.eye(chances.shape[1]) - chances[:, None]))[:, 1:, 1:]
    hessian = np.einsum("i,ikl,ia,ib->kalb", weight, curvature, design, design).reshape(scores.shape[1], -1)
    totals = pd.DataFrame(scores).groupby([strata, cluster]).sum()
    meat = sum(len(units) * np.cov(units.T) for _, units in totals.groupby(level=0))
    return np.linalg.solve(hessian, np.linalg.solve(hessian, meat).T)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("has_clusters", [False, True])
@pytest.mark.parametrize("has_strata", [False, True])
@pytest.mark.parametrize(("outcome", "family"), [("y", "binomial"), ("stage", "multinomial")])
def test_a_domain_of_a_matrix_has_the_linearised_covariance(outcome, family, has_strata, has_clusters, container):
    X, weight = TABLE[["x", "smoker"]].to_numpy(), (TABLE.weight * IN_DOMAIN).to_numpy()
    strata, cluster = TABLE.region * has_strata, TABLE.ward if has_clusters else TABLE.index.to_series()
    groups = {"strata": strata if has_strata else None, "cluster": cluster if has_clusters else None}
    model = fit(container(X), TABLE[outcome], family=family, survey_weight=weight, **groups)
    is_own = pd.get_dummies(TABLE[outcome]).to_numpy()
    expected = linearised(naive.with_ones(X), is_own, model.predict_proba(X), weight, strata, cluster)
    assert_allclose(model.covariance, expected, rtol=1e-5, atol=1e-9)
    assert model._fitted.degrees_of_freedom == cluster[IN_DOMAIN].nunique() - strata[IN_DOMAIN].nunique() + 1 - len(
        expected
    )


def test_clusters_may_be_numbered_afresh_in_each_stratum():
    renumbered = fit(TABLE.assign(ward=TABLE.ward // 4), "y ~ x + sex", **DESIGN)
    assert_same_errors(renumbered, fit(TABLE, "y ~ x + sex", **DESIGN))


@pytest.mark.parametrize("column", ["region", "ward"])
def test_a_row_with_no_stratum_or_no_cluster_is_in_no_unit(column):
    model = fit(TABLE.assign(**{column: TABLE[column].mask(TABLE.ward == 5)}), "y ~ x", missing="drop", **DESIGN)
    assert_same_errors(model, fit(TABLE[TABLE.ward != 5], "y ~ x", **DESIGN))


def test_a_lonely_cluster_is_refused_unless_it_is_outside_the_domain():
    table = TABLE.assign(region=TABLE.region.mask(TABLE.ward == 5, 9))
    with pytest.raises(ValueError, match="stratum 9 has only one cluster"):
        fit(table, "y ~ x", **DESIGN)
    model = fit(table.assign(weight=table.weight * (table.ward != 5)), "y ~ x", **DESIGN)
    assert_same_errors(model, fit(table[table.ward != 5], "y ~ x", **DESIGN))


def test_separated_rows_count_as_sampled():
    table = TABLE.assign(y=TABLE.y * (TABLE.arm != "c"))
    expected = fit(table.assign(weight=table.weight * (table.arm != "c")), "y ~ x + arm", **DESIGN).table()["stderr"]
    assert_allclose(fit(table, "y ~ x + arm", **DESIGN).table()["stderr"], [*expected, np.nan], rtol=1e-5)


def test_columns_far_from_zero_cost_no_digits():
    far = fit(TABLE.assign(x=TABLE.x + 1e5), "y ~ x * site", **DESIGN).table()["stderr"]
    assert_allclose(far[-5:], fit(TABLE, "y ~ x * site", **DESIGN).table()["stderr"][-5:], rtol=1e-5)
