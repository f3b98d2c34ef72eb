"""Fitting bins and applying them."""

import datetime
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coltile as ct
from coltile.errors import ArgumentError, ColumnTypeError, DataError
from examples.flights import FEATURES
from tests.support import reference

INF, NAN = np.inf, np.nan


def fit(values, device="cpu", partition_rows=None, **options):
    """The bins of one column, and its codes."""
    ds = ct.from_arrow(pa.table({"x": values}), device=device, partition_rows=partition_rows)
    bins = ds.fit_bins(**options)
    return bins["x"], ds.bin(bins).codes().to_arrow()["x"].to_numpy()


def apply(feature, values, device):
    ds = ct.from_arrow(pa.table({"x": values}), device=device)
    return ds.bin(ct.Bins({"x": feature})).codes().to_arrow()["x"].to_pylist()


def write(folder, *columns):
    for number, column in enumerate(columns):
        pq.write_table(
            pa.table(column if isinstance(column, dict) else {"x": column}), folder / f"{number:02}.parquet"
        )
    return folder


@pytest.fixture(scope="module")
def flights_binned(flights_table):
    table = flights_table.select([*FEATURES, "tailnum", "late"])
    bins = ct.from_arrow(table, device="cpu").fit_bins([*FEATURES, "tailnum"])
    return bins, reference.binned(table, bins)


@pytest.mark.parametrize("options", [{"partition_rows": 10**6}, {"partition_rows": 30_001, "memory": "48MiB"}])
@pytest.mark.slow
def test_the_flights_get_the_reference_codes(device, flights_folder, flights_binned, options):
    expected_bins, expected = flights_binned
    ds = ct.read_parquet(flights_folder, columns=expected.column_names, device=device, **options)
    bins = ds.fit_bins(expected_bins)
    assert bins == expected_bins
    assert ds.bin(bins).codes().to_arrow().equals(expected)
    assert bins["month"].edges.tolist() == list(range(2, 13))
    assert bins["origin"].categories.tolist() == ["EWR", "JFK", "LGA"]
    assert [bins[name].bits for name in ("month", "sched_dep_time", "tailnum")] == [4, 8, 16]


def test_infinities_are_values(device):
    values = [-INF, -3, 4, 1e305, INF, NAN, None]
    feature, codes = fit(values, device)
    assert codes.tolist() == [1, 2, 3, 4, 5, 0, 0]
    text = ct.Bins({"x": feature}).to_json()
    json.loads(text, parse_constant=pytest.fail)
    assert apply(ct.Bins.from_json(text)["x"], values, device) == [1, 2, 3, 4, 5, 0, 0]


def test_the_two_zeros_are_one_value(device):
    assert fit([-0.0, 0.0, -1.0, 1.0], device)[1].tolist() == [2, 2, 1, 3]
    assert fit([-0.0, 0.0, -1.0, 1.0], device, categorical="x")[1].tolist() == [2, 2, 1, 3]


def test_ties(device):
    feature, codes = fit(np.repeat([5, 6, 9], [970, 20, 10]), device, max_bins=4)
    assert (feature.edges.tolist(), np.bincount(codes).tolist()) == ([6, 9], [0, 970, 20, 10])
    _, codes = fit(np.concatenate([np.zeros(5700), np.arange(1.0, 301)]), device, max_bins=16)
    assert np.bincount(codes).tolist() == [0, 5700, *[20] * 15]


