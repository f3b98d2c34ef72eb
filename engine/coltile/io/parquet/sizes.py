"""Estimate from a footer what reading each column holds in memory."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from coltile.io.parquet.file import Leaves
from coltile.io.parquet.opening import PAGE_BYTES, READ_BUFFER_BYTES
from coltile.io.parquet.paths import Form, form_of
from coltile.io.parquet.statistics import PHYSICAL_TYPES, Chunk, as_arrays, has_few_labels, spelled_bytes
from coltile.types.dtypes import LABELS, kind_of
from coltile.types.text_size import TextSize

_DICTIONARY_ENCODINGS = 1 << 2 | 1 << 8
_PAGE_STEP_ROWS = {"parquet-cpp": 1024, "parquet-rs": 1024, "parquet-mr": 100, "polars": 1}
"""These writers close a page at 1 MiB, but look only every so many rows. DuckDB and fastparquet fill a chunk."""


class ColumnSize(NamedTuple):
    open_bytes: int
    """What reading the column holds whatever the batch size: its pages and its dictionary."""
    chunk_bytes: int = 0
    """The largest of its chunks, decompressed."""
    stored: TextSize = TextSize()
    """Its strings as pages hold them, where a dictionary has each once."""
    spelled: TextSize = TextSize()
    """Its strings as pyarrow gives them: one for each row, unless they are few."""
    forms: frozenset[Form] = frozenset()
    is_spelled_out: bool = False
    """Whether some chunk of text has no dictionary."""
    may_hide_text: bool = False
    """Whether pyarrow may spell out long strings of a large dictionary, whose rows the footer does not measure."""

    def joined(self, other: "ColumnSize") -> "ColumnSize":
        """Of the files of both."""
        return ColumnSize(
            max(self.open_bytes, other.open_bytes),
            max(self.chunk_bytes, other.chunk_bytes),
            self.stored.joined(other.stored),
            self.spelled.joined(other.spelled),
            self.forms | other.forms,
            self.is_spelled_out or other.is_spelled_out,
            self.may_hide_text or other.may_hide_text,
        )


def column_sizes(
    file: pq.ParquetFile,
    chunks: NDArray[np.int64],
    group_rows: Sequence[int],
    leaves: Leaves,
    types: Mapping[str, pa.DataType],
) -> dict[str, ColumnSize]:
    """`chunks` has a `Chunk` by row group and leaf. Raises ValueError if they contradict the schema."""
    writer = (file.metadata.created_by or "").lower()
    step_rows = next((rows for name, rows in _PAGE_STEP_ROWS.items() if name in writer), None)
    longest, rows = chunks[group_rows.index(max(group_rows))].tolist(), sum(group_rows)
    all_spelled, has_few = spelled_bytes(as_arrays(chunks)), has_few_labels(as_arrays(chunks))
    sizes = {}
    for name, (leaf, _) in leaves.flat.items():
        chunk = Chunk._make(longest[leaf])
        forms = frozenset([form := form_of(file.schema.column(leaf), chunk, len(group_rows), rows)])
        if chunk.physical != PHYSICAL_TYPES.index(form.physical):
            raise ValueError(f"its footer gives two types for column {name!r}")
        if kind_of(types[name]) in LABELS:
            each_group = zip(map(Chunk._make, chunks[:, leaf].tolist()), all_spelled[:, leaf].tolist(), strict=True)
            size = reduce(ColumnSize.joined, (_text_size(*each, step_rows, forms) for each in each_group))
            sizes[name] = size._replace(spelled=size.stored) if has_few[:, leaf].all() else size
        else:
            held_bytes = min(chunk.size_bytes, 2 * PAGE_BYTES) if step_rows else chunk.size_bytes
            sizes[name] = ColumnSize(2 * held_bytes + _buffer_bytes(chunk), chunk.size_bytes, forms=forms)
    return sizes


def _text_size(chunk: Chunk, spelled: int, step_rows: int | None, forms: frozenset[Form]) -> ColumnSize:
    size, rows = chunk.size_bytes, max(chunk.values, 1)
    packing = min(chunk.stored_bytes / max(size, 1), 1)
    stored_dictionary = min(chunk.data_at - chunk.dictionary_at, chunk.stored_bytes) if chunk.dictionary_at else 0
    dictionary = max(stored_dictionary, 0) / packing if packing else 0
    page = min(size, max(PAGE_BYTES, step_rows * spelled // rows, dictionary)) if step_rows else size
    # One page as it is stored, two decompressed, and a copy of the dictionary. Small pages are held thrice.
    held_bytes = max(packing * page + min(2 * page, size) + dictionary, 3 * min(size, 2 * PAGE_BYTES))
    has_dictionary = bool(chunk.encodings & _DICTIONARY_ENCODINGS)
    return ColumnSize(
        int(held_bytes) + _buffer_bytes(chunk),
        size,
        TextSize.of(size, rows),
        TextSize.of(spelled, rows),
        forms,
        is_spelled_out=not has_dictionary,
        may_hide_text=has_dictionary and not chunk.text_bytes and size > 2 * PAGE_BYTES,
    )


def _buffer_bytes(chunk: Chunk) -> int:
    return int(min(chunk.stored_bytes, READ_BUFFER_BYTES))
