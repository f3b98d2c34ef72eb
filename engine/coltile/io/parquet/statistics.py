"""What a footer says of each column chunk, and so whether the page reader can take it.

pyarrow's objects for them are never touched, since they end the process at a damaged or encrypted chunk.
"""

import json
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from coltile.io.filesystem.ranges import Ranges
from coltile.io.parquet.thrift import chunk_fields
from coltile.types.dtypes import STRINGS, kind_of

READ_BUFFER_BYTES = 1 << 16
PAGE_BYTES = 1 << 20
# By their numbers in Parquet's specification.
PHYSICAL_TYPES = ("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
CODEC_NAMES = {0: "UNCOMPRESSED", 1: "SNAPPY", 2: "GZIP", 3: "LZO", 4: "BROTLI", 5: "LZ4", 6: "ZSTD", 7: "LZ4"}
ENCODING_NAMES = {
    5: "DELTA_BINARY_PACKED",
    6: "DELTA_LENGTH_BYTE_ARRAY",
    7: "DELTA_BYTE_ARRAY",
    9: "BYTE_STREAM_SPLIT",
}
USUAL_ENCODINGS = sum(1 << number for number in (0, 2, 3, 4, 8))
"""Plain, the two names of the dictionary's, and the two of null levels."""
_LONG_STRING_BYTES = 128

CODECS = {"UNCOMPRESSED": 0, "SNAPPY": 1, "GZIP": 2, "BROTLI": 4, "ZSTD": 6}
"""With their numbers in a footer."""
_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
_UNANNOTATED = {"INT32": pa.int32(), "INT64": pa.int64(), "FLOAT": pa.float32(), "DOUBLE": pa.float64()}

WHOLE_CHUNK_BYTES = 2 * PAGE_BYTES
"""A chunk up to this size is decompressed at once. A larger one is read a window at a time."""
JOINT_READ_BYTES = 8 * PAGE_BYTES
"""How much of small chunks is read together."""

SCRATCH = "the page reader's scratch buffers"
"""Their key in a request's memo."""

# A batch of pages ends with its row group, whereas pyarrow's batches join many short ones.
_LEAST_GROUP_ROWS = 4096
_FEW_GROUPS = 8


class Chunk(NamedTuple):
    """The integers of one chunk, or an array of each for many. What is absent or negative is 0."""

    start: Any
    stop: Any
    """Of its description, in the footer."""
    physical: Any
    encodings: Any
    """A bit for each."""
    codec: Any
    values: Any
    size_bytes: Any
    stored_bytes: Any
    data_at: Any
    dictionary_at: Any
    nulls: Any
    max: Any
    min: Any
    file: Any
    """These three are for `string_at`."""
    encrypted: Any
    text_bytes: Any
    """Of the strings of all rows. Older writers do not tell it, and pyarrow leaves out the prefixes of deltas."""


_IDS = (*((3, id) for id in (1, 2, 4, 5, 6, 7, 9, 11)), (3, 12, 3), (3, 12, 5), (3, 12, 6), (1,), (8,), (3, 16, 1))
"""What leads to each from `physical` on, in Parquet's ColumnChunk."""


def chunk_table(ranges: Ranges, footer: NDArray[np.uint8], groups: int, leaves: int) -> NDArray[np.int64]:
    """A `Chunk` by leaf: a row for the schema, which has only starts and stops, then one for each row group."""
    if (table := chunk_fields(footer, groups, leaves, _IDS)) is None or not table[1:, :, 1].all():
        raise ranges.damage("its footer does not describe every column in every row group")
    return np.maximum(table, 0, out=table)


def as_arrays(table: NDArray[np.int64]) -> Chunk:
    return Chunk(*table.transpose(2, 0, 1))


def string_bytes(string: Any) -> Any:
    return string & 0xFFFFFFFF


def spelled_bytes(chunk: Chunk) -> Any:
    """About what its strings take with one for each row. A dictionary or a delta encoding hides that."""
    by_statistics = (string_bytes(chunk.min) + string_bytes(chunk.max)) // 2 * chunk.values
    return np.maximum(np.maximum(chunk.text_bytes, by_statistics), chunk.size_bytes)


def has_few_strings(chunk: Chunk) -> NDArray[np.bool_]:
    """Whether pyarrow may read its strings as a dictionary. That grows over a row group, and must stay small."""
    is_text = chunk.physical == PHYSICAL_TYPES.index("BYTE_ARRAY")
    is_coded = (chunk.dictionary_at > 0) & (chunk.encodings & ~USUAL_ENCODINGS == 0)
    # A spelled-out string takes at least four bytes, and a dictionary's index at most two and a half.
    has_only_indices = chunk.size_bytes < 3 * chunk.values
    saves_much = spelled_bytes(chunk) > 4 * chunk.size_bytes + _LONG_STRING_BYTES * chunk.values
    # Writers leave very long strings out of the statistics.
    may_be_long = (chunk.text_bytes == 0) & ((chunk.min == 0) | (chunk.max == 0))
    is_small, is_tiny = chunk.size_bytes < 16 * PAGE_BYTES, chunk.size_bytes <= 2 * PAGE_BYTES
    return np.asarray(is_text & is_coded & (is_small & (has_only_indices | saves_much) | is_tiny & may_be_long))


def string_at(footer: NDArray[np.uint8], string: int) -> bytes:
    return footer[string >> 32 :][: string_bytes(string)].tobytes()


class IrregularError(Exception):
    """The pages are damaged or unusual. pyarrow is the judge of which."""


class Form(NamedTuple):
    """How one file stores a column."""

    physical: str
    annotation: str
    """Its logical type, as JSON."""
    obstacle: str | None
    """What keeps the page reader from it, its type aside."""


def form_of(column: pq.ColumnSchema, chunk: Chunk, groups: int, rows: int) -> Form:
    """`chunk` stands for all of a column's chunks, in a file of that many row `groups` and `rows`."""
    obstacle = None
    if groups > _FEW_GROUPS and rows < _LEAST_GROUP_ROWS * groups:
        obstacle = "short row groups"
    elif (codec := CODEC_NAMES.get(chunk.codec, "unknown")) not in CODECS:
        obstacle = f"{codec} compression"
    elif unusual := chunk.encodings & ~USUAL_ENCODINGS:
        obstacle = f"{ENCODING_NAMES.get(unusual.bit_length() - 1, 'unknown')} encoding"
    return Form(column.physical_type, column.logical_type.to_json(), obstacle)


@lru_cache(maxsize=256)
def obstacle(forms: Collection[Form], type: pa.DataType) -> str | None:
    """Why a column of `type`, which the files store in these forms, goes through pyarrow. None if it does not."""
    for form in sorted(forms, key=str):
        if not _is_stored_as_is(form, type):
            return f"{type} stored as {form.physical}"
        if form.obstacle is not None:
            return form.obstacle
    return None


def _is_stored_as_is(form: Form, type: pa.DataType) -> bool:
    """Whether the file's entries are values of `type`, bit for bit but for the upper bytes of small integers."""
    annotation = json.loads(form.annotation)
    name, is_ = annotation["Type"], pa.types
    if form.physical == "BYTE_ARRAY":
        return kind_of(type) in STRINGS and name != "Decimal"
    if form.physical not in _UNANNOTATED or is_.is_dictionary(type):
        return False
    if name == "None":
        return bool(type == _UNANNOTATED[form.physical])
    if name == "Int":
        signed = is_.is_signed_integer(type) == annotation["isSigned"]
        return bool(is_.is_integer(type) and signed and type.bit_width == annotation["bitWidth"])
    if (name == "Timestamp" and is_.is_timestamp(type)) or (name == "Time" and is_.is_time(type)):
        return bool(type.unit == _UNITS.get(annotation["timeUnit"]))
    return bool(name == "Date" and is_.is_date32(type))
