"""What the frozen store beside this file holds. Later releases must read it, so neither may ever change.

`python -m tests.data.format1 FOLDER` makes it again, in the newest format.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

import coltile as ct
from coltile.dataset import query_of
from coltile.io.filesystem import Location
from coltile.io.store.manifest import Manifest, Part
from coltile.io.store.publishing import Save
from coltile.table.column_store import batch_of

STORE = Path(__file__).with_name("format1-store")
BINS = Path(__file__).with_name("format1-bins.json")
ROWS, FIRST_ROWS = 334, 301
CATEGORICAL = ["code:int category"]


def values(rows=ROWS):
    """A column of each flat type, with nulls."""
    row = np.arange(rows)
    missing = row % 7 == 3
    words = pa.array([f"größe {number}" for number in row], mask=missing)
    few = pa.array(np.array(["oak", "", "日本"])[row % 3], mask=missing)
    columns = {"null": pa.nulls(rows), "bool": pa.array(row % 3 == 0, mask=missing)}
    for dtype in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"):
        ends = np.array([np.iinfo(dtype).min, 0, 1, 100, np.iinfo(dtype).max], dtype)
        columns[dtype] = pa.array(ends[row % 5], mask=missing)
    for dtype in ("float16", "float32", "float64"):
        columns[dtype] = pa.array(np.array([-np.inf, -1.5, 0.1, 2048, np.inf], dtype)[row % 5], mask=missing)
    narrow, wide = pa.array(row.astype(np.int32), mask=missing), pa.array(row * 86_400_000, mask=missing)
    for type in (pa.date32(), pa.time32("s"), pa.time32("ms")):
        columns[str(type)] = narrow.cast(type)
    units = ("s", "ms", "us", "ns")
    for type in (
        pa.date64(),
        pa.time64("us"),
        pa.time64("ns"),
        *map(pa.timestamp, units),
        *map(pa.duration, units),
    ):
        columns[str(type)] = wide.cast(type)
    columns["zoned"] = wide.cast(pa.timestamp("ms", "Asia/Tokyo"))
    for type in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
        pa.binary_view(),
    ):
        columns[str(type)] = few.cast(type)
    return pa.table(
        columns
        | {
            "distinct strings": words,
            "distinct bytes": words.cast(pa.binary()),
            "fixed": pa.array([bytes([number % 256, 255]) for number in row], pa.binary(2), mask=missing),
            "dictionary": few.dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string(), ordered=True)),
            "dictionary of numbers": pa.array(row % 4 * 10, mask=missing).dictionary_encode(),
        }
    )


def features(rows=ROWS):
    """Columns that, once binned, take every encoding, and whose bins are of every kind."""
    row, plain = np.arange(rows), values(rows)
    columns = {
        "4 bits": (row % 5).astype(np.float32),
        "8 bits": row * 7 % 100 / 4,
        "16 bits": row * 2**53 + 1,
        # Away from their commonest values in the same rows, these cannot share a column.
        "sparse": np.where(row % 60 < 2, row + 1, 0),
        **{f"one-hot {number}": row % 4 == number for number in range(4)},
        "constant": np.ones(rows),
        "int category": row % 6 - 3,
    }
    columns |= {
        name: plain[name] for name in ("null", "uint64", "float16", "zoned", "date32[day]", "string", "fixed")
    }
    return pa.table({f"code:{name}": column for name, column in columns.items()})


def table(rows=ROWS):
    left, right = features(rows), values(rows)
    return pa.table(left.columns + right.columns, left.column_names + right.column_names)


def write(folder):
    """A first save whose part has two files, and an append. Returns the bins."""
    whole = ct.from_arrow(table(), partition_rows=ROWS)
    bins = whole.fit_bins(features().column_names, max_bins=1000, categorical=CATEGORICAL)
    binned = whole.bin(bins)
    first = binned.slice(0, FIRST_ROWS)
    # The planner splits only far wider tables into blocks of columns.
    save, empty = Save(Location.of(folder), "create"), Manifest.empty(query_of(first).schema)
    with save.writing():
        blocks = [batch_of(first.select(*block.column_names).collect()) for block in (features(), values())]
        with save.destination.writer(empty.ids) as write:
            files = tuple(write(block, 0) for block in blocks)
        save.publish(replace(empty, parts=(Part(FIRST_ROWS, files),)))
    binned.slice(FIRST_ROWS, None).save(folder, mode="append")
    return bins


if __name__ == "__main__":
    Path(sys.argv[1], BINS.name).write_text(write(Path(sys.argv[1], STORE.name)).to_json())
