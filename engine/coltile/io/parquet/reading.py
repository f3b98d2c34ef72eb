"""Stream the rows of one Parquet file: from its pages where that is possible, and else through pyarrow."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from coltile.columns.batch import Batch
from coltile.io.parquet.decoding import Request, decode_file
from coltile.io.parquet.file import ParquetFile
from coltile.io.parquet.paths import IrregularError

if TYPE_CHECKING:
    from coltile.io.parquet.pages.making import Maker
    from coltile.io.parquet.pages.stretches import Stretch

_DECODING_COPIES = 4
"""pyarrow takes more memory for a row than was planned for the page reader."""


def read_stretches(file: ParquetFile, span: range, request: Request) -> Iterator["Stretch"]:
    # The page reader imports Numba.
    from coltile.io.parquet.pages.stretches import stretches

    return stretches(file, span, request)


def after_pages(request: Request) -> Request:
    """What to ask of pyarrow where it takes over from the page reader."""
    request.spare_room.clear()
    return replace(request, batch_rows=max(request.batch_rows // _DECODING_COPIES, 1))


def read_file(file: ParquetFile, span: range, request: Request, maker: "Maker") -> Iterator[Batch]:
    """The rows in `span`, on the CPU, where some columns are paged."""
    row = span.start
    try:
        for stretch in read_stretches(file, span, request):
            yield maker(stretch)
            row += len(stretch.rows)
            del stretch
        return
    except IrregularError:
        request = after_pages(request)
    yield from map(maker.binned, decode_file(file, range(row, span.stop), request))
