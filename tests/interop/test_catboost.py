"""CatBoost on codes: against CatBoost alone, its raw model against the codes, and the forest against both."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

import coltile as ct
from coltile import errors
from examples.flights import FEATURES as FLIGHT_FEATURES

cb = pytest.importorskip("catboost")

from coltile.interop import catboost  # noqa: E402

ROWS = 1200
FEATURES = ["x", "tree", "count", "flag", "shop"]
QUIET = {"thread_count": 1, "verbose": False, "depth": 4, "learning_rate": 0.3}

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")


@pytest.fixture(autouse=True)
def nothing_is_left_in_the_current_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("current"))
    yield
    assert not list(folder.iterdir())


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    x, count, shop = random.normal(size=ROWS), random.integers(-3, 9, ROWS), random.integers(0, 30, ROWS)
    tree, gaps = random.choice(["ash", "émeu", "(missing)", "nan"], ROWS), random.random((3, ROWS)) < 0.1
    flag = random.choice(["yes", "no"], ROWS)
    y = np.where(gaps[0], 2, x) + 2 * ((tree == "ash") ^ (count > 2) ^ (shop % 2 == 0)) + gaps[1] + (flag == "no")
    return pa.table(
        {
            "x": pa.array(x, mask=gaps[0]),
            "tree": pa.array(tree, mask=gaps[1]),
            "count": count,
            "flag": flag,
            "shop": pa.array(shop, mask=gaps[2]),
            "y": y,
            "size": np.exp(y / 3),
            "late": y > 1.5,
            "early": x > 0,
            "kind": np.digitize(y, [1, 2.5]),
            "word": np.array(["low", "mid", "top"])[np.digitize(y, [1, 2.5])],
            "query": np.arange(ROWS) // 10,
            "w": random.random(ROWS) + 0.5,
        }
    )


def binned(table, features=FEATURES, device="cpu", **options):
    ds = ct.from_arrow(table, device=device, partition_rows=500)
    return ds.bin(ds.fit_bins(features, categorical=[name for name in features if name == "shop"], **options))


@pytest.fixture(scope="module")
def ds(table):
    return binned(table)


def train(ds, label="y", params=(), rounds=8, **options):
    return catboost.train(QUIET | dict(params), ds, label=label, num_boost_round=rounds, **options)


def probes(table, bins, rows=3000):
    """Values on and beside every edge, mixed with extreme, missing and unseen ones."""
    random, columns = np.random.default_rng(1), {}
    for name, feature in bins.items():
        if feature.categorical:
            values = [*feature.categories.tolist(), "unseen" if table[name].type == pa.string() else -7]
        elif (edges := feature.edges).dtype.kind == "f":
            sides = [np.nextafter(edges, side) for side in (-np.inf, np.inf)]
            values = np.concatenate([edges, *sides, np.resize([np.inf, -np.inf, np.nan, 0, -1e300], len(edges))])
        else:
            values = np.concatenate([edges - 1, edges, edges + 1])
        picks = pa.array(random.integers(0, len(values), rows), mask=random.random(rows) < 0.1)
        columns[name] = pa.array(values).take(picks)
    return pa.table(columns)


SINGLE = {"max_ctr_complexity": 1}
CASES = [
    ("y", SINGLE, "RawFormulaVal"),
    ("y", {"one_hot_max_size": 40, "loss_function": "MultiQuantile:alpha=0.2,0.8"}, "RawFormulaVal"),
    ("y", SINGLE | {"grow_policy": "Lossguide"}, "RawFormulaVal"),
    ("y", SINGLE | {"simple_ctr": ["Borders:TargetBorderCount=3", "Counter:Prior=5"]}, "RawFormulaVal"),
    ("size", SINGLE | {"loss_function": "Poisson"}, "Exponent"),
    ("late", SINGLE | {"loss_function": "Logloss", "one_hot_max_size": 3}, "Probability"),
    ("word", SINGLE | {"loss_function": "MultiClass"}, "Probability"),
    ("kind", SINGLE | {"objective": "MultiClassOneVsAll", "grow_policy": "Depthwise"}, "Probability"),
    (["y", "size"], SINGLE | {"loss_function": "MultiRMSE"}, "RawFormulaVal"),
    (["late", "early"], SINGLE | {"loss_function": "MultiLogloss"}, "Probability"),
]


@pytest.mark.parametrize(("label", "params", "kind"), CASES)
def test_the_forest_gives_the_raw_boosters_scores(table, ds, label, params, kind, tmp_path):
    model = train(ds, label, params)
    model.save(tmp_path / "model")
    loaded, rows = ct.load_model(tmp_path / "model"), probes(table, model.bins)
    frame = model.booster_input(rows)
    expected = model.booster.predict(frame, kind)
    np.testing.assert_allclose(loaded.predict(rows, margin=True), model.booster.predict(frame), atol=1e-12)
    # CatBoost has a quick exponential of its own.
    np.testing.assert_allclose(loaded.predict(rows), expected[:, 1] if label == "late" else expected, rtol=1e-5)
    assert "_own" not in vars(loaded)


@pytest.mark.parametrize("max_bins", [4, 600])
def test_counters_of_combinations_are_scored_by_catboost_and_exact_in_raw_units(table, max_bins, device, tmp_path):
    ds = binned(table, device=device, max_bins=max_bins)
    model = train(ds, "late", {"loss_function": "Logloss", "depth": 6}, rounds=200 if device == "cpu" else 1)
    assert ('"float_feature"' in model._trained.text and model._forest is None) or device != "cpu"
    rows = probes(table, model.bins)
    model.booster.save_model(str(tmp_path / "booster.cbm"))
    for booster in model.booster, cb.CatBoost().load_model(str(tmp_path / "booster.cbm")):
        margins = booster.predict(model.booster_input(rows))
        np.testing.assert_allclose(model.predict(rows, margin=True), margins, atol=1e-12)
    scored = ct.from_arrow(rows, device=device).with_predictions(pickle.loads(pickle.dumps(model))).to_arrow()
    np.testing.assert_allclose(scored["prediction"], 1 / (1 + np.exp(-margins)))
    np.testing.assert_allclose(model.predict(rows[:2].to_pylist(), margin=True), margins[:2])
    assert model.predict(rows[:0]).shape == (0,)


def test_the_booster_takes_plain_values_and_labels(table, ds):
    model = train(ds)
    rows = [[0.25, "ash", 3, "no", 7], [np.nan, "((missing))", -3, "yes", "(missing)"]]
    records = [
        dict(zip(FEATURES, row, strict=True)) for row in ([0.25, "ash", 3, "no", 7], [None, None, -3, "yes", None])
    ]
    np.testing.assert_allclose(model.booster.predict(rows), model.predict(records))


@pytest.mark.parametrize(
    ("label", "loss", "options"),
    [
        ("y", "RMSE", {"weight": "w"}),
        ("kind", "MultiClass", {}),
        ("kind", "YetiRank", {"group": "query"}),
        ("size", "Poisson", {"offset": "w"}),
    ],
)
def test_a_training_equals_catboost_alone_on_the_same_bins(table, label, loss, options):
    # With a bin for each value, CatBoost finds the same ones.
    features, params = ["count", "flag", "shop"], QUIET | {"loss_function": loss}
    table = table.filter(pc.is_valid(table["shop"]))
    columns = {role: table[name].to_numpy() for role, name in options.items()}
    alone = cb.Pool(
        table.select(features).to_pandas(),
        table[label].to_numpy(),
        cat_features=["flag", "shop"],
        weight=columns.get("weight"),
        group_id=np.unique(columns["group"], return_inverse=True)[1] if "group" in columns else None,
        baseline=columns.get("offset"),
    )
    theirs = cb.train(alone, params | {"allow_writing_files": False}, num_boost_round=8)
    model = train(binned(table, features), label, params, **options)
    np.testing.assert_allclose(model.predict(table, margin=True), theirs.predict(alone), atol=1e-6)
    np.testing.assert_allclose(model.predict(table, contribs=True).sum(-1), theirs.predict(alone), atol=1e-6)


def test_every_code_has_a_bin_of_its_own():
    x = np.arange(700)
    table = pa.table({"x": pa.array([*x.tolist(), None]), "y": np.append(np.isin(x, [0, 350, 699]), False)})
    model = train(binned(table, ["x"], max_bins=700), params={"l2_leaf_reg": 0, "learning_rate": 1}, rounds=30)
    np.testing.assert_array_equal(model.predict(table) > 0.5, table["y"])


def test_early_stopping_keeps_the_best_round(table, ds):
    (rows, held), history = ds.kfold(2)[0], {}
    options = {"evals": [(rows, "own"), (held, "held")], "evals_result": history, "early_stopping_rounds": 3}
    model = train(rows, params={"eval_metric": "MAE", "learning_rate": 0.9}, rounds=300, **options)
    errors = history["held"]["MAE"]
    assert (list(history), model.best_iteration, len(errors)) == (
        ["own", "held"],
        np.argmin(errors),
        np.argmin(errors) + 4,
    )
    found = np.abs(model.predict(held) - held.codes().to_arrow()["y"].to_numpy()).mean()
    assert model.best_score == min(errors) == pytest.approx(found, abs=1e-5)
    last = train(rows, params={"use_best_model": False}, evals=[held], evals_result=history)
    assert (last.best_iteration, last.best_score) == (None, history["valid_0"]["RMSE"][-1])


@pytest.mark.parametrize(
    ("params", "options"),
    [
        ({"best_model_min_trees": 25}, {}),
        ({"best_model_min_trees": 99}, {}),
        ({"metric_period": 3}, {}),
        ({}, {"metric_period": 3}),
        ({"metric_period": 3}, {"early_stopping_rounds": 20}),
    ],
)
def test_the_best_score_is_that_of_the_last_round_kept(ds, params, options):
    rows, held = ds.slice(0, 150), ds.slice(150, 400)
    for earlier in None, train(rows, rounds=1):
        model = train(rows, "y", {"learning_rate": 1, **params}, 30, evals=[held], init_model=earlier, **options)
        found = np.sqrt(np.mean((model.predict(held) - held.codes().to_arrow()["y"].to_numpy()) ** 2))
        assert model.best_score == pytest.approx(found, abs=1e-5)


@pytest.mark.parametrize(
    ("label", "loss", "weights"),
    [
        ("late", "Logloss", {1: 5, 0: 1}),
        ("late", "Logloss", {True: 5, False: 1}),
        ("word", "MultiClass", {"top": 5, "low": 1, "mid": 2}),
    ],
)
def test_class_weights_go_by_label_in_any_order(table, ds, label, loss, weights):
    def scores(weights, rows=ds):
        return train(rows, label, {"loss_function": loss, "class_weights": weights}, rounds=2).predict(table)

    listed = scores([weights[each] for each in sorted(weights)])
    np.testing.assert_array_equal(scores(weights), listed)
    np.testing.assert_array_equal(scores(weights, catboost.pool(ds, label=label)), listed)
    with pytest.raises(errors.ArgumentError, match="a weight for each of the classes"):
        scores({"other": 1, **weights})


def test_a_booster_with_its_classes_reversed_is_refused(ds):
    params = QUIET | {"loss_function": "Logloss", "class_weights": {1: 5, 0: 1}, "allow_writing_files": False}
    booster = cb.train(catboost.pool(ds, label="late"), params, num_boost_round=1)
    with pytest.raises(errors.ArgumentError, match="classes in another order"):
        catboost.from_booster(booster, ds.bins)


def test_a_ranking_has_a_best_score(ds):
    (rows, held), history = ds.kfold(2, key="query")[0], {}
    params = {"loss_function": "YetiRank", "eval_metric": "NDCG:top=5"}
    model = train(rows, "late", params, group="query", evals=[held], evals_result=history)
    gains = history["valid_0"]["NDCG:top=5;type=Base"]
    assert (model.best_iteration, model.best_score) == (np.argmax(gains), max(gains))


def test_classes_features_and_constraints_go_by_name(table, ds):
    assert train(ds, "word", {"loss_function": "MultiClass"}).classes.tolist() == ["low", "mid", "top"]
    model = train(
        ds, params={"monotone_constraints": {"count": 1}, "feature_weights": {"x": 0.01}}, features=["count", "x"]
    )
    assert model.booster.feature_names_ == ["count", "x"]
    steps = np.diff(model.predict([{"count": count, "x": 0.0} for count in range(-3, 9)]))
    assert steps.min() >= 0 < steps.max()


def test_no_counter_gets_round_a_constraint(ds):
    constraints = {"monotone_constraints": {"count": 1}, "depth": 6}
    model = train(ds, params=constraints, rounds=200, features=["count", "shop"])
    scores = model.predict([{"count": count, "shop": shop} for shop in range(30) for count in range(-3, 9)])
    assert np.diff(scores.reshape(30, -1)).min() > -1e-9
    with pytest.raises(errors.ArgumentError, match="max_ctr_complexity=2 cannot be used"):
        train(ds, params=constraints | {"max_ctr_complexity": 2})


def test_pools_can_be_shared_or_trained_on_by_hand(table, ds):
    rows, held = ds.kfold(3)[0]
    params, pool = QUIET | {"loss_function": "MultiClass"}, catboost.pool(rows, label="word")
    evals = [catboost.pool(held, label="word", ref=pool)]
    expected = train(rows, "word", params, evals=[held])
    booster = cb.train(pool, params | {"allow_writing_files": False}, num_boost_round=8, eval_set=evals)
    for model in (
        train(pool, "word", params, evals=evals),
        catboost.from_booster(booster, ds.bins, classes=expected.classes),
    ):
        np.testing.assert_array_equal(model.predict(table), expected.predict(table))
        assert (model.best_score, model.classes.tolist()) == (expected.best_score, ["low", "mid", "top"])
    with pytest.raises(errors.ArgumentError, match="training pool as ref"):
        train(pool, "word", params, evals=[catboost.pool(held, label="word")])
    with pytest.raises(errors.ArgumentError, match="only for the classes that the training set has"):
        train(catboost.pool(rows, label="word", classes=["high", "low", "mid", "top"]), "word", params)
    with pytest.raises(errors.ArgumentError, match="not trained on a container"):
        catboost.from_booster(train(ds).booster, ds.bins)


@pytest.mark.parametrize("features", [["x", "count"], FEATURES])
def test_a_training_can_be_continued(table, ds, features):
    first, history = train(ds, features=features), {}
    model = train(ds, features=features, init_model=first, evals=[ds], evals_result=history)
    loss, before = (np.mean((each.predict(table) - table["y"].to_numpy()) ** 2) ** 0.5 for each in (model, first))
    assert (model.booster.tree_count_, model.best_iteration) == (16, 15)
    assert before > loss == pytest.approx(history["valid_0"]["RMSE"][-1], abs=1e-5)
    np.testing.assert_allclose(model.booster.predict(model.booster_input(table)), model.predict(table))


def test_bad_parameters_are_refused_before_any_work(ds):
    unread = ds.map_batches(lambda _: 1 / 0, reads="w", adds={"y": "f8"})
    for options, message in [
        ({"params": {"border_count": 16}}, "fit_bins"),
        ({"params": {"dept": 3}}, "did you mean 'depth'"),
        ({"params": {"loss_function": "YetiRank"}}, "group="),
        ({"params": {"monotone_constraints": {"tree": 1}}}, "categories have no order"),
        ({"label": ["y", "size"]}, "MultiRMSE"),
        ({"eval_set": ds}, "^eval_set cannot be used: pass evals="),
        ({"init_model": cb.CatBoost()}, "must be a Model"),
    ]:
        with pytest.raises(errors.ArgumentError, match=message):
            train(unread, **options)


def test_a_booster_that_cannot_tell_two_bins_apart_is_refused():
    y = np.arange(400) % 4
    table = pa.table({"day": 20131230 + y, "y": y})
    model = train(binned(table, ["day"]), params={"learning_rate": 1})
    np.testing.assert_allclose(model.predict(table), y, atol=0.01)
    with pytest.raises(errors.ExportError, match=r"values of 'day'.*Model\.predict"):
        model.booster  # noqa: B018


@pytest.mark.parametrize(
    ("label", "params"),
    [
        ("size", {"loss_function": "Poisson", "eval_metric": "RMSE"}),
        ("size", {"objective": "Tweedie:variance_power=1.5", "custom_metric": ["Poisson", "MAE"]}),
        ("size", {"loss_function": "Poisson", "eval_metric": cb.metrics.R2()}),
        ("size", {"loss_function": cb.metrics.Poisson(), "eval_metric": "RMSE"}),
        ("size", {"eval_metric": "Poisson"}),
        ("late", {"loss_function": "RMSEWithUncertainty", "eval_metric": "AUC"}),
        ("y", {"loss_function": "MultiQuantile:alpha=0.2,0.8", "custom_loss": "RMSE"}),
    ],
)
def test_a_metric_that_would_be_taken_on_another_scale_is_refused(ds, label, params):
    with pytest.raises(errors.ArgumentError, match="is not that of the predictions"):
        train(ds, label, params, evals=[ds])


def poisson_loss(y, means, sample_weight):
    return np.mean(means - y * np.log(means))


@pytest.mark.parametrize(
    ("label", "params", "weight", "reference"),
    [
        ("size", {"loss_function": "Poisson"}, None, poisson_loss),
        ("late", {"loss_function": "Poisson", "eval_metric": "AUC"}, None, roc_auc_score),
        ("late", {"loss_function": "Logloss", "eval_metric": "AUC"}, "w", roc_auc_score),
        ("late", {"loss_function": "Logloss"}, "w", log_loss),
        ("late", {"loss_function": "Logloss", "class_weights": [1, 5]}, None, log_loss),
        (
            "late",
            {"loss_function": "Logloss", "scale_pos_weight": 5, "eval_metric": "BrierScore"},
            None,
            brier_score_loss,
        ),
        ("kind", {"loss_function": "MultiClass", "auto_class_weights": "Balanced"}, None, log_loss),
    ],
)
def test_a_metric_is_that_of_the_predictions_by_the_rows_own_weights(ds, label, params, weight, reference):
    (rows, held), history = ds.kfold(2)[0], {}
    model = train(rows, label, params, weight=weight, evals=[held], evals_result=history)
    found = held.select(label, "w").to_arrow()
    expected = reference(found[label].to_numpy(), model.predict(held), sample_weight=weight and found[weight])
    scores = history["valid_0"][params.get("eval_metric", params["loss_function"])]
    assert model.best_score == scores[model.best_iteration] == pytest.approx(expected, rel=1e-4)


def test_class_weights_beside_row_weights_need_a_word_on_the_metric(ds):
    params = {"loss_function": "Logloss", "class_weights": [1, 5]}
    with pytest.raises(errors.ArgumentError, match="eval_metric='Logloss:use_weights=true'"):
        train(ds, "late", params, weight="w", evals=[ds])
    assert train(
        ds, "late", params | {"eval_metric": "Logloss:use_weights=true"}, weight="w", evals=[ds]
    ).best_score


def test_pairwise_losses_weigh_whole_queries(table, ds):
    options, params = {"group": "query", "weight": "w"}, {"loss_function": "PairLogit"}
    with pytest.raises(errors.ArgumentError, match="weighs whole queries"):
        train(ds, "kind", params, **options)
    query, count = table["query"].to_numpy(), table["count"].to_numpy()
    alone = cb.Pool(count[:, None], table["kind"].to_numpy(), group_id=query, group_weight=1.0 + query % 3)
    theirs = cb.train(alone, QUIET | params | {"allow_writing_files": False}, num_boost_round=8)
    weighted = binned(table.drop_columns("w").append_column("w", pa.array(1 + query % 3)), ["count"])
    np.testing.assert_allclose(train(weighted, "kind", params, **options).predict(table), theirs.predict(alone))


def test_eval_fraction_holds_rows_out_and_has_a_history(ds):
    params, history = {"eval_fraction": 0.25, "learning_rate": 1}, {}
    model = train(ds, params=params, rounds=300, early_stopping_rounds=2, evals_result=history)
    losses = history["validation"]["RMSE"]
    assert (model.best_iteration, model.best_score, len(losses)) == (
        np.argmin(losses),
        min(losses),
        np.argmin(losses) + 3,
    )
    with pytest.raises(errors.ArgumentError, match="either it or evals"):
        train(ds, params=params, evals=[ds])


def test_survival_takes_an_infinite_upper_bound(table):
    lower, ended = table["size"].to_numpy(), table["early"].to_numpy()
    params, count = QUIET | {"loss_function": "SurvivalAft:dist=Normal"}, table["count"].to_numpy()[:, None]
    alone = cb.Pool(count, np.stack([lower, np.where(ended, lower, -1)], axis=1))
    theirs = cb.train(alone, params | {"allow_writing_files": False}, num_boost_round=8)
    for never in np.inf, -1:
        ds = binned(table.append_column("upper", pa.array(np.where(ended, lower, never))), ["count"])
        np.testing.assert_allclose(train(ds, ["size", "upper"], params).predict(table), theirs.predict(alone))


def test_a_booster_keeps_the_offset_of_its_pool(table, ds, tmp_path):
    pool, params = catboost.pool(ds, label="y", features=["x", "count"], offset="w"), {"allow_writing_files": False}
    cb.train(pool, QUIET | params, num_boost_round=8).save_model(str(tmp_path / "booster"))
    model = catboost.from_booster(cb.CatBoost().load_model(str(tmp_path / "booster")), ds.bins)
    expected = train(ds, features=["x", "count"], offset="w")
    np.testing.assert_allclose(model.predict(table), expected.predict(table))
    assert model.booster.feature_names_ == ["x", "count"]
    shared = catboost.pool(ds, label="y", offset="w")
    found = train(shared, evals=[catboost.pool(ds, label="y", offset="w", ref=shared)])
    np.testing.assert_allclose(found.predict(table), train(ds, offset="w", evals=[ds]).predict(table))


@pytest.mark.slow
@pytest.mark.parametrize("params", [SINGLE, {}])
def test_the_flights_get_catboosts_scores(flights_table, params):
    table = flights_table.filter(pc.is_valid(flights_table["late"]))[::60]
    model = train(binned(table, FLIGHT_FEATURES), "late", {"loss_function": "Logloss", **params}, rounds=200)
    margins = model.booster.predict(model.booster_input(table))
    np.testing.assert_allclose(model.predict(table, margin=True), margins, atol=1e-12)
