"""``missing="indicate"`` and ``reference=``, against tables that were prepared by hand."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from cohort import cohort
from numpy.testing import assert_allclose, assert_array_equal

import fastlogit

FULL = cohort()[["age", "site", "income", "sex", "died"]]
GAPS = FULL.assign(
    age=FULL.age.mask(FULL.index % 7 == 0),
    site=FULL.site.mask(FULL.index % 5 == 0),
    died=FULL.died.mask(FULL.index % 50 == 1),
)
KNOWN = GAPS.dropna(subset="died")


def prepared(frame, mean):
    site = pd.Categorical(frame.site.fillna("missing"), [*"abcdefg", "missing"])
    frame = frame.assign(age=frame.age.fillna(mean), site=site)
    frame.insert(1, "gap", GAPS.age.isna()[frame.index])
    return frame


@pytest.mark.parametrize("options", [{}, {"alpha": 0.01}, {"family": "multinomial"}, {"firth": True}])
def test_it_is_the_mean_and_an_indicator_or_a_level(options, tmp_path):
    fastlogit.fit(GAPS, "died", missing="indicate", **options).save(tmp_path / "model.json")
    model = fastlogit.load(tmp_path / "model.json")
    expected = fastlogit.fit(prepared(KNOWN, KNOWN.age.mean()), "died", **options)
    assert model.terms == tuple(name.replace("gap", "age[missing]") for name in expected.terms)
    assert (model.n_rows, model._fitted.record.dropped) == (588, 12)
    assert_allclose(model.coef, expected.coef, atol=1e-7)
    assert_allclose(model.predict_proba(GAPS), expected.predict_proba(prepared(GAPS, KNOWN.age.mean())), atol=1e-7)
    assert_allclose(
        fastlogit.effects(model, KNOWN)["effect"],
        fastlogit.effects(expected, prepared(KNOWN, KNOWN.age.mean()))["effect"],
        atol=1e-8,
    )
    assert "indicated, in age, site" in str(model.summary())
    scores = fastlogit.evaluate(model, GAPS, "died")
    assert (scores.n_rows, scores.dropped) == (588, 12)


def test_the_mean_is_weighted_as_copies_would_be():
    counts = np.arange(len(KNOWN)) % 4
    copies = KNOWN.loc[KNOWN.index.repeat(counts)]
    model = fastlogit.fit(KNOWN, "died", missing="indicate", sample_weight=counts)
    assert_allclose(model.coef, fastlogit.fit(copies, "died", missing="indicate").coef, atol=1e-7)


def test_in_a_formula_from_any_source(tmp_path):
    expected = fastlogit.fit(prepared(KNOWN, KNOWN.age.mean()), "died ~ ns(age, 3) + gap + site * sex")
    for number in range(3):
        GAPS.sort_values(["age", "site"])[200 * number : 200 * (number + 1)].to_csv(
            tmp_path / f"{number}.csv", index=False
        )
    for X in (
        GAPS,
        fastlogit.scan(tmp_path),
        dd.from_pandas(GAPS.sort_values("site", ignore_index=True), npartitions=8),
    ):
        model = fastlogit.fit(X, "died ~ ns(age, 3) + site * sex", missing="indicate")
        assert_allclose(model.coef, expected.coef, atol=1e-6)


@pytest.mark.parametrize("column", ["income", "sex"])
def test_a_value_that_was_never_missing_in_training_is_not_made_up(column):
    model = fastlogit.fit(GAPS, "died", missing="indicate")
    rows = KNOWN.assign(**{column: KNOWN[column].where(np.arange(len(KNOWN)) != 2)})
    for call in (
        lambda: model.predict_proba(rows),
        lambda: fastlogit.evaluate(model, rows, "died"),
        lambda: fastlogit.effects(model, rows),
        lambda: fastlogit.diagnose(model, rows, "died"),
    ):
        with pytest.raises(ValueError, match=f"^{column} has 1 missing"):
            call()
    expected = model.decision_function(KNOWN)
    expected[2] = np.nan
    assert_allclose(model.decision_function(rows, missing="nan"), expected)


def test_a_level_called_missing_stays_apart():
    model = fastlogit.fit(GAPS[["site", "died"]].replace("g", "missing"), "died", missing="indicate")
    assert model.terms[-2:] == ("site[missing]", "site[(missing)]")


def test_an_array():
    X, y = KNOWN[["income", "age"]].to_numpy(), KNOWN.died.to_numpy()
    model, expected = (
        fastlogit.fit(X, y, missing="indicate"),
        fastlogit.fit(KNOWN[["income", "age"]], y, missing="indicate"),
    )
    assert model.terms == ("x0", "x1", "x1[missing]")
    assert_allclose(model.predict_interval(X), expected.predict_interval(KNOWN))
    assert_allclose(fastlogit.effects(model, X)["stderr"], fastlogit.effects(expected, KNOWN)["stderr"])
    assert fastlogit.cross_validate(X, y, folds=3, missing="indicate").n_rows == len(X)


def test_folds_score_every_row():
    scores = fastlogit.cross_validate(GAPS, "died", folds=3, missing="indicate")
    assert_allclose(
        scores.log_loss, fastlogit.cross_validate(prepared(KNOWN, KNOWN.age.mean()), "died", folds=3).log_loss
    )


@pytest.mark.parametrize(
    "X, options, message",
    [
        (KNOWN.assign(age=np.nan), {}, "'age' has no value"),
        (KNOWN.assign(site=None), {}, "'site' has no value"),
        (KNOWN.assign(income=np.inf), {}, "^income has 588 infinite values; replace"),
        (KNOWN.assign(**{"age[missing]": 1}), {}, "needs the name 'age\\[missing\\]'"),
        (KNOWN, {"sample_weight": "age"}, "^sample_weight \\(column 'age'\\) has 8. missing \\(NaN\\) values; "),
        (scipy.sparse.eye_array(588), {}, "needs a table or a dense array"),
    ],
)
def test_what_cannot_be_indicated(X, options, message):
    with pytest.raises(ValueError, match=message):
        fastlogit.fit(X, KNOWN.died.to_numpy(), missing="indicate", **options)


def test_a_reference_moves_to_the_front():
    expected = fastlogit.fit(FULL.assign(site=pd.Categorical(FULL.site, [*"dabcefg"])), "died")
    model = fastlogit.fit(FULL, "died", reference={"site": "d"})
    assert model.terms == expected.terms and "site = 'd'" in str(model.summary())
    assert_array_equal(model.coef, expected.coef)
    assert "site[a]" in fastlogit.fit(GAPS, "died", missing="indicate", reference={"site": "missing"}).terms


@pytest.mark.parametrize(
    "reference, message",
    [
        ({"site": "z"}, "'z', which no row of column 'site' has; its levels are 'a'"),
        (
            {"age": 40},
            "'age', which is neither the outcome nor a factor in the model; those are 'site', 'sex'.*C\\(\\)",
        ),
        ({"place": "a"}, "'place', which is neither"),
    ],
)
def test_a_reference_that_is_not_there(reference, message):
    with pytest.raises(ValueError, match=message):
        fastlogit.fit(FULL, "died", reference=reference)


def test_knots_do_not_pile_up_on_the_mean():
    mostly = FULL.assign(age=FULL.age.mask(FULL.index % 3 > 0))
    model, known = (fastlogit.fit(mostly, "died ~ ns(age, 6)", missing=how) for how in ("indicate", "drop"))
    assert_allclose(model.predict_proba(FULL), known.predict_proba(FULL), atol=1e-7)


def test_a_column_cannot_be_filled_in_two_ways():
    with pytest.raises(ValueError, match="cannot fill column 'age' both as a factor and as numbers"):
        fastlogit.fit(GAPS.assign(age=GAPS.age // 20), "died ~ C(age) + sex:age", missing="indicate")
