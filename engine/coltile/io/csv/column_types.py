"""The types of CSV columns. DuckDB proposes them, and one is taken only if every value survives it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from coltile.errors import ArgumentError, DataError
from coltile.errors.remedies import Message, Remedy, argument
from coltile.io.csv.dates import DATE_LIKE, format_of
from coltile.types.dtypes import kind_of, value_type

_WHOLE = r"'\s*[-+]?\d+\s*'"
_DAY = r"\s*\d{4}[-/]\d\d?[-/]\d\d?"
_CLOCK = r"\d\d?:\d\d(:\d\d(\.\d{1,6}0*)?)?\s*"
_FINE_CLOCK = r"\d\d?:\d\d(:\d\d(\.\d{1,9}0*)?)?\s*"
_ZONE = r"(Z|UTC|[-+]\d\d(:?\d\d)?)\s*"
_NUMBER_LIKE = r"'\s*[-+(]?[$€£]?\s*[-+]?\d[\d.,'' \x{a0}\x{202f}]*[%$€£)]?\s*'"


class Reading(NamedTuple):
    """One way to read a column."""

    sql: str
    """Of the column's text `v`. It is NULL for a value that this way would refuse or change."""
    type: pa.DataType
    format: str = ""


def _matching(pattern: str, sql_type: str, type: pa.DataType) -> Reading:
    # DuckDB's casts round 1.5 to 2, and drop a zone or a time of day, so the spelling is checked first.
    return Reading(f"CASE WHEN regexp_full_match(v, {pattern}) THEN TRY_CAST(v AS {sql_type}) END", type)


TEXT = Reading("v", pa.string())
_SIGNED = _matching(_WHOLE, "BIGINT", pa.int64())
_UNSIGNED = _matching(_WHOLE, "UBIGINT", pa.uint64())
_BOOLEAN = Reading("TRY_CAST(trim(v) AS BOOLEAN)", pa.bool_())
_TIME = _matching(rf"'\s*{_CLOCK}'", "TIME", pa.time64("us"))
_ISO = (
    _matching(rf"'{_DAY}\s*'", "DATE", pa.date32()),
    _matching(rf"'{_DAY}([ T]{_CLOCK})?'", "TIMESTAMP", pa.timestamp("us")),
    _matching(rf"'{_DAY}([ T]{_FINE_CLOCK})?'", "TIMESTAMP_NS", pa.timestamp("ns")),
    _matching(rf"'{_DAY}[ T]{_CLOCK}{_ZONE}'", "TIMESTAMPTZ", pa.timestamp("us", "UTC")),
    # A cast to TIMESTAMP_NS would ignore the offset, so the seconds and their fraction are read apart.
    Reading(
        rf"CASE WHEN regexp_full_match(v, '{_DAY}[ T]{_FINE_CLOCK}{_ZONE}') THEN TRY("
        r"1000 * epoch_us(CAST(regexp_replace(v, '\.\d+', '') AS TIMESTAMPTZ)) + "
        r"CAST(rpad(regexp_extract(v, '\.(\d+)', 1), 9, '0') AS BIGINT)) END",
        pa.timestamp("ns", "UTC"),
    ),
)


def _float(decimal: str, exact: bool) -> Reading:
    text = "v" if decimal == "." else "translate(v, ',.', '.,')"
    number = f"TRY_CAST({text} AS DOUBLE)"
    if not exact:
        return Reading(number, pa.float64())
    rounded = (
        f"regexp_full_match(v, {_WHOLE}) "
        f"AND NOT coalesce(TRY_CAST(v AS HUGEINT) = TRY_CAST({number} AS HUGEINT), false)"
    )
    return Reading(f"CASE WHEN length(v) < 16 THEN {number} WHEN NOT ({rounded}) THEN {number} END", pa.float64())


def _formatted(format: str) -> Reading:
    if "%z" in format or "%Z" in format:
        type = pa.timestamp("us", "UTC")
    else:
        type = pa.timestamp("us") if any(code in format for code in ("%H", "%I", "%X", "%c")) else pa.date32()
    parsed = "try_strptime(trim(v), '{}')".format(format.replace("'", "''"))
    if "%y" not in format:
        # %Y would take 24 for the year 24.
        parsed = f"CASE WHEN regexp_matches(v, '\\d{{4}}') THEN {parsed} END"
    return Reading(f"CAST({parsed} AS DATE)" if type == pa.date32() else parsed, type, format)


def _swapped(format: str) -> str:
    """The format with day and month exchanged. Nobody writes the year, then the day."""
    return format if format.startswith("%Y") else "%m".join(p.replace("%m", "%d") for p in format.split("%d"))


