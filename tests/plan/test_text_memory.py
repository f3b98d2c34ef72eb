"""Strings whose size a footer or a manifest hides, or overstates."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from tests.support.peaks import measure, small_twin

ROWS = 100_000


def repeated(labels, positions):
    return pa.table({"x": pa.DictionaryArray.from_arrays(np.asarray(positions, np.int32), labels)})


def long_labels():
    random = np.random.default_rng(0)
    return repeated([random.bytes(2_500).hex() for _ in range(150)], random.integers(0, 150, ROWS))


def one_long_label_among_many():
    return repeated(["x" * 5_000, *map(str, range(55_000))], np.maximum(np.arange(ROWS) - 44_999, 0))


@pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options", "job", "value"),
    [
        (long_labels, {}, "copy", ROWS),
        (long_labels, {}, "fit", 1),
        (long_labels, {}, "stream", ROWS),
        (long_labels, {"compression": "lz4"}, "copy", ROWS),
        (one_long_label_among_many, {}, "copy", ROWS),
        (one_long_label_among_many, {}, "write", ROWS),
    ],
)
def test_long_strings_that_repeat_stay_within_the_budget(make, options, job, value, tmp_path):
    table, folder = make(), tmp_path / "rows"
    for place, rows in ((folder, table), (small_twin(folder), table[:100])):
        place.mkdir()
        pq.write_table(rows, place / "0.parquet", store_schema=False, **options)
    assert ct.read_parquet(folder).schema.types == [pa.string()]
    peak = measure(job, folder, memory="64MiB")
    assert peak.value == value
    assert peak.used <= 64 << 20


@pytest.mark.parametrize("letters", [200, 1_000_000])
@pytest.mark.parametrize("source", ["pages", "pyarrow", "store", "persisted"])
def test_one_long_string_in_a_piece_of_its_own_does_not_use_up_the_budget(source, letters, tmp_path):
    short, long = repeated(list("abc"), np.arange(1_000_000) % 3), repeated(["z" * letters], [0])
    (folder := tmp_path / "rows").mkdir()
    for number, table in enumerate((short, long)):
        codec = "lz4" if source == "pyarrow" else "snappy"
        pq.write_table(table, folder / f"{number}.parquet", store_schema=False, compression=codec)
    ds = ct.read_parquet(folder, device="cpu", memory="256MiB")
    if source in ("store", "persisted"):
        ct.read_parquet(folder / "0.parquet").save(tmp_path / "store")
        ct.read_parquet(folder / "1.parquet").save(tmp_path / "store", mode="append")
        ds = ct.open_store(tmp_path / "store", device="cpu", memory="256MiB", partition_rows=250_000)
        ds = ds.persist() if source == "persisted" else ds
    assert ds.fit_bins()["x"].categories.tolist() == ["a", "b", "c", "z" * letters]
    assert ds.save(tmp_path / "copy").count() == 1_000_001
