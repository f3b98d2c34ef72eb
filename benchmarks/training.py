"""Five training folds as each trainer's own container: from a saved store, and from Parquet without coltile.

Every contender builds one fold, drops it, and builds the next. The store is built beforehand and is not timed.
"""

import tempfile
from pathlib import Path

from benchmarks.harness import CORES, Result, in_fresh_process, parquet_folder, synthetic_table

FOLDS = 5
FILES, FILE_ROWS, COLUMNS = 4, 1_000_000, 32
FEATURES = [f"f{number}" for number in range(COLUMNS)]
ROUNDS = 50
PARAMS = {
    "xgboost": {"objective": "binary:logistic", "max_depth": 6, "learning_rate": 0.1, "nthread": CORES},
    "lightgbm": {"objective": "binary", "num_leaves": 63, "num_threads": CORES, "verbosity": -1},
}


def labelled_table(number):
    import pyarrow.compute as pc

    table = synthetic_table(FILE_ROWS, COLUMNS, number)
    return table.append_column("label", pc.greater(table["f0"], 0).cast("float32"))


def save_store(folder, path):
    import coltile as ct

    ds = ct.read_parquet(folder, device="cpu")
    ds.bin(ds.fit_bins(FEATURES)).save(path)


def from_store(trainer, path):
    import importlib

    import coltile as ct

    module, rows = importlib.import_module(f"coltile.interop.{trainer}"), 0
    for train, _ in ct.open_store(path, device="cpu").kfold(FOLDS):
        if trainer == "xgboost":
            rows += module.dmatrix(train, label="label").num_row()
        else:
            rows += module.dataset(train, label="label").num_data()
    return rows


def read_arrays(folder):
    """A float32 matrix, its labels and their folds. Batch by batch, so that the table is never held twice."""
    import numpy as np
    import pyarrow.parquet as pq

    files = [pq.ParquetFile(path) for path in sorted(Path(folder).glob("*.parquet"))]
    rows = sum(file.metadata.num_rows for file in files)
    matrix, labels, done = np.empty((rows, COLUMNS), np.float32), np.empty(rows, np.float32), 0
    for file in files:
        for batch in file.iter_batches():
            matrix[done : done + len(batch)] = batch.select(FEATURES).to_tensor().to_numpy()
            labels[done : done + len(batch)] = batch["label"]
            done += len(batch)
    return matrix, labels, np.random.default_rng(0).integers(0, FOLDS, rows, np.int8)


def xgboost_each_fold(folder):
    """A QuantileDMatrix cannot be sliced, so each fold is built from the raw rows."""
    import xgboost

    matrix, labels, folds = read_arrays(folder)
    return sum(xgboost.QuantileDMatrix(matrix[folds != n], labels[folds != n]).num_row() for n in range(FOLDS))


def lightgbm_each_fold(folder):
    """What scikit-learn's cross-validation does."""
    import lightgbm

    matrix, labels, folds = read_arrays(folder)
    return sum(
        lightgbm.Dataset(matrix[folds != n], labels[folds != n], params={"verbosity": -1}).construct().num_data()
        for n in range(FOLDS)
    )


def lightgbm_subsets(folder):
    """What lightgbm.cv does: bin all rows once, and copy each fold's codes."""
    import lightgbm
    import numpy as np

    matrix, labels, folds = read_arrays(folder)
    whole = lightgbm.Dataset(matrix, labels, params={"verbosity": -1}).construct()
    del matrix
    return sum(whole.subset(np.flatnonzero(folds != n)).construct().num_data() for n in range(FOLDS))


PEERS = [
    ("xgboost", "QuantileDMatrix for each fold", xgboost_each_fold, None),
    ("lightgbm", "Dataset for each fold", lightgbm_each_fold, 3),
    ("lightgbm", "one Dataset and subset()", lightgbm_subsets, 3),
]


def flights_auc(trainer):
    """The mean AUC over the same five folds with the trainer's own bins, and with ours."""
    import importlib

    import numpy as np
    import pyarrow.compute as pc
    from sklearn.metrics import roc_auc_score

    import coltile as ct
    from examples import flights

    library, module = importlib.import_module(trainer), importlib.import_module(f"coltile.interop.{trainer}")
    table = flights.flights().filter(pc.field("late").is_valid()).select([*flights.FEATURES, "late"])
    ds = ct.from_arrow(table, device="cpu")
    ds = ds.bin(ds.fit_bins(flights.FEATURES))
    frame = table.to_pandas(strings_to_categorical=True)
    frame["time_hour"], labels = frame["time_hour"].astype("int64"), frame.pop("late")
    folds, own, ours = np.random.default_rng(0).integers(0, FOLDS, len(table)), [], []
    for test in (folds == n for n in range(FOLDS)):
        if trainer == "xgboost":
            rows = library.QuantileDMatrix(frame[~test], labels[~test], enable_categorical=True)
            predicted = library.train(PARAMS[trainer], rows, ROUNDS).inplace_predict(frame[test])
        else:
            rows = library.Dataset(frame[~test], labels[~test])
            predicted = library.train(PARAMS[trainer], rows, ROUNDS).predict(frame[test])
        model = module.train(PARAMS[trainer], ds.take(~test), label="late", num_boost_round=ROUNDS)
        own.append(roc_auc_score(labels[test], predicted))
        ours.append(roc_auc_score(labels[test], model.predict(ds.take(test))))
    return float(np.mean(own)), float(np.mean(ours))


def run() -> list[Result]:
    folder, results = parquet_folder(f"labelled-{FILES}", FILES, labelled_table), []
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        store = Path(scratch) / "store"
        in_fresh_process(save_store, folder, store)
        ours = {
            trainer: in_fresh_process(from_store, trainer, store, imports=[f"coltile.interop.{trainer}"])
            for trainer in PARAMS
        }
    for trainer, name, contender, memory_target in PEERS:
        peer = in_fresh_process(contender, folder, imports=[trainer, "pyarrow.parquet"])
        assert peer.value == ours[trainer].value == (FOLDS - 1) * FILES * FILE_ROWS
        work = f"{FOLDS} {trainer} folds of {FILES * FILE_ROWS // 10**6}M x {COLUMNS}"
        results += [
            Result(work, ours[trainer].seconds, "s", name, peer.seconds, 2),
            Result(f"{work}, peak", ours[trainer].peak_mib, "MiB", name, peer.peak_mib, memory_target),
        ]
    for trainer in PARAMS:
        own, handed = in_fresh_process(flights_auc, trainer).value
        print(f"{trainer} on the flights, {FOLDS}-fold AUC: {own:.4f} with its own bins, {handed:.4f} with ours")
    return results
