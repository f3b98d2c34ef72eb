"""Find a file's separator, quotes and header from its first records, unless the options give them."""

import logging
import re
import string
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, TextIO

from coltile.errors import ArgumentError, DataError, Message, Remedy, must_be
from coltile.io.csv.spellings import NULL_WORDS, kind_of_text, shape_of
from coltile.io.csv.text import (
    MAX_RECORD_LENGTH,
    UNIT_SEPARATOR,
    BrokenLine,
    Dialect,
    Record,
    count_lines,
    not_utf8,
    open_text,
)
from coltile.limits import MAX_COLUMNS, check_limit, whole_number

_ONE_LINE = re.compile(r"[^\r\n]+")


@dataclass(frozen=True)
class CsvOptions:
    """The options of `import_csv`. None leaves one to be found."""

    separator: str | None
    quote: str | None
    decimal: str | None
    header: bool | None
    skip_rows: int | None
    skip_footer: int | None
    encoding: str
    null_values: tuple[str, ...] | None
    types: Mapping[str, Any]

    def __post_init__(self) -> None:
        if self.separator is not None and not (
            isinstance(self.separator, str) and _ONE_LINE.fullmatch(self.separator)
        ):
            raise ArgumentError(must_be("separator", "text such as ';'", self.separator))
        if self.quote not in (None, "") and not self._is_mark(self.quote):
            wanted = "one punctuation mark that is not in the separator, or '' for none"
            raise ArgumentError(must_be("quote", wanted, self.quote))
        if self.decimal not in (None, ".", ","):
            raise ArgumentError(must_be("decimal", "'.' or ','", self.decimal))
        if self.header is not None and not isinstance(self.header, bool):
            raise ArgumentError(f"header must be True, False or None, not {self.header!r}")
        for name, lines in ("skip_rows", self.skip_rows), ("skip_footer", self.skip_footer):
            if lines is not None:
                whole_number(name, lines, 0)
        if not all(isinstance(value, str) for value in self.null_values or ()):
            raise ArgumentError(f"null_values must be strings, not {self.null_values!r}")
        if not isinstance(self.types, Mapping):
            raise ArgumentError(f"types must map column names to types, not {self.types!r}")
        try:
            "".encode(self.encoding)
        except (LookupError, TypeError) as error:
            raise ArgumentError(must_be("encoding", "a name such as 'cp1252'", self.encoding)) from error

    def _is_mark(self, quote: object) -> bool:
        return quote in list(string.punctuation) and str(quote) not in (self.separator or "")


AROUND_NAMES = ' "\ufeff'
"""What a header that comes again may have gained, where files were joined."""
_SEPARATORS = "\t,;|"
_SAMPLE_RECORDS, _SAMPLE_FIELDS = range(8, 200), 10_000
_MOST_NOTES = 30
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]* *[\r\n]', re.IGNORECASE)
_IN_APOSTROPHES = re.compile(r"(^|[,;\t|]) *'([^']|'')*' *([,;\t|]|$)")
_COMMA_IN_TEXT = re.compile(r"(?<!\d),|,(?!\d)")


@dataclass(frozen=True)
class Layout:
    path: str
    shown: str
    dialect: Dialect
    start: int
    """The characters before the first row."""
    width: int
    """The fields of a row, which may have spare ones past the header's."""
    header: list[str] | None
    typed: set[int]
    """The columns whose first rows hold numbers, dates or the like."""


def find_layout(path: str, shown: str, options: CsvOptions, known: Collection[str]) -> Layout | None:
    """None for a file without any record. A line that has most of the `known` names, in lower case, is a header."""
    with open_text(path, shown) as file:
        text = "".join(islice(file, options.skip_rows or 0)) + file.read(2 * MAX_RECORD_LENGTH)
        if "\0" in text[:4]:
            raise not_utf8(shown, "it has zero bytes")
        dialect, records = _find_dialect(text, shown, options)
        if not records:
            return None
        check_limit(f"columns in {shown}", width := _usual_width(records), MAX_COLUMNS)
        top = _Top(text, shown, options, dialect, records)
        header, start = top.header_and_start(known)
        padded = set().union(*(row.spaced for row in top.rows)) == {True}
        dialect = replace(dialect, padded=padded, backslash=_needs_backslash(file, dialect, start))
    typed = {place for place, kinds in enumerate(_kinds(top.rows, width)) if _is_typed(kinds)}
    return Layout(path, shown, dialect, start, max(width, len(header or ())), header, typed)


def _sample(text: str, dialect: Dialect, skipped: int) -> list[Record]:
    """The first records that have a value. Those that start later than the longest record ends may be cut off."""
    records, fields = list[Record](), 0
    for record in (record for record in islice(dialect.records(text), skipped, None) if any(record.fields)):
        enough = len(records) >= (_SAMPLE_RECORDS.start if fields > _SAMPLE_FIELDS else _SAMPLE_RECORDS.stop)
        if enough or (records and record.start - records[0].start > MAX_RECORD_LENGTH):
            break
        records.append(record)
        fields += len(record.fields)
    return records


