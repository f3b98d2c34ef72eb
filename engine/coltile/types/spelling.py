"""Values as text, in one spelling for tables and messages."""

import re

import pyarrow as pa


def texts(values: pa.Array) -> list[str | None]:
    """None for a null. Floats have the fewest digits that tell them apart in their own type."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    type = values.type
    if pa.types.is_floating(type):
        numbers, present = values.to_numpy(zero_copy_only=False), values.is_valid().to_pylist()
        return [str(number) if is_present else None for number, is_present in zip(numbers, present, strict=True)]
    if pa.types.is_duration(type):
        return [None if ticks is None else f"{ticks} {type.unit}" for ticks in values.cast(pa.int64()).to_pylist()]
    if pa.types.is_temporal(type):
        # Python's own times have no nanoseconds, and no years past 9999.
        return [text and _without_zero_fraction(text) for text in values.cast(pa.string()).to_pylist()]
    if type in (pa.string(), pa.large_string(), pa.string_view()):
        # A file can hold text that is not UTF-8.
        found = values.cast(pa.large_binary()).to_pylist()
        return [None if text is None else text.decode(errors="replace") for text in found]
    return [None if value is None else str(value) for value in values.to_pylist()]


def _without_zero_fraction(time: str) -> str:
    return re.sub(r"\.0+\b", "", time)
