"""The main job on a two-worker cluster: bin the flights, save them, train on the store and score them."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from distributed import Client
from flights import FEATURES, write_flights

import coltile as ct


@contextmanager
def timed(what):
    start = time.perf_counter()
    yield
    print(f"\n== {what}: {time.perf_counter() - start:.2f} s")


def megabytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def main(work):
    with timed("write the flights as Parquet"):
        source = write_flights(work / "flights")
    ds = ct.read_parquet(source, memory="128MiB").select(*FEATURES, "late")
    print(ds.explain())

    with timed("fit bins"):
        bins = ds.fit_bins(FEATURES)
    print(bins)

    with timed("bin and save"):
        ds.bin(bins).save(work / "flights.coltile")
    print(f"{ds.to_arrow().nbytes / 1e6:.1f} MB in Arrow, {megabytes(work / 'flights.coltile'):.1f} MB as a store")

    with timed("reopen, and train on four fifths of the flights (a first run compiles the kernels)"):
        store = ct.open_store(work / "flights.coltile").filter(~ct.col("late").is_null())
        train, test = store.kfold(5, stratify="late")[0]
        params = {"objective": "binary", "metric": "auc", "num_leaves": 63}
        model = ct.train(params, train, label="late", evals=[test], num_boost_round=30, memory="64MiB")
    print(f"{model} has an AUC of {model.best_score:.3f} on the others")

    with timed("score the Parquet files, and write the scores"):
        ds.with_predictions(model).select("carrier", "dest", "prediction").write_parquet(work / "scores")
    print(ct.read_parquet(work / "scores").head(3).to_pylist())


if __name__ == "__main__":
    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with tempfile.TemporaryDirectory() as folder, Client(**cluster):
        main(Path(folder))
