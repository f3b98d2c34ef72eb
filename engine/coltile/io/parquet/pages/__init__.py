"""Read Parquet page by page, so that fitting and binning need not make rows.

`headers` fills a table of pages from a file's bytes, `bodies` completes it once they are decompressed, and the
other kernels work on what it describes. Here are the records that they share. Places are byte offsets, and a
*column* is a number that the caller has chosen.
"""

from typing import NamedTuple

from coltile.binning.search import RUN_FIELDS
from coltile.devices.intrinsics import record
from coltile.io.parquet import thrift_kernels

DICTIONARY, INDICES, PLAIN = 0, 1, 2
"""The kinds of page. A dictionary and a plain page hold entries, and the rows of the others point to entries."""

IRREGULAR = thrift_kernels.IRREGULAR
"""What a loop returns for bytes that it does not understand, whether they are damaged or just unusual."""
OVERSIZED = -2
"""What it returns for a page that claims to be larger than its whole chunk."""
STRAY_INDEX = -3
"""And for an index outside its dictionary."""

NO_CHECKSUM = -1
LEAST_ENTRY_BYTES = 4
"""In a file: a small integer takes this many, and so does the length of a string."""

OFFSET_FIELDS = (
    "position",  # In the file: the next page.
    "end",  # In the file: the end of the chunk.
    "size_bytes",  # Once decompressed.
    "codec",  # Parquet's number for it: 0 for none.
)
"""What a footer says of a chunk."""

CONSTANT_FIELDS = (
    "column",
    "optional",  # Whether its pages have definition levels.
    "stored_bytes",  # Of one entry in the file, or 0 for strings.
    "entry_bytes",  # Of one entry in memory, likewise.
    "note_bytes",  # Beside each entry, such as for its code. It may be 0, but not for strings.
)
"""What all chunks of a column in one file have in common."""

CHUNK = record(
    *OFFSET_FIELDS,
    *CONSTANT_FIELDS,
    "rows",
    # The rest begin as 0.
    "row",  # The first row of the next page.
    "has_dictionary",
    "dictionary",  # The address of its `TABLE`.
    "has_nulls",
)

RLE_CURSOR = record(
    "at",  # The header of the next run.
    "end",
    "width",  # In bits.
    "left",  # How many numbers the current run still has.
    "bit",  # Where the next of them is if the run is packed, counted in bits. Otherwise -1,
    "repeated",  # and they all are this.
)
"""A cursor in Parquet's mix of repeated and bit-packed runs."""

PAGE = record(
    "raw_at",  # In the bytes that have been read: all after its header, which the checksum is of.
    "raw_end",
    "checksum",
    "is_bare",  # Whether its body is not compressed.
    "at",  # Its body, once decompressed.
    "end",
    "chunk",
    "column",
    "kind",
    "row",
    "rows",  # For a dictionary, its entries.
    "level_bytes",  # Of the levels that precede the compression in version 2. In version 1, -1.
    "present",  # How many of its rows are not null.
    "table",  # The address of the `TABLE` that its rows refer to.
    "entry",  # In a plain page, the entry of the next row that is not null.
    "done",  # How many rows the cursors have passed.
    levels=RLE_CURSOR,
    indices=RLE_CURSOR,
)

COMPRESSED = record("raw_at", "raw_end", "at", "end")
"""A body that is to be decompressed."""

TABLE = record(
    *RUN_FIELDS,
    "size_bytes",
    "is_text",  # If so, each entry is four bytes of length and then that many of text.
    "is_dictionary",
    # The rest are a fit's.
    "settled",  # Whether it needs to know no more of the rows that refer to the entries than how many they are.
    "rows",  # How many rows referred to them at the last count,
    "first",  # and of plain entries, the one that the first of those rows has.
)
"""Entries that lie end to end: those of a dictionary, or of neighbouring plain pages.

Rows are expanded to the items at `out_address`: the entries' notes if they have any, and else the entries.
"""

OUTPUT = record("address", "item_bytes", "valid_address")
"""Where the rows of a column go. A `valid_address` may be 0."""


class Pages(NamedTuple):
    """Decompressed bodies, and their `PAGE`s."""

    data_at: int
    data_bytes: int
    records_at: int
    num_records: int
