"""A file's rows as text, a block at a time, without the lines that are no rows."""

import re
from collections.abc import Iterator
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from coltile.errors import DataError
from coltile.errors.remedies import Message, Remedy
from coltile.io.csv.dialect import Block, BrokenLine, count_lines
from coltile.io.csv.layout import AROUND_NAMES, Layout
from coltile.io.csv.spellings import kind_of_text
from coltile.io.csv.text import open_text
from coltile.types.text import plural

_AS_TEXT = Message(Remedy("quote", ""), " if quotes are text")
_OTHER_OPTIONS = Message(Remedy("separator"), ", ", Remedy("quote"), " or ", Remedy("skip_rows"))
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
