"""Estimate from a footer what reading each column holds in memory."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.io.parquet.opening import PAGE_BYTES, READ_BUFFER_BYTES, leaves_of
from coltile.types.dtypes import LABELS, kind_of

_SMALL_PAGE_WRITERS = re.compile("parquet-(cpp|mr|rs)|polars", re.IGNORECASE)


class ColumnSize(NamedTuple):
    open_bytes: int
    """What reading the column holds whatever the batch size: its pages and its dictionary."""
    label_bytes: int = 0
    """The mean length of a string."""


def column_sizes(
    file: pq.ParquetFile, groups: Sequence[pq.RowGroupMetaData], types: Mapping[str, pa.DataType]
) -> dict[str, ColumnSize]:
    # DuckDB and fastparquet write a whole column chunk as one page.
    small_pages = _SMALL_PAGE_WRITERS.search(file.metadata.created_by or "")
    longest = [max(groups, key=lambda group: group.num_rows)]
    sizes = {}
    for name, leaf in leaves_of(file, types).items():
        labelled = kind_of(types[name]) in LABELS
        open_bytes = label_bytes = 0
        for group in groups if labelled else longest:
            chunk = group.column(leaf)
            size, stored = chunk.total_uncompressed_size, chunk.total_compressed_size
            width = size // max(group.num_rows, 1) + 1
            if labelled and chunk.is_stats_set and chunk.statistics.has_min_max:
                # A dictionary page hides the length of strings that the later pages spell out.
                width = max(width, (len(chunk.statistics.min_raw) + len(chunk.statistics.max_raw)) // 2)
            # Writers close a page at 1 MiB, but look only every 1,024 values.
            held = min(size, 2 * max(PAGE_BYTES, 1024 * width)) if small_pages else size
            open_bytes = max(open_bytes, (3 if labelled else 2) * held + min(stored, READ_BUFFER_BYTES))
            label_bytes = max(label_bytes, width if labelled else 0)
        sizes[name] = ColumnSize(open_bytes, label_bytes)
    return sizes
