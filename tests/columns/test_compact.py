"""Packed, sparse and bundled codes, and the record of each feature."""

import pickle
from unittest import mock

import dask
import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile.columns.encoding.bundles import Bundle
from coltile.errors import ColumnTypeError
from tests.support import reference


def saved(table, path, device="cpu", raw=(), partition_rows=None, **options):
    """The opened store, and the table that it should give."""
    ds = ct.from_arrow(table, device=device, partition_rows=partition_rows)
    bins = ds.fit_bins([name for name in table.column_names if name not in raw], **options)
    ds.bin(bins).save(path)
    return ct.open_store(path, device=device), reference.binned(table, bins)


def disk_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def exclusive(rng, rows, features, levels=4):
    """Columns of which one at most is not zero in any row. Zero lies among their other values."""
    owner = rng.integers(0, features + 1, rows)
    return {f"f{n}": (owner == n) * rng.integers(-levels, levels, rows).astype(float) for n in range(features)}


@pytest.mark.parametrize(
    ("distinct", "common_share", "bytes_a_row"),
    [
        (15, 0, 0.5),
        (16, 0, 1),
        (15, 0.72, 0.5),
        (15, 0.95, 0.1),
        (200, 0.68, 1),
        (200, 0.72, 0.56),
        (900, 0.9, 0.3),
    ],
)
def test_a_column_takes_its_smallest_form_on_disk(device, tmp_path, distinct, common_share, bytes_a_row):
    rows, rng = 200_001, np.random.default_rng(0)
    values = np.where(rng.random(rows) < common_share, 3, rng.integers(0, distinct, rows))
    ds = ct.from_arrow(pa.table({"x": values}), device="cpu", partition_rows=rows)
    bins = ds.fit_bins(max_bins=1000)
    ds.bin(bins).save(tmp_path / "store")
    ds.slice(0, 1).bin(bins).save(tmp_path / "overhead")
    size = disk_bytes(tmp_path / "store") - disk_bytes(tmp_path / "overhead")
    assert size / rows == pytest.approx(bytes_a_row, rel=0.08)
    store = ct.open_store(tmp_path / "store", device=device)
    np.testing.assert_array_equal(store.codes().to_arrow()["x"], values + 1)
    np.testing.assert_array_equal(store.slice(3, 10).codes().to_arrow()["x"], values[3:10] + 1)
    np.testing.assert_array_equal(store.histogram()["x"].counts, np.bincount(values + 1))


@pytest.mark.parametrize("rare_rows", [[0], [0, 1, 255, 511], [65_535], [65_536, 69_999]], ids=str)
def test_sparse_rows_at_the_limits_of_each_gap_width(device, tmp_path, rare_rows):
    values = np.full(70_000, np.nan)
    values[rare_rows] = 1
    store, _ = saved(pa.table({"x": values}), tmp_path / "store", device, partition_rows=70_000)
    assert np.flatnonzero(store.codes().to_arrow()["x"]).tolist() == rare_rows


@pytest.fixture
def bundled(device, tmp_path):
    """Three parts. All features share a column in the first; two collide in the next; one is dense in the last."""
    rng = np.random.default_rng(0)
    columns = exclusive(rng, 900, 8)
    for name, column in columns.items():
        column[450] = name in ("f0", "f1")
    columns["f2"][600:] = rng.integers(-4, 4, 300)
    columns["f3"][columns["f3"] == 1] = np.nan
    columns["f4"][:300] = 0
    table = pa.table({**columns, "constant": np.ones(900), "w": rng.normal(size=900)})
    return saved(table, tmp_path / "store", device, raw="w", partition_rows=300)


def features_of(table):
    return table.column_names[:-1]


def test_each_part_has_bundles_of_its_own(bundled):
    ds, table = bundled
    parts = [ds.slice(start, start + 300).collect() for start in (0, 300, 600)]
    assert [len({part.feature(name).column for name in features_of(table)}) for part in parts] == [1, 2, 2]
    assert parts[0].nbytes == 300 * (1 + 8)
    assert len({ds.collect().feature(name).column for name in features_of(table)}) <= 3


def test_bundles_lose_nothing(bundled, tmp_path):
    ds, table = bundled
    index = np.random.default_rng(1).integers(0, 900, 500)
    store = ds.collect()
    for whole in (ds, store, ds.persist(), ds.save(tmp_path / "copy"), pickle.loads(pickle.dumps(store))):
        reference.assert_same(whole.codes().to_arrow(), table)
        reference.assert_same(whole.take(index).codes().to_arrow(), table.take(index))
        reference.assert_same(whole.select("f5", "f1").codes().to_arrow(), table.select(["f5", "f1"]))
    reference.assert_same(ds.slice(299, 777, 3).collect().codes().to_arrow(), table.take(np.arange(299, 777, 3)))
    reference.assert_same(pa.concat_tables(batch.codes().to_arrow() for batch in ds.batches(211)), table)
    reference.assert_same(
        ds.with_columns(f1=ct.col("f5").codes()).collect().codes().to_arrow(),
        table.set_column(1, "f1", table["f5"]),
    )
    assert (
        ds.with_columns(f1=ct.col("f1").codes().shift(5)).to_arrow()["f1"].equals(reference.shifted(table["f1"], 5))
    )
    matrix = store.select(*features_of(table)).to_layout("col")
    np.testing.assert_array_equal(matrix.backend.download(matrix.data), np.concatenate(table.columns[:-1]))


