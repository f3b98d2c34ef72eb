"""The sources that read files: Parquet and saved stores."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import pyarrow as pa

from coltile.errors import ColtileError, DataError, SourceNotFoundError
from coltile.io.files import Location, for_each_file, storage_errors
from coltile.io.parquet.reading import read_file
from coltile.io.parquet.sizes import ColumnSize
from coltile.io.parquet.survey import ParquetFile, Survey
from coltile.io.store.manifest import Manifest, Part, newest_generation, read_manifest
from coltile.io.store.part import read_part
from coltile.plan.cost import Cost, width
from coltile.plan.sources.source import Context, Origin
from coltile.table.batch import Batch, Entry
from coltile.table.streams import slices
from coltile.types.limits import MAX_ROWS, check_limit
from coltile.types.schema import Schema, require_flat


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
        return f"{len(self.chunks):,} Parquet file{'s' * (len(self.chunks) != 1)}"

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
        label_bytes = sum(size.label_bytes + 8 for size in self.sizes.values() if size.label_bytes)
        return Cost(
            # Parquet decodes small integers as four bytes, beside two bytes of null levels. Strings go to a
            # buffer that doubles, and the allocator keeps the sizes that it outgrew.
            decode_row_bytes=sum(max(bytes, 5) + 2 for bytes in widths) + 4 * label_bytes,
            column_row_bytes=sum(widths) + 8 * self.numbered,
            label_row_bytes=label_bytes,
            open_bytes=self.footer_bytes + sum(size.open_bytes for size in self.sizes.values()),
        )

    def read(self, index: int, span: range, context: Context) -> Iterable[Batch]:
        if not self.names:
            return slices(Batch(context.backend, span.stop, {}), span, context.batch_rows)
        return read_file(self.chunks[index], span, self.types, context.backend, context.batch_rows)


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
        return f"the store at {self.location}, in {len(self.chunks):,} part{'s' * (len(self.chunks) != 1)}"

    def check_fresh(self) -> None:
        with storage_errors("read", self.location):
            if newest_generation(self.location.listing()) == self.generation and self._has_last_part():
                return
        # After an append, the rows that were opened are still there. Where there were none, that proves nothing.
        if read_manifest(self.location)[1].parts[: len(self.chunks) or None] != self.chunks:
            raise DataError(f"the store at {self.location} has been replaced: call open_store() again")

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
        label_bytes = sum(self.label_bytes.values())
        row_bytes = sum(map(width, self.schema.types.values())) - len(self.schema.bins)
        return Cost(
            column_row_bytes=row_bytes + 8 * self.numbered,
            label_row_bytes=label_bytes,
            # A column of a part is read whole. Beside it lie its widened form, or the part before.
            open_bytes=self.part_rows * (5 * (row_bytes + label_bytes) // 2 + 4 * bool(self.names)),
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
