"""The records that describe Parquet's column chunks and pages to the loops. Places are byte offsets.

`page_headers` fills a table of pages from a file's bytes, `page_bodies` completes it once they are decompressed,
and `page_rows` and `page_picks` expand what it describes.
"""

from coltile.kernels.cpu.plain.buffers import record

DICTIONARY, INDICES, PLAIN = 0, 1, 2
"""The kinds of page. A dictionary and a plain page hold entries, and the rows of the others point to entries."""

IRREGULAR = -1
"""What a loop returns for bytes that it does not understand, whether they are damaged or just unusual."""
OVERSIZED = -2
"""What it returns for a page that claims to be larger than its whole chunk."""
STRAY_INDEX = -3
"""And for an index outside its dictionary."""

NO_CHECKSUM = -1

CHUNK = record(
    "position",  # In the file: the next page.
    "end",  # In the file: the end of the chunk.
    "rows",
    "most_page_bytes",
    "codec",  # 0 for none.
    "optional",  # Whether its pages have definition levels.
    "stored_bytes",  # Of one entry in the file, or 0 for strings.
    "item_bytes",  # Of one entry in memory, likewise.
    # The rest begin as 0.
    "raw_at",  # In the bytes that have been read: `position`,
    "raw_end",  # and where this chunk's share of them ends.
    "wanted_bytes",  # How much must be read from `position` to get further, where that is known.
    "row",  # The first row of the next page.
    "has_dictionary",
    "has_nulls",
)

HYBRID = record(
    "at",  # The header of the next run.
    "end",
    "width",  # In bits.
    "left",  # How many numbers the current run still has.
    "bit",  # Where the next of them is if the run is packed, counted in bits. Otherwise -1,
    "repeated",  # and they all are this.
)
"""A cursor in Parquet's mix of repeated and bit-packed runs."""

PAGE = record(
    "chunk",
    "kind",
    "row",
    "rows",  # For a dictionary, its entries.
    "checksum",
    "raw_at",  # The page without its header, as it is in the file.
    "raw_end",
    "compressed_at",  # Its compressed part, which is empty if this is `raw_end`.
    "level_bytes",  # Of the levels that precede the compression in version 2. In version 1, -1.
    "at",  # Its body, once decompressed.
    "end",
    "level_room",  # Enough for its levels and those of all pages before it.
    "present",  # How many of its rows are not null.
    "table",  # The number of the table of entries that its rows refer to.
    "entry",  # In a plain page, the entry of the next row that is not null.
    "done",  # How many rows the cursors have passed.
    levels=HYBRID,
    indices=HYBRID,
)

TABLE = record("chunk", "kind", "at", "end", "entries")
"""Entries that lie end to end: those of a dictionary, or of neighbouring plain pages."""

LOOKUP = record("address", "items")
"""What the entries of a table stand for in the output, such as themselves or their codes."""

OUTPUT = record("address", "item_bytes", "valid_address")
"""Where the rows of a chunk go. An address of 0 means that they are not wanted."""

USAGE = record("counts_address", "entries", "first", "rows")
"""How many rows refer to a table, and for a plain one the first entry that they have.

Where there is an address, a dictionary's rows are also counted entry by entry, as uint32.
"""
