import json
import pickle

import naive
import numpy as np
import pandas as pd
import penalised
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import sparse
from scipy.special import expit
from sklearn.model_selection import StratifiedKFold

import fastlogit
from fastlogit import CollinearityWarning, FitWarning, SeparationWarning
from fastlogit._cli import main

X, Y = naive.simulate(240, 5)
X *= [1, 2, 0.5, 1, 3]
FACTORS = np.array([0, 1, 2.5, 0, 0.3])
WEIGHT, OFFSET = 1.0 + np.arange(240) % 3, np.sin(np.arange(240)) / 2
CITY, KIND = np.resize(["Bergen", "Oslo", "Rome"], 240), np.resize([*"uuvvvuv"], 240)
TABLE = pd.DataFrame({"a": X[:, 0], "city": CITY, "b": X[:, 1], "kind": KIND})
RARE = 1.0 * (Y == 1) * (np.arange(240) % 10 == 0)  # every row that has it is an event


def columns_for(model, table=TABLE):
    return pd.get_dummies(table, prefix_sep="[").rename(columns=lambda name: name + "]" * ("[" in name))[
        list(model.terms)
    ]


@pytest.mark.parametrize("l1_ratio", [0, 0.4, 1])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("factors", [FACTORS, FACTORS + 0.5, [0, 0, 0, 0, 2]])
def test_equals_the_oracle(l1_ratio, standardize, factors, backend):
    options = {"alpha": 0.03, "l1_ratio": l1_ratio, "standardize": standardize, "backend": backend}
    model = fastlogit.fit(X, Y, penalty_factor=factors, sample_weight=WEIGHT, offset=OFFSET, **options)
    scale = penalised.deviations(X, WEIGHT) if standardize else 1.0
    expected = penalised.solve(X, Y, 0.03, l1_ratio, factors, WEIGHT, OFFSET, scale)
    assert_allclose(naive.coefficients(model), expected, atol=1e-7)
    assert_array_equal(model.coef == 0, expected[1:] == 0)


