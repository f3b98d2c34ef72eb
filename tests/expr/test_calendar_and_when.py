"""Calendar parts against Python's datetime, and when() against Polars."""

import datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col, when
from coltile.errors import ColumnTypeError

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")

PARTS = ["year", "month", "day", "weekday", "hour", "minute"]
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
ZONES = {
    None: datetime.UTC,
    "+05:45": datetime.timezone(datetime.timedelta(hours=5, minutes=45)),
    **{name: ZoneInfo(name) for name in ("America/New_York", "Australia/Lord_Howe", "Pacific/Apia")},
}


def parts_of(array, device, names=PARTS):
    ds = ct.from_arrow(pa.table({"t": array}), device=device)
    return (
        ds.with_columns(**{name: getattr(col("t").dt, name)() for name in names}).drop("t").to_arrow().to_pylist()
    )


def expected_parts(moment, names=PARTS):
    return {name: moment.weekday() if name == "weekday" else getattr(moment, name) for name in names}


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize(("unit", "ticks"), [("s", 1), ("ns", 10**9)])
def test_parts_are_those_of_the_zones_own_clock(device, zone, unit, ticks):
    anywhere = np.random.default_rng(0).integers(-4 * 10**9, 6 * 10**9, 500)
    # Every half hour of a year in which all the zones changed, and the second before each.
    half_hours = np.arange(1_293_840_000, 1_325_400_000, 1_800)
    seconds = np.concatenate([anywhere, half_hours, half_hours - 1])[:: 1 if unit == "s" else 7]
    stored = [*(seconds * ticks + ticks - 1).tolist(), None]
    moments = [(EPOCH + datetime.timedelta(seconds=second)).astimezone(ZONES[zone]) for second in seconds.tolist()]
    found = parts_of(pa.array(stored, pa.timestamp(unit, zone)), device)
    assert found == [*map(expected_parts, moments), dict.fromkeys(PARTS)]


@pytest.mark.parametrize("type", [pa.date32(), pa.date64()])
def test_parts_of_dates(device, type):
    ordinals = [1, *range(693_500, 694_100), *range(730_100, 730_600), *range(1, 3_652_059, 997), 3_652_059]
    dates = [datetime.date.fromordinal(ordinal) for ordinal in ordinals]
    assert parts_of(pa.array(dates, type), device, PARTS[:4]) == [expected_parts(date, PARTS[:4]) for date in dates]


def test_parts_that_a_type_lacks_are_refused():
    assert parts_of(pa.array([datetime.time(13, 7)]), "cpu", PARTS[4:]) == [{"hour": 13, "minute": 7}]
    for value, part in [
        (datetime.time(1), "day"),
        (datetime.date.min, "hour"),
        (3, "year"),
        ("2024-01-01", "year"),
    ]:
        with pytest.raises(ColumnTypeError):
            parts_of(pa.array([value]), "cpu", [part])


def test_parts_of_a_discrete_binned_column(device):
    ds = ct.from_arrow(pa.table({"t": [datetime.date(2024, 1, day) for day in (1, 7)]}), device=device)
    assert ds.bin(ds.fit_bins()).with_columns(t=col("t").dt.weekday()).to_arrow()["t"].to_pylist() == [0, 6]


CHOICES = [
    lambda m, text: m.when(m.col("x") > 1).then(m.col("x")).otherwise(0),
    lambda m, text: m.when(m.col("x") > 1).then(m.col("f")).otherwise(m.col("x")),
    lambda m, text: m.when(m.col("x") > 1).then(1.5),
    lambda m, text: m.when(m.col("x") > 1).then(None).otherwise(m.col("s")),
    lambda m, text: (
        m.when(m.col("x") > 2).then(text("high")).when(m.col("x") > 0).then(m.col("s")).otherwise(text(""))
    ),
    lambda m, text: m.when(m.col("s") == "b").then(m.col("x") > 1).otherwise(False),
    lambda m, text: m.when(m.col("x") > 2).then(1).when(m.col("x") > 1).then(2) * 10,
]
TABLE = pa.table(
    {"x": [0, 1, 2, 3, None, 2], "f": [0.5, None, None, 2.5, 1, 0], "s": ["a", None, "b", "c", "b", "d"]}
)


@pytest.mark.parametrize("choice", CHOICES, ids=range(len(CHOICES)))
def test_when_equals_polars(device, choice):
    found = ct.from_arrow(TABLE, device=device).with_columns(r=choice(ct, str)).to_arrow()["r"]
    assert found.to_pylist() == pl.from_arrow(TABLE).select(r=choice(pl, pl.lit))["r"].to_list()


def test_when_on_binned_columns(device):
    ds = ct.from_arrow(TABLE, device=device)
    binned = ds.bin(ds.fit_bins(["x", "s"]))
    choice = when(col("x").raw() >= 2).then(col("s")).otherwise("none")
    assert binned.with_columns(r=choice).codes().to_arrow()["r"].to_pylist() == [
        "none",
        "none",
        "b",
        "c",
        "none",
        "d",
    ]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (when(col("x")).then(1), "boolean test"),
        (when(col("x") > 1), r"add \.then"),
        (when(col("x") > 1).then("a").otherwise(1), "no common type"),
    ],
)
def test_a_senseless_when_is_refused(choice, message):
    with pytest.raises(ColumnTypeError, match=message):
        ct.from_arrow(TABLE).with_columns(r=choice)
