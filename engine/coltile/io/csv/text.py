"""A file's text: as local UTF-8, and in blocks of the standard form that pyarrow parses.

pyarrow checks the number of fields but not the quotes: it reads `"a"b` as `ab`, and all that follows an open quote
as one field. So the quoted fields of each block are found and checked here first.
"""

import codecs
import io
import lzma
import mmap
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
from fsspec.compression import compr
from fsspec.utils import infer_compression

from coltile.errors import DataError, Message, Remedy
from coltile.io.filesystem import Location, storage_errors
from coltile.io.filesystem.web import without_query


def plain_text(location: Location, encoding: str, copy: str) -> str:
    """The path of the file as local, uncompressed UTF-8, which is quick to read twice.

    A file that is not so already is written to the path `copy`.
    """
    name = without_query(location.path)
    compression = "zstd" if name.endswith(".zst") else infer_compression(name)
    if location.local and not compression and codecs.lookup(encoding).name == "utf-8":
        return location.path
    with storage_errors("read", location), open(copy, "w", encoding="utf-8", newline="") as target:
        try:
            with location.fs.open(location.path, "rb") as raw, _unpacked(raw, compression, location) as stream:
                shutil.copyfileobj(io.TextIOWrapper(stream, encoding, newline=""), target)
        except UnicodeError as error:
            raise DataError(
                Message(f"{location} is not {encoding} ({error}): pass the right ", Remedy("encoding"))
            ) from error
        except (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"{location} is damaged: {error}") from error
    return copy


