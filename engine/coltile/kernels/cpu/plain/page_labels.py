"""Find the strings of Parquet pages among known labels, where they lie."""

import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import Loop, address
from coltile.kernels.cpu.plain.buffers import WORD_BYTES, item_at, record, set_item, view, word_at
from coltile.kernels.cpu.plain.page_bodies import LENGTH_BYTES, LENGTH_MASK
from coltile.kernels.cpu.plain.page_table import TABLE

_KNOWN = record(
    "labels",
    "offsets_address",
    "text_address",
    "text_bytes",
    "slots_address",  # A hash table of one more than each label's place, or 0 for a column without one.
    "slot_bits",
    "codes_address",
    "code_bytes",
    "seed",  # Random, so that no file can be made to collide.
)
_KNOWN_BYTES = _KNOWN.itemsize
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class KnownLabels:
    """A set of labels for some of a number of columns."""

    def __init__(self, columns: int) -> None:
        self._records = np.zeros(columns, _KNOWN)
        self._at = address(self._records)
        self._arrays: dict[int, tuple[NDArray[Any] | None, ...]] = {}

    def set(
        self, column: int, offsets: NDArray[np.int64], text: NDArray[np.uint8], codes: NDArray[Any] | None = None
    ) -> None:
        """`codes` has that of all other labels, and then theirs. It takes up to 16 bytes for each label."""
        slot_bits = (2 * len(offsets) - 1).bit_length()
        table = np.zeros(1 << slot_bits, np.uint32)
        self._arrays[column] = offsets, text, table, codes
        labels = len(offsets) - 1, address(offsets), address(text), len(text)
        given_codes = (0, 0) if codes is None else (address(codes), codes.itemsize)
        self._records[column] = *labels, address(table), slot_bits, *given_codes, secrets.randbits(63)
        _indexing()(self._at + column * _KNOWN_BYTES)

    def drop(self, column: int) -> None:
        self._records["slots_address"][column] = 0
        self._arrays.pop(column, None)

    def look_up(self, tables: tuple[int, int]) -> None:
        """Note the codes of the entries. In a column without codes, settle each dictionary of known labels."""
        _finding()(*tables, self._at, len(self._records))


@jit.subroutine
def _piece(text: Any, at: int, left: int) -> Any:
    """Up to a word of the `left` bytes at a place."""
    if left >= WORD_BYTES:
        return word_at(text, at)
    word = 0
    for place in range(left):
        word |= text[np.uint64(at + place)] << 8 * place
    return word


@jit.subroutine
def _slot_of(known: Any, text: Any, at: int, size: int) -> Any:
    """The slot that has a string, or the free one where it belongs."""
    hash = np.uint64(known.seed + size)
    for passed in range(0, size + 1, WORD_BYTES):
        hash = (hash ^ (hash >> np.uint64(32)) ^ np.uint64(_piece(text, at + passed, size - passed))) * _MULTIPLIER
    slots = view(known.slots_address, 1 << known.slot_bits, np.uint32)
    offsets = view(known.offsets_address, known.labels + 1, np.int64)
    labels = view(known.text_address, known.text_bytes, np.uint8)
    slot = ((hash ^ (hash >> np.uint64(32))) * _MULTIPLIER) >> np.uint64(64 - known.slot_bits)
    while slots[slot]:
        start, passed = offsets[slots[slot] - 1], 0
        if offsets[slots[slot]] - start == size:
            while passed < size and _piece(text, at + passed, size - passed) == _piece(
                labels, start + passed, size - passed
            ):
                passed += WORD_BYTES
            if passed >= size:
                break
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return slot


@jit.kernel
def _indexing() -> Loop:
    def index(known_at: int) -> None:
        known = view(known_at, 1, _KNOWN)[0]
        slots = view(known.slots_address, 1 << known.slot_bits, np.uint32)
        offsets = view(known.offsets_address, known.labels + 1, np.int64)
        text = view(known.text_address, known.text_bytes, np.uint8)
        for label in range(known.labels):
            slots[_slot_of(known, text, offsets[label], offsets[label + 1] - offsets[label])] = label + 1

    return index


@jit.kernel
def _finding() -> Loop:
    def find(tables_at: int, num_tables: int, known_at: int, num_columns: int) -> None:
        tables, columns = view(tables_at, num_tables, TABLE), view(known_at, num_columns, _KNOWN)
        for number in range(num_tables):
            table = tables[number]
            known = columns[table.column]
            size = known.code_bytes
            if not known.slots_address or table.settled or not (size or table.is_dictionary):
                continue
            # The buffer that the entries lie in has a word of slack.
            text = view(table.address, table.size_bytes + WORD_BYTES, np.uint8)
            slots, at, table.settled = view(known.slots_address, 1 << known.slot_bits, np.uint32), 0, 1
            for entry in range(np.uint64(table.entries)):
                length = word_at(text, at) & LENGTH_MASK
                found = np.uint64(slots[_slot_of(known, text, at + LENGTH_BYTES, length)])
                at += LENGTH_BYTES + length
                if size:
                    code = item_at(known.codes_address, known.labels + 1, size, found)
                    set_item(table.out_address, table.entries, size, entry, code)
                elif not found:
                    table.settled = 0
                    break

    return find