def test_histograms_and_splits_of_bundles(bundled):
    ds, table = bundled
    with mock.patch.object(Bundle, "expand", side_effect=AssertionError("expanded")):
        found = ds.histogram(weights="w")
    splits = {(name, to): ds.split(name, 0, missing=to) for name in ("f3", "f4") for to in ("left", "right")}
    lefts = {key: left.histogram("f0")["f0"].counts for key, (left, _) in splits.items()}
    rights = {key: right.select("w").to_arrow() for key, (_, right) in splits.items()}
    for name, feature in ds.bins.items():
        np.testing.assert_array_equal(found[name].counts, reference.histogram(table[name], feature.num_codes))
        expected = reference.histogram(table[name], feature.num_codes, table["w"])
        np.testing.assert_allclose(found[name].sums["w"], expected, rtol=0, atol=1e-11)
    for name, to in splits:
        codes = table[name].to_numpy()
        left = np.where(codes == 0, to == "left", codes <= 4)
        assert lefts[name, to].tolist() == reference.histogram(table["f0"].filter(left), 9).tolist()
        assert rights[name, to].equals(table.select(["w"]).filter(~left))


def test_a_huge_weight_in_one_bundled_bin_leaves_the_others_exact(device, tmp_path):
    table = pa.table({"a": np.arange(10) == 0, "b": np.arange(10) == 1, "w": [np.inf] + [1.0] * 9})
    found = saved(table, tmp_path / "store", device, raw="w")[0].histogram(weights="w")
    assert (found["a"].sums["w"].tolist(), found["b"].sums["w"].tolist()) == ([0, 9, np.inf], [0, np.inf, 1])


@pytest.mark.parametrize(("features", "levels"), [(5, 100), (300, 1)])
def test_a_bundle_of_more_than_256_values(device, tmp_path, features, levels):
    ds, table = saved(
        pa.table(exclusive(np.random.default_rng(0), 6000, features, levels)), tmp_path / "store", device
    )
    store = ds.collect()
    assert store.nbytes == 2 * 6000
    assert store.codes().to_arrow().equals(table)


def test_more_colliding_features_than_open_bundles(tmp_path):
    rng = np.random.default_rng(0)
    ds, table = saved(
        pa.table({f"f{n}": rng.random(400) < 0.01 + n % 2 / 5 for n in range(300)}), tmp_path / "store"
    )
    assert ds.codes().to_arrow().equals(table)
    assert ds.collect().codes().to_arrow().equals(table)


@pytest.mark.parametrize("zero_as_missing", [False, True])
def test_the_feature_record(device, tmp_path, zero_as_missing):
    columns = {
        "dense": [-1, 0, 1, 1, 1, 1, 2, 2, 3, 3],
        "zeros": [-5, 5, 0, 0, 0, 0, 0, 0, 0, 0],
        "holes": [None, None, 7, 8, *[None] * 6],
        "text": [*"aaaa", "b", *"aaaaa"],
    }
    ds, table = saved(
        pa.table(columns), tmp_path / "store", device, partition_rows=10, zero_as_missing=zero_as_missing
    )
    store = ds.collect()
    fields = ("column", "min_bin", "max_bin", "offset", "most_freq_bin", "default_bin")
    flags = ("missing_is_zero", "missing_is_na", "mfb_is_zero", "mfb_is_na")
    expected = {
        "dense": (0, 0, 5, 0, 3, 2, False, True, False, False),
        "zeros": (1, 1, 3, 1, 2, 2, False, True, False, False),
        "holes": (1, 4, 5, 1, 0, 1, False, True, False, True),
        "text": (1, 6, 6, 2, 1, 0, False, True, False, False),
    }
    if zero_as_missing:
        expected = {
            "dense": (0, 0, 4, 0, 2, 0, True, False, False, False),
            "zeros": (1, 1, 2, 1, 0, 0, True, False, True, False),
            "holes": (1, 3, 4, 1, 0, 0, True, False, True, False),
            "text": (1, 5, 5, 2, 1, 0, False, True, False, False),
        }
    for each in (store, store.take([9, 2, 3, 0])):
        assert {n: tuple(getattr(each.feature(n), field) for field in fields + flags) for n in columns} == expected
    assert store.codes().to_arrow().equals(table)
    with pytest.raises(ColumnTypeError, match="not binned"):
        ct.from_arrow(table).collect().feature("dense")


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [500, 100, 50, 20])
def test_one_hot_features_take_no_more_disk_than_in_lightgbm(tmp_path, group_size):
    lightgbm = pytest.importorskip("lightgbm")
    sparse = pytest.importorskip("scipy.sparse")
    rows, rng = 200_000, np.random.default_rng(0)
    groups = [rng.integers(0, group_size, rows) for _ in range(500 // group_size)]
    columns = [(group == n).view(np.uint8) for group in groups for n in range(group_size)]
    columns += list(rng.integers(0, 10, (10, rows), np.uint8))
    ds = ct.from_arrow(pa.table({f"f{n}": column for n, column in enumerate(columns)}), device="cpu")
    ds.bin(ds.fit_bins()).save(tmp_path / "store")

    matrix = sparse.hstack([sparse.csc_matrix(column[:, None], dtype=np.float32) for column in columns], "csc")
    lightgbm.Dataset(matrix, params={"verbose": -1, "num_threads": 1}).save_binary(tmp_path / "lightgbm")
    partitions = dask.compute(*ct.open_store(tmp_path / "store", device="cpu").to_delayed())
    assert disk_bytes(tmp_path / "store") <= (tmp_path / "lightgbm").stat().st_size
    assert sum(partition.nbytes for partition in partitions) <= 0.1 * rows * 510
    assert np.array_equal(np.concatenate([np.asarray(each["f499"]) for each in partitions]), columns[499] + 1)
