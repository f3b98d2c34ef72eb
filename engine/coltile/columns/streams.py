"""Cut streams of batches to a span or to a size, and tell how much text a batch may hold."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise, repeat, starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from coltile.columns.arrow import has_plain_text, spelled_bytes
from coltile.columns.batch import Batch
from coltile.columns.concat import concat

_SPELLED_BYTES = 1 << 23

_FEW_ROWS = 1024


def slices(batch: Batch, span: range, batch_rows: int) -> Iterator[Batch]:
    """Views of the batch's rows that lie in `span`, at most `batch_rows` at a time."""
    stop = min(span.stop, batch.rows)
    for start in range(max(span.start, 0), stop, batch_rows):
        yield batch.slice(start, min(start + batch_rows, stop))


def spelled_slices(batch: Batch, text_bytes: int = _SPELLED_BYTES) -> Iterator[Batch]:
    """Views of about that much text in Arrow, which has a copy of a string for each row."""
    cuts = []
    with batch.backend.activate():
        sizes = list(map(spelled_bytes, filter(has_plain_text, batch.physical())))
        if sum(int(each.sum()) for each in sizes) > text_bytes:
            ends = np.cumsum(batch.backend.download(sum(sizes[1:], sizes[0])))
            cuts = (np.flatnonzero(np.diff(ends // text_bytes)) + 1).tolist()
    return starmap(batch.slice, pairwise([0, *cuts, batch.rows] if batch.rows else []))


def _plain_labels(batch: Batch) -> list[pa.Array]:
    return [column.labels for column in batch.physical() if has_plain_text(column)]


def _text_bytes(batch: Batch) -> int:
    return sum(labels.nbytes for labels in _plain_labels(batch))


def parts_of(batches: Iterable[Batch], rows: int, spare_rows: int, text_bytes: int, leeway: int) -> Iterator[Batch]:
    """As `rebatch`, without unused labels, and shorter wherever they would have more than about that much text.

    Pieces each copy the labels that they share, so a batch whose labels repeat may have `leeway` times as much.
    """

    def pieces(batch: Batch) -> Iterable[Batch]:
        repeats = all(2 * len(labels) <= batch.rows for labels in _plain_labels(batch))
        is_long = _text_bytes(batch) > text_bytes * (leeway if repeats else 1)
        return map(Batch.compacted, spelled_slices(batch, text_bytes) if is_long else [batch])

    return recut(chain.from_iterable(map(pieces, batches)), repeat(rows), spare_rows, text_bytes)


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


def recut(
    batches: Iterable[Batch], sizes: Iterator[int], spare_rows: int = 0, text_bytes: int = 0
) -> Iterator[Batch]:
    """The same rows in batches of the given sizes, of which there must be enough. The last may fall short.

    So may any other by up to `spare_rows`, to end where a given batch does, or by more to keep within `text_bytes`.
    """
    pending: list[Batch] = []
    wanted = held_bytes = 0

    def flush() -> Batch:
        with pending[0].backend.activate():
            joined = pending[0] if len(pending) == 1 else concat(pending)
        pending.clear()
        return joined

    for batch in batches:
        start, row_bytes = 0, _text_bytes(batch) // max(batch.rows, 1) if text_bytes else 0
        if pending and held_bytes + row_bytes * min(batch.rows, wanted) > text_bytes:
            wanted = held_bytes = 0
            yield flush()
        if pending and batch.rows < wanted:
            pending[-1] = pending[-1].detached()
        while start < batch.rows:
            wanted = wanted or next(sizes)
            pending.append(batch.slice(start, start + wanted))
            start, wanted = start + pending[-1].rows, wanted - pending[-1].rows
            held_bytes += row_bytes * pending[-1].rows
            if wanted <= spare_rows:
                wanted = held_bytes = 0
                yield flush()
        del batch
    if pending:
        yield flush()


class TextSize(NamedTuple):
    total_bytes: int = 0
    widest_bytes: int = 0
    """For a row, in the piece where that is the most."""
    widest_long_bytes: int = 0
    """The same among the pieces of more than a few rows."""
    short_bytes: int = 0
    """All of the other pieces."""
    rows: int = 0

    @classmethod
    def of(cls, size: int, rows: int) -> "TextSize":
        """Of one row group, part or partition."""
        width = size // max(rows, 1) + 1
        return cls(size, width, 0, size, rows) if rows < _FEW_ROWS else cls(size, width, width, 0, rows)

    def joined(self, other: "TextSize") -> "TextSize":
        return TextSize(
            self.total_bytes + other.total_bytes,
            max(self.widest_bytes, other.widest_bytes),
            max(self.widest_long_bytes, other.widest_long_bytes),
            self.short_bytes + other.short_bytes,
            self.rows + other.rows,
        )

    @property
    def row_bytes(self) -> int:
        """What to plan for a row. A long string in a short piece does not make all batches long."""
        spread_bytes = self.short_bytes // max(min(self.rows, _FEW_ROWS), 1)
        return min(self.widest_bytes, self.widest_long_bytes + spread_bytes + 1)


def planned_text_bytes(pieces: Iterable[tuple[int, Mapping[str, int]]]) -> dict[str, int]:
    """Each column's `row_bytes`, from the rows of some pieces and the bytes in a row of their columns."""
    sizes: dict[str, TextSize] = {}
    for rows, widths in pieces:
        for name, width in widths.items():
            sizes[name] = sizes.get(name, TextSize()).joined(TextSize.of(rows * width, rows))
    return {name: size.row_bytes for name, size in sizes.items()}
