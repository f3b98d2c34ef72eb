"""What both trainers promise alike: exact models, the checks on their input, and the model file."""

import gc
import hashlib
import json
import pickle
import subprocess
import sys
import warnings
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from sklearn.metrics import roc_auc_score

import coltile as ct
from coltile import errors
from examples.flights import FEATURES
from tests.support.trainers import ROWS, Trainer, as_matrix, binned, simple, with_label


@pytest.fixture(params=["xgboost", "lightgbm"])
def trainer(request):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ct.ColtileWarning)
        yield Trainer(request.param)


def awkward():
    """A column of each kind, all of which the label depends on, as it does on their being missing."""
    random = np.random.default_rng(1)
    extremes = np.array([-np.inf, -1e305, -3, 0, 4, 1e30, np.inf])
    values = {
        "double": (random.normal(size=ROWS) * 1e3, pa.float64()),
        "single": (random.lognormal(size=ROWS).astype(np.float32), pa.float32()),
        "half": (random.normal(size=ROWS).astype(np.float16), pa.float16()),
        "extreme": (random.choice(np.delete(extremes, 1), ROWS), pa.float64()),
        "small": (random.integers(-3, 4, ROWS), pa.int8()),
        "large": (random.integers(0, 10**12, ROWS), pa.int64()),
        "flag": (random.random(ROWS) < 0.5, pa.bool_()),
        "when": (1_357_000_000_000 + 3_600_000 * random.integers(0, 9000, ROWS), pa.timestamp("ms", "UTC")),
        "day": (random.integers(15_000, 15_400, ROWS).astype(np.int32), pa.date32()),
        "constant": (np.full(ROWS, 7.0), pa.float64()),
        "tree": (random.choice(["ash", "elm", "oak", "fir", "émeu", "box"], ROWS), pa.string()),
        "shop": (random.choice([-5, 3, 70, 10**10], ROWS), pa.int64()),
    }
    columns, y = {}, np.zeros(ROWS)
    for name, (array, type) in values.items():
        missing = random.random(ROWS) < 0.15
        ranks = np.unique(array, return_inverse=True)[1]
        y += np.where(missing, 3, np.sin(9 * ranks / max(ranks.max(), 1)))
        columns[name] = pa.array(array, mask=missing).cast(type)
    nothing = {"no_number": pa.nulls(ROWS, pa.float64()), "no_label": pa.nulls(ROWS, pa.string())}
    return pa.table({**columns, **nothing, "y": y})


def probes(table, bins, rows=6000):
    """Rows that mix values on and beside every edge with extreme, missing and unseen ones."""
    random, columns = np.random.default_rng(2), {}
    for name, feature in bins.items():
        type = table[name].type
        if feature.categorical:
            pool = pa.array([*feature.categories.tolist(), "unseen" if type == pa.string() else 4], type)
        elif type == pa.bool_():
            pool = pa.array([False, True])
        elif pa.types.is_floating(type):
            edges = feature.edges
            far = np.resize(np.array([np.inf, -np.inf, np.nan, 0.0, -0.0, 6e4, -6e4], edges.dtype), len(edges) + 7)
            near = [np.nextafter(edges, edges.dtype.type(side)) for side in (-np.inf, np.inf)]
            pool = np.concatenate([edges, *near, far])
            # LightGBM reads these as 0.
            pool = pa.array(pool[(pool == 0) | ~(np.abs(pool.astype(np.float64)) <= 1e-35)])
        else:
            edges = feature.edges.astype(f"int{type.bit_width}")
            pool = pa.array(np.concatenate([edges - 1, edges, edges + 1])).cast(type)
        columns[name] = pool.take(pa.array(random.integers(0, len(pool), rows), mask=random.random(rows) < 0.1))
    return pa.table(columns)


