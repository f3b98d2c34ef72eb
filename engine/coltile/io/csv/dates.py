"""Recognise dates in spellings that DuckDB does not propose, so that a warning can name their format."""

from contextlib import suppress
from datetime import datetime
from itertools import product

_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|"
    r"aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)\.?"
)
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_YEAR = r"\d\d(\d\d)?"
_DATES = (
    rf"{_DAY}[-/ ]?{_MONTH}[-/, ]*{_YEAR}",
    rf"{_MONTH}[-/ ]{_DAY}[-/, ]+{_YEAR}",
    rf"\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?",
    r"(19|20)\d\d[-/.][01]?\d[-/.][0-3]?\d",
    r"[0-3]?\d[-.][0-3]?\d[-.](19|20)\d\d",
    rf"[0-3]?\d/[0-3]?\d/{_YEAR}",
)
_WEEKDAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_CLOCK = r"([ T,:]+\d\d?[:.]\d\d.{0,24})?"
DATE_LIKE = rf"'(?i)\s*{_WEEKDAY}({'|'.join(_DATES)}){_CLOCK}\s*'"
"""A regular expression, as SQL."""

_WEEKDAY_FORMATS = ("", "%a, ", "%A, ", "%a ")
_DAY_FORMATS = (
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%d/%b/%Y", "%d%b%Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d-%m-%Y", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y"),
)
_CLOCK_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S %z")


def format_of(date: str) -> str:
    """A format that reads this date, or else an example of one."""
    for format in map("".join, product(_WEEKDAY_FORMATS, _DAY_FORMATS, _CLOCK_FORMATS)):
        with suppress(ValueError):
            datetime.strptime(date.strip(), format)
            return format
    return _DAY_FORMATS[0]
