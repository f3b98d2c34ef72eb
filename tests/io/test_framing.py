"""The frame of a part's file, against pyarrow's own writer and reader."""

import numpy as np
import pyarrow as pa
import pytest

from coltile.io.store import framing
from tests.support import pages

TYPES = [*pages.NUMBER_TYPES, "date32", "timestamp[us]", "bool", "large_string", "large_binary", "null"]


def random_array(random, type):
    rows = int(random.choice([0, 1, 7, 64, 1_001]))
    if type == "null":
        return pa.nulls(rows)
    array = pages.random_column(random, type.removeprefix("large_"), rows).cast(type)
    return array[random.integers(rows + 1) :][: random.integers(rows + 1)] if random.random() < 0.5 else array


def file_of(fields, layout=b"[]"):
    framed = framing.framed(fields, layout)
    data = b"".join(framed.pieces)
    assert len(data) == framed.size
    return data


def fields_of(data):
    batch = pa.ipc.open_file(pa.py_buffer(data)).get_batch(0)
    batch.validate(full=True)
    return batch


@pytest.mark.parametrize("seed", range(20))
def test_pyarrow_reads_what_was_framed_as_a_file_and_as_a_stream(seed):
    random = np.random.default_rng(seed)
    types = random.choice(TYPES, random.integers(1, 20))
    for _ in range(3):
        arrays = [random_array(random, type) for type in types]
        data = file_of(list(map(framing.arrow_field, arrays)), b"[1]")
        streamed = pa.ipc.open_stream(pa.py_buffer(data[8:])).read_next_batch()
        for batch in fields_of(data), streamed:
            *found, layout, _ = (column.values for column in batch.columns)
            assert [(each.type, repr(each.to_pylist())) for each in found] == [
                (each.type, repr(each.to_pylist())) for each in arrays
            ]
            assert bytes(layout.to_pylist()) == b"[1]"


@pytest.mark.parametrize("seed", range(5))
def test_a_file_of_codes_is_the_one_that_pyarrow_writes(seed):
    random = np.random.default_rng(seed)
    arrays = [random.integers(0, 200, random.integers(40), dtype) for dtype in random.choice(["u1", "u2", "u4"], 9)]
    data = file_of(arrays)
    read = fields_of(data)
    lists = [pa.array([column.values.to_pylist()], column.type) for column in read.columns]
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, read.schema) as writer:
        writer.write_batch(pa.record_batch(lists, schema=read.schema))
    assert data == sink.getvalue().to_pybytes()
    assert [column.values.to_pylist() for column in read.columns[:-2]] == [each.tolist() for each in arrays]


@pytest.mark.parametrize("start", [0, 5_000])
def test_a_slice_takes_none_of_the_other_rows_along(start):
    array = pa.array([f"row {row}." for row in range(10_000)], pa.large_string())
    data = file_of([framing.arrow_field(array.slice(start, 2))])
    assert data.count(b"row ") == 2
