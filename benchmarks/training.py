"""Five training folds as each trainer's own container: from a saved store, and from Parquet without coltile.

Every contender builds one fold, drops it, and builds the next. The store is built beforehand and is not timed.
"""

import tempfile
from pathlib import Path

from benchmarks.harness import Result, in_fresh_process, parquet_folder, synthetic_table

FOLDS = 5
FILES, FILE_ROWS, COLUMNS = 1, 1_000_000, 32
FEATURES = [f"f{number}" for number in range(COLUMNS)]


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


def lightgbm_subsets(folder):
    """What lightgbm.cv does: bin all rows once, and copy each fold's codes."""
    import lightgbm
    import numpy as np

    matrix, labels, folds = read_arrays(folder)
    whole = lightgbm.Dataset(matrix, labels, params={"verbosity": -1}).construct()
    del matrix
    return sum(whole.subset(np.flatnonzero(folds != n)).construct().num_data() for n in range(FOLDS))


PEERS = [
    ("xgboost", "QuantileDMatrix for each fold", xgboost_each_fold),
    ("lightgbm", "one Dataset and subset()", lightgbm_subsets),
]


def run() -> list[Result]:
    folder, results = parquet_folder(f"labelled-{FILES}", FILES, labelled_table), []
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        store = Path(scratch) / "store"
        in_fresh_process(save_store, folder, store)
        ours = {
            trainer: in_fresh_process(from_store, trainer, store, imports=[f"coltile.interop.{trainer}"])
            for trainer, *_ in PEERS
        }
    for trainer, name, contender in PEERS:
        peer = in_fresh_process(contender, folder, imports=[trainer, "pyarrow.parquet"])
        assert peer.value == ours[trainer].value == (FOLDS - 1) * FILES * FILE_ROWS
        work = f"{FOLDS} {trainer} containers of {FILES * FILE_ROWS // 10**6}M x {COLUMNS}, without training"
        results += [
            Result(work, ours[trainer].seconds, "s", name, peer.seconds, 2),
            Result(f"{work}, peak", ours[trainer].peak_mib, "MiB", name, peer.peak_mib),
        ]
    return results
