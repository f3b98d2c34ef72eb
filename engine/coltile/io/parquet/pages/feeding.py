"""Feed a GPU from Parquet: host threads read, decompress and send row groups ahead of the task that expands them.

Several row groups are read at once, each one batch ahead, and so are the columns of each. Pages travel packed, cut
into pieces that the GPU expands side by side. The host reads only the headers of runs, with the checks of `rows`.
"""

import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.search.strings import copied
from coltile.columns.arrow import compacted
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.devices import backend_for, jit
from coltile.devices.cuda import SUMS_BYTES, CudaBackend, Kernel
from coltile.devices.cuda.memory import SENDERS, StagingBuffer, Transfer
from coltile.devices.intrinsics import WORD_BYTES, move, record, view
from coltile.devices.jit import Loop, address, least
from coltile.errors import DataError
from coltile.io.filesystem import Location
from coltile.io.filesystem.prefetch import abreast
from coltile.io.parquet.file import ParquetFile
from coltile.io.parquet.pages import DICTIONARY, IRREGULAR, PAGE, PLAIN, RLE_CURSOR, Pages
from coltile.io.parquet.pages.chunks import ColumnChunks
from coltile.io.parquet.pages.rows import seek, table_of
from coltile.io.parquet.scanner import PageBatch, Request, scan
from coltile.io.parquet.statistics import IrregularError
from coltile.types.dtypes import storage_dtype

PIECE = record(
    "chunk",
    "row",  # Among the rows that were asked for.
    "rows",
    "present",
    "is_plain",
    "items_at",  # Of a plain piece its own, and else the dictionary.
    "items",
    "item_bytes",
    # These are for the caller to set. Places above count from `base`.
    "base",
    "out_at",
    "valid_at",
    levels=RLE_CURSOR,
    indices=RLE_CURSOR,
)
"""Some rows of a page. `Piece` in pages.cu is its twin."""

SPARE_BYTES = 4 * WORD_BYTES
"""What a piece can take beyond its share of a page: bytes that it shares with a neighbour, and alignment."""

TARGET = record("item_bytes", "dictionary_at")
"""For each chunk. The place is `NOWHERE` until a piece needs the dictionary."""
NOWHERE = -1

_PROGRESS = record("pieces", "size")

PIECE_ROWS = 2**12
"""The rows of a page that one block expands."""
EXPAND_BYTES = SUMS_BYTES + (4 + 2) * PIECE_ROWS
"""Its shared memory, with an index and a place for each row."""
EXPAND = Kernel.of("io/parquet/pages/pages.cu", "expand_pieces", PIECE_ROWS=PIECE_ROWS, SUMS_BYTES=SUMS_BYTES)


class Packing:
    """The pieces of some rows of some chunks, and their bytes, gathered from one buffer after another."""

    def __init__(self, item_bytes: list[int], most_pieces: int, most_bytes: int, piece_rows: int) -> None:
        self._targets = np.array([(size, NOWHERE) for size in item_bytes], TARGET)
        self._pieces = np.zeros(most_pieces, PIECE)
        self._packed = np.empty(most_bytes + SPARE_BYTES * (most_pieces + len(item_bytes)), np.uint8)
        self._progress, self._piece_rows = np.zeros(1, _PROGRESS), piece_rows

    def add(self, pages: Pages, rows: range) -> bool:
        """Like `expand_rows`, it moves the pages' cursors forward, and is False for irregular pages."""
        given = self._targets, self._pieces, self._packed
        arrays = [number for array in given for number in (address(array), len(array))]
        return bool(
            _cutting()(*pages, *arrays, address(self._progress), rows.start, rows.stop, self._piece_rows) == 0
        )

    def finish(self) -> tuple[NDArray[Any], NDArray[np.uint8]]:
        """The pieces, and their bytes with a word of slack."""
        pieces, size = self._progress[0].tolist()
        return self._pieces[:pieces], self._packed[: size + WORD_BYTES]


@jit.subroutine
def _append(packed: Any, progress: Any, source: Any) -> int:
    """Returns the place of the copy, which is aligned."""
    at = progress.size
    move(packed[at:], source)
    progress.size = at + len(source) + -len(source) % WORD_BYTES
    return int(at)


@jit.subroutine
def _note(start: Any, cursor: Any) -> None:
    start.at, start.width, start.left, start.repeated = cursor.at, cursor.width, cursor.left, cursor.repeated
    start.bit = cursor.bit if cursor.left else -1


@jit.subroutine
def _take_runs(data: Any, start: Any, cursor: Any, packed: Any, progress: Any) -> None:
    """Copy the bytes between two places of a cursor, and make `start` point into the copy."""
    low = start.bit >> 3 if start.bit >= 0 else start.at
    high = (cursor.bit + 7) >> 3 if cursor.bit >= 0 else cursor.at
    shift = _append(packed, progress, data[low:high]) - low
    start.at, start.end = start.at + shift, high + shift
    if start.bit >= 0:
        start.bit += 8 * shift


