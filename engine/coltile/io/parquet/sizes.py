"""Estimate from a footer what reading each column holds in memory."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.io.parquet.opening import PAGE_BYTES, READ_BUFFER_BYTES, leaves_of
from coltile.io.parquet.paths import Form, form_of
from coltile.types.dtypes import LABELS, kind_of
from coltile.types.text_size import TextSize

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

    def joined(self, other: "ColumnSize") -> "ColumnSize":
        """Of the files of both."""
        return ColumnSize(
            max(self.open_bytes, other.open_bytes),
            max(self.chunk_bytes, other.chunk_bytes),
            self.stored.joined(other.stored),
            self.spelled.joined(other.spelled),
            self.forms | other.forms,
        )


def column_sizes(
    file: pq.ParquetFile, groups: Sequence[pq.RowGroupMetaData], types: Mapping[str, pa.DataType]
) -> dict[str, ColumnSize]:
    # DuckDB and fastparquet write a whole column chunk as one page.
    small_pages = bool(_SMALL_PAGE_WRITERS.search(file.metadata.created_by or ""))
    longest, rows = max(groups, key=lambda group: group.num_rows), sum(group.num_rows for group in groups)
    sizes = {}
    for name, leaf in leaves_of(file, types).items():
        chunk = longest.column(leaf)
        forms = frozenset([form_of(file.schema.column(leaf), chunk, len(groups), rows)])
        if kind_of(types[name]) in LABELS:
            sizes[name] = reduce(
                ColumnSize.joined, (_text_size(each.column(leaf), small_pages, forms) for each in groups)
            )
        else:
            size = chunk.total_uncompressed_size
            sizes[name] = ColumnSize(_open_bytes(chunk, 0, small_pages, copies=2), size, forms=forms)
    return sizes


def _text_size(chunk: pq.ColumnChunkMetaData, small_pages: bool, forms: frozenset[Form]) -> ColumnSize:
    size, rows = chunk.total_uncompressed_size, max(chunk.num_values, 1)
    spelled_width = 0
    if chunk.is_stats_set and (statistics := chunk.statistics).has_min_max:
        # A dictionary page hides the length of strings that the later pages spell out.
        spelled_width = (len(statistics.min_raw) + len(statistics.max_raw)) // 2
    open_bytes = _open_bytes(chunk, max(size // rows + 1, spelled_width), small_pages, copies=3)
    return ColumnSize(
        open_bytes, size, TextSize.of(size, rows), TextSize.of(max(size, spelled_width * rows), rows), forms
    )


def _open_bytes(chunk: pq.ColumnChunkMetaData, width: int, small_pages: bool, copies: int) -> int:
    size = chunk.total_uncompressed_size
    # Writers close a page at 1 MiB, but look only every 1,024 values.
    held = min(size, 2 * max(PAGE_BYTES, 1024 * width)) if small_pages else size
    return int(copies * held + min(chunk.total_compressed_size, READ_BUFFER_BYTES))
