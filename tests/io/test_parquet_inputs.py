"""Parquet as other programs write it, and folders of files that do not quite agree."""

import datetime as dt
import os
import uuid
from decimal import Decimal

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.cli import main
from coltile.errors import ColumnNotFoundError, ColumnTypeError, DataError, SourceNotFoundError
from tests.data import format1

NOON = dt.datetime(2024, 2, 29, 12, 0, 0, 250_000)


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_each(folder, *arrays):
    """A file with a column `x` for each array."""
    for number, array in enumerate(arrays):
        write(folder / f"{number}.parquet", {"x": array})
    return folder


def read(paths, **options):
    return ct.read_parquet(paths, **options).to_arrow().to_pydict()


def check(source, expected, tmp_path, device):
    """The rows are as expected when read, and after a save, and every column can be binned."""
    rows = ct.read_parquet(source, device=device)
    for found in (rows.to_arrow(), rows.save(tmp_path / "_store").to_arrow()):
        assert found.schema == rows.schema
        assert found.to_pydict() == expected
    codes = rows.bin(rows.fit_bins()).codes().to_arrow().to_pydict()
    for name, values in expected.items():
        assert [code == 0 for code in codes[name]] == [value is None for value in values], name
        assert len(set(codes[name])) == len(set(values)), name


# Writers and types


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False, "data_page_version": "2.0", "compression": "zstd"}, {"store_schema": False}],
    ids=["defaults", "plain pages", "no Arrow schema"],
)
def test_every_flat_type_is_read_as_pyarrow_reads_it(tmp_path, device, options):
    path = write(tmp_path / "all.parquet", format1.values(40), row_group_size=17, **options)
    expected = pq.read_table(path)
    *types, numbers = ct.read_parquet(path).schema.types
    # Without its dictionary page, a category has no order.
    kept = (str(type) for type in expected.schema.types[:-1])
    is_plain = "use_dictionary" in options
    assert list(map(str, types)) == [type.replace("ordered=1", "ordered=0") if is_plain else type for type in kept]
    # pyarrow reads this one as plain numbers, whatever its own note says.
    assert pa.types.is_dictionary(numbers) == options.get("store_schema", True)
    check(path, expected.to_pydict(), tmp_path, device)


def test_pandas(tmp_path, device):
    frame = pd.DataFrame(
        {
            "int": pd.array([2**60 + 1, None, -1], "Int64"),
            "float": [0.5, np.nan, 2.0],
            "bool": pd.array([True, None, False], "boolean"),
            "text": ["a", None, "ü"],
            "category": pd.Categorical(["low", None, "high"], ["low", "high", "unused"], ordered=True),
            "number category": pd.Categorical([10, None, 20]),
            "zoned": pd.to_datetime([NOON, None, NOON]).tz_localize("Europe/Paris"),
            "span": pd.to_timedelta([1, None, 3], "s"),
            "month": pd.PeriodIndex(["1970-02", None, "1971-01"], freq="M"),
            "nothing": [None, None, None],
        },
        index=[7, 3, 5],
    )
    frame.to_parquet(tmp_path / "frame.parquet")
    expected = {name: [None if pd.isna(value) else value for value in frame[name]] for name in frame}
    check(tmp_path / "frame.parquet", expected | {"month": [1, None, 12]}, tmp_path, device)


def test_a_pandas_index_is_a_column_only_if_it_is_named_or_asked_for(tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 3]}, index=[7, 3, 5])
    frame.to_parquet(tmp_path / "unnamed")
    frame.rename_axis("id").to_parquet(tmp_path / "named")
    assert read(tmp_path / "named") == {"x": [1, 2, 3], "id": [7, 3, 5]}
    assert read(tmp_path / "unnamed", columns="__index_level_0__") == {"__index_level_0__": [7, 3, 5]}


