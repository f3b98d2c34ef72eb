"""Scores, constraints, explanations, and containers that trials or the user's own training share."""

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import errors
from tests.support.trainers import Trainer, alone, as_matrix, binned, counts, simple, task_table

TABLE, MATRIX = task_table(900)


@pytest.fixture(params=["xgboost", "lightgbm"])
def trainer(request):
    return Trainer(request.param)


def dataset(table=TABLE, device="cpu"):
    ds = ct.from_arrow(table, device=device, partition_rows=400)
    return ds.bin(ds.fit_bins(["c", "b", "a"]))


def container(trainer, ds, label="y", **options):
    return (trainer.module.dmatrix if trainer.name == "xgboost" else trainer.module.dataset)(
        ds, label=label, **options
    )


def stopping(trainer, rounds=3):
    return (
        {"early_stopping_rounds": rounds} if trainer.name == "xgboost" else {"params": {"early_stopping": rounds}}
    )


def error_of(trainer, model, table):
    squared = np.mean((model.predict(table) - table["y"].to_numpy()) ** 2)
    return pytest.approx(squared**0.5 if trainer.name == "xgboost" else squared, rel=1e-5)


@pytest.mark.parametrize("stops", [False, True])
def test_the_best_score_is_that_of_the_model_on_the_last_evaluation_set(trainer, stops):
    ds, held_out, history = binned(simple(400)), simple(400, seed=1), {}
    evals = [(ds, "train"), (ct.from_arrow(held_out, device="cpu"), "held")]
    model = trainer.train(ds, rounds=80, evals=evals, evals_result=history, **(stopping(trainer) if stops else {}))
    (losses,) = history["held"].values()
    assert model.best_score == error_of(trainer, model, held_out)
    assert model.best_score == pytest.approx(min(losses) if stops else losses[-1])
    assert min(losses) < losses[-1]
    assert trainer.train(ds, rounds=1).best_score is None


@pytest.mark.parametrize("save_best", [None, True])
@pytest.mark.parametrize("booster", ["dart", "gbtree"])
def test_dart_with_early_stopping_gives_the_model_that_was_evaluated(save_best, booster):
    """In XGBoost's later releases, `rate_drop` alone makes a DART."""
    trainer, held_out, history = Trainer("xgboost"), simple(300, seed=1), {}
    callbacks = [trainer.package.callback.EarlyStopping(rounds=5, save_best=True)]
    options = {"callbacks": callbacks} if save_best else stopping(trainer, 5)
    params = {"booster": booster, "rate_drop": 0.3, "learning_rate": 0.8}
    evals = [ct.from_arrow(held_out, device="cpu")]
    model = trainer.train(
        binned(simple(300)), rounds=60, params=params, evals=evals, evals_result=history, **options
    )
    losses = history["valid_0"]["rmse"]
    assert model.best_iteration == np.argmin(losses) == len(losses) - 6
    assert min(losses) == error_of(trainer, model, held_out)
    assert model.best_score == pytest.approx(min(losses))


@pytest.mark.parametrize("order", [("train", "held"), ("held", "train"), ("other", "held")])
@pytest.mark.parametrize("way", ["parameter", "callback", "containers"])
def test_only_the_last_held_out_set_stops_the_training(trainer, order, way):
    ds = binned(simple(600))
    held = ct.from_arrow(simple(400, seed=1), device="cpu")
    sets = {"train": ds, "held": held, "other": held.with_columns(y=-ct.col("y"))}
    if way == "containers":
        ds = container(trainer, ds)
        sets = {name: ds if name == "train" else container(trainer, each, ref=ds) for name, each in sets.items()}

    def run(names):
        library, history = trainer.package, {}
        make = library.callback.EarlyStopping if trainer.name == "xgboost" else library.early_stopping
        keyword = "rounds" if trainer.name == "xgboost" else "stopping_rounds"
        options = {"callbacks": [make(**{keyword: 3})]} if way == "callback" else stopping(trainer)
        evals = [(sets[name], name) for name in names]
        model = trainer.train(ds, rounds=200, evals=evals, evals_result=history, **options)
        assert set(history) == set(names)
        return model.best_iteration, model.best_score

    assert run(order) == run(["held"])


