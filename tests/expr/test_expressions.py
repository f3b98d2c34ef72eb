"""Expressions, `filter` and `map_batches`."""

import operator
import pickle
from datetime import UTC, date, datetime, time, timedelta
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import Expr, col
from coltile.errors import ArgumentError, ColumnTypeError
from tests.support import reference

INF, NAN = np.inf, np.nan
X, Y = col("x"), col("y")
FLOATS = ["float16", "float32", "float64"]
TYPES = ["int8", "uint8", "int32", "int64", "uint64", *FLOATS]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.fixture
def compute(device):
    def run(expr, **columns):
        ds = ct.from_arrow(pa.table(columns), device=device).with_columns(result=expr).select("result")
        table = ds.to_arrow()
        assert table.schema == ds.schema
        return table["result"]

    return run


def assert_column(found, values, type=None):
    expected = values if isinstance(values, pa.Array) else pa.array(values, type)
    assert found.type == expected.type
    assert reference.spelled(found) == reference.spelled(expected)


def awkward(type):
    if type in FLOATS:
        return np.array([-INF, -7.5, -0.0, 0, 0.1, 1, 3, 60_000, INF, NAN], type)
    low, high = np.iinfo(type).min, np.iinfo(type).max
    return np.array([low, low + 1, -1 if low else high // 2 + 1, 0, 1, 7, high // 2, high], type)


def all_pairs(first, second):
    return np.repeat(awkward(first), len(awkward(second))), np.tile(awkward(second), len(awkward(first)))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod"])
@np.errstate(all="ignore")
def test_arithmetic_on_floats_is_numpys(compute, name):
    function = getattr(operator, name)
    for types in product(TYPES, repeat=2):
        if name == "truediv" or set(types) & set(FLOATS):
            x, y = all_pairs(*types)
            assert_column(compute(function(X, Y), x=x, y=y), function(x, y))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod"])
def test_integer_arithmetic_is_pythons_or_is_refused(compute, name):
    function = getattr(operator, name)
    for types in product(["int8", "uint32", "int32", "int64", "uint64"], repeat=2):
        result = "uint64" if name != "sub" and "uint64" in types and all("u" in each for each in types) else "int64"
        x, y = all_pairs(*types)
        pairs = list(zip(x.tolist(), y.tolist(), strict=True))
        exact = [None if b == 0 and name in ("floordiv", "mod") else function(a, b) for a, b in pairs]
        held = range(np.iinfo(result).min, np.iinfo(result).max + 1)
        fits = np.array([all(n in held for n in (*pair, c or 0)) for pair, c in zip(pairs, exact, strict=True)])
        assert_column(compute(function(X, Y), x=x[fits], y=y[fits]), np.array(exact, object)[fits], result)
        for row in np.flatnonzero(~fits)[::4]:
            with pytest.raises(ArgumentError, match=r"overflows|out of range"):
                compute(function(X, Y), x=x[[row]], y=y[[row]])


def test_integers_do_not_wrap(compute):
    assert_column(compute(X - Y, x=np.uint32([48]), y=np.uint32([850])), [-802], "int64")
    assert_column(compute(X * 12, x=np.int8([20])), [240], "int64")
    assert_column(compute(-X + abs(Y), x=np.uint8([3]), y=np.int8([-128])), [125], "int64")
    assert_column(compute(X % 10, x=np.uint64([2**64 - 1])), [5], "uint64")
    assert_column(compute(X.fill_null(Y), x=[2**60 + 1], y=np.uint64([0])), [2**60 + 1], "int64")
    assert_column(
        compute(X * 4, x=pa.array(np.array([2**62, 1]), mask=np.array([True, False]))), [None, 4], "int64"
    )
    last, day = pa.array([2**63 - 1], pa.timestamp("ns")), timedelta(days=1)
    least = pa.array([-(2**63)])
    for expr, x in (
        (X * 4, [2**62]),
        (-X, least),
        (abs(X), least),
        (X + day, last),
        (-X, least.cast("duration[s]")),
    ):
        with pytest.raises(ArgumentError, match="overflows"):
            compute(expr, x=x)


def test_nan_is_null_in_every_expression(compute):
    tests = [X > 0, X != 0, ~(X <= 0), X == Y, Y < X, X.is_in([1]), X.cast("bool"), X**0, 1**X, X.cast("int8")]
    for x in (pa.array([NAN]), pa.array([NAN], "float32").dictionary_encode()):
        for expr in (*tests, (Y / Y - 1) / (Y - Y) != 0):
            assert compute(expr, x=x, y=[1.0]).to_pylist() == [None], expr
        assert_column(compute(ct.when(X != 0).then(1).otherwise(2), x=x), [2])
    with pytest.raises(ColumnTypeError, match=r"NaN is null.*is_null"):
        compute(X == NAN, x=[1.0])


@pytest.mark.parametrize("function", COMPARISONS)
def test_comparisons_of_columns_are_numpys(compute, function):
    for types in [*product(["int8", "int64", "uint64"], repeat=2), ("float16", "float64"), ("int32", "float32")]:
        x, y = all_pairs(*types)
        assert_column(compute(function(X, Y), x=x, y=y), pa.array(function(x, y), mask=(x != x) | (y != y)))


@pytest.mark.parametrize("type", ["int8", "int64", "uint64", "float64"])
def test_comparisons_with_a_literal_are_exact(device, type):
    literals = [-INF, -129, -1, -0.5, 0, 7, 7.5, 300, 2**63 - 1, 2.0**63, 2**64 - 1, 10**30, INF]
    cases = {f"{f.__name__} {literal}": (f, literal) for f in COMPARISONS for literal in literals}
    values = awkward(type).tolist()
    ds = ct.from_arrow(pa.table({"x": pa.array([*values, None], type)}), device=device)
    found = ds.with_columns(**{name: f(X, literal) for name, (f, literal) in cases.items()}).to_arrow()
    for name, (f, literal) in cases.items():
        assert found[name].to_pylist() == [*(f(x, literal) if x == x else None for x in values), None], name


def test_a_python_number_takes_the_type_beside_it(compute):
    small, narrow = pa.array([100, None], "int8"), pa.array([0.1, None], "float32")
    assert_column(compute(X + 100, x=small), [200, None], "int64")
    assert_column(compute(X + 1000, x=small), [1100, None], "int64")
    assert_column(compute(1 - X, x=small), [-99, None], "int64")
    assert_column(compute(np.int16(2) * X, x=small), [200, None], "int64")
    assert_column(compute(X * 0.5, x=small), [50, None], "float64")
    assert_column(compute(X**2, x=small), [10_000, None], "float64")
    assert_column(compute(X * 2, x=narrow), [0.2, None], "float32")
    assert_column(compute(X + pc.max([1]), x=small), [101, None], "int64")
    assert_column(compute(X + 10**30, x=[0.0]), [1e30])
    assert_column(compute((X == 0.1) & X.is_in([0.1]), x=narrow), [True, None])
    for literal in (3, "text", None, date(2026, 1, 1)):
        assert_column(compute(literal, x=small), [literal] * 2)


@pytest.mark.parametrize("type", FLOATS)
def test_rounding_keeps_the_float_type_and_is_exact(compute, type):
    x = np.array([-0.0, -0.5, 0.5, 1.5, 2.5, -2.25, NAN, INF, -INF], type)
    for expr, expected in [
        (X.ceil(), [-0.0, -0.0, 1, 2, 3, -2]),
        (X.floor(), [-0.0, -1, 0, 1, 2, -3]),
        (X.round(), [-0.0, -0.0, 0, 2, 2, -2]),
        (X.round(1), [-0.0, -0.5, 0.5, 1.5, 2.5, -2.2]),
        (X.round(300), x[:6]),
    ]:
        assert_column(compute(expr, x=x), np.array([*expected, NAN, INF, -INF], type))


def test_rounding_leaves_integers_alone(compute):
    for expr in (X.ceil(), X.floor(), X.round(2)):
        assert_column(compute(expr, x=[2**62 + 1, None]), [2**62 + 1, None])


def test_functions(compute):
    x = [4, None, 0, -1]
    assert_column(compute(X.sqrt(), x=x), [2, None, 0, NAN])
    assert_column(compute(X.log().round(6), x=x), [1.386294, None, -INF, NAN])
    assert_column(compute(abs(X) + -X, x=x), [0, None, 0, 2])
    assert_column(compute(X.clip(0, 3), x=x), [3, None, 0, 0])
    assert_column(compute(X.clip(upper=0.5), x=x), [0.5, None, 0, -1])
    assert_column(compute(X.clip(Y), x=[NAN, 1, 1], y=[0, 2, None]), [NAN, 2, None])


def test_logic_is_three_valued(compute):
    x, y = map(pa.array, zip(*product([True, False, None], repeat=2), strict=True))
    for expr, expected in [
        (X & Y, pc.and_kleene(x, y)),
        (X | Y, pc.or_kleene(x, y)),
        (X ^ Y, pc.xor(x, y)),
        (~X, pc.invert(x)),
    ]:
        assert_column(compute(expr, x=x, y=y), expected)
    assert_column(compute(True | X, x=x), [True] * 9)


def test_nulls(compute):
    assert_column(compute(X.is_null(), x=[NAN, None, 1]), [True, True, False])
    assert_column(compute(X.is_null(), x=pa.nulls(1)), [True])
    assert_column(compute(X.fill_null(0), x=[NAN, None, 1]), [0.0, 0, 1])
    assert_column(compute(X.fill_null(Y), x=[1, None, None], y=[None, 0.5, None]), [1, 0.5, None])
    assert_column(compute(X.fill_null(2), x=pa.nulls(1)), [2])
    assert_column(compute(X.fill_null("b"), x=["a", None]), ["a", "b"])
    assert_column(
        compute(X.fill_null(b"long"), x=pa.array([b"a", None], pa.binary(1))), [b"a", b"long"], "large_binary"
    )
    assert compute(X.fill_null("b"), x=pa.array(["a", None]).dictionary_encode()).to_pylist() == ["a", "b"]


@pytest.mark.parametrize("encode", [pa.array, lambda values: pa.array(values).dictionary_encode()])
def test_labels_and_membership(compute, encode):
    x, y = encode(["oak", "", None, "élm"]), ["oak", "ash", "ash", None]
    assert_column(compute(X == "élm", x=x), [False, False, None, True])
    assert_column(compute(X != Y, x=x, y=y), [False, True, None, None])
    for members in (["", "oak", "yew"], {"", "oak"}, np.array(["", "oak"]), pa.array(["", "oak"])):
        assert_column(compute(X.is_in(members), x=x), [True, True, None, False])
    assert_column(compute(X.is_in([]), x=x), [False, False, None, False])
    assert_column(compute(X.is_in([3, 1.5, 2**64]), x=encode([3, 1, None, 9])), [True, False, None, False])


def test_cast(compute):
    assert_column(compute(X.cast("int8"), x=[-1.9, 127.9, NAN, None]), [-1, 127, None, None], "int8")
    assert_column(compute(X.cast(bool), x=[0, 2, None]), [False, True, None])
    assert_column(compute(X.cast(pa.float32()), x=[1e300, 0.1]), [INF, 0.1], "float32")
    stamps = pa.array([-1, 86_400_001], pa.timestamp("ms"))
    assert_column(compute(X.cast("int64"), x=stamps), [-1, 86_400_001])
    for type in (pa.date32(), pa.date64()):
        assert_column(compute(X.cast(type), x=stamps), [date(1969, 12, 31), date(1970, 1, 2)], type)
    for values, type in [([128], "int8"), ([-1], "uint64"), ([INF], "int64"), ([2.0**63], "int64")]:
        with pytest.raises(ArgumentError, match=f"out of range for {type}"):
            compute(X.cast(type), x=values)
    with pytest.raises(ArgumentError, match="out of range"):
        compute(X.cast(pa.timestamp("ns")), x=[date(9999, 1, 1)])


def test_times(compute):
    noon = datetime(2026, 3, 1, 12)
    x = pa.array([noon, None], pa.timestamp("s"))
    for later in (
        noon + timedelta(microseconds=1),
        pd.Timestamp(noon) + pd.Timedelta(1),
        np.datetime64("2026-03-02"),
    ):
        assert_column(compute((X < later) & (X != later) & (X >= noon), x=x), [True, None])  # noqa: SIM300
    assert compute(X + timedelta(hours=1), x=x).to_pylist() == [noon.replace(hour=13), None]
    assert compute(X - Y, x=x, y=[noon.date()] * 2).to_pylist() == [timedelta(hours=12), None]
    assert compute(X - timedelta(days=1), x=[date(2026, 3, 1)]).to_pylist() == [datetime(2026, 2, 28)]
    assert_column(compute(X.fill_null(noon), x=x), [noon, noon], x.type)
    assert_column(compute(time(9) < X, x=[time(9), time(10)]), [False, True])
    paris = pa.array([noon.replace(tzinfo=UTC)], pa.timestamp("ms", "Europe/Paris"))
    assert_column(compute(noon.replace(tzinfo=UTC) == X, x=paris), [True])
    with pytest.raises(ColumnTypeError, match="time zone"):
        compute(noon > X, x=paris)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: col("s") + 1, r"'\+' accepts .* but col\('s'\) is string"),
        (lambda: col("s").ceil(), "'ceil' accepts int, float"),
        (lambda: col("s") < "a", "'<' accepts"),
        (lambda: col("s") != 1, "1 cannot be compared with values of type string"),
        (lambda: col("s") == X, "no common type"),
        (lambda: col("s").fill_null(0), "cannot fill"),
        (lambda: col("t") + col("t"), "cannot add"),
        (lambda: col("t") > 0, "cannot be compared"),
        (lambda: X & True, "'&' accepts bool"),
        (lambda: X == None, r"is_null\(\)"),  # noqa: E711
        (lambda: X + [1], "accepts"),  # noqa: RUF005
        (lambda: X + 10**30, "not a value that a column can hold"),
        (lambda: X.is_in(["a"]), "cannot be compared"),
        (lambda: X.is_in("ab"), "a collection"),
        (lambda: X.cast(pa.string()), "cannot cast int64 to string"),
        (lambda: X.cast("thing"), "Arrow type, a NumPy dtype"),
        (lambda: X.rolling(2), "needs a statistic"),
        (lambda: 0 < X < 2, "no truth value"),
        (lambda: Expr("ceil", (X, X)), "'ceil' of 2 operands"),
    ],
)
def test_a_wrong_type_is_refused_at_plan_time(build, message):
    ds = ct.from_arrow(pa.table({"x": [1], "s": ["a"], "t": [datetime(2026, 1, 1)]}))
    with pytest.raises(ColumnTypeError, match=message):
        ds.with_columns(result=build())


