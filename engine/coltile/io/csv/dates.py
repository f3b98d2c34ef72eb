"""The spellings of dates and times. All values of one shape have their parts in the same places."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.types.dtypes import TICKS_PER_SECOND, storage_dtype, time_unit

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