def test_polars(tmp_path, device):
    columns = {
        "uint": ([2**64 - 1, None, 0], pl.UInt64),
        "float": ([0.5, None, 2.0], pl.Float32),
        "text": (["a", None, "longer than twelve bytes"], pl.String),
        "bytes": ([b"\xff", None, b""], pl.Binary),
        "category": (["oak", None, "elm"], pl.Categorical),
        "enum": (["oak", None, "elm"], pl.Enum(["oak", "elm", "ash"])),
        "day": ([NOON.date(), None, dt.date.min], pl.Date),
        "clock": ([NOON.time(), None, dt.time()], pl.Time),
        "zoned": ([NOON.replace(tzinfo=dt.UTC), None, None], pl.Datetime("ms", "UTC")),
        "span": ([dt.timedelta(1), None, dt.timedelta(-1)], pl.Duration("us")),
        "money": ([Decimal("0.25"), None, Decimal("-7.50")], pl.Decimal(10, 2)),
        "nothing": ([None, None, None], pl.Null),
    }
    pl.DataFrame([pl.Series(name, *column) for name, column in columns.items()]).write_parquet(tmp_path / "p")
    check(tmp_path / "p", {name: values for name, (values, _) in columns.items()}, tmp_path, device)


@pytest.mark.parametrize("version", ["V1", "V2"])
def test_duckdb(tmp_path, device, version):
    columns = {
        "200::UTINYINT": 200,
        "18446744073709551615::UBIGINT": 2**64 - 1,
        "0.1::DECIMAL(4, 1)": 0.1,
        "1234567.89::DECIMAL(18, 2)": 1234567.89,
        "0.3::DECIMAL(38, 20)": 0.3,
        "'oak'": "oak",
        "'elm'::ENUM('oak', 'elm')": "elm",
        "'[1]'::JSON": "[1]",
        "'ab'::BLOB": b"ab",
        f"'{uuid.UUID(int=5)}'::UUID": uuid.UUID(int=5).bytes,
        f"'{NOON}'::TIMESTAMP_NS": NOON,
        f"'{NOON}+00'::TIMESTAMPTZ": NOON.replace(tzinfo=dt.UTC),
        f"'{NOON}'::DATE": NOON.date(),
        "'12:00:00.25'::TIME": NOON.time(),
    }
    select = ", ".join(f"CASE WHEN i > 0 THEN {sql} END AS c{place}" for place, sql in enumerate(columns))
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        query = f"COPY (SELECT {select} FROM range(200) t(i)) TO ? (FORMAT parquet, PARQUET_VERSION {version})"
        connection.execute(query, [str(tmp_path / "d")])
    expected = {f"c{place}": [None, *[value] * 199] for place, value in enumerate(columns.values())}
    check(tmp_path / "d", expected, tmp_path, device)


def test_spark(tmp_path, device):
    # These times do not fit nanoseconds, which is how pyarrow reads INT96 unless told otherwise.
    columns = {"time": [dt.datetime(9999, 12, 31), None, dt.datetime(1600, 1, 1), NOON], "x": [1, 2, None, 4]}
    folder = tmp_path / "table"
    for number, rows in enumerate((slice(0, 2), slice(0, 0), slice(2, 4))):
        name = f"part-0000{number}-c000.snappy.parquet"
        write(folder / name, pa.table(columns)[rows], flavor="spark", store_schema=False)
        (folder / f".{name}.crc").write_bytes(b"crc\0")
    assert pq.ParquetFile(folder / name).schema.column(0).physical_type == "INT96"
    write(folder / "_temporary" / "0" / "part-00009.parquet", columns)
    for marker in ("_SUCCESS", "._SUCCESS.crc", "_committed_42", ".a=1.crc", "sub_$folder$", "a.parquet._COPYING_"):
        (folder / marker).write_text("{}")
    check(folder, columns, tmp_path, device)
    assert read(folder / "*") == columns


@pytest.mark.parametrize(
    "type", [pa.decimal32(9, 2), pa.decimal64(18, 2), pa.decimal128(38, 2), pa.decimal256(60, 2)]
)
def test_decimals_become_the_nearest_float64(tmp_path, device, type):
    texts = ["0.10", "-1234567.89", "0.07", "8.41"]
    write(tmp_path / "d", {"x": pa.array([*map(Decimal, texts), None], type)})
    assert ct.read_parquet(tmp_path / "d").schema.types == [pa.float64()]
    check(tmp_path / "d", {"x": [*map(float, texts), None]}, tmp_path, device)


