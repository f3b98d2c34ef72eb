"""Choose the one reading that fits every value of a column, or refuse."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coltile.errors import ArgumentError, DataError, Message, Remedy, argument
from coltile.io.csv.spellings import (
    CLOCK,
    DATES,
    READINGS,
    TEXT,
    Number,
    Reading,
    Values,
    format_of,
    kind_of_text,
    number_of,
    pattern_of,
    shape_of,
)
from coltile.io.csv.text import UNIT_SEPARATOR
from coltile.types.dtypes import NUMBERS, kind_of, value_type

_SAMPLE_VALUES = 1000
_MANY, _FEW = 100, 10
"""So many distinct numbers or dates are no categories, if only so few other values are among them."""
_WIDEST = {"number": [pa.float64(), pa.int64(), pa.string()], "time": [pa.time64("us")]}
_WIDEST["instant"] = _WIDEST["other date"] = [pa.timestamp("us"), pa.timestamp("us", "UTC")]
"""The types to try on a column that is mostly of one kind, so that the value at fault is one that none takes."""
_LIST = re.compile(r"999([.,]999)*")
_ORDERS = {patterns: order for order, patterns in DATES.items()}


def _requested(name: str, spec: Any) -> list[Reading]:
    """For an entry of `types`: an Arrow type, its name, or a format of strptime."""
    if isinstance(spec, str) and "%" in spec and (pattern := pattern_of(spec)):
        parts = pattern.groupindex
        if "hour" not in parts:
            return [Reading(pa.date32(), (pattern,), given=True)]
        timestamp = pa.timestamp("us", "UTC" if "zone" in parts else None)
        return [Reading(timestamp if {"year", "day"} & parts.keys() else pa.time64("us"), (pattern,), given=True)]
    try:
        type = value_type(spec) if isinstance(spec, pa.DataType) else pa.type_for_alias(spec)
    except (TypeError, ValueError):
        type = pa.null()
    if kind_of(type) == "instant":
        return [Reading(type, patterns, given=True) for patterns in DATES.values()]
    if kind_of(type) in ("text", "bool", "time", *NUMBERS):
        return [Reading(type, CLOCK if kind_of(type) == "time" else (), given=True)]
    types = "'int64', 'float32', 'string', 'bool', 'date32' or 'timestamp[ms]'"
    problem = f" gives {spec!r} for column {name!r}: use a type such as {types}, or a format such as '%d/%m/%Y'"
    raise ArgumentError(Message(argument("types"), problem))


class Census:
    """The readings that fit all of a column's values so far."""

    def __init__(self, name: str, spec: Any) -> None:
        self.name, self._spec = name, spec
        self._candidates = READINGS if spec is None else _requested(name, spec)
        self.fitting: dict[tuple[str, str], Sequence[Reading]] = {}
        """For the files with one separator, under one decimal mark."""
        self._sample = pa.nulls(0, pa.string())
        """The first distinct values."""
        self._numbers: dict[str, Number] = {}
        """By shape, for as long as all its values may be numbers."""
        self.marked: dict[tuple[str, str], str] = {}
        """The first such number with a point, and with a comma, in the files with one separator."""

    @property
    def settled(self) -> bool:
        """Whether no later value can change the choice."""
        given_text = kind_of(self._candidates[0].type) == "text"
        return given_text or (len(self._sample) == _SAMPLE_VALUES and not any(self.fitting.values()))

    @property
    def is_given(self) -> bool:
        return self._spec is not None

    @property
    def is_given_whole(self) -> bool:
        return kind_of(self._candidates[0].type) == "int"

    def add(self, strings: pa.Array, separator: str) -> None:
        if len(self._sample) < _SAMPLE_VALUES:
            seen = pa.concat_arrays([self._sample, pc.utf8_slice_codeunits(strings, 0, 100)])
            self._sample = pa.concat_arrays([pc.unique(seen)[:_SAMPLE_VALUES]])
        values = Values(strings)
        for decimal in ".,":
            readings = self.fitting.get((separator, decimal), self._candidates)
            self.fitting[separator, decimal] = readings = [each for each in readings if each.fits(values, decimal)]
            if any(kind_of(each.type) in NUMBERS for each in readings):
                self._numbers |= {shape: found for shape in values.shapes if (found := number_of(shape, decimal))}
                for index, shape in enumerate(values.shapes):
                    if mark := re.search(r"[.,](?=9)", shape):
                        self.marked.setdefault((separator, mark[0]), values.example(index))

    @property
    def are_lists(self) -> bool:
        """Whether its numbers are like 101,102 and 205,310,400, with three digits in every first group."""
        lengths = {len(shape) for shape in self._numbers} - {3}
        return self._spec is None and len(lengths) > 1 and all(map(_LIST.fullmatch, self._numbers))

    def reads_with(self, decimal: str) -> bool:
        """Whether its numbers are numbers of some type under this mark."""
        return all(number_of(shape, decimal) for shape in self._numbers)

    def _doubt(self) -> str | None:
        """Why values that all read as numbers may be something else."""
        units = {number.unit for number in self._numbers.values()}
        # A price may lack its currency, but 0.5 beside 5% is in doubt.
        if len(units := units if "%" in units else units - {""}) > 1:
            return f"its numbers have different units, {' and '.join(map(repr, sorted(units)))}"
        return f"{self._sample[0].as_py()!r} and the others may be lists" if self.are_lists else None

    def refusal(self, found: str, *remedy: str | Remedy) -> DataError:
        as_text = Message("or " if remedy else "", Remedy("types", {self.name: "string"}), " to keep the text")
        return DataError(Message(f"cannot read column {self.name!r}: {found}. Pass ", *remedy, as_text))

    def choose(self, decimals: Mapping[str, str]) -> Reading:
        """Where no reading fits but the column must not be text, the nearest: it fails at the value at fault."""
        given = self._spec is not None
        if not len(self._sample):
            return self._candidates[0] if given else Reading(pa.null())
        groups = [self.fitting[key] for key in decimals.items() if key in self.fitting]
        fitting = [reading for reading in self._candidates if all(reading in group for group in groups)]
        if not given and all(re.fullmatch(r"\(\d+\)", text.as_py()) for text in self._sample):
            # These are as likely to be area codes or footnotes as debts.
            return TEXT
        if fitting and (doubt := self._doubt()):
            if given or len(self._sample) >= _MANY:
                as_numbers = (Remedy("types", {self.name: "int64"}), " for numbers, ") if self.are_lists else ()
                raise self.refusal(doubt, *as_numbers)
            return TEXT
        if fitting:
            return self._one_order(fitting) if fitting[0].patterns in _ORDERS else fitting[0]
        return self._nearest(min(decimals.values()))

    def _nearest(self, decimal: str) -> Reading:
        values, kind = Values(self._sample), self._usual_kind()
        widest = [each for type in _WIDEST.get(kind, ()) for each in READINGS if each.type == type]
        readings = widest if self._spec is None else self._candidates
        misfits = {each: each.read(values, decimal).null_count for each in readings}
        best = min(readings, key=misfits.__getitem__, default=TEXT)
        # Codes such as 20-45-77 have only the shape of dates.
        are_codes = self._spec is None and kind in ("instant", "time") and 2 * misfits[best] > len(self._sample)
        return TEXT if are_codes else best

    def _usual_kind(self) -> str:
        """That of nearly all its values, if they are dates or too many for categories. Else it is "word"."""
        texts = self._sample.to_pylist()
        kind, count = Counter(kind_of_text(text) or "word" for text in texts).most_common(1)[0]
        # Whole numbers among words may be ids, but fractions and dates are not.
        measures = sum(bool(re.search(r"\d[.,]\d", text)) for text in texts) if kind == "number" else count
        few_others = len(texts) - count <= max(_FEW, 0.03 * count) or 2 * min(measures, count) > len(texts)
        return kind if (count >= _MANY and few_others) or (kind == "instant" and count == len(texts)) else "word"

    def _one_order(self, fitting: Sequence[Reading]) -> Reading:
        """Of day, month and year. It must be the only one that fits, or give the same dates as the others."""
        values, example = Values(self._sample), self._sample[0].as_py()
        orders = [each for each in fitting if each.type == fitting[0].type]
        dates = {each: each.read(values, ".").to_numpy(zero_copy_only=False) for each in orders}
        # Days that are taken for years spread the dates over a longer time.
        shortest = [each for each in orders if np.ptp(dates[each]) == min(map(np.ptp, dates.values()))]
        best, *rivals = (each for each in orders if _ORDERS[each.patterns] != "year" or each in shortest)

        def format(reading: Reading) -> Remedy:
            return Remedy("types", {self.name: format_of(example, reading.patterns)})

        for rival in rivals:
            if len(self._sample) == _SAMPLE_VALUES or (dates[rival] != dates[best]).any():
                found = f"{example!r} may have the {_ORDERS[best.patterns]} or the {_ORDERS[rival.patterns]} first"
                raise self.refusal(found, format(best), " or ", format(rival), ", ")
        if "%y" in format_of(example, best.patterns) and dates[best].max() >= np.datetime64("2030"):
            found = f"the year of {self._sample[dates[best].argmax()].as_py()!r} may be of either century"
            raise self.refusal(found, format(best), " for the years 1969 to 2068, ")
        return best

    def misfit(self, value: str, shown: str, decimal: str, null_words: Collection[str]) -> DataError:
        """The error for a value that the chosen reading does not take. `null_words` are those in use."""
        found = f"{value[:80]!r} in {shown} is " + (f"no {self._spec}" if self._spec else "unlike the other values")
        if kind_of_text(value) in ("instant", "other date"):
            found += ", by its spelling or time zone, or the calendar lacks it"
            return self.refusal(found, "their format, as in ", Remedy("types", {self.name: "%d/%m/%Y"}), ", ")
        if number_of(shape_of(value), decimal):
            return self.refusal(found, Remedy("types", {self.name: "float64"}), " for plain numbers, ")
        if kind_of_text(value) == "number":
            return self.refusal(found, Remedy("decimal", ".,".replace(decimal, "")), " if that is their mark, ")
        return self.refusal(
            found, Remedy("null_values", [*sorted(null_words), value[:80]]), " if that means missing, "
        )