@jit.subroutine
def _cut(data: Any, page: Any, target: Any, piece: Any, packed: Any, progress: Any) -> bool:
    """Complete a piece of a page's next rows."""
    entry, size = page.entry, target.item_bytes
    _note(piece.levels, page.levels)
    _note(piece.indices, page.indices)
    if not seek(data, page, page.row + page.done + piece.rows):
        return False
    piece.present, piece.is_plain, piece.item_bytes = page.entry - entry, page.kind == PLAIN, size
    if piece.present == 0:
        return True
    if piece.present < piece.rows:
        _take_runs(data, piece.levels, page.levels, packed, progress)
    table = table_of(page)
    items = view(table.out_address, table.entries * size, np.uint8)
    if page.kind == PLAIN:
        piece.items_at, piece.items = (
            _append(packed, progress, items[entry * size : page.entry * size]),
            piece.present,
        )
        return bool(page.entry <= table.entries)
    _take_runs(data, piece.indices, page.indices, packed, progress)
    if target.dictionary_at == NOWHERE:
        target.dictionary_at = _append(packed, progress, items)
    piece.items_at, piece.items = target.dictionary_at, table.entries
    return True


@jit.kernel
def _cutting() -> Loop:
    def cut(
        data_at: int,
        data_bytes: int,
        pages_at: int,
        num_pages: int,
        targets_at: int,
        num_targets: int,
        pieces_at: int,
        capacity: int,
        packed_at: int,
        packed_bytes: int,
        progress_at: int,
        start: int,
        stop: int,
        piece_rows: int,
    ) -> int:
        data, pages = view(data_at, data_bytes, np.uint8), view(pages_at, num_pages, PAGE)
        targets = view(targets_at, num_targets, TARGET)
        pieces, packed = view(pieces_at, capacity, PIECE), view(packed_at, packed_bytes, np.uint8)
        progress = view(progress_at, 1, _PROGRESS)[0]
        for number in range(num_pages):
            page = pages[number]
            row, last = start if start > page.row else page.row, least(stop, page.row + page.rows)
            if page.kind == DICTIONARY or row >= last:
                continue
            if not seek(data, page, row):
                return IRREGULAR
            while row < last:
                if progress.pieces == capacity:
                    return IRREGULAR
                piece = pieces[progress.pieces]
                piece.chunk, piece.row, piece.rows = page.chunk, row - start, least(piece_rows, last - row)
                is_sound = _cut(data, page, targets[page.chunk], piece, packed, progress)
                if not is_sound or progress.size + WORD_BYTES > len(packed):
                    return IRREGULAR
                progress.pieces += 1
                row += piece.rows
        return 0

    return cut


class PackedChunks(NamedTuple):
    names: Sequence[str]
    strings: Mapping[str, pa.Array]
    pieces: NDArray[Any]
    data: NDArray[np.uint8]


def packed_chunks(chunks: ColumnChunks, rows: range) -> PackedChunks:
    """Read and decompress some rows, and release the chunks up to their end. Raises `IrregularError`."""
    spans, buffers = chunks.strings(rows, chunks.texts), chunks.buffers(rows)
    strings = {column.name: copied(spans[column.name], column.dictionary_type) for column in chunks.texts.values()}
    pieces_per_chunk = len(rows) // PIECE_ROWS
    packing = Packing(
        [column.dtype.itemsize for column in chunks.columns],
        most_pieces=sum(buffer.pages.num_records for buffer in buffers) + len(chunks.columns) * pieces_per_chunk,
        most_bytes=sum(buffer.pages.data_bytes for buffer in buffers),
        piece_rows=PIECE_ROWS,
    )
    if not all(packing.add(buffer.pages, rows) for buffer in buffers):
        raise IrregularError
    chunks.release(rows.stop)
    return PackedChunks([column.name for column in chunks.columns], strings, *packing.finish())


class _Shape(NamedTuple):
    """A column without its arrays."""

    type: pa.DataType
    has_nulls: bool
    strings: pa.Array | None


