"""The table of readings: the types that text can have, and the spellings that each takes.

Values are judged by their shape, which has a 9 for each digit but a leading zero. A column of numbers or dates has
few shapes however long it is, so Python looks at each shape, and only Arrow and NumPy at each row.
"""

import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.io.csv.dates import CLOCK, DATES, LIKE_A_DATE, Patterns, first_match, read_times
from coltile.types.dtypes import NUMBERS, kind_of, storage_dtype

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
_NINES = bytes.maketrans(b"012345678", b"999999999")


class Values:
    """Strings that are neither null nor empty, with their distinct shapes and the index of each one's."""

    def __init__(self, strings: pa.Array) -> None:
        _, offsets, data = strings.buffers()
        starts = np.frombuffer(offsets, np.int32, len(strings), 4 * strings.offset)
        shapes = np.frombuffer(bytearray(data).translate(_NINES), np.uint8)
        shapes[starts[np.frombuffer(data, np.uint8)[starts] == ord("0")]] = ord("0")
        buffers = [None, offsets, pa.py_buffer(shapes)]
        encoded = pa.Array.from_buffers(
            pa.string(), len(strings), buffers, offset=strings.offset
        ).dictionary_encode()
        self.strings, self.shapes, self.indices = (
            strings,
            encoded.dictionary.to_pylist(),
            encoded.indices.to_numpy(),
        )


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
        fitting = (int(n) if n == n.to_integral() and limits.min <= n <= limits.max else None for n in numbers)
        return pa.array(fitting, type)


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
