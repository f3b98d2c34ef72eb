"""Guess a file's separator, quote and leading notes from its first records, and say what is in doubt."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise, zip_longest

from coltile.errors.remedies import Message, Remedy
from coltile.io.csv.options import CsvOptions
from coltile.io.csv.records import Record, Syntax, lines_of

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
"""What DuckDB is given for a file of one column, whose lines may hold any of the usual ones."""
_SAMPLE_RECORDS = 2048
_SAMPLE_LENGTH = 1 << 19
_LEAST_SAMPLE_RECORDS = 8
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Guess:
    """One way to read a file."""

    syntax: Syntax
    width: int
    skip_lines: int
    """How many lines come before the header, or before the first row."""
    misfits: int
    """How many records of the sample it skips or cannot read."""
    doubts: tuple[Message, ...] = ()

    def doubting(self, *pieces: str | Remedy) -> "Guess":
        return replace(self, doubts=(*self.doubts, Message(*pieces)))


def guesses(path: str, shown: str, options: CsvOptions) -> list[Guess]:
    """The ways to read a file, likeliest first. They differ in their quotes, which the sample may lack."""
    guesser = _Guesser(path, shown, options)
    found = [guesser.under(quote, escape) for quote, escape in _quotings(options)]
    best = min(found, key=lambda guess: guess.misfits)
    shape = best.syntax.separator, best.width, best.skip_lines
    alike = [guess for guess in found if (guess.syntax.separator, guess.width, guess.skip_lines) == shape]
    return alike if options.quote is not None else guesser.with_quotes_weighed(alike)


def _quotings(options: CsvOptions) -> list[tuple[str, str]]:
    """Pairs of a quote and its escape. The standard's come first, to read all that a standard writer made."""
    quotes = ['"', "", "'"] if options.quote is None else [options.quote]
    usable = [quote for quote in quotes if not quote or quote not in (options.separator or "")]
    return [(quote, escape) for quote in usable for escape in ([quote, "\\"] if quote else [""])]


