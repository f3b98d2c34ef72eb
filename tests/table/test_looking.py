"""First rows, summaries, and a histogram's tables, against pandas and against values worked out by hand."""

import datetime
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col
from coltile.cluster.graphs import GraphExecutor
from tests.data import format1
from tests.support import reference

TABLE = pa.table(
    {
        "x": [0.1, 0.2, None, 0.4, 0.3, math.nan],
        "n": [1, 2, 3, 9, 9, 2],
        "word": ["oak", None, "elm", "oak", "ash", "oak"],
        "flag": [True, False, True, None, True, True],
        "day": [datetime.date(2024, 1, day) for day in (1, 2, 3, 4, 5, 6)],
        "y": [1, 0, 0, 1, 1, 0],
    }
)


@pytest.fixture
def binned(device):
    rows = ct.from_arrow(TABLE, device=device, partition_rows=4)
    sample = ct.from_arrow(pa.table({"x": [0.1, 0.15, 0.2, 0.3, 0.4, 0.5], "day": TABLE["day"]}))
    return rows.bin(sample.fit_bins(max_bins=3)).bin(rows.fit_bins(["n", "word", "flag"]))


def of_counts(counts, name="x"):
    """The histogram of rows with the values 0, 1 and so on, that many times each."""
    bins = ct.from_arrow(pa.table({name: np.arange(len(counts))})).fit_bins()
    return ct.from_arrow(pa.table({name: np.repeat(np.arange(len(counts)), counts)})).bin(bins).histogram()


# First rows


def test_head_gives_labels_values_and_ranges(binned):
    assert binned.head(4).to_pydict() == {
        "x": ["< 0.2", "[0.2, 0.4)", None, ">= 0.4"],
        "n": ["1", "2", "3", "9"],
        "word": ["oak", None, "elm", "oak"],
        "flag": ["True", "False", "True", None],
        "day": ["< 2024-01-03", "< 2024-01-03", "[2024-01-03, 2024-01-05)", "[2024-01-03, 2024-01-05)"],
        "y": [1, 0, 0, 1],
    }
    assert [len(binned.head(n)) for n in (0, 6, 99)] == [0, 6, 6] and len(binned.head()) == 5
    assert binned.head(0).schema == binned.filter(col("y") > 1).head().schema == binned.head().schema
    with pytest.raises(ValueError, match="n must be at least 0"):
        binned.head(-1)


def test_a_code_is_shown_as_a_value_only_where_it_can_be_no_other(binned):
    other = ct.from_arrow(pa.table({"n": [-5, 2, 4, 50], "flag": [False, True, None, True]}))
    other = other.bin(ct.Bins({name: binned.bins[name] for name in ("n", "flag")}))
    assert other.head()["n"].to_pylist() == ["-5", "2", "4", "50"]
    assert other.persist().head().to_pydict() == {
        "n": ["< 2", "[2, 3)", "[3, 9)", ">= 9"],
        "flag": ["False", "True", None, "True"],
    }


def test_head_reads_no_further_than_it_must():
    seen = []

    def note(columns):
        seen.append(int(columns["x"].max()))
        return {"y": columns["x"]}

    rows = ct.from_arrow(pa.table({"x": np.arange(1000)}), device="cpu", partition_rows=100)
    rows = rows.map_batches(note, reads="x", adds={"y": "int64"})
    assert rows.head(3)["y"].to_pylist() == [0, 1, 2] and seen == [2]
    assert rows.filter(col("y") % 50 == 0).head(3)["y"].to_pylist() == [0, 50, 100] and max(seen) == 199


def test_every_type_can_be_looked_at(device):
    store = ct.open_store(format1.STORE, device=device)
    reference.assert_same(store.head(9).select(format1.values().column_names), format1.values()[:9])
    assert store.head(9)["code:fixed"].equals(format1.features()["code:fixed"][:9])
    summary = {row["column"]: row for row in store.describe().to_pylist()}
    assert [row["missing"] for row in summary.values()] == [each.null_count for each in format1.table().columns]
    assert {name: (summary[name]["min"], summary[name]["max"]) for name in EXTREMES} == EXTREMES
    assert all(len(store.histogram().table(name)) == store.bins[name].num_codes for name in list(store.bins)[-7:])
    for names in (store.schema.names[:30], store.schema.names[30:]):
        assert "row 4" in repr(store.select(*names).collect())