@pytest.mark.parametrize("options", [{}, {"tol": 0, "max_epochs": 3000}, {"fit_intercept": False}])
def test_gradient_descent(options):
    model = fastlogit.fit(X, Y, alpha=0.03, l1_ratio=0.5, penalty_factor=FACTORS, solver="gd", **options)
    expected = penalised.solve(X, Y, 0.03, 0.5, FACTORS, intercept=options.get("fit_intercept", True))
    assert_allclose(naive.coefficients(model), expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore::fastlogit.SeparationWarning")
@pytest.mark.parametrize("kind", ["sparse", "frame", "file", "dask"])
def test_every_kind_of_x(kind, tmp_path):
    cells, y = np.c_[X[:, :3], RARE, 2000 + X[:, 4]], Y  # a sparse matrix's last column moves to the dense block
    frame = pd.DataFrame(cells).add_prefix("x")
    if kind == "file":
        frame.assign(y=Y).to_csv(tmp_path / "rows.csv", index=False)
        given, y = fastlogit.scan(tmp_path / "rows.csv"), "y"
    elif kind == "dask":
        array = pytest.importorskip("dask.array")
        given, y = array.from_array(cells, (100, 5)), array.from_array(Y, 100)
    else:
        given = sparse.csr_array(cells) if kind == "sparse" else frame
    options = {"alpha": 0.02, "l1_ratio": 0.5, "penalty_factor": {"x1": 3, "x3": 0, "x4": 0}}
    model, expected = fastlogit.fit(given, y, **options), fastlogit.fit(cells, Y, **options)
    assert model.separated == expected.separated == ("x3",)
    assert_allclose(naive.coefficients(model), naive.coefficients(expected), rtol=1e-6)


@pytest.mark.parametrize(
    "given",
    [
        {"city": 0, "b": 2},
        {"city": 5, "city[Bergen]": 0, "city[Oslo]": 0, "city[Rome]": 0, "b": 2},
        pd.Series({"b": 2, "city": 0}),
        [1, 0, 2, 1],  # for each column
        pd.Series([1, 0, 2, 1]),
        [1, 0, 0, 0, 2, 1, 1],  # for each level
        [1, 0, 0, 2, 1, 1],  # for each of the model's terms
    ],
)
def test_a_factor_with_no_penalty_has_a_reference_level(given):
    model = fastlogit.fit(TABLE, Y, alpha=0.02, penalty_factor=given)
    assert model.terms == ("a", "city[Oslo]", "city[Rome]", "b", "kind[u]", "kind[v]")
    expected = penalised.solve(columns_for(model), Y, 0.02, 0, [1, 0, 0, 2, 1, 1])
    assert_allclose(naive.coefficients(model), expected, atol=1e-7)
    summary = str(model.summary())
    assert "city[Oslo] = 0, city[Rome] = 0, b = 2; 1 for the rest" in summary and "city = 'Bergen'" in summary


@pytest.mark.parametrize("given", [{"city": 0, "kind": 0}, [1, 0, 0, 0, 1, 0]])
def test_with_no_intercept_the_first_unpenalised_factor_keeps_every_level(given):
    model = fastlogit.fit(TABLE, Y, alpha=0.02, penalty_factor=given, fit_intercept=False)
    assert model.terms == ("a", "city[Bergen]", "city[Oslo]", "city[Rome]", "b", "kind[v]")
    expected = penalised.solve(columns_for(model), Y, 0.02, 0, [1, 0, 0, 0, 1, 0], intercept=False)
    assert_allclose(naive.coefficients(model), expected, atol=1e-7)


def test_one_level_can_go_unpenalised():
    model = fastlogit.fit(TABLE, Y, alpha=0.02, penalty_factor={"city[Oslo]": 0, "city": 2})
    expected = penalised.solve(columns_for(model), Y, 0.02, 0, [1, 2, 0, 2, 1, 1, 1])
    assert_allclose(naive.coefficients(model), expected, atol=1e-7)


def test_all_zeros_is_a_fit_with_no_penalty():
    model, plain = fastlogit.fit(TABLE, Y, alpha=0.5, penalty_factor=[0] * 4), fastlogit.fit(TABLE, Y)
    assert_equal(model.table(), plain.table())
    assert str(model.summary()) == str(plain.summary())
    scores = fastlogit.cross_validate(TABLE, Y, folds=3, alpha=0.5, penalty_factor=[0] * 4)
    assert_allclose(scores.log_loss, fastlogit.cross_validate(TABLE, Y, folds=3).log_loss)
    with pytest.raises(ValueError, match="0 for every term"):
        fastlogit.fit_path(TABLE, Y, penalty_factor=[0] * 4)


@pytest.mark.parametrize(
    "given, message",
    [
        ({"town": 0}, "names 'town', which is no predictor.*'city'"),
        ({"city[Paris]": 0}, "names 'city\\[Paris\\]'"),
        ([1, 1], "has 2 values.*7 terms.*4 predictors"),
        ([1, 1, 1, 1, 1, 1], "has 6 values"),
        ([1, 0, 0, 1, 1, 0], "has 6 values"),  # either factor could be the one with a reference level
        ([1, -1, 1, 1], "at least 0 at position 1, not -1"),
        ({"a": np.nan}, "for 'a', not nan"),
        ({"a": np.inf}, "finite"),
        ({"a": "1"}, "not '1'"),
        ({"a": [1, 2]}, "must be"),
        (pd.Series([1, 2], ["a", "a"]), "'a' more than once"),
        (2.0, "must be a list"),
        ("city", "must be a list"),
        (np.ones((4, 1)), "must be a list"),
    ],
)
def test_bad_factors(given, message):
    with pytest.raises(ValueError, match=f"penalty_factor.*{message}"):
        fastlogit.fit(TABLE, Y, alpha=0.1, penalty_factor=given)


def test_factors_need_a_penalty_and_room():
    with pytest.raises(ValueError, match="needs alpha above 0"):
        fastlogit.fit(X, Y, penalty_factor=FACTORS)
    with pytest.raises(ValueError, match="is 0 for 8,999 terms"):
        fastlogit.fit(sparse.eye(240, 9000), Y, alpha=0.1, penalty_factor=np.arange(9000) == 0)


@pytest.mark.parametrize("solver", ["auto", "gd"])
def test_only_unpenalised_terms_are_aliased(solver):
    cells = np.c_[X[:, :2], 2 * X[:, 0], X[:, 1]]
    with pytest.warns(CollinearityWarning, match="left out x2, which"):
        model = fastlogit.fit(cells, Y, alpha=0.05, penalty_factor=[0, 1, 0, 1], solver=solver)
    expected = penalised.solve(cells[:, [0, 1, 3]], Y, 0.05, 0, [0, 1, 1])
    assert model.aliased == ("x2",)
    assert_allclose(naive.coefficients(model), np.insert(expected, 3, 0), atol=1e-3 if solver == "gd" else 1e-7)


@pytest.mark.parametrize("solver", ["auto", "gd"])
@pytest.mark.parametrize("factors", [[1, 2, 0, 1, 1, 0], [0, 0, 0, 0, 1, 0]])
def test_separated_rows_leave_and_the_rest_are_fitted_under_the_whole_penalty(solver, factors):
    cells, tied = np.c_[X, RARE], RARE == 0
    with pytest.warns(SeparationWarning, match="x5 > 0 has.*penalty_factor is 0"):
        model = fastlogit.fit(
            cells, Y, alpha=0.02, l1_ratio=0.5, penalty_factor=factors, standardize=True, solver=solver
        )
    expected = penalised.solve(X[tied], Y[tied], 0.02, 0.5, factors[:5], scale=X.std(axis=0), total=240)
    assert model.separated == ("x5",)
    assert_allclose(naive.coefficients(model), np.r_[expected, np.inf], atol=1e-3 if solver == "gd" else 1e-7)
    chance = model.predict_proba(cells)[:, 1]
    assert_allclose(chance, np.where(tied, expit(naive.with_ones(X) @ expected), 1), atol=1e-3)
    assert_allclose(model.loglik, np.log(np.where(Y, chance, 1 - chance)).sum())
    sizes = expected[1:] * X.std(axis=0)
    assert_allclose(
        model.loss_history[-1], -model.loglik / 240 + 0.01 * (abs(sizes) + sizes**2 / 2) @ factors[:5], 1e-4
    )


def test_the_findings_are_those_of_the_unpenalised_terms_alone():
    table = TABLE.assign(city=np.where(RARE, "Alta", CITY), kind=np.where(RARE, "pure", KIND), twice=2 * X[:, 0])
    spared = ["a", "city", "twice"]
    with pytest.warns(FitWarning) as theirs:
        alone = fastlogit.fit(table[spared], Y)
    with pytest.warns(FitWarning) as ours:
        model = fastlogit.fit(table, Y, alpha=0.02, penalty_factor=dict.fromkeys(spared, 0))
    assert (model.aliased, model.separated, model.undetermined) == (alone.aliased, alone.separated, alone.undetermined)
    assert "Intercept" in model.separated
    for one, other in zip(ours, theirs, strict=True):
        assert one.category is other.category and str(one.message).startswith(str(other.message))
    tied = RARE == 0
    cells = columns_for(model, table).drop(columns=["city[Bergen]", "kind[pure]", "twice"])[tied]
    expected = penalised.solve(cells, Y[tied], 0.02, 0, [0, 0, 0, 1, 1, 1], total=240)
    assert_allclose(model.decision_function(table[tied]), naive.with_ones(cells) @ expected, atol=1e-7)


def test_one_unpenalised_level_can_separate():
    table = TABLE.assign(city=np.where(RARE, "Turin", CITY))
    with pytest.warns(SeparationWarning, match=r"city\[Turin\] > 0 has"):
        assert fastlogit.fit(table, Y, alpha=0.1, penalty_factor={"city[Turin]": 0}).separated == ("city[Turin]",)


@pytest.mark.parametrize("solver", ["auto", "gd"])
def test_complete_separation_leaves_the_penalised_terms_at_zero(solver):
    cells, options = np.c_[X, Y + X[:, 0] / 100], {"penalty_factor": {"x5": 0}, "solver": solver}
    with pytest.warns(SeparationWarning):
        models = (
            fastlogit.fit(cells, Y, alpha=0.1, **options),
            *fastlogit.fit_path(cells, Y, alphas=2, **options).models,
        )
    for model in models:
        assert_array_equal(model.coef, [0, 0, 0, 0, 0, np.inf])
        assert_array_equal(model.predict(cells), Y)
        assert model.converged and model.loglik == 0


def test_a_missing_value_in_a_separated_row_is_found():
    cells = np.c_[X, RARE]
    cells[RARE.argmax(), 1] = np.nan
    with pytest.raises(ValueError, match="x1"):
        fastlogit.fit(cells, Y, alpha=0.1, penalty_factor={"x5": 0})


def test_a_new_level_counts_as_zero_only_under_a_penalty():
    model = fastlogit.fit(TABLE, Y, alpha=0.1, penalty_factor={"city": 0, "kind[u]": 0})
    with pytest.warns(FitWarning, match="contributes zero"):
        assert np.isfinite(model.decision_function(TABLE.assign(kind="new"))).all()
    with pytest.raises(ValueError, match="'Paris'"):
        model.predict(TABLE.assign(city="Paris"))


@pytest.mark.filterwarnings("ignore:levels not seen")
@pytest.mark.filterwarnings("ignore::fastlogit.SeparationWarning")
@pytest.mark.parametrize("rare", ["A reference", "z later level"])
def test_a_fold_equals_a_fit_to_its_own_rows(rare):
    table, options = TABLE.copy(), {"alpha": 0.02, "standardize": True, "penalty_factor": {"city": 0, "b": 3}}
    table.loc[0, "city"], table.loc[1, "kind"] = rare, "once"
    expected = []
    for train, test in StratifiedKFold(4, shuffle=True, random_state=1).split(X, Y):
        model, test = fastlogit.fit(table.iloc[train], Y[train], **options), test[test != 0]
        expected.append(fastlogit.evaluate(model, table.iloc[test], Y[test]).log_loss)
    with pytest.warns(FitWarning, match="1 row.*went unscored"), pytest.warns(FitWarning, match="1 row.*as zero"):
        scores = fastlogit.cross_validate(table, Y, folds=4, **options)
    assert_allclose(scores.log_loss, expected, rtol=1e-6)
    assert scores.dropped == 1


@pytest.mark.parametrize("options", [{}, {"l1_ratio": 0.5, "standardize": True, "offset": OFFSET}])
def test_a_path_starts_where_the_first_penalised_term_enters(options):
    path = fastlogit.fit_path(X, Y, alphas=6, penalty_factor=FACTORS, **options)
    l1_ratio, scale = options.get("l1_ratio", 1), X.std(axis=0) if options else 1.0
    assert_array_equal(path.coefs[0] == 0, FACTORS > 0)
    weaker = fastlogit.fit_path(X, Y, alphas=[path.alphas[0] * 0.9999], penalty_factor=FACTORS, **options)
    assert np.count_nonzero(weaker.coefs[0, FACTORS > 0]) == 1
    for alpha, model in zip(path.alphas, path.models, strict=True):
        expected = penalised.solve(X, Y, alpha, l1_ratio, FACTORS, None, options.get("offset", 0), scale)
        assert_allclose(naive.coefficients(model), expected, atol=1e-7)


@pytest.mark.filterwarnings("ignore::fastlogit.SeparationWarning")
def test_the_first_zeros_are_exact_whatever_the_units():
    for seed in range(40):
        cells, y = naive.simulate(30, 8, seed)
        cells *= 10.0 ** np.random.default_rng(seed).integers(-2, 3, 8)
        assert not fastlogit.fit_path(cells, y, alphas=1, penalty_factor=np.arange(8) // 4).coefs[0, 4:].any()


def test_a_path_warns_once():
    with pytest.warns(FitWarning) as caught:
        path = fastlogit.fit_path(np.c_[X, RARE, RARE], Y, alphas=5, penalty_factor={"x5": 0, "x6": 0})
    assert [one.category for one in caught] == [CollinearityWarning, SeparationWarning]
    assert not path.coefs[0, :5].any() and path.coefs[1, :5].any()
    assert all(model.separated == ("x5",) and "Separation" in str(model.summary()) for model in path.models)


def test_the_model_file(tmp_path):
    table, file = TABLE.assign(rare=RARE, twice=2 * RARE), tmp_path / "model.json"
    with pytest.warns(FitWarning):
        model = fastlogit.fit(table, Y, alpha=0.1, penalty_factor={"city": 0, "rare": 0, "twice": 0, "b": 0.1})
    model.save(file)
    for again in (fastlogit.load(file), pickle.loads(pickle.dumps(model))):
        assert again._fitted.record == model._fitted.record and str(again.summary()) == str(model.summary())
        assert_array_equal(again.decision_function(table), model.decision_function(table))
    content = json.loads(file.read_text())
    for change in ([1], [1] * 8, [0] * 8, [-1] + [0] * 7, ["inf"] + [0] * 7, "none"):
        file.write_text(json.dumps({**content, "fit": {**content["fit"], "penalty_factor": change}}))
        with pytest.raises(ValueError, match="is damaged"):
            fastlogit.load(file)


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TABLE.rename(columns={"b": "b=1"}).assign(y=Y).to_csv("rows.csv", index=False)
    fit = "fit rows.csv --target y -o model.json --penalty-factor city=0 --penalty-factor"
    main(f"{fit} b=1=2.5 --alpha 0.1".split())
    expected = fastlogit.fit(TABLE, Y, alpha=0.1, penalty_factor={"city": 0, "b": 2.5})
    assert_allclose(fastlogit.load("model.json").coef, expected.coef)
    TABLE.rename(columns={"b": "b=1"}).assign(city="Paris").to_csv("new.csv", index=False)
    for command, message in {
        f"{fit} a=2": "--penalty-factor multiplies a penalty, so it needs --alpha",
        f"{fit} a --alpha 1": "NAME=VALUE",
        f"{fit} a=much --alpha 1": "--penalty-factor",
        f"{fit} city=1 --alpha 1": "more than once",
        f"{fit} c=1 --alpha 1": "--penalty-factor names 'c'",
        "predict model.json new.csv": "'Paris'",
    }.items():
        capsys.readouterr()
        with pytest.raises(SystemExit):
            main(command.split())
        printed = capsys.readouterr()
        assert message in printed.err and not printed.out
