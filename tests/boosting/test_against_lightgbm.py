"""LightGBM, on the same codes, grows the same trees and reports the same metrics.

Both estimate a bin's rows from its hessian. Where a feature has missing values, LightGBM gives what that rounding
leaves over to one bin. So where hessians differ between rows, a test has no such feature or no least rows.
"""

import numpy as np
import pytest

import coltile as ct
from tests.support.boosting import CATEGORICAL, FEATURES, binned, code_matrix, rows

lgb = pytest.importorskip("lightgbm")

TABLE, HELD_OUT = rows(), rows(1000, seed=1)
EXACT = {"verbosity": -1, "num_threads": 1, "deterministic": True, "force_col_wise": True, "min_data_in_bin": 1}
EXACT |= {"feature_pre_filter": False, "enable_bundle": False}
LABELS = {
    "regression": "real",
    "huber": "real",
    "regression_l1": "real",
    "quantile": "real",
    "poisson": "count",
    "gamma": "positive",
    "tweedie": "count",
    "binary": "yes",
    "cross_entropy": "chance",
    "multiclass": "class",
    "lambdarank": "class",
}


@pytest.fixture(scope="module")
def ds():
    return binned(TABLE)


@pytest.fixture(scope="module")
def complete():
    return binned(TABLE.set_column(2, "holes", TABLE["holes"].fill_null(3)))


def their_rows(ds, table, label, weight=None, offset=None, group=None, reference=None):
    column = lambda name: name and table[name].to_numpy().astype(np.float64)  # noqa: E731
    return lgb.Dataset(
        code_matrix(ds),
        column(label),
        weight=column(weight),
        init_score=column(offset),
        group=group and np.unique(column(group), return_counts=True)[1],
        categorical_feature=[FEATURES.index(name) for name in CATEGORICAL],
        params=EXACT,
        reference=reference,
    )


def margins_of_both(ds, params, rounds=8, table=TABLE, **roles):
    label = LABELS[params.get("objective", "regression")]
    ours = ct.train(params, ds, label=label, num_boost_round=rounds, **roles).predict(ds, margin=True)
    booster = lgb.train(params | EXACT, their_rows(ds, table, label, **roles), rounds)
    theirs = booster.predict(code_matrix(ds), raw_score=True)
    assert len(np.unique(theirs)) > 3
    return ours, theirs + (table[roles["offset"]].to_numpy() if "offset" in roles else 0)


@pytest.mark.parametrize("roles", [{}, {"weight": "weight"}, {"offset": "start"}], ids=str)
@pytest.mark.parametrize(
    "objective", ["regression", "huber", "poisson", "gamma", "tweedie", "binary", "cross_entropy"]
)
def test_each_smooth_objective(ds, objective, roles):
    params = {"objective": objective, "min_data_in_leaf": 0, "min_sum_hessian_in_leaf": 10.5}
    np.testing.assert_allclose(*margins_of_both(ds, params, **roles), atol=1e-6)


@pytest.mark.parametrize("roles", [{}, {"weight": "weight"}], ids=str)
def test_classes(ds, roles):
    params = {"objective": "multiclass", "num_class": 4, "num_leaves": 5}
    np.testing.assert_allclose(*margins_of_both(ds, params, 4, **roles), atol=1e-6)


@pytest.mark.parametrize(
    "params", [{"objective": "regression_l1"}, {"objective": "quantile", "alpha": 0.8}], ids=["l1", "quantile"]
)
def test_leaves_that_are_quantiles(ds, params):
    np.testing.assert_allclose(*margins_of_both(ds, params | {"num_leaves": 6}, 3), atol=1e-5)


@pytest.mark.parametrize("params", [{}, {"lambdarank_norm": False, "lambdarank_truncation_level": 5}], ids=str)
def test_ranking(ds, params):
    """The offset breaks ties, which LightGBM ranks by row. It also reads its sigmoid from a table."""
    params = params | {"objective": "lambdarank", "num_leaves": 6}
    np.testing.assert_allclose(*margins_of_both(ds, params, 2, group="query", offset="start"), atol=1e-4)


