"""Feed a GPU from Parquet: host threads read, decompress and send row groups ahead of the task that expands them.

Several row groups are read at once, each one batch ahead, and so are the bands of each.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from functools import partial

from coltile.columns.batch import Batch
from coltile.devices import backend_for
from coltile.devices.cuda import CudaBackend
from coltile.devices.cuda.staging import SENDERS
from coltile.io.filesystem.prefetch import abreast
from coltile.io.parquet.decoding import Request, decode_file
from coltile.io.parquet.file import ParquetFile
from coltile.io.parquet.pages.band import Band
from coltile.io.parquet.pages.packing import PackedBand, Shipment, packed_band
from coltile.io.parquet.pages.stretches import stretches
from coltile.io.parquet.paths import IrregularError
from coltile.io.parquet.reading import after_pages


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
        with closing(abreast(streams, readers if threads else 0)) as shipments:
            yield from map(lambda shipment: shipment.expanded(gpu), shipments)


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
        self._senders = threading.Semaphore(SENDERS)

    def stream(
        self, file: ParquetFile, span: range, request: Request
    ) -> Generator[tuple[Shipment, bool], None, None]:
        """Each shipment, and whether it is the last. That one comes when the file has been closed."""
        own = replace(request, backend=backend_for("cpu"), memo=request.memo.copy())
        last, rows_left = [], len(span)
        with closing(self._shipments(file, span, own)) as shipments:
            for shipment in shipments:
                request.memo.update(own.memo)
                rows_left -= shipment.rows
                if rows_left:
                    yield shipment, False
                else:
                    last.append(shipment)
        yield last.pop(), True

    def _shipments(self, file: ParquetFile, span: range, request: Request) -> Generator[Shipment, None, None]:
        row = span.start
        if request.paged:
            try:
                for rows, bands, others in stretches(file, span, request):
                    pack = partial(packed_band, rows=rows)
                    yield self._send(others, self._each(pack, bands), file, request)
                    row += len(rows)
                    del others
                return
            except IrregularError:
                request = after_pages(request)
        rest = decode_file(file, range(row, span.stop), request)
        yield from map(lambda batch: self._send(batch, (), file, request), rest)

    def _each(self, pack: Callable[[Band], PackedBand], bands: Sequence[Band]) -> list[PackedBand]:
        if self._pool is None:
            return list(map(pack, bands))
        futures = [self._pool.submit(pack, band) for band in bands]
        # An error closes the file, which no band may still be reading.
        wait(futures)
        return [future.result() for future in futures]

    def _send(self, ready: Batch, bands: Sequence[PackedBand], file: ParquetFile, request: Request) -> Shipment:
        with self._senders:
            self._gpu.stage_within(self._ring_bytes)
            return Shipment.sent(ready, bands, request.types, self._gpu, file.source.location)
