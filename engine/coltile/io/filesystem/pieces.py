"""Write a file from the buffers that its pieces are in."""

import os
from collections.abc import Sequence
from typing import Any

from coltile.io.filesystem.files import Location, storage_errors

_MOST_PIECES = 1024
"""For one call of writev(2), on Linux, macOS and the BSDs."""


def write_pieces(location: Location, pieces: Sequence[Any], size: int) -> None:
    """They are contiguous, and have `size` bytes in all. On a disk, joining them first takes a quarter longer."""
    with storage_errors("write", location):
        if not (location.local and hasattr(os, "writev")):
            with location.fs.open(location.path, "wb") as file:
                file.write(b"".join(pieces))
            return
        with open(location.path, "wb", buffering=0) as file:
            while (written := os.writev(file.fileno(), pieces[:_MOST_PIECES])) < size:
                pieces, size = _after(pieces, written), size - written


def _after(pieces: Sequence[Any], passed_bytes: int) -> list[Any]:
    for number, piece in enumerate(pieces):
        if passed_bytes < (view := memoryview(piece)).nbytes:
            return [view.cast("B")[passed_bytes:], *pieces[number + 1 :]]
        passed_bytes -= view.nbytes
    raise ValueError("the pieces are smaller than their file")
