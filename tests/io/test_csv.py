"""import_csv: dialects, types that lose nothing, and warnings that name the value and the remedy."""

import bz2
import datetime as dt
import gzip
import io
import logging
import lzma
import re
import sys
import tempfile
import warnings
import zipfile

import dask
import duckdb
import pyarrow as pa
import pytest

import coltile as ct
from coltile.errors import (
    ArgumentError,
    ColumnNotFoundError,
    DataError,
    DependencyError,
    DestinationExistsError,
    SourceNotFoundError,
)

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")

TEXT = "id,city,price\n1,Zürich,1.5\n2,Oslo,\n"
ROWS = {"id": [1, 2], "city": ["Zürich", "Oslo"], "price": [1.5, None]}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The temporary folder, which every import must leave empty."""
    (folder := tmp_path / "temp [1]'s").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert not list(folder.iterdir())


@pytest.fixture
def load(tmp_path):
    def load(*contents, name="rows.csv", mode="overwrite", **options):
        paths = [tmp_path / f"{number}-{name}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ct.import_csv(paths, tmp_path / "store", mode=mode, **options).to_arrow()

    return load


def column(*values):
    """A file whose column `x` has these values."""
    return "x;n\n" + "".join(f"{value};{number}\n" for number, value in enumerate(values))


def zipped(data, names=("folder/", "folder/rows.csv", "__MACOSX/._rows.csv")):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data if name.endswith(".csv") else b"")
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": zipped,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


# Dialects


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (TEXT, {}),
        (TEXT.replace(",", "\t"), {}),
        (TEXT.replace(",", "|"), {}),
        (TEXT.replace(",", "::"), {"separator": "::"}),
        (TEXT.replace(",", " ").replace("Oslo", '"Oslo"'), {"separator": " "}),
        (TEXT.replace(",", "§"), {"separator": "§"}),
        (TEXT.replace(",", ";").replace(".", ","), {"decimal": ","}),
        ("\ufeff" + TEXT.replace("\n", "\r\n"), {}),
        (TEXT.rstrip(), {}),
        (TEXT + "\n\n", {}),
        ("# Prices by city\n\n" + TEXT, {"skip_rows": 2}),
        ("Prices,,\n,,\n" + TEXT, {"skip_rows": 2}),
        (TEXT.replace("Oslo,", '"Oslo",NA'), {}),
        (TEXT.replace("Oslo,", "Oslo,N/A"), {}),
        (TEXT.replace("Oslo,", "Oslo,?"), {"null_values": "?"}),
        (TEXT.encode("cp1252"), {"encoding": "cp1252"}),
        (TEXT.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_each_dialect_gives_the_same_rows(load, content, options):
    assert load(content, **options).to_pydict() == ROWS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_and_truncated_ones_refused(load, suffix):
    assert load(COMPRESSORS[suffix](TEXT.encode()), name=f"a.csv.{suffix}").to_pydict() == ROWS
    data = COMPRESSORS[suffix](column(*range(5000)).encode())
    with pytest.raises(ct.ColtileError, match=rf"a\.csv\.{suffix}"):
        load(data[: len(data) // 2], name=f"a.csv.{suffix}")


def test_an_archive_of_several_files_is_refused(load):
    with pytest.raises(DataError, match=r"a\.zip holds 2 files"):
        load(zipped(TEXT, ["a.csv", "b.csv"]), name="a.zip")


def test_csv_blocks(load, device):
    count = 60_000
    lines = "".join(f'{n},"line\n{n},""two""",{n}\n' for n in range(count))
    table = load(f"row,text,late\n{lines}{count},end,0.5\n", device=device, partition_rows=25_000)
    assert table.schema == pa.schema({"row": pa.int64(), "text": pa.string(), "late": pa.float64()})
    assert table.to_pydict() == {
        "row": [*range(count + 1)],
        "text": [*(f'line\n{n},"two"' for n in range(count)), "end"],
        "late": [*range(count), 0.5],
    }


@pytest.mark.slow
def test_rows_keep_their_order_across_the_buffers_of_several_threads(load):
    count = 400_000
    table = load("x,y\n" + "".join(f"{n},{'a' * 170}\n" for n in range(count)))
    assert table["x"].to_pylist() == list(range(count))


@pytest.mark.slow
def test_5000_columns_need_no_option(load):
    names = [f"c{number}" for number in range(5000)]
    table = load(f"{','.join(names)}\n{','.join(map(str, range(5000)))}\n")
    assert table.to_pylist() == [dict(zip(names, range(5000), strict=True))]