def proposed(sql_type: str, formats: Collection[str], decimal: str) -> list[Reading]:
    """The readings to try, narrowest first, for a type and the date formats that DuckDB found in a file."""
    if sql_type in ("BIGINT", "UBIGINT", "HUGEINT", "UHUGEINT", "BIGNUM"):
        return [_SIGNED, _UNSIGNED]
    if sql_type == "DOUBLE":
        return [_float(decimal, exact=True)]
    if sql_type == "BOOLEAN":
        # A column of "F" or "N" is as likely to hold a sex or a direction.
        return [Reading(f"CASE WHEN length(trim(v)) > 1 THEN {_BOOLEAN.sql} END", pa.bool_())]
    if sql_type.startswith(("DATE", "TIMESTAMP")):
        return [*_ISO, *(_formatted(each) for format in formats for each in (format, _swapped(format)))]
    return [_TIME] if sql_type == "TIME" else []


def requested(name: str, spec: Any, found: Sequence[Reading], decimal: str) -> list[Reading]:
    """The readings for an entry of `types`: an Arrow type, its name, or a strptime format."""
    if isinstance(spec, str) and "%" in spec:
        return [_formatted(spec)]
    try:
        type = spec if isinstance(spec, pa.DataType) else pa.type_for_alias(spec)
    except (TypeError, ValueError):
        type = pa.null()
    readings: Sequence[Reading]
    match kind_of(type):
        case "text":
            readings = [TEXT]
        case "int":
            readings = [_UNSIGNED if pa.types.is_unsigned_integer(type) else _SIGNED]
        case "float":
            readings = [_float(decimal, exact=False)]
        case "bool":
            readings = [_BOOLEAN]
        case "time":
            readings = [_TIME]
        case "instant":
            zoned = bool(getattr(type, "tz", None))
            readings = [
                reading
                for reading in dict.fromkeys((*_ISO, *(reading for reading in found if reading.format)))
                if bool(getattr(reading.type, "tz", None)) == zoned
                and (pa.types.is_timestamp(type) or pa.types.is_date(reading.type))
            ]
        case _:
            raise ArgumentError(
                Message(
                    argument("types"),
                    f" gives {spec!r} for column {name!r}: use a type such as 'int64', 'float32', 'string', "
                    "'bool', 'date32' or 'timestamp[ms]', or a date format such as '%d/%m/%Y'",
                )
            )
    return [reading._replace(type=value_type(type)) for reading in readings]


