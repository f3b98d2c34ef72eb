"""The source that reads Parquet files."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self, TypeVar

import pyarrow as pa

from coltile.columns.batch import Batch
from coltile.columns.streams import TextSize, slices
from coltile.devices import forms
from coltile.devices.cuda import CudaBackend
from coltile.errors import ColtileError
from coltile.io.filesystem import for_each_file
from coltile.io.filesystem.ranges import fetched_ahead
from coltile.io.parquet.file import ParquetFile
from coltile.io.parquet.footers import ColumnSize
from coltile.io.parquet.metadata import TableMetadata
from coltile.io.parquet.scanner import PageBatch, Request, fold, scan
from coltile.io.parquet.statistics import JOINT_READ_BYTES, PAGE_BYTES, WHOLE_CHUNK_BYTES, obstacle
from coltile.limits import MAX_ROWS, check_limit
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, in_transfer, live_columns, live_text, width
from coltile.plan.sources import Context, Origin, spans_within
from coltile.types.bins import FeatureBins
from coltile.types.schema import require_flat
from coltile.types.text import plural

if TYPE_CHECKING:
    from coltile.io.parquet.pages.chunks import PagedColumn

T = TypeVar("T")
_SMALL_TABLE_VALUES = 1 << 24
"""pyarrow reads this many in far less time than the page reader's kernels take to compile."""
_FIRST_ROWS = 128
_LEAST_DECODED_BYTES = 5
"""Parquet decodes small integers as four bytes, and a mask goes with them."""
_LEVEL_BYTES = 2
_SHARE_OF_LATER_FILES = 4
_BATCHES_AT_ONCE = 2
"""Where all pages are held whole. No rows are made of them, so a row takes under half of what is planned."""
_TEXT_GROWTH = 4
"""Strings go to a buffer that doubles, and the allocator keeps the sizes that it outgrew."""
_TEXT_COPIES = 2
"""Strings have offsets of eight bytes, where a page has lengths of four."""


def _avoids_kernels(is_little_work: bool) -> bool:
    return {"plain": True, "compiled": False}.get(os.environ.get(forms.SETTING, "auto"), is_little_work)


@dataclass(frozen=True, kw_only=True)
class ParquetSource(Origin):
    reads_files = True
    chunks: Sequence[ParquetFile]
    types: Mapping[str, pa.DataType]
    sizes: Mapping[str, ColumnSize]
    footer_bytes: int
    problems: Mapping[str, ColtileError]
    is_small: bool
    """Whether all columns go through pyarrow, which needs no kernel."""
    bins: Mapping[str, FeatureBins] = field(default_factory=dict)
    """Of the paged columns that it gives as codes."""

    @classmethod
    def of(cls, metadata: TableMetadata) -> Self:
        starts = tuple(accumulate((sum(file.group_rows) for file in metadata.files), initial=0))
        check_limit("rows", starts[-1], MAX_ROWS)
        has_few_values = starts[-1] * len(metadata.types) < _SMALL_TABLE_VALUES
        # Only the page reader keeps such text within the budget.
        may_hide_text = any(size.may_hide_text for size in metadata.sizes.values())
        return cls(
            names=tuple(metadata.types),
            chunks=metadata.files,
            starts=starts,
            types=metadata.types,
            sizes=metadata.sizes,
            footer_bytes=metadata.footer_bytes,
            problems=metadata.problems,
            is_small=_avoids_kernels(has_few_values and not may_hide_text),
        )

    def fingerprint(self) -> object:
        """The same for two readings of unchanged local files. Without a digest, a stamp may be too coarse."""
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
        spans = spans_within(piece.starts, span).values()
        # A look at the first rows of a large table is immediate too.
        is_small = self.is_small or (not self.bins and span.stop <= _FIRST_ROWS and _avoids_kernels(True))
        decodes = is_small or bool(self.obstacles)
        files = [file.only(self.names, rows, decodes) for file, rows in zip(piece.chunks, spans, strict=True)]
        return replace(piece, chunks=files, is_small=is_small)

    @cached_property
    def obstacles(self) -> dict[str, str]:
        """Why columns go through pyarrow."""
        stored = (name for name in self.names if self.sizes[name].forms)
        if self.is_small:
            return dict.fromkeys(stored, "a small table")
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
            Buffer("decoding", "compressed pages", "host", min(sum(whole.values()), JOINT_READ_BYTES)),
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
        from coltile.io.parquet.pages.chunks import paged_columns

        return paged_columns(self.types, self.paged, self.bins)

    def _request(self, context: Context) -> Request:
        return Request(
            self.types, self._paged_columns, context.backend, context.batch_rows, context.ahead_bytes, context.memo
        )

    def read(self, index: int, span: range, context: Context) -> Iterable[Batch]:
        """Rows without columns, for which no file is opened. `read_each` reads any others."""
        return slices(Batch(context.backend, span.stop, {}), span, context.batch_rows)

    def read_each(self, spans: Mapping[int, range], context: Context) -> Iterator[Iterable[Batch]]:
        if not self.names:
            return super().read_each(spans, context)
        if isinstance(context.backend, CudaBackend):
            return iter([self._fed(spans, context, context.backend)] if spans else [])
        make: Callable[[PageBatch], Batch] = attrgetter("decoded")
        if self.paged:
            # The page reader imports Numba.
            from coltile.io.parquet.pages.making import Maker

            make = Maker(self._paged_columns, len(self.types), self.bins)
        return (scan(*arguments, make) for arguments in self._files(spans, context))

    def _fed(self, spans: Mapping[int, range], context: Context, gpu: CudaBackend) -> Iterator[Batch]:
        # The page reader imports Numba.
        from coltile.io.parquet.pages.feeding import feed

        files = [self.chunks[index] for index in spans]
        longest_group = max(max(file.group_rows, default=0) for file in files)
        rows = min(context.batch_rows, longest_group) if self.paged else context.batch_rows
        cost = self.cost()
        buffers = [*(each for each in cost.declared if each.place == "host"), *cost.gpu_only]
        reader_bytes = max(sum(buffer.size(rows, 0) for buffer in buffers), 1)
        # The cost has the first reader. Further ones share the memory with what all of them fetch.
        fetched_bytes, threads = context.ahead_bytes // 2 if self.fetched else 0, context.feeding.threads
        readers = min(1 + (context.ahead_bytes - fetched_bytes) // reader_bytes, max(threads, 1))
        if not all(file.source.location.local or file.source.location.concurrent for file in files):
            readers = 1
        requests = (
            (file, span, replace(request, ahead_bytes=request.ahead_bytes // readers))
            for file, span, request in self._files(spans, replace(context, ahead_bytes=fetched_bytes))
        )
        return feed(requests, gpu, threads, readers, context.feeding.ring_bytes)

    def fold_pages(self, span: range, context: Context, consume: Callable[[Iterator[PageBatch]], T]) -> T:
        """Give `consume` the rows of `scan` without their numbers, as `scanner.fold` does."""

        def pulsed(batch: PageBatch) -> PageBatch:
            context.pulse()
            return batch

        if all(name in self.paged and self.sizes[name].chunk_bytes <= WHOLE_CHUNK_BYTES for name in self.names):
            context = replace(context, batch_rows=_BATCHES_AT_ONCE * context.batch_rows)
        return fold(
            lambda: self._files(spans_within(self.starts, span), context),
            lambda batches: consume(map(pulsed, batches)),
        )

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