def test_a_row_that_begins_with_a_hash_is_never_dropped(load):
    assert load("tag,n\nx,1\n#y,2\n")["tag"].to_pylist() == ["x", "#y"]
    with pytest.raises(DataError, match="line 5"):
        load("tag,n\nx,1\n#y,2\nz,3\n#end\n", separator=",")


# Types


@pytest.mark.parametrize(
    ("values", "type", "expected"),
    [
        ([2**63 - 1, -(2**63)], pa.int64(), [2**63 - 1, -(2**63)]),
        ([2**64 - 1, 1], pa.uint64(), [2**64 - 1, 1]),
        ([2**53, "0.30000000000000004"], pa.float64(), [2**53, 0.1 + 0.2]),
        (["inf", "-inf", "1e-3"], pa.float64(), [float("inf"), float("-inf"), 0.001]),
        (["TRUE", "false", ""], pa.bool_(), [True, False, None]),
        (["F", "F"], pa.string(), ["F", "F"]),
        (["NA", ""], pa.null(), [None, None]),
        (["10:00", "23:59:59.5"], pa.time64("us"), [dt.time(10), dt.time(23, 59, 59, 500_000)]),
        (["2024-01-02"], pa.date32(), [dt.date(2024, 1, 2)]),
        (["01/02/2024", "13/02/2024"], pa.date32(), [dt.date(2024, 2, 1), dt.date(2024, 2, 13)]),
        (["01/02/2024", "02/13/2024"], pa.date32(), [dt.date(2024, 1, 2), dt.date(2024, 2, 13)]),
        (["1970-01-01 00:00:01"], pa.timestamp("us"), [10**6]),
        (["1970-01-01 00:00:00.123456789"], pa.timestamp("ns"), [123_456_789]),
        (["1970-01-01 02:00:00+02:00", "1970-01-01T00:00:01Z"], pa.timestamp("us", "UTC"), [0, 10**6]),
        (["1970-01-01 01:59:59.1234567+02:00", "1970-01-01T00:00Z"], pa.timestamp("ns", "UTC"), [-876_543_300, 0]),
        (["9999-12-31 00:00:00"], pa.timestamp("us"), [dt.datetime(9999, 12, 31)]),
        (["9999-12-31 00:00:00Z"], pa.timestamp("us", "UTC"), [dt.datetime(9999, 12, 31, tzinfo=dt.UTC)]),
    ],
)
def test_the_type_found_keeps_every_value(load, values, type, expected):
    assert load(column(*values))["x"].combine_chunks().equals(pa.array(expected, type))


@pytest.mark.parametrize(
    ("values", "fault", "options", "expected"),
    [
        ([1, "?", 3], "?", {"null_values": ["NA", "N/A", "?"]}, [1, None, 3]),
        (["1,5", "2"], "1,5", {"decimal": ","}, [1.5, 2]),
        (["12", "007"], "007", {"types": {"x": "float64"}}, [12, 7]),
        ([0.5, 2**53 + 1], 2**53 + 1, {"types": {"x": "float64"}}, [0.5, 2**53]),
        ([1, 10**30 + 1], 10**30 + 1, {"types": {"x": "float64"}}, [1, 1e30]),
        (["01/02/2024"], "01/02/2024", {"types": {"x": "%m/%d/%Y"}}, [dt.date(2024, 1, 2)]),
        (
            ["01/02/2024 10:00:00"],
            "01/02/2024 10:00:00",
            {"types": {"x": "%d/%m/%Y %H:%M:%S"}},
            [dt.datetime(2024, 2, 1, 10)],
        ),
        (["13/02/24"], "13/02/24", {"types": {"x": "%d/%m/%y"}}, [dt.date(2024, 2, 13)]),
        (
            ["2024-01-01 10:00:00", "2024-01-01 11:00:00+02:00"],
            "2024-01-01 10:00:00",
            {"types": {"x": "string"}},
            None,
        ),
    ],
)
def test_doubtful_values_stay_text_and_the_warning_has_the_remedy(load, values, fault, options, expected):
    texts = [str(value) for value in values]
    with pytest.warns(ct.ColtileWarning) as caught:
        assert load(column(*values))["x"].to_pylist() == texts
    ((option, setting),), (warning,) = options.items(), caught
    for piece in ("column 'x'", repr(str(fault)), "0-rows.csv", f"{option}={setting!r}"):
        assert piece in str(warning.message)
    assert load(column(*values), **options)["x"].to_pylist() == (expected or texts)


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("a~b\nx~1\n", "one column, from 'a~b' on. Pass separator=", {"separator": "~"}, {"a": ["x"], "b": [1]}),
        ("1,2\n3,4\n", "no header .* '1,2' is .* header=True", {"header": True}, {"1": [3], "2": [4]}),
        ("1,2\n", "no header .* header=False", {"header": False}, {"column0": [1], "column1": [2]}),
        (
            "a,b\nx,y,z\n1,2,3\n",
            "'a,b' was skipped .* skip_rows=1",
            {"skip_rows": 1},
            {"x": [1], "y": [2], "z": [3]},
        ),
    ],
)
def test_a_doubtful_dialect_warns_and_the_option_mends_it(load, content, message, options, expected):
    with warnings.catch_warnings(record=True, action="always") as caught:
        load(content)
    assert any(re.search(message, str(warning.message)) for warning in caught)
    assert load(content, **options).to_pydict() == expected