@pytest.mark.parametrize("sample_rows", [200_000, 5_000])
def test_sorted_data_gets_the_same_near_equal_bins_on_any_partitioning(device, tmp_path, sample_rows):
    values, found = np.arange(20_000) * 0.37, []
    for files in (1, 7, 40):
        (folder := tmp_path / str(files)).mkdir()
        write(folder, *np.split(values, np.sort(np.random.default_rng(0).integers(0, 20_000, files - 1))))
        ds = ct.read_parquet(folder, device=device, partition_rows=20_000 // files)
        found.append(ds.fit_bins(max_bins=10, sample_rows=sample_rows))
    assert found[0] == found[1] == found[2]
    sizes = np.bincount(np.searchsorted(found[0]["x"].edges, values, side="right"))
    np.testing.assert_allclose(sizes, np.full(10, 2000), atol=0 if sample_rows > 20_000 else 250)


def test_the_seed_chooses_the_sample():
    values = np.arange(5000.0)
    assert fit(values, sample_rows=300, seed=1)[0] == fit(values, sample_rows=300, seed=1, partition_rows=700)[0]
    assert fit(values, sample_rows=300, seed=1)[0] != fit(values, sample_rows=300, seed=2)[0]


@pytest.mark.parametrize("max_bins", [2, 3, 4])
@pytest.mark.parametrize("least", [-200, 1, -60])
def test_tiny_budgets_hold(device, max_bins, least):
    _, codes = fit(np.arange(least, least + 120.0), device, max_bins=max_bins)
    assert np.bincount(codes).tolist() == [0, *[120 // max_bins] * max_bins]


@pytest.mark.parametrize("max_bins", [0, 1, 2.5, None])
def test_too_few_bins_are_refused(max_bins):
    with pytest.raises(ArgumentError, match="max_bins must be"):
        fit([1.0], max_bins=max_bins)


@given(st.lists(st.sampled_from([1, 1, 2, 3, 40, 500]), min_size=1, max_size=60), st.integers(2, 20))
def test_every_bin_of_the_budget_is_used(counts, max_bins):
    feature, codes = fit(np.repeat(np.arange(len(counts)), counts), max_bins=max_bins)
    assert feature.num_codes == 1 + min(len(counts), max_bins)
    assert np.unique(codes).tolist() == list(range(1, feature.num_codes))
    assert (np.diff(feature.edges) > 0).all()


@pytest.mark.parametrize(("distinct", "bits"), [(15, 4), (16, 8), (255, 8), (256, 16), (65_535, 16), (65_536, 32)])
def test_width_boundaries(device, tmp_path, distinct, bits):
    values = np.random.default_rng(0).permutation(distinct + 1 - distinct % 2) % distinct
    ds = ct.from_arrow(pa.table({"x": values}), device=device)
    bins = ds.fit_bins(max_bins=70_000)
    assert (bins["x"].bits, bins["x"].num_codes) == (bits, distinct + 1)
    saved, rows = ds.bin(bins).save(tmp_path / "store"), [-1, int(values.argmax()), 0]
    assert saved.codes().schema.types == [pa.type_for_alias(f"uint{max(bits, 8)}")]
    np.testing.assert_array_equal(saved.codes().to_arrow()["x"], values + 1)
    for taken in (saved.take(rows), saved.collect().take(rows)):
        np.testing.assert_array_equal(taken.codes().to_arrow()["x"], values[rows] + 1)


def test_degenerate_columns_keep_their_place(device, tmp_path):
    columns = {
        "constant": ([7.0] * 20, [1] * 20),
        "nan": ([NAN] * 20, [0] * 20),
        "null": (pa.nulls(20), [0] * 20),
        "no text": (pa.nulls(20, pa.string()), [0] * 20),
        "zeros": ([0.0] * 12 + [NAN] * 8, [1] * 12 + [0] * 8),
    }
    ds = ct.from_arrow(pa.table({name: raw for name, (raw, _) in columns.items()}), device=device)
    for sample_rows in (100, 2):
        table = ds.bin(ds.fit_bins(sample_rows=sample_rows)).save(tmp_path / str(sample_rows)).codes().to_arrow()
        assert list(table.to_pydict().items()) == [(name, codes) for name, (_, codes) in columns.items()]


def test_code_0_is_kept_for_missing_values_that_the_fit_never_saw(device):
    assert apply(fit([1.0, 2.0])[0], [NAN, None, -9.0, 9.0], device) == [0, 0, 1, 2]
    assert apply(fit(pa.array([], pa.float64()))[0], [NAN, 9.0], device) == [0, 1]
    assert apply(fit(["a"])[0], pa.nulls(2), device) == [0, 0]


def test_rare_values_get_their_own_codes(device, tmp_path):
    common = {"flag": np.zeros(12_500), "label": ["usual"] * 12_500}
    last = {"flag": np.repeat([0.0, 1.0], [12_497, 3]), "label": ["usual"] * 12_498 + ["rare"] * 2}
    ds = ct.read_parquet(write(tmp_path, common, common, common, last), device=device)
    counts = ds.bin(ds.fit_bins(sample_rows=500)).histogram()
    assert counts["flag"].counts.tolist() == [0, 49_997, 3]
    assert counts["label"].counts.tolist() == [0, 2, 49_998]


@pytest.mark.parametrize("sample_rows", [100, 1])
@pytest.mark.parametrize(
    ("first", "type"),
    [(20_260_101, "int32"), (2**60, "int64"), (2**64 - 3, "uint64"), (-(2**63), "int64"), (2**60, "timestamp[ns]")],
)
def test_large_neighbours_are_told_apart(device, first, type, sample_rows):
    feature, codes = fit(pa.array([first + 2, first, None, first + 1], type), device, sample_rows=sample_rows)
    assert codes.tolist() == [3, 1, 0, 2]
    assert feature.edges.dtype == np.dtype(type.replace("timestamp", "M8"))


def test_dictionaries_are_matched_by_label(device, tmp_path):
    files = [pa.array(labels).dictionary_encode() for labels in (["oak", "elm"], ["elm", "oak"], ["ash"])]
    ds = ct.read_parquet(write(tmp_path, *files), device=device)
    bins = ds.fit_bins()
    assert (bins["x"].categories.tolist(), bins["x"].edges) == (["ash", "elm", "oak"], None)
    assert ds.bin(bins).codes().to_arrow()["x"].to_pylist() == [3, 2, 2, 3, 1]
    assert apply(bins["x"], pa.array(["yew", "oak", None]).dictionary_encode(), device) == [0, 3, 0]
    assert apply(bins["x"], ["yew", "oak", None], device) == [0, 3, 0]


def test_numbers_are_categorical_when_named_or_in_a_dictionary(device):
    for feature, codes in (
        fit([30, 10, None], device, categorical="x"),
        fit(pa.array([30, 10, None]).dictionary_encode(), device),
    ):
        assert (feature.categories.tolist(), codes.tolist()) == ([10, 30], [2, 1, 0])
        assert apply(feature, [5, 10, 20, 30, 40], device) == [0, 1, 0, 2, 0]
        assert apply(feature, [10.0, 10.5, NAN], device) == [1, 0, 0]


@pytest.mark.parametrize("labels", [list("abcd"), [1, 2, 3, 4], [b"\0", b"\1", b"\xfe", b"\xff"]])
def test_past_max_categories_the_commonest_are_kept(device, labels):
    feature, codes = fit(
        [labels[n] for n in (3, 3, 3, 2, 2, 1, 1, 0)], device, 3, max_categories=2, categorical="x"
    )
    assert feature.categories.tolist() == [labels[1], labels[3]]
    assert codes.tolist() == [2, 2, 2, 3, 3, 1, 1, 3]


@pytest.mark.parametrize("options", [{}, {"sample_rows": 1}, {"categorical": "x"}])
def test_zero_as_missing(device, options):
    feature, codes = fit([0.0, -0.0, NAN, -1.0, 2.0], device, zero_as_missing=True, max_bins=2, **options)
    assert (feature.num_codes, codes.tolist()) == (3, [0, 0, 0, 1, 2])


def test_an_edge_sits_on_the_float32_rounding_boundary():
    assert fit([1.0, 2.0, 3.0])[0].edges.tolist() == [2 - 2**-24, 3 - 2**-23]
    # A tie rounds to the even neighbour, which here is the lower one.
    assert fit([1.0, 1 + 2**-23])[0].edges.tolist() == [1 + 2**-24 + 2**-52]
    assert fit([0, 2**30])[0].edges.tolist() == [2**30 - 32]
    assert fit([1.0, 1 + 2**-40])[0].edges.tolist() == [1 + 2**-40]


@given(
    st.lists(st.floats(allow_nan=False), min_size=2, max_size=20).map(np.array)
    | st.lists(st.integers(-(2**63), 2**63 - 1), min_size=2, max_size=20).map(np.array)
    | st.lists(st.integers(0, 2**64 - 1), min_size=2, max_size=20).map(lambda values: np.array(values, "u8"))
)
@np.errstate(over="ignore")
def test_a_trainer_that_narrows_to_float32_agrees_with_the_codes(values):
    values = np.unique(values)
    feature, codes = fit(values)
    assert codes.tolist() == list(range(1, len(values) + 1))
    apart = values[:-1].astype("f4") < values[1:].astype("f4")
    edges = feature.edges[apart]
    before = np.nextafter(edges, -INF) if values.dtype.kind == "f" else edges - 1
    assert (before.astype("f4") < edges.astype("f4")).all()
    assert (edges.astype("f4") == values[1:][apart].astype("f4")).all()


NUMBERS = {
    "int8": [-128, -1, 0, 1, 3, 127],
    "uint8": [0, 2, 3, 255],
    "int64": [-(2**63), -129, 2, 300, 2**53 + 1, 2**63 - 1],
    "uint64": [0, 2**53, 2**53 + 1, 2**63, 2**64 - 1],
    "float16": [-INF, -0.5, 0.1, 2.5, 65_504, INF],
    "float32": [-INF, -3e38, 0.1, 2, 2.5, 2**53, INF],
    "float64": [-1e300, -128.5, 0.1, 0.1 + 1e-12, 2, 2**53, 2**64, 1e300],
    "bool": [False, True],
}


@pytest.mark.parametrize("categorical", [(), "x"])
@pytest.mark.parametrize("fitted", NUMBERS)
def test_bins_apply_exactly_to_numbers_of_another_type(device, fitted, categorical):
    feature, _ = fit(np.array(NUMBERS[fitted], fitted), categorical=categorical)
    for type, values in NUMBERS.items():
        column = pa.array(np.array(values, type))
        assert apply(feature, column, device) == reference.codes(column, feature).tolist(), type


def test_bins_apply_to_another_time_unit(device):
    seconds, _ = fit(pa.array([-1, 0, 10], pa.timestamp("s")))
    assert apply(seconds, pa.array([-1, 0, 10**10 - 1, 10**10], pa.timestamp("ns")), device) == [1, 2, 2, 3]
    millis, _ = fit(pa.array([0, 1500, 1700], pa.duration("ms")))
    assert apply(millis, pa.array([1, 2], pa.duration("s")), device) == [1, 3]
    days, _ = fit([datetime.date(2026, 1, 1), datetime.date(2026, 1, 2), datetime.date(9999, 1, 1)])
    assert days.edges.astype(str).tolist() == ["2026-01-02", "9999-01-01"]
    stamps = np.array(["2026-01-01T23:59:59.999999999", "2026-01-02", "2262-01-01"], "M8[ns]")
    assert apply(days, stamps, device) == [1, 2, 2]


def test_bins_that_do_not_fit_are_refused_at_plan_time():
    ds = ct.from_arrow(pa.table({"x": [1, 2], "y": [3, 4]}))
    with pytest.raises(ColumnTypeError, match=r"'x' has type int64, but .* fitted on string"):
        ds.bin(ct.Bins({"x": fit(["a"])[0]}))
    with pytest.raises(KeyError, match="no column 'z'"):
        ds.bin(ct.Bins({"z": fit([1])[0]}))
    binned = ds.bin(ds.fit_bins("x"))
    floats = ct.Bins({"x": fit([1.5, 6.0])[0]})
    assert binned.bin(floats).codes().to_arrow()["x"].to_pylist() == [1, 1]
    with pytest.raises(ColumnTypeError, match="codes of other bins"):
        binned.persist().bin(floats)
    assert binned.fit_bins("x") == binned.persist().fit_bins("x") == binned.bins
    assert list(binned.fit_bins()) == ["y"]
    assert binned.bin(binned.bins).to_arrow().to_pydict() == {"x": [1, 2], "y": [3, 4]}


def test_bins_survive_json_and_pickle(flights_binned):
    bins = ct.Bins(
        {**flights_binned[0], "bytes": fit([b"\xff", b""])[0], "zero": fit([1], zero_as_missing=True)[0]}
    )
    for copy in (ct.Bins.from_json(bins.to_json()), pickle.loads(pickle.dumps(bins))):
        assert list(copy) == list(bins)
        assert copy["zero"].zero_as_missing
        for name, feature in bins.items():
            assert copy[name].type == feature.type
            np.testing.assert_array_equal(copy[name].edges, feature.edges, strict=True)
            np.testing.assert_array_equal(copy[name].categories, feature.categories, strict=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{", "["),
        ("coltile-bins", "other"),
        ('"version": 2', '"version": 3'),
        ('"a"', '"c"'),
        ("string", "thing"),
        ('"a"', "1"),
    ],
)
def test_other_json_is_refused(old, new):
    with pytest.raises(DataError, match="cannot read this text as bins"):
        ct.Bins.from_json(ct.Bins({"x": fit(["a", "b"])[0]}).to_json().replace(old, new))


def test_bins_are_equal_whichever_type_of_string_their_labels_came_in(tmp_path):
    types = pa.string(), pa.large_string(), pa.string_view(), pa.binary()
    *texts, binary = (ct.from_arrow(pa.table({"x": pa.array(["b", "a"], type)}), device="cpu") for type in types)
    assert all(each.fit_bins() == texts[0].fit_bins() != binary.fit_bins() for each in texts)
    short, large, view = (each.bin(each.fit_bins()) for each in texts)
    ct.concat([short, large]).save(tmp_path / "store")
    assert view.save(tmp_path / "store", mode="append").codes().to_arrow()["x"].to_pylist() == [2, 1] * 3
