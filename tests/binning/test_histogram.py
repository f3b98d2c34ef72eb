"""Histograms and splits: all that a tree needs."""

import math
from datetime import UTC, date, datetime, time

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile.errors import ArgumentError, ColumnNotFoundError, ColumnTypeError
from tests.support import reference


def binned(device, values, **options):
    ds = ct.from_arrow(pa.table({"x": values, "n": range(len(values))}), device=device)
    return ds.bin(ds.fit_bins("x", **options)).persist()


def sides(ds, threshold, **options):
    return [side.to_arrow()["n"].to_pylist() for side in ds.split("x", threshold, **options)]


def test_a_small_histogram(device):
    table = pa.table({"x": [5, 7, None, 5], "w": [0.5, 2, 4, None], "flag": [True, False, True, True]})
    ds = ct.from_arrow(table, device=device)
    ds = ds.bin(ds.fit_bins("x"))
    for owner in (ds, ds.collect()):
        found = owner.histogram(weights=["w", "flag"])["x"]
        np.testing.assert_array_equal(found.counts, np.array([1, 2, 1]), strict=True)
        np.testing.assert_array_equal(found.sums["w"], np.array([4, 0.5, 2]), strict=True)
        assert found.sums["flag"].tolist() == [1, 2, 0]
        assert owner.take([]).histogram("x")["x"].counts.tolist() == [0, 0, 0]


@pytest.mark.parametrize("options", [{}, {"partition_rows": 150}, {"memory": "512KiB"}], ids=str)
def test_histograms_agree_with_bincount(device, options):
    rng = np.random.default_rng(0)
    columns = {f"x{size}": rng.integers(0, size, 3000) for size in (2, 15, 200, 900, 2000)}
    weights = {
        "g": pa.array(rng.normal(size=3000), "float32", mask=rng.random(3000) < 0.1),
        "h": rng.integers(0, 9, 3000),
    }
    table = pa.table(columns | weights)
    ds = ct.from_arrow(table, device=device, **options)
    bins = ds.fit_bins(columns, max_bins=1000)
    found = ds.bin(bins).histogram(reversed(columns), weights=weights)
    assert list(found) == list(reversed(columns))
    for name, feature in bins.items():
        codes = reference.codes(table[name], feature)
        np.testing.assert_array_equal(found[name].counts, reference.histogram(codes, feature.num_codes))
        for weight in weights:
            expected = reference.histogram(codes, feature.num_codes, table[weight])
            np.testing.assert_allclose(found[name].sums[weight], expected, rtol=1e-12, atol=1e-12)


def test_sums_are_kept_in_float64(device):
    ds = ct.from_arrow(pa.table({"x": [1] * 101, "w": np.array([2**24] + [1] * 100, "float32")}), device=device)
    assert ds.bin(ds.fit_bins("x")).histogram(weights="w")["x"].sums["w"].tolist() == [0, 2**24 + 100]


def test_bad_histogram_arguments():
    ds = binned("cpu", [1, 2]).with_columns(text="a")
    for owner in (ds, ds.collect()):
        for arguments, message in [
            ({"columns": "n"}, "'n' is not binned"),
            ({"weights": "text"}, "holds string"),
        ]:
            with pytest.raises(ColumnTypeError, match=message):
                owner.histogram(**arguments)
        with pytest.raises(ColumnTypeError, match=r"call bin\(\) first"):
            owner.select("n").histogram()
        with pytest.raises(ColumnNotFoundError):
            owner.histogram(weights="w")


@pytest.mark.parametrize("type", ["float16", "float32", "float64"])
def test_a_split_is_the_same_on_codes_and_on_raw_values(device, type):
    values = pa.array(np.array([-1, 0, 0.1, 0.7, math.inf, math.nan, 0], type), mask=np.arange(7) == 6)
    raw = ct.from_arrow(pa.table({"x": values, "n": range(7)}), device=device)
    for ds in (raw, binned(device, values)):
        for left, threshold in enumerate([-math.inf, 0, 0.1, 0.7, math.inf]):
            assert sides(ds, threshold) == [[*range(left), 5, 6], [*range(left, 5)]]
            assert sides(ds, threshold, missing="right") == [[*range(left)], [*range(left, 7)]]
        with pytest.raises(ArgumentError, match="NaN"):
            ds.split("x", math.nan)