def test_deep_and_shared_expressions(device):
    names = [f"c{n}" for n in range(2000)]
    ds = ct.from_arrow(pa.table({name: [1, 2] for name in names}), device=device)
    total, doubled = sum(map(col, names)), col("c0")
    for _ in range(60):
        doubled += doubled
    ds = ds.with_columns(total=total, doubled=doubled).select("total", "doubled")
    assert pickle.loads(pickle.dumps(ds)).to_arrow().to_pydict() == {
        "total": [2000, 4000],
        "doubled": [2**60, 2**61],
    }
    assert len(repr(total)) < 200


def test_with_columns_sees_the_columns_as_they_were_and_codes_where_binned(device):
    ds = ct.from_arrow(pa.table({"x": [10, 20], "y": [3, 4]}), device=device)
    assert ds.with_columns(y=X, self=1, x=Y).to_arrow().to_pydict() == {"x": [3, 4], "y": [10, 20], "self": [1, 1]}
    replaced = ds.bin(ds.fit_bins()).with_columns(x=X.codes() + 1)
    assert (replaced.codes().to_arrow()["x"].to_pylist(), list(replaced.bins)) == ([2, 3], ["y"])


def test_a_null_predicate_drops_the_row(device):
    ds = ct.from_arrow(pa.table({"x": [1, None, 3], "y": [0, 1, 2]}), device=device)
    assert [ds.filter(each).to_arrow()["y"].to_pylist() for each in (X > 1, ~(X > 1), X > 9)] == [[2], [0], []]
    for predicate in (X, True, "x > 1"):
        with pytest.raises(ColumnTypeError, match="filter"):
            ds.filter(predicate)