@pytest.mark.parametrize(
    "nested",
    [
        pa.array([[1], []]),
        pa.array([{"b": 1, "c": 2}] * 2),
        pa.array([[(1, 2)], []], pa.map_(pa.int8(), pa.int8())),
    ],
    ids=["list", "struct", "map"],
)
def test_a_nested_column_fails_only_when_it_is_needed(tmp_path, device, nested):
    rows = ct.read_parquet(write(tmp_path / "n", {"a": nested, "a.b": [5, 6], "z": ["p", "q"]}), device=device)
    assert rows.count() == 2
    assert rows.filter(ct.col("a.b") > 5).select("z", "a.b").to_arrow().to_pydict() == {"z": ["q"], "a.b": [6]}
    for job in (rows.to_arrow, rows.fit_bins, lambda: rows.save(tmp_path / "store")):
        with pytest.raises(ColumnTypeError, match=r"column 'a' has type .*select\(\)"):
            job()
    assert not (tmp_path / "store").exists()


def test_column_names_are_taken_as_they_are(tmp_path, device):
    names = ["a", "A", "a.b", "a.b.c", "", " x ", "größe", "layout", "0", 'say "hi"', "x\ny"]
    columns = {name: [place] for place, name in enumerate(names)}
    check(write(tmp_path / "n", columns), columns, tmp_path, device)
    assert read(tmp_path / "n", columns=["a.b", "a"]) == {"a.b": [2], "a": [0]}


def test_a_repeated_column_name_is_refused(tmp_path):
    pq.write_table(pa.table([[1], [2]], ["x", "x"]), tmp_path / "twice")
    with pytest.raises(DataError, match="twice has two columns named 'x'"):
        ct.read_parquet(tmp_path)


# Files that differ


def test_schema_drift(tmp_path, device):
    required = pa.schema([pa.field("n", pa.int32(), nullable=False), ("s", pa.string())])
    write(tmp_path / "a", pa.table({"n": [1, 2], "s": ["a", "b"]}, required))
    write(tmp_path / "b", {"s": ["c", None], "n": [None, 2**40]})
    assert ct.read_parquet(tmp_path).schema == pa.schema({"n": pa.int64(), "s": pa.string()})
    check(tmp_path, {"n": [1, 2, None, 2**40], "s": ["a", "b", "c", None]}, tmp_path, device)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("first", "second", "type"),
    [
        (pa.array([-1], pa.int8()), pa.array([255], pa.uint8()), pa.int16()),
        (pa.array([-1], pa.int8()), pa.array([2**63 - 1], pa.uint64()), pa.int64()),
        (pa.array([2**24 + 1], pa.int32()), pa.array([0.1], pa.float32()), pa.float64()),
        (pa.array([2**53]), pa.array([0.5]), pa.float64()),
        (pa.array(np.float16([0.5])), pa.array([0.1], pa.float32()), pa.float32()),
        (pa.array([Decimal("0.25")]), pa.array([3]), pa.float64()),
        (pa.nulls(2), pa.array(["a"]), pa.string()),
        (pa.nulls(2), pa.array([NOON]), pa.timestamp("us")),
        (pa.array(["a"]), pa.array(["b"], pa.string_view()), pa.large_string()),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"]), pa.string()),
        (pa.array([b"ab"], pa.binary(2)), pa.array([b"c"]), pa.large_binary()),
        (pa.array([NOON], pa.timestamp("ms")), pa.array([1], pa.timestamp("ns")), pa.timestamp("ns")),
        (
            pa.array([1], pa.timestamp("ms", "+09:00")),
            pa.array([1], pa.timestamp("us", "UTC")),
            pa.timestamp("us", "UTC"),
        ),
        (pa.array([1], pa.time32("ms")), pa.array([1], pa.time64("us")), pa.time64("us")),
        (pa.array([1], pa.duration("s")), pa.array([1], pa.duration("ms")), pa.duration("ms")),
    ],
)
def test_types_and_units_are_widened_without_loss(tmp_path, device, first, second, type, order):
    arrays = [first, second][::order]
    found = ct.read_parquet(write_each(tmp_path, *arrays), device=device).to_arrow()["x"]
    assert found.type == type
    assert found.to_pylist() == [value for array in arrays for value in array.to_pylist()]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([0.5]), pa.array([2**53 + 1])),
        (pa.array([-1]), pa.array([2**63], pa.uint64())),
        (pa.array([1], pa.timestamp("ns")), pa.array([dt.datetime(9999, 1, 1)])),
        (pa.array([1], pa.timestamp("ns")), pa.array([dt.date(9999, 1, 1)])),
        (pa.array([0.5]), pa.array([2**53 + 1]).dictionary_encode()),
    ],
)
def test_a_value_that_widening_would_change_is_an_error(tmp_path, device, first, second):
    with pytest.raises(DataError, match=r"column 'x' of .*1\.parquet does not fit"):
        read(write_each(tmp_path, first, second), device=device)


