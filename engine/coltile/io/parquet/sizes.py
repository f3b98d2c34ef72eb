"""Estimate from a footer what reading each column holds in memory."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from coltile.io.parquet.metadata import PHYSICAL_TYPES, Chunk, string_bytes
from coltile.io.parquet.opening import PAGE_BYTES, READ_BUFFER_BYTES
from coltile.io.parquet.paths import Form, form_of
from coltile.io.parquet.places import Leaves
from coltile.types.dtypes import LABELS, kind_of
from coltile.types.text_size import TextSize

_DICTIONARY_ENCODINGS = 1 << 2 | 1 << 8
_SMALL_PAGE_WRITERS = re.compile("parquet-(cpp|mr|rs)|polars", re.IGNORECASE)


class ColumnSize(NamedTuple):
    open_bytes: int
    """What reading the column holds whatever the batch size: its pages and its dictionary."""
    chunk_bytes: int = 0
    """The largest of its chunks, decompressed."""
    stored: TextSize = TextSize()
    """Its strings as pages hold them, where a dictionary has each once."""
    spelled: TextSize = TextSize()
    """Its strings with one for each row."""
    forms: frozenset[Form] = frozenset()
    is_spelled_out: bool = False
    """Whether some chunk of text has no dictionary."""

    def joined(self, other: "ColumnSize") -> "ColumnSize":
        """Of the files of both."""
        return ColumnSize(
            max(self.open_bytes, other.open_bytes),
            max(self.chunk_bytes, other.chunk_bytes),
            self.stored.joined(other.stored),
            self.spelled.joined(other.spelled),
            self.forms | other.forms,
            self.is_spelled_out or other.is_spelled_out,
        )


def column_sizes(
    file: pq.ParquetFile,
    chunks: NDArray[np.int64],
    group_rows: Sequence[int],
    leaves: Leaves,
    types: Mapping[str, pa.DataType],
) -> dict[str, ColumnSize]:
    """`chunks` has a `Chunk` by row group and leaf. Raises ValueError if they contradict the schema."""
    # DuckDB and fastparquet write a whole column chunk as one page.
    small_pages = bool(_SMALL_PAGE_WRITERS.search(file.metadata.created_by or ""))
    longest, rows = chunks[group_rows.index(max(group_rows))].tolist(), sum(group_rows)
    sizes = {}
    for name, (leaf, _) in leaves.flat.items():
        chunk = Chunk._make(longest[leaf])
        forms = frozenset([form := form_of(file.schema.column(leaf), chunk, len(group_rows), rows)])
        if chunk.physical != PHYSICAL_TYPES.index(form.physical):
            raise ValueError(f"its footer gives two types for column {name!r}")
        if kind_of(types[name]) in LABELS:
            each_group = map(Chunk._make, chunks[:, leaf].tolist())
            sizes[name] = reduce(ColumnSize.joined, (_text_size(each, small_pages, forms) for each in each_group))
        else:
            sizes[name] = ColumnSize(_open_bytes(chunk, 0, small_pages, copies=2), chunk.size_bytes, forms=forms)
    return sizes


def _text_size(chunk: Chunk, small_pages: bool, forms: frozenset[Form]) -> ColumnSize:
    size, rows = chunk.size_bytes, max(chunk.values, 1)
    # A dictionary page hides the length of strings that the later pages spell out.
    spelled_width = (string_bytes(chunk.min) + string_bytes(chunk.max)) // 2
    open_bytes = _open_bytes(chunk, max(size // rows + 1, spelled_width), small_pages, copies=3)
    return ColumnSize(
        open_bytes,
        size,
        TextSize.of(size, rows),
        TextSize.of(max(size, spelled_width * rows), rows),
        forms,
        not chunk.encodings & _DICTIONARY_ENCODINGS,
    )


def _open_bytes(chunk: Chunk, width: int, small_pages: bool, copies: int) -> int:
    size = chunk.size_bytes
    # Writers close a page at 1 MiB, but look only every 1,024 values.
    held = min(size, 2 * max(PAGE_BYTES, 1024 * width)) if small_pages else size
    return int(copies * held + min(chunk.stored_bytes, READ_BUFFER_BYTES))