def test_types_can_be_given(load):
    types = {"a": "int8", "b": pa.float32(), "c": "string", "d": pa.timestamp("s", "Asia/Tokyo"), "e": "date32"}
    table = load("a,b,c,d,e\n007,1,1.50,1970-01-01T09:00:00+09:00,\n", types=types)
    assert table.schema.types == [pa.int8(), pa.float32(), pa.string(), types["d"], pa.date32()]
    assert [array[0].as_py() for array in table.columns] == [
        7,
        1,
        "1.50",
        dt.datetime.fromtimestamp(0, dt.UTC),
        None,
    ]


@pytest.mark.parametrize(
    ("value", "type"),
    [
        ("1.5", "int64"),
        ("300", "int8"),
        ("-1", "uint8"),
        ("1,5", "float64"),
        ("1e+39", "float32"),
        ("70000", "float16"),
        ("2024-01-01 10:00:00", "date32"),
        ("2024-01-01 10:00:00+02:00", "timestamp[us]"),
        ("01/02/2024", "date32"),
        ("01/13/2024", "%d/%m/%Y"),
        ("01/02/24", "%d/%m/%Y"),
    ],
)
def test_a_value_that_a_given_type_would_change_is_an_error(load, value, type):
    with pytest.raises(DataError, match="column 'x'") as caught:
        load(column(value), types={"x": type})
    assert value in str(caught.value)


def test_null_values_replace_the_default_spellings_but_not_the_empty_field(load):
    assert load(column("NA", "ZA", ""), null_values=[])["x"].to_pylist() == ["NA", "ZA", None]


def test_the_types_are_logged(load, caplog):
    with caplog.at_level(logging.INFO, "coltile"):
        load(TEXT)
    assert "CSV types: 'id' int64, 'city' string, 'price' double" in caplog.messages


# Several files


def test_files_are_matched_by_name_and_typed_together(load):
    first = "a,b,day,none\n0.5,1,01/02/2024,\n"
    second = "day;b;none;a\n02/13/2024;x;7;2\n"
    assert load(first, "", "a,b,day,none\n", second).to_pydict() == {
        "a": [0.5, 2.0],
        "b": ["1", "x"],
        "day": [dt.date(2024, 1, 2), dt.date(2024, 2, 13)],
        "none": [None, 7],
    }


def test_a_stray_word_in_one_of_the_files_is_named(load):
    with pytest.warns(ct.ColtileWarning, match=r"'\?' in .*1-rows\.csv.*null_values="):
        assert load(column(1, 2), column(3, "?"))["x"].to_pylist() == ["1", "2", "3", "?"]


def test_a_file_that_lacks_a_column_is_named(load):
    with pytest.raises(ColumnNotFoundError, match=r"1-rows\.csv lacks column 'price'"):
        load(TEXT, "id,city\n3,Bern\n")


def test_an_append_takes_the_types_of_the_store(load):
    load("a,b,c\n0.5,x,2024-01-02\n")
    table = load("a,b,c\n2,007,\n", mode="append")
    assert table.to_pydict() == {"a": [0.5, 2.0], "b": ["x", "007"], "c": [dt.date(2024, 1, 2), None]}


# Names, mistakes and limits


@pytest.mark.parametrize(
    "name", ["a[1].csv", "a*.csv", "a?.csv", "it's; --.csv", "größe 1.csv", "a\\[1].csv", "k=v/a"]
)
def test_a_path_is_only_ever_a_path(tmp_path, name):
    (tmp_path / "a1.csv").write_text("wrong,file\n1,2\n")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(TEXT, encoding="utf-8")
    assert ct.import_csv(tmp_path / name, tmp_path / "store").to_arrow().to_pydict() == ROWS