EXTREMES = {
    "null": (None, None),
    "bool": ("False", "True"),
    "uint64": ("0", str(2**64 - 1)),
    "float16": ("-inf", "inf"),
    "zoned": ("1970-01-01 09:00:00+0900", "1970-11-30 09:00:00+0900"),
    "duration[ms]": ("0 ms", f"{333 * 86_400_000} ms"),
    "dictionary": ("oak", "日本"),
    "dictionary of numbers": ("0", "30"),
    "code:int category": ("-3", "2"),
}


def test_a_collected_store_prints_its_first_rows(binned):
    store = binned.select("x", "word", "y").collect()
    assert [line.split("  ")[-1].strip() for line in repr(store).splitlines()[1:]] == [
        *("row 4", "[0.2, 0.4)", "ash", "1")
    ]
    assert "null" in repr(store) and "row" not in repr(store.take([])).splitlines()[1]


# Summaries


def test_describe_agrees_with_pandas_in_one_pass(flights_folder, flights_table, device, monkeypatch):
    jobs, feed = [], GraphExecutor.feed
    monkeypatch.setattr(GraphExecutor, "feed", lambda *given: jobs.append(given[1].name) or feed(*given))
    found = (
        ct.read_parquet(flights_folder, device=device, memory="24MiB").describe().to_pandas().set_index("column")
    )
    frame = flights_table.to_pandas()
    assert jobs == ["describe"] and list(found.index) == list(frame)
    assert found["missing"].tolist() == frame.isna().sum().tolist()
    expected = (
        frame.select_dtypes(["number", "bool"]).astype(float).describe().T[["count", "mean", "std", "min", "max"]]
    )
    numbers = found.loc[expected.index, expected.columns].replace({"False": "0", "True": "1"}).astype(float)
    pd.testing.assert_frame_equal(numbers, expected, check_names=False, rtol=1e-6)
    assert found.loc["dest", ["min", "max"]].tolist() == ["ABQ", "XNA"]


def test_describe_keeps_the_spread_of_large_numbers_and_infinite_means(device):
    table = pa.table({"big": 1e12 + np.arange(100) % 2, "far": [math.inf, *range(99)], "one": [1, *[None] * 99]})
    big, far, one = ct.from_arrow(table, device=device, partition_rows=8).describe().to_pylist()
    assert (big["mean"], big["std"]) == (pytest.approx(1e12 + 0.5, abs=1e-3), pytest.approx((25 / 99) ** 0.5, 1e-3))
    assert far["mean"] == math.inf and math.isnan(far["std"])
    assert (one["count"], one["mean"], one["std"]) == (1, 1.0, None)
    assert ct.from_arrow(table[:0]).describe()["count"].to_pylist() == [0, 0, 0]


def test_describe_never_takes_codes_for_values(binned):
    x, n, word = binned.describe().to_pylist()[:3]
    assert list(x.values()) == ["x", "double, binned", 4, 2, None, None, "< 0.2", ">= 0.4"]
    assert (n["mean"], n["std"]) == pytest.approx((26 / 6, np.std([1, 2, 3, 9, 9, 2], ddof=1)))
    assert (n["min"], n["max"], word["min"], word["max"]) == ("1", "9", "ash", "oak")


# A histogram's tables


def test_a_table_has_a_row_for_each_code(binned):
    histogram = binned.histogram(weights="y")
    assert histogram.table("word").to_pydict() == {
        "code": [0, 1, 2, 3],
        "bin": ["missing", "ash", "elm", "oak"],
        "label": [None, "ash", "elm", "oak"],
        "count": [1, 1, 1, 3],
        "sum_y": [0, 1, 0, 2],
    }
    table, edges = histogram.table("x"), binned.bins["x"].edges.tolist()
    assert table["bin"].to_pylist() == ["missing", "< 0.2", "[0.2, 0.4)", ">= 0.4"]
    assert (table["lower"].to_pylist(), table["upper"].to_pylist()) == ([None, None, *edges], [None, *edges, None])
    assert histogram.table("day")["lower"][2].as_py() == datetime.date(2024, 1, 3)