def test_a_training_set_whose_metric_is_at_its_best_does_not_stop_lightgbm():
    matrix = np.random.default_rng(0).normal(size=(2200, 6))
    ds = binned(pa.table({**dict(zip("abcdef", matrix.T, strict=True)), "y": matrix.sum(axis=1) > 0}))
    trainer, train, held, history = Trainer("lightgbm"), ds.slice(0, 200), ds.slice(200, None), {}
    params = {"metric": "auc", "early_stopping": 5, "learning_rate": 0.3, "min_data_in_leaf": 10}
    both = trainer.train(train, "binary", 200, params, evals=[train, held], evals_result=history)
    alone = trainer.train(train, "binary", 200, params, evals=[held])
    assert (both.best_iteration, both.best_score) == (alone.best_iteration, alone.best_score)
    assert history["valid_0"]["auc"].index(1) + 5 < both.best_iteration


def test_lightgbms_dart_is_never_cut_back_to_an_earlier_round():
    trainer, ds, dart = Trainer("lightgbm"), binned(simple(300)), {"boosting": "dart", "drop_rate": 0.5}

    def stop_at(best):
        def callback(env):
            if env.iteration == 5:
                raise trainer.package.EarlyStopException(best, [])

        return {"callbacks": [callback]}

    assert trainer.train(ds, params=dart, **stop_at(5)).best_iteration == 6
    booster = trainer.package.train(trainer.params() | dart, container(trainer, ds), **stop_at(2))
    for call in (
        lambda: trainer.train(ds, params=dart, **stop_at(2)),
        lambda: trainer.module.from_booster(booster, ds.bins),
    ):
        with pytest.raises(errors.ArgumentError, match="reweighed the trees of round 3"):
            call()


def test_monotone_constraints_land_on_the_features_that_they_name(trainer):
    theirs, _ = alone(trainer, {"monotone_constraints": (0, -1, 0)}, MATRIX, TABLE["y"].to_numpy(), 5)
    free = trainer.train(dataset(), rounds=5).predict(TABLE)
    assert np.abs(free - theirs(MATRIX)).max() > 0.1
    for features, constraints in [
        (None, {"b": -1}),
        (["b", "c", "a"], {"b": -1, "a": 0}),
        (["b", "c", "a"], [-1, 0, 0]),
        (["b", "c", "a"], "-1,0,0"),
    ]:
        model = trainer.train(dataset(), rounds=5, features=features, params={"monotone_constraints": constraints})
        np.testing.assert_allclose(model.predict(TABLE), theirs(MATRIX), atol=1e-5)


def test_interaction_constraints_take_names_however_they_are_spelled(trainer):
    text = "[[0,2],[1]]" if trainer.name == "xgboost" else [[0, 2], [1]]
    theirs, _ = alone(trainer, {"interaction_constraints": text}, MATRIX, TABLE["y"].to_numpy(), 5)
    table = TABLE.select(["a", "b", "c", "y"]).rename_columns(["a[0]", "b", "c", "y"])
    for sets in ([["a[0]", "c"], ["b"]], [["a%5B0%5D", "c"], ["b"]], [[0, 2], [1]], "[0,2],[1]", "[[0,2],[1]]"):
        model = trainer.train(binned(table), rounds=5, params={"interaction_constraints": sets})
        np.testing.assert_allclose(model.predict(table), theirs(MATRIX), atol=1e-5)


@pytest.mark.parametrize("params", [{"feature_penalty": {"b": 0}}, {"cegb_penalty_feature_coupled": {"b": 1e9}}])
def test_lightgbms_penalties_take_names(params):
    used = Trainer("lightgbm").train(dataset(), params=params).booster.feature_importance() > 0
    assert used.tolist() == [True, False, True]