def test_names_formats_and_spellings_are_only_ever_text(load):
    content = "\"a\"\" FROM x; --\",it's,v,c0\n1,2024'v'01 02,'); --,4\n"
    table = load(content, types={"it's": "%Y'v'%m %d", 'a" FROM x; --': "int8"}, null_values=["'); --"])
    assert table.to_pydict() == {'a" FROM x; --': [1], "it's": [dt.date(2024, 1, 2)], "v": [None], "c0": [4]}


def test_duckdb_has_a_memory_limit_and_may_not_fetch_extensions(load, monkeypatch):
    connect, seen = duckdb.connect, {}

    def spy(**options):
        connection = connect(**options)
        seen.update(connection.execute("SELECT name, value FROM duckdb_settings()").fetchall())
        return connection

    monkeypatch.setattr(duckdb, "connect", spy)
    load(TEXT, memory="300MiB")
    assert (seen["autoinstall_known_extensions"], seen["autoload_known_extensions"]) == ("false", "false")
    assert seen["memory_limit"] == "300.0 MiB"


def test_an_import_neither_uses_nor_changes_the_scheduler_of_other_jobs(tmp_path, monkeypatch):
    connect, graphs, seen = duckdb.connect, [], []

    def scheduler(graph, keys, **options):
        graphs.append(graph)
        return dask.get(graph, keys)

    def spy(**options):
        seen.append(dask.config.get("scheduler"))
        return connect(**options)

    monkeypatch.setattr(duckdb, "connect", spy)
    (tmp_path / "rows.csv").write_bytes(TEXT.encode())
    with dask.config.set(scheduler=scheduler):
        imported = ct.import_csv(tmp_path / "rows.csv", tmp_path / "store")
        assert (seen, graphs) == ([scheduler], [])
        assert imported.to_arrow().to_pydict() == ROWS
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("content", "options", "error", "message"),
    [
        ("", {}, DataError, r"rows\.csv is empty"),
        ("a,b\n1,2\n3,4,5\n6,7\n", {"separator": ","}, DataError, r"rows\.csv as CSV.*line 3.*3,4,5"),
        (TEXT.encode("cp1252"), {}, DataError, r"rows\.csv.*encoding="),
        (TEXT.encode("utf-16"), {}, DataError, r"rows\.csv.*encoding="),
        (TEXT, {"encoding": "ascii"}, DataError, r"rows\.csv is not ascii"),
        (TEXT, {"encoding": "klingon"}, ArgumentError, "encoding must be"),
        (TEXT, {"types": {"prize": "float32"}}, ColumnNotFoundError, "did you mean 'price'"),
        (TEXT, {"types": {"price": "money"}}, ArgumentError, "'money' for column 'price'"),
        (TEXT, {"decimal": ";"}, ArgumentError, "decimal must be"),
        (TEXT, {"separator": ""}, ArgumentError, "separator must be"),
        (TEXT, {"quote": "''"}, ArgumentError, "quote must be"),
        (TEXT, {"quote": ",", "separator": ","}, ArgumentError, "quote must be"),
        (TEXT, {"quote": False}, ArgumentError, "quote must be"),
        (TEXT, {"skip_rows": 9}, DataError, "is empty after the skipped lines"),
        (TEXT.encode("utf-16-le"), {}, DataError, r"rows\.csv.*encoding="),
        (TEXT, {"header": 0}, ArgumentError, "header must be"),
        (TEXT, {"skip_rows": -1}, ArgumentError, "skip_rows must be"),
        (TEXT, {"null_values": [-999]}, ArgumentError, "null_values must be"),
        (TEXT, {"null_values": -999}, ArgumentError, "null_values must be"),
        (TEXT, {"mode": "create"}, DestinationExistsError, "a store exists"),
    ],
)
def test_a_mistake_is_a_clear_error_and_changes_nothing(load, tmp_path, content, options, error, message):
    load(TEXT)
    with warnings.catch_warnings(action="ignore"), pytest.raises(error, match=message):
        load(content, **options)
    assert ct.open_store(tmp_path / "store").to_arrow().to_pydict() == ROWS


def test_a_missing_file_or_extra_is_named(load, tmp_path, monkeypatch):
    with pytest.raises(SourceNotFoundError, match=r"lost\.csv"):
        ct.import_csv(tmp_path / "lost.csv", tmp_path / "store")
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(DependencyError, match=r"\[csv\]"):
        load(TEXT)
    assert not (tmp_path / "store").exists()
