"""Stream the rows of one Parquet file: from its pages where that is possible, and else through pyarrow."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from coltile.io.parquet.decoding import Request, decode_file
from coltile.io.parquet.paths import IrregularError
from coltile.io.parquet.survey import ParquetFile
from coltile.ops.binning import Binner
from coltile.table.batch import Batch

if TYPE_CHECKING:
    from coltile.io.parquet.stretches import Stretch

_DECODING_COPIES = 4
"""pyarrow takes more memory for a row than was planned for the page reader."""


def read_stretches(file: ParquetFile, span: range, request: Request) -> Iterator["Stretch"]:
    # The page reader imports Numba.
    from coltile.io.parquet.stretches import stretches

    return stretches(file, span, request)


def after_pages(request: Request) -> Request:
    """What to ask of pyarrow where it takes over from the page reader."""
    return replace(request, batch_rows=max(request.batch_rows // _DECODING_COPIES, 1))


def read_file(file: ParquetFile, span: range, request: Request, binner: Binner) -> Iterator[Batch]:
    """The rows in `span`, on the CPU. The columns that `binner` has bins for, which are paged, come as codes."""
    if not request.paged:
        yield from decode_file(file, span, request)
        return
    row = span.start
    try:
        for stretch in read_stretches(file, span, request):
            yield _made(stretch, binner)
            row += len(stretch.rows)
            del stretch
        return
    except IrregularError:
        request = after_pages(request)
    rest = decode_file(file, range(row, span.stop), request)
    yield from map(lambda batch: batch.adding(binner(batch.columns(binner.bins)), binner.bins), rest)


def _made(stretch: "Stretch", binner: Binner) -> Batch:
    rows = stretch.rows
    # This file may lack a column that others have pages of.
    columns = binner.some(stretch.others.columns([name for name in stretch.others.entries if name in binner.bins]))
    for band in stretch.bands:
        if binned := {name: None for name in band.names if name in binner.bins}:
            columns |= band.codes(rows, binned, binner)
        if raw := [name for name in band.names if name not in binned]:
            columns |= band.columns(rows, raw)
        band.release(rows.stop)
    return stretch.others.adding(columns, binner.bins)
