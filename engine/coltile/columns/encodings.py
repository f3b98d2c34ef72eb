"""The compact forms of a column of codes: two to a byte, and sparse."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.kernels import Array, Backend
from coltile.types.bins import code_bits, code_dtype

SPARSE_PERCENT = 70


class Encoded(NamedTuple):
    """Host arrays from which `widen` makes the codes again."""

    encoding: str
    """"plain", "nibbles" or "sparse"."""
    arrays: tuple[NDArray[Any], ...]
    fill: int = 0
    """The code of the rows that a sparse column leaves out."""


def dominant_code(codes: NDArray[Any]) -> int | None:
    """The code that at least 70% of the rows have, if there is one."""
    rows = len(codes)
    # Every other row spoils at most two neighbouring pairs, so one cheap pass clears most dense columns.
    if not rows or 100 * (np.count_nonzero(codes[1:] != codes[:-1])) > 2 * (100 - SPARSE_PERCENT) * rows:
        return None
    # A majority has the majority of every bit.
    bits = (1 << place for place in range(int(codes.max()).bit_length()))
    code = sum(bit for bit in bits if 2 * np.count_nonzero(codes & bit) > rows)
    return code if 100 * np.count_nonzero(codes == code) >= SPARSE_PERCENT * rows else None


def encode(codes: NDArray[Any], num_codes: int, dominant: int | None) -> Encoded:
    """The smallest form of a column whose `dominant_code` is given."""
    bits = code_bits(num_codes)
    if dominant is not None:
        rows = np.flatnonzero(codes != dominant)
        gaps = np.diff(rows, prepend=0)
        gaps = gaps.astype(code_dtype(int(gaps.max(initial=0)) + 1))
        if 8 * len(rows) * (gaps.itemsize + codes.itemsize) < len(codes) * bits:
            return Encoded("sparse", (gaps, codes[rows]), dominant)
    if bits > 4:
        return Encoded("plain", (codes,))
    pairs = (np.append(codes, np.uint8(0)) if len(codes) % 2 else codes).view(np.uint16)
    return Encoded("nibbles", ((pairs | (pairs >> 4)).astype(np.uint8),))


def widen(encoded: Encoded, rows: int, backend: Backend) -> Array:
    """Upload the compact form and make one code a row from it, on the device."""
    xp = backend.xp
    arrays = [backend.upload(array) for array in encoded.arrays]
    if encoded.encoding == "nibbles":
        pairs = arrays[0].astype(np.uint16)
        return ((pairs | (pairs << np.uint16(4))) & np.uint16(0x0F0F)).view(np.uint8)[:rows]
    if encoded.encoding == "sparse":
        gaps, others = arrays
        codes = xp.full(rows, encoded.fill, others.dtype)
        codes[xp.cumsum(gaps, dtype=np.int64)] = others
        return codes
    return arrays[0]