@dataclass
class SentBatch:
    """A batch on its way to a GPU, in one transfer. Its columns will lie in one allocation."""

    rows: int
    shapes: dict[str, _Shape]
    layout: StagingBuffer
    """Of that allocation."""
    ready_bytes: int
    """Its first bytes are the transfer's first: the columns that the host has decoded."""
    pieces_at: int
    num_pieces: int
    transfer: Transfer
    location: Location

    @classmethod
    def sent(
        cls,
        ready: Batch,
        paged: Sequence[PackedChunks],
        types: Mapping[str, pa.DataType],
        gpu: CudaBackend,
        copy_stream: object,
        location: Location,
    ) -> "SentBatch":
        """Begin the transfer, from any thread. `ready` is a host batch."""
        staging, layout, shapes = StagingBuffer(), StagingBuffer(), {}
        for name, column in ready.columns(ready.entries).items():
            shapes[name] = _Shape(column.type, column.valid is not None, column.labels)
            for array in column.arrays():
                staging.put(array)
                layout.reserve(len(array), array.dtype)
        ready_bytes = layout.size
        for names, strings, pieces, data in paged:
            with_nulls = set(pieces["chunk"][pieces["present"] < pieces["rows"]].tolist())
            places = []
            for chunk, name in enumerate(names):
                shapes[name] = _Shape(types[name], chunk in with_nulls, strings.get(name))
                out_at = layout.reserve(ready.rows, storage_dtype(types[name]))
                places.append((out_at, layout.reserve(ready.rows, np.bool_) if chunk in with_nulls else NOWHERE))
            pieces["out_at"], pieces["valid_at"] = np.array(places)[pieces["chunk"]].T
            pieces["base"] = staging.put(data)
        table = np.concatenate([chunks.pieces for chunks in paged]) if paged else np.empty(0, np.int64)
        pieces_at = staging.put(table.view(np.int64))
        transfer = gpu.send_aside(staging, copy_stream)
        return cls(ready.rows, shapes, layout, ready_bytes, pieces_at, len(table), transfer, location)

    def expanded(self, gpu: CudaBackend) -> Batch:
        """Once, on the task's thread. An index outside its dictionary is an error at the next wait."""
        out = gpu.xp.empty(self.layout.size, np.uint8)
        with self.transfer.taken() as data:
            if self.ready_bytes:
                out[: self.ready_bytes] = data[: self.ready_bytes]
            if self.num_pieces:
                fault = gpu.fault_flag(
                    DataError(f"{self.location} is damaged: a page refers to a value that it lacks")
                )
                args = (data[self.pieces_at :], self.num_pieces, data, out, fault)
                gpu.launch(EXPAND, self.num_pieces, EXPAND_BYTES, *args)
        arrays, columns = iter(self.layout.arrays(out)), {}
        for name, (type, has_nulls, strings) in self.shapes.items():
            column = Column(gpu, type, next(arrays), next(arrays) if has_nulls else None, strings)
            # Later steps take time for each string, and plain pages reach beyond the batch.
            columns[name] = compacted(column) if strings is not None and len(strings) > 2 * self.rows else column
        return Batch(gpu, self.rows, columns)


def feed(
    files: Iterable[tuple[ParquetFile, range, Request]],
    gpu: CudaBackend,
    threads: int,
    readers: int,
    ring_bytes: int,
) -> Iterator[Batch]:
    """The rows of each file's span. `readers` row groups are open at once. Without `threads`, nothing is ahead."""
    with ThreadPoolExecutor(max(threads, 1), "coltile-read") as pool:
        feeder = _Feeder(gpu, pool if threads > 1 else None, ring_bytes)
        streams = (
            feeder.stream(file, run, request) for file, span, request in files for run in _runs(file, span, request)
        )
        with closing(abreast(streams, readers if threads else 0)) as sent_batches:
            yield from map(lambda sent_batch: sent_batch.expanded(gpu), sent_batches)


def _runs(file: ParquetFile, span: range, request: Request) -> Iterator[range]:
    """A span cut at its row groups. pyarrow's batches can join several."""
    start, starts = span.start, file.group_starts
    for group in file.groups_in(span)[1:]:
        if request.paged or min(starts[group + 1], span.stop) - start > request.batch_rows:
            yield range(start, starts[group])
            start = starts[group]
    if start < span.stop:
        yield range(start, span.stop)


class _Feeder:
    def __init__(self, gpu: CudaBackend, pool: ThreadPoolExecutor | None, ring_bytes: int) -> None:
        self._gpu, self._pool, self._ring_bytes = gpu, pool, ring_bytes
        self._copy_stream = gpu.copy_stream()
        self._senders = threading.Semaphore(SENDERS)

    def stream(
        self, file: ParquetFile, span: range, request: Request
    ) -> Generator[tuple[SentBatch, bool], None, None]:
        """Each batch, and whether it is the last. That one comes when the file has been closed."""
        own = replace(request, backend=backend_for("cpu"), memo=request.memo.copy())
        last, rows_left = [], len(span)
        with closing(scan(file, span, own, partial(self._send, file, request))) as sent_batches:
            for sent_batch in sent_batches:
                request.memo.update(own.memo)
                rows_left -= sent_batch.rows
                if rows_left:
                    yield sent_batch, False
                else:
                    last.append(sent_batch)
        yield last.pop(), True

    def _pack(self, paged: Sequence[ColumnChunks], rows: range) -> list[PackedChunks]:
        if self._pool is None:
            return [packed_chunks(chunks, rows) for chunks in paged]
        futures = [self._pool.submit(packed_chunks, chunks, rows) for chunks in paged]
        # An error closes the file, which no thread may still be reading.
        wait(futures)
        return [future.result() for future in futures]

    def _send(self, file: ParquetFile, request: Request, batch: PageBatch) -> SentBatch:
        packed = self._pack(batch.paged, batch.rows)
        with self._senders:
            self._gpu.stage_within(self._ring_bytes)
            return SentBatch.sent(
                batch.decoded, packed, request.types, self._gpu, self._copy_stream, file.source.location
            )
