"""Cut text into records and fields as DuckDB's strict reader does, keeping the number of each line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

MAX_RECORD_LENGTH = 2_000_000
"""DuckDB's own limit."""
_SPACE = " \t\r\n\xa0\x1a"
"""What a blank line may hold. Some old programs end a file with Ctrl-Z."""


@contextmanager
def lines_of(path: str, start: int = 0) -> Iterator[Iterator[str]]:
    """The lines after the first `start`, each with its own ending. One that is too long comes in pieces."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        yield islice(iter(partial(file.readline, MAX_RECORD_LENGTH + 1), ""), start, None)


class Record(NamedTuple):
    lines: list[str]
    fields: list[str]
    """As they are spelled, quotes included. Empty if the record is broken."""
    fault: str | None = None
    """What is broken, in words that follow "line 7"."""

    @property
    def blank(self) -> bool:
        return len(self.fields) == 1 and not self.fields[0].strip(_SPACE)

    @property
    def empty(self) -> bool:
        """Whether it has nothing but separators."""
        whole_line = self.fault is None and len(self.lines) == 1
        return whole_line and all(field.strip(_SPACE) in ("", '""') for field in self.fields)

    @property
    def shown(self) -> str:
        return repr(self.lines[0].rstrip("\r\n")[:80])

    def fits(self, width: int) -> bool:
        """Whether it has this many fields, not counting spare separators at its end."""
        return len(self.fields) >= width and not any(self.fields[width:])


@dataclass(frozen=True)
class Syntax:
    separator: str
    quote: str
    """Empty where nothing is quoted."""
    escape: str
    """What comes before a quote inside a quoted field: the quote again, or a backslash."""

    @cached_property
    def _inside(self) -> str:
        quote, escape = re.escape(self.quote), re.escape(self.escape)
        escaped = quote if self.escape == self.quote else r"[\s\S]"
        return f"[^{quote}{escape}]*+(?:{escape}{escaped}[^{quote}{escape}]*+)*+"

    @cached_property
    def _field(self) -> str:
        separator, quote = re.escape(self.separator), re.escape(self.quote)
        bare = rf"[^{separator}\r\n]*+" if len(self.separator) == 1 else rf"(?:(?!{separator})[^\r\n])*+"
        if not self.quote:
            return bare
        before, after = ("", "") if " " in self.separator else (" ?", " *+")
        return f"(?:(?!{before}{quote}){bare}|{before}{quote}{self._inside}{quote}{after})"

    @cached_property
    def _next_field(self) -> re.Pattern[str]:
        return re.compile(rf"({self._field})(?:({re.escape(self.separator)})|[\r\n]*\Z)")

    @cached_property
    def _open_field(self) -> re.Pattern[str]:
        return re.compile(f" ?{re.escape(self.quote)}{self._inside}")

    @cached_property
    def _bare_escape(self) -> re.Pattern[str]:
        separator = re.escape(self.separator)
        earlier_fields = f"(?:{self._field}{separator})*?"
        start_of_bare_field = f'(?! *")(?:(?!{separator}).)*?'
        return re.compile(rf'{earlier_fields}{start_of_bare_field}\\"')

    def has_bare_escape(self, record: str) -> bool:
        """Whether a backslash comes before a double quote outside quotes, where DuckDB keeps both as text."""
        return '\\"' in record and self.quote == '"' and self._bare_escape.match(record) is not None

    def row_pattern(self, width: int) -> str:
        """A regular expression for `width` fields, without the end of their line."""
        return f"{self._field}(?:{re.escape(self.separator)}{self._field}){{{width - 1}}}+"

    def records(self, lines: Iterator[str]) -> Iterator[Record]:
        return (self.record(line, lines) for line in lines)

    def record(self, line: str, later: Iterator[str]) -> Record:
        """The record that starts with `line`. While a quote is open, it takes more lines from `later`."""
        if len(line) > MAX_RECORD_LENGTH:
            return Record([line], [], f"is longer than {MAX_RECORD_LENGTH:,} characters")
        if not self.quote or self.quote not in line:
            return Record([line], line.rstrip("\r\n").split(self.separator))
        lines, length = [line], len(line)
        fields, rest = self._split(line)
        while rest is not None:
            if not self._open_field.fullmatch(rest):
                where = "" if len(lines) == 1 else f", {len(lines) - 1:,} lines on,"
                return Record(lines, [], f"opens a quote whose end{where} has text after it")
            if length > MAX_RECORD_LENGTH or not (line := next(later, "")):
                return Record(lines, [], "opens a quote that is not closed")
            lines.append(line)
            length += len(line)
            # Only the last line of a field is kept, so that a long one is not searched again and again.
            more, rest = self._split(self.quote + line)
            fields += more
        return Record(lines, fields)

    def _split(self, line: str) -> tuple[list[str], str | None]:
        """The whole fields of a line, and the rest of it if that is no field."""
        fields, place = [], 0
        while found := self._next_field.match(line, place):
            fields.append(found[1])
            if not found[2]:
                return fields, None
            place = found.end()
        return fields, line[place:]
