"""The compact forms of a column of codes: two to a byte, and sparse. `bundles` lets sparse ones share a column."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.devices import Array
from coltile.devices.forms import Kernels
from coltile.types.bins import code_bits, code_dtype

ENCODING_KERNELS = Kernels("coltile.columns.encoding.kernels", compile_seconds=1)
_SPARSE_PERCENT = 70
_PROBED_ROWS = 64


class Dominant(NamedTuple):
    code: int
    """The one that over half the rows have, if there is one."""
    other_rows: int
    longest_gap: int
    """Between those rows, the first of which counts from row 0. Gaps of under 64 rows may be overlooked."""


class Form(NamedTuple):
    """How a column is to be encoded. All but the encoding describe a sparse one."""

    encoding: str
    fill: int = 0
    other_rows: int = 0
    gap_bytes: int = 1


class Encoded(NamedTuple):
    """Host arrays from which `widen` makes the codes again."""

    encoding: str
    """"plain", "nibbles" or "sparse"."""
    arrays: tuple[NDArray[Any], ...]
    fill: int = 0
    """The code of the rows that a sparse column leaves out."""


def most_others(rows: int) -> int:
    """How many rows may lack a code that is to be *dominant*."""
    return (100 - _SPARSE_PERCENT) * rows // 100


def dominants_of(columns: Sequence[NDArray[Any]]) -> list[Dominant | None]:
    """Of those host columns that have a dominant code. All have one length."""
    return [_dominant(codes) for codes in columns]


def _dominant(codes: NDArray[Any]) -> Dominant | None:
    most, half = most_others(len(codes)), len(codes) // 2
    # Every other row spoils at most one pair, so this clears most dense columns, sorted or not.
    if not len(codes) or _count_unequal(codes[:half], codes[half : 2 * half]) > most:
        return None
    # A code that over half the rows have is their median, and nearly always that of a few of them.
    for stride in (len(codes) // _PROBED_ROWS + 1, 1):
        probed = codes[::stride]
        code = int(np.partition(probed, len(probed) // 2)[len(probed) // 2])
        other_rows, longest_gap = _count_others(codes, code)
        if other_rows <= most:
            return Dominant(code, other_rows, longest_gap)
        if len(codes) - other_rows > most:
            # Too few rows are left for any other code.
            break
    return None


@ENCODING_KERNELS.plain_form
def _count_unequal(first: NDArray[Any], second: NDArray[Any]) -> int:
    return int(np.count_nonzero(first != second))


@ENCODING_KERNELS.plain_form
def _count_others(codes: NDArray[Any], code: int) -> tuple[int, int]:
    """How many rows have another code, and their longest gap."""
    (rows,) = (codes != code).nonzero()
    return len(rows), int(np.diff(rows, prepend=0).max(initial=0))


@ENCODING_KERNELS.plain_form
def _list_others(codes: NDArray[Any], code: int, gaps: NDArray[Any], others: NDArray[Any]) -> None:
    (rows,) = (codes != code).nonzero()
    gaps[:], others[:] = np.diff(rows, prepend=0), codes.take(rows)


@ENCODING_KERNELS.plain_form
def _pair_up(pairs: NDArray[np.uint16], nibbles: NDArray[np.uint8]) -> None:
    nibbles[:] = pairs | pairs >> np.uint16(4)


def smallest_form(codes: Array, num_codes: int, dominant: Dominant | None) -> Form:
    """Only a column with a dominant code has a `dominant`."""
    bits = code_bits(num_codes)
    if dominant is not None:
        gap_bytes = code_dtype(dominant.longest_gap + 1).itemsize
        if 8 * dominant.other_rows * (gap_bytes + codes.itemsize) < len(codes) * bits:
            return Form("sparse", dominant.code, dominant.other_rows, gap_bytes)
    return Form("plain" if bits > 4 else "nibbles")


def encode(columns: Sequence[NDArray[Any]], forms: Sequence[Form]) -> list[Encoded]:
    return [_encoded(codes, form) for codes, form in zip(columns, forms, strict=True)]


def _encoded(codes: NDArray[Any], form: Form) -> Encoded:
    if form.encoding == "nibbles":
        pairs = (np.append(codes, np.uint8(0)) if len(codes) % 2 else codes).view(np.uint16)
        _pair_up(pairs, nibbles := np.empty(len(pairs), np.uint8))
        return Encoded("nibbles", (nibbles,))
    if form.encoding == "sparse":
        arrays = np.empty(form.other_rows, f"u{form.gap_bytes}"), np.empty(form.other_rows, codes.dtype)
        _list_others(codes, form.fill, *arrays)
        return Encoded("sparse", arrays, form.fill)
    return Encoded("plain", (codes,))


def widen(encoded: Encoded, rows: int) -> NDArray[Any]:
    """One code a row, on the host."""
    if encoded.encoding == "nibbles":
        pairs = encoded.arrays[0].astype(np.uint16)
        return ((pairs | (pairs << np.uint16(4))) & np.uint16(0x0F0F)).view(np.uint8)[:rows]
    if encoded.encoding == "sparse":
        gaps, others = encoded.arrays
        codes = np.full(rows, encoded.fill, others.dtype)
        codes[np.cumsum(gaps, dtype=np.int64)] = others
        return codes
    return encoded.arrays[0]


def fits(encoded: Encoded, rows: int, num_codes: int) -> bool:
    """Whether unsigned arrays make just that many rows, and no code outside the range."""
    items = encoded.arrays[-1]
    if encoded.encoding == "nibbles":
        in_range = num_codes >= 16 or max(items.max(initial=0) >> 4, (items & 15).max(initial=0)) < num_codes
        return bool(len(items) == (rows + 1) // 2 and in_range)
    length = len(encoded.arrays[0]) if encoded.encoding == "sparse" else rows
    return len(items) == length and (num_codes >= 256**items.itemsize or int(items.max(initial=0)) < num_codes)