def test_differing_dictionaries_give_one_code_a_label(tmp_path, device):
    def dictionary(*labels):
        return pa.DictionaryArray.from_arrays(pa.array(range(len(labels)), pa.int8()), labels)

    many = [[f"{letter}{number:03d}" for number in range(100)] for letter in "yz"]
    files = [("oak", "elm"), ("elm", "oak"), ("ash",), *many]
    rows = ct.read_parquet(write_each(tmp_path, *(dictionary(*labels) for labels in files)), device=device)
    assert rows.to_arrow()["x"].to_pylist() == [label for labels in files for label in labels]
    assert rows.bin(rows.fit_bins()).codes().to_arrow()["x"].to_pylist() == [3, 2, 2, 3, 1, *range(4, 204)]


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize(
    ("odd", "error"),
    [({}, ColumnNotFoundError), ({"x": ["one"]}, ColumnTypeError), ({"x": [[1]]}, ColumnTypeError)],
    ids=["lacking", "text", "nested"],
)
def test_lost_column(tmp_path, device, odd, error, place):
    for number in range(5):
        write(tmp_path / f"{number}.parquet", {"y": [number]} | (odd if number == place else {"x": [1]}))
    rows = ct.read_parquet(tmp_path, device=device)
    for job in (rows.to_arrow, rows.fit_bins, rows.select("x").collect):
        with pytest.raises(error) as caught:
            job()
        assert f"{place}.parquet" in str(caught.value) and "'x'" in str(caught.value)
    assert rows.select("y").to_arrow()["y"].to_pylist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_column_of_any_type_that_a_file_lacks_is_null_on_request(tmp_path, device, place):
    full = pq.read_table(write(tmp_path / "_full", format1.values(5))).append_column("n", pa.array(range(5)))
    tables = [full.select(["n"]) if number == place else full for number in range(3)]
    for number, table in enumerate(tables):
        write(tmp_path / f"{number}.parquet", table)
    with pytest.raises(ColumnNotFoundError, match=f"{place}.parquet lacks .*missing_columns='null'"):
        read(tmp_path)
    rows = ct.read_parquet(tmp_path, missing_columns="null", device=device, partition_rows=4)
    expected = pa.concat_tables(tables, promote_options="default")
    assert (
        rows.to_arrow().to_pydict() == rows.save(tmp_path / "store").to_arrow().to_pydict() == expected.to_pydict()
    )
    lacked = rows.select("string", "int8")
    codes = lacked.bin(lacked.fit_bins()).codes().to_arrow()["int8"].to_pylist()
    assert [code == 0 for code in codes] == expected["int8"].is_null().to_pylist()


def test_missing_hive_keys_are_null_too_and_conflicts_stay_errors(tmp_path):
    write(tmp_path / "a.parquet", {"x": [1], "y": [1]})
    write(tmp_path / "year=2013" / "a.parquet", {"x": [2], "y": ["one"]})
    assert read(tmp_path, missing_columns="null", columns=["x", "year"]) == {"x": [1, 2], "year": [None, 2013]}
    with pytest.raises(ColumnTypeError, match="'y' has type string"):
        read(tmp_path, missing_columns="null")
    with pytest.raises(ValueError, match="missing_columns must be 'error' or 'null', not True"):
        read(tmp_path, missing_columns=True)


def test_times_with_and_without_a_zone_are_not_mixed(tmp_path):
    with pytest.raises(ColumnTypeError, match=r"'x' has type timestamp\[us, tz=UTC\] in .*1\.parquet"):
        read(write_each(tmp_path, pa.array([NOON]), pa.array([NOON], pa.timestamp("us", "UTC"))))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", None])
def test_int96_times_are_in_utc_beside_times_with_a_zone(tmp_path, device, zone, order):
    files = [
        write(tmp_path / "old", {"x": [NOON]}, flavor="spark", store_schema=False),
        write(tmp_path / "new", {"x": pa.array([NOON], pa.timestamp("ms", zone))}),
    ]
    found = ct.read_parquet(files[::order], device=device).to_arrow()["x"]
    assert found.combine_chunks() == pa.array([NOON, NOON], pa.timestamp("us", zone and "UTC"))
    if zone:
        with pytest.raises(ColumnTypeError, match="'x' has type timestamp"):
            read([*files[::order], write(tmp_path / "naive", {"x": [NOON]})])


