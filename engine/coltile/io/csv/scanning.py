"""Check every line of a file against a guess, and give DuckDB a file that it cannot misread.

DuckDB refuses mixed line endings and lines of spaces. It loses all rows, without an error, after a note with an
open quote. So it gets a copy of any file that is not just rows with one line ending.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TextIO

from coltile.errors import DataError
from coltile.errors.remedies import Message, Remedy
from coltile.io.csv.guessing import Guess, guesses
from coltile.io.csv.options import CsvOptions
from coltile.io.csv.records import Record, lines_of
from coltile.io.files import Location, storage_errors
from coltile.present.text import plural


class Table(NamedTuple):
    """A file of nothing but records of one width, with one line ending."""

    path: str
    guess: Guess
    ending: str
    first: Record
    records: int
    """The header counts too."""
    repeats: str | None
    """Which lines are the same as the first, in words."""
    doubts: list[Message]


def scan(path: str, shown: str, options: CsvOptions, copy: str) -> Table:
    """Take the first guess that every line bears out. A file that needs mending is written to the path `copy`."""
    try:
        with storage_errors("read", Location.of(path)):
            found = _first_that_fits(path, shown, options)
    except UnicodeError as error:
        remedy = Message("Pass ", Remedy("encoding"), ", such as 'cp1252' or 'utf-16'")
        raise DataError(Message(f"{shown} is not UTF-8 ({error}). ", remedy)) from error
    table = Table(path, found.guess, found.ending, found.first, found.records, found.repeats(), found.doubts())
    if found.regular:
        return table
    with storage_errors("write", Location.of(copy)), open(copy, "w", encoding="utf-8", newline="") as target:
        _Scan(path, shown, options, found.guess, target)
    return table._replace(path=copy)


def _first_that_fits(path: str, shown: str, options: CsvOptions) -> "_Scan":
    errors = []
    for guess in guesses(path, shown, options):
        try:
            return _Scan(path, shown, options, guess)
        except DataError as error:
            errors.append(error)
    raise errors[0]


@dataclass
class _Lines:
    """Records of one odd kind."""

    count: int = 0
    first: int = 0
    last: int = 0

    def add(self, number: int) -> None:
        self.count, self.first, self.last = self.count + 1, self.first or number, number

    def __str__(self) -> str:
        return f"line {self.first:,}" + (f" and {self.count - 1:,} more" if self.count > 1 else "")


class _Scan:
    """One pass over a file, which raises a DataError at the first line that the guess cannot read."""

    def __init__(
        self, path: str, shown: str, options: CsvOptions, guess: Guess, target: TextIO | None = None
    ) -> None:
        self.guess, self.records, self.regular = guess, 0, not guess.skip_lines
        self._shown, self._options, self._target = shown, options, target
        self._number = guess.skip_lines + 1
        self._empty, self._headers, self._longer = _Lines(), _Lines(), _Lines()
        self._spanning, self._merged, self._escaped = _Lines(), _Lines(), _Lines()
        with lines_of(path, guess.skip_lines) as lines:
            if not (line := next(lines, "")):
                raise DataError(f"{shown} is empty" + (" after the skipped lines" if guess.skip_lines else ""))
            self.first = guess.syntax.record(line, lines)
            self.ending = _ending(self.first.lines[-1]) or "\n"
            if "\0" in line:
                raise DataError(
                    Message(f"{shown} is not UTF-8 text. Pass ", Remedy("encoding"), ", such as 'utf-16-le'")
                )
            self._take(self.first)
            self._read(lines)

    def _read(self, lines: Iterator[str]) -> None:
        """Most lines are whole rows with nothing to remark on, which one match shows."""
        syntax, target = self.guess.syntax, self._target
        nothing = rf'[{re.escape(syntax.separator)}\s"\xa0\x1a]*+\Z'
        row = f"(?!{nothing}|\ufeff){syntax.row_pattern(self.guess.width)}{self.ending}"
        is_row, header = re.compile(row).fullmatch, self.first.lines[0]
        rows = 0
        for line in lines:
            if is_row(line) and line != header and not syntax.has_bare_escape(line):
                rows += 1
                if target:
                    target.write(line)
            else:
                self.records, self._number, rows = self.records + rows, self._number + rows, 0
                self._take(syntax.record(line, lines))
        self.records, self._number = self.records + rows, self._number + rows

    def _take(self, record: Record) -> None:
        width, separator = self.guess.width, self.guess.syntax.separator
        text = "".join(record.lines)
        ending = _ending(text)
        if width == 1 and ending not in ("", self.ending) and "\r" in (ending, self.ending):
            raise self._refusal(record, "ends differently from the first line", "Give all lines one ending")
        if width > 1 and (record.blank or (record.empty and not record.fits(width))):
            self.regular &= text == self.ending
        else:
            self._check(record)
            self._remark(record)
            spare = separator * (len(record.fields) - width)
            self.regular &= not spare and ending in ("", self.ending)
            self.records += 1
            if self._target:
                self._target.write(text.removesuffix(ending).removesuffix(spare) + self.ending)
        self._number += len(record.lines)

    def _check(self, record: Record) -> None:
        if record.fault:
            as_text = Message("Mend it, or pass ", Remedy("quote", ""), " if quotes are text")
            raise self._refusal(
                record, record.fault, as_text if self.guess.syntax.quote in record.lines[0] else "Mend it"
            )
        if not record.fits(self.guess.width):
            first_line, fields = self.guess.skip_lines + 1, plural(len(record.fields), "field")
            found = f"has {fields}, but line {first_line:,} has {self.guess.width:,}"
            options = Message(Remedy("separator"), ", ", Remedy("quote"), " or ", Remedy("skip_rows"))
            raise self._refusal(record, found, Message("Mend or remove it, or pass ", options))

    def _remark(self, record: Record) -> None:
        if record.empty:
            self._empty.add(self._number)
        elif self.records and record.lines[0].lstrip("\ufeff").rstrip() == self.first.lines[0].rstrip():
            self._headers.add(self._number)
        elif len(record.fields) > self.guess.width:
            self._longer.add(self._number)
        if self.guess.syntax.has_bare_escape("".join(record.lines)):
            self._escaped.add(self._number)
        if len(record.lines) == 1:
            return
        self._spanning.add(self._number)
        syntax, width = self.guess.syntax, self.guess.width
        like_rows = sum(line.count(syntax.separator) == width - 1 for line in record.lines)
        if 2 * like_rows > len(record.lines):
            self._merged.add(self._number)
            if syntax.quote == "'" and self._options.quote is None:
                remedy = Message("Pass ", Remedy("quote", "'"), " if it does, or else ", Remedy("quote", '"'))
                raise self._refusal(record, "has an apostrophe that may open a quote of several lines", remedy)

    def _refusal(self, record: Record, found: str, remedy: str) -> DataError:
        where = f"cannot read {self._shown} as CSV: line {self._number:,} {found}: {record.shown}. "
        return DataError(Message(where, remedy))

    def doubts(self) -> list[Message]:
        doubts = list(self.guess.doubts)
        # Real text of several lines can look like rows now and then, but not most of the time.
        if self._options.quote is None and 2 * self._merged.count > self._spanning.count:
            found = f"in {self._shown}, a quote joins lines that look like rows into one field ({self._merged})"
            real, stray = Remedy("quote", self.guess.syntax.quote), Remedy("quote", "")
            doubts.append(Message(found, ". Pass ", real, " if it should, or ", stray, " if quotes are text"))
        if self._options.quote is None and self._escaped.count:
            found = f"in {self._shown}, a backslash before a quote was kept as text ({self._escaped})"
            otherwise = " if it is text. If it is an escape, write the file with such fields in quotes"
            doubts.append(Message(found, ". Pass ", Remedy("quote", '"'), otherwise))
        if 0 < self._longer.count < self.records - self._empty.count - 1:
            found = f"only some rows of {self._shown} end in a spare separator ({self._longer})"
            doubts.append(
                Message(found, ". If a value there holds a separator, put it in quotes: the row is shifted")
            )
        # In a single column, an empty line is the usual way to write a null.
        if self._empty.count and (self.guess.width > 1 or self._empty.last == self._number - 1):
            found = f"{self._shown} has rows without any value ({self._empty}), which were kept as rows of nulls"
            doubts.append(Message(found, ". If they are padding, delete them from the file or filter them out"))
        return doubts

    def repeats(self) -> str | None:
        return str(self._headers) if self._headers.count else None


def _ending(text: str) -> str:
    return next((ending for ending in ("\r\n", "\n", "\r") if text.endswith(ending)), "")
