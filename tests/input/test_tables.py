import datetime
from decimal import Decimal

import naive
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastlogit

X, Y = naive.simulate(300, 3)
FRAME = pd.DataFrame({"home": np.resize(["rent", "own", "free"], 300), "age": X[:, 0], "urban": X[:, 1] > 0})
MATRIX = np.c_[FRAME.home == "own", FRAME.home == "rent", FRAME.age, FRAME.urban]
LIBRARIES = [
    lambda frame: frame,
    lambda frame: frame.convert_dtypes(),
    lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    lambda frame: frame.astype(object),
    pl.from_pandas,
    pa.Table.from_pandas,
    lambda frame: pa.concat_tables([pa.Table.from_pandas(frame[:7]), pa.Table.from_pandas(frame[7:])]),
]


@pytest.mark.parametrize("convert", LIBRARIES)
def test_every_library_gives_the_model_of_the_indicators(convert, backend):
    table = convert(FRAME.assign(y=np.where(Y, "yes", "no"), w=1 + Y))
    model = fastlogit.fit(table, "y", sample_weight="w", backend=backend)
    assert (model.terms, model.classes) == (("home[own]", "home[rent]", "age", "urban"), ("no", "yes"))
    assert_allclose([model.table()["coef"], model.table()["stderr"]], naive.newton(MATRIX, Y, 1.0 + Y), rtol=1e-6)
    assert_allclose(model.decision_function(table), MATRIX @ model.coef + model.intercept)


@pytest.mark.parametrize("convert", LIBRARIES)
def test_missing_values(convert):
    holes = FRAME.assign(y=Y).convert_dtypes()
    holes.loc[0, "home"] = holes.loc[[1, 2], "age"] = holes.loc[3, "urban"] = holes.loc[4, "y"] = None
    with pytest.raises(ValueError, match=r"'y'\) has 1 missing.*home has 1 missing.*age has 2 missing.*urban has 1"):
        fastlogit.fit(convert(holes), "y")
    model = fastlogit.fit(convert(holes), "y", missing="drop")
    assert_allclose(naive.coefficients(model), naive.newton(MATRIX[5:], Y[5:])[0], rtol=1e-6)
    assert repr(model.classes) == "(0, 1)"
    with pytest.raises(ValueError, match="home has 1 missing"):
        model.predict(convert(holes))
    assert list(np.flatnonzero(np.isnan(model.decision_function(convert(holes), missing="nan")))) == [0, 1, 2, 3]


def test_category_order_decides_reference_and_event():
    order = ["unused", "rent", "own", "free"]
    frame = FRAME.assign(home=pd.Categorical(FRAME.home, order), y=pd.Categorical.from_codes(Y, ["well", "ill"]))
    enums = pl.from_pandas(frame).with_columns(
        pl.col("home").cast(pl.String).cast(pl.Enum(order)), pl.col("y").cast(pl.String).cast(pl.Enum(["well", "ill"]))
    )
    for table in (frame, pa.Table.from_pandas(frame), enums):
        model = fastlogit.fit(table, "y")
        assert (model.terms[:2], model.classes) == (("home[own]", "home[free]"), ("well", "ill"))


@pytest.mark.parametrize("kind", [pd.Categorical, pd.CategoricalIndex])
def test_bare_categories_decide_the_event(kind):
    assert fastlogit.fit(X, kind(np.where(Y, "ill", "well"), ["well", "ill"])).classes == ("well", "ill")


def test_under_a_penalty_every_level_has_a_term_and_unseen_levels_count_zero():
    model = fastlogit.fit(FRAME, Y, alpha=0.01)
    assert_allclose(model.coef, naive.newton(np.c_[FRAME.home == "free", MATRIX], Y, alpha=0.01)[0][1:], atol=1e-8)
    with pytest.warns(fastlogit.FitWarning, match="'home' has 'boat' in 300 rows"):
        eta = model.decision_function(FRAME.assign(home="boat"))
    assert_allclose(eta, model.intercept + MATRIX[:, 2:] @ model.coef[3:])


def test_scoring_goes_by_name_and_by_value():
    model = fastlogit.fit(FRAME.assign(y=Y, exposure=X[:, 2]), "y", offset="exposure")
    other = FRAME.assign(
        exposure=X[:, 2], when=pd.Timestamp(0), home=pd.Categorical(FRAME.home, ["own", "x", "free", "rent"])
    )
    assert_allclose(model.decision_function(other.iloc[:, ::-1]), MATRIX @ model.coef + model.intercept + X[:, 2])
    with pytest.raises(ValueError, match="offset.*exposure"):
        model.predict(FRAME)
    with pytest.raises(ValueError, match="lacks.*'age'"):
        model.predict(other.drop(columns="age"))
    with pytest.raises(ValueError, match="'age' must be numeric"):
        model.predict(other.assign(age="old"))
    with pytest.raises(ValueError, match="must be a table"):
        model.predict(MATRIX, offset=X[:, 2])
    assert model.predict(other[:0]).shape == (0,)


