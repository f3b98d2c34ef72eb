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


THIRDS, CLIPPED = (1 + ROW % 4) / 3, (ROW / 2000).clip(0.35, 0.6)
SHIFTS = {
    "discrete": (THIRDS, THIRDS + 0.05, {}),
    "categorical": (THIRDS, THIRDS + 0.05, {"categorical": "x"}),
    "zeros are missing": (THIRDS * (ROW % 3 > 0), (THIRDS + 0.05) * (ROW % 3 > 0), {"zero_as_missing": True}),
    "constant": (ROW * 0 + 0.1, 0.1 + ROW % 2, {}),
    "two values are one float32": (np.array([0.3, 0.1 + 0.2, 1.1])[ROW % 3], np.array([0.3, 1.2])[ROW % 2], {}),
    "ties at the least value": (CLIPPED, np.where(CLIPPED == 0.35, -9, CLIPPED), {}),
    "ties at the greatest value": (CLIPPED, np.where(CLIPPED == 0.6, 9, CLIPPED), {}),
}


@pytest.mark.parametrize(("fitted", "later"), [("float64", "float32"), ("float32", "float64")])
@pytest.mark.parametrize("shift", SHIFTS)
def test_another_width_of_float_is_no_drift_and_hides_none(tmp_path, device, shift, fitted, later):
    values, moved, options = SHIFTS[shift]
    old, same, new = (
        ct.from_arrow({"x": each.astype(dtype)}, device=device)
        for each, dtype in ((values, fitted), (values, later), (moved, later))
    )
    bins = old.fit_bins(max_bins=50, **options)
    forms = [lambda ds: ds.bin(bins)]
    if "ties" not in shift:
        forms += [lambda ds: ds.bin(bins).save(tmp_path, mode="overwrite"), lambda ds: ds.collect().bin(bins)]
    for binned in forms:
        before, unchanged, changed = (binned(ds).histogram() for ds in (old, same, new))
        assert excess(before, unchanged) <= 0
        assert min(excess(before, changed), excess(unchanged, changed)) > 0.25
