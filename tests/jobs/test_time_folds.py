"""Time folds train on the past and test on what follows it."""

import datetime
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.plan.splits import group_folds

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")


def timed(times, device="cpu", partition_rows=None):
    return ct.from_arrow(
        pa.table({"t": times, "row": range(len(times))}), device=device, partition_rows=partition_rows
    )


def rows(pairs):
    return [[side.codes().to_arrow()["row"].to_pylist() for side in pair] for pair in pairs]


DAYS = np.arange(60) - 30
TIMES = {
    "dates": (DAYS.astype("M8[D]"), datetime.timedelta(days=3)),
    "zoned": (pa.array(DAYS * 86_400, pa.timestamp("s", "Asia/Tokyo")), np.timedelta64(3, "D")),
    "integers": (DAYS.astype(np.int8), 3),
    "unsigned": (np.arange(60, dtype=np.uint64) + np.uint64(2**63 - 30), 3),
    "floats": (DAYS.astype(np.float32) / 2, 1.5),
}


@pytest.mark.parametrize(("times", "gap"), TIMES.values(), ids=TIMES)
def test_evenly_spaced_times_give_scikit_learns_folds(device, times, gap):
    splitter = pytest.importorskip("sklearn.model_selection").TimeSeriesSplit
    ds = timed(times, device, partition_rows=17)
    binned = ds.bin(ds.fit_bins("t"))
    for ours, theirs in ((None, 0), (gap, 3)):
        expected = [[side.tolist() for side in pair] for pair in splitter(4, gap=theirs).split(np.zeros(60))]
        assert rows(ds.time_folds(4, by="t", gap=ours)) == rows(binned.time_folds(4, by="t", gap=ours)) == expected


@pytest.mark.parametrize("most_cells", [64, group_folds.MAX_CELLS])
@pytest.mark.parametrize("dtype", ["i8", "f8"])
def test_shuffled_rows_of_one_time_stay_together(most_cells, dtype):
    times = np.random.default_rng(0).integers(-500, 500, 4_000).astype(dtype)
    with mock.patch.object(group_folds, "MAX_CELLS", most_cells):
        found = rows(timed(times).time_folds(3, by="t"))
        assert found == rows(timed(times, partition_rows=300).time_folds(3, by="t"))
    for number, (train, test) in enumerate(found):
        assert times[train].max() < times[test].min()
        assert len(test) == pytest.approx(1_000, rel=0.02 if most_cells > 64 else 0.45)
        assert sorted(train + test) == (found[number + 1][0] if number < 2 else list(range(4_000)))


def test_times_that_are_binned_in_ranges():
    ds = timed(np.arange(1_000))
    binned = ds.bin(ds.fit_bins("t", max_bins=10))
    assert rows(binned.time_folds(1, by="t")) == [[list(range(500)), list(range(500, 1_000))]]
    assert rows(binned.time_folds(1, by="t", gap=5)) == rows(ds.time_folds(1, by="t", gap=5))
    with pytest.raises(ArgumentError, match="each hold a range"):
        binned.persist().time_folds(1, by="t", gap=5)


def test_what_cannot_be_folded_is_told():
    with pytest.warns(ct.ColtileWarning, match="2 rows without a value of 't'"):
        assert rows(timed([1.0, None, 2.0, np.nan]).time_folds(1, by="t")) == [[[0], [2]]]
    ds = timed([1, 1, 2, 3])
    with pytest.raises(ArgumentError, match="3 folds need 4 different values"):
        ds.time_folds(3, by="t")
    with pytest.raises(ArgumentError, match="nothing to train on"):
        ds.time_folds(2, by="t", gap=1)
    with pytest.raises(ArgumentError, match="gap cannot be -1"):
        ds.time_folds(2, by="t", gap=-1)
    with pytest.raises(ColumnTypeError, match="gap must be a timedelta"):
        timed(DAYS.astype("M8[D]")).time_folds(2, by="t", gap=1)
    with pytest.raises(ColumnTypeError, match="cast"):
        timed(["2024-01-01", "2024-01-02"]).time_folds(1, by="t")
