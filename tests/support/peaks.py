"""Measure the resident memory of a job in a fresh process. Linux only."""

import ctypes
import gc
import json
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import dask
import numpy as np
import pyarrow as pa

import coltile as ct
from coltile import col


class Peak(NamedTuple):
    used: int
    """The most resident bytes above what the process held just before the job."""
    whole: int
    """The most resident bytes of the whole process, from its start."""
    projected: int | None
    """What `explain()` said, if the job is a save."""
    value: object


def _binned(ds):
    return ds.bin(ds.fit_bins())


def _shuffled(ds):
    return ds.take(np.random.default_rng(0).permutation(ds.count()))


def _onto_a_store(ds, change, unbinned=()):
    """A job that changes a store of the binned rows."""
    folder = tempfile.TemporaryDirectory()
    ds.bin(ds.fit_bins([name for name in ds.schema.names if name not in unbinned])).save(folder.name)
    return lambda: change(folder.name).count()


def _compaction(source, memory):
    folder = tempfile.TemporaryDirectory()
    ct.open_store(source, device="cpu", partition_rows=5_000).save(folder.name)
    return lambda: ct.compact_store(folder.name, memory=memory, device="cpu").count()


def _shaped(ds):
    names = pa.table({"f3": range(20), "name": [f"number {number}" for number in range(20)]})
    month = (col("f1") * 1e7).cast("int64").cast(pa.timestamp("s", "Europe/Paris")).dt.month()
    joined = ds.select("f0", "f1", "f3").join(names, on="f3").with_columns(month=ct.when(col("f0") > 0).then(month))
    return ct.concat([joined, joined.with_columns(f0=col("f0").cast("float64"))])


# Each gives a Dataset to be saved, or a function that runs another kind of job.
JOBS = {
    "copy": lambda ds: ds,
    "bin": _binned,
    "derive": lambda ds: ds.with_columns(
        ratio=col("f0") / col("f1"), size=(col("f1") + col("f2") * 2).log()
    ).filter(col("f0") > -1),
    "window": lambda ds: ds.select("f0", "f1").with_columns(mean=col("f0").rolling(50_000).mean()),
    "resample": lambda ds: ds.sample(2, replace=True),
    "stratify": lambda ds: ds.kfold(5, stratify="f3")[0][0],
    "balance": lambda ds: ds.kfold(5, key="f0", stratify="f3")[0][0],
    "shuffle": _shuffled,
    "shape": _shaped,
    "folds": lambda ds: ds.kfold(2, key="x")[0][0],
    "head": lambda ds: lambda: len(ds.head()),
    "fit": lambda ds: lambda: len(ds.fit_bins()),
    "histogram": lambda ds: lambda: int(ds.histogram()["f0"].counts.sum()),
    "batches": lambda ds: lambda: sum(store.num_rows for store in ds.batches(10_000)),
    "layout": lambda ds: lambda: sum(part.compute().shape[0] for part in ds.to_layout("col32")),
    "write": lambda ds: lambda: _write_parquet(ds),
    "stream": lambda ds: lambda: sum(map(len, pa.RecordBatchReader.from_stream(ds))),
    "describe": lambda ds: lambda: len(ds.describe()),
    "append": lambda ds: _onto_a_store(ds, lambda path: ds.save(path, mode="append", new_categories="extend")),
    "update": lambda ds: _onto_a_store(
        ds, lambda path: ds.save(path, mode="update", match="f0", by_position=True), ["f0"]
    ),
    "build": lambda ds: lambda: _save(_binned(ds)),
}


def measure(job, source, *, memory, threads=1, held=None):
    """Run one of `JOBS` on a store or a Parquet folder, "compact" on a store, or "import" on a folder of CSV files.

    The baseline is taken after a run on `small_twin`. The rows may be `held` as for `held_as`.
    """
    command = [sys.executable, "-m", "tests.support.peaks", json.dumps([job, str(source), memory, threads, held])]
    root = Path(__file__).parents[2]
    # Compiling leaves holes in the heap, which a job would fill unseen. The second run finds Numba's cache warm.
    for _ in range(2):
        done = subprocess.run(command, cwd=root, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        peak, compiled = json.loads(done.stdout)
        if not compiled:
            break
    return Peak(*peak)


def small_twin(source):
    """Where a few rows of the same columns are, for loading the code that a job needs."""
    return Path(f"{source}-small")


def held_as(kind, ds, memory, device="cpu"):
    """The rows of a Dataset as an "arrow" table, "persisted", in a "dask" frame, or with None as they are."""
    if kind == "arrow":
        return ct.from_arrow(ds.to_arrow(), memory=memory, device=device)
    if kind == "dask":
        import dask.dataframe

        frame = dask.dataframe.from_pandas(ds.to_arrow().to_pandas(), npartitions=2).persist()
        return ct.from_dask(frame, memory=memory, device=device)
    return ds.persist() if kind == "persisted" else ds


def _save(ds):
    with tempfile.TemporaryDirectory() as folder:
        return ds.save(folder).count()


def _write_parquet(ds):
    with tempfile.TemporaryDirectory() as folder:
        ds.write_parquet(folder)
        return ct.read_parquet(folder).count()


def _status(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def _import_csv(source, memory):
    with tempfile.TemporaryDirectory() as folder:
        return ct.import_csv(source, folder, memory=memory, device="cpu").count()


def _prepare(job, source, memory, held):
    if job == "import":
        return lambda: _import_csv(source, memory), None
    if job == "compact":
        return _compaction(source, memory), None
    reader = ct.open_store if ".coltile" in Path(source).name else ct.read_parquet
    made = JOBS[job](held_as(held, reader(source, memory=memory, device="cpu"), memory))
    if callable(made):
        return made, None
    projected = re.search(r"projected peak:.*\(([\d,]+) bytes\)", made.explain())
    return lambda: _save(made), projected and int(projected[1].replace(",", ""))


def _load_kernels(memory):
    """A few rows do not reach these, and Numba takes more memory than a small budget.

    A job with a larger budget would let glibc keep more for the rest of the process.
    """
    table = pa.table({"x": np.arange(1000, dtype=np.float32), "label": ["a", "b"] * 500})
    ds = ct.from_arrow(table, memory=memory, device="cpu")
    ds.bin(ds.fit_bins(sample_rows=100)).sample(0.5).histogram()


def _main(job, source, memory, threads, held):
    warnings.simplefilter("ignore", ct.ColtileWarning)
    dask.config.set(num_workers=threads)
    _prepare(job, small_twin(source), memory, held)[0]()
    _load_kernels(memory)
    run, projected = _prepare(job, source, memory, held)
    earlier = _status("VmHWM")
    # Memory that an allocator has kept would be used again unseen.
    gc.collect()
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    baseline = _status("VmRSS")
    value = run()
    peak = _status("VmHWM")
    return Peak(peak - baseline, max(peak, earlier), projected, value)


if __name__ == "__main__":
    from numba.core import event

    with event.install_recorder("numba:run_pass") as passes:
        peak = _main(*json.loads(sys.argv[1]))
    print(json.dumps([peak, bool(passes.buffer)]))
