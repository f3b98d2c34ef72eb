"""The main job on a two-worker cluster: bin the flights, save them, reopen them, draw a bag and lay it out."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import dask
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

    with timed("fit bins (the first run compiles the kernels)"):
        bins = ds.fit_bins(FEATURES)
    print(bins)

    with timed("bin and save"):
        ds.bin(bins).save(work / "flights.coltile")
    print(f"{ds.to_arrow().nbytes / 1e6:.1f} MB in Arrow, {megabytes(work / 'flights.coltile'):.1f} MB as a store")

    with timed("reopen, draw a bag of half the rows and lay it out as int8 tiles"):
        bag = ct.open_store(work / "flights.coltile").sample(0.5, seed=1).select(*FEATURES)
        # Eight bits hold the codes of all these features.
        matrices = dask.compute(*bag.to_layout("col32_2r_4r4", dtype="int8"))
    for matrix in matrices:
        print(f"{matrix}: {matrix.nbytes / 1e6:.1f} MB")


if __name__ == "__main__":
    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with tempfile.TemporaryDirectory() as folder, Client(**cluster):
        main(Path(folder))
