"""`coltile compile`: fill Numba's cache, so that no job and no worker has to wait for a kernel.

Most kernels have a variant for each type of data. So small jobs are run, on the types that most tables have.
"""

import multiprocessing
import operator
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from dask.system import CPU_COUNT

import coltile as ct
from coltile.devices import backend_for, forms, jit
from coltile.errors import DeviceError
from coltile.models.forest import Forest, Link
from coltile.models.forest.building import Trees

_ROWS = 5_000
_TYPES = ("float32", "float64", "int32", "int64", "int16", "int8", "bool", "str")
_MAX_BINS = (255, 1_000)
"""For codes of one byte and of two."""
_OBJECTIVES = ("regression", "binary", "quantile", "lambdarank")
_DEFINES_KERNEL = re.compile(r"^@jit\.(kernel|loop)$", re.MULTILINE)


def compile_kernels() -> str:
    """Returns what to tell the user."""
    try:
        folder = jit.cache_folder()
    except RuntimeError as error:
        raise DeviceError("Numba has no folder that it can write to: name one in NUMBA_CACHE_DIR") from error
    modules = kernel_modules()
    jobs: list[Callable[[], None]] = [partial(_compile_module, module) for module in modules]
    jobs += [partial(_train, objective) for objective in _OBJECTIVES]
    jobs += [_score, _subset, _roll, _encode, *(partial(_build, type) for type in _TYPES)]
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(CPU_COUNT, len(jobs)), spawning, _choose_kernels) as pool:
        list(pool.map(operator.call, jobs))
    lines = [f"The kernels are compiled, in {os.environ.get('NUMBA_CACHE_DIR') or folder.parents[1]}"]
    if missed := [module for module in modules if not jit.is_cached(module)]:
        lines.append(f"These compile when a job first needs them: {', '.join(missed)}")
    return "\n".join(lines)


def kernel_modules() -> list[str]:
    package = Path(ct.__file__).parent
    paths = [path for path in sorted(package.rglob("*.py")) if _DEFINES_KERNEL.search(path.read_text("utf-8"))]
    names = (".".join(path.relative_to(package.parent).with_suffix("").parts) for path in paths)
    return [name.removesuffix(".__init__") for name in names]


def _choose_kernels() -> None:
    os.environ[forms.SETTING] = "compiled"


def _compile_module(module: str) -> None:
    import_module(module)
    for kernel in jit.WITHOUT_VARIANTS[module]:
        kernel()


def _table(type: str) -> pa.Table:
    values = np.random.default_rng(0).integers(0, 900, _ROWS).astype(type)
    return pa.table({"many": values, "few": pa.array(values[np.arange(_ROWS) % 7], mask=np.arange(_ROWS) % 9 == 0)})


def _build(type: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table := _table(type), file := Path(folder, "rows.parquet"), use_dictionary=["few"])
        sources = ct.read_parquet(file, device="cpu"), ct.from_arrow(table, device="cpu")
        for ds, max_bins in product(sources, _MAX_BINS):
            bins = ds.fit_bins(max_bins=max_bins, sample_rows=_ROWS // 2)
            ds.bin(bins).save(Path(folder, "store"), mode="overwrite").histogram()
            ds.sample(0.5).collect()


def _encode() -> None:
    """Sparse features that share a column, with words for up to 8, 16, 32 and 64 bundles."""
    rows = np.arange(_ROWS)
    for features in 8, 16, 32, 64:
        table = pa.table({f"x{number}": rows * (rows % 700 == number) for number in range(features)})
        ds = ct.from_arrow(table, device="cpu")
        with tempfile.TemporaryDirectory() as folder:
            ds.bin(ds.fit_bins()).save(Path(folder, "store"))


def _subset() -> None:
    ds = ct.from_arrow(_table("float64").append_column("weight", [np.ones(_ROWS)]), device="cpu")
    for max_bins in _MAX_BINS:
        store = ds.bin(ds.fit_bins("many", max_bins=max_bins)).collect().take(np.arange(100))
        store.histogram(weights="weight")
        for order in "row", "col", "col32":
            store.select("many").to_layout(order)


def _roll() -> None:
    window = ct.col("many").rolling(3)
    sums = {"sum": window.sum(), "min": window.min(), "max": window.max()}
    for type in "float32", "float64", "int64":
        ct.from_arrow(_table(type), device="cpu").with_columns(**sums).collect()


def _train(objective: str) -> None:
    rows = np.arange(_ROWS)
    columns = {
        "dense": rows % 900,
        "sparse": rows * (rows % 50 == 0),
        "label": rows % 900 > 99,
        "query": rows // 10,
    }
    ds, group = ct.from_arrow(pa.table(columns), device="cpu"), "query" if objective == "lambdarank" else None
    for max_bins, share in product(_MAX_BINS, (1.0, 0.5)):
        store = ds.bin(ds.fit_bins(["dense", "sparse"], max_bins=max_bins))
        params = {"objective": objective, "bagging_fraction": share, "bagging_freq": 1, "verbosity": -1}
        ct.train(params, store, label="label", group=group, evals=[store], num_boost_round=2)


def _score() -> None:
    """With a tree that is one leaf, for single records and for batches."""
    for values, codes, rows in product((np.float32, np.float64), (np.uint8, np.uint16), (1, _ROWS)):
        nodes, roots, outputs = np.zeros((1, 4), np.int32), np.arange(2, dtype=np.int32), np.zeros(1, np.int32)
        trees = Trees(nodes, np.zeros(1, np.uint8), np.zeros((1, 1), values), roots, outputs)
        forest = Forest(("x",), trees, np.zeros(1, values), Link("sigmoid"))
        forest.scores(backend_for("cpu"), [np.zeros(rows, codes)], margin=False)