@dataclass
class Audit:
    """What all the files' values in one column say about its readings."""

    name: str
    readings: Sequence[Reading]
    forced: bool
    """Whether the user chose the type, so that a value that does not fit is an error."""
    textual: bool
    """Whether DuckDB took it for text in some file."""
    decimal: str
    values: int = 0
    numbers: int = 0
    dates: int = 0
    examples: dict[Any, tuple[str, str]] = field(default_factory=dict)
    """For each test that some value has met, such a value and its file."""

    def _tests(self) -> dict[Any, str]:
        tests: dict[Any, str] = {"any": "true"} | {r: f"({r.sql}) IS NULL" for r in self.readings}
        if self.textual:
            number, other = (_float(mark, exact=False).sql for mark in (self.decimal, self._other_mark))
            tests |= {
                "word": f"({number}) IS NULL",
                "word either way": f"({other}) IS NULL",
                "padded": r"regexp_matches(v, '^\s*(-?0\d|\+\d)|_')",
                "date": f"regexp_full_match(v, {DATE_LIKE})",
                "no date": f"NOT regexp_full_match(v, {DATE_LIKE})",
                "infinite": f"isinf({number})",
                "rounded": f"({_float(self.decimal, exact=True).sql}) IS NULL",
            }
        return tests

    @property
    def _other_mark(self) -> str:
        return "," if self.decimal == "." else "."

    def aggregates(self) -> list[str]:
        """SQL over the column's text `v`, whose results for each file go to `add`."""
        like = f"regexp_full_match(v, {_NUMBER_LIKE}) OR TRY_CAST(v AS DOUBLE) IS NOT NULL"
        numbers = f"count(CASE WHEN {like} THEN 1 END)" if self.textual else "0"
        dates = f"count(CASE WHEN regexp_full_match(v, {DATE_LIKE}) THEN 1 END)" if self.textual else "0"
        return [
            "count(v)",
            numbers,
            dates,
            *(f"min(CASE WHEN {test} THEN v END)" for test in self._tests().values()),
        ]

    def add(self, results: Sequence[Any], file: str) -> None:
        self.values += results[0]
        self.numbers += results[1]
        self.dates += results[2]
        for test, value in zip(self._tests(), results[3:], strict=True):
            if value is not None:
                self.examples.setdefault(test, (value, file))

    def _shown(self, test: Any) -> str:
        value, file = self.examples[test]
        return f"{value[:80]!r} in {file}"

    def _option(self, spec: str) -> Remedy:
        return Remedy("types", {self.name: spec})

    def verdict(self, null_values: Sequence[str]) -> tuple[Reading, str | None]:
        """How to read the column, and what to warn of."""
        fitting = [reading for reading in self.readings if reading not in self.examples]
        if not self.values:
            return fitting[0] if self.forced else Reading("NULL", pa.null()), None
        if self.textual and not fitting:
            # DuckDB takes "inf" for a date, and then the numbers beside it for text.
            if "infinite" in self.examples and not {"padded", "rounded"} & self.examples.keys():
                return _float(self.decimal, exact=True), None
            return TEXT, self._dates_as_text(null_values) or self._numbers_as_text(null_values)
        doubt = self._doubt(fitting)
        if doubt is None:
            return fitting[0], None
        if self.forced:
            raise DataError(Message(f"cannot read column {self.name!r}: ", doubt))
        if self.readings[0].type == pa.bool_():
            return TEXT, None
        return TEXT, Message(f"column {self.name!r} was kept as text: ", doubt)

    def _doubt(self, fitting: Sequence[Reading]) -> str | None:
        if not fitting:
            return self._misfit()
        format = fitting[0].format
        if not format or (self.forced and len(self.readings) == 1):
            return None
        if "%y" in format:
            found = f"{self._shown('any')} has a two-digit year"
            return Message(found, ". Pass its format, as in ", self._option("%d/%m/%y"))
        if _swapped(format) != format and any(reading.format == _swapped(format) for reading in fitting):
            found = f"{self._shown('any')} may have the day or the month first"
            return Message(found, ". Pass ", self._option(format), " or ", self._option(_swapped(format)))
        return None

    def _misfit(self) -> str:
        last, as_text = self.readings[-1], self._option("string")
        if self.forced:
            found = f"{self._shown(last)} is no {last.format or last.type}"
            types, nulls = argument("types"), argument("null_values")
            return Message(found, ". Name another type in ", types, ", or add the value to ", nulls)
        if kind_of(last.type) in ("int", "float"):
            found = f"{self._shown(last)} fits no number type exactly beside the other values"
            return Message(found, ". Pass ", self._option("float64"), " to round, or ", as_text)
        found = f"its values, such as {self._shown('any')}, do not all have one form, or only some have a time zone"
        return Message(found, ". Pass their format, as in ", self._option("%Y-%m-%d %H:%M:%S"), ", or ", as_text)

    def _dates_as_text(self, null_values: Sequence[str]) -> str | None:
        if 2 * self.dates <= self.values:
            return None
        opening = f"column {self.name!r} looks like dates but was read as text"
        keep = Message("or ", self._option("string"), " to keep the text")
        if "no date" in self.examples:
            as_null = Remedy("null_values", [*null_values, self.examples["no date"][0][:80]])
            return Message(
                f"{opening}, because of {self._shown('no date')}. Pass ", as_null, " if that means missing, ", keep
            )
        format = self._option(format_of(self.examples["date"][0]))
        return Message(f"{opening}, such as {self._shown('date')}. Pass their format, as in ", format, ", ", keep)

    def _numbers_as_text(self, null_values: Sequence[str]) -> str | None:
        if 2 * self.numbers <= self.values:
            return None
        opening = f"column {self.name!r} is mostly numbers but was read as text, because of"
        keep = Message("or ", self._option("string"), " to keep the text")
        if "word" not in self.examples:
            shown = self._shown(next(test for test in ("padded", "rounded", "any") if test in self.examples))
            return Message(f"{opening} {shown}. Pass ", self._option("float64"), " for numbers, ", keep)
        found = f"{opening} {self._shown('word')}"
        if "word either way" not in self.examples:
            return Message(found, ". If that is a decimal mark, pass ", Remedy("decimal", self._other_mark))
        as_null = Remedy("null_values", [*null_values, self.examples["word"][0][:80]])
        as_header = Message(Remedy("skip_rows"), " if it belongs to a header further down, ")
        return Message(found, ". Pass ", as_null, " if that means missing, ", as_header, keep)


def audit_of(name: str, found: Sequence[Sequence[Reading]], spec: Any, decimal: str) -> Audit:
    """An empty audit, from the readings proposed in each file and the column's entry in `types`, or None."""
    # Integers before floats, whichever file came first.
    readings = sorted(dict.fromkeys(chain(*found)), key=lambda reading: kind_of(reading.type) == "float")
    if spec is None:
        return Audit(name, readings, forced=False, textual=not all(found), decimal=decimal)
    return Audit(name, requested(name, spec, readings, decimal), forced=True, textual=False, decimal=decimal)
