"""The source that reads Parquet files."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import pyarrow as pa

from coltile.errors import ColtileError
from coltile.io.files import for_each_file
from coltile.io.parquet.reading import read_file
from coltile.io.parquet.sizes import ColumnSize
from coltile.io.parquet.survey import ParquetFile, Survey
from coltile.io.ranges import fetched_ahead
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, live_columns, live_text, width
from coltile.plan.sources.source import Context, Origin
from coltile.present.text import plural
from coltile.table.batch import Batch
from coltile.table.streams import slices
from coltile.types.limits import MAX_ROWS, check_limit
from coltile.types.schema import require_flat

_LEAST_DECODED_BYTES = 5
"""Parquet decodes small integers as four bytes, and a mask goes with them."""
_LEVEL_BYTES = 2
_SHARE_OF_LATER_FILES = 4
_TEXT_GROWTH = 4
"""Strings go to a buffer that doubles, and the allocator keeps the sizes that it outgrew."""


@dataclass(frozen=True, kw_only=True)
class ParquetSource(Origin):
    chunks: Sequence[ParquetFile]
    types: Mapping[str, pa.DataType]
    sizes: Mapping[str, ColumnSize]
    footer_bytes: int
    problems: Mapping[str, ColtileError]

    @classmethod
    def of(cls, survey: Survey) -> Self:
        starts = tuple(accumulate((sum(file.group_rows) for file in survey.files), initial=0))
        check_limit("rows", starts[-1], MAX_ROWS)
        return cls(
            names=tuple(survey.types),
            chunks=survey.files,
            starts=starts,
            types=survey.types,
            sizes=survey.sizes,
            footer_bytes=survey.footer_bytes,
            problems=survey.problems,
        )

    def describe(self) -> str:
        return plural(len(self.chunks), "Parquet file")

    @property
    def fetched(self) -> bool:
        return not all(file.source.location.local for file in self.chunks)

    def check_fresh(self) -> None:
        for_each_file(lambda file: file.source.check_unchanged(), self.chunks, self.chunks[0].source.location.local)

    def boundaries(self) -> Sequence[int]:
        return list(accumulate((rows for file in self.chunks for rows in file.group_rows), initial=self.starts[0]))

    def narrow(self, names: Collection[str]) -> Self:
        source = super().narrow(names)
        for name in source.names:
            if name in self.problems:
                raise type(self.problems[name])(*self.problems[name].args)
            require_flat(name, self.types[name])
        types, sizes = ({name: table[name] for name in source.names} for table in (self.types, self.sizes))
        return replace(source, types=types, sizes=sizes, problems={})

    def cost(self) -> Cost:
        widths = [width(type) for type in self.types.values()]
        text_bytes = sum(size.label_bytes + WORD_BYTES for size in self.sizes.values() if size.label_bytes)
        decoded_bytes = sum(max(bytes, _LEAST_DECODED_BYTES) + _LEVEL_BYTES for bytes in widths)
        return self.numbering_cost() + Cost.of(
            Buffer("decoding", "a footer", "host", self.footer_bytes),
            Buffer("decoding", "pages and dictionaries", "host", sum(s.open_bytes for s in self.sizes.values())),
            Buffer("decoding", "decoded values and null levels", "host", row_bytes=decoded_bytes),
            Buffer("decoding", "the reader's text", "host", row_bytes=_TEXT_GROWTH * text_bytes),
            live_columns("columns as read", sum(widths)),
            live_text(text_bytes),
        )

    def read(self, index: int, span: range, context: Context) -> Iterable[Batch]:
        if not self.names:
            return slices(Batch(context.backend, span.stop, {}), span, context.batch_rows)
        return read_file(
            self.chunks[index], span, self.types, context.backend, context.batch_rows, context.ahead_bytes
        )

    def read_each(self, spans: Mapping[int, range], context: Context) -> Iterator[Iterable[Batch]]:
        sources = [self.chunks[index].source for index in spans]
        if len(sources) < 2 or not self.names or not all(source.location.concurrent for source in sources):
            yield from super().read_each(spans, context)
            return
        later_bytes = context.ahead_bytes // _SHARE_OF_LATER_FILES
        context = replace(context, ahead_bytes=context.ahead_bytes - later_bytes)
        with closing(fetched_ahead(sources, later_bytes)) as fetched:
            for (index, span), source in zip(spans.items(), fetched, strict=True):
                yield replace(self, chunks=[replace(self.chunks[index], source=source)]).read(0, span, context)
