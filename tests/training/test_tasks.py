"""Rankings, offsets, classes, several labels and continued models, each against the trainer alone."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import errors
from tests.support.trainers import Trainer, alone, binned, counts, simple, task_table

ROWS = 900
TABLE, MATRIX = task_table(ROWS)
SIZES = np.unique(TABLE["query"], return_counts=True)[1]


@pytest.fixture(params=["xgboost", "lightgbm"])
def trainer(request):
    return Trainer(request.param)


def dataset(device="cpu", table=TABLE, partition_rows=211, **columns):
    for name, values in columns.items():
        table = table.drop_columns([name] if name in table.column_names else []).append_column(
            name, pa.array(values)
        )
    ds = ct.from_arrow(table, device=device, partition_rows=partition_rows)
    return ds.bin(ds.fit_bins(["a", "b", "c"]))


def column(name):
    return TABLE[name].to_numpy()


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def ranking(trainer):
    if trainer.name == "xgboost":
        return {"objective": "rank:ndcg", "eval_metric": "ndcg@3"}
    return {"objective": "lambdarank", "eval_at": 3}


@pytest.mark.parametrize("weighted", [False, True])
def test_ranking_equals_the_trainers_own(trainer, device, weighted):
    by_query = 1.0 + np.arange(len(SIZES)) % 3
    ds, params = dataset(device, w=np.repeat(by_query, SIZES)), ranking(trainer)
    weight = None if not weighted else by_query if trainer.name == "xgboost" else np.repeat(by_query, SIZES)
    options = {"group": "query", "weight": "w" if weighted else None, "evals": [ds]}
    model = trainer.train(ds, rounds=5, params=params, label="grade", **options)
    theirs, score = alone(trainer, params, MATRIX, column("grade"), 5, group=SIZES, weight=weight)
    assert_same(model.predict(TABLE), theirs(MATRIX))
    assert model.best_score == pytest.approx(score)
    assert model.classes is None


def test_queries_may_be_unsorted_text_or_codes_and_longer_than_a_partition(trainer):
    names = [f"q{7 * number % 101}" for number in column("query")]
    options = {"rounds": 3, "params": ranking(trainer), "label": "grade", "group": "query"}
    expected = trainer.train(dataset().sample(0.8), **options).predict(TABLE)
    ds = dataset(query=names, partition_rows=None)
    for each in (dataset(query=names, partition_rows=19), ds.bin(ds.fit_bins("query"))):
        assert_same(trainer.train(each.sample(0.8), **options).predict(TABLE), expected)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (np.arange(ROWS) % 7, "not next to each other"),
        (np.append(column("query")[:-1], 0), "sort the source by 'query'"),
        ([None, *column("query")[1:].tolist()], "group 'query' is missing"),
        (np.append(column("query")[:-1], np.nan), "belong to no query"),
    ],
    ids=["mixed", "a stray row in another partition", "null", "NaN"],
)
def test_rows_that_are_not_grouped_are_told(trainer, query, message):
    options = {"params": ranking(trainer), "label": "grade", "group": "query"}
    for ds, evals in [(dataset(query=query), []), (dataset(), [dataset(query=query)])]:
        with pytest.raises(errors.ArgumentError, match=message):
            trainer.train(ds, evals=evals, **options)


def test_a_ranking_needs_its_group(trainer):
    with pytest.raises(errors.ArgumentError, match="group="):
        trainer.train(dataset(), params=ranking(trainer), label="grade")
    ds = dataset()
    with pytest.raises(errors.ArgumentError, match="each hold a range"):
        trainer.train(
            ds.bin(ds.fit_bins("query", max_bins=2)).persist(),
            params=ranking(trainer),
            label="grade",
            group="query",
        )


def test_folds_and_samples_that_split_queries_are_refused(trainer, tmp_path):
    ds, options = dataset(), {"params": ranking(trainer), "label": "grade", "group": "query", "rounds": 2}
    for folds in ds.kfold(5), ds.kfold(5, stratify="grade"), ds.kfold(5, balanced=True):
        with pytest.raises(errors.ArgumentError, match="pass key='query' to kfold"):
            trainer.train(folds[0][0], **options)
    saved = [each.save(tmp_path / str(place)) for place, each in enumerate(ds.kfold(5)[0])]
    even = dataset(query=np.arange(ROWS) // 10)
    for train, test in [
        saved,
        [each.persist() for each in ds.kfold(2)[0]],
        ds.kfold(5, key="w")[0],
        ds.time_folds(1, by="w")[0],
        (ds.sample(0.8), ds.sample(0.2, seed=1)),
        (ds.sample(0.8), ds),
        (even.slice(0, None, 2), even.slice(1, None, 2)),
    ]:
        with pytest.raises(
            errors.ArgumentError, match=r"queries of evaluation set 'valid_1' have other.*key='query'"
        ):
            trainer.train(train, evals=[train, test], **options)
    build = trainer.module.dmatrix if trainer.name == "xgboost" else trainer.module.dataset
    first, second = (build(each, label="grade", group="query") for each in saved)
    with pytest.raises(errors.ArgumentError, match="have other rows"):
        build(saved[1], label="grade", group="query", ref=first)
    with pytest.raises(errors.ArgumentError, match="have other rows"):
        trainer.train(first, evals=[second], **options)


def test_folds_that_keep_queries_whole_are_taken(trainer):
    ds = dataset(user=column("query") // 3)
    options = {"params": ranking(trainer), "label": "grade", "group": "query", "rounds": 2}
    for train, test in (ds.kfold(3, key=key)[0] for key in ("query", "user")):
        history = {}
        model = trainer.train(train, evals=[train, ds, test], evals_result=history, **options)
        assert model.best_score == history["valid_2"]["ndcg@3"][-1] > 0.5


def test_xgboost_refuses_weights_that_differ_within_a_query():
    with pytest.raises(errors.ArgumentError, match="weighs whole queries"):
        Trainer("xgboost").train(
            dataset(), params={"objective": "rank:ndcg"}, label="grade", group="query", weight="w"
        )


LINKS = {
    "xgboost": ["reg:squarederror", "count:poisson", "binary:logistic", "reg:tweedie"],
    "lightgbm": ["regression", "poisson", "binary", "tweedie", "cross_entropy", "cross_entropy_lambda"],
}
INVERSES = {
    **dict.fromkeys(["poisson", "tweedie"], np.exp),
    **dict.fromkeys(["binary", "cross_entropy"], lambda margin: 1 / (1 + np.exp(-margin))),
    "regression": lambda margin: margin,
    "cross_entropy_lambda": lambda margin: np.log1p(np.exp(margin)),
}


@pytest.mark.parametrize(("name", "objective"), [(name, each) for name in LINKS for each in LINKS[name]])
def test_an_offset_counts_in_training_and_in_scoring(name, objective, device, tmp_path):
    trainer, offset, y = Trainer(name), column("offset"), column("grade") > 1
    ds, params = dataset(device, y=y), {"objective": objective}
    model = trainer.train(ds, rounds=4, params=params, offset="offset", evals=[ds])
    theirs, score = alone(trainer, params, MATRIX, y, 4, offset=offset)
    if name == "xgboost":
        margins, values = (theirs(MATRIX, base_margin=offset, predict_type=kind) for kind in ("margin", "value"))
    else:
        margins = theirs(MATRIX, raw_score=True) + offset
        values = INVERSES[objective](margins)
    model.save(tmp_path / "model")
    assert (tmp_path / "model").read_bytes().startswith(b"coltile-model 2 ")
    for each in (model, trainer.module.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_same(each.predict(TABLE), values)
        assert each.best_score == pytest.approx(score, rel=1e-5)
    for data in (ds, ds.collect(), TABLE.to_pandas()):
        assert_same(model.predict(data, margin=True), margins)
    assert model.predict(TABLE[:0]).shape == (0,)


def test_each_class_has_an_offset_of_its_own(trainer):
    offsets = np.stack([column("offset"), column("w"), np.zeros(ROWS)], axis=1)
    y = column("grade") % 3
    with pytest.raises(errors.ArgumentError, match="each of the model's 3 outputs"):
        trainer.train(dataset(y=y), "multiclass", offset="offset")
    ds = dataset(y=y, zero=offsets[:, 2])
    model = trainer.train(ds, "multiclass", rounds=3, offset=["offset", "w", "zero"])
    theirs, _ = alone(trainer, trainer.params("multiclass"), MATRIX, y, 3, offset=offsets)
    if trainer.name == "xgboost":
        powers = np.exp(theirs(MATRIX, base_margin=offsets, predict_type="margin"))
    else:
        powers = np.exp(theirs(MATRIX, raw_score=True) + offsets)
    assert_same(model.predict(ds), powers / powers.sum(axis=1, keepdims=True))


def test_a_model_with_an_offset_never_scores_without_it(trainer):
    ds = dataset()
    model = trainer.train(ds, rounds=1, offset="offset")
    for data in (TABLE.drop_columns("offset"), ds.select("a", "b", "c"), ds.select("a", "b", "c").collect()):
        with pytest.raises(errors.ColumnNotFoundError, match="'offset'"):
            model.predict(data)
    with pytest.raises(errors.ArgumentError, match="'offset' is binned"):
        model.predict(ds.bin(ds.fit_bins("offset", max_bins=2)).persist())
    gappy = dataset(offset=[None, *column("offset")[1:].tolist()])
    for call in (lambda: model.predict(gappy), lambda: trainer.train(gappy, offset="offset")):
        with pytest.raises(errors.ArgumentError, match="offset 'offset' has nulls"):
            call()


@pytest.mark.parametrize(
    "classes",
    [
        ["no", "yes"],
        [1, 2],
        [-1, 1],
        [False, True],
        [0.0, 1.0],
        ["ash", "elm", "émeu"],
        [1, 2, 3],
        [2**40, 2**40 + 1, 2**40 + 2],
        [b"a", b"b", b"\xff"],
    ],
    ids=str,
)
def test_any_labels_are_classes_in_sorted_order(trainer, device, classes, tmp_path):
    positions, task = (column("grade") + 1) % len(classes), "binary" if len(classes) == 2 else "multiclass"
    ds = dataset(device, y=pa.array(classes).take(positions))
    model = trainer.train(ds, task, rounds=3, params={"num_class": None}, evals=[ds.slice(0, 1), ds])
    theirs, score = alone(trainer, trainer.params(task), MATRIX, positions, 3)
    assert_same(model.predict(TABLE), theirs(MATRIX))
    assert model.best_score == pytest.approx(score, rel=1e-5)
    model.save(tmp_path / "model")
    assert json.loads((tmp_path / "model").read_bytes().partition(b"\n")[2])["classes"]
    for each in (model, trainer.module.load(tmp_path / "model")):
        assert repr(each.classes.tolist()) == repr(classes)


def test_a_dictionary_has_the_classes_that_its_rows_use(trainer):
    y = pa.DictionaryArray.from_arrays(column("grade") % 2 * 2, ["oak", "unused", "ash"])
    assert trainer.train(dataset(y=y), "binary", rounds=1).classes.tolist() == ["ash", "oak"]


def test_numbers_that_are_positions_keep_their_places(trainer):
    model = trainer.train(dataset(y=1 + column("grade") % 2), "multiclass", rounds=5)
    assert model.classes.tolist() == [0, 1, 2]
    assert model.predict(TABLE)[:, 0].max() < 0.2
    assert trainer.train(dataset(y=np.ones(ROWS, int)), "binary", rounds=1).classes.tolist() == [0, 1]


def test_xgboost_still_takes_chances_for_a_binary_label():
    trainer, y = Trainer("xgboost"), column("w") / 2
    model = trainer.train(dataset(y=y), "binary", rounds=3)
    assert model.classes is None
    assert_same(model.predict(TABLE), alone(trainer, trainer.params("binary"), MATRIX, y, 3)[0](MATRIX))


def test_classes_that_do_not_suit_the_task_are_refused(trainer):
    def with_classes(*classes):
        return dataset(y=np.resize(classes, ROWS))

    for ds, task, evals, message in [
        (with_classes("a", "b", "c"), "binary", [], r"3 classes \(a, b, c\), but objective=.* is for two"),
        (with_classes("a", "b"), "multiclass", [], "num_class is 3: leave it out"),
        (with_classes("a"), "binary", [], "needs rows of two"),
        (with_classes("a", "b"), "regression", [], "needs numbers"),
        (with_classes("a", "b"), "binary", [with_classes("a", "z")], "'z' in some row, which is not among"),
        (with_classes("a", "b"), "binary", [with_classes(0, 1)], "has type int64, but the classes"),
        (with_classes("a", "b", None), "binary", [], "'y' has nulls"),
    ]:
        with pytest.raises(ct.ColtileError, match=message):
            trainer.train(ds, task, evals=evals)


@pytest.mark.parametrize("objective", ["multi:softmax", "binary:hinge"])
def test_positions_are_never_given_out_as_labels(objective):
    trainer, y = Trainer("xgboost"), column("grade") % 2
    with pytest.raises(errors.ArgumentError, match=r"Model\.classes"):
        trainer.train(dataset(y=y + 1), params={"objective": objective})
    assert set(trainer.train(dataset(y=y), params={"objective": objective}).predict(TABLE)) == {0, 1}


@pytest.mark.parametrize("params", [{}, {"multi_strategy": "multi_output_tree"}, {"objective": "binary:logistic"}])
def test_xgboost_takes_several_labels(device, params):
    trainer, y = Trainer("xgboost"), np.stack([column("grade") > 1, column("y") > 0], axis=1)
    ds = dataset(device, first=y[:, 0], second=y[:, 1])
    model = trainer.train(ds, rounds=3, params=params, label=["first", "second"], weight="w", evals=[ds])
    theirs, score = alone(trainer, params, MATRIX, y, 3, weight=column("w"))
    assert_same(model.predict(ds), theirs(MATRIX))
    assert (model.best_score, model.classes) == (pytest.approx(score, rel=1e-5), None)


def test_lightgbm_refuses_several_labels():
    with pytest.raises(errors.ArgumentError, match="takes one label"):
        Trainer("lightgbm").train(dataset(), label=["y", "w"])


def test_features_choose_the_columns_and_their_order(trainer):
    model = trainer.train(dataset(), rounds=4, features=["c", "a"])
    assert list(model.bins) == ["c", "a"]
    theirs, _ = alone(trainer, {}, MATRIX[:, [2, 0]], column("y"), 4)
    assert_same(model.predict(TABLE.select(["a", "c"])), theirs(MATRIX[:, [2, 0]]))
    for features, message in [
        (["a", "d"], "no column 'd'"),
        ([], "features is empty"),
    ]:
        with pytest.raises(ct.ColtileError, match=message):
            trainer.train(dataset(), features=features)


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_a_lightgbm_model_is_continued_as_lightgbm_would(device, task):
    trainer, y = Trainer("lightgbm"), column("grade") % (2 if task == "binary" else 3)
    library, params, ds = trainer.package, trainer.params(task), dataset(device, y=y)
    first = trainer.train(ds, task, rounds=3)
    model = trainer.train(ds.slice(300, None), task, rounds=4, init_model=first, evals=[ds])
    earlier = library.train(params, library.Dataset(MATRIX, y), 3)
    theirs = library.train(params, library.Dataset(MATRIX[300:], y[300:]), 4, init_model=earlier)
    assert_same(model.predict(TABLE), theirs.predict(MATRIX))
    assert_same(model.booster.predict(MATRIX), theirs.predict(MATRIX))
    np.testing.assert_array_equal(model.booster.feature_importance(), theirs.feature_importance())
    assert (model.booster.current_iteration(), first.booster.current_iteration()) == (7, 3)


def test_a_continued_model_keeps_its_classes_offset_and_count_of_rounds(trainer):
    option = "xgb_model" if trainer.name == "xgboost" else "init_model"
    ds = dataset(y=np.array(["ash", "elm", "oak"])[column("grade") % 3])
    first = trainer.train(ds, "multiclass", rounds=2)
    more = trainer.train(ds.filter(ct.col("y") != "ash"), "multiclass", rounds=1, **{option: first})
    assert more.classes.tolist() == ["ash", "elm", "oak"]
    ds = dataset()
    stopping = {"early_stopping_rounds": 2}
    stopping = stopping if trainer.name == "xgboost" else {"params": stopping}
    first, whole = (trainer.train(ds, rounds=rounds, offset="offset") for rounds in (2, 5))
    more = trainer.train(ds, rounds=3, offset="offset", evals=[ds], **stopping, **{option: first})
    assert_same(more.predict(TABLE), whole.predict(TABLE))
    assert more.best_iteration == (4 if trainer.name == "xgboost" else 5)
    with pytest.raises(errors.ArgumentError, match=r"trained with offset=\['offset'\]"):
        trainer.train(ds, **{option: first})
    with pytest.raises(errors.ArgumentError, match="must be a Model with the same features"):
        trainer.train(ds, offset="offset", **{option: first.booster})


def test_a_model_is_continued_on_a_store_that_has_gained_categories(trainer, tmp_path):
    option = "xgb_model" if trainer.name == "xgboost" else "init_model"
    first = trainer.train(binned(simple(300)).save(tmp_path / "store"), rounds=2)
    new = ct.from_arrow(pa.table({"x": [0.0] * 50, "tree": ["box"] * 50, "y": [9.0] * 50}), device="cpu")
    store = new.save(tmp_path / "store", mode="append", new_categories="extend")
    assert trainer.train(store, rounds=9, **{option: first}).predict(new)[0] == pytest.approx(9, abs=4)
    with pytest.raises(errors.ArgumentError, match="'tree' has other bins: train on the raw rows"):
        trainer.train(store.bin(first.bins), **{option: trainer.train(store, rounds=1)})
    with pytest.raises(errors.ArgumentError, match="another order"):
        trainer.train(store, features=list(first.bins)[::-1], **{option: first})
    more = trainer.train(store.bin(first.bins), rounds=2, features=list(first.bins), **{option: first})
    assert more.predict(new)[0] > first.predict(new)[0]
    fresh, rows = trainer.train(store, rounds=3), pa.table({"x": [0.0] * 3, "tree": ["box", "yew", "ash"]})
    assert_same(trainer.raw(fresh.booster, fresh.booster_input(rows)), fresh.predict(rows))


def test_a_random_forest_of_lightgbm_has_no_start():
    trainer, forest = Trainer("lightgbm"), {"boosting": "rf", "feature_fraction": 0.7}
    first = trainer.train(dataset(), rounds=2, params=forest)
    for options in ({"init_model": first}, {"params": forest, "offset": "offset"}):
        with pytest.raises(errors.ArgumentError, match="random forest"):
            trainer.train(dataset(), **options)


def test_mistakes_are_refused_before_any_feature_is_read(trainer):
    ds, reads = counts(dataset(gappy=[*range(ROWS - 1), None]))
    for options, message in [
        ({"params": {"max_dept": 3}}, "'max_dept' is no parameter of .*did you mean 'max_depth'"),
        ({"params": {"num_leaves" if trainer.name == "xgboost" else "gamma": 3}}, "is no parameter of"),
        ({"num_boost_rounds": 3}, "is no argument of .*train: did you mean 'num_boost_round'"),
        ({"params": {"monotone_constraints": {"d": 1}}}, "'d' is no feature"),
        ({"eval_set": [ds]}, "'eval_set' is no argument of .*train: did you mean 'evals'"),
        ({"params": {"max_bi": 3}}, "'max_bi' is no parameter of (?!.*'max_bin)"),
        ({"evals": [("test", ds)]}, r"must be \(Dataset, name\), but one ends in a Dataset$"),
        ({"weight": np.ones(ROWS)}, "weight takes the name of one of the Dataset's columns"),
        ({"label": np.ones(ROWS)}, "label takes the name of one of the Dataset's columns"),
        ({"label": "gappy"}, "label 'gappy' has nulls"),
        ({"evals": [ds.with_columns(y=ct.col("gappy"))]}, "label 'y' has nulls"),
        ({"evals": [ds.select("a", "b", "y")]}, "no column 'c'"),
        ({"offset": "exposure"}, "no column 'exposure'"),
    ]:
        with pytest.raises(ct.ColtileError, match=message):
            trainer.train(ds, **options)
    assert not reads
    trainer.train(ds, rounds=1)
    assert sum(reads) == ROWS


def test_parameters_that_the_trainer_has_are_taken(trainer):
    estimator = trainer.package.XGBRegressor if trainer.name == "xgboost" else trainer.package.LGBMRegressor
    params = estimator(n_jobs=1, random_state=0, reg_alpha=0.1, learning_rate=0.2).get_params()
    del params["n_estimators"]
    if trainer.name == "xgboost":
        names = set(params) - {"kwargs", "n_estimators", "callbacks", "early_stopping_rounds", "feature_types"}
        unused = {"scale_pos_weight": 1, "rate_drop": 0, "huber_slope": 1, "lambdarank_unbiased": False}
        from coltile.interop.xgboost.parameters import _known_names

        assert names - {"feature_weights"} <= _known_names()
        params |= unused | {"verbosity": 0, "eta": 0.2, "max_cached_hist_node": 999, "seed_per_iteration": True}
    assert trainer.train(dataset(), rounds=1, params=params).predict(TABLE).std() > 0


def test_an_empty_fold_names_the_way_to_even_ones(trainer):
    ds = dataset(shop=np.arange(ROWS) % 5)
    train, test = next(fold for fold in ds.kfold(5, key="shop") if not fold[1].count())
    with pytest.raises(errors.ArgumentError, match=r"'valid_0' has no rows.*balanced=True"):
        trainer.train(train, evals=[test])
    for train, test in ds.kfold(5, key="shop", balanced=True):
        assert trainer.train(train, rounds=1, evals=[test]).best_score > 0


def test_unmarked_codes_are_no_evaluation_set(trainer):
    ds = dataset()
    codes = ct.from_arrow(ds.codes().to_arrow().to_pandas(), device="cpu")
    with pytest.raises(errors.ArgumentError, match=r"has the type of its codes.*'valid_0'"):
        trainer.train(ds, evals=[codes])
    as_bytes = codes.bin(ds.bins)
    assert (
        trainer.train(ds, rounds=3, evals=[as_bytes]).best_score
        > trainer.train(ds, rounds=3, evals=[ds]).best_score
    )
