"""Keep work and requests in flight ahead of a reader, within a number of bytes."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

from tileplan import ceil_div

T = TypeVar("T")
R = TypeVar("R")
GAP_BYTES = 1 << 17
"""Unwanted bytes up to this many are fetched, since another request would cost more."""
_OPENING_BYTES = 2 << 20
"""Readers begin a chunk with about this much at once: all of a small one, or a dictionary and the first pages."""
_LEAST_PIECE_BYTES = 1 << 19
_SLICES_HELD = 3
_THREADS = 8
_MOST_REQUEST_BYTES = 1 << 23
_LEAST_HELD_REQUESTS = 4


class Prefetcher(Generic[T, R]):
    """Maps over items, each of which comes with the bytes of its result, as far ahead as those fit.

    A result counts until it is released. One that fits nowhere is begun once nothing else is held. With 0
    `threads`, a result is made when it is first asked for.
    """

    def __init__(
        self, function: Callable[[T], R], items: Iterable[tuple[T, int]], spare_bytes: int, threads: int
    ) -> None:
        self._function, self._items, self._spare_bytes = function, list(items), spare_bytes
        self._pool = ThreadPoolExecutor(threads, "coltile-fetch") if threads else None
        self._waiting = deque(range(len(self._items)))
        self._unwanted: set[int] = set()
        self.held: dict[int, Future[R]] = {}
        """The results that have their turn, by the numbers of their items."""
        self._top_up()

    def result(self, number: int) -> R:
        future = self.held[number]
        if self._pool is None and not future.done():
            future.set_result(self._function(self._items[number][0]))
        return future.result()

    def release(self, number: int) -> None:
        """Let go of a result, or do without one that has not been begun."""
        self._unwanted.add(number)
        if number in self.held:
            if not self.held[number].cancel():
                # Its bytes count until they have arrived.
                self.held[number].exception()
            del self.held[number]
            self._spare_bytes += self._items[number][1]
        self._top_up()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self.held.clear()

    def _top_up(self) -> None:
        while self._waiting:
            item, size = self._items[number := self._waiting[0]]
            if number not in self._unwanted:
                if self.held and size > self._spare_bytes:
                    return
                self._spare_bytes -= size
                self.held[number] = self._pool.submit(self._function, item) if self._pool else Future()
            self._waiting.popleft()


def in_advance(
    function: Callable[[T], R], items: Sequence[tuple[T, int]], spare_bytes: int, threads: int = _THREADS
) -> Generator[R, None, None]:
    """The results of a `Prefetcher` in turn. Each counts until the next is asked for."""
    with closing(Prefetcher(function, items, spare_bytes, threads)) as results:
        for number in range(len(items)):
            yield results.result(number)
            results.release(number)


def abreast(streams: Iterable[Generator[tuple[T, bool], None, None]], count: int) -> Generator[T, None, None]:
    """The items of one stream after another, each of which comes with whether it is its stream's last.

    `count` streams run at once in threads, each one item ahead. With 0, an item is made when it is asked for.
    """
    if not count:
        for stream in streams:
            yield from map(itemgetter(0), stream)
        return
    waiting, pool = iter(streams), ThreadPoolExecutor(count, "coltile-ahead")
    begun: deque[tuple[Generator[tuple[T, bool], None, None], Future[tuple[T, bool]]]] = deque()

    def top_up() -> None:
        begun.extend((stream, pool.submit(next, stream)) for stream in islice(waiting, count - len(begun)))

    def take() -> T:
        stream, (item, is_last) = begun[0][0], begun[0][1].result()
        begun.popleft()
        if not is_last:
            begun.appendleft((stream, pool.submit(next, stream)))
        top_up()
        return item

    try:
        top_up()
        while begun:
            yield take()
    finally:
        pool.shutdown(cancel_futures=True)
        for stream, _ in begun:
            stream.close()


class Piece(NamedTuple):
    """All or part of a chunk, which is one column of one group of rows."""

    span: range
    column: int


class Request(NamedTuple):
    span: range
    pieces: list[Piece]


def plan_requests(groups: Iterable[Sequence[range]], held_bytes: int, request_bytes: int) -> list[Request]:
    """`groups` has a chunk for each column. The columns of a group are read side by side, and groups in turn.

    A group that would crowd `held_bytes` is fetched in slices, each with the next share of every column.
    """
    requests: list[Request] = []
    for piece in (piece for chunks in groups for piece in _pieces(chunks, held_bytes, request_bytes)):
        if requests and _joins(before := requests[-1].span, piece.span, request_bytes):
            requests[-1].pieces.append(piece)
            requests[-1] = Request(range(before.start, piece.span.stop), requests[-1].pieces)
        else:
            requests.append(Request(piece.span, [piece]))
    return requests


def _joins(before: range, after: range, request_bytes: int) -> bool:
    return 0 <= after.start - before.stop <= GAP_BYTES and after.stop - before.start <= request_bytes


def _pieces(chunks: Sequence[range], held_bytes: int, request_bytes: int) -> Iterator[Piece]:
    slices = ceil_div(_SLICES_HELD * sum(map(len, chunks)), held_bytes)
    # A whole group needs memory only for the start of the next beside it.
    slices = 1 if slices < _SLICES_HELD else slices
    found = [
        (turn, span.start, Piece(span, column))
        for column, chunk in enumerate(chunks)
        for turn, share in _shares(chunk, slices)
        for span in _cut(share, ceil_div(len(share), request_bytes))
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


def _cut(span: range, count: int) -> list[range]:
    return [span[len(span) * number // count : len(span) * (number + 1) // count] for number in range(count)]


class Ahead:
    """Any range can be read at any time. One that was not announced, or is out of turn, costs a request."""

    def __init__(
        self, fetch: Callable[[range], bytes], groups: Iterable[Sequence[range]], spare_bytes: int, threaded: bool
    ) -> None:
        """`groups` is as for `plan_requests`. Unless `threaded`, a request is made when its first byte is read."""
        request_bytes = max(min(_MOST_REQUEST_BYTES, spare_bytes // _LEAST_HELD_REQUESTS), 1)
        # A client holds a response twice while it joins the packets.
        held_bytes = max(spare_bytes - request_bytes, 1)
        self._fetch, self._requests = fetch, plan_requests(groups, held_bytes, request_bytes)
        pieces = [(piece, number) for number, request in enumerate(self._requests) for piece in request.pieces]
        self._unread: defaultdict[int, deque[tuple[Piece, int]]] = defaultdict(deque)
        for piece, number in pieces:
            self._unread[piece.column].append((piece, number))
        self._unread_counts = [len(request.pieces) for request in self._requests]
        self._pieces = sorted(pieces, key=lambda each: each[0].span.start)
        self._starts = [piece.span.start for piece, _ in self._pieces]
        sized = ((request.span, len(request.span)) for request in self._requests)
        self._responses = Prefetcher(fetch, sized, held_bytes, _THREADS if threaded else 0)

    def close(self) -> None:
        self._responses.close()

    def read(self, wanted: range) -> Iterator[memoryview]:
        """The bytes, in one or more runs."""
        missed_from = position = wanted.start
        for piece, number in self._overlapping(wanted):
            self._pass(piece.column, wanted.start)
            position, stop = max(position, piece.span.start), min(wanted.stop, piece.span.stop)
            if number in self._responses.held and position < stop:
                if missed_from < position:
                    yield memoryview(self._fetch(range(missed_from, position)))
                first = self._requests[number].span.start
                yield memoryview(self._responses.result(number))[position - first : stop - first]
                missed_from = position = stop
            if wanted.stop >= piece.span.stop:
                self._pass(piece.column, piece.span.stop)
        if missed_from < wanted.stop:
            yield memoryview(self._fetch(range(missed_from, wanted.stop)))

    def _overlapping(self, wanted: range) -> Iterator[tuple[Piece, int]]:
        for index in range(max(bisect_right(self._starts, wanted.start) - 1, 0), len(self._pieces)):
            if self._starts[index] >= wanted.stop:
                return
            if self._pieces[index][0].span.stop > wanted.start:
                yield self._pieces[index]

    def _pass(self, column: int, stop: int) -> None:
        """Let go of a column's pieces before an offset in the file."""
        unread = self._unread[column]
        while unread and unread[0][0].span.stop <= stop:
            _, number = unread.popleft()
            self._unread_counts[number] -= 1
            if not self._unread_counts[number]:
                self._responses.release(number)