@pytest.mark.parametrize("wide_columns", [1, 512])
@pytest.mark.parametrize("compression", ["snappy", "lz4"])
def test_names_that_differ_only_in_case_are_one_column(tmp_path, device, monkeypatch, compression, wide_columns):
    monkeypatch.setattr("coltile.io.parquet.footers._WIDE_COLUMNS", wide_columns)
    long = pa.array([Decimal(2**60 + 1)], pa.decimal128(38, 0))
    write(tmp_path / "Day=1" / "a", {"Amount": [1], "Größe": ["a"], "id": [7]}, compression=compression)
    write(tmp_path / "day=2" / "a", {"GRÖßE": ["b"], "amount": [2.5], "ID": long}, compression=compression)
    write(tmp_path / "day=3" / "AMOUNT=3" / "a", {"größe": ["a"], "Id": [8]}, compression=compression)
    expected = {"Amount": [1, 2.5, 3], "Größe": ["a", "b", "a"], "id": [7, 2**60 + 1, 8], "Day": [1, 2, 3]}
    check(tmp_path, expected, tmp_path, device)
    assert read(tmp_path, missing_columns="null") == expected


def test_names_that_one_file_has_in_two_cases_stay_apart(tmp_path):
    write(tmp_path / "1", {"a": [1]})
    write(tmp_path / "2", {"A": [2], "a": [3]})
    write(tmp_path / "3", {"A": [4]})
    assert read(tmp_path, missing_columns="null") == {"a": [1, 3, None], "A": [None, 2, 4]}


def test_empty_files_have_no_say(tmp_path, device):
    write(tmp_path / "0", {"x": pa.array([], pa.string()), "other": pa.array([], pa.int8())})
    (tmp_path / "1").touch()
    pq.ParquetWriter(tmp_path / "2", pa.schema({"y": pa.int8()})).close()
    with pq.ParquetWriter(tmp_path / "3", pa.schema({"x": pa.int64()})) as writer:
        for values in ([], [1, 2], [], [3], []):
            writer.write_table(pa.table({"x": pa.array(values, pa.int64())}))
    check(tmp_path, {"x": [1, 2, 3]}, tmp_path, device)
    assert read(tmp_path, partition_rows=1, device=device) == {"x": [1, 2, 3]}
    check([tmp_path / "0", tmp_path / "1"], {"x": [], "other": []}, tmp_path / "_second", device)


# Hive folders


def test_hive_folders(tmp_path, device):
    for number, key in enumerate(["007", "7", "7b", "__HIVE_DEFAULT_PARTITION__"]):
        write(tmp_path / f"key={key}" / "part-0.parquet", {"x": [number]})
        (tmp_path / f"key={key}" / ".part-0.parquet.crc").write_bytes(b"crc\0")
    (tmp_path / "_SUCCESS").touch()
    check(tmp_path, {"x": [0, 1, 2, 3], "key": ["007", "7", "7b", None]}, tmp_path, device)
    keys = ct.read_parquet(tmp_path, columns="key", device=device)
    assert keys.bin(keys.fit_bins()).codes().to_arrow()["key"].to_pylist() == [1, 2, 3, 0]


@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb"])
def test_hive_folders_as_each_program_writes_them(tmp_path, device, writer):
    table = pa.table({"x": [0, 1, 2, 3], "year": [2013, -1, None, 2013], "_city": ["a/b=c", "São 50%", "x", None]})
    folder, keys = tmp_path / "table", ["year", "_city"]
    if writer == "pandas":
        table.to_pandas(types_mapper=pd.ArrowDtype).to_parquet(folder, partition_cols=keys)
    elif writer == "polars":
        pl.from_arrow(table).write_parquet(folder, partition_by=keys)
    else:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            connection.from_arrow(table).write_parquet(str(folder), partition_by=keys)
    assert ct.read_parquet(folder, device=device).to_arrow().sort_by("x").to_pydict() == table.to_pydict()


def months(folder, names, **columns):
    for name in names:
        write(folder / f"month={name}" / "a.parquet", columns or {"x": [1]})
    return folder


