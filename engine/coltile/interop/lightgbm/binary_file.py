"""Write codes as LightGBM's binary Dataset file, which it loads without binning anything.

Every call in LightGBM's API searches each value's bin, and that search is most of the cost of a Dataset. The
file is LightGBM's private format, so little is assumed of it: all but the rows is copied from the file of a
reference Dataset, and `container` has LightGBM confirm the result before any real data goes this way.

The file is a token and then sections, each after its length: a header, the labels, and one for each feature,
which ends in a stored value for each row. Numbers and arrays are padded to 8 bytes.
"""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.types.bins import code_bits, code_dtype

Codes = Mapping[str, NDArray[Any]]

_TOKEN = b"______LightGBM_Binary_File_Token______\n\0"
_WORD = struct.Struct("<Q")


def _padded(size: int) -> int:
    return -(-size // 8) * 8


def _data_bytes(rows: int, bits: int) -> int:
    return _padded(-(-rows * bits // 8))


@dataclass(frozen=True)
class _Feature:
    definition: bytes
    bits: int
    stored: NDArray[Any]
    """LightGBM's stored value for each code."""


@dataclass(frozen=True)
class Template:
    """A binary Dataset file without its rows."""

    header: bytes
    features: Mapping[str, _Feature]

    @classmethod
    def of(cls, file: bytes, counts: Mapping[str, int]) -> "Template":
        """From the file of a Dataset in which row i has code i, for each feature's count of codes.

        Raises ValueError if it is laid out in another way.
        """
        header, _, *sections = _sections(file)
        rows = _WORD.unpack_from(header)[0]
        # Eleven numbers and four tables of int32 precede the running total of the features' stored values.
        totals = np.frombuffer(header, "<u8", len(counts) + 1, 88 + 4 * _padded(4 * len(counts)))
        features = {}
        for (name, count), section, values in zip(counts.items(), sections, np.diff(totals).tolist(), strict=True):
            if not count <= values <= count + 1:
                raise ValueError(f"{values} stored values for {count} codes")
            bits = code_bits(values)
            start = len(section) - _data_bytes(rows, bits)
            data = np.frombuffer(section[start:], code_dtype(values))
            stored = (np.stack([data & 15, data >> 4], axis=1).ravel() if bits == 4 else data)[:count].copy()
            if len(np.unique(stored)) != count:
                raise ValueError("codes share a stored value")
            features[name] = _Feature(section[:start], bits, stored)
        return cls(header, features)

    def write(self, path: Path, rows: int, batches: Iterable[Codes]) -> None:
        """Write a file whose labels are zero. The batches have `rows` rows in all, and none is empty."""
        with path.open("wb") as file:
            file.write(_TOKEN + _WORD.pack(len(self.header)) + _WORD.pack(rows) + self.header[8:])
            file.write(struct.pack("<4Q", 24 + _padded(4 * rows), rows, 0, 0))
            starts, end = {}, file.tell() + _padded(4 * rows)
            for name, feature in self.features.items():
                size = _data_bytes(rows, feature.bits)
                file.seek(end)
                file.write(_WORD.pack(len(feature.definition) + size) + feature.definition)
                starts[name], end = file.tell(), file.tell() + size
            file.truncate(end)
            done, last = 0, dict[str, NDArray[Any]]()
            for codes in batches:
                for name, feature in self.features.items():
                    values = feature.stored.take(codes[name], mode="clip")
                    if feature.bits == 4:
                        # After an odd number of rows, the last byte is written again with both its halves.
                        values = np.concatenate([last[name], values]) if done % 2 else values
                        last[name], values = values[-1:].copy(), _nibbles(values)
                    file.seek(starts[name] + done * feature.bits // 8)
                    file.write(values.data)
                done += len(codes[name])


def _nibbles(values: NDArray[Any]) -> NDArray[np.uint8]:
    pairs = (np.append(values, np.uint8(0)) if len(values) % 2 else values).view("<u2")
    return np.asarray(pairs | (pairs >> 4), np.uint8)


def _sections(file: bytes) -> list[bytes]:
    if not file.startswith(_TOKEN):
        raise ValueError("unknown token")
    sections, place = [], len(_TOKEN)
    while place < len(file):
        size = int.from_bytes(file[place : place + 8], "little")
        if not 8 <= size <= len(file) - place - 8:
            raise ValueError("a section's length is wrong")
        sections.append(file[place + 8 : place + 8 + size])
        place += 8 + size
    return sections
