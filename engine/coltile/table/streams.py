"""Cut streams of batches to a span or to a size."""

from collections.abc import Iterable, Iterator
from itertools import repeat

from coltile.columns.arrow import spelled_bytes
from coltile.table.batch import Batch
from coltile.table.concat import concat
from tileplan import ceil_div

_SPELLED_BYTES = 1 << 23


def slices(batch: Batch, span: range, batch_rows: int) -> Iterator[Batch]:
    """Views of the batch's rows that lie in `span`, at most `batch_rows` at a time."""
    stop = min(span.stop, batch.rows)
    for start in range(max(span.start, 0), stop, batch_rows):
        yield batch.slice(start, min(start + batch_rows, stop))


def spelled_slices(batch: Batch) -> Iterator[Batch]:
    """Views that stay small in Arrow, which has a copy of a string for each row."""
    with batch.backend.activate():
        pieces = ceil_div(sum(map(spelled_bytes, batch.physical())), _SPELLED_BYTES)
    return slices(batch, range(batch.rows), max(ceil_div(batch.rows, max(pieces, 1)), 1))


def clip(batches: Iterable[Batch], first_row: int, span: range) -> Iterator[Batch]:
    """The rows in `span` of a stream that begins at `first_row`. Reading stops at the end of the span."""
    for batch in batches:
        start, first_row = first_row, first_row + batch.rows
        if batch.rows and first_row > span.start:
            yield batch.slice(span.start - start, span.stop - start)
        del batch
        if first_row >= span.stop:
            return


def rebatch(batches: Iterable[Batch], rows: int, spare_rows: int = 0) -> Iterator[Batch]:
    """The same rows in batches of `rows`, but for the last."""
    return recut(batches, repeat(rows), spare_rows)


def recut(batches: Iterable[Batch], sizes: Iterator[int], spare_rows: int = 0) -> Iterator[Batch]:
    """The same rows in batches of the given sizes, of which there must be enough. The last may fall short.

    So may any other by up to `spare_rows`, to end where a given batch does.
    """
    pending: list[Batch] = []
    wanted = 0

    def flush() -> Batch:
        with pending[0].backend.activate():
            joined = pending[0] if len(pending) == 1 else concat(pending)
        pending.clear()
        return joined

    for batch in batches:
        start = 0
        if pending and batch.rows < wanted:
            pending[-1] = pending[-1].detached()
        while start < batch.rows:
            wanted = wanted or next(sizes)
            pending.append(batch.slice(start, start + wanted))
            start, wanted = start + pending[-1].rows, wanted - pending[-1].rows
            if wanted <= spare_rows:
                wanted = 0
                yield flush()
        del batch
    if pending:
        yield flush()