@pytest.mark.parametrize("way", ["raw", "binned by the append", "binned before", "by the command"])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [(["08", "09", "10"], ["10"], ["08", "09", "10", "10"]), (["1", "10"], ["01"], [1, 10, 1])],
    ids=["to text", "to integers"],
)
def test_a_key_of_digits_is_appended_as_the_store_has_it(tmp_path, device, way, old, new, expected):
    first, store = ct.read_parquet(months(tmp_path / "old", old), device=device), tmp_path / "store"
    bins = first.fit_bins("x" if way == "raw" else None)
    first.bin(bins).save(store)
    rows = ct.read_parquet(months(tmp_path / "new", new), device=device)
    if way == "by the command":
        assert main(["build", str(tmp_path / "new"), str(store), "--append", "--device", "cpu"]) == 0
    else:
        (rows.bin(bins) if way == "binned before" else rows).save(store, mode="append")
    assert ct.open_store(store).with_columns(m=ct.col("month").raw()).to_arrow()["m"].to_pylist() == expected


def test_a_tenth_month_is_appended_to_nine_and_only_distinct_folders_become_numbers(tmp_path):
    names = [f"{month:02d}" for month in range(1, 11)]
    ct.read_parquet(months(tmp_path / "old", names[:9])).save(tmp_path / "text")
    store = ct.read_parquet(months(tmp_path / "new", ["10"])).save(tmp_path / "text", mode="append")
    assert store.to_arrow()["month"].to_pylist() == names
    ct.read_parquet(tmp_path / "new").save(tmp_path / "numbers")
    for rows, dest in (
        (ct.read_parquet(months(tmp_path / "twins", ["07", "7"])), "numbers"),
        (ct.read_parquet(tmp_path / "new").with_columns(month=ct.col("month") - 3), "text"),
    ):
        with pytest.raises(ColumnTypeError, match="column 'month' is"):
            rows.save(tmp_path / dest, mode="append")


def test_a_model_scores_a_key_of_digits_as_it_learnt_it(tmp_path):
    from coltile.interop import xgboost

    months(months(tmp_path / "old", ["09"], y=[0.0] * 50), ["10"], y=[8.0] * 50)
    old, new = ct.read_parquet(tmp_path / "old"), ct.read_parquet(months(tmp_path / "new", ["10"]))
    model = xgboost.train({}, old.bin(old.fit_bins("month")), label="y", num_boost_round=30)
    assert model.predict(new).round().tolist() == [8]
    assert new.with_predictions(model).to_arrow().to_pylist() == [
        {"x": 1, "month": 10, "prediction": pytest.approx(8, abs=0.1)}
    ]


def test_an_append_takes_the_stores_spelling_of_a_name(tmp_path):
    first = ct.read_parquet(write(tmp_path / "old", {"Amount": [1], "ID": [1]}))
    first.bin(first.fit_bins("Amount")).save(store := tmp_path / "store")
    ct.read_parquet(write(tmp_path / "new", {"id": [2], "amount": [1]})).save(store, mode="append")
    assert main(["build", str(tmp_path / "new"), str(store), "--append"]) == 0
    rows = ct.open_store(store).with_columns(Amount=ct.col("Amount").raw())
    assert rows.to_arrow().to_pydict() == {"Amount": [1, 1, 1], "ID": [1, 2, 2]}


def test_only_folders_below_the_given_path_are_keys(tmp_path):
    root = tmp_path / "run=5"
    files = [write(root / f"year={year}" / "x=9" / "a.parquet", {"x": [1]}) for year in (2013, 2014)]
    for paths in (root, root / "year=*" / "*" / "*.parquet", files):
        assert read(paths) == {"x": [1, 1], "year": [2013, 2014]}
    assert read(root / "year=2013") == {"x": [1]}
    write(root / "stray.parquet", {"x": [1]})
    with pytest.raises(ColumnNotFoundError, match=r"stray\.parquet lacks column 'year'"):
        read(root)


# Paths


def test_files_come_in_natural_order_and_once(tmp_path, monkeypatch):
    names = ["a.pq", "a9.pq", "a010.pq", "a10.pq", f"a{10**30}.pq", "b.pq", "c2/9.pq", "c2/10.pq", "c11/1.pq"]
    files = [write(tmp_path / name, {"x": [name]}) for name in names[::-1]]
    monkeypatch.chdir(tmp_path)
    for paths in (tmp_path, ".", "**/*.pq", set(files), ["*.pq", "b.pq", "c*"], f"file://{tmp_path}"):
        assert read(paths) == {"x": names}
    assert read("[bc].pq") == {"x": ["b.pq"]}