def test_bad_constraints_are_refused(trainer):
    for params, message in [
        ({"monotone_constraints": {"tree": 1}}, "categories have no order"),
        ({"monotone_constraints": "(0,1)"}, "categories have no order"),
        ({"monotone_constraints": "up"}, "dict of directions"),
        ({"interaction_constraints": "[[0, 2]]"}, "there are 2"),
        ({"monotone_constraints": {"x": 2}}, "must be -1, 0 or 1"),
        ({"monotone_constraints": [0, 0, 1]}, "3 values for 2 features"),
        ({"interaction_constraints": ["x", "tree"]}, "list of lists"),
        ({"interaction_constraints": [["x", "trees"]]}, "did you mean 'tree'"),
        ({"interaction_constraints": [[2]]}, "there are 2"),
    ]:
        with pytest.raises(errors.ArgumentError, match=message):
            trainer.train(binned(simple(50)), params=params)


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_contributions_are_the_boosters_and_sum_to_the_margin(trainer, device, task):
    table = simple(300)
    if task == "multiclass":
        table = table.set_column(2, "y", pa.array(np.digitize(table["y"], [0, 2])))
    ds = binned(table, device, partition_rows=170)
    model, matrix = trainer.train(ds, task, rounds=4), as_matrix(table, ds.bins)
    if trainer.name == "xgboost":
        rows = trainer.package.DMatrix(model.booster_input(table), enable_categorical=True)
        expected = model.booster.predict(rows, pred_contribs=True)
    else:
        expected = model.booster.predict(matrix, pred_contrib=True)
    shape = (3, 3) if task == "multiclass" else (3,)
    for data in (table, ds, ds.collect()):
        parts = model.predict(data, contribs=True)
        np.testing.assert_allclose(parts, expected.reshape(300, *shape), atol=1e-5)
        np.testing.assert_allclose(parts.sum(axis=-1), model.predict(table, margin=True), atol=1e-5)
    assert model.predict(table[:0], contribs=True).shape == (0, *shape)


def test_an_offset_is_part_of_the_bias(trainer):
    model = trainer.train(dataset(), rounds=3, offset="offset")
    parts = model.predict(TABLE, contribs=True)
    np.testing.assert_allclose(parts.sum(axis=1), model.predict(TABLE, margin=True), atol=1e-5)
    assert np.ptp(parts[:, -1] - TABLE["offset"].to_numpy()) < 1e-5


def test_contributions_of_lightgbms_random_forest_sum_to_its_margin():
    model = Trainer("lightgbm").train(dataset(), rounds=3, params={"boosting": "rf", "feature_fraction": 0.7})
    np.testing.assert_allclose(model.predict(TABLE, contribs=True).sum(axis=1), model.predict(TABLE, margin=True))


def test_a_search_builds_its_containers_once(trainer):
    optuna = pytest.importorskip("optuna")
    ds, reads = counts(dataset())
    train, test = ds.slice(0, 600), ds.slice(600, None)
    shared = container(trainer, train, offset="offset")
    held_out = container(trainer, test, offset="offset", ref=shared)

    def run(data, evals, depth, child):
        params = {"max_depth": depth, "min_child_weight": child, "monotone_constraints": {"a": 1}}
        return trainer.train(data, rounds=5, params=params, offset="offset", evals=[evals])

    # With several jobs Optuna reseeds its sampler, so the trials are given.
    study = optuna.create_study()
    for depth, child in enumerate([50, 40, 30, 20, 10, 1], start=1):
        study.enqueue_trial({"depth": depth, "child": child})
    study.optimize(
        lambda t: run(shared, held_out, t.suggest_int("depth", 1, 6), t.suggest_int("child", 1, 50)).best_score,
        6,
        n_jobs=2,
    )
    assert sum(reads) == 900
    assert len({trial.value for trial in study.trials}) > 3
    fresh, again = run(train, test, **study.best_params), run(shared, held_out, **study.best_params)
    assert study.best_value == pytest.approx(fresh.best_score)
    np.testing.assert_allclose(again.predict(ds), fresh.predict(ds), atol=1e-6)


