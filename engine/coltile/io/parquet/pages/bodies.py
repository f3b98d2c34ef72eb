"""Check the decompressed bodies of Parquet pages, and arrange them for `rows`.

Levels move to the end of the buffer. The entries of neighbouring plain pages can then close up into one aligned
array, which is binned in one go.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.binning.search.string_kernels import number_in
from coltile.binning.search.strings import STRING_SET, StringSet
from coltile.devices import jit
from coltile.devices.intrinsics import WORD_BYTES, item_at, move, record, set_item, view, word_at
from coltile.devices.jit import Loop, address, least
from coltile.io.parquet.pages import CHUNK, DICTIONARY, INDICES, IRREGULAR, PAGE, PLAIN, TABLE, Pages, rle

LENGTH_BYTES = 4
LENGTH_MASK = 0xFFFFFFFF
_TABLE_BYTES = TABLE.itemsize

_KNOWN = record("set_address", "codes_address", "code_bytes")


def arrange_pages(
    raw: tuple[int, int], chunks: tuple[int, int], pages: Pages, tables_at: int, notes_at: int
) -> int:
    """Complete the pages, whose compressed parts are in place. Returns the number of their tables, or a fault.

    There must be space for a `TABLE` for each page, and for the notes that `list_pages` has measured.
    """
    return int(_arranging()(*raw, *chunks, *pages, tables_at, notes_at))


def string_spans(entries: NDArray[np.uint8], count: int) -> NDArray[np.int64]:
    """The address and the length of each string in a table that `arrange_pages` has checked."""
    spans = np.empty((count, 2), np.int64)
    _splitting()(address(entries), len(entries), address(spans), count)
    return spans


@jit.subroutine
def _take_levels(raw: Any, data: Any, page: Any, spare_at: int) -> int:
    """Move a page's levels to `spare_at` and count its rows that are not null. Returns where its values are."""
    values_at, size = page.at, page.level_bytes
    if size >= 0:
        move(data[spare_at:], raw[page.raw_at : page.raw_at + size])
    else:
        size = word_at(data, page.at) & LENGTH_MASK
        values_at += LENGTH_BYTES + size
        if values_at > page.end or spare_at + size + WORD_BYTES > len(data):
            return IRREGULAR
        move(data[spare_at:], data[values_at - size : values_at])
    if spare_at + size + WORD_BYTES > len(data):
        return IRREGULAR
    rle.begin(page.levels, spare_at, spare_at + size, np.int64(1))
    page.present = rle.skip_levels(data, page.levels, page.rows)
    rle.begin(page.levels, spare_at, spare_at + size, np.int64(1))
    return IRREGULAR if page.present < 0 else int(values_at)


@jit.subroutine
def _end_of_strings(data: Any, at: int, end: int, count: int) -> int:
    """Where `count` strings end, each after its length. Past `end` if they do not fit."""
    while count > 0 and at <= end:
        at += LENGTH_BYTES + (word_at(data, at) & LENGTH_MASK)
        count -= 1
    return at


@jit.subroutine
def _add_entries(data: Any, at: int, to: int, page: Any, chunk: Any) -> int:
    """Move a page's entries from one place to another. Returns their size there, or a fault."""
    end = at + page.present * chunk.stored_bytes
    if chunk.stored_bytes == 0:
        end = _end_of_strings(data, at, page.end, page.present)
    if end > page.end:
        return IRREGULAR
    if chunk.entry_bytes < chunk.stored_bytes:
        # Parquet stores small integers in four bytes, the low ones first.
        for entry in range(page.present):
            for byte in range(chunk.entry_bytes):
                data[to + entry * chunk.entry_bytes + byte] = data[at + entry * chunk.stored_bytes + byte]
        return int(page.present * chunk.entry_bytes)
    if to != at:
        move(data[to:], data[at:end])
    return int(end - at)


@jit.subroutine
def _begin_table(table: Any, page: Any, chunk: Any, data_at: int, notes_at: int) -> None:
    table.column, table.address = page.column, data_at + page.at
    table.out_address = notes_at if chunk.note_bytes else table.address
    table.is_text, table.is_dictionary = chunk.stored_bytes == 0, page.kind == DICTIONARY
    table.entries = table.size_bytes = table.settled = table.rows = 0