def test_map_batches_gets_its_own_copy_and_keeps_nulls(device, backend):
    def add_in_place(arrays):
        assert isinstance(arrays["x"], backend.xp.ndarray)
        arrays["x"] += arrays["y"]
        return {"sum": arrays["x"], "odd": arrays["x"] % 2 == 1}

    ds = ct.from_arrow(pa.table({"x": [1, None, 3], "y": [1, 1, 2]}), device=device).persist()
    ds = ds.map_batches(add_in_place, reads=["x", "y"], adds={"sum": "float32", "odd": pa.bool_()})
    expected = {"x": [1, None, 3], "y": [1, 1, 2], "sum": [2, None, 5], "odd": [False, None, True]}
    assert ds.to_arrow().to_pydict() == ds.to_arrow().to_pydict() == expected


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda arrays: arrays["x"], ArgumentError, "must return a dict"),
        (lambda arrays: {"z": arrays["x"]}, ArgumentError, "must return a dict"),
        (lambda arrays: {"y": arrays["x"][:1]}, ArgumentError, r"shape \(1,\) for 'y' from 2 rows"),
        (lambda arrays: {"y": arrays["x"] / 2}, ColumnTypeError, "float64 for 'y'"),
        (lambda arrays: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_map_batches_checks_what_comes_back(device, function, error, message):
    ds = ct.from_arrow(pa.table({"x": [1, 2]}), device=device).map_batches(function, reads="x", adds={"y": "int64"})
    with pytest.raises(error, match=message):
        ds.to_arrow()
    assert ds.select("x").count() == 2


@pytest.mark.parametrize(
    ("texts", "type", "expected"),
    [
        (
            ["2024-01-03", None, "1969-12-31"],
            "date",
            [date(2024, 1, 3), None, date(1969, 12, 31)],
        ),
        (
            ["2024-01-03", "2024-01-03 10:30:00"],
            "timestamp[s]",
            [datetime(2024, 1, 3, *t) for t in [(), (10, 30)]],
        ),
        (
            ["2024-01-03T01:00+01:00"],
            pa.timestamp("ms", "UTC"),
            [datetime(2024, 1, 3, tzinfo=UTC)],
        ),
        (["007", " -3 ", "9007199254740993"], "int64", [7, -3, 2**53 + 1]),
        (["0.1", "1e3", "inf"], "float", [0.1, 1000.0, float("inf")]),
        (["true", "False"], bool, [True, False]),
        ([None, None], "date32", [None, None]),
    ],
)
@pytest.mark.parametrize("encoded", [False, True])
def test_cast_reads_text(device, texts, type, expected, encoded):
    column = pa.array(texts, pa.string())
    ds = ct.from_arrow(pa.table({"s": column.dictionary_encode() if encoded else column}), device=device)
    assert ds.with_columns(s=col("s").cast(type)).to_arrow()["s"].to_pylist() == expected


def test_cast_names_text_that_it_cannot_read_and_passes_over_rows_that_were_dropped():
    ds = ct.from_arrow(pa.table({"s": ["1", "n/a", "300"]}))
    with pytest.raises(ArgumentError, match="n/a"):
        ds.with_columns(s=col("s").cast("int64")).to_arrow()
    numbers = ds.filter(col("s") != "n/a")
    assert numbers.with_columns(s=col("s").cast("int64")).to_arrow()["s"].to_pylist() == [1, 300]
    with pytest.raises(ArgumentError, match="300"):
        numbers.with_columns(s=col("s").cast("int8")).to_arrow()


def test_folders_of_days_are_compared_as_dates(tmp_path):
    for day in range(1, 6):
        (tmp_path / f"day=2024-01-0{day}").mkdir()
        pq.write_table(pa.table({"x": [day]}), tmp_path / f"day=2024-01-0{day}" / "part.parquet")
    kept = ct.read_parquet(tmp_path).filter(col("day").cast("date") >= date(2024, 1, 3))
    assert kept.to_arrow()["x"].to_pylist() == [3, 4, 5]


@pytest.mark.parametrize("type", [pa.date32(), pa.date64()])
@pytest.mark.parametrize(("zone", "days"), [("America/New_York", [30, 1]), ("Asia/Tokyo", [1, 2]), ("UTC", [1, 1])])
def test_a_cast_to_a_date_gives_the_day_in_the_zone(compute, type, zone, days):
    instants = pa.array([datetime(2013, 7, 1, 3, 30), datetime(2013, 7, 1, 23), None], pa.timestamp("ms"))
    expected = [date(2013, 6 if day == 30 else 7, day) for day in days]
    assert_column(compute(X.cast(type), x=instants.cast(pa.timestamp("ms", zone))), [*expected, None], type)
