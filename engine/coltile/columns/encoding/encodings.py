"""The compact forms of a column of codes: two to a byte, and sparse."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.devices import Array
from coltile.types.bins import code_bits, code_dtype

_SPARSE_PERCENT = 70


class Survey(NamedTuple):
    code: int
    """The one that over half the rows have, if there is one."""
    other_rows: int
    longest_gap: int
    """Between those rows, the first of which counts from row 0. One below 64 may be given as less."""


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


def surveys_of(columns: Sequence[NDArray[Any]]) -> list[Survey | None]:
    """Of those host columns that have a dominant code. All have one length."""
    if not columns:
        return []
    # It imports Numba.
    from coltile.columns.encoding.kernels import survey

    return survey(columns, most_others(len(columns[0])))


def smallest_form(codes: Array, num_codes: int, survey: Survey | None) -> Form:
    """Only a column with a dominant code has a `survey`."""
    bits = code_bits(num_codes)
    if survey is not None:
        gap_bytes = code_dtype(survey.longest_gap + 1).itemsize
        if 8 * survey.other_rows * (gap_bytes + codes.itemsize) < len(codes) * bits:
            return Form("sparse", survey.code, survey.other_rows, gap_bytes)
    return Form("plain" if bits > 4 else "nibbles")


def encode(columns: Sequence[NDArray[Any]], forms: Sequence[Form]) -> list[Encoded]:
    if not columns:
        return []
    from coltile.columns.encoding import kernels as encoding

    results = zip(forms, encoding.encode(columns, forms), strict=True)
    return [Encoded(form.encoding, arrays, form.fill) for form, arrays in results]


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