@pytest.mark.parametrize("objective", ["regression", "binary"])
@pytest.mark.parametrize(
    "params",
    [
        {"num_leaves": 100, "min_data_in_leaf": 15},
        {"max_depth": 3},
        {"max_depth": 5, "num_leaves": 12, "learning_rate": 0.5},
        {"lambda_l1": 2.0, "lambda_l2": 7.0},
        {"min_gain_to_split": 15.0},
        {"max_delta_step": 1.5, "num_leaves": 6},
        {"min_sum_hessian_in_leaf": 40.5},
        {"min_data_in_leaf": 200},
        {"boost_from_average": False},
        {"max_cat_to_onehot": 20},
        {"max_cat_to_onehot": 1, "min_data_per_group": 20, "cat_l2": 1.0, "cat_smooth": 25.0},
        {"max_cat_threshold": 2},
        {"monotone_constraints": [1, -1, 1, 0, 0, 0], "num_leaves": 8},
        {"interaction_constraints": [[0, 1], [2, 3, 4], [1, 5]]},
    ],
    ids=str,
)
def test_each_option(ds, complete, objective, params):
    ds = ds if objective == "regression" else complete
    np.testing.assert_allclose(*margins_of_both(ds, params | {"objective": objective}, 5), atol=1e-6)


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "binary", "is_unbalance": True},
        {"objective": "binary", "scale_pos_weight": 3.0},
        {"objective": "binary", "sigmoid": 0.5},
        {"objective": "huber", "alpha": 2.0},
        {"objective": "poisson", "poisson_max_delta_step": 0.2},
        {"objective": "tweedie", "tweedie_variance_power": 1.2},
    ],
    ids=str,
)
def test_the_options_of_objectives(complete, params):
    np.testing.assert_allclose(*margins_of_both(complete, params, 5), atol=1e-6)


@pytest.mark.parametrize("weight", [None, "weight"])
@pytest.mark.parametrize(
    ("objective", "metrics"),
    [
        ("regression", "l2 rmse l1 mape huber quantile"),
        ("poisson", "poisson tweedie"),
        ("gamma", "gamma"),
        ("binary", "binary_logloss binary_error auc average_precision"),
        ("cross_entropy", "cross_entropy"),
        ("multiclass", "multi_logloss multi_error"),
    ],
)
def test_metrics(ds, objective, metrics, weight):
    """LightGBM measures our own margins, which it is given as offsets."""
    params = {"objective": objective, "metric": metrics.split()} | (
        {"num_class": 4} if "multi" in objective else {}
    )
    label, held_out, ours = LABELS[objective], binned(HELD_OUT, bins=ds.bins), {}
    model = ct.train(params, ds, label=label, weight=weight, evals=[held_out], num_boost_round=3, evals_result=ours)
    scored = their_rows(held_out, HELD_OUT, label, weight).set_init_score(model.predict(held_out, margin=True))
    theirs = {name: value for _, name, value, _ in lgb.Booster(params | EXACT, scored).eval_train()}
    assert {name: values[-1] for name, values in ours["valid_0"].items()} == pytest.approx(theirs, rel=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"first_metric_only": True}, {"early_stopping_min_delta": 0.01}, {"num_iterations": 6}], ids=str
)
def test_early_stopping(ds, options):
    params = {"learning_rate": 0.6, "num_leaves": 4, "metric": ["l1", "l2"], "early_stopping_round": 3} | options
    held_out = binned(HELD_OUT, bins=ds.bins)
    model = ct.train(params, ds, label="real", evals=[held_out])
    train = their_rows(ds, TABLE, "real")
    booster = lgb.train(params | EXACT, train, valid_sets=[their_rows(held_out, HELD_OUT, "real", reference=train)])
    assert model.best_iteration == booster.best_iteration < 100
    assert model.best_score == pytest.approx(booster.best_score["valid_0"]["l1"], rel=1e-6)
    np.testing.assert_allclose(model.predict(ds), booster.predict(code_matrix(ds)), atol=1e-6)


@pytest.mark.parametrize("objective", LABELS)
def test_the_booster_is_a_stock_one_with_the_same_scores(ds, objective):
    group = "query" if objective == "lambdarank" else None
    model = ct.train({"objective": objective}, ds, label=LABELS[objective], group=group, num_boost_round=4)
    frame = HELD_OUT.to_pandas()
    booster = lgb.Booster(model_str=model.booster.model_to_string())
    np.testing.assert_allclose(booster.predict(model.booster_input(frame)), model.predict(frame), rtol=1e-12)
    parts = model.predict(frame, contribs=True)
    np.testing.assert_allclose(parts.sum(axis=-1), model.predict(frame, margin=True), atol=1e-9)


def test_each_continues_a_model_of_the_other(ds):
    from coltile.interop import lightgbm

    first = lightgbm.train({"verbosity": -1}, ds, label="real", num_boost_round=3)
    whole = lightgbm.train({"verbosity": -1}, ds, label="real", num_boost_round=6)
    continued = ct.train({}, ds, label="real", num_boost_round=3, init_model=first)
    np.testing.assert_allclose(continued.predict(ds), whole.predict(ds), atol=1e-6)
    own = ct.train({}, ds, label="real", num_boost_round=3)
    continued = lightgbm.train({"verbosity": -1}, ds, label="real", num_boost_round=3, init_model=own)
    np.testing.assert_allclose(continued.predict(ds), whole.predict(ds), atol=1e-6)
    for train in (ct.train, lightgbm.train):
        with pytest.raises(ct.ColtileError, match="would misread"):
            train({"objective": "poisson"}, ds, label="count", init_model=first)
