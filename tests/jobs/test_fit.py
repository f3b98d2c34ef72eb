"""The fitting sample: which rows it has, and that it takes one pass."""

import itertools
import warnings

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import col
from coltile.devices import forms
from tests.support import fitting


@pytest.fixture(params=["arrow", "arrow without kernels", "parquet"])
def dataset_of(request, tmp_path, monkeypatch):
    if request.param == "arrow without kernels":
        monkeypatch.setenv(forms.SETTING, "plain")

    def make(table, **options):
        if request.param != "parquet":
            return ct.from_arrow(table, **options)
        pq.write_table(
            table, tmp_path / "rows.parquet", row_group_size=max(table.num_rows // 3, 1), data_page_size=999
        )
        return ct.read_parquet(tmp_path / "rows.parquet", **options)

    return make


@pytest.mark.parametrize("filler", [0.0, np.nan, None])
def test_a_sparse_column_keeps_its_bins(dataset_of, filler):
    values = np.full(5_000_000, filler or 0, np.float32)
    values[np.random.default_rng(0).choice(len(values), 400, replace=False)] = np.arange(1, 401)
    ds = dataset_of(pa.table({"x": pa.array(values, mask=values == 0 if filler is None else None)}), device="cpu")
    feature = ds.fit_bins()["x"]
    assert (feature.num_codes, feature.values) == (256, None)
    rows = np.bincount(np.searchsorted(feature.edges, np.arange(1, 401), side="right"))
    assert set(rows[filler == 0 :]) == {1, 2}


def test_zeros_weigh_as_much_as_their_rows(dataset_of, device):
    values = np.random.default_rng(0).permutation(np.concatenate([np.zeros(2_000), np.arange(1.0, 38_001)]))
    edges = dataset_of(pa.table({"x": values}), device=device).fit_bins(max_bins=4, sample_rows=4_000)["x"].edges
    np.testing.assert_allclose(edges, [8_000, 18_000, 28_000], atol=700)


@pytest.mark.parametrize(("distinct", "discrete"), [([0, 1, 2], True), ([1, 2, 3], True), ([0, 1, 2, 3], False)])
def test_fitted_values_are_recorded_only_when_all_are_known(dataset_of, device, distinct, discrete):
    values = np.repeat(distinct, [1] * (len(distinct) - 1) + [3_000])
    feature = dataset_of(pa.table({"x": values}), device=device).fit_bins(max_bins=3, sample_rows=50)["x"]
    assert (feature.values is not None) == discrete
    assert not discrete or feature.values.tolist() == distinct


def mixed_table(rows):
    random = np.random.default_rng(1)
    late = np.arange(rows) > 0.8 * rows
    columns = {
        "dense": random.normal(size=rows),
        "sparse": np.where(random.random(rows) < 0.9, -0.0, random.normal(size=rows)).astype("f4"),
        "nans": np.where(random.random(rows) < 0.4, np.nan, random.integers(-50, 50, rows)),
        "late": pa.array(random.integers(-999, 999, rows).astype("i2"), mask=~late),
        "crowded late": np.where(late, random.integers(0, 120, rows), random.integers(0, 3, rows)).astype("u1"),
        "few": pa.array(random.integers(0, 5, rows), mask=random.random(rows) < 0.1),
        "flag": random.random(rows) < 0.001,
        "word": pa.array([f"w{number}" for number in random.zipf(1.5, rows)], mask=random.random(rows) < 0.2),
        "kind": [f"k{number}" for number in random.integers(0, 7, rows)],
    }
    return pa.table(columns)


@pytest.mark.filterwarnings("ignore::coltile.ColtileWarning")
@pytest.mark.parametrize("options", [{}, {"partition_rows": 701}, {"memory": "1500KiB"}])
def test_the_sample_is_the_ordinary_rows_with_the_least_hashes(dataset_of, device, options):
    table, limits = mixed_table(15_000), {"max_bins": 15, "max_categories": 20}
    bins = dataset_of(table, device=device, **options).fit_bins(sample_rows=400, seed=3, **limits)
    for name, feature in bins.items():
        values = table[name].to_pylist()
        fitting.assert_fitted(
            feature, values, fitting.fitting_sample(values, range(len(values)), 400, 3, 0), **limits
        )
    assert bins == ct.from_arrow(table, device="cpu").fit_bins(sample_rows=400, seed=3, **limits)


def changing_table(rows):
    """Columns whose first third misleads a forecast, and some that it does not."""
    random = np.random.default_rng(2)
    early, last = np.arange(rows) < rows // 3, np.arange(rows) == rows - 1
    few, words = random.integers(1, 4, rows), np.array([f"w{number}" for number in random.zipf(1.3, rows)])
    columns = {
        "turns sparse": np.where(early, random.normal(size=rows), 0),
        "turns crowded": np.where(early, few - 1, random.integers(0, 200, rows)),
        "turns wordy": np.where(early, "same", words),
        "turns dense": np.where(early & (few > 1), 0, random.normal(size=rows)),
        "arrives late": pa.array(random.normal(size=rows), mask=early),
        "a last zero": np.where(last, 0, few),
        "a last NaN": np.where(last, np.nan, few - 1),
        "a last value": np.where(last, 99, few - 1),
        "a last label": np.where(last, "rare", "usual"),
        "steady": random.normal(size=rows),
    }
    return pa.table(columns)


@pytest.mark.filterwarnings("ignore::coltile.ColtileWarning")
@pytest.mark.parametrize("partition_rows", [None, 20_000, 60_000])
@pytest.mark.parametrize("use_dictionary", [True, False])
@pytest.mark.slow
def test_a_table_that_changes_on_the_way_gets_the_same_bins(tmp_path, partition_rows, use_dictionary):
    table, limits = changing_table(60_000), {"max_bins": 15, "max_categories": 20}
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=5_000, use_dictionary=use_dictionary)
    ds = ct.read_parquet(tmp_path, device="cpu", partition_rows=partition_rows)
    bins = ds.fit_bins(sample_rows=500, **limits)
    assert list(bins) == table.column_names
    for name, feature in bins.items():
        values = table[name].to_pylist()
        sample = fitting.fitting_sample(values, range(len(values)), 500, 0, 0)
        fitting.assert_fitted(feature, values, sample, **limits)
    assert bins == ct.from_arrow(table, device="cpu").fit_bins(sample_rows=500, **limits)


