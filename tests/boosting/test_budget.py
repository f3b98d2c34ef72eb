"""Training keeps to its memory, or says what it would need, and leaves no file behind."""

import json
import os
import re
import resource
import signal
import stat
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pyarrow as pa
import pytest
from dask.utils import parse_bytes

import coltile as ct
from coltile.errors import BudgetError, StorageError
from tests.support import shim
from tests.support.boosting import binned, rows, text_of
from tests.support.shim.card import counting

MEASURE = """
import ctypes, gc, json, sys
from pathlib import Path
import pyarrow as pa, coltile as ct

def status(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0])

def train(ds):
    ct.train(params, ds, label="y", evals=[ds.slice(0, None, 4)], num_boost_round=2, memory=memory)

path, params, memory = json.loads(sys.argv[1])
train(ct.open_store(path + "-small", device="cpu"))
gc.collect(), pa.default_memory_pool().release_unused(), ctypes.CDLL(None).malloc_trim(0)
Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
train(ct.open_store(path, device="cpu"))
print(status("VmHWM") - before)
"""


def random_store(path, count, columns, values=255, classes=0, categorical=False):
    rng = np.random.default_rng(0)
    features = {f"x{number}": rng.integers(0, values, count, np.int32) for number in range(columns)}
    labels = (
        features["x0"] % classes if classes else (features["x0"] + rng.normal(size=count) * values).astype("f4")
    )
    ds = ct.from_arrow(pa.table(features | {"y": labels}), device="cpu")
    options = {"categorical": list(features), "max_categories": values} if categorical else {}
    ds = ds.bin(ds.fit_bins(list(features), **options))
    ds.slice(0, 1500).save(f"{path}-small")
    return ds.save(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "params", "memory"),
    [
        ((3_000_000, 24), {"num_leaves": 63}, "48MiB"),
        ((1_000_000, 8), {"objective": "l1", "subsample": 0.5, "subsample_freq": 1, "num_threads": 4}, "24MiB"),
        ((1_000_000, 8, 255, 2), {"objective": "binary", "metric": "auc"}, "32MiB"),
        ((6_000, 5_000), {"num_leaves": 8}, "200MiB"),
        ((100_000, 4, 255, 100), {"objective": "multiclass", "num_leaves": 3}, "48MiB"),
        ((300_000, 2, 65_535, 0, True), {"cat_smooth": 1}, "64MiB"),
        ((200_000, 30), {"num_leaves": 1000}, "32MiB"),
    ],
    ids=["rows", "quantiles", "auc", "columns", "classes", "categories", "leaves"],
)
def test_the_peak_is_within_the_memory(tmp_path, shape, params, memory):
    small = random_store(tmp_path / "store", *shape).slice(0, 1500)
    # So that the measured process finds every kernel compiled.
    ct.train(params, small, label="y", evals=[small.slice(0, None, 4)], num_boost_round=1)
    given = json.dumps([str(tmp_path / "store"), params, memory])
    done = subprocess.run([sys.executable, "-c", MEASURE, given], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < parse_bytes(memory)


@pytest.mark.parametrize(
    ("shape", "params", "memory", "cause"),
    [
        ((2_000, 300), {}, "4MiB", r"MiB for 4 histograms of [\d,]+ cells"),
        (
            (2_000, 2, 255, 200),
            {"objective": "multiclass", "num_leaves": 2},
            "8MiB",
            "MiB for blocks that are being made",
        ),
        ((2_000, 2), {"num_leaves": 20_000}, "16MiB", "MiB for the growing tree"),
        ((2_000, 2), {}, "2KiB", "to read the rows"),
    ],
    ids=["columns", "classes", "leaves", "reading"],
)
def test_a_refusal_has_the_numbers_and_a_size_that_works(tmp_path, shape, params, memory, cause):
    ds = random_store(tmp_path / "store", *shape)
    with pytest.raises(BudgetError, match=cause) as refusal:
        ct.train(params, ds, label="y", memory=memory)
    (advised,) = re.findall(r"try memory='(\w+)'", str(refusal.value))
    fitting, ample = (ct.train(params, ds, label="y", num_boost_round=1, memory=each) for each in (advised, None))
    assert text_of(fitting) == text_of(ample)


def test_the_advice_for_raw_rows_is_near_what_they_need():
    rng = np.random.default_rng(0)
    ds = ct.from_arrow(
        pa.table({"s": rng.integers(0, 50, 40_000).astype(str), "y": rng.random(40_000)}), device="cpu"
    )
    with pytest.raises(BudgetError, match=r"memory=8,388,608 leaves .* too few for 's'") as refusal:
        ct.train({}, ds, label="y", memory="8MiB")
    advised = parse_bytes(*re.findall(r"try memory='(\w+)'", str(refusal.value)))
    ct.train({}, ds, label="y", num_boost_round=1, memory=advised)
    with pytest.raises(BudgetError):
        ct.train({}, ds, label="y", num_boost_round=1, memory=advised // 2)


@pytest.mark.filterwarnings("error::coltile.ColtileWarning")
def test_a_warning_of_slow_reading_quotes_the_trainings_memory():
    rng = np.random.default_rng(0)
    ds = ct.from_arrow(pa.table({"x": rng.random(100_000), "y": rng.random(100_000)}), device="cpu")
    shuffled = ds.bin(ds.fit_bins("x")).persist().take(rng.permutation(100_000))
    with pytest.raises(ct.ColtileWarning, match=r"memory=131,072 leaves .* which is slow"):
        ct.train({}, shuffled, label="y", memory="128KiB")


@pytest.fixture
def spilling(tmp_path):
    """A training that does not fit, and a function that lists this process's open files in its folder."""
    ds, folder = binned(rows(100_000)), tmp_path / "scratch"
    folder.mkdir()

    def open_files():
        links = [Path(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
        return [each.stat() for each in links if each.exists() and each.readlink().is_relative_to(folder)]

    with dask.config.set(temporary_directory=str(folder)):
        yield lambda **given: ct.train({}, ds, label="real", num_boost_round=2, memory="4MiB", **given), open_files


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_the_file_is_private_and_nameless_and_goes_after_an_error(spilling, error):
    (train, open_files), seen = spilling, []

    def fail(*_):
        seen.extend(open_files())
        raise error

    with pytest.raises(error):
        train(callbacks=[fail])
    (file,) = seen
    assert (stat.S_IMODE(file.st_mode), file.st_nlink, file.st_size > 10**6) == (0o600, 0, True)
    assert not open_files()


def test_a_full_disk_is_a_clear_error(spilling):
    train, open_files = spilling
    train()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"scratch \(File too large\): make room"):
            train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not open_files()


@pytest.mark.shim
def test_what_exceeds_the_card_streams_from_the_host():
    table, params = rows(60_000), {"num_leaves": 8}
    expected, uploads = text_of(ct.train(params, binned(table), label="real", num_boost_round=2)), {}
    for card_bytes in (1 << 30, 6 << 20):
        with shim.installed(card_bytes), counting() as counts:
            ds, marks = binned(table, bins=binned(table).bins, device="cuda", memory="1MiB"), []
            mark = lambda *_: marks.append(counts.uploaded_bytes)  # noqa: B023, E731
            assert text_of(ct.train(params, ds, label="real", num_boost_round=2, callbacks=[mark])) == expected
        uploads[card_bytes] = marks[1] - marks[0]
        assert counts.peak_bytes < card_bytes
    assert uploads[1 << 30] < len(table) < uploads[6 << 20]


@pytest.mark.shim
def test_a_wave_on_a_card_is_three_launches_and_one_wait():
    with shim.installed(), counting() as counts:
        marks, ds = [], binned(rows(), device="cuda")
        mark = lambda *_: marks.append((counts.kernels.copy(), counts.waits))  # noqa: E731
        ct.train({"num_leaves": 40}, ds, label="real", num_boost_round=2, callbacks=[mark])
    launches, waits = marks[1][0] - marks[0][0], marks[1][1] - marks[0][1]
    waves = launches["sum_rows"]
    assert 5 < waves < 25
    assert launches["scatter_rows"] == launches["settle_rows"] <= waves + 1
    assert launches.total() <= 4 * waves + 15
    assert waits <= waves + 5