def without_footer(path: str, lines: int, copy: str) -> str:
    """The path `copy`, of a file from `plain_text` without its last `lines` that have more than separators."""
    if not (lines and os.path.getsize(path)):
        return path
    if path != copy:
        shutil.copyfile(path, copy)
    with open(copy, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = len(data)
        while lines and end:
            line_feed = data.rfind(b"\n", max(end - MAX_RECORD_LENGTH, 0), end)
            start = max(line_feed, data.rfind(b"\r", line_feed + 1, end), 0)
            lines -= bool(data[start:end].strip(b' \t\r\n,;|"\x1a'))
            end = start
    os.truncate(copy, end)
    return copy


@contextmanager
def open_text(path: str, shown: str) -> Iterator[TextIO]:
    """A file from `plain_text`, with its line endings as they are."""
    try:
        with storage_errors("read", Location.of(path)), open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeError as error:
        raise not_utf8(shown, str(error)) from error


def not_utf8(shown: str, cause: str) -> DataError:
    remedy = Message("Pass ", Remedy("encoding"), ", such as 'cp1252' or 'utf-16'")
    return DataError(Message(f"{shown} is not UTF-8 ({cause}). ", remedy))


def _unpacked(raw: Any, compression: str | None, location: Location) -> Any:
    if compression == "zstd":
        # fsspec would need another package for it.
        return pa.CompressedInputStream(raw, compression)
    if compression != "zip":
        return compr[compression](raw, mode="rb")
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise DataError(f"{location} holds {len(names)} files, not one: unpack it and import those that you want")
    return archive.open(names[0])


MAX_RECORD_LENGTH = 2_000_000
UNIT_SEPARATOR = "\x1f"
"""It stands for a separator that pyarrow does not take, and for none at all in a file of one column."""
_LEAST_FOR_ARROW = 10_000


class Record(NamedTuple):
    """One of a file's first rows."""

    number: int
    start: int
    end: int
    fields: list[str]
    """Without their quotes, and without the spaces around them."""
    spaced: set[bool]
    """For the fields after the first that are neither quoted nor empty, whether they begin with a space."""


class Block(NamedTuple):
    """Whole records, each of them after a line end."""

    text: str
    lines_before: int
    quoted: list[str]
    """Its quoted fields, each with its opening quote."""

    def line_at(self, offset: int) -> int:
        return self.lines_before + count_lines(self.text[:offset])


class BrokenLine(Exception):
    """Its arguments are the line's number, and the fault in words that follow it."""


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote: str
    """Empty where nothing is quoted."""
    backslash: bool = False
    """Whether a quote inside quotes can follow a backslash, besides being doubled."""
    padded: bool = False
    """Whether the spaces around separators are no part of the fields."""
    aligned: bool = False
    """Whether a run of spaces is one separator, and none at either end of a line."""

    @property
    def delimiter(self) -> str:
        """The separator in blocks."""
        return self.separator if len(self.separator.encode()) == 1 else UNIT_SEPARATOR

    @cached_property
    def _parts(self) -> tuple[str, str, str]:
        """Regular expressions for what ends a field, for a quote, and for the spaces that may stand around one."""
        end = rf"{re.escape(self.separator)}|\r|\n"
        return end, re.escape(self.quote) or "(?!)", "" if " " in self.separator else " *+"

    def _inside(self, backslash: bool) -> str:
        quote = re.escape(self.quote or '"')
        if backslash:
            return rf"(?:[^{quote}\\]++|\\[\s\S]|{quote}{quote})*+"
        return f"[^{quote}]*+(?:{quote}{quote}[^{quote}]*+)*+"

    def _unescaped(self, inside: str) -> str:
        """The inside of a quoted field, with its quotes doubled instead."""
        escape = rf"\\([\\{re.escape(self.quote)}])"
        return re.sub(escape, lambda found: "\\" if found[1] == "\\" else 2 * self.quote, inside)

    def records(self, text: str) -> Iterator[Record]:
        """A lenient reading for finding the layout. It takes either escape, and a broken quote for text."""
        end, quote, spaces = self._parts
        inside = f"(?:({self._inside(False)})|({self._inside(True)}))"
        field = rf"(?:{spaces}{quote}{inside}{quote}{spaces}|((?:(?!{end}).)*+))(\r\n|{end}|\Z)"
        record = Record(0, 0, 0, [], set())
        for found in re.finditer(field, text):
            doubled, escaped, bare, ending = found.groups()
            if bare and record.fields:
                record.spaced.add(bare.startswith(" "))
            quoted = self._unescaped(escaped) if escaped else doubled or ""
            if bare != "" or not self.aligned:
                record.fields.append((bare or quoted.replace(2 * self.quote, self.quote)).strip())
            if ending != self.separator:
                yield record._replace(end=found.end())
                record = Record(record.number + 1, found.end(), 0, [], set())

    @cached_property
    def _quoted_field(self) -> re.Pattern[str]:
        end, quote, spaces = self._parts
        return re.compile(
            rf"({end}){spaces}({quote}{self._inside(self.backslash)})(?:({quote}){spaces}(?={end}|\Z))?"
        )

    def _split(self, text: str) -> list[str]:
        """Unquoted text, then for each quoted field: the mark before it, the field, its closing quote, more text.

        The closing quote is None where there is none at the field's end.
        """
        if not self.quote or self.quote not in text or (len(text) > _LEAST_FOR_ARROW and self._is_plain(text)):
            return [text]
        return self._quoted_field.split(text)

    def _is_plain(self, text: str) -> bool:
        """Whether its quotes only enclose fields of one line that need no change. Arrow tells that far sooner."""
        if self.backslash or self.padded or self.delimiter != self.separator:
            return False
        quote, separator = (rf"\x{ord(mark):02x}" for mark in (self.quote, self.separator))
        field = rf"(?:{quote}(?:[^{quote}\r\n]|{quote}{quote})*{quote}|[^{quote}{separator}\r\n]*)"
        return bool(pc.match_substring_regex(text, rf"^(?:[{separator}\r\n]{field})*$").as_py())

    def blocks(self, file: TextIO, length: int, lines_before: int) -> Iterator[Block]:
        """The rest of a file, about `length` characters at a time, without the blank lines at its end."""
        line_ends = "\n"
        while text := file.read(length):
            pieces = self._whole_records(line_ends + text, file, lines_before)
            text = self._standard(pieces).removesuffix("\x1a")
            records = text.rstrip("\r\n")
            line_ends = text[len(records) :]
            if records:
                yield Block(records, lines_before, pieces[2::4])
            lines_before += count_lines(records)

    def _whole_records(self, text: str, file: TextIO, lines_before: int) -> list[str]:
        """The split of `text` and of as much more of the file as ends its last record."""
        line = file.readline(MAX_RECORD_LENGTH)
        if len(line) == MAX_RECORD_LENGTH:
            raise BrokenLine(lines_before + count_lines(text), f"is longer than {MAX_RECORD_LENGTH:,} characters")
        lines, length_left = [text + line], MAX_RECORD_LENGTH
        pieces = last = self._split(lines[0])
        while _ends_in_quotes(last) and (line := file.readline(MAX_RECORD_LENGTH)) and len(line) < length_left:
            lines.append(line)
            length_left -= len(line)
            last = self._split(f"\n{self.quote}{line}")
        if len(lines) > 1:
            pieces = self._split("".join(lines))
        if not all(closing := pieces[3::4]):
            opening = 4 * [*map(bool, closing)].index(False) + 2
            fault = "whose end has text after it" if pieces[opening + 2] else "that is not closed"
            number = lines_before + count_lines("".join(pieces[:opening]))
            raise BrokenLine(number, f"opens a quote {fault}: {pieces[opening].splitlines()[0][:80]!r}")
        return pieces

    def _standard(self, pieces: list[str]) -> str:
        if self.backslash:
            pieces[2::4] = [self._unescaped(field) if "\\" in field else field for field in pieces[2::4]]
        if self.delimiter != self.separator:
            for unquoted in slice(0, None, 4), slice(1, None, 4):
                pieces[unquoted] = [text.replace(self.separator, self.delimiter) for text in pieces[unquoted]]
        if self.padded:
            end = rf"[{re.escape(self.delimiter)}\r\n]"
            padding = re.compile(rf" (?:(?<={end} ) *+| *+(?={end}|\Z))")
            pieces[0::4] = [padding.sub("", text) for text in pieces[0::4]]
        if self.aligned:
            quoted = f"{self._parts[1]}{self._inside(False)}{self._parts[1]}"
            return re.sub(rf"({quoted})|(?<=[\r\n]) +| +(?=[ \r\n]|\Z)", r"\1", "".join(pieces))
        return "".join(pieces)


def _ends_in_quotes(pieces: list[str]) -> bool:
    return len(pieces) > 1 and not pieces[-2] and not pieces[-1]
