"""What the bins fold away counts apart in a stability index."""

import warnings

import numpy as np
import pytest

import coltile as ct

ROW = np.arange(2000)
AMOUNTS = np.where(ROW % 10, 0.0, ROW + 1.0)
CHANGES = {
    "a constant flag begins to vary": (ROW * 0, ROW % 2),
    "a flag gets another scale": (ROW % 2, ROW % 2 * 100),
    "values fall between the fitted ones": (ROW % 3 * 10, ROW % 3 * 10 + 5),
    "a column that was always null gets values": (np.full(2000, np.nan), ROW / 7),
    "nulls become a new category": (np.where(ROW % 2, "a", None), np.where(ROW % 2, "a", "z")),
    "zeros become a sentinel": (AMOUNTS, np.where(AMOUNTS, AMOUNTS, -999)),
}


def excess(first, second):
    (row,), (mirrored,) = first.drift(second).to_pylist(), second.drift(first).to_pylist()
    assert row["psi"] == pytest.approx(mirrored["psi"])
    return row["psi"] - row["noise"]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_the_codes_hide_is_drift(tmp_path, device, change):
    old, new = (ct.from_arrow({"x": values}, device=device, partition_rows=900) for values in CHANGES[change])
    store = old.bin(old.fit_bins(max_bins=50)).save(tmp_path / "old")
    assert excess(store.histogram(), old.bin(store.bins).histogram()) <= 0
    assert excess(store.histogram(), new.bin(store.bins).histogram()) > 0.25
    # An append counts for every feature, and a first save only for those whose bins list values.
    new.slice(0, 0).bin(store.bins).save(tmp_path / "new")
    with warnings.catch_warnings(action="ignore"):
        mode = "append" if "sentinel" in change else "overwrite"
        new.bin(store.bins).save(tmp_path / "new", mode=mode)
    assert excess(store.histogram(), ct.open_store(tmp_path / "new").histogram()) > 0.25
    assert excess(ct.open_store(tmp_path / "new").histogram(), new.bin(store.bins).histogram()) <= 0


@pytest.mark.parametrize(("rows", "other_rows"), [(200, 200), (200, 50_000), (50_000, 50_000)])
def test_two_samples_of_one_population_have_not_drifted(rows, other_rows):
    random = np.random.default_rng(0)
    old, new = (ct.from_arrow({"x": random.normal(size=count)}) for count in (rows, other_rows))
    bins = old.fit_bins()
    assert excess(old.bin(bins).histogram(), new.bin(bins).histogram()) < 0.25