class _Guesser:
    def __init__(self, path: str, shown: str, options: CsvOptions) -> None:
        self._path, self._shown, self._options = path, shown, options
        with lines_of(path) as lines:
            top = list(islice(lines, _LEAST_SAMPLE_RECORDS))
        hint = _EXCEL_HINT.fullmatch(top[0]) if top else None
        self._separator = options.separator or (hint[1] if hint else None)
        self._skip_rows = max(options.skip_rows or 0, 1 if hint else 0)
        self._start = self._lines_in(self._skip_rows, self._separator or max(_SEPARATORS, key="".join(top).count))

    def _lines_in(self, rows: int, separator: str) -> int:
        """A note in quotes can have several lines. After a broken quote, each line counts as a row."""
        more = 0
        with lines_of(self._path) as lines:
            for record in islice(Syntax(separator, *_quotings(self._options)[0]).records(lines), rows):
                if record.fault:
                    break
                more += len(record.lines) - 1
        return rows + more

    def _sample(self, syntax: Syntax, start: int) -> Iterator[Record]:
        length = 0
        with lines_of(self._path, start) as lines:
            for count, record in enumerate(islice(syntax.records(lines), _SAMPLE_RECORDS)):
                yield record
                length += sum(map(len, record.lines))
                if length > _SAMPLE_LENGTH and count >= _LEAST_SAMPLE_RECORDS:
                    return

    def under(self, quote: str, escape: str) -> Guess:
        """The best separator for one way of quoting."""
        separators = [self._separator] if self._separator else [each for each in _SEPARATORS if each != quote]
        tables = [table for each in separators if (table := self._table(Syntax(each, quote, escape)))]
        if not tables:
            return self._one_column(Syntax(self._separator or _NO_SEPARATOR, quote, escape))
        others = [table for table in tables if table.syntax.separator != self._options.decimal]
        best, *rivals = sorted(others or tables, key=lambda table: (table.misfits, -table.width))
        if not rivals or rivals[0].misfits > best.misfits:
            return best
        chosen, rival = best.syntax.separator, rivals[0].syntax.separator
        found = f"{self._shown} was split at {chosen!r}, but {rival!r} splits its lines as evenly"
        return best.doubting(found, ". Pass ", Remedy("separator", chosen), " or ", Remedy("separator", rival))

    def _table(self, syntax: Syntax) -> Guess | None:
        """The reading as several columns, if most records bear it out."""
        sample = list(self._sample(syntax, self._start))
        filled = [record for record in sample if not record.empty]
        if (shape := _shape(filled, notes=self._options.skip_rows is None)) is None:
            return None
        first, width = shape
        notes, rows = filled[:first], filled[first:]
        unfit = [record for record in rows if not record.fits(width)]
        if not self._separator and 2 * len(unfit) >= len(rows) + (not first):
            return None
        # A first row of only separators is data if the file is said to have no header.
        keeps_empty = self._options.header is False and not notes
        skipped = next(
            place
            for place, record in enumerate(sample)
            if record is rows[0] or (keeps_empty and record.fits(width))
        )
        skip_lines = self._start + sum(len(record.lines) for record in sample[:skipped])
        table = Guess(syntax, width, skip_lines, len(notes) + len(unfit))
        if not notes:
            return table
        found = f"{self._shown} was read from line {skip_lines + 1:,} on: {notes[-1].shown} was skipped as a note"
        as_notes, as_data = Remedy("skip_rows", self._skip_rows + skipped), Remedy("skip_rows", 0)
        return table.doubting(found, ". Pass ", as_notes, " if the table starts there, or else ", as_data)

    def _one_column(self, syntax: Syntax) -> Guess:
        sample = list(self._sample(syntax, self._start))
        # Further down, a blank line is a null.
        blanks = next((place for place, record in enumerate(sample) if not record.blank), 0)
        skipped = 0 if self._options.header is False else blanks
        unfit = [record for record in sample if not record.fits(1) or _has_separator(record.fields[0], syntax)]
        column = Guess(syntax, 1, self._start + skipped, len(unfit))
        if self._separator or not sample:
            return column
        found = f"{self._shown} was read as one column, from {sample[blanks].shown} on"
        effect = "a row with too few or too many fields is then reported"
        return column.doubting(found, ". Pass ", Remedy("separator"), f", such as ',' or ';': {effect}")

    def with_quotes_weighed(self, alike: Sequence[Guess]) -> list[Guess]:
        """Put single quotes first where a column seems to use them, and doubt all but the standard's."""
        standard = replace(alike[0].syntax, quote='"', escape='"')
        rows = [record.fields for record in self._sample(standard, alike[0].skip_lines)]
        columns = [[field.strip() for field in column if field] for column in zip_longest(*rows)]
        fields = [field for column in columns for field in column]
        example = next((field for field in fields if _in_quotes(field, "'")), None)
        if any(_in_quotes(field, '"') for field in fields):
            example = None
        if example and any(map(_single_quoted, columns)):
            alike = sorted(alike, key=lambda guess: guess.syntax.quote != "'")
        return [self._with_quote_doubted(guess, example) for guess in alike]

    def _with_quote_doubted(self, guess: Guess, in_singles: str | None) -> Guess:
        single, double, none = (Remedy("quote", quote) for quote in ("'", '"', ""))
        if guess.syntax.quote == "'":
            found = f"the apostrophes in {self._shown} were taken for quotes"
            return guess.doubting(found, ". Pass ", single, " if they are, or ", double, " if they are text")
        if not guess.syntax.quote:
            found = f"the quotes in {self._shown} do not enclose whole fields, so they were kept as text"
            return guess.doubting(found, ". Pass ", none, " if they are text, or ", double, " to find the line")
        if in_singles:
            found = f"the apostrophes around {in_singles[1:-1][:80]!r} in {self._shown} were kept as text"
            return guess.doubting(found, ". Pass ", double, " if they are text, or ", single, " if they are quotes")
        return guess


def _shape(records: Sequence[Record], notes: bool) -> tuple[int, int] | None:
    """Which record a table of several columns starts at, and its width. Without `notes`, it starts at once."""
    widths = [len(record.fields) for record in records]
    cells = Counter({width: (width - 1) * count for width, count in Counter(widths).items() if width > 1})
    if not cells:
        return None
    ((width, _),) = cells.most_common(1)
    if not notes:
        width = widths[0] or width
        return (0, width) if width > 1 else None
    # A lone note can have the table's width by chance.
    first = next((place for place, pair in enumerate(pairwise(widths)) if pair == (width, width)), 0)
    if first and widths[first - 1] > 1 and all(record.fits(widths[first - 1]) for record in records[first:]):
        # The rows end in a separator, and the header does not.
        first -= 1
    return (first, widths[first] or width) if widths[first] != 1 else None


def _in_quotes(field: str, quote: str) -> bool:
    return len(field) > 1 and field[0] == field[-1] == quote


def _single_quoted(column: Sequence[str]) -> bool:
    """Whether some values are in apostrophes, and one of those has a doubled one or all others are plain words."""
    quoted = {field for field in column if _in_quotes(field, "'")}
    plain = not any(" " in field or "'" in field for field in column if field not in quoted)
    return bool(quoted) and (plain or any("''" in field for field in quoted))


def _has_separator(field: str, syntax: Syntax) -> bool:
    return not _in_quotes(field.strip(), syntax.quote) and any(each in field for each in _SEPARATORS)