def test_the_partitions_that_dask_wrote_come_as_written(tmp_path):
    dd.from_pandas(pd.DataFrame({"x": range(24)}), 12).to_parquet(tmp_path)
    assert read(tmp_path) == {"x": list(range(24))}


def test_a_list_keeps_its_order_and_its_first_file_orders_the_columns(tmp_path):
    files = [write(tmp_path / "jan.pq", {"x": [1], "y": [1]}), write(tmp_path / "feb.pq", {"y": [2], "x": [2]})]
    for number in (9, 10):
        write(tmp_path / "autumn" / f"{number}.pq", {"y": [number], "x": [number]})
    for paths in ([*files, tmp_path / "autumn"], iter([*files, tmp_path / "**"])):
        assert list(read(paths).items()) == [("x", [1, 2, 9, 10]), ("y", [1, 2, 9, 10])]


@pytest.mark.parametrize("name", ["my data", "data[1]", "data*", "größe 日本", "a::b", "50%20 #1", "_own", ".own"])
def test_a_name_that_exists_is_not_a_pattern(tmp_path, name):
    write(tmp_path / "data1" / "data1", {"x": [0]})
    path = write(tmp_path / name / "sub" / "a.parquet", {"x": [1]})
    for paths in (path, tmp_path / name, tmp_path / name / "*" / "*.parquet", tmp_path / name / "sub" / "?.*"):
        assert read(paths) == {"x": [1]}
    assert read(write(tmp_path / "data1" / name, {"x": [2]})) == {"x": [2]}


def test_links_to_files_and_folders_are_followed(tmp_path):
    first, second = (write(tmp_path / "real" / f"{number}.parquet", {"x": [number]}) for number in (1, 2))
    (folder := tmp_path / "links").mkdir()
    (folder / "a.parquet").symlink_to(second)
    (folder / "b").symlink_to(first.parent)
    assert read(folder) == read(folder / "*") == {"x": [2, 1, 2]}
    assert read(folder / "b") == {"x": [1, 2]}
    (folder / "broken.parquet").symlink_to(tmp_path / "gone")
    with pytest.raises(SourceNotFoundError, match="broken"):
        read(folder)


@pytest.mark.parametrize("name", ["lost.parquet", "*.csv", "empty", "lost/*.parquet"])
def test_a_path_that_names_nothing_is_an_error_even_in_a_list(tmp_path, name):
    (tmp_path / "empty").mkdir()
    with pytest.raises(SourceNotFoundError) as caught:
        ct.read_parquet([write(tmp_path / "a.parquet", {"x": [1]}), tmp_path / name])
    assert str(tmp_path / name) in str(caught.value)


@pytest.mark.parametrize("name", ["store", "deep/er.coltile", "year=2014"])
def test_a_store_inside_its_source_folder_is_no_source(tmp_path, name):
    write(tmp_path / "a.parquet", {"x": [1, 2]})
    for mode in ("create", "append", "overwrite"):
        ct.read_parquet(tmp_path).save(tmp_path / name, mode=mode)
        ct.read_parquet(tmp_path).filter(ct.col("x") < 0).save(tmp_path / "empty", mode=mode)
        assert read(tmp_path) == read(tmp_path / "*") == read(tmp_path / "**") == {"x": [1, 2]}
    with pytest.raises(ValueError, match=f"{name}, which is a coltile store"):
        read(tmp_path / name)
    with pytest.raises(SourceNotFoundError, match=r"but Parquet, which read_parquet\(\) opens"):
        ct.open_store(tmp_path)


