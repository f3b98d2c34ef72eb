"""Which columns are read page by page, and why the others go through pyarrow."""

import json
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.io.parquet.statistics import CODEC_NAMES, ENCODING_NAMES, PAGE_BYTES, USUAL_ENCODINGS, Chunk
from coltile.types.dtypes import STRINGS, kind_of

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
