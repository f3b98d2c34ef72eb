"""A training whose containers cannot fit is refused first, and the estimates are near the real peaks."""

import importlib
import re
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pytest
from dask.utils import parse_bytes

import coltile as ct
from coltile import errors
from tests.support.kernels import python
from tests.support.trainers import counts

CONTAINERS = {"xgboost": "dmatrix", "lightgbm": "dataset", "catboost": "pool"}


@pytest.fixture(params=CONTAINERS)
def name(request):
    pytest.importorskip(request.param)
    return request.param


def dataset(rows, missing=0.0):
    random = np.random.default_rng(0)
    columns = {
        f"x{n}": pa.array(random.integers(0, 99, rows, np.int8), mask=random.random(rows) < missing)
        for n in range(20)
    }
    raw = ct.from_arrow(pa.table({**columns, "w": random.random(rows, np.float32)}), device="cpu")
    return raw.bin(raw.fit_bins(list(columns)))


def with_spare_bytes(monkeypatch, size):
    monkeypatch.setattr("coltile.training.placement.spare_bytes", lambda worker, share: size)


def test_nothing_is_read_or_left_where_the_container_cannot_fit(name, monkeypatch, tmp_path):
    module, (ds, reads) = importlib.import_module(f"coltile.interop.{name}"), counts(dataset(5000))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with_spare_bytes(monkeypatch, 100 << 10)
    message = r"needs about .*iB for the 5,000 rows of this process, which has 100.00 kiB to spare"
    for call in lambda: module.train({}, ds, label="w"), lambda: getattr(module, CONTAINERS[name])(ds, label="w"):
        with pytest.raises(errors.BudgetError, match=message):
            call()
    assert (reads, list(tmp_path.iterdir())) == ([], [])


def test_xgboost_needs_more_for_missing_values_and_less_with_external_memory(monkeypatch):
    from coltile.interop.xgboost import train

    with_spare_bytes(monkeypatch, 5000 * 120)
    options, gappy = {"label": "w", "num_boost_round": 1}, dataset(5000, missing=0.01)
    with pytest.raises(errors.BudgetError, match="external_memory=True"):
        train({}, gappy, **options)
    for ds, external_memory in (dataset(5000), False), (dataset(5000, missing=0.9), False), (gappy, True):
        assert train({}, ds, external_memory=external_memory, **options).booster.num_boosted_rounds() == 1


PEAK = """
import importlib, pathlib, re, sys, coltile as ct
def status(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
train, ds = importlib.import_module(sys.argv[1]).train, ct.open_store(sys.argv[2], device="cpu", memory="16MiB")
train({}, ds.slice(0, 1000), label="w", num_boost_round=1)
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
train({}, ds, label="w", num_boost_round=1)
print(status("VmHWM") - before)
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    dataset(2_000_000).save(path := tmp_path_factory.mktemp("memory") / "store")
    return path


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_estimate_is_near_the_peak(name, store, monkeypatch):
    with_spare_bytes(monkeypatch, 0)
    with pytest.raises(errors.BudgetError) as refusal:
        importlib.import_module(f"coltile.interop.{name}").train({}, ct.open_store(store, device="cpu"), label="w")
    estimate = parse_bytes(re.search(r"about (.*?iB)", str(refusal.value))[1])
    peak = int(python("-c", PEAK, f"coltile.interop.{name}", str(store), OMP_NUM_THREADS="2").split()[-1])
    assert 0.6 * peak < estimate < 1.4 * peak
