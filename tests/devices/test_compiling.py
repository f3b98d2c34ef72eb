"""How CPU kernels come to be: compiled once, and in spite of a broken cache or a changed Numba."""

import gc
import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import coltile
import tileplan
from coltile.binning.histograms import counting
from coltile.binning.histograms import kernels as histogram
from coltile.binning.histograms.counting import count_codes
from coltile.devices import backend_for, jit
from coltile.errors import ColtileWarning
from tests.data import release1
from tests.support.kernels import python

USE_EVERY_KERNEL = """
import sys, numpy as np, pyarrow as pa, coltile as ct
ds = ct.from_arrow(pa.table({"x": np.arange(5000.0) % 7}), device="cpu")
ds = ds.with_columns(y=ct.col("x").rolling(2).sum())
store = ds.bin(ds.fit_bins(sample_rows=100)).collect()
tiles = store.take(np.arange(0, 5000, 2)).take([5, 3]).to_layout("col32").to_layout("row")
print(tiles.data.tolist(), store.histogram()["x"].counts.sum(), "numba.np.arraymath" in sys.modules)
"""


@pytest.mark.slow
def test_cached_kernels_run_without_the_compiler(tmp_path):
    runs = [python("-c", USE_EVERY_KERNEL, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert runs == ["[4, 3, 7, 7] 5000 True", "[4, 3, 7, 7] 5000 False"]


FIRST_JOB = """
import numpy as np
from coltile.binning.search import BinJob, Search, bin_columns
from coltile.devices import backend_for
backend, out = backend_for("cpu"), np.zeros(3, np.uint8)
bin_columns(backend, [BinJob(np.arange(3.0), None, Search(np.ones(1)), False, out)])
assert out.tolist() == [1, 2, 2]
"""


@pytest.mark.parametrize("enabled", [True, False])
def test_compiling_leaves_the_garbage_collector_as_it_was(enabled):
    @jit.loop
    def doubled(number: int) -> int:
        return 2 * number

    (gc.enable if enabled else gc.disable)()
    try:
        assert (doubled(4), gc.isenabled()) == (8, enabled)
    finally:
        gc.enable()


SMALL_TABLE = """
import sys, numpy as np, pyarrow as pa, coltile as ct
rows = np.arange(20_000)
table = pa.table({"x": rows / 7, "rare": rows * (rows % 9 == 0), "flag": rows % 9 == 1, "text": rows.astype(str)})
ds = ct.from_arrow(table, device="cpu")
ds.head(), ds.describe()
store = ds.bin(ds.fit_bins(["x", "rare", "flag"], sample_rows=1000)).save(sys.argv[1])
store.sample(0.5).collect().take([5, 3]).histogram()
print("numba" in sys.modules)
"""


def test_a_small_table_needs_no_kernel(tmp_path):
    assert python("-c", SMALL_TABLE, str(tmp_path / "store"), COLTILE_KERNELS="auto") == "False"


@pytest.mark.slow
def test_a_job_compiles_only_its_kernels_and_only_once(tmp_path):
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    saved = python("-c", FIRST_JOB, **settings).count("data saved")
    assert saved == len(list(tmp_path.rglob("*.nbc"))) == 2
    again = python("-c", FIRST_JOB, **settings)
    assert (again.count("data saved"), again.count("data loaded")) == (0, saved)


@pytest.mark.slow
def test_kernels_run_with_nowhere_to_cache_them():
    # With no NUMBA_CACHE_DIR, this locator finds no folder.
    python("-c", FIRST_JOB, NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator", NUMBA_CACHE_DIR="")


SCORE_RECORDS = """
import sys, coltile as ct
assert ct.__file__.startswith(sys.argv[2])
records = [{"size": n, "count": n % 7, "day": None, "wood": "elm"} for n in range(12)]
print(ct.load_model(sys.argv[1]).predict(records).tolist())
"""


@pytest.mark.slow
def test_an_upgrade_that_changes_only_a_kernels_constants_does_not_meet_old_code(tmp_path):
    for package in coltile, tileplan:
        folder = Path(package.__file__).parent
        shutil.copytree(folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("__pycache__"))
    arguments = "-B", "-c", SCORE_RECORDS, str(release1.FOLDER / "xgboost.model"), str(tmp_path)
    settings = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    before = python(*arguments, **settings)
    with (tmp_path / "coltile/models/forest/building.py").open("a") as file:
        file.write("FIRST, COUNT = COUNT, FIRST\n")
    assert python(*arguments, **settings) == before


USUAL_JOB = """
import sys, numpy as np, pyarrow as pa, pyarrow.parquet as pq, coltile as ct
x = np.random.default_rng(0).normal(size=30_000)
table = pa.table({"a": x, "b": x.astype("f4"), "c": (9 * x).astype(int), "d": x.round().astype(str), "y": x > 0})
pq.write_table(table, sys.argv[1] + "/rows.parquet")
ds = ct.read_parquet(sys.argv[1] + "/rows.parquet", device="cpu")
store = ds.bin(ds.fit_bins(list("abcd"))).save(sys.argv[1] + "/store")
train, test = store.kfold(3)[0]
model = ct.train({"objective": "binary", "verbosity": -1}, train, label="y", evals=[test], num_boost_round=3)
model.predict(ds), model.predict(table.slice(0, 1).to_pylist()), store.histogram()
"""


@pytest.mark.slow
def test_the_compile_command_leaves_a_usual_job_nothing_to_compile(tmp_path):
    folder = str(tmp_path / "kernels")
    assert python("-m", "coltile", "compile", NUMBA_CACHE_DIR=folder).startswith(
        f"The kernels are compiled, in {folder}"
    )
    log = python("-c", USUAL_JOB, str(tmp_path), NUMBA_CACHE_DIR=folder, NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log and "data saved" not in log


@pytest.mark.slow
def test_processes_that_start_together_compile_a_kernel_once(tmp_path):
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(cache_traffic, [tmp_path] * 3)) == [(0, 1), (0, 1), (1, 0)]


WIDE_RECORDS = """
import numpy as np
from coltile.devices import jit

@jit.loop
def first(records: jit.Input) -> int:
    return records[0]["field_0"]

assert first(np.ones(1, [(f"field_{number}", np.int64) for number in range(40)])) == 1
"""


@pytest.mark.slow
def test_a_loop_over_wide_records_is_cached(tmp_path):
    (script := tmp_path / "script.py").write_text(WIDE_RECORDS)
    assert "data saved" in python(str(script), NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")


# A cache that is out of order

SMALL_JOB = """
import numpy as np
from coltile.devices import backend_for
from coltile.models.forest import apply
assert apply(backend_for("cpu"), "exp", np.zeros(2)).tolist() == [1, 1]
"""


def cache_traffic(folder, code=SMALL_JOB):
    """How many kernels a new process saves, and how many it loads."""
    log = python("-c", code, NUMBA_CACHE_DIR=str(folder), NUMBA_DEBUG_CACHE="1")
    return log.count("data saved"), log.count("data loaded")


@pytest.fixture(scope="module")
def filled_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    assert cache_traffic(folder) == (1, 0)
    return folder


@pytest.fixture
def cache(filled_cache, tmp_path):
    return shutil.copytree(filled_cache, tmp_path / "kernels")


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "damage"), [("nbi", "empty"), ("nbc", "truncated"), ("nb?", "zeroed")])
def test_damaged_cache_files_are_replaced(cache, suffix, damage):
    for file in cache.rglob(f"*.{suffix}"):
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [cache_traffic(cache), cache_traffic(cache)] == [(1, 0), (0, 1)]


@pytest.mark.slow
def test_kernels_run_with_an_index_that_can_be_neither_read_nor_replaced(cache):
    # Permissions would not stop root.
    (index,) = cache.rglob("*.nbi")
    index.unlink()
    index.mkdir()
    assert cache_traffic(cache)[1] == 0


FULL_DISK = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="uses a POSIX limit")
@pytest.mark.parametrize("damaged", [False, True])
def test_kernels_run_when_nothing_can_be_written(cache, damaged):
    (index,) = cache.rglob("*.nbi")
    if damaged:
        index.write_bytes(b"")
    else:
        index.unlink()
    assert cache_traffic(cache, FULL_DISK + SMALL_JOB) == (0, 0)


# A Numba whose internals have changed

CHANGES = {
    "options": """
from coltile.devices import internals
internals.LEAN_OPTIONS = {"_renamed": False}
""",
    "cache": """
from numba.core.caching import Cache
load = Cache._load_overload
del Cache._load_overload
Cache.load_overload = lambda self, signature, context: context.refresh() or load(self, signature, context)
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_kernels_are_still_cached_without_the_short_cuts(tmp_path, change):
    assert [cache_traffic(tmp_path, CHANGES[change] + SMALL_JOB) for _ in range(2)] == [(1, 0), (0, 1)]


NO_VECTORS = """
import warnings
from coltile.devices import intrinsics
del intrinsics.Emitter
warnings.showwarning = lambda message, *_: print(str(message).partition(" ")[0])
"""


@pytest.mark.slow
def test_plain_forms_take_over_when_the_kernels_cannot_be_built(tmp_path):
    code = "".join([*CHANGES.values(), NO_VECTORS, USE_EVERY_KERNEL])
    *warned, answers = python("-c", code, NUMBA_CACHE_DIR=str(tmp_path)).splitlines()
    families = ["binning.search", "columns.subrow", "columns.layout", "binning.histograms"]
    assert set(warned) == {f"coltile.{family}.kernels" for family in families}
    assert answers == "[4, 3, 7, 7] 5000 True"


def test_a_vector_form_that_does_not_compile_counts_no_row_twice(monkeypatch):
    working = histogram._kernel

    @jit.kernel
    def broken(item, count):
        def add(columns_at):
            return columns_at.no_such_attribute

        return add

    def only_for_bytes(item, count):
        return working(item, count) if item is np.uint8 else broken(item, count)

    monkeypatch.setattr(histogram, "_kernel", only_for_bytes)
    monkeypatch.setattr(counting._KERNELS, "_are_broken", False)
    backend, cells = backend_for("cpu"), np.zeros((2004, 1))
    columns = [np.array([0, 1, 1], dtype) for dtype in ("uint32", "uint8", "uint16")]
    spans = [range(4, 2004), range(2), range(2, 4)]
    with pytest.warns(ColtileWarning, match="replaced by its plain form"):
        count_codes(backend, columns, spans, [], cells)
    assert cells[:6, 0].tolist() == [1, 2] * 3
    with warnings.catch_warnings(action="error"):
        count_codes(backend, columns, spans, [], cells)
    assert cells[:6, 0].tolist() == [2, 4] * 3
