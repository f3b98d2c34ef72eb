"""Read CSV files as one stream of typed batches.

pyarrow cuts them into text, one pass chooses each column's type, and a second converts.
"""

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from coltile.errors import ColumnNotFoundError, DataError, Message, Remedy
from coltile.io.csv.column_types import Census, decimal_mark
from coltile.io.csv.layout import AROUND_NAMES, CsvOptions, Layout, find_layout
from coltile.io.csv.spellings import NULL_WORDS, Values, kind_of_text
from coltile.io.csv.text import Block, BrokenLine, count_lines, open_text, plain_text, without_footer
from coltile.io.filesystem import SourceFile
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import NUMBERS, kind_of, value_type
from coltile.types.schema import Schema, require
from coltile.types.text import plural

_LOG = logging.getLogger("coltile")


_TOTAL_CAPTION = r"(?i)^\s*(grand )?(total[es]?|totaal|sum|summe|somme|gesamt|insgesamt|итого|合计|合計):?\s*$"
_NOTE = re.compile(r"\s*(sources?|notes?|quelle|fuente|fonte|bron) ?:", re.IGNORECASE)
_FOOTER_ROWS = 12
_LEAST_TERMS = 5
"""Fewer numbers add up to the next one too often by chance, as do those of both signs."""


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
        self._known_texts = {name: type for name, type in types.items() if isinstance(type, KnownText)}
        types |= dict.fromkeys(self._known_texts, "string")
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
                footer = Footer(self.schema)
                for text in rows:
                    footer.add(batch := self._convert(text.rename_columns(names), rows.layout))
                    yield batch
                if self._options.skip_footer != 0:
                    footer.check(rows.layout.shown, self._options.skip_footer or 0)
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
            if name in self._known_texts:
                column = self._known_texts[name].restored(column, layout.dialect.padded)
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
        copy = os.path.join(scratch, f"{number}.csv")
        path = without_footer(plain_text(source.location, options.encoding, copy), options.skip_footer or 0, copy)
        if layout := find_layout(path, str(source.location), options, known):
            layouts.append(layout)
    if not layouts:
        raise DataError(
            f"{sources[0].location} is empty"
            + (" after the skipped lines" if options.skip_rows or options.skip_footer else "")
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


class IfPresent(NamedTuple):
    """The type of a column that the files need not have."""

    type: Any


class KnownText:
    """The type of a column that is to get a text feature's bins, and so must be spelled as its categories are."""

    def __init__(self, feature: FeatureBins) -> None:
        categories = feature.listed.points.cast(pa.string())
        widths = pc.unique(pc.binary_length(categories)).to_pylist()
        self.are_digits: bool = len(categories) > 0 and pc.all(pc.ascii_is_decimal(categories)).as_py()
        has_zeros = self.are_digits and len(widths) == 1 and pc.any(pc.starts_with(categories, "0")).as_py()
        self._width = widths[0] if has_zeros else 0
        self._only_spaced = categories.filter(pc.invert(pc.is_in(pc.ascii_trim(categories, " "), categories)))

    def restored(self, column: pa.Array, was_padded: bool) -> pa.Array:
        """007 where another program has written 7 or 7.0, and the spaces that were skipped as padding."""
        if self.are_digits:
            column = pc.replace_substring_regex(column, r"^(\d+)\.0$", r"\1")
            return pc.if_else(pc.ascii_is_decimal(column), pc.ascii_lpad(column, self._width, "0"), column)
        if was_padded and len(self._only_spaced):
            places = pc.index_in(column, pc.ascii_trim(self._only_spaced, " "))
            return pc.coalesce(self._only_spaced.take(places), column)
        return column


def type_for(feature: FeatureBins) -> KnownText | pa.DataType | None:
    """For a column that is to get these bins. None leaves its type to be found."""
    if kind_of(feature.type) == "text":
        return KnownText(feature)
    # Ids such as 1.23457E+12 have lost digits, and must not pass as floats.
    return pa.int64() if feature.categorical and value_type(feature.type) == pa.int64() else None


def _types(
    names: Mapping[str, None], options: CsvOptions, kept: Schema, known: Mapping[str, str]
) -> dict[str, Any]:
    types: dict[str, Any] = {
        name: type for name, type in kept.types.items() if type != pa.null() and name not in kept.bins
    }
    types |= {name: type for name, feature in kept.bins.items() if (type := type_for(feature)) is not None}
    for name, spec in options.types.items():
        name = known[str(name).casefold()]
        if spec is not None and (name in names or not isinstance(spec, IfPresent)):
            require(name, names)
            types[name] = spec.type if isinstance(spec, IfPresent) else spec
    return types


_AS_TEXT = Message(Remedy("quote", ""), " if quotes are text")
_OTHER_OPTIONS = Message(
    Remedy("separator"), ", ", Remedy("quote"), ", ", Remedy("skip_rows"), " or ", Remedy("skip_footer")
)
_BLOCK_LENGTHS = range(1 << 16, 1 << 21)
_COLUMN_LENGTH = 8192
"""Every call on a column has a price, so the blocks of a wide file are longer, as far as the budget allows."""


class Rows:
    """Each iteration reads the file. An empty field is null."""

    def __init__(self, layout: Layout, budget: int, trusts_quotes: bool) -> None:
        self.layout, self._trusts_quotes = layout, trusts_quotes
        # Short quoted fields take up to forty times their length while they are checked and parsed.
        usual = min(max(budget // 128, _BLOCK_LENGTHS.start), _BLOCK_LENGTHS.stop)
        self._length = max(usual, min(_COLUMN_LENGTH * layout.width, budget // 32))

    def _refusal(self, line: int, fault: str, *remedy: str | Remedy) -> DataError:
        return DataError(Message(f"cannot read {self.layout.shown} as CSV: line {line:,} {fault}. ", *remedy))

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        layout, quote = self.layout, self.layout.dialect.quote
        spanning = joining = first_joining = 0
        with open_text(layout.path, layout.shown) as file:
            try:
                for block in layout.dialect.blocks(file, self._length, count_lines(file.read(layout.start))):
                    fields = [field for field in block.quoted if "\n" in field or "\r" in field]
                    if joins := [] if self._trusts_quotes else list(filter(self._joins_rows, fields)):
                        first_joining = first_joining or block.line_at(block.text.index(joins[0]))
                    spanning, joining = spanning + len(fields), joining + len(joins)
                    if len(batch := self._only_rows(self._parse(block))):
                        yield batch
            except BrokenLine as broken:
                line, fault = broken.args
                as_text = (", or pass ", _AS_TEXT) if "quote" in fault else ()
                raise self._refusal(line, fault, "Mend it", *as_text) from None
        # Real text of several lines can look like rows now and then, but not most of the time.
        if 2 * joining > spanning:
            fault, real = "has a quote that joins lines which look like rows", Remedy("quote", quote)
            raise self._refusal(first_joining, fault, "Pass ", real, " if it should, or ", _AS_TEXT)

    def _parse(self, block: Block) -> pa.RecordBatch:
        dialect, width = self.layout.dialect, self.layout.width
        names, data, misfits = list(map(str, range(width))), f"{block.text}\n".encode(), []

        def on_misfit(row: csv.InvalidRow) -> str:
            if row.text.strip(f" \t\xa0\x1a{dialect.delimiter}"):
                misfits.append(row)
            return "error" if misfits else "skip"

        reading = csv.ReadOptions(use_threads=False, block_size=len(data) + 1, skip_rows=1, column_names=names)
        parsing = csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.quote or False,
            newlines_in_values=True,
            ignore_empty_lines=width > 1,
            invalid_row_handler=on_misfit,
        )
        as_text = csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
        )
        try:
            table = csv.read_csv(pa.py_buffer(data), reading, parsing, as_text)
        except pa.ArrowInvalid:
            found = misfits and re.search(rf"(?<=[\r\n]){re.escape(misfits[0].text)}(?![^\r\n])", block.text)
            if not found:
                raise
            text = found[0].replace(dialect.delimiter, dialect.separator)[:80]
            fault = f"has {plural(misfits[0].actual_columns, 'field')}, not {width:,}: {text!r}"
            raise self._refusal(block.line_at(found.start()), fault, "Mend it, or pass ", _OTHER_OPTIONS) from None
        return pa.record_batch([column.combine_chunks() for column in table.columns], names)

    def _joins_rows(self, field: str) -> bool:
        """Whether a quoted field of several lines could be the work of two stray quotes."""
        separator, width = self.layout.dialect.separator, self.layout.width
        if width == 1 or field.count(separator) < width - 1:
            return False
        first, *middle, last = re.split(r"[\r\n]+", field[1:])
        rows = [line.split(separator) for line in (*middle, last + first)]
        quoted = last.count(separator)
        return all(
            len(row) == width
            and all(kind_of_text(row[place].strip()) != "word" for place in self.layout.typed - {quoted})
            for row in rows
        )

    def _only_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Without rows of bare separators, the header again, and the spare fields after the last name."""
        header, width = self.layout.header, self.layout.width
        if width > 1 and all(column.null_count for column in batch.columns):
            batch = batch.filter(reduce(pc.or_, map(pc.is_valid, batch.columns)))
        if header is None:
            return batch
        for spare in batch.columns[len(header) :]:
            if spare.null_count < len(spare):
                found = f"{self.layout.shown} has {spare.drop_null()[0].as_py()[:80]!r} after its last column"
                raise DataError(f"{found}: put the value that holds a separator in quotes, or name the column")
        # In a single column of text, the name can be a value too.
        repeats = pa.repeat(width > 1 or bool(self.layout.typed), len(batch))
        for name, column in zip(header, batch.columns, strict=False):
            if repeats.true_count and name:
                repeats = pc.and_(repeats, pc.equal(pc.utf8_trim(column, AROUND_NAMES), name).fill_null(False))
        batch = batch.filter(pc.invert(repeats)) if repeats.true_count and any(header) else batch
        return batch.select(range(len(header)))


def _totals(numbers: NDArray[Any]) -> NDArray[Any]:
    """For each column: the sum of its numbers, that of their sizes, their count, and how many are not 0."""
    present = np.isfinite(numbers)
    numbers = np.where(present, numbers, 0)
    sums, terms = numbers.sum(axis=1), np.count_nonzero(numbers, axis=1)
    return np.array([sums, np.abs(numbers, out=numbers).sum(axis=1), present.sum(axis=1), terms])


class Footer:
    """Finds totals and notes among a file's last rows, which have the table's width but are no part of it."""

    def __init__(self, schema: pa.Schema) -> None:
        self._numeric = [field.name for field in schema if kind_of(field.type) in NUMBERS]
        self._texts = [field.name for field in schema if kind_of(field.type) == "text"]
        self._last_rows = schema.empty_table()
        self._totals = np.zeros((4, len(self._numeric)))
        self._captions = 0

    @np.errstate(all="ignore")
    def add(self, batch: pa.RecordBatch) -> None:
        self._totals += _totals(self._numbers(batch))
        rows = pa.concat_tables([self._last_rows, pa.table(batch)])
        self._last_rows = rows.take(np.arange(max(len(rows) - _FOOTER_ROWS, 0), len(rows)))
        for name in self._texts[:1]:
            self._captions += pc.match_substring_regex(batch[name].cast(pa.string()), _TOTAL_CAPTION).true_count

    def _numbers(self, rows: pa.RecordBatch) -> NDArray[Any]:
        columns = [rows[name].to_numpy(zero_copy_only=False) for name in self._numeric]
        return np.array(columns, float).reshape(len(columns), len(rows))

    @np.errstate(all="ignore")
    def check(self, shown: str, skipped: int) -> None:
        """Refuse the first row of a footer. `skipped` lines follow those that have been added."""
        for rows in self._last_rows.combine_chunks().to_batches():
            numbers = self._numbers(rows)
            above = self._totals - _totals(numbers)
            for place in range(len(rows)):
                row, own = rows.slice(place, 1), _totals(numbers[:, [place]])
                if kind := self._kind(row, own[0], above):
                    values = ", ".join(column.cast(pa.string())[0].as_py() or "" for column in row.columns[:5])
                    found = f"the row {values[:80]!r} of {shown} looks like {kind}. Pass "
                    as_footer, as_row = Remedy("skip_footer", skipped + len(rows) - place), Remedy("skip_footer", 0)
                    remedy = Message(
                        as_footer, " to leave it out with all below it, or ", as_row, " if it is a row"
                    )
                    raise DataError(Message(found, remedy))
                above += own

    def _kind(self, row: pa.RecordBatch, numbers: NDArray[Any], above: NDArray[Any]) -> str | None:
        """Totals show by half of their numbers, or by a caption that no other row has."""
        sums, sizes, counts, terms = above
        are_sums = np.isclose(sizes, abs(numbers), rtol=2e-7, atol=0) & (terms >= _LEAST_TERMS)
        if numbers.any() and 2 * are_sums.sum() >= np.count_nonzero(numbers):
            return "totals"
        caption, *texts = [text for name in self._texts if (text := row[name][0].as_py())] or [""]
        if _NOTE.match(caption) and row.num_columns > 1 and all(column.null_count for column in row.columns[1:]):
            return "a note"
        if self._captions > 1 or not re.match(_TOTAL_CAPTION, caption):
            return None
        # A note below may have made text of a column of numbers.
        if "number" in map(kind_of_text, texts):
            return "totals"
        # Total is also a name, so some number must be at least the rounded sum, or the mean.
        are_likely = (abs(numbers) >= 0.98 * abs(sums)) | np.isclose(sums / counts, numbers, rtol=0.01)
        return "totals" if ((are_likely & (counts > 0)) | (caption != "Total"))[numbers != 0].any() else None