def test_weights_of_evidence_agree_with_pandas(flights_table, device):
    rows = ct.from_arrow(flights_table.select(["origin", "late"]), device=device).filter(~col("late").is_null())
    found = rows.bin(rows.fit_bins("origin")).histogram(weights="late").woe("late").to_pandas()
    crossed = pd.crosstab(flights_table["origin"].to_pandas(), flights_table["late"].to_pandas())
    others, events = (crossed / crossed.sum()).to_numpy().T
    assert list(found) == ["feature", "code", "rows", "events", "woe", "iv"]
    assert found.iloc[0].tolist() == ["origin", 0, 0, 0, 0, 0]
    assert found["events"][1:].tolist() == crossed.iloc[:, 1].tolist()
    np.testing.assert_allclose(found["woe"][1:], np.log(others / events))
    np.testing.assert_allclose(found["iv"][1:], (others - events) * np.log(others / events))


def test_a_code_with_one_class_gets_half_a_row_of_each(binned):
    for histogram in (binned.histogram("word", weights="y"), binned.collect().histogram("word", weights="y")):
        assert histogram.woe("y")["woe"].to_pylist() == pytest.approx(np.log([3, 1 / 3, 3, 1 / 2]))


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ([0, 1] * 50 + [None], "must be 0 or 1"),
        ([False, True] * 50 + [None], "must be 0 or 1"),
        ([0, 1] * 50 + [2], "must be 0 or 1"),
        ([0, 1] * 50 + [math.nan], "must be 0 or 1"),
        ([1] * 101, "both events and non-events"),
    ],
)
def test_a_label_whose_sums_are_no_events_is_refused(device, label, message):
    rows = ct.from_arrow(pa.table({"x": np.arange(101) % 2, "y": label}), device=device, partition_rows=70)
    rows = rows.bin(rows.fit_bins("x"))
    for data in (rows, rows.collect()):
        with pytest.raises(ValueError, match=message):
            data.histogram(weights="y").woe("y")
    with pytest.raises(KeyError, match="weights='y'"):
        rows.histogram().woe("y")


def test_drift_is_the_population_stability_index():
    (found,) = of_counts([50, 30, 20, 0]).drift(of_counts([40, 60, 100, 0])).to_pylist()
    psi = 0.3 * math.log(0.5 / 0.2) + 0.3 * math.log(0.5 / 0.2)
    assert found == {"feature": "x", "psi": pytest.approx(psi), "missing": 0, "other_missing": 0, "noise": 0.03}


def test_an_empty_code_counts_only_where_it_is_a_surprise():
    common, rare = of_counts([500, 500]), of_counts([9990, 10])
    expected = 0.5 * math.log(2) + 0.45 * math.log(0.5 / 0.05)
    assert common.drift(of_counts([10, 0]))["psi"][0].as_py() == pytest.approx(expected)
    assert of_counts([10, 0]).drift(rare)["psi"][0].as_py() < 1e-5


def test_noise_is_what_two_samples_of_one_population_get(flights_table):
    rows = ct.from_arrow(flights_table.select(["distance", "dep_time", "dest", "temp", "month"]))
    binned = rows.bin(rows.fit_bins(["distance", "dep_time", "dest", "temp"]))
    report = binned.histogram().drift(binned.sample(0.01).histogram()).to_pandas()
    assert (report["psi"] / report["noise"]).between(0.5, 1.5).all()
    winter = binned.filter(col("month") == 1).histogram()
    report = winter.drift(binned.filter(col("month") == 7).histogram()).to_pandas()
    assert report["feature"][0] == "temp" and (report["psi"] - report["noise"]).is_monotonic_decreasing
    assert report.set_index("feature")["missing"]["dep_time"] == winter["dep_time"].missing_share


def test_drift_compares_categories_that_were_extended(tmp_path):
    first, more = (ct.from_arrow(pa.table({"x": labels * 10})) for labels in (["a", None], ["a", "b"]))
    january = first.bin(first.fit_bins()).save(tmp_path)
    july = more.save(tmp_path, mode="append", new_categories="extend").slice(20, None).histogram()
    # January is known to have had no "b", while the same rows as July's, in January's bins, have lost theirs.
    assert january.histogram().drift(july)["psi"][0].as_py() == pytest.approx(2 * 0.475 * math.log(20))
    (same,) = july.drift(more.bin(january.bins).histogram()).to_pylist()
    assert (same["psi"], same["missing"], same["other_missing"]) == (0, 0, 0.5)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: of_counts([1, 1, 1]), "'x' has other bins"),
        (lambda: of_counts([1, 1], "z"), "no column in common"),
        (lambda: of_counts([0, 0]), "has no rows"),
        (dict, "takes another Histogram"),
    ],
)
def test_histograms_that_cannot_be_compared_are_refused(other, message):
    with pytest.raises(ct.ColtileError, match=message):
        of_counts([1, 1]).drift(other())
