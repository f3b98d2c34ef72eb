"""Long strings, distinct or repeated, from each source through each job."""

import re
import shutil
import sys
from collections import Counter

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dask.utils import parse_bytes

import coltile as ct
from coltile.errors import BudgetError
from tests.support.peaks import held_as, measure, small_twin

WRITERS = {
    "pyarrow": pq.write_table,
    "groups": lambda table, path: pq.write_table(table, path, row_group_size=min(len(table) // 10, 1_000)),
    "lz4": lambda table, path: pq.write_table(table, path, compression="lz4"),
    "plain": lambda table, path: pq.write_table(table, path, use_dictionary=False, compression="zstd"),
    "delta": lambda table, path: pq.write_table(
        table, path, use_dictionary=False, column_encoding={"x": "DELTA_BYTE_ARRAY"}
    ),
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "duckdb": lambda table, path: duckdb.connect().from_arrow(table).write_parquet(str(path)),
    "fastparquet": lambda table, path: pytest.importorskip("fastparquet").write(
        str(path), table.to_pandas().astype({"x": object})
    ),
}
HELD = ["arrow", "persisted", "dask"]


def distinct(count, letters):
    text = np.random.default_rng(0).bytes(count * letters // 2).hex()
    return pa.array([text[start : start + letters] for start in range(0, len(text), letters)])


def repeated(count, letters, rows):
    return distinct(count, letters).take(np.random.default_rng(0).integers(0, count, rows))


TEXTS = {
    "100,000 of 1 KB": lambda: distinct(100_000, 1_000),
    "1,500 of 50 KB": lambda: distinct(1_500, 50_000),
    "60 of 1 MB": lambda: distinct(60, 1_000_000),
    "one of 3 KB": lambda: repeated(1, 3_000, 100_000),
    "1,000 of 5 KB, repeated": lambda: repeated(1_000, 5_000, 40_000),
    "long ones last": lambda: pa.concat_arrays([distinct(300_000, 10), distinct(5_000, 20_000)]),
}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def written(table, source, place):
    """A folder of Parquet, or a store."""
    if source == "store":
        ct.from_arrow(table, device="cpu", memory="64MiB").save(place)
    else:
        place.mkdir()
        WRITERS.get(source, WRITERS["polars"])(table, place / "0.parquet")
    return place


def opened(table, source, folder, memory, device="cpu"):
    reader = ct.open_store if source == "store" else ct.read_parquet
    return held_as(source, reader(written(table, source, folder / "rows"), memory=memory, device=device), memory)


def strings(rows):
    return pa.table(rows)["x"].cast(pa.large_string())


@pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "source", "job", "memory"),
    [
        *(
            ("100,000 of 1 KB", source, "fit", "256MiB")
            for source in ("pyarrow", "groups", "duckdb", "store", "dask")
        ),
        *(("1,500 of 50 KB", "pyarrow", job, "256MiB") for job in ("copy", "head", "fit", "write", "stream")),
        ("1,500 of 50 KB", "lz4", "copy", "256MiB"),
        ("1,500 of 50 KB", "fastparquet", "describe", "256MiB"),
        ("1,500 of 50 KB", "polars", "folds", "64MiB"),
        ("60 of 1 MB", "groups", "copy", "64MiB"),
        ("60 of 1 MB", "persisted", "write", "256MiB"),
        *(("one of 3 KB", source, "fit", "64MiB") for source in ("groups", "plain", "delta", "arrow")),
        ("one of 3 KB", "dask", "copy", "64MiB"),
        ("1,000 of 5 KB, repeated", "lz4", "build", "128MiB"),
        ("1,000 of 5 KB, repeated", "groups", "append", "128MiB"),
        *(("long ones last", source, "copy", "256MiB") for source in ("pyarrow", "arrow")),
    ],
)
def test_peaks_stay_within_the_budget(text, source, job, memory, folder):
    table, place = pa.table({"x": TEXTS[text]()}), folder / ("rows.coltile" if source == "store" else "rows")
    written(table, source, place)
    written(pa.table({"x": repeated(50, 10, 200)}), source, small_twin(place))
    peak = measure(job, place, memory=memory, held=source if source in HELD else None)
    rows = len(table)
    values = {"fit": 1, "describe": 1, "head": 5, "append": 2 * rows, "folds": pytest.approx(rows / 2, rel=0.1)}
    assert peak.value == values.get(job, rows)
    assert peak.used <= parse_bytes(memory)


@pytest.mark.parametrize("source", [*WRITERS, "store", *HELD])
@pytest.mark.parametrize("text", ["distinct", "repeated"])
def test_each_job_gives_the_strings_back(text, source, folder):
    labels = distinct(120, 50_000) if text == "distinct" else repeated(2, 3_000, 3_000)
    table = pa.table({"x": labels, "n": np.arange(len(labels))})
    ds, expected, categories = (
        opened(table, source, folder, "32MiB"),
        strings(table),
        sorted(set(labels.to_pylist())),
    )

    assert strings(ds.head()) == expected[:5]
    assert strings(pa.RecordBatchReader.from_stream(ds).read_all()) == expected
    assert ds.describe()["count"].to_pylist() == [len(table)] * 2
    ds.save(folder / "store")
    assert strings(ds.save(folder / "store", mode="append").to_arrow()) == pa.chunked_array([expected] * 2)
    ds.write_parquet(folder / "files")
    assert strings(ct.read_parquet(folder / "files").to_arrow()) == expected

    bins = ds.fit_bins("x")
    assert bins["x"].categories.tolist() == categories
    assert strings(ds.bin(bins).save(folder / "binned").to_arrow()) == expected

    sample = ds.sample(0.5).to_arrow()
    assert strings(sample) == expected.take(sample["n"])
    train, test = (set(strings(side.to_arrow()).to_pylist()) for side in ds.kfold(2, key="x")[0])
    assert sorted([*train, *test]) == categories
    places = ds.join(pa.table({"x": categories[:2], "place": [0, 1]}), on="x").select("place").to_arrow()["place"]
    assert places.to_pylist() == [{categories[0]: 0, categories[1]: 1}.get(each) for each in labels.to_pylist()]


@pytest.mark.parametrize("letters", [8, 400])
@pytest.mark.parametrize("source", ["pyarrow", "lz4"])
def test_the_commonest_labels_are_kept_and_ties_go_to_the_least(letters, source, device, folder):
    labels = repeated(9_000, letters, 30_000)
    counts = Counter(labels.to_pylist())
    commonest = sorted(sorted(counts, key=lambda label: (-counts[label], label))[:2_000])
    place, of_samples = written(pa.table({"x": labels}), source, folder / "rows"), []
    for options in ({"memory": "40MiB"}, {"partition_rows": 2_500}):
        ds = ct.read_parquet(place, device=device, **options)
        assert ds.fit_bins(max_categories=2_000)["x"].categories.tolist() == commonest
        of_samples.append(ds.fit_bins(max_categories=500, sample_rows=1_500))
    assert of_samples[0] == of_samples[1]


def test_more_distinct_text_than_the_budget_is_refused_with_a_budget_that_works(folder):
    table = pa.table({"x": distinct(400, 50_000)})
    ds = ct.from_arrow(table, device="cpu", memory="16MiB")
    with pytest.raises(BudgetError, match=r"distinct strings of column 'x' .* or lower sample_rows") as refusal:
        ds.fit_bins()
    enough = re.search(r"try memory='(\w+)'", str(refusal.value))[1]
    assert len(ct.from_arrow(table, device="cpu", memory=enough).fit_bins()["x"].categories) == 400

    first = ct.from_arrow(table[:1], device="cpu")
    first.bin(first.fit_bins()).save(folder / "store")
    with pytest.raises(BudgetError, match=r"distinct strings of column 'x' .* or leave them missing"):
        ds.save(folder / "store", mode="append")
    appended = ct.from_arrow(table, device="cpu", memory="64MiB").save(folder / "store", mode="append")
    assert strings(appended.to_arrow())[1:] == strings(table)


def test_one_long_label_in_a_joined_table_does_not_crumble_a_store(folder):
    rows = ct.from_arrow(pa.table({"key": np.arange(200_000) % 3}), device="cpu", memory="64MiB")
    rows.join(pa.table({"key": [0, 1, 2], "x": ["a", "b", "c" * 20_000]}), on="key").save(folder / "store")
    assert sum(path.is_file() for path in (folder / "store").rglob("*")) < 100


def test_a_store_whose_long_strings_crowd_together_can_be_compacted(folder):
    labels = pa.concat_arrays([distinct(50_000, 10), distinct(1_200, 5_000)])
    table = pa.table({"x": labels, "n": np.arange(len(labels))})
    stored = opened(table, "groups", folder, "64MiB").save(folder / "store")
    stored.select("x").save(folder / "store", mode="update", drop="n")
    assert strings(ct.compact_store(folder / "store", memory="64MiB").to_arrow()) == strings(table)
