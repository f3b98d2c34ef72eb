"""The source that reads a saved store."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate
from typing import Self

from coltile.columns.batch import Batch
from coltile.columns.streams import TextSize, slices
from coltile.devices import Backend
from coltile.errors import DataError, Message, Remedy, SourceNotFoundError
from coltile.io.filesystem import Location, for_each_file, storage_errors
from coltile.io.filesystem.prefetch import in_advance
from coltile.io.store.manifest import Manifest, Part, newest_generation, read_manifest
from coltile.io.store.part import LoadedFile, PartFile, Portion, Stored, widened
from coltile.plan.cost import Buffer, Cost, live_columns, live_text, schema_width
from coltile.plan.sources import Context, Origin
from coltile.types.schema import Schema
from coltile.types.text import plural

_WIDENING_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class StoreSource(Origin):
    reads_files = True
    chunks: Sequence[Part]
    location: Location
    generation: int
    schema: Schema
    ids: Mapping[str, int]
    text_widths: Mapping[str, int]
    part_rows: int
    stored: TextSize
    """Of the parts' files, which hold their strings as they are."""
    part_bytes: int

    @classmethod
    def of(cls, location: Location, generation: int, manifest: Manifest) -> Self:
        names = manifest.schema.names
        sizes = [TextSize.of(sum(file.size for file in part.files), part.rows) for part in manifest.parts]
        stored = reduce(TextSize.joined, sizes, TextSize())
        return cls(
            names=names,
            chunks=manifest.parts,
            starts=tuple(accumulate((part.rows for part in manifest.parts), initial=0)),
            location=location,
            generation=generation,
            schema=manifest.schema,
            ids=manifest.ids,
            text_widths={name: min(size, stored.row_bytes) for name, size in manifest.text_widths.items()},
            stored=stored,
            part_bytes=max((size.total_bytes for size in sizes), default=0),
            part_rows=max((part.rows for part in manifest.parts), default=0),
        )

    def fingerprint(self) -> object:
        """The same for two openings of an unchanged store, whose files have random names."""
        return self.location.path, self.generation, [part.files[:1] for part in self.chunks[-1:]]

    def describe(self) -> str:
        return f"the store at {self.location}, in {plural(len(self.chunks), 'part')}"

    @property
    def fetched(self) -> bool:
        return not self.location.local

    def check_fresh(self) -> None:
        with storage_errors("read", self.location):
            if newest_generation(self.location.listing()) == self.generation and self._has_last_part():
                return
        if not self.lies_in(read_manifest(self.location)[1]):
            reopen = Remedy("reopen", wording="call open_store() again")
            what = "has been replaced or compacted, or an update has replaced or dropped a column"
            raise DataError(Message(f"the store at {self.location} {what}: ", reopen))

    def lies_in(self, manifest: Manifest) -> bool:
        """Whether a later manifest still has these rows and columns, as it has after any were added."""
        # A store that had no rows has no files to be known by.
        parts = manifest.parts[: len(self.chunks) or None]
        return (
            self.ids.items() <= manifest.ids.items()
            and len(parts) == len(self.chunks)
            and all(set(old.files) <= set(new.files) for old, new in zip(self.chunks, parts, strict=True))
        )

    def same_column(self, name: str, other: "StoreSource") -> bool:
        """Whether both read a column from the same files. Their random names tell that, wherever they lie."""
        if name not in self.ids or self.ids[name] != other.ids.get(name) or self.starts != other.starts:
            return False
        # Any change that keeps the rows and a column's id keeps its values too, so one part settles it.
        ours, theirs = (
            [file for part in each.chunks[-1:] for file in part.files if file.holds(self.ids[name])]
            for each in (self, other)
        )
        return ours == theirs if ours else (self.location, self.generation) == (other.location, other.generation)

    def _has_last_part(self) -> bool:
        """False for a store that was deleted and made again, whose manifest has the same number."""
        return bool(self.chunks and self.location.fs.exists((self.location / self.chunks[-1].files[-1].path).path))

    def narrow(self, names: Collection[str]) -> Self:
        source = super().narrow(names)
        return replace(
            source,
            schema=self.schema.select(source.names),
            ids={name: self.ids[name] for name in source.names},
            text_widths={name: self.text_widths[name] for name in source.names if name in self.text_widths},
        )

    @property
    def text_bytes(self) -> int:
        return self.stored.total_bytes

    @property
    def _part_text_bytes(self) -> int:
        """A short part can have more text in a row than `text_widths` says."""
        return min(self.part_rows * sum(self.text_widths.values()) + self.stored.short_bytes, self.part_bytes)

    def cost(self) -> Cost:
        column_bytes, text_bytes = schema_width(self.schema), sum(self.text_widths.values())
        # A column of a part is read whole.
        part_bytes = self.part_rows * column_bytes + (self._part_text_bytes if text_bytes else 0)
        widening_bytes = self.part_rows * _WIDENING_BYTES if self.names else 0
        return self.numbering_cost() + Cost.of(
            Buffer("decoding", "a part as stored", "host", part_bytes),
            Buffer("decoding", "that part widened", "device", part_bytes),
            Buffer("decoding", "what is left of the part before", "device", part_bytes // 2),
            Buffer("decoding", "temporaries of widening one column", "device", widening_bytes),
            live_columns("columns as read", column_bytes),
            live_text(text_bytes),
            gpu_only=[Buffer("decoding", "that part as uploaded", "device", self.part_rows * column_bytes)],
        )

    def read(self, index: int, span: range, context: Context) -> Iterable[Batch]:
        return slices(self.part(index, context.backend), span, context.batch_rows)

    def read_each(self, spans: Mapping[int, range], context: Context) -> Iterator[Iterable[Batch]]:
        threads = context.feeding.threads if context.backend.device != "cpu" and self.location.local else 0
        if not (self.names and (threads or self.location.concurrent)):
            yield from super().read_each(spans, context)
            return
        portions = {index: self._portions(self.chunks[index], context.ahead_bytes) for index in spans}
        sized = [(index, sum(each.held_bytes for each in portions[index].values())) for index in spans]
        if self.location.local:
            parts = in_advance(lambda index: self._loaded(index, {}), sized, context.ahead_bytes, threads)
        else:
            parts = in_advance(lambda index: self._loaded(index, portions[index]), sized, context.ahead_bytes)
        with closing(parts):
            for index, span in spans.items():
                yield slices(self._decoded(index, next(parts), context.backend), span, context.batch_rows)

    def part(self, index: int, backend: Backend) -> Batch:
        return self._decoded(index, self._loaded(index, {}), backend)

    @cached_property
    def _by_id(self) -> list[tuple[int, str]]:
        return sorted((id, name) for name, id in self.ids.items())

    def _names_in(self, file: PartFile) -> dict[str, None]:
        """By bisection: a wide store has many files in a part, and as many more columns."""
        ends = ((bisect_left(self._by_id, (run.start,)), bisect_left(self._by_id, (run.stop,))) for run in file.ids)
        return {name: None for start, stop in ends for _, name in self._by_id[start:stop]}

    def _portions(self, part: Part, spare_bytes: int) -> dict[PartFile, Portion]:
        portions = {}
        for file in part.files:
            if names := self._names_in(file):
                text_bytes = sum(self.text_widths.get(name, 0) for name in names)
                wanted_bytes = part.rows * (schema_width(self.schema.select(names)) + text_bytes)
                portions[file] = Portion.of(file.size, wanted_bytes, spare_bytes // len(part.files))
        return portions

    def _loaded(self, index: int, portions: Mapping[PartFile, Portion]) -> list[Stored]:
        def load(file: PartFile) -> list[Stored]:
            try:
                loaded = LoadedFile(self.location, file, wanted[file], file in portions and portions[file].whole)
            except SourceNotFoundError as error:
                raise DataError(
                    f"{self.location / file.path} is missing: the store is damaged, was replaced while it was "
                    "being read, or is not shared with this worker"
                ) from error
            return loaded.checked(self.chunks[index].rows, self.schema)

        wanted = {file: names for file in self.chunks[index].files if (names := self._names_in(file))}
        return [each for stored in for_each_file(load, list(wanted), self.location.local) for each in stored]

    def _decoded(self, index: int, stored: Sequence[Stored], backend: Backend) -> Batch:
        return widened(stored, self.chunks[index].rows, self.schema, backend)
