"""Scoring on one thread: coltile from a store's codes, and each peer from a matrix of raw floats in memory."""

import importlib
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import CORES, DATA, Result, best_of, in_fresh_process, synthetic_table

ROWS, DEEP_ROWS, TRAINING_ROWS, COLUMNS = 1_000_000, 20_000, 100_000, 32
RECORDS = 2000
MODELS = {
    # Name: trainer, rounds, parameters.
    "lightgbm": ("lightgbm", 100, {"objective": "binary", "num_leaves": 64, "verbosity": -1}),
    "xgboost": ("xgboost", 100, {"objective": "binary:logistic", "max_depth": 6}),
    "catboost": ("catboost", 100, {"loss_function": "Logloss", "depth": 6, "verbose": False}),
    "deep lightgbm": (
        "lightgbm",
        1000,
        {"objective": "binary", "max_depth": 10, "num_leaves": 1024, "learning_rate": 0.02, "verbosity": -1},
    ),
    "deep xgboost": ("xgboost", 1000, {"objective": "binary:logistic", "max_depth": 10, "eta": 0.02}),
}
FOLDER = DATA / "scoring"


def prepare():
    """Train the models on a label that depends on every column, and save other rows as a store. It is done once."""
    import numpy as np
    import pyarrow as pa

    import coltile as ct

    if (FOLDER / "_SUCCESS").exists():
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    table = synthetic_table(TRAINING_ROWS, COLUMNS, 0)
    values = np.nan_to_num(np.column_stack(table.columns))
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    pairs = (values[:, : COLUMNS // 2] * values[:, COLUMNS // 2 :]).clip(-2, 2)
    label = np.sin(values).sum(axis=1) + pairs.sum(axis=1) > np.random.default_rng(0).normal(size=len(table))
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


def compiled_call(booster, matrix, folder):
    """TL2cgen's C code for a LightGBM model. Neither compiling it nor converting the matrix is timed."""
    import tl2cgen
    import treelite

    library = Path(folder, "model.so")
    options = {"quantize": 1, "parallel_comp": CORES}
    tl2cgen.export_lib(treelite.frontend.from_lightgbm(booster), "gcc", library, options)
    predictor, rows = tl2cgen.Predictor(library, nthread=1), tl2cgen.DMatrix(matrix.astype("float64"))
    return lambda: predictor.predict(rows).ravel()


def batch_seconds(name, rows, compiled):
    """Ours, the trainer's, and if asked the compiled model's. All must give the same scores."""
    import numpy as np

    import coltile as ct

    model = ct.load_model(FOLDER / name)
    matrix = np.column_stack(synthetic_table(ROWS, COLUMNS, 1)[:rows].columns)
    calls = [
        lambda: model.predict(ct.open_store(FOLDER / "store", device="cpu").slice(0, rows)),
        trainers_call(MODELS[name][0], model.booster, matrix),
    ]
    with tempfile.TemporaryDirectory() as folder:
        calls += [compiled_call(model.booster, matrix, folder)] if compiled else []
        ours, *others = (call() for call in calls)
        for scores in others:
            np.testing.assert_allclose(ours, scores, atol=1e-6)
        return best_of(calls, repeats=2)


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


def run() -> list[Result]:
    in_fresh_process(prepare)
    results, small, deep = (
        [],
        "score 1M x 32, 100 trees of 64 leaves",
        "score 20,000 x 32, 1,000 trees of depth 10",
    )
    can_compile = bool(find_spec("tl2cgen") and shutil.which("gcc"))
    for name, work, rows, peer_name, target in [
        ("lightgbm", small, ROWS, "LightGBM", 15),
        ("xgboost", small, ROWS, "XGBoost", 4),
        ("catboost", f"{small}, symmetric", ROWS, "CatBoost", None),
        ("deep lightgbm", deep, DEEP_ROWS, "LightGBM", 1),
        ("deep xgboost", deep, DEEP_ROWS, "XGBoost", 1),
    ]:
        compiled = can_compile and name == "lightgbm"
        ours, theirs, *others = in_fresh_process(batch_seconds, name, rows, compiled, cores=1).value
        results.append(Result(work, ours, "s", peer_name, theirs, target))
        results += [Result(work, ours, "s", "TL2cgen, compiled", seconds) for seconds in others]
    from_dict, from_row, theirs = (1000 * seconds for seconds in in_fresh_process(record_seconds, cores=1).value)
    for kind, ours in {"a dict": from_dict, "a pandas row": from_row}.items():
        results.append(Result(f"score one record, {kind}", ours, "ms", "LightGBM, on an array", theirs, 1 / 3))
    return results