@pytest.mark.parametrize(("labels", "classes"), [(["no", "yes"], None), ([1, 2], [2, 1]), ([0, 1], None)])
def test_containers_know_their_classes(trainer, labels, classes):
    ds = dataset(TABLE.append_column("class", pa.array(labels).take(TABLE["grade"].to_numpy() % 2)))
    shared = container(trainer, ds, "class", classes=classes)
    second = container(trainer, ds.filter(ct.col("class") == labels[1]), "class", ref=shared)
    assert set(second.get_label()) == {1}
    model = trainer.train(shared, "binary", rounds=3, label="class", evals=[second])
    assert model.classes.tolist() == labels
    np.testing.assert_allclose(
        model.predict(ds), trainer.train(ds, "binary", 3, label="class").predict(ds), atol=1e-6
    )


def test_containers_that_do_not_suit_the_training_are_refused(trainer):
    ds = dataset()
    shared = container(trainer, ds)
    for data, options, message in [
        (shared, {"label": "w"}, r"built with label=\['y'\]"),
        (shared, {"weight": "w"}, "built with weight=None"),
        (shared, {"evals": [ds]}, "must be a container too"),
        (shared, {"evals": [container(trainer, ds, features="a")]}, "must be a container too"),
        (shared, {"evals": [container(trainer, ds, offset="offset", ref=shared)]}, "needs an offset"),
        (ds, {"evals": [shared]}, "must be a coltile Dataset"),
        (container(trainer, ds, "grade"), {"label": "grade", "task": "binary"}, "classes="),
    ]:
        with pytest.raises(ct.ColtileError, match=message):
            trainer.train(data, **options)
    with pytest.raises(errors.ArgumentError, match="3 in some row"):
        container(trainer, ds, "grade", classes=[0, 1, 2])
    with pytest.raises(errors.ArgumentError, match="distinct numbers"):
        container(trainer, ds, "grade", classes=[0, 1, 1])


@pytest.mark.parametrize("max_bins", [2, 255])
def test_a_booster_of_the_users_own_becomes_a_model(trainer, max_bins):
    table = simple(500).append_column("z[0]", pa.array(np.where(np.arange(500) % 2, np.nan, 1.0)))
    ds, features = binned(table.append_column("unused", table["y"]), max_bins=max_bins), ["z[0]", "tree", "x"]
    booster = trainer.package.train(trainer.params(), container(trainer, ds, features=features), 20)
    model, expected = trainer.module.from_booster(booster, ds.bins), trainer.train(ds, rounds=20, features=features)
    assert list(model.bins) == features
    np.testing.assert_allclose(model.predict(table), expected.predict(table), atol=1e-6)
    np.testing.assert_allclose(
        trainer.raw(model.booster, model.booster_input(table)), model.predict(table), atol=1e-5
    )


