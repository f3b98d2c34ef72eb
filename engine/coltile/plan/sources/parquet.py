"""The source that reads Parquet files."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from coltile.columns.batch import Batch
from coltile.columns.streams import slices
from coltile.devices.cuda import CudaBackend
from coltile.errors import ColtileError
from coltile.io.filesystem.files import for_each_file
from coltile.io.filesystem.ranges import fetched_ahead
from coltile.io.parquet.decoding import Request, decode_file
from coltile.io.parquet.file import ParquetFile
from coltile.io.parquet.opening import PAGE_BYTES
from coltile.io.parquet.paths import BAND_BYTES, WHOLE_CHUNK_BYTES, obstacle
from coltile.io.parquet.reading import read_file, read_stretches
from coltile.io.parquet.sizes import ColumnSize
from coltile.io.parquet.survey import Survey
from coltile.limits import MAX_ROWS, check_limit
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, in_transfer, live_columns, live_text, width
from coltile.plan.sources.source import Context, Origin
from coltile.types.bins import FeatureBins
from coltile.types.schema import require_flat
from coltile.types.text import plural
from coltile.types.text_size import TextSize

if TYPE_CHECKING:
    from coltile.io.parquet.pages.entries import PagedColumn
    from coltile.io.parquet.pages.stretches import Stretch

_LEAST_DECODED_BYTES = 5
"""Parquet decodes small integers as four bytes, and a mask goes with them."""
_LEVEL_BYTES = 2
_SHARE_OF_LATER_FILES = 4
_BATCHES_IN_A_STRETCH = 2
"""Where all pages are held whole. No rows are made of them, so a row takes under half of what is planned."""
_TEXT_GROWTH = 4
"""Strings go to a buffer that doubles, and the allocator keeps the sizes that it outgrew."""
_TEXT_COPIES = 2
"""Labels have offsets of eight bytes, where a page has lengths of four."""


@dataclass(frozen=True, kw_only=True)
class ParquetSource(Origin):
    reads_files = True
    chunks: Sequence[ParquetFile]
    types: Mapping[str, pa.DataType]
    sizes: Mapping[str, ColumnSize]
    footer_bytes: int
    problems: Mapping[str, ColtileError]
    bins: Mapping[str, FeatureBins] = field(default_factory=dict)
    """Of the paged columns that it gives as codes."""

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

    def fingerprint(self) -> object:
        """The same for two surveys of unchanged local files. Without a digest, a stamp may be too coarse."""
        return [
            (found.location.path, found.size, found.stamp, found.touched, found.digest or found.listing, keys)
            for found, keys in ((file.source, file.keys) for file in self.chunks)
        ]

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

    def cut(self, span: range, inputs: list[Any]) -> Self:
        piece = super().cut(span, inputs)
        spans = piece.spans_within(span).values()
        return replace(
            piece,
            chunks=[
                file.only(self.names, rows, bool(self.obstacles))
                for file, rows in zip(piece.chunks, spans, strict=True)
            ],
        )

    @cached_property
    def obstacles(self) -> dict[str, str]:
        """Why columns go through pyarrow."""
        stored = (name for name in self.names if self.sizes[name].forms)
        return {name: why for name in stored if (why := obstacle(self.sizes[name].forms, self.types[name]))}

    @cached_property
    def paged(self) -> dict[str, int]:
        """The columns for the page reader, with the text in a row of each."""
        sizes = self.sizes.items()
        return {name: size.stored.row_bytes for name, size in sizes if size.forms and name not in self.obstacles}

    def _texts(self) -> dict[str, TextSize]:
        texts = {name: size.stored if name in self.paged else size.spelled for name, size in self.sizes.items()}
        return {name: text for name, text in texts.items() if text.total_bytes}

    @property
    def text_bytes(self) -> int:
        return _TEXT_COPIES * sum(text.total_bytes for text in self._texts().values())

    def cost(self) -> Cost:
        sizes, widths = self.sizes, {name: width(type) for name, type in self.types.items()}
        texts = {name: text.row_bytes + WORD_BYTES for name, text in self._texts().items()}
        # A small chunk of numbers is held once, decompressed, and its rows are made straight from that.
        whole = {
            name: sizes[name].chunk_bytes for name in self.paged if sizes[name].chunk_bytes <= WHOLE_CHUNK_BYTES
        }
        held_bytes = sum(
            whole[name] + whole[name] // 4 if name in whole and name not in texts else size.open_bytes
            for name, size in sizes.items()
        )
        decoded_bytes = sum(
            max(widths[name], _LEAST_DECODED_BYTES) + _LEVEL_BYTES for name in widths.keys() - whole.keys()
        )
        dictionary_bytes = sum(min(sizes[name].chunk_bytes, PAGE_BYTES) for name in self.paged)
        growing_bytes = _TEXT_GROWTH * sum(texts[name] for name in texts.keys() - whole.keys())
        return self.numbering_cost() + Cost.of(
            Buffer("decoding", "a footer", "host", self.footer_bytes),
            Buffer("decoding", "compressed pages", "host", min(sum(whole.values()), BAND_BYTES)),
            Buffer("decoding", "pages and dictionaries", "host", held_bytes),
            Buffer("decoding", "decoded values and null levels", "host", row_bytes=decoded_bytes),
            Buffer("decoding", "the reader's text", "host", row_bytes=growing_bytes),
            live_columns("columns as read", sum(widths.values())),
            live_text(sum(texts.values())),
            gpu_only=in_transfer("packed pages", dictionary_bytes, sum(widths.values())),
        )

    def binning(self, bins: Mapping[str, FeatureBins]) -> tuple[Self, Collection[str]]:
        taken = {name: feature for name, feature in bins.items() if name in self.paged}
        return replace(self, bins={**self.bins, **taken}), taken

    @cached_property
    def _paged_columns(self) -> dict[str, "PagedColumn"]:
        if not self.paged:
            return {}
        # The page reader imports Numba.
        from coltile.io.parquet.pages.stretches import paged_columns

        return paged_columns(self.types, self.paged, self.bins)

    def _request(self, context: Context) -> Request:
        return Request(
            self.types, self._paged_columns, context.backend, context.batch_rows, context.ahead_bytes, context.memo
        )

    def read(self, index: int, span: range, context: Context) -> Iterable[Batch]:
        if not self.names:
            return slices(Batch(context.backend, span.stop, {}), span, context.batch_rows)
        return chain.from_iterable(self.read_each({index: span}, context))

    def read_each(self, spans: Mapping[int, range], context: Context) -> Iterator[Iterable[Batch]]:
        if not self.names:
            return super().read_each(spans, context)
        if isinstance(context.backend, CudaBackend):
            return iter([self._fed(spans, context, context.backend)] if spans else [])
        if not self.paged:
            return (decode_file(*arguments) for arguments in self._files(spans, context))
        from coltile.io.parquet.pages.making import Maker

        maker = Maker(self._paged_columns, len(self.types), self.bins)
        return (read_file(*arguments, maker) for arguments in self._files(spans, context))

    def _fed(self, spans: Mapping[int, range], context: Context, gpu: CudaBackend) -> Iterator[Batch]:
        # The page reader imports Numba.
        from coltile.io.parquet.pages.feeding import feed

        files = [self.chunks[index] for index in spans]
        longest_group = max(max(file.group_rows, default=0) for file in files)
        rows = min(context.batch_rows, longest_group) if self.paged else context.batch_rows
        cost = self.cost()
        buffers = [*(each for each in cost.declared if each.place == "host"), *cost.gpu_only]
        reader_bytes = max(sum(buffer.size(rows, 0) for buffer in buffers), 1)
        # The cost has the first reader. Further ones share the room with what all of them fetch.
        fetched_bytes, threads = context.ahead_bytes // 2 if self.fetched else 0, context.feeding.threads
        readers = min(1 + (context.ahead_bytes - fetched_bytes) // reader_bytes, max(threads, 1))
        if not all(file.source.location.local or file.source.location.concurrent for file in files):
            readers = 1
        requests = (
            (file, span, replace(request, ahead_bytes=request.ahead_bytes // readers))
            for file, span, request in self._files(spans, replace(context, ahead_bytes=fetched_bytes))
        )
        return feed(requests, gpu, threads, readers, context.feeding.ring_bytes)

    def stretches(self, span: range, context: Context) -> Iterator["Stretch"]:
        """The rows of `scan` without their numbers, as `io.parquet.stretches` gives them."""
        if all(name in self.paged and self.sizes[name].chunk_bytes <= WHOLE_CHUNK_BYTES for name in self.names):
            context = replace(context, batch_rows=_BATCHES_IN_A_STRETCH * context.batch_rows)
        for arguments in self._files(self.spans_within(span), context):
            for stretch in read_stretches(*arguments):
                context.pulse()
                yield stretch
                del stretch

    def _files(self, spans: Mapping[int, range], context: Context) -> Iterator[tuple[ParquetFile, range, Request]]:
        files, request = [self.chunks[index] for index in spans], self._request(context)
        if len(files) < 2 or not all(file.source.location.concurrent for file in files):
            yield from ((file, span, request) for file, span in zip(files, spans.values(), strict=True))
            return
        later_bytes = context.ahead_bytes // _SHARE_OF_LATER_FILES
        request = replace(request, ahead_bytes=context.ahead_bytes - later_bytes)
        with closing(fetched_ahead([file.source for file in files], later_bytes)) as fetched:
            for file, span, source in zip(files, spans.values(), fetched, strict=True):
                yield replace(file, source=source), span, request
