"""The calendar parts of times, as a clock in the column's own time zone shows them."""

from bisect import bisect_left
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from coltile.columns.column import Column
from coltile.devices import Array
from coltile.errors import ColumnTypeError
from coltile.types.dtypes import TICKS_PER_SECOND, time_unit

DAY = 86_400
WALL_CLOCK = pa.timestamp("s")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EPOCH_WEEKDAY = 3
_PERIOD = 256 * DAY
"""A zone's offsets are looked up for each period of this length that has rows."""
_PERIODS = -2_800, 11_400
"""Those that lie inside Python's years, 1 to 9999."""

# The Gregorian calendar repeats after 400 years. Years that begin in March have their leap day last.
_DAYS_IN_400_YEARS, _DAYS_IN_100_YEARS, _DAYS_IN_4_YEARS = 146_097, 36_524, 1_461
_DAYS_FROM_MARCH_OF_YEAR_0 = 719_468
_MONTH_STARTS_FROM_MARCH = np.cumsum([0, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31])


def zone_of(type: pa.DataType) -> tzinfo | None:
    if getattr(type, "tz", None) is None:
        return None
    try:
        zone: tzinfo = pa.scalar(0, pa.timestamp("s", type.tz)).as_py().tzinfo
    except (LookupError, ValueError) as error:
        raise ColumnTypeError(f"the time zone {type.tz!r} is not known here") from error
    return zone


def part(column: Column, name: str) -> Column:
    """The year, month, day, weekday (Monday is 0), hour or minute."""
    seconds = _local_seconds(column)
    if name in ("hour", "minute"):
        values = seconds % DAY // 3_600 if name == "hour" else seconds % 3_600 // 60
    elif name == "weekday":
        values = (seconds // DAY + _EPOCH_WEEKDAY) % 7
    else:
        values = _date_part(column, seconds // DAY, name)
    return Column.of(column.backend, values.astype(np.int32), column.valid)


def wall_clock(column: Column) -> Column:
    """The whole seconds that a clock in the column's zone shows, as times without a zone."""
    return Column(column.backend, WALL_CLOCK, _local_seconds(column), column.valid)


def _date_part(column: Column, days: Array, name: str) -> Array:
    xp, days = column.backend.xp, days + _DAYS_FROM_MARCH_OF_YEAR_0
    years = 400 * (days // _DAYS_IN_400_YEARS)
    days %= _DAYS_IN_400_YEARS
    # The last century of four, and the last year of four, are a day longer.
    for length, in_years, most in ((_DAYS_IN_100_YEARS, 100, 3), (_DAYS_IN_4_YEARS, 4, 24), (365, 1, 3)):
        whole = xp.minimum(days // length, most)
        years += in_years * whole
        days -= length * whole
    starts = column.backend.upload(_MONTH_STARTS_FROM_MARCH)
    months_from_march = xp.searchsorted(starts, days, side="right") - 1
    if name == "year":
        return years + (months_from_march >= 10)
    return (months_from_march + 2) % 12 + 1 if name == "month" else days - starts[months_from_march] + 1


def _local_seconds(column: Column) -> Array:
    backend, xp, unit = column.backend, column.backend.xp, time_unit(column.type)
    ticks = column.values.astype(np.int64)
    if column.valid is not None:
        ticks = xp.where(column.valid, ticks, 0)
    seconds = ticks * DAY if unit == "D" else ticks // int(TICKS_PER_SECOND[unit])
    if (zone := zone_of(column.type)) is None or not len(column):
        return seconds
    periods = xp.clip(seconds // _PERIOD, *_PERIODS) - _PERIODS[0]
    has_rows = xp.zeros(_PERIODS[1] - _PERIODS[0] + 1, np.bool_)
    has_rows[periods] = True
    numbers = np.flatnonzero(backend.download(has_rows)) + _PERIODS[0]
    changes = [change for number in numbers.tolist() for change in _changes(zone, number)]
    starts, offsets = (backend.upload(np.array(each, np.int64)) for each in zip(*changes, strict=True))
    return seconds + offsets[xp.maximum(xp.searchsorted(starts, seconds, side="right") - 1, 0)]


@lru_cache(maxsize=1 << 12)
def _changes(zone: tzinfo, period: int) -> list[tuple[int, int]]:
    """The second at which each of a period's offsets begins, and that offset. No zone has two changes in a day."""

    def offset(second: int) -> int:
        ahead: Any = (_EPOCH + timedelta(seconds=second)).astimezone(zone).utcoffset()
        return int(ahead.total_seconds())

    changes = [(period * _PERIOD, offset(period * _PERIOD))]
    for start in range(period * _PERIOD, (period + 1) * _PERIOD, DAY):
        if (later := offset(start + DAY)) != changes[-1][1]:
            waited = bisect_left(range(start, start + DAY), True, key=lambda second: offset(second) == later)
            changes.append((start + waited, later))
    return changes