def test_from_booster_keeps_the_best_round_and_takes_classes_and_offset(trainer):
    ds = dataset(TABLE.append_column("class", pa.array(np.where(TABLE["w"].to_numpy() > 1, "yes", "no"))))
    train, test = ds.slice(0, 600), ds.slice(600, None)
    first = container(trainer, train, "class", offset="offset")
    second, params = container(trainer, test, "class", offset="offset", ref=first), trainer.params("binary")
    if trainer.name == "xgboost":
        booster = trainer.package.train(
            params, first, 50, evals=[(second, "a")], verbose_eval=False, **stopping(trainer)
        )
    else:
        booster = trainer.package.train(params | {"early_stopping": 3}, first, 50, valid_sets=[second])
    model = trainer.module.from_booster(booster, ds.bins, classes=["yes", "no"], offset="offset")
    expected = trainer.train(train, "binary", 50, label="class", offset="offset", evals=[test], **stopping(trainer))
    assert (model.best_iteration, model.best_score) == (expected.best_iteration, pytest.approx(expected.best_score))
    assert model.classes.tolist() == ["no", "yes"]
    np.testing.assert_allclose(model.predict(TABLE), expected.predict(TABLE), atol=1e-6)
    for wrong in {"offset": []}, {"classes": ["a", "b", "c"]}:
        with pytest.raises(errors.ArgumentError, match="trained with"):
            trainer.module.from_booster(booster, ds.bins, **wrong)


def test_a_booster_keeps_the_offset_of_a_container_that_is_gone(trainer, tmp_path):
    table = TABLE.rename_columns({"offset": "log [years]: 100%"})
    ds, offset = dataset(table), "log [years]: 100%"
    booster = trainer.package.train(trainer.params(), container(trainer, ds, offset=offset), 12)
    plain = trainer.package.train(trainer.params(), container(trainer, ds), 12)
    model = trainer.module.from_booster(trainer.reloaded(booster, tmp_path), ds.bins)
    expected = trainer.train(ds, offset=offset)
    np.testing.assert_allclose(model.predict(table), expected.predict(table), atol=1e-6)
    np.testing.assert_allclose(
        model.predict(table, contribs=True), expected.predict(table, contribs=True), atol=1e-5
    )
    np.testing.assert_allclose(
        trainer.module.from_booster(plain, ds.bins).predict(table), trainer.train(ds).predict(table), atol=1e-6
    )
    if trainer.name == "xgboost":
        more = trainer.train(container(trainer, ds, offset=offset), rounds=1, xgb_model=model)
        assert more.booster.feature_names == ["a", "b", "c"]


@pytest.mark.parametrize("save_best", [False, True])
def test_from_booster_refuses_a_dart_that_went_past_its_best_round(save_best):
    trainer, ds = Trainer("xgboost"), binned(simple(300))
    first = container(trainer, ds)
    evals = [(container(trainer, ct.from_arrow(simple(300, seed=1), device="cpu"), ref=first), "a")]
    params = trainer.params() | {"booster": "dart", "rate_drop": 0.3, "one_drop": 1, "learning_rate": 0.8}
    callbacks = [trainer.package.callback.EarlyStopping(rounds=3, save_best=save_best)]
    booster = trainer.package.train(params, first, 60, evals=evals, verbose_eval=False, callbacks=callbacks)
    with pytest.raises(errors.ArgumentError, match="reweighed"):
        trainer.module.from_booster(booster, ds.bins)


def test_a_booster_that_was_not_trained_on_these_codes_is_refused(trainer):
    ds, library, names = dataset(), trainer.package, ["a", "b", "c"]
    own, y = library.train(trainer.params(), container(trainer, ds), 5), TABLE["y"].to_numpy()
    if trainer.name == "xgboost":
        raw = library.DMatrix(MATRIX / 7, y, feature_names=names, feature_types=["q"] * 3)
    else:
        raw = library.Dataset(MATRIX / 7, y, feature_name=names)
    source = ct.from_arrow(TABLE, device="cpu")
    for booster, bins in [
        (library.train(trainer.params(), raw, 5), ds.bins),
        (trainer.train(ds).booster, ds.bins),
        (own, source.fit_bins(names, max_bins=4)),
        (own, source.fit_bins(names, categorical="a")),
        (own, source.fit_bins(["a", "b"])),
    ]:
        with pytest.raises(errors.ArgumentError, match="not trained on a container of these bins"):
            trainer.module.from_booster(booster, bins)
    with pytest.raises(errors.ArgumentError, match="not Model"):
        trainer.module.from_booster(trainer.train(ds), ds.bins)