@pytest.mark.parametrize("max_bins", [2, 255, 1000])
def test_the_raw_booster_agrees_with_the_codes(trainer, max_bins, tmp_path):
    table = awkward()
    model = trainer.train(binned(table, max_bins=max_bins, categorical="shop"), rounds=40)
    rows = probes(table, model.bins)
    expected, matrix = model.predict(rows), as_matrix(rows, model.bins)
    assert np.corrcoef(model.predict(table), table["y"])[0, 1] > 0.9
    model.save(tmp_path / "model")
    loaded = trainer.module.load(tmp_path / "model")
    for booster in (model.booster, trainer.reloaded(model.booster, tmp_path), loaded.booster):
        np.testing.assert_array_equal(trainer.raw(booster, matrix), expected)
    np.testing.assert_array_equal(trainer.raw(model.booster, model.booster_input(rows)), expected)
    np.testing.assert_array_equal(loaded.predict(rows), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(loaded)).predict(rows), expected)


@pytest.mark.parametrize("count", [14, 15, 16, 255, 256, 66_000])
@pytest.mark.parametrize("categorical", [(), "x"])
@pytest.mark.slow
def test_every_code_has_a_bin_of_its_own(trainer, count, categorical):
    odd = [0, count // 2, count - 1]
    x = np.concatenate([np.arange(count), np.repeat(odd, 100)])
    table = pa.table({"x": pa.array([*x.tolist(), None]), "y": np.append(np.isin(x, odd), False)})
    ds = binned(table, max_bins=count, max_categories=count, categorical=categorical)
    params = {"learning_rate": 1.0}
    if trainer.name == "lightgbm":
        params |= {"min_data_in_leaf": 1, "min_data_per_group": 1, "cat_smooth": 0, "cat_l2": 0}
    model = trainer.train(ds, rounds=4, params=params)
    np.testing.assert_array_equal(model.predict(ds) > 0.5, table["y"])
    np.testing.assert_array_equal(trainer.raw(model.booster, as_matrix(table, model.bins)), model.predict(table))


def test_a_first_training_and_its_raw_booster_give_no_warning(trainer):
    code = (
        "import sys; from tests.support.trainers import Trainer, binned, simple;"
        "Trainer(sys.argv[1]).train(binned(simple(300))).booster"
    )
    ended = subprocess.run([sys.executable, "-c", code, trainer.name], capture_output=True, text=True, check=True)
    assert "Warning" not in ended.stderr


def test_one_split_can_part_any_set_of_categories(trainer):
    table = simple().select(["tree"])
    table = table.append_column("y", pc.is_in(table["tree"], pa.array(["ash", "fir", "yew"])))
    params = {"max_depth": 1, "learning_rate": 1.0, "max_cat_to_onehot": 4}
    model = trainer.train(binned(table), rounds=1, params=params)
    np.testing.assert_array_equal(model.predict(table) > 0.5, table["y"])


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_all_kinds_of_input_give_one_answer(trainer, task, device):
    table = simple(700)
    y = table["y"].to_numpy()
    table = with_label(table, {"regression": y, "binary": y > 1, "multiclass": np.digitize(y, [0, 2])}[task])
    ds = binned(table, device, partition_rows=333)
    model = trainer.train(ds, task, rounds=4)
    expected = trainer.raw(model.booster, as_matrix(table, model.bins))
    assert expected.shape == ((700, 3) if task == "multiclass" else (700,))
    frame = table.to_pandas()[["y", "tree", "x"]].assign(other=object())
    frame["tree"] = pd.Categorical(frame["tree"], ["yew", "box", "oak", "fir", "elm", "ash"])
    raw = ct.from_arrow(table.drop_columns("y"), device=device, partition_rows=333)
    for data in (ds, raw, ds.collect(), raw.collect(), table, frame):
        np.testing.assert_allclose(model.predict(data), expected, rtol=1e-5 if device != "cpu" else 0)
    np.testing.assert_array_equal(model.predict(ds.codes().to_arrow(), binned=True), expected)
    for nothing in (table[:0], frame[:0], ds.filter(ct.col("y").is_null())):
        assert model.predict(nothing).shape == expected[:0].shape
    if task == "binary":
        np.testing.assert_allclose(1 / (1 + np.exp(-model.predict(table, margin=True))), expected, rtol=1e-5)


def test_codes_are_not_taken_for_values(trainer):
    ds = binned(simple(200).drop_columns("tree"))
    model, codes = trainer.train(ds), pa.table(ds.codes().to_arrow().to_pandas())
    for data in (codes, codes.to_pandas(), ct.from_arrow(codes), ct.from_arrow(codes).collect()):
        with pytest.raises(errors.ArgumentError, match="type of its codes"):
            model.predict(data)
        np.testing.assert_array_equal(model.predict(data, binned=True), model.predict(ds))
    np.testing.assert_array_equal(model.predict(ds, binned=True), model.predict(codes, binned=True))
    values = pa.table({"x": codes["x"].cast("float64")})
    np.testing.assert_array_equal(model.predict(codes, binned=False), model.predict(values))
    # Bins that were fitted on bytes take bytes for values.
    assert len(trainer.train(binned(codes)).predict(codes)) == 200


def test_a_frame_of_missing_values_needs_no_types(trainer):
    model = trainer.train(binned(simple()))
    expected = trainer.raw(model.booster, np.full((1, 2), np.nan))
    np.testing.assert_array_equal(model.predict(pd.DataFrame({"x": [None], "tree": [np.nan]})), expected)


def test_partitions_do_not_change_the_model(trainer):
    table = awkward()
    whole, cut = (trainer.train(binned(table, partition_rows=rows).sample(0.7)) for rows in (None, 777))
    np.testing.assert_array_equal(whole.predict(table), cut.predict(table))


def test_bundled_columns_train_as_plain_ones(trainer, tmp_path):
    random = np.random.default_rng(3)
    owner, values = random.integers(0, 8, ROWS), random.integers(1, 9, ROWS)
    table = pa.table({**{f"s{n}": values * (owner == n) for n in range(8)}, "y": values * np.sin(owner)})
    plain = binned(table)
    saved = plain.save(tmp_path / "store")
    store = saved.collect()
    assert store.feature("s0").column == store.feature("s1").column
    np.testing.assert_array_equal(trainer.train(saved).predict(saved), trainer.train(plain).predict(table))


def test_zero_as_missing(trainer):
    x = np.random.default_rng(4).choice([-2, -1, 0, np.nan, 1, 2], ROWS)
    ds = binned(pa.table({"x": x, "y": np.where(np.nan_to_num(x) == 0, 9, x)}), zero_as_missing=True)
    probe = np.array([-2, -1, -0.5, 0, -0.0, np.nan, 0.5, 1, 2, np.inf])
    model = trainer.train(ds)
    if trainer.name == "xgboost":
        raw = model.booster.inplace_predict(probe[:, None], missing=0)
    else:
        raw = model.booster.predict(probe[:, None])
    np.testing.assert_array_equal(raw, model.predict(pa.table({"x": probe})))
    assert raw[3] == raw[5] > raw[8]


@pytest.mark.parametrize(
    ("values", "blind"),
    [
        ([2**60, 2**60 + 1], ["xgboost", "lightgbm"]),
        ([20131230, 20131231, 20131232, 20131233], ["xgboost"]),
        (np.datetime64("2024-01-03", "ns") + np.arange(2), ["xgboost", "lightgbm"]),
        ([1.0, 1.0 + 1e-12], ["xgboost"]),
        ([0.0, 1e-37], ["lightgbm"]),
    ],
)
def test_a_booster_that_cannot_tell_two_bins_apart_is_refused(trainer, values, blind, tmp_path):
    y = np.arange(400) % len(values)
    table = pa.table({"fine": np.zeros(400), "close": np.array(values)[y], "y": y})
    model = trainer.train(binned(table), params={"learning_rate": 1.0})
    np.testing.assert_allclose(model.predict(table), y, atol=0.01)
    model.save(tmp_path / "model")
    for each in model, ct.load_model(tmp_path / "model"):
        if trainer.name in blind:
            with pytest.raises(errors.ExportError, match=r"values of 'close'.*Model\.predict"):
                each.booster  # noqa: B018
        else:
            np.testing.assert_array_equal(trainer.raw(each.booster, each.booster_input(table)), each.predict(table))


def test_close_bins_that_no_tree_parts_do_not_bar_the_booster(trainer):
    row = np.arange(400)
    table = pa.table({"close": 2**60 + row % 2, "x": row // 2 % 5, "y": row // 2 % 5 == 3})
    model = trainer.train(binned(table), params={"max_depth": 2})
    np.testing.assert_array_equal(trainer.raw(model.booster, model.booster_input(table)), model.predict(table))


@pytest.mark.parametrize("zero_as_missing", [False, True])
def test_booster_input_keeps_tiny_values_apart_from_zero(trainer, zero_as_missing):
    x = np.resize([-1.0, 0.0, 1.0], 300)
    model = trainer.train(binned(pa.table({"x": x, "y": x + 5 * (x == 0)}), zero_as_missing=zero_as_missing))
    rows = pa.table({"x": [-1e-30, -1e-36, -1e-44, -1e-300, 0, 1e-300, 1e-44, 1e-36, 1e-30]})
    np.testing.assert_array_equal(trainer.raw(model.booster, model.booster_input(rows)), model.predict(rows))


def test_weights_count(trainer):
    table = pa.table({"x": np.zeros(200), "y": [0, 1] * 100, "w": [1, 3] * 100})
    np.testing.assert_allclose(trainer.train(binned(table), weight="w").predict(table), 0.75, atol=1e-3)


def test_early_stopping_keeps_the_best_round(trainer, tmp_path):
    ds, held_out, history = binned(simple(500)), simple(500, seed=1), {}
    if trainer.name == "xgboost":
        options, first = {"early_stopping_rounds": 3, "evals_result": history}, 0
    else:
        callbacks = [trainer.package.early_stopping(3, verbose=False), trainer.package.record_evaluation(history)]
        options, first = {"callbacks": callbacks}, 1
    model = trainer.train(ds, rounds=300, evals=[(ct.from_arrow(held_out, device="cpu"), "held")], **options)
    (losses,) = history["held"].values()
    best = int(np.argmin(losses))
    assert len(losses) == best + 4
    model.save(tmp_path / "model")
    for each in (model, trainer.module.Model.load(tmp_path / "model")):
        assert each.best_iteration == each.booster.best_iteration == best + first
        predicted = each.predict(held_out)
        np.testing.assert_array_equal(predicted, trainer.train(ds, rounds=best + 1).predict(held_out))
        np.testing.assert_array_equal(predicted, trainer.raw(each.booster, as_matrix(held_out, each.bins)))
    error = np.mean((predicted - held_out["y"].to_numpy()) ** 2)
    assert losses[best] == pytest.approx(error**0.5 if trainer.name == "xgboost" else error, rel=1e-5)


def test_any_column_name_works_and_maps_back(trainer, tmp_path):
    names = [
        "a[0]",
        "a%5B0%5D",
        "x<1",
        "a b",
        "a_b",
        '{"k":1,}',
        "two\nlines",
        "Tree=0",
        "größe",
        "50%",
        "\\u1",
        "",
    ]
    random = np.random.default_rng(5)
    columns = {name: random.random(500) for name in names}
    table = pa.table({**columns, "y": sum(columns.values())})
    model = trainer.train(binned(table))
    booster = trainer.reloaded(model.booster, tmp_path)
    spelled = booster.feature_names if trainer.name == "xgboost" else booster.feature_name()
    assert dict(zip(names, spelled, strict=True)) == model.feature_names
    assert [unquote(name) for name in spelled[:-1]] == names[:-1]
    assert {"a_b", "größe", "50%"} < set(spelled)
    np.testing.assert_array_equal(trainer.raw(booster, as_matrix(table, model.bins)), model.predict(table))


@pytest.mark.slow
def test_the_booster_maps_a_frame_by_label_without_coltile(trainer, tmp_path):
    table = simple().append_column("shop", pa.array(np.arange(ROWS) % 3 * 10))
    table = with_label(table, pc.add(table["y"], table["shop"]))
    model = trainer.train(binned(table, categorical="shop"))
    frame = table.drop_columns("y").to_pandas().query("tree != 'ash' and shop > 0")
    frame.to_parquet(tmp_path / "rows.parquet")
    model.booster.save_model(tmp_path / "booster.json")
    method = "inplace_predict" if trainer.name == "xgboost" else "predict"
    script = f"""
import sys
sys.modules["coltile"] = sys.modules["sklearn"] = None
import numpy, pandas, {trainer.name} as library
frame = pandas.read_parquet("rows.parquet").astype({{"tree": "category", "shop": "category"}})
numpy.save("scores.npy", library.Booster(model_file="booster.json").{method}(frame))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "scores.npy"), model.predict(frame))


@pytest.mark.parametrize(
    ("label", "error", "message"),
    [
        ([1.0, None, 0.0], errors.ArgumentError, "'y' has nulls"),
        ([1.0, np.nan, 0.0], errors.ArgumentError, "'y' has values that are NaN"),
        ([1.0, 1e300, 0.0], errors.ArgumentError, "infinite as float32"),
        (["a", "b", "a"], errors.ColumnTypeError, "'y' has type string"),
    ],
)
def test_bad_labels_are_refused(trainer, label, error, message):
    with pytest.raises(error, match=message):
        trainer.train(binned(pa.table({"x": [1, 2, 3], "y": label})))
    gc.collect()


def test_bad_inputs_are_refused(trainer):
    table = simple(200).append_column("w", pa.array(np.arange(200) - 1))
    raw, ds = ct.from_arrow(table, device="cpu"), binned(table)
    nothing = ds.filter(ct.col("y") > 99)
    for data, options, message in [
        (raw.select("y"), {}, "there is no other column"),
        (table, {}, "must be a coltile Dataset"),
        (raw.bin(raw.fit_bins(max_bins=9)).persist(), {}, "'y' is binned"),
        (ds, {"label": "why"}, "no column 'why'"),
        (ds, {"weight": "w"}, "'w' has negative"),
        (ds.with_columns(w=0), {"weight": "w"}, "'w' is 0 in every row of the training set"),
        (ds, {"weight": "x", "features": "x"}, "weight 'x' cannot also be a feature"),
        (nothing, {}, "training set has no rows"),
        (ds, {"evals": [nothing]}, "'valid_0' has no rows"),
        (ds, {"evals": [binned(table, max_bins=4).persist()]}, "'x' already holds the codes of other bins"),
        (ds, {"evals": [ds.select("x", "y")]}, "no column 'tree'"),
        (ds, {"evals": [(ds, "a"), (ds, "a")]}, "a name of its own"),
        (ds, {"evals": ds}, "must be a list"),
        (ds, {"evals": (ds, "a")}, "must be a list"),
        (ds, {"evals": None}, "must be a list"),
        (ds.collect(), {}, "collected from"),
        (ds, {"params": {"max_bin": 16}}, "max_bin=16.*fit_bins"),
    ]:
        with pytest.raises(ct.ColtileError, match=message):
            trainer.train(data, **options)
    model = trainer.train(ds)
    for data, options, message in [
        ("rows.parquet", {}, "takes a Dataset"),
        (table.select(["x"]), {}, "no column 'tree'"),
        (pa.table({"x": ["a"], "tree": ["a"]}), {}, "'x' has type string"),
        (binned(table, max_bins=4).persist(), {}, "other bins"),
        (pa.table({"x": [1], "tree": [6]}), {"binned": True}, "'tree' must hold codes from 0 to 5"),
    ]:
        with pytest.raises(ct.ColtileError, match=message):
            model.predict(data, **options)


def test_the_model_file_is_as_documented_and_refuses_damage(trainer, tmp_path):
    model, path = trainer.train(binned(simple(200))), tmp_path / "model"
    path.write_text("an older file")
    model.save(path)
    assert list(tmp_path.iterdir()) == [path]
    good = path.read_bytes()
    header, body = good.split(b"\n", 1)
    assert header.decode() == f"coltile-model 2 {hashlib.sha256(body).hexdigest()}"
    assert list(json.loads(body)) == [
        "trainer",
        "bins",
        "model",
        "best_iteration",
        "best_score",
        "classes",
        "offsets",
        "trainer_only",
    ]
    other = Trainer("xgboost" if trainer.name == "lightgbm" else "lightgbm")
    with pytest.raises(errors.DataError, match=f"a model of {trainer.name}: open it with coltile.load_model"):
        other.module.load(path)
    for content, message in [
        (good[:-9], "checksum"),
        (good.replace(b"ash", b"asp"), "checksum"),
        (good.replace(b"model 2", b"model 4", 1), "newer coltile"),
        (b"", "not a file that Model.save"),
        (pickle.dumps(model), "not a file that Model.save"),
    ]:
        path.write_bytes(content)
        with pytest.raises(errors.DataError, match=message):
            trainer.module.load(path)
    with pytest.raises(errors.SourceNotFoundError):
        trainer.module.load(tmp_path / "absent")


def test_a_models_path_is_local_and_may_start_at_home(trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = trainer.train(binned(simple(200)))
    model.save("~/model")
    assert trainer.module.load("~/model").bins == trainer.module.load(tmp_path / "model").bins
    for call in (model.save, trainer.module.load):
        with pytest.raises(errors.ArgumentError, match="not a local path"):
            call("memory://model")


def test_a_failed_save_leaves_the_old_model(trainer, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    model, path = trainer.train(binned(simple(200))), tmp_path / "model"
    path.write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(errors.StorageError, match="No space"):
        model.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
def test_the_flights_are_exact_and_as_accurate_as_with_the_trainers_own_bins(trainer, flights_table):
    table = flights_table.filter(pc.is_valid(flights_table["late"]))[::4]
    table = table.select(FEATURES).append_column("y", table["late"])
    ds, y, fold = binned(table), table["y"].to_numpy(), np.random.default_rng(0).integers(0, 5, len(table))
    matrix, library = as_matrix(table, ds.bins), trainer.package
    params, ours, theirs = trainer.params("binary") | {"learning_rate": 0.2}, [], []
    for test in (fold == number for number in range(5)):
        model = trainer.train(ds.take(~test), "binary", rounds=15, params=params)
        if trainer.name == "xgboost":
            own = library.DMatrix(matrix[~test], y[~test], feature_types=["q"] * 12 + ["c"] * 3, nthread=1)
        else:
            own = library.Dataset(matrix[~test], y[~test], categorical_feature=[12, 13, 14])
        predicted = model.predict(ds.take(test))
        np.testing.assert_array_equal(trainer.raw(model.booster, matrix[test]), predicted)
        ours.append(roc_auc_score(y[test], predicted))
        theirs.append(roc_auc_score(y[test], trainer.raw(library.train(params, own, 15), matrix[test])))
    assert np.mean(ours) == pytest.approx(np.mean(theirs), abs=0.002)
    rows = probes(table, model.bins)
    np.testing.assert_array_equal(trainer.raw(model.booster, as_matrix(rows, model.bins)), model.predict(rows))
