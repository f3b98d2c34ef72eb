"""Trailing windows, against pandas."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import col
from coltile.errors import ArgumentError, BudgetError
from tests.support import reference

INF = np.inf
X = col("x")
STATISTICS = ["sum", "mean", "min", "max"]


def series(rows):
    rng = np.random.default_rng(0)
    return pa.array(np.where(rng.random(rows) < 0.02, np.nan, rng.normal(size=rows)), mask=rng.random(rows) < 0.02)


def assert_close(found, expected):
    np.testing.assert_array_equal(found.is_null(), expected.is_null())
    np.testing.assert_allclose(found.to_numpy(), expected.to_numpy(zero_copy_only=False), rtol=1e-10, atol=1e-10)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """600 rows in files that are empty, shorter than a window, and longer."""
    folder, table = tmp_path_factory.mktemp("series"), pa.table({"x": series(600)})
    for number, (start, stop) in enumerate(pairwise([0, 3, 3, 10, 400, 401, 600])):
        pq.write_table(table.slice(start, stop - start), folder / f"{number}.parquet", row_group_size=150)
    return folder


@pytest.mark.parametrize("partition_rows", [None, 70])
@pytest.mark.parametrize(
    "shape", [(1,), (3,), (4, 5), (5, 2, 0), (200, 1, 150), (90, 3, 1), (5000, 1, 1), (5000,)], ids=str
)
def test_windows_agree_with_pandas_across_files_and_partitions(device, files, shape, partition_rows):
    ds = ct.read_parquet(files, device=device, partition_rows=partition_rows)
    found = ds.with_columns(**{name: getattr(X.rolling(*shape), name)() for name in STATISTICS}).to_arrow()
    for name in STATISTICS:
        assert_close(found[name], reference.rolling(series(600), name, *shape))


@pytest.mark.parametrize(("rows", "window", "memory"), [(3000, 100, "64KiB"), (40_000, 5000, "2MiB")])
def test_the_halo_is_carried_from_batch_to_batch(device, rows, window, memory):
    column = series(rows)
    ds = ct.from_arrow(pa.table({"x": pa.chunked_array([column[:9], column[9:]])}), device=device, memory=memory)
    ds = ds.with_columns(y=X.rolling(window, min_periods=1).mean())
    assert f"halo of {window - 1:,}" in ds.explain()
    assert_close(ds.to_arrow()["y"], reference.rolling(column, "mean", window, 1, 1))


@pytest.mark.parametrize("rows", [0, 1, 100, 600, 10**9])
def test_shift(device, files, rows):
    found = ct.read_parquet(files, device=device, partition_rows=70).with_columns(x=X.shift(rows)).to_arrow()
    reference.assert_same(found, pa.table({"x": reference.shifted(series(600), rows)}))


def test_windows_of_windows_and_rows_picked_afterwards(device, files):
    ds = ct.read_parquet(files, device=device, partition_rows=50)
    ds = ds.with_columns(x=X.rolling(9, min_periods=1).sum().shift(40)).with_columns(x=X.rolling(4, 7, 2).max())
    expected = reference.rolling(
        reference.shifted(reference.rolling(series(600), "sum", 9, 1, 1), 40), "max", 4, 7, 2
    )
    assert_close(ds.to_arrow()["x"], expected)
    assert_close(ds.take([599, 60, 401, 60]).to_arrow()["x"], expected.take([599, 60, 401, 60]))


def test_a_window_in_a_filter(device):
    ds = ct.from_arrow(pa.table({"x": [1, 1, 2, 2, 2, 3]}), device=device, partition_rows=2)
    assert ds.filter(X.shift() != X).to_arrow().to_pydict() == {"x": [2, 3]}


def test_infinities_and_huge_values_count_only_inside_the_window(device):
    ds = ct.from_arrow(pa.table({"x": [1, INF, -INF, 1e300, 1, 2]}), device=device)
    found = ds.with_columns(sum=X.rolling(2).sum(), max=X.rolling(2).max()).to_arrow()
    assert reference.spelled(found["sum"]) == ["None", "inf", "nan", "-inf", "1e+300", "3.0"]
    assert found["max"].to_pylist() == [None, INF, INF, 1e300, 1e300, 2]


def test_integers_and_booleans_give_float64(device):
    ds = ct.from_arrow(pa.table({"x": pa.array([100, 100, None], "int8")}), device=device)
    found = ds.with_columns(x=X.rolling(2).sum(), y=(X > 0).rolling(2, min_periods=1).sum()).to_arrow()
    reference.assert_same(found, pa.table({"x": [None, 200.0, None], "y": [1.0, 2.0, 1.0]}))


@pytest.mark.parametrize(
    "subset",
    [
        lambda ds: ds.filter(X > 0),
        lambda ds: ds.take([1, 2]),
        lambda ds: ds.slice(1, None),
        lambda ds: ds.sample(0.9),
        lambda ds: ds.kfold(2, stratify="x")[0][0],
        lambda ds: ds.split("x", 9)[0],
    ],
)
def test_a_window_after_a_subset_is_refused_with_a_remedy_that_works(subset):
    ds = subset(ct.from_arrow(pa.table({"x": range(20)}), partition_rows=4)).select("x")
    with pytest.raises(ArgumentError, match=r"add the window first, or save\(\) or persist\(\)"):
        ds.with_columns(y=X.shift())
    found = ds.persist().with_columns(y=X.shift()).to_arrow()
    assert found["y"].to_pylist() == [None, *found["x"].to_pylist()[:-1]]


@pytest.mark.parametrize(
    "build",
    [
        lambda: X.shift(-1),
        lambda: X.rolling(0),
        lambda: X.rolling(2, 0),
        lambda: X.rolling(2, 1, 3),
        lambda: X.rolling("1h"),
    ],
)
def test_a_bad_window_is_refused(build):
    with pytest.raises(ArgumentError):
        build()


def test_a_window_that_cannot_fit_is_refused():
    ds = ct.from_arrow(pa.table({"x": np.zeros(100_000)}), memory="1MiB").with_columns(y=X.rolling(50_000).sum())
    with pytest.raises(BudgetError, match="1,048,576"):
        ds.to_arrow()


@pytest.mark.parametrize("settings", [{"partition_rows": 200}, {"memory": "32KiB"}], ids=["partitions", "batches"])
def test_the_unfinished_values_of_a_halo_fail_no_cast(settings, device):
    ds = ct.from_arrow(pa.table({"x": np.arange(1000)}), device=device, **settings)
    step = (X - X.shift(1).fill_null(0)).cast("int8")
    rise = (X.rolling(3, min_periods=1).sum() - 3 * X).cast("int8").shift(2)
    found = ds.with_columns(step=step, rise=rise).to_arrow()
    assert found["step"].to_pylist() == [0] + [1] * 999
    assert found["rise"].to_pylist() == [None, None, 0, -2] + [-3] * 996
    with pytest.raises(ArgumentError, match="out of range for int8"):
        ds.with_columns(late=X.shift(1).cast("int8")).to_arrow()
