"""Turn the byte ranges that a reader will want into few requests, in the order in which it will want them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tileplan import ceil_div

GAP_BYTES = 1 << 17
"""Unwanted bytes up to this many are fetched, since another request would cost more."""
_OPENING_BYTES = 2 << 20
"""Readers begin a chunk with about this much at once: all of a small one, or a dictionary and the first pages."""
_LEAST_PIECE_BYTES = 1 << 19
_SLICES_HELD = 3


class Piece(NamedTuple):
    """All or part of a chunk, which is one column of one group of rows."""

    place: range
    column: int


class Request(NamedTuple):
    place: range
    pieces: list[Piece]


def plan_requests(groups: Iterable[Sequence[range]], held_bytes: int, request_bytes: int) -> list[Request]:
    """`groups` has a chunk for each column. The columns of a group are read side by side, and groups in turn.

    A group that would crowd `held_bytes` is fetched in slices, each with the next share of every column.
    """
    requests: list[Request] = []
    for piece in (piece for chunks in groups for piece in _pieces(chunks, held_bytes, request_bytes)):
        if requests and _joins(before := requests[-1].place, piece.place, request_bytes):
            requests[-1].pieces.append(piece)
            requests[-1] = Request(range(before.start, piece.place.stop), requests[-1].pieces)
        else:
            requests.append(Request(piece.place, [piece]))
    return requests


def _joins(before: range, after: range, request_bytes: int) -> bool:
    return 0 <= after.start - before.stop <= GAP_BYTES and after.stop - before.start <= request_bytes


def _pieces(chunks: Sequence[range], held_bytes: int, request_bytes: int) -> Iterator[Piece]:
    slices = ceil_div(_SLICES_HELD * sum(map(len, chunks)), held_bytes)
    # A whole group needs room only for the start of the next beside it.
    slices = 1 if slices < _SLICES_HELD else slices
    found = [
        (turn, place.start, Piece(place, column))
        for column, chunk in enumerate(chunks)
        for turn, share in _shares(chunk, slices)
        for place in _cut(share, ceil_div(len(share), request_bytes))
    ]
    return (piece for _, _, piece in sorted(found, key=lambda each: each[:2]))


def _shares(chunk: range, slices: int) -> Iterator[tuple[int, range]]:
    """The slice that each run of a chunk belongs to."""
    if slices == 1 or len(chunk) < _OPENING_BYTES + _LEAST_PIECE_BYTES:
        yield 0, chunk
        return
    yield 0, chunk[:_OPENING_BYTES]
    count = min(slices, len(rest := chunk[_OPENING_BYTES:]) // _LEAST_PIECE_BYTES)
    yield from ((1 + number * slices // count, share) for number, share in enumerate(_cut(rest, count)))


def _cut(place: range, count: int) -> list[range]:
    return [place[len(place) * number // count : len(place) * (number + 1) // count] for number in range(count)]