def test_long_labels_that_leave_the_sample_are_let_go(dataset_of):
    labels = [f"{number:0500}" for number in np.random.default_rng(0).zipf(1.2, 12_000)]
    ds = dataset_of(pa.table({"x": labels}), device="cpu", memory="16MiB")
    feature = ds.fit_bins(sample_rows=1_000, max_categories=30)["x"]
    fitting.assert_fitted(feature, labels, fitting.fitting_sample(labels, range(12_000), 1_000, 0, 0), 0, 30)


def test_a_label_that_a_large_sample_holds_many_times_is_counted_once(dataset_of):
    labels = [str(number) if number % 10 else f"common {number % 70}" for number in range(60_000)]
    ds = dataset_of(pa.table({"x": labels}), device="cpu", partition_rows=25_000)
    feature = ds.fit_bins(sample_rows=40_000, max_categories=7)["x"]
    assert feature.categories.tolist() == [f"common {number}" for number in range(0, 70, 10)]


def test_repeats_of_a_few_rows_and_many_distinct_numbers_outgrow_the_first_buffers(device):
    ds = ct.from_arrow(pa.table({"x": np.arange(1.0, 20_001)}), device=device, memory="4MiB")
    assert ds.fit_bins(max_bins=20_000, sample_rows=10)["x"].values.tolist() == list(range(1, 20_001))
    assert ds.slice(0, 200).sample(50, replace=True).fit_bins(max_bins=100)["x"].num_codes == 101


@pytest.mark.parametrize("plain_choices", [1, 4, 9, 30, 10**9])
def test_kernels_can_take_over_from_numpy_at_any_point_of_a_fit(monkeypatch, plain_choices):
    random = np.random.default_rng(0)
    numbers = random.choice([0, -0.0, np.nan, np.inf, 1.5, -2], 60_000)
    columns = {
        "few": pa.array(numbers.astype(np.float16), mask=random.random(60_000) < 0.1),
        "many": np.where(numbers < 0, random.normal(size=60_000), numbers),
        "rising": np.arange(60_000) // 300,
        "flag": numbers > 0,
        "text": random.zipf(1.5, 60_000).astype(str),
    }
    with warnings.catch_warnings(action="ignore"):
        ds = ct.from_arrow(pa.table(columns), device="cpu", memory="4MiB")
        expected, choices = ds.fit_bins(sample_rows=2_000, max_categories=20), itertools.count()
        monkeypatch.setattr(forms.Kernels, "pay_off", lambda *_: next(choices) >= plain_choices)
        assert ds.fit_bins(sample_rows=2_000, max_categories=20) == expected


def test_a_fit_after_a_filter_takes_one_pass():
    seen = []

    def watch(columns):
        seen.append(len(columns["x"]))
        return {"y": columns["x"]}

    ds = ct.from_arrow(pa.table({"x": np.arange(10_000.0)}), device="cpu", partition_rows=999)
    with dask.config.set(scheduler="sync"):
        ds.map_batches(watch, reads="x", adds={"y": "f8"}).filter(col("y") > 5_000).fit_bins(sample_rows=100)
    assert sum(seen) == 10_000