def test_a_store_beside_its_csv_files_is_no_source(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    ct.import_csv(tmp_path, tmp_path / "store")
    assert ct.import_csv(tmp_path, tmp_path / "store", mode="append").to_arrow()["x"].to_pylist() == [1, 1]


@pytest.mark.parametrize("name", ["scores.parquet", "scores.PQ/", "scores.csv.gz", "scores.feather"])
def test_a_store_that_is_named_like_another_format_is_told(tmp_path, name):
    with pytest.warns(ct.ColtileWarning, match=r"is saved as a coltile store.*use write_parquet\(\)"):
        ct.from_arrow(pa.table({"x": [1]})).save(f"{tmp_path}/{name}")
    assert ct.open_store(tmp_path / name).count() == 1


def test_an_unknown_column_is_an_error_with_a_suggestion(tmp_path):
    with pytest.raises(ColumnNotFoundError, match="no column 'distanse'; did you mean 'distance'"):
        ct.read_parquet(write(tmp_path / "a", {"distance": [1]}), columns=["distanse"])


@pytest.mark.parametrize(
    "spoil",
    [lambda data: b"x,y\n1,2\n", lambda data: data[:-9], lambda data: data[:400] + b"\xff" * 8 + data[408:]],
    ids=["not Parquet", "truncated", "a page that fails its checksum"],
)
def test_a_bad_file_is_named(tmp_path, spoil):
    for name in ("bad", "good"):
        write(tmp_path / name, {"x": np.arange(1000)}, write_page_checksum=True, compression="none")
    (tmp_path / "bad").write_bytes(spoil((tmp_path / "bad").read_bytes()))
    with pytest.raises(DataError, match=r"cannot read .*/bad as Parquet"):
        read(tmp_path)


# Files that change


def test_stale_results(tmp_path, device):
    path = write(tmp_path / "a.parquet", {"x": [1, 2, 3]})
    rows = ct.read_parquet(path, device=device)
    (late,) = rows.to_delayed()
    assert rows.to_arrow()["x"].to_pylist() == [1, 2, 3]
    # The same size and modification time, as a copy that keeps times can leave.
    before, other = path.stat(), write(tmp_path / "b.parquet", {"x": [4, 5, 6]})
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert other.replace(path).stat().st_size == before.st_size
    for job in (rows.count, rows.to_arrow, rows.fit_bins, late.compute):
        with pytest.raises(DataError, match=r"a\.parquet has changed since it was opened"):
            job()
    assert read(path, device=device) == {"x": [4, 5, 6]}
    path.unlink()
    with pytest.raises(SourceNotFoundError, match=r"a\.parquet"):
        rows.count()


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.chmod(0o444),
        lambda path: path.chmod(path.stat().st_mode),
        lambda path: os.link(path, path.with_name("_backup")),
        lambda path: path.rename(path.with_name("_away")).rename(path),
    ],
    ids=["chmod", "chmod to the same", "a hard link", "moved away and back"],
)
def test_a_file_whose_bytes_are_the_same_has_not_changed(tmp_path, change):
    rows = ct.read_parquet(path := write(tmp_path / "a.parquet", {"x": [1, 2, 3]}))
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:
        path.with_name("_backup").unlink(missing_ok=True)
        change(path)
    assert rows.to_arrow()["x"].to_pylist() == [1, 2, 3]


def test_a_copy_into_the_same_file_that_keeps_its_size_and_time_is_a_change(tmp_path):
    rows = ct.read_parquet(path := write(tmp_path / "a.parquet", {"x": [1, 2, 3]}))
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write(path, {"x": [3, 2, 1]}), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)
    with pytest.raises(DataError, match="has changed"):
        rows.count()


def test_a_file_rewritten_during_a_job_is_an_error(tmp_path):
    def rewrite(columns):
        write(tmp_path / "a", {"x": [4, 5, 6, 7]})
        return columns

    rows = ct.read_parquet(write(tmp_path / "a", {"x": [1]}))
    with pytest.raises(DataError, match="has changed"):
        rows.map_batches(rewrite, reads="x", adds={"x": "int64"}).to_arrow()


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"compression": "lz4"}], ids=str)
def test_text_that_is_not_utf8_is_shown_and_never_saved(options, tmp_path):
    names = pa.array([b"ok", b"caf\xe9"] * 5).view(pa.string())
    pq.write_table(pa.table({"name": names}), tmp_path / "rows.parquet", **options)
    ds, earlier = ct.read_parquet(tmp_path / "rows.parquet", device="cpu"), pa.table({"x": [1, 2]})
    ct.from_arrow(earlier, device="cpu").save(store := tmp_path / "store")
    bins = ds.fit_bins()
    for job in (
        lambda: ds.save(store, mode="overwrite"),
        lambda: ds.bin(bins).save(store, mode="overwrite"),
        bins.to_json,
    ):
        with pytest.raises(DataError, match="column 'name' has text that is not UTF-8"):
            job()
    assert ct.open_store(store, device="cpu").to_arrow().equals(earlier)
    assert bins == ds.fit_bins() and ds.describe()["min"].to_pylist() == ["caf\ufffd"]
    assert "caf\ufffd" in repr(bins) and "caf\ufffd" in repr(ds.collect())