def decimal_mark(censuses: Collection[Census], separator: str) -> str:
    """That of the files with this separator: the one that some column needs. It is never guessed from 1,846."""
    marked = {mark: list[Census]() for mark in (".", ",", ".,")}
    for census in censuses:
        marks = "".join(mark for mark in ".," if census.fitting.get((separator, mark)))
        if separator == ";" and marks == "." and census.is_given_whole and census.reads_with(","):
            # Between semicolons, 1,846 is as likely to be a fraction that does not belong in the column.
            marks = ".,"
        if marks and not census.are_lists and census.marked.keys() & {(separator, "."), (separator, ",")}:
            marked[marks].append(census)
    points, commas, either = marked.values()
    if points and (separator == "," or not commas):
        return "."
    if commas and not points and separator != ",":
        # 1,2 may be a list, which must not turn 1.500 into 1500. Semicolons come with decimal commas, though.
        shows_thousands = any((separator, ".") in census.marked for census in commas)
        if separator == ";" or shows_thousands or not any((separator, ".") in each.marked for each in either):
            return ","
    if separator in (",", UNIT_SEPARATOR):
        # These files come with decimal points. But 3.000 is an odd integer, and a single column of a given type may
        # extend one that had decimal commas.
        either = [
            each
            for each in either
            if (separator, ",") in each.marked or (each.is_given_whole if separator == "," else each.is_given)
        ]
    for census in commas or either:
        example = census.marked.get((separator, ",")) or census.marked[separator, "."]
        found = f"{example!r} depends on the decimal mark, which the file leaves in doubt"
        raise census.refusal(found, Remedy("decimal", "."), " or ", Remedy("decimal", ","), ", ")
    return "."
