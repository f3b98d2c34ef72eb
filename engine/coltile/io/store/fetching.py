"""Bring the bytes of a store's file into an image of it, from a disk or with few requests."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.io.filesystem.files import Location, for_each_file
from coltile.io.filesystem.requests import GAP_BYTES, Request, plan_requests

_COPIES = 2
"""A response, and its bytes in the image."""


class Portion(NamedTuple):
    """How much of a remote file to ask for."""

    whole: bool
    held_bytes: int

    @classmethod
    def of(cls, size: int, wanted_bytes: int, room_bytes: int) -> "Portion":
        """The whole file is one request. Some of its columns are at least three, in two rounds."""
        whole = size <= 2 * wanted_bytes + GAP_BYTES and _COPIES * size <= room_bytes
        return cls(whole, _COPIES * (size if whole else min(wanted_bytes, size)))


class Image:
    """As long as its file, with only the ranges that were asked for. Untouched pages take no memory."""

    def __init__(self, location: Location, size: int, whole: bool = False) -> None:
        if location.local and (found := os.path.getsize(location.path)) != size:
            raise ValueError(f"it has {found:,} bytes instead of {size:,}")
        self._location, self._whole = location, whole
        self.data: NDArray[np.uint8] = np.empty(size, np.uint8)
        if whole:
            self.data.data[:] = location.fetch(range(size), size)

    def fill(self, ranges: Sequence[range]) -> None:
        if any(not 0 <= each.start <= each.stop <= len(self.data) for each in ranges):
            raise ValueError("a field lies outside it")
        if self._location.local:
            self._read(ranges)
        elif not self._whole:
            # Gaps are bridged only while they are a small share, since they count against the budget.
            most_bytes = max(2 * sum(map(len, ranges)), GAP_BYTES)
            for_each_file(self._fetch, plan_requests([ranges], 2 * most_bytes, most_bytes), local=False)

    def _read(self, ranges: Sequence[range]) -> None:
        with open(self._location.path, "rb") as file:
            for each in ranges:
                file.seek(each.start)
                if file.readinto(self.data[each.start : each.stop].data) != len(each):
                    raise ValueError("it ends early")

    def _fetch(self, request: Request) -> None:
        response, first = memoryview(self._location.fetch(request.place, len(self.data))), request.place.start
        for place in (piece.place for piece in request.pieces):
            self.data.data[place.start : place.stop] = response[place.start - first : place.stop - first]
