"""The table of readings: the types that text can have, and the spellings that each takes.

Values are judged by their shape, which has a 9 for each digit but a leading zero. A column of numbers or dates has
few shapes however long it is, so Python looks at each shape, and only Arrow and NumPy at each row.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.types.dtypes import NUMBERS, TICKS_PER_SECOND, kind_of, storage_dtype, time_unit

# Dates and times. All values of one shape have their parts in the same positions.

Patterns: TypeAlias = tuple[re.Pattern[str], ...]
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DIRECTIVES = {
    "Y": r"(?P<year>\d{4})",
    "y": r"(?P<year>\d\d)",
    "m": r"(?P<month>\d\d?)",
    "b": r"(?P<name>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|(?:nov|dec)(?:ember)?)\.?",
    "d": r"(?P<day>\d\d?)",
    "a": r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}",
    "H": r"(?P<hour>\d\d?)",
    "M": r"(?P<minute>\d\d)",
    "S": r"(?P<second>\d\d)",
    "f": r"(?P<fraction>\d{1,9})",
    "p": r"(?P<half>[ap]\.?m\.?)",
    "z": r"(?P<zone>Z|UTC|GMT|(?:UTC|GMT)?(?P<sign>[-+])(?P<zone_hour>\d\d)(?::?(?P<zone_minute>\d\d))?(?: UTC)?)",
    "%": "%",
}
_SYNONYMS = {"B": "%b", "A": "%a", "I": "%H", "Z": "%z", "e": "%d", "F": "%Y-%m-%d", "T": "%H:%M:%S"}
_YEAR = r"(?P<year>\d{4}|\d\d)"
_CLOCK = r"%H[:.]%M(?:[:.]%S(?:[.,:]%f)?)?(?:[ \N{NARROW NO-BREAK SPACE}]?%p)?"
_NO_VERSION = r"(?=\d+/|\d\d.\d\d.|\d+.\d+.\d{4})"
"""1.2.10 is no date."""
_DATES = {
    "plain": [
        r"%Y(?P<mark>[-/.])%m(?P=mark)%d",
        r"%Y[-/ ]%b[-/ ]%d",
        rf"%d(?:st|nd|rd|th|\.)?[-/ ]?%b[-/, ]*{_YEAR}",
        rf"%b[-/ ]+%d(?:st|nd|rd|th)?[-/, ]+{_YEAR}",
    ],
    "day": [rf"{_NO_VERSION}%d(?P<mark>[-/.])%m(?P=mark){_YEAR}"],
    "month": [rf"{_NO_VERSION}%m(?P<mark>[-/.])%d(?P=mark){_YEAR}"],
    "year": [r"%y(?P<mark>[-/.])(?P<month>\d\d)(?P=mark)(?P<day>\d\d)"],
}


def _compiled(template: str) -> re.Pattern[str]:
    return re.compile(re.sub("%(.)", lambda found: _DIRECTIVES[found[1]], template), re.IGNORECASE | re.ASCII)


CLOCK = (_compiled(rf"(?=\d+:\d\d(?![.,])){_CLOCK}"),)
DATES = {
    order: tuple(_compiled(rf"(?:%a,? )?{date}(?:(?:T|:|,? +){_CLOCK}(?: ?%z)?)?") for date in dates)
    for order, dates in _DATES.items()
}
"""The spellings that leave no doubt, and the others by what comes first in them."""
LIKE_A_DATE = re.compile(
    r"(?=.*\b9999\b)(?=.*\d:99).{12,40}|\d9?\.?[- ][A-Z]?[^\W\dA-Z]{2,9}\.?[- ]9999|9999年.*日"
)


def pattern_of(format: str) -> re.Pattern[str] | None:
    """For a format of strptime, unless it has a directive that is not known here, or the same part twice."""
    format = re.sub("%-?(.)", lambda found: _SYNONYMS.get(found[1], f"%{found[1]}"), format)
    template = re.sub(r"\d", r"\\d", re.escape(format)).replace("\\ ", " +")
    try:
        return _compiled(template)
    except (KeyError, re.error):
        return None


def format_of(date: str, patterns: Patterns) -> str:
    found = first_match(date, patterns)
    assert found
    parts = found.groupdict()
    directives = {"name": "%b", "month": "%m", "day": "%d", "minute": "%M", "second": "%S", "fraction": "%f"}
    directives |= {"year": "%Y" if len(parts["year"]) == 4 else "%y", "hour": "%I" if parts["half"] else "%H"}
    directives |= {"half": "%p", "zone": "%z"}
    format = date
    for part in sorted(filter(parts.get, directives), key=found.start, reverse=True):
        format = format[: found.start(part)] + directives[part] + format[found.end(part) :]
    return re.sub(f"^{_DIRECTIVES['a']}", "%a", format, flags=re.IGNORECASE)


def first_match(text: str, patterns: Patterns) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(text) for pattern in patterns)), None)


def read_times(
    strings: pa.Array, shapes: Mapping[int, str], indices: NDArray[Any], patterns: Patterns, type: pa.DataType
) -> pa.Array:
    """Null where `shapes` lacks the index, or the calendar, the clock or the type lacks the time."""
    ticks, valid = np.zeros(len(strings), storage_dtype(type)), np.zeros(len(strings), bool)
    for index, rows in enumerate(np.split(np.argsort(indices, kind="stable"), np.cumsum(np.bincount(indices)))):
        if index in shapes and (found := first_match(shapes[index], patterns)):
            text = np.frombuffer(strings.take(rows).buffers()[2], np.uint8, len(rows) * len(found.string.encode()))
            ticks[rows], valid[rows] = _read_shape(text.reshape(len(rows), -1), found, type)
    return pa.array(ticks, mask=~valid).view(type)


def _read_shape(text: NDArray[np.uint8], found: re.Match[str], type: pa.DataType) -> tuple[Any, Any]:
    parts = {part: spelled.lower() for part, spelled in found.groupdict().items() if spelled}

    def number(part: str, default: int = 0) -> Any:
        if part not in parts:
            return np.int64(default)
        start, digits = len(found.string[: found.start(part)].encode()), len(parts[part])
        return (text[:, start : start + digits] - ord("0")) @ 10 ** np.arange(digits)[::-1]

    year = number("year", 1970)
    if len(parts.get("year", "")) == 2:
        year += np.where(year < 69, 2000, 1900)
    month = _MONTHS.index(parts["name"][:3]) + 1 if "name" in parts else number("month", 1)
    months = (12 * (year - 1970) + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (number("day", 1) - 1).astype("m8[D]")
    valid = (days.astype("M8[M]") == months) & (month >= 1) & (month <= 12) & (year >= 1)

    hour, minute, second = number("hour"), number("minute"), number("second")
    valid &= (hour <= (12 if "half" in parts else 23)) & (minute < 60) & (second < 60)
    if "half" in parts:
        hour = hour % 12 + 12 * parts["half"].startswith("p")
    offset = (60 * number("zone_hour") + number("zone_minute")) * (-1 if parts.get("sign") == "-" else 1)
    seconds = 86_400 * days.astype(np.int64) + 3600 * hour + 60 * (minute - offset) + second
    if pa.types.is_date(type):
        return (seconds // 86_400 if type == pa.date32() else 1000 * seconds), valid & ("hour" not in parts)
    per_second = int(TICKS_PER_SECOND[time_unit(type)])
    ticks, rest = np.divmod(number("fraction") * 10 ** (9 - len(parts.get("fraction", ""))), 10**9 // per_second)
    return seconds * per_second + ticks, valid & (rest == 0) & (abs(seconds) < (2**63 - 1) // per_second)


# Numbers, booleans and nulls

_NULL_WORDS = (
    *("NA", "N/A", "n.a.", "NaN", "NaT", "<NA>", "NULL", "(null)", "[null]", "<null>", r"\N", "None", "nil"),
    *("missing", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "0000-00-00", "0000-00-00 00:00:00"),
    *("#N/A", "#NA", "#NV", "#N/D", "#N/B", "#DIV/0!", "#VALUE!", "#WERT!", "#NUM!", "#REF!", "#NAME?", "#NULL!"),
    *(".", "..", *(f".{letter}" for letter in "_abcdefghijklmnopqrstuvwxyz")),
)
NULL_WORDS = frozenset(case(word) for word in _NULL_WORDS for case in (str, str.lower, str.upper, str.title))
"""Those of R, pandas, databases, spreadsheets, SAS and Stata."""
_BOOLEANS = dict.fromkeys(["true", "yes", "t", "y", "1"], True) | dict.fromkeys(
    ["false", "no", "f", "n", "0"], False
)
_MINUS = "\N{MINUS SIGN}\N{EN DASH}-"
_SPACE = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽₺₪¢]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL|kr\.?|zł|Kč"
_NUMBERS = {
    decimal: re.compile(
        rf"""(?P<sign>[(+{_MINUS}])? (?:(?P<before>{_CURRENCY})[{_SPACE}]*)? (?P<inner>[(+{_MINUS}])?
        (?=[{decimal}]?\d) (?P<whole> \d* | 9{{1,3}}(?:[{other}'\u2019{_SPACE}]999)+ | {lakhs} )
        (?P<fraction> (?:[{decimal}]9*)? (?:[eE](?:[-+]9{{1,3}}|99?))? ) (?P<trailing>-)?
        (?:[{_SPACE}]?(?P<after>%|{_CURRENCY}) | [{_SPACE}](?P<word>[a-zµ°][A-Za-z/²³]{{0,7}}))?
        (?P<closing>\))?""",
        re.VERBOSE | re.ASCII,
    )
    for decimal, other, lakhs in [(".", ",", "99?(?:,99)+,999"), (",", ".", "(?!)")]
}
_LONG_ID = 10**11
_NINES = bytes.maketrans(b"012345678", b"999999999")


class Values:
    """Strings that are neither null nor empty, with their distinct shapes and the index of each one's."""

    def __init__(self, strings: pa.Array) -> None:
        _, offsets, data = strings.buffers()
        starts = np.frombuffer(offsets, np.int32, len(strings), 4 * strings.offset)
        shapes = np.frombuffer(bytearray(data).translate(_NINES), np.uint8)
        shapes[starts[np.frombuffer(data, np.uint8)[starts] == ord("0")]] = ord("0")
        buffers = [None, offsets, pa.py_buffer(shapes)]
        encoded = pc.dictionary_encode(pa.Array.from_buffers(pa.string(), len(strings), buffers, 0, strings.offset))
        self.strings = strings
        self.shapes, self.indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def example(self, index: int) -> str:
        """The first value of a shape."""
        return str(self.strings[np.argmax(self.indices == index)])


def shape_of(value: str) -> str:
    return "0" * value.startswith("0") + value.removeprefix("0").encode().translate(_NINES).decode()


class Number(NamedTuple):
    """The spelling of a number."""

    fraction: bool
    long: bool = False
    """Whether it is an integer that a float may round."""
    doubtful: bool = False
    """Whether a number would lose something of it: a leading zero, a telephone's plus, a unit such as kg."""
    unit: str = ""
    marks: frozenset[str] = frozenset()
    """The characters that Arrow's casts do not take."""


@lru_cache(1 << 12)
def number_of(shape: str, decimal: str) -> Number | None:
    if re.fullmatch(r"[-+]?(inf|infinity|nan)", shape, re.IGNORECASE):
        return Number(fraction=True)
    if not (found := _NUMBERS[decimal].fullmatch(shape)):
        return None
    signs = "".join(filter(None, found.group("sign", "inner", "trailing")))
    unit, *more_units = list(filter(None, found.group("before", "after", "word"))) or [""]
    if len(signs) > 1 or more_units or (signs == "(") != bool(found["closing"]):
        return None
    digits, fraction = sum(map(str.isdigit, found["whole"])), bool(found["fraction"])
    doubtful = (
        found["whole"].startswith("09") or bool(found["word"]) or (signs == "+" and digits > 8 and not fraction)
    )
    marks = set(shape.replace(unit, "")) - set("09eE-" + "." * (decimal == ".")) | set(found["trailing"] or "")
    return Number(fraction, digits > 15 and not fraction, doubtful, unit, frozenset(marks))


def kind_of_text(text: str) -> str | None:
    """What one value looks like under either decimal mark, or None for a null word."""
    if not text or text in NULL_WORDS:
        return None
    return _kind_of_shape(shape_of(text)) if len(text) < 100 else "word"


@lru_cache(1 << 12)
def _kind_of_shape(shape: str) -> str:
    if number_of(shape, ".") or number_of(shape, ","):
        return "number"
    if any(first_match(shape, patterns) for patterns in DATES.values()):
        return "instant"
    if first_match(shape, CLOCK):
        return "time"
    return "bool" if BOOLEAN.takes(shape, ".") else "other date" if LIKE_A_DATE.fullmatch(shape) else "word"


@dataclass(frozen=True)
class Reading:
    type: pa.DataType
    patterns: Patterns = ()
    """The shapes of dates, times or text."""
    given: bool = False
    """Whether the user chose the type, which settles what a guess leaves in doubt."""

    def takes(self, shape: str, decimal: str) -> bool:
        if self.patterns:
            found = first_match(shape, self.patterns)
            return bool(found and bool(found.groupdict().get("zone")) == bool(getattr(self.type, "tz", None)))
        if self.type == pa.bool_():
            # A column of "F" or "N" is as likely to hold a sex or a direction.
            spelled_out = len(shape) > 1 and shape.lower() in _BOOLEANS
            return self.given or spelled_out
        if len(shape) > 400 or not (number := number_of(shape, decimal)):
            return False
        return self.given or not (number.doubtful or (number.fraction and kind_of(self.type) == "int"))

    def fits(self, values: Values, decimal: str) -> bool:
        if not all(self.takes(shape, decimal) for shape in values.shapes):
            return False
        if kind_of(self.type) in NUMBERS and max(map(len, values.shapes)) < 16 and self.type != pa.uint64():
            # Only the values tell whether a fraction is whole, and so which mark a column of integers needs.
            numbers = filter(None, (number_of(shape, decimal) for shape in values.shapes))
            if kind_of(self.type) == "float" or not any(number.fraction for number in numbers):
                return True
        return not self.read(values, decimal).null_count

    def read(self, values: Values, decimal: str) -> pa.Array:
        """Null for each value that this reading does not take, or would change."""
        taken = np.array([self.takes(shape, decimal) for shape in values.shapes])
        strings = values.strings if taken.all() else pc.if_else(taken[values.indices], values.strings, None)
        match kind_of(self.type):
            case "text":
                return strings
            case "bool":
                words = pc.index_in(pc.ascii_lower(strings), pa.array(list(_BOOLEANS)))
                return pa.array(_BOOLEANS.values()).take(words)
            case "instant" | "time":
                shapes = {index: values.shapes[index] for index in np.flatnonzero(taken).tolist()}
                return read_times(values.strings, shapes, values.indices, self.patterns, self.type)
        numbers = [number_of(shape, decimal) if taken[at] else None for at, shape in enumerate(values.shapes)]
        plain = _plain(strings, list(filter(None, numbers)), decimal)
        if kind_of(self.type) == "int":
            return _integers(plain, self.type)
        floats = plain.cast(pa.float64()).cast(self.type)
        sizes = np.abs(floats.to_numpy(zero_copy_only=False))
        finite = np.array(["inf" not in shape.lower() for shape in values.shapes])[values.indices]
        changed = np.isinf(sizes) & finite
        if not self.given and any(long := [bool(number and number.long) for number in numbers]):
            rows = np.flatnonzero(np.array(long)[values.indices])
            changed[rows] = [float(text) != int(text) for text in plain.take(rows).to_pylist()]
        return pc.if_else(changed, None, floats) if changed.any() else floats


def _plain(strings: pa.Array, numbers: list[Number], decimal: str) -> pa.Array:
    """The same numbers as Arrow's casts take them."""
    marks = {mark for number in numbers for mark in number.marks}
    for unit in {number.unit for number in numbers} - {""}:
        strings = pc.replace_substring(strings, unit, "")
    for mark in marks - {decimal, "-"}:
        strings = pc.replace_substring(strings, mark, "-" if mark in f"({_MINUS}" else "")
    if "-" in marks:
        strings = pc.replace_substring_regex(strings, "^(.*)-$", r"-\1")
    return pc.replace_substring(strings, ",", ".") if decimal in marks else strings


def _integers(plain: pa.Array, type: pa.DataType) -> pa.Array:
    try:
        return plain.cast(type)
    except pa.ArrowInvalid:
        # Arrow does not say which value is out of range, and takes neither 12.0 nor 1e+05.
        limits = np.iinfo(storage_dtype(type))
        numbers = (Decimal(text or "nan") for text in plain.to_pylist())
        fitting = (int(n) if _is_whole(n) and limits.min <= n <= limits.max else None for n in numbers)
        return pa.array(fitting, type)


def _is_whole(number: Decimal) -> bool:
    """A spreadsheet writes a long id as 1.23457E+12, which has lost its last digits."""
    _, digits, exponent = number.as_tuple()
    is_cut_short = isinstance(exponent, int) and exponent > 0 and len(digits) > 1 and abs(number) >= _LONG_ID
    return number == number.to_integral() and not is_cut_short


TEXT, BOOLEAN = Reading(pa.string()), Reading(pa.bool_())
_INSTANTS = (pa.date32(), *(pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("us", "ns")))
READINGS = (
    BOOLEAN,
    Reading(pa.int64()),
    Reading(pa.uint64()),
    Reading(pa.string(), (re.compile(r"\+?[09]+"),)),
    Reading(pa.float64()),
    *(Reading(pa.time64(unit), CLOCK) for unit in ("us", "ns")),
    *(Reading(type, patterns) for type in _INSTANTS for patterns in DATES.values()),
)
"""The first that fits is taken. Digits that no integer keeps, as in 007, are text."""
