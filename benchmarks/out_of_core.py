"""Build, sample, histogram and train on ten times as much data as a cluster has memory."""

import math
import shutil
import time

import numpy as np
import pyarrow.parquet as pq
from distributed import Client, LocalCluster

import coltile as ct
from benchmarks.boosting import LEAVES, floats
from benchmarks.harness import DATA, Result, peak_mib

WORKERS = 2
WORKER_MIB = 640
FILE_ROWS = 1_000_000
COLUMNS = 32
ROUNDS = 3
FILES = math.ceil(10 * WORKERS * (WORKER_MIB << 20) / (FILE_ROWS * COLUMNS * 4))


def run():
    folder = DATA / "out-of-core"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "input").mkdir(parents=True)
    try:
        return _measure(folder)
    finally:
        shutil.rmtree(folder)


def _measure(folder):
    # Every file is a link to one, which spares the disk and makes the right counts known. Each is decoded anew.
    table = floats(FILE_ROWS, COLUMNS)
    pq.write_table(table, folder / "original.parquet", row_group_size=250_000)
    paths = [folder / "input" / f"part-{number:04d}.parquet" for number in range(FILES)]
    for path in paths:
        path.hardlink_to(folder / "original.parquet")

    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    sizes = {"n_workers": WORKERS, "threads_per_worker": 1, "memory_limit": f"{WORKER_MIB}MiB"}
    with LocalCluster(**addresses, **sizes) as cluster, Client(cluster) as client:
        workers = client.run(peak_mib).keys()
        # The first job pays for loading the kernels.
        _train(_build(paths[:WORKERS], folder / "first.coltile"))
        tenth_seconds, tenth = _timed(_build, paths[: FILES // 10], folder / "tenth.coltile")
        build_seconds, store = _timed(_build, paths, folder / "all.coltile")
        sample_seconds, bag = _timed(store.sample(0.5, seed=1).save, folder / "bag.coltile")
        histogram_seconds, histogram = _timed(store.histogram)
        _check(table, store, bag, histogram)
        peaks = client.run(peak_mib)
        tenth_training_seconds, training_seconds = (_timed(_train, each)[0] for each in (tenth, store))
        training_peaks = client.run(peak_mib)
    assert training_peaks.keys() == workers, "a worker was restarted"

    data = f"{FILES}M x {COLUMNS} float32 on {WORKERS} workers of {WORKER_MIB} MiB"
    scale, scaled = FILES / (FILES // 10), "a tenth of it, scaled up"
    return [
        Result(f"Build {data}", build_seconds, "s", floor=scale * tenth_seconds, floor_name=scaled),
        Result("Save a half sample of that store", sample_seconds, "s"),
        Result("Histogram that store", histogram_seconds, "s"),
        Result("Peak of a worker in those jobs", max(peaks.values()), "MiB", target=0.8 * WORKER_MIB),
        Result(
            f"Train {ROUNDS} rounds on that store",
            training_seconds,
            "s",
            floor=scale * tenth_training_seconds,
            floor_name=scaled,
        ),
        Result("Peak of a worker in that training", max(training_peaks.values()), "MiB", target=0.8 * WORKER_MIB),
    ]


def _build(paths, destination):
    ds = ct.read_parquet(paths, device="cpu")
    return ds.bin(ds.fit_bins(ds.schema.names[:COLUMNS])).save(destination)


def _train(store):
    ct.train({"objective": "binary", "num_leaves": LEAVES}, store, label="label", num_boost_round=ROUNDS)


def _timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def _check(table, store, bag, histogram):
    rows, sampled = FILES * FILE_ROWS, bag.histogram()
    assert store.count() == rows
    for name in store.bins:
        values, feature = table[name].to_numpy(), store.bins[name]
        codes = np.where(np.isnan(values), 0, 1 + np.searchsorted(feature.edges, values, side="right"))
        counts = FILES * np.bincount(codes, minlength=feature.num_codes)
        assert np.array_equal(histogram[name].counts, counts), name
        assert sampled[name].counts.sum() == bag.count(), name
        # Six standard deviations of a fair coin.
        assert (np.abs(sampled[name].counts - counts / 2) <= 3 * np.sqrt(counts)).all(), name