def _usual_width(records: Sequence[Record]) -> int:
    """Notes may outnumber the rows of a short table, and some values of a single column may have commas."""
    widths = [len(record.fields) for record in records] or [1]
    if 2 * (later := widths[len(widths) // 2 :]).count(1) >= len(later):
        return widths[0]
    return max(dict.fromkeys(widths), key=lambda width: (width - 1) * widths.count(width))


def _misfits(records: Sequence[Record], quote: str) -> tuple[int, int]:
    """The records of another width, and the quotes that are left in the fields."""
    width, text = _usual_width(records), "".join(field for record in records for field in record.fields)
    return sum(len(record.fields) != width for record in records), text.count(quote) if quote else 0


def _find_dialect(text: str, shown: str, options: CsvOptions) -> tuple[Dialect, list[Record]]:
    """The separator that leaves the fewest misfits. A tab is seldom text, and a comma often."""
    hint, lines = _EXCEL_HINT.match(text), text[:10_000].splitlines()[1:-1]
    given, skipped = options.separator or (hint and hint[1]), max(options.skip_rows or 0, bool(hint))
    apostrophes = '"' not in text and len(lines) > 0 and all(map(_IN_APOSTROPHES.search, lines))
    quote = options.quote if options.quote is not None else "'" if apostrophes else '"'
    separators = [given] if given else [*(each for each in _SEPARATORS if each in text), UNIT_SEPARATOR]
    samples = {each: _sample(text, Dialect(each, quote), skipped) for each in separators}
    misfits = {each: _misfits(records, quote) for each, records in samples.items() if _usual_width(records) > 1}
    best, *rivals = [each for each in misfits if misfits[each] == min(misfits.values())] or separators[-1:]
    if rivals and best == "," and not any(map(_COMMA_IN_TEXT.search, samples[rivals[0]][-1].fields)):
        best, *rivals = rivals
    if best in (" ", UNIT_SEPARATOR):
        spaced, records = _between_spaces(text, quote, skipped)
        if best == " " or _are_spaced_columns(text, records, shown):
            return spaced, records
    if rivals and best != "\t":
        one, other = Remedy("separator", best), Remedy("separator", rivals[0])
        raise DataError(Message(f"two separators fit the lines of {shown}. Pass ", one, " or ", other))
    return Dialect(best, "" if quote in best else quote), samples[best]


def _between_spaces(text: str, quote: str, skipped: int) -> tuple[Dialect, list[Record]]:
    """Two spaces have an empty field between them, unless the lines fit as well without."""
    dialects = Dialect(" ", quote, aligned=True), Dialect(" ", quote)
    return min(((each, _sample(text, each, skipped)) for each in dialects), key=lambda pair: _misfits(pair[1], ""))


def _are_spaced_columns(text: str, records: Sequence[Record], shown: str) -> bool:
    """For a file without any other separator. Lines of equally many words, some of them numbers, may be columns."""
    rows = records[len(records) // 2 :]
    if len({len(row.fields) for row in rows}) != 1 or (width := len(rows[0].fields)) < 2:
        return False
    line = text[rows[-1].start : rows[-1].end].strip()
    numbers = max([*map(kind_of_text, row.fields)].count("number") for row in rows)
    table = [record for record in records if not record.fields[0].startswith("#")]
    is_even = all(len(record.fields) == width for record in table)
    is_quoted, is_value = '" ' in line or ' "' in line, kind_of_text(line) != "word"
    if not is_value and ((is_quoted and line.count('"') > 2) or (is_even and numbers > 1)):
        return True
    if (is_even and numbers and kind_of_text(line) in ("word", "number")) or (numbers > 1 and not is_value):
        found = f"the lines of {shown}, such as {line[:80]!r}, may have columns between spaces. Pass "
        as_columns, as_one = Remedy("separator", " "), Remedy("separator", ";")
        raise DataError(Message(found, as_columns, " if so, or ", as_one, " for a single column"))
    return False


def _needs_backslash(file: TextIO, dialect: Dialect, start: int) -> bool:
    """Whether a backslash comes before a quote anywhere, and the standard cannot read the file."""
    file.seek(0)
    texts = iter(lambda: file.read(MAX_RECORD_LENGTH) + file.readline(MAX_RECORD_LENGTH), "")
    try:
        if any("\\" in text and f"\\{dialect.quote}" in text for text in texts):
            file.seek(0)
            file.read(start)
            deque(dialect.blocks(file, MAX_RECORD_LENGTH // 8, 0), maxlen=0)
    except BrokenLine:
        return bool(dialect.quote)
    return False


def _kinds(rows: Sequence[Record], width: int) -> list[Counter[str]]:
    columns = zip(*(row.fields for row in rows if len(row.fields) == width), strict=True)
    return [Counter(filter(None, map(kind_of_text, column))) for column in columns] or [Counter()] * width


def _is_typed(kinds: Counter[str]) -> bool:
    return 4 * kinds["word"] < kinds.total()


def _are_years(fields: Sequence[str]) -> bool:
    return bool(fields) and all(re.fullmatch(r"(19|20)\d\d", field) for field in fields)


def _has_numbered_names(record: Record) -> bool:
    """Whether its numbers are years, or count up as the names of columns do."""
    numbers = [field for field in record.fields if kind_of_text(field) == "number"]
    steps = {int(b) - int(a) if (a + b).isdecimal() else 0 for a, b in pairwise(numbers)}
    return _are_years(numbers) or numbers == ["0", "1"] or (len(numbers) > 2 and len(steps) == 1 and min(steps) > 0)


class _Top:
    """The first records as `notes`, the `first` of the table, and the `rows` below it."""

    def __init__(self, text: str, shown: str, options: CsvOptions, dialect: Dialect, records: list[Record]) -> None:
        self._text, self._shown, self._options, self._width = text, shown, options, _usual_width(records)
        self._separator, self._null_values = dialect.separator, set(options.null_values or ())
        if self._has_row_names(records):
            records[0].fields.insert(0, "")
        notes = self._count_notes(records) if options.skip_rows is None else 0
        self.notes, self.first = records[:notes], records[notes]
        names = [field.strip(AROUND_NAMES) for field in self.first.fields]
        self.rows = [row for row in records[notes:] if [field.strip(AROUND_NAMES) for field in row.fields] != names]

    def _has_row_names(self, records: Sequence[Record]) -> bool:
        """R leaves their column out of the header. Unless its quotes show that, the options must."""
        header, *rows = records
        if not rows or len(header.fields) != self._width - 1 or not any(row.fields[-1] for row in rows):
            return False
        is_quoted = all(self._text[record.start] == '"' for record in records)
        if self._options.skip_rows is not None:
            return self._options.header is True or (is_quoted and self._options.header is None)
        # A title over a header is one field short too, and so is a header over a column of decimal commas.
        names, values = self._compare(rows[0], rows[1:])
        is_unsplit = self._separator != "," or all(row.fields[0].isdecimal() for row in rows)
        return is_quoted and is_unsplit and bool(values) and not names and self._options.header is not False

    def _count_notes(self, records: Sequence[Record]) -> int:
        """A header names most columns that have values. The first may go without a name, as an index does."""
        rows = [record.fields for record in records[len(records) // 2 :] if len(record.fields) == self._width]
        used = [place for place in range(1, self._width) if any(row[place] for row in rows)]
        for count, fields in enumerate(record.fields for record in records):
            fits = len(fields) > max(used, default=self._width > 1) and not any(fields[self._width :])
            if fits and (
                2 * sum(bool(fields[at]) for at in used) > len(used) or not used or self._options.header is False
            ):
                return count
        return 0

    def _compare(self, record: Record, rows: Sequence[Record]) -> tuple[list[str], list[str]]:
        """The fields that stand above another kind of value, and those that stand above their own kind."""
        names, values = [], []
        for field, kinds in zip(record.fields, _kinds(rows, self._width), strict=False):
            if field in self._null_values:
                continue
            if (kind := kind_of_text(field)) not in (None, "word") and (kind in kinds or not rows):
                values.append(field)
            elif kind and _is_typed(kinds):
                names.append(field)
        return names, values

    def _line(self, record: Record) -> str:
        text = self._text[record.start : record.end].rstrip("\r\n")
        return f"line {count_lines(self._text[: record.start]) + 1:,} of {self._shown}, {text[:80]!r},"

    def header_and_start(self, known: Collection[str]) -> tuple[list[str] | None, int]:
        """The names, if there are any, and the offset of the first row."""
        last_of_header = self.first
        if self.rows and self._width > 1 and set("".join(self.rows[0].fields)) <= set("-="):
            last_of_header = self.rows.pop(0)
        names, values = self._compare(self.first, self.rows)
        if self._options.skip_rows is None and self._options.header is not False:
            self._check_blank_lines()
        if (is_header := self._options.header) is None:
            self._check_later_headers()
            familiar = sum(field.casefold() in known for field in self.first.fields)
            is_header = 2 * familiar > len(known) or self._is_header(names, values)
        if self.notes and len(names) <= len(values):
            self._check_notes(is_header)
        for note in self.notes[-1:]:
            logging.getLogger("coltile").info("%s is a note above the table", self._line(note))
        if is_header:
            fields = self.first.fields
            return (fields if any(fields[self._width :]) else fields[: self._width]), last_of_header.end
        # The blank lines above the first value of a single column are nulls.
        are_nulls = self._width == 1 and not self._text[: self.first.start].strip('\r\n"')
        return None, 0 if are_nulls else self.first.start

    def _check_notes(self, above_header: bool) -> None:
        """Where no types show the header, lines are skipped only if they cannot be part of the table."""
        note = self.notes[-1]
        set_apart = note.end < self.first.start
        title = len(note.fields) == self._width > 2 and not any(note.fields[1:])
        if not (note.fields[0].startswith("#") or (above_header and (set_apart or title))):
            found = f"{self._line(note)} does not have a field for each column below it. Pass "
            as_note, as_table = Remedy("skip_rows", self.first.number), Remedy("skip_rows", self.notes[0].number)
            otherwise = Message("or else ", as_table)
            if len(note.fields) == self._width - 1:
                as_names = Message(Remedy("skip_rows", note.number), " and ", Remedy("header", True))
                otherwise = Message(as_names, " if it is a header above R's row names,")
            raise DataError(
                Message(found, as_note, " if it is a note, ", otherwise, " or another ", Remedy("separator"))
            )

    def _check_blank_lines(self) -> None:
        """Refuse what may be the header after the last blank line, below notes of the table's width."""
        lines, blank = [self.first, *self.rows], f' \r\n"{self._separator}'
        gaps = [self._text[above.end : row.start] for above, row in pairwise(lines)]
        place = max((place for place, gap in enumerate(gaps, 1) if gap and not gap.strip(blank)), default=0)
        # In a single column, blank lines are nulls.
        if not 0 < place <= min(_MOST_NOTES if self._width > 1 else 1, len(lines) // 2):
            return
        row, *below = lines[place:]
        is_alone = not any(set(row.fields).intersection(each.fields) for each in below)
        if below and is_alone and [*map(kind_of_text, row.fields)] == ["word"] * self._width:
            found = f"{self._line(row)} follows a blank line, and may be the header below notes. Pass "
            as_names = Remedy("skip_rows", row.number)
            as_row = Message(Remedy("skip_rows", self.first.number), " and ", Remedy("header", True))
            raise DataError(Message(found, as_names, " if so, or ", as_row, " if it is a row"))

    def _check_later_headers(self) -> None:
        """Refuse a row that has only words above typed columns: units, or the header below notes of its width."""
        for place, (above, row) in enumerate(pairwise([self.first, *self.rows[:-1][:_MOST_NOTES]])):
            if place and set(map(kind_of_text, row.fields)) - {None, "word"}:
                continue
            names, values = self._compare(row, below := self.rows[place + 1 :])
            words = {name for name in names if not re.search(r"\d", name)}
            alone = len(row.fields) == self._width and not any(words.intersection(each.fields) for each in below)
            # Further down, one word is more likely a value.
            stands_out = not place or len(words) > 1 or above.end < row.start
            is_telling = len(names) * len(below) > 3 or not all(row.fields) or above.end < row.start
            if words and alone and stands_out and is_telling and not values:
                found = f"{self._line(row)} looks like units or a second header. Delete it, or pass "
                as_names, as_row = Remedy("skip_rows", row.number), Remedy("header", True)
                raise DataError(Message(found, as_names, " if it has the names, or ", as_row, " if it is a row"))

    def _has_null(self, record: Record) -> bool:
        """The first column may go without a name, and so may one without numbers or dates."""
        typed = map(_is_typed, _kinds(self.rows, self._width)[1:])
        is_empty = any(is_typed and not field for field, is_typed in zip(record.fields[1:], typed, strict=False))
        return is_empty or not (NULL_WORDS | self._null_values).isdisjoint(filter(None, record.fields))

    def _is_header(self, names: list[str], values: list[str]) -> bool:
        if len(names) > len(values):
            return True
        if values:
            numbered, alike = _has_numbered_names(self.first), sum(map(_has_numbered_names, self.rows))
            if numbered and (names or (len(values) > 1 and _are_years(values) and self.rows and not alike)):
                return True
            if not names and (not numbered or alike == len(self.rows)):
                return False
        else:
            columns = zip(self.first.fields, *(row.fields for row in self.rows), strict=False)
            alike = sum(bool(name) and shape_of(name) in map(shape_of, below) for name, *below in columns)
            if 2 * alike < self._width and not (self.rows and self._has_null(self.first)):
                return True
        found = f"{self._line(self.first)} may be the header or a row. Pass "
        split = Message(", or ", Remedy("separator"), " if it has several fields") if self._width == 1 else ""
        raise DataError(Message(found, Remedy("header", True), " or ", Remedy("header", False), split))
