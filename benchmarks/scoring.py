"""Scoring on one thread: coltile from a store's codes, and each peer from a matrix of raw floats in memory."""

import importlib
import time
import timeit

from benchmarks.harness import DATA, Result, best_of, in_fresh_process, parquet_folder, synthetic_table

ROWS, TRAINING_ROWS, COLUMNS = 1_000_000, 100_000, 32
RECORDS = 2000
MODELS = {
    # Name: trainer, rounds, parameters.
    "lightgbm": ("lightgbm", 100, {"objective": "binary", "num_leaves": 64, "verbosity": -1}),
    "xgboost": ("xgboost", 100, {"objective": "binary:logistic", "max_depth": 6}),
    "catboost": ("catboost", 100, {"loss_function": "Logloss", "depth": 6, "verbose": False}),
}
FOLDER = DATA / "scoring"


def labelled_rows():
    """The label depends on every column."""
    import numpy as np

    table = synthetic_table(TRAINING_ROWS, COLUMNS, 0)
    values = np.nan_to_num(np.column_stack(table.columns))
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    pairs = (values[:, : COLUMNS // 2] * values[:, COLUMNS // 2 :]).clip(-2, 2)
    label = np.sin(values).sum(axis=1) + pairs.sum(axis=1) > np.random.default_rng(0).normal(size=len(table))
    return table, label


def prepare():
    """Train the models, and save other rows as a store. It is done once."""
    import pyarrow as pa

    import coltile as ct

    if (FOLDER / "_SUCCESS").exists():
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    table, label = labelled_rows()
    ds = ct.from_arrow(table.append_column("label", pa.array(label)), device="cpu")
    bins = ds.fit_bins(table.column_names)
    ct.from_arrow(synthetic_table(ROWS, COLUMNS, 1), device="cpu").bin(bins).save(
        FOLDER / "store", mode="overwrite"
    )
    for name, (trainer, rounds, params) in MODELS.items():
        module = importlib.import_module(f"coltile.interop.{trainer}")
        module.train(params, ds.bin(bins), label="label", num_boost_round=rounds).save(FOLDER / name)
    (FOLDER / "_SUCCESS").touch()


def trainers_call(trainer, booster, matrix):
    """The trainer's quickest way from a matrix to predictions."""
    import numpy as np

    if trainer == "lightgbm":
        return lambda: booster.predict(matrix, num_threads=1)
    if trainer == "xgboost":
        booster.set_param({"nthread": 1})
        return lambda: booster.inplace_predict(matrix)
    by_column = np.asfortranarray(matrix)
    return lambda: booster.predict(by_column, "Probability", thread_count=1)[:, 1]


def batch_seconds(name):
    """Ours and the trainer's. Both must give the same scores."""
    import numpy as np

    import coltile as ct

    model = ct.load_model(FOLDER / name)
    matrix = np.column_stack(synthetic_table(ROWS, COLUMNS, 1).columns)
    calls = [
        lambda: model.predict(ct.open_store(FOLDER / "store", device="cpu")),
        trainers_call(MODELS[name][0], model.booster, matrix),
    ]
    np.testing.assert_allclose(calls[0](), calls[1](), atol=1e-6)
    return best_of(calls, repeats=2)


def imported_seconds(trainer):
    """From Parquet, with a model that the trainer has made alone: ours and the trainer's."""
    import dask
    import numpy as np
    import pyarrow.parquet as pq

    import coltile as ct

    folder = parquet_folder("scored", 1, lambda _: synthetic_table(ROWS, COLUMNS, 1))
    library, (_, rounds, params) = importlib.import_module(trainer), MODELS[trainer]
    table, labels = labelled_rows()
    container = library.Dataset if trainer == "lightgbm" else library.DMatrix
    names = {"feature_name" if trainer == "lightgbm" else "feature_names": table.column_names}
    booster = library.train(params, container(np.column_stack(table.columns), labels, **names), rounds)
    model = ct.import_model(booster)
    calls = [
        lambda: model.predict(ct.read_parquet(folder, device="cpu")),
        lambda: trainers_call(
            trainer, booster, np.column_stack(pq.read_table(folder, use_threads=False).columns)
        )(),
    ]
    with dask.config.set(num_workers=1):
        np.testing.assert_allclose(calls[0](), calls[1](), atol=1e-6)
        return best_of(calls, repeats=1)


def record_seconds():
    """For one record: ours from a dict, ours from a pandas row, and LightGBM's from a ready array."""
    import numpy as np

    import coltile as ct

    model, table = ct.load_model(FOLDER / "lightgbm"), synthetic_table(RECORDS, COLUMNS, 1)
    dicts, arrays = table.to_pylist(), list(np.column_stack(table.columns)[:, None, :])
    rows, booster = [row for _, row in table.to_pandas().iterrows()], model.booster
    calls = [
        lambda: [model.predict(record) for record in dicts],
        lambda: [model.predict(row) for row in rows],
        lambda: [booster.predict(array, num_threads=1) for array in arrays],
    ]
    for call in calls[:2]:
        np.testing.assert_allclose(call(), calls[2]())
    return [seconds / RECORDS for seconds in best_of(calls)]


def prepared_record_seconds():
    """Processor time for one record: ours from a raw dict, making five features, and LightGBM's from an array."""
    import numpy as np

    import coltile as ct

    table = synthetic_table(TRAINING_ROWS // 10, COLUMNS, 0)
    a, b, c, d, e, f, label = map(ct.col, table.column_names[:7])
    derived = {
        "ratio": a / (b.abs() + 1),
        "logged": c.abs().log1p(),
        "capped": d.fill_null(0).clip(-1, 1),
        "rising": ct.when(e > f).then(e - f).otherwise(0),
        "band": (f * 10).floor(),
    }
    ds = ct.from_arrow(table, device="cpu").with_columns(**derived, label=(a + label).fill_null(0) > e.fill_null(0))
    _, rounds, params = MODELS["lightgbm"]
    train = importlib.import_module("coltile.interop.lightgbm").train
    model = train(params, ds, label="label", features=[*table.column_names, *derived], num_boost_round=rounds)
    dicts, booster = table[:RECORDS].to_pylist(), model.booster
    arrays = list(np.column_stack(ds.select(*model.bins).to_arrow()[:RECORDS].columns)[:, None, :])
    calls = [
        lambda: [model.predict(record) for record in dicts],
        lambda: [booster.predict(array, num_threads=1) for array in arrays],
    ]
    np.testing.assert_allclose(calls[0](), calls[1]())
    return [min(timeit.repeat(call, timer=time.process_time, number=1, repeat=3)) / RECORDS for call in calls]


def run() -> list[Result]:
    in_fresh_process(prepare)
    results = []
    for peer, target in {"LightGBM": 15, "XGBoost": 4, "CatBoost": None}.items():
        ours, theirs = in_fresh_process(batch_seconds, peer.lower(), cores=1).value
        results.append(Result("score 1M x 32, 100 trees of 64 leaves", ours, "s", peer, theirs, target))
    for peer, target in {"LightGBM": 10, "XGBoost": 4}.items():
        ours, theirs = in_fresh_process(imported_seconds, peer.lower(), cores=1).value
        results.append(Result("the same from Parquet, with an imported model", ours, "s", peer, theirs, target))
    from_dict, from_row, theirs = (1000 * seconds for seconds in in_fresh_process(record_seconds, cores=1).value)
    for kind, ours in {"a dict": from_dict, "a pandas row": from_row}.items():
        results.append(Result(f"score one record, {kind}", ours, "ms", "LightGBM, on an array", theirs, 1 / 3))
    ours, theirs = (1000 * seconds for seconds in in_fresh_process(prepared_record_seconds, cores=1).value)
    results.append(
        Result("score one record, five features to make", ours, "ms", "LightGBM, on an array", theirs, 1 / 10)
    )
    return results
