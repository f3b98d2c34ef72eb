"""What a user waits for: imports, compiling, opening a store, planning, and a second worker's help."""

import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from benchmarks.build import lightgbm_dataset, with_coltile
from benchmarks.harness import (
    CORES,
    DATA,
    ROOT,
    Result,
    best_of,
    in_fresh_process,
    parquet_folder,
    synthetic_folder,
)

FIRST_JOB = """
import sys, coltile as ct
ds = ct.read_parquet(sys.argv[1])
ds.bin(ds.fit_bins()).save(sys.argv[2], mode="overwrite").count()
"""


def process_seconds(code, *args, repeats=5):
    command = [sys.executable, "-c", code, *map(str, args)]
    return best_of([lambda: subprocess.run(command, check=True, cwd=ROOT)], repeats)[0]


def start_up():
    from examples.flights import FEATURES, flights

    source = parquet_folder("flights-once", 1, lambda _: flights().select(FEATURES))
    with tempfile.TemporaryDirectory() as folder:
        cold = f"import os; os.environ['NUMBA_CACHE_DIR'] = {folder!r}" + FIRST_JOB
        store = Path(folder) / "store"
        return [
            Result("process: `import coltile`", process_seconds("import coltile"), "s"),
            Result(
                "process: `from coltile import read_parquet`",
                process_seconds("from coltile import read_parquet"),
                "s",
            ),
            Result(
                "process: build the flights, cold kernel cache",
                process_seconds(cold, source, store, repeats=1),
                "s",
                target=10,
            ),
            Result("process: build the flights, warm kernel cache", process_seconds(cold, source, store), "s"),
        ]


def first_batch(store):
    import coltile as ct

    return next(ct.open_store(store, device="cpu").batches(65_536)).num_rows


def save_binary(source, path):
    lightgbm_dataset(source).save_binary(path)


def load_binary(path):
    import lightgbm

    return lightgbm.Dataset(path, params={"num_threads": CORES, "verbose": -1}).construct().num_data()


def opening():
    source, store, binary = synthetic_folder(), DATA / "built.coltile", DATA / "lightgbm.bin"
    shutil.rmtree(store, ignore_errors=True)
    binary.unlink(missing_ok=True)
    in_fresh_process(with_coltile, source)
    in_fresh_process(save_binary, source, binary)
    ours = in_fresh_process(first_batch, store, imports=["coltile.readers"], repeats=5).seconds
    peer = in_fresh_process(load_binary, binary, imports=["lightgbm"], repeats=5).seconds
    return [
        Result(
            "`open_store` and the first batch, 8M x 32",
            1000 * ours,
            "ms",
            "LightGBM, loading its binary file",
            1000 * peer,
            10,
        )
    ]


def plan_partitions(source):
    import coltile as ct

    return len(ct.read_parquet(source, device="cpu", partition_rows=800).to_delayed())


def planning():
    run = in_fresh_process(plan_partitions, synthetic_folder(), imports=["coltile.readers"], repeats=3)
    return [Result(f"plan and build the graph of {run.value:,} partitions", run.seconds, "s")]


def build_on_workers(source, workers):
    """The median time of a build on a cluster that has already run one."""
    from distributed import Client

    times = []
    with Client(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        for _ in range(6):
            shutil.rmtree(DATA / "built.coltile", ignore_errors=True)
            start = time.perf_counter()
            with_coltile(source)
            times.append(time.perf_counter() - start)
    return sorted(times[1:])[2]


def build_alone(source, name):
    import dask

    with dask.config.set(scheduler="sync"):
        shutil.rmtree(DATA / name, ignore_errors=True)
        with_coltile(source, store=name)


def builds_without_a_cluster(source):
    """The median times of two builds, each on one thread of its own process: side by side, and in turn."""
    names, together, apart = ["built.coltile", "built-too.coltile"], [], []
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in names]
        starts = [partial(pool.submit, build_alone, source, name) for pool, name in zip(pools, names, strict=True)]
        for _ in range(6):
            together += best_of([lambda: [each.result() for each in [start() for start in starts]]], 1)
            apart += best_of([lambda: [start().result() for start in starts]], 1)
    shutil.rmtree(DATA / names[1])
    return median(together[1:]), median(apart[1:])


def scaling():
    # Taking turns, both meet the same noise.
    turns = [[in_fresh_process(build_on_workers, synthetic_folder(), n).value for n in (1, 2)] for _ in range(3)]
    one, two = map(median, zip(*turns, strict=True))
    together, apart = in_fresh_process(builds_without_a_cluster, synthetic_folder()).value
    return [
        Result("build 8M x 32 on two workers", two, "s", "one worker", one, 1.8),
        Result("two such builds in two processes, without a cluster", together, "s", "one after the other", apart),
    ]


def run():
    return [*scaling(), *opening(), *planning(), *start_up()]