def test_a_threshold_that_only_rounds_to_an_edge_is_not_taken_for_it(device):
    values = [0.1, 0.1, 0.3 - 0.1, 0.2, 0.3, 0.31]
    ds = binned(device, values, max_bins=3)
    assert ds.bins["x"].shown_edges()[0] == 0.2 > values[2]
    assert sides(ds, ds.bins["x"].edges[0]) == [[0, 1], [2, 3, 4, 5]]
    with pytest.raises(ArgumentError, match="inside a bin"):
        ds.split("x", 0.2)
    assert sides(binned(device, values), 0.2) == [[0, 1, 2], [3, 4, 5]]


def test_a_displayed_edge_means_its_own_bin_beside_a_neighbouring_float(device):
    below = np.float32(0.7)
    ds = binned(device, np.array([0, below, np.nextafter(below, 1)], "float32"))
    assert sides(ds, 0.7) == [[0], [1, 2]]


@pytest.mark.parametrize(
    "values",
    [
        [False, True],
        [date(2026, 1, 1), date(2026, 1, 2)],
        pa.array([time(9), time(10)], pa.time32("s")),
        pa.array(
            [datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1, 0, 0, 1, tzinfo=UTC)],
            pa.timestamp("ns", "Asia/Tokyo"),
        ),
        pa.array([2**64 - 2, 2**64 - 1], "uint64"),
    ],
)
def test_thresholds_in_raw_units(device, values):
    ds = binned(device, values)
    assert sides(ds, pa.array(values)[1].as_py()) == sides(ds, ds.bins["x"].edges[0]) == [[0], [1]]


@pytest.mark.parametrize(
    ("threshold", "nearest"), [(25, "20 and 30"), (0, "20 and 30"), (35, "30 and 40"), (10**18, "30 and 40")]
)
def test_a_threshold_inside_a_bin_names_the_nearest_edges(threshold, nearest):
    with pytest.raises(ArgumentError, match=rf"'x' .* inside a bin \(the nearest edges are {nearest},"):
        binned("cpu", [10, 10, 20, 20, 30, 30, 40, 41], max_bins=4).split("x", threshold)


@pytest.mark.parametrize("labels", [["a", "b", "c"], [10, 20, 30]])
def test_a_split_by_labels(device, labels):
    raw = ct.from_arrow(pa.table({"x": [*labels, None], "n": range(4)}), device=device)
    ds = binned(device, [*labels, None], categorical="x")
    for each in (raw, ds):
        assert sides(each, {labels[0], labels[2]}) == [[0, 2, 3], [1]]
        assert sides(each, [], missing="right") == [[], [0, 1, 2, 3]]
        assert sides(each, pa.array(labels[1:2])) == [[1, 3], [0, 2]]
        assert sides(each, [labels[0] * 7]) == [[3], [0, 1, 2]]


def test_a_float32_category_is_named_as_it_prints(device):
    assert sides(binned(device, np.array([0.1, 0.7], "float32"), categorical="x"), {0.7}) == [[1], [0]]


def test_bad_split_arguments():
    ds = binned("cpu", [1, 2])
    with pytest.raises(ArgumentError, match="'left' or 'right'"):
        ds.split("x", 2, missing="drop")
    for threshold in ({"2"}, "2", None):
        with pytest.raises(ColumnTypeError):
            ds.split("x", threshold)


def test_a_split_that_would_misplace_zeros_that_count_as_missing_is_refused(device):
    ds = binned(device, [-1, 0, 1, None], zero_as_missing=True)
    assert sides(ds, 1, missing="left") == [[0, 1, 3], [2]]
    with pytest.raises(ArgumentError, match="zero_as_missing"):
        ds.split("x", 1, missing="right")


def test_nan_as_a_weight_adds_nothing_and_a_binned_weight_its_values(device):
    ds = ct.from_arrow({"x": [5, 5, 7], "w": [10.0, math.nan, 30.0]}, device=device)
    for rows in (ds.bin(ds.fit_bins("x")), ds.bin(ds.fit_bins()), ds.bin(ds.fit_bins()).persist()):
        for owner in (rows, rows.collect()):
            assert owner.histogram(weights="w")["x"].sums["w"].tolist() == [0, 10, 30]