@jit.kernel
def _arranging() -> Loop:
    def arrange(
        raw_at: int,
        raw_bytes: int,
        chunks_at: int,
        num_chunks: int,
        data_at: int,
        data_bytes: int,
        pages_at: int,
        num_pages: int,
        tables_at: int,
        notes_at: int,
    ) -> int:
        raw, data = view(raw_at, raw_bytes, np.uint8), view(data_at, data_bytes, np.uint8)
        chunks, pages = view(chunks_at, num_chunks, CHUNK), view(pages_at, num_pages, PAGE)
        tables = view(tables_at, num_pages, TABLE)
        num_tables, spare_at = 0, pages[num_pages - 1].end + WORD_BYTES
        for number in range(num_pages):
            page = pages[number]
            chunk = chunks[page.chunk]
            if page.is_bare:
                move(data[page.at : page.end], raw[page.raw_end - (page.end - page.at) : page.raw_end])
            values_at, page.present, page.done, page.entry = page.at, page.rows, 0, 0
            if chunk.optional and page.kind != DICTIONARY:
                values_at = _take_levels(raw, data, page, spare_at)
                if values_at < 0:
                    return IRREGULAR
                if page.present < page.rows:
                    chunk.has_nulls, spare_at = 1, page.levels.end

            if page.kind == INDICES:
                width = np.int64(data[values_at]) if values_at < page.end else np.int64(0)
                if width > rle.MAX_WIDTH:
                    return IRREGULAR
                rle.begin(page.indices, least(values_at + 1, page.end), page.end, width)
                page.table = chunk.dictionary
                continue
            before = pages[number - 1 if number else 0]
            if not (number and page.kind == PLAIN and before.kind == PLAIN and before.chunk == page.chunk):
                notes_at += -notes_at % WORD_BYTES
                _begin_table(tables[num_tables], page, chunk, data_at, notes_at)
                num_tables += 1
            table, page.table = tables[num_tables - 1], tables_at + (num_tables - 1) * _TABLE_BYTES
            if page.kind == DICTIONARY:
                chunk.dictionary = page.table
            size = _add_entries(data, values_at, table.address - data_at + table.size_bytes, page, chunk)
            if size < 0:
                return IRREGULAR
            page.entry = table.entries
            table.entries, table.size_bytes = table.entries + page.present, table.size_bytes + size
            notes_at += page.present * chunk.note_bytes
        return num_tables

    return arrange


@jit.kernel
def _splitting() -> Loop:
    def split(entries_at: int, size: int, spans_at: int, count: int) -> None:
        # The buffer that the entries lie in has a word of slack.
        entries, spans = view(entries_at, size + WORD_BYTES, np.uint8), view(spans_at, 2 * count, np.int64)
        at = 0
        for entry in range(count):
            length = word_at(entries, at) & LENGTH_MASK
            spans[2 * entry], spans[2 * entry + 1] = entries_at + at + LENGTH_BYTES, length
            at += LENGTH_BYTES + length

    return split


class KnownStrings:
    """A set of strings for some of a number of columns. The caller keeps the sets and their codes alive."""

    def __init__(self, columns: int) -> None:
        self._records = np.zeros(columns, _KNOWN)
        self._at = address(self._records)

    def set(self, column: int, strings: StringSet, codes: NDArray[Any] | None = None) -> None:
        """`codes` has that of all other strings, and then theirs. A set without codes may still grow."""
        self._records[column] = strings.record_at, *((0, 0) if codes is None else (address(codes), codes.itemsize))

    def drop(self, column: int) -> None:
        self._records["set_address"][column] = 0

    def look_up(self, tables: tuple[int, int]) -> None:
        """Note the codes of the entries. In a column without codes, settle each dictionary of known strings."""
        _finding()(*tables, self._at, len(self._records))


@jit.kernel
def _finding() -> Loop:
    def find(tables_at: int, num_tables: int, known_at: int, num_columns: int) -> None:
        tables, columns = view(tables_at, num_tables, TABLE), view(known_at, num_columns, _KNOWN)
        for number in range(num_tables):
            table = tables[number]
            column = columns[table.column]
            size = column.code_bytes
            if not column.set_address or table.settled or not (size or table.is_dictionary):
                continue
            known = view(column.set_address, 1, STRING_SET)[0]
            # The buffer that the entries lie in has a word of slack.
            text = view(table.address, table.size_bytes + WORD_BYTES, np.uint8)
            at, table.settled = 0, 1
            for entry in range(np.uint64(table.entries)):
                length = word_at(text, at) & LENGTH_MASK
                found = np.uint64(number_in(known, table.address + at + LENGTH_BYTES, length, 0))
                at += LENGTH_BYTES + length
                if size:
                    code = item_at(column.codes_address, known.strings + 1, size, found)
                    set_item(table.out_address, table.entries, size, entry, code)
                elif not found:
                    table.settled = 0
                    break

    return find
