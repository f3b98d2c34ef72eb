"""Read CSV files as one stream of typed batches: match their columns, choose the types, and convert."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.errors import ColumnNotFoundError, DataError
from coltile.io.csv.column_types import Census, decimal_mark
from coltile.io.csv.layout import Layout, find_layout
from coltile.io.csv.options import CsvOptions
from coltile.io.csv.rows import Rows
from coltile.io.csv.spellings import NULL_WORDS, Values
from coltile.io.csv.text import plain_text
from coltile.io.csv.totals import refusing_totals
from coltile.io.filesystem.files import SourceFile
from coltile.types.dtypes import kind_of
from coltile.types.schema import Schema, require

_LOG = logging.getLogger("coltile")


class CsvTable:
    """Making it reads every row to choose the types, and `stream` reads them again.

    `kept` is the schema of a store that the rows are to extend. Its types stand in for missing `options.types`.
    Files that are remote, compressed or not UTF-8 are copied into the folder `scratch`.
    """

    def __init__(
        self, sources: Sequence[SourceFile], options: CsvOptions, kept: Schema, scratch: str, budget: int
    ) -> None:
        self._sources, self._options = sources, options
        self._null_words = pa.array(["", *(NULL_WORDS if options.null_values is None else options.null_values)])
        known = {str(name).casefold(): name for name in (*options.types, *kept.types)}
        layouts = _layouts(sources, options, known, scratch)
        self._files = [(Rows(each, budget, options.quote is not None), _names(each, known)) for each in layouts]
        names = dict.fromkeys(name for _, names in self._files for name in names)
        types = _types(names, options, kept, known)
        self._censuses = {name: Census(name, types.get(name)) for name in names}
        self._spaced: set[str] = set()
        self._null_words_seen = set(options.null_values or ())
        wanted = self._take_census() | types.keys() & names.keys()
        for rows, own_names in self._files:
            if lacking := wanted.difference(own_names):
                raise ColumnNotFoundError(
                    f"{rows.layout.shown} lacks column {min(lacking)!r}: import it on its own"
                )
        separators = {layout.dialect.separator for layout in layouts}
        self._decimals = {
            each: options.decimal or decimal_mark(self._censuses.values(), each) for each in separators
        }
        self._readings = {name: self._censuses[name].choose(self._decimals) for name in names if name in wanted}
        self.schema = pa.schema((name, reading.type) for name, reading in self._readings.items())
        _LOG.info("CSV types: %s", ", ".join(f"{f.name!r} {f.type}" for f in self.schema))

    def _take_census(self) -> set[str]:
        """Returns the columns that have a name or a value. Another is no more than a spare separator."""
        wanted = set[str]()
        for rows, names in self._files:
            header = rows.layout.header or [*names[1:], ""]
            wanted.update(name for name, given in zip(names, header, strict=True) if given or len(names) == 1)
            for batch in rows:
                for name, column in zip(names, batch.columns, strict=True):
                    if column.null_count < len(column):
                        wanted.add(name)
                    if not self._censuses[name].settled and len(strings := self._present(column)[0]):
                        self._censuses[name].add(strings, rows.layout.dialect.separator)
        return wanted

    def _present(self, column: pa.Array) -> tuple[pa.Array, pa.Array]:
        """The values that are no null words, without the spaces around them, and the mask of their rows."""
        column = pc.utf8_trim_whitespace(column)
        if (nulls := pc.is_in(column, self._null_words)).true_count:
            self._null_words_seen.update(filter(None, pc.unique(column.filter(nulls)).to_pylist()))
        present = pc.and_not(column.is_valid(), nulls)
        return column.filter(present) if present.false_count else column, present

    @contextmanager
    def stream(self) -> Iterator[pa.RecordBatchReader]:
        """Arrow hands on only the text of an error, so the error itself is raised again at the end."""
        errors: list[BaseException] = []
        try:
            yield pa.RecordBatchReader.from_batches(self.schema, self._batches(errors))
        except DataError as error:
            raise (errors[0] if errors else error) from None

    def _batches(self, errors: list[BaseException]) -> Iterator[pa.RecordBatch]:
        try:
            for rows, names in self._files:
                batches = (self._convert(batch.rename_columns(names), rows.layout) for batch in rows)
                yield from refusing_totals(batches, self.schema, rows.layout.shown)
            for source in self._sources:
                source.check_unchanged()
        except BaseException as error:
            errors.append(error)
            raise

    def _convert(self, batch: pa.RecordBatch, layout: Layout) -> pa.RecordBatch:
        return pa.record_batch([self._read(name, batch[name], layout) for name in self._readings], self.schema)

    def _read(self, name: str, column: pa.Array, layout: Layout) -> pa.Array:
        reading, decimal = self._readings[name], self._decimals[layout.dialect.separator]
        if kind_of(reading.type) == "text":
            if self._options.null_values:
                column = pc.if_else(pc.is_in(column, self._null_words), None, column)
            if name not in self._spaced and pc.not_equal(pc.ascii_trim(column, " "), column).true_count:
                _LOG.info("column %r has text that begins or ends with a space, which is kept", name)
                self._spaced.add(name)
            return column.cast(reading.type)
        strings, present = self._present(column)
        if not len(strings):
            return pa.nulls(len(column), reading.type)
        if (read := reading.read(Values(strings), decimal)).null_count:
            value = strings.filter(read.is_null())[0].as_py()
            raise self._censuses[name].misfit(value, layout.shown, decimal, self._null_words_seen)
        mask = present.to_numpy(zero_copy_only=False)
        return read if mask.all() else read.take(pa.array(np.cumsum(mask) - 1, mask=~mask))


def _layouts(
    sources: Sequence[SourceFile], options: CsvOptions, known: Collection[str], scratch: str
) -> list[Layout]:
    layouts = []
    for number, source in enumerate([source for source in sources if source.size] or sources):
        path = plain_text(source.location, options.encoding, os.path.join(scratch, f"{number}.csv"))
        if layout := find_layout(path, str(source.location), options, known):
            layouts.append(layout)
    if not layouts:
        raise DataError(
            f"{sources[0].location} is empty" + (" after the skipped lines" if options.skip_rows else "")
        )
    return layouts


def _names(layout: Layout, known: dict[str, str]) -> list[str]:
    """A file's columns. `known` has the first spelling of each name in any case, and gains the new ones."""
    header = layout.header or [""] * layout.width
    digits, names = len(str(len(header) - 1)), dict[str, str]()
    for place, given in enumerate(header):
        name = stem = given or f"column{place:0{digits}}"
        repeats = 0
        while name.casefold() in names:
            repeats += 1
            name = f"{stem}_{repeats}"
        names[name.casefold()] = known.setdefault(name.casefold(), name)
    return list(names.values())


def _types(
    names: Mapping[str, None], options: CsvOptions, kept: Schema, known: Mapping[str, str]
) -> dict[str, Any]:
    types = {name: type for name, type in kept.types.items() if type != pa.null() and name not in kept.bins}
    types |= {name: bins.type for name, bins in kept.bins.items() if kind_of(bins.type) == "text"}
    for name, spec in options.types.items():
        if spec is not None:
            require(name := known[str(name).casefold()], names)
            types[name] = spec
    return types
