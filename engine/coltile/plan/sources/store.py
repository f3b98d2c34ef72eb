"""The source that reads a saved store."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

from coltile.errors import DataError, SourceNotFoundError
from coltile.errors.remedies import Message, Remedy
from coltile.io.files import Location, storage_errors
from coltile.io.store.manifest import Manifest, Part, newest_generation, read_manifest
from coltile.io.store.part import read_part
from coltile.plan.cost import Buffer, Cost, live_columns, live_text, schema_width
from coltile.plan.sources.source import Context, Origin
from coltile.present.text import plural
from coltile.table.batch import Batch, Entry
from coltile.table.streams import slices
from coltile.types.schema import Schema

_WIDENING_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class StoreSource(Origin):
    chunks: Sequence[Part]
    location: Location
    generation: int
    schema: Schema
    places: Mapping[str, int]
    """Each column's number in the store's own schema, which tells the file of a part that has it."""
    label_bytes: Mapping[str, int]
    part_rows: int

    @classmethod
    def of(cls, location: Location, generation: int, manifest: Manifest) -> Self:
        names = manifest.schema.names
        return cls(
            names=names,
            chunks=manifest.parts,
            starts=tuple(accumulate((part.rows for part in manifest.parts), initial=0)),
            location=location,
            generation=generation,
            schema=manifest.schema,
            places={name: place for place, name in enumerate(names)},
            label_bytes=manifest.label_bytes,
            part_rows=max((part.rows for part in manifest.parts), default=0),
        )

    def describe(self) -> str:
        return f"the store at {self.location}, in {plural(len(self.chunks), 'part')}"

    def check_fresh(self) -> None:
        with storage_errors("read", self.location):
            if newest_generation(self.location.listing()) == self.generation and self._has_last_part():
                return
        # After an append, the rows that were opened are still there. Where there were none, that proves nothing.
        if read_manifest(self.location)[1].parts[: len(self.chunks) or None] != self.chunks:
            reopen = Remedy("reopen", wording="call open_store() again")
            raise DataError(Message(f"the store at {self.location} has been replaced: ", reopen))

    def _has_last_part(self) -> bool:
        """False for a store that was deleted and made again, whose manifest has the same number."""
        return bool(self.chunks and self.location.fs.exists((self.location / self.chunks[-1].files[0].path).path))

    def narrow(self, names: Collection[str]) -> Self:
        source = super().narrow(names)
        return replace(
            source,
            schema=self.schema.select(source.names),
            places={name: self.places[name] for name in source.names},
            label_bytes={name: self.label_bytes[name] for name in source.names if name in self.label_bytes},
        )

    def cost(self) -> Cost:
        column_bytes, text_bytes = schema_width(self.schema), sum(self.label_bytes.values())
        # A column of a part is read whole.
        part_bytes = self.part_rows * (column_bytes + text_bytes)
        widening_bytes = self.part_rows * _WIDENING_BYTES if self.names else 0
        return self.numbering_cost() + Cost.of(
            Buffer("decoding", "a part as stored", "host", part_bytes),
            Buffer("decoding", "that part widened", "device", part_bytes),
            Buffer("decoding", "what is left of the part before", "device", part_bytes // 2),
            Buffer("decoding", "temporaries of widening one column", "device", widening_bytes),
            live_columns("columns as read", column_bytes),
            live_text(text_bytes),
        )

    def read(self, index: int, span: range, context: Context) -> Iterable[Batch]:
        part, first = self.chunks[index], 0
        entries: dict[str, Entry] = {}
        for file in part.files:
            names = {name: None for name, place in self.places.items() if first <= place < first + file.columns}
            first += file.columns
            try:
                if names:
                    entries |= read_part(self.location, file, part.rows, names, self.schema, context.backend)
            except SourceNotFoundError as error:
                raise DataError(
                    f"{self.location / file.path} is missing: the store is damaged, was replaced while it was "
                    "being read, or is not shared with this worker"
                ) from error
        return slices(Batch(context.backend, part.rows, entries, self.schema.bins), span, context.batch_rows)