def test_an_unseen_level():
    model, new = fastlogit.fit(FRAME, Y), FRAME[:3].assign(home=["Own", "own", "Own"])
    with pytest.raises(ValueError, match="'home' has 'Own' in 2 rows"):
        model.predict(new)
    assert list(np.isnan(model.predict_proba(new, unseen="nan")[:, 1])) == [True, False, True]
    assert list(pd.isna(model.predict(new, unseen="nan"))) == [True, False, True]


def test_a_few_numbers_and_a_word_are_categories():
    assert fastlogit.fit(pd.DataFrame({"kids": ["1", "2", "3+"] * 100}), Y).terms == ("kids[2]", "kids[3+]")


def test_levels_that_are_not_text(tmp_path):
    frame = pd.DataFrame({"grade": pd.Categorical(np.resize([3, 10, 2], 300)), "band": pd.cut(X[:, 0], [-9, 0, 9])})
    model = fastlogit.fit(frame, Y)
    model.save(tmp_path / "model.json")
    assert model.terms == ("grade[3]", "grade[10]", "band[(0, 9]]")
    assert_allclose(fastlogit.load(tmp_path / "model.json").odds(frame.astype({"grade": float})), model.odds(frame))


def test_a_missing_level_given_as_a_number_is_not_the_reference():
    model = fastlogit.fit(pd.DataFrame({"grade": pd.Categorical([1, 2] * 150)}), Y)
    with pytest.raises(ValueError, match="grade has 1 missing"):
        model.predict(pd.DataFrame({"grade": [1, np.nan]}))


def test_an_arrays_model_reads_a_table_by_its_own_names():
    model = fastlogit.fit(X, Y)
    assert_allclose(model.odds(pd.DataFrame(X, columns=model.terms).iloc[:, ::-1]), model.odds(X))


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(X),
        pd.DataFrame(X, copy=False),
        pd.DataFrame(X).map(Decimal),
        pd.DataFrame(X).astype("Sparse[float]"),
    ],
)
def test_frames_of_numbers(frame, backend):
    model = fastlogit.fit(frame, pd.Series(Y), backend=backend)
    assert model.terms == ("0", "1", "2")
    assert_allclose(model.decision_function(X), naive.with_ones(X) @ naive.newton(X, Y)[0], atol=1e-8)


@pytest.mark.parametrize(
    "table, message",
    [
        (FRAME.assign(when=pd.date_range("2020", periods=300)), "'when' holds dates"),
        (FRAME.assign(when=datetime.date(2020, 1, 1)), "'when' holds dates"),
        (pl.from_pandas(FRAME.assign(when=pd.Timedelta(1))), "'when' holds dates"),
        (FRAME.assign(key=[f"k{row}" for row in range(300)]), "'key'.*like an id"),
        (FRAME.assign(pay=["unknown", *map(str, np.arange(299) % 99)]), "'pay' looks numeric except for 'unknown'"),
        (FRAME.assign(pay=["?", *[1.5] * 299]), r"'pay' mixes.*'\?'"),
        (FRAME.assign(tags=[[1]] * 300), "'tags' holds lists"),
        (pl.DataFrame({"key": [b"\xff"] * 300}), "'key' has the type Binary"),
        (FRAME.assign(wave=1j), "'wave'"),
        (FRAME.assign(blank=None), "blank has 300 missing"),
        (FRAME.assign(age=np.inf), "age has 300 infinite"),
        (FRAME.assign(**{"home[own]": 1}), "same term"),
        (FRAME[["age", "age"]], "duplicate.*'age'"),
        (pa.table([X[:, 0], X[:, 1]], ["age", "age"]), "duplicate.*age"),
        (pa.table({"g": pa.array(["a", "b", None] * 100).dictionary_encode("encode")}), "g has 100 missing"),
        (FRAME.assign(Intercept=1), "named 'Intercept'"),
        (FRAME.age, "not a Series"),
        (FRAME[::-1], "index"),
        (pl.from_pandas(FRAME).lazy(), "collect"),
    ],
)
def test_bad_tables_are_named(table, message):
    with pytest.raises(ValueError, match=message):
        fastlogit.fit(table, pd.Series(Y))
