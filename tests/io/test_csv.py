"""import_csv: options, several files, appends, paths and mistakes."""

import bz2
import datetime as dt
import gzip
import io
import logging
import lzma
import tempfile
import zipfile

import dask
import pyarrow as pa
import pytest

import coltile as ct
from coltile.errors import (
    ArgumentError,
    ColumnNotFoundError,
    DataError,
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
    table = load(f"row,text,late\n{lines}{count},end,0.5\n", device=device, partition_rows=25_000, memory="16MiB")
    assert table.schema == pa.schema({"row": pa.int64(), "text": pa.string(), "late": pa.float64()})
    assert table.to_pydict() == {
        "row": [*range(count + 1)],
        "text": [*(f'line\n{n},"two"' for n in range(count)), "end"],
        "late": [*range(count), 0.5],
    }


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
        ("0x1F", "int64"),
        ("inf", "int64"),
        ("2", "bool"),
        ("2024-01-01 10:00:00.5", "timestamp[s]"),
        ("9999-01-01", "timestamp[ns]"),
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
    assert load(column("NA", 1, ""), null_values=[])["x"].to_pylist() == ["NA", "1", None]
    assert load(column(-999, 1, ""), null_values="-999")["x"].to_pylist() == [None, 1, None]


def test_null_values_that_are_given_count_in_text_too(load):
    assert load(column("NA", "ZA", "?"), null_values=["?"])["x"].to_pylist() == ["NA", "ZA", None]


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
    with pytest.raises(DataError, match=r"'oops' in .*1-rows\.csv.*null_values=\['oops'\]"):
        load(column(*range(200)), column(3, "oops"))


def test_files_may_differ_in_their_dialect_and_in_the_case_of_names(load):
    files = "Amount,n\n1.5,1\n", "N;amount;\n2;1.234,5;\n", "Report;\nAMOUNT;n\n1.500;3\n", " \n\n"
    assert load(*files).to_pydict() == {"Amount": [1.5, 1234.5, 1500], "n": [1, 2, 3]}


def test_a_file_that_lacks_a_column_is_named(load):
    with pytest.raises(ColumnNotFoundError, match=r"1-rows\.csv lacks column 'price'"):
        load(TEXT, "id,city\n3,Bern\n")


def test_an_append_takes_the_types_of_the_store(load):
    load("a,b,c\n0.5,x,2024-01-02\n")
    table = load("a,b,c\n2,007,\n", mode="append")
    assert table.to_pydict() == {"a": [0.5, 2.0], "b": ["x", "007"], "c": [dt.date(2024, 1, 2), None]}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("v;w\n1,125;7\n", [1.125, 7]),
        ("v;w\n1;3.000\n", [1, 3000]),
        ("v;w\n1;3,000\n", [1, 3]),
        ("v,w\n1,3.000\n", [1, 3000]),
    ],
)
def test_an_append_does_not_guess_the_decimal_mark(load, content, expected):
    load("v;w\n1,5;1.500\n")
    with pytest.raises(DataError, match="decimal=','"):
        load(content, mode="append")
    table = load(content, mode="append", decimal=",")
    assert table.to_pydict() == {"v": [1.5, expected[0]], "w": [1500, expected[1]]}


@pytest.mark.parametrize("content", ["v;w\n1,125;1.846\n", 'v,w\n1.125,"1,846"\n', "v\tw\n1.125\t1,846\n"])
def test_an_append_takes_the_decimal_mark_that_the_stores_integers_need(load, content):
    load("v;w\n1,5;7\n")
    assert load(content, mode="append").to_pydict() == {"v": [1.5, 1.125], "w": [7, 1846]}


def test_an_append_to_a_single_column_does_not_assume_a_decimal_point(load):
    load('v\n"1,5"\n"1.200"\n')
    with pytest.raises(DataError, match="decimal=','"):
        load("v\n1.846\n", mode="append")


def test_an_append_takes_the_names_of_the_store(load):
    load("Amount,2024\n1,2\n")
    assert load("2024,amount\n4.0,3\n", mode="append").to_pydict() == {"Amount": [1, 3], "2024": [2, 4]}


@pytest.mark.parametrize("rows", ["1.5,2024-01-02", "1,01/02/2024", "x,2024-01-02"])
def test_an_append_that_the_types_of_the_store_would_change_is_refused(load, tmp_path, rows):
    load("a,b\n1,2024-01-02\n")
    with pytest.raises(DataError, match="cannot read column"):
        load(f"a,b\n{rows}\n", mode="append")
    assert ct.open_store(tmp_path / "store").count() == 1


def test_a_file_with_only_a_header_has_columns_and_no_rows(load):
    assert load("a,b\n").to_pydict() == {"a": [], "b": []}
    assert load("a,b\n1,x\n", mode="append").to_pydict() == {"a": [1], "b": ["x"]}


def test_a_file_that_changes_between_the_passes_is_refused(load, tmp_path, caplog):
    class Rewriter(logging.Handler):
        def emit(self, record):
            (tmp_path / "0-rows.csv").write_text(TEXT + "3,Bern,2.5\n", encoding="utf-8")

    logging.getLogger("coltile").addHandler(rewriter := Rewriter())
    try:
        with caplog.at_level(logging.INFO, "coltile"), pytest.raises(DataError, match="has changed"):
            load(TEXT)
    finally:
        logging.getLogger("coltile").removeHandler(rewriter)
    assert not (tmp_path / "store").exists()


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


def test_an_import_does_not_use_the_scheduler_of_other_jobs(tmp_path):
    graphs = []

    def scheduler(graph, keys, **options):
        graphs.append(graph)
        return dask.get(graph, keys)

    (tmp_path / "rows.csv").write_bytes(TEXT.encode())
    with dask.config.set(scheduler=scheduler):
        imported = ct.import_csv(tmp_path / "rows.csv", tmp_path / "store")
        assert not graphs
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
        (TEXT, {"types": {"price": "%Q"}}, ArgumentError, "'%Q' for column 'price'"),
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
    with pytest.raises(error, match=message):
        load(content, **options)
    assert ct.open_store(tmp_path / "store").to_arrow().to_pydict() == ROWS


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SourceNotFoundError, match=r"lost\.csv"):
        ct.import_csv(tmp_path / "lost.csv", tmp_path / "store")


def test_padding_that_a_features_categories_have_is_kept(tmp_path):
    old = ct.from_arrow({"n": [1, 2, 3], "s": [" a", " b", "b"]})
    old.bin(old.fit_bins(["s"])).save(tmp_path / "store")
    (tmp_path / "padded.csv").write_text("n, s\n4, a\n5, b\n6, c\n")
    (tmp_path / "plain.csv").write_text("n,s\n7,a\n")
    ct.import_csv(tmp_path / "padded.csv", tmp_path / "store", mode="append")
    store = ct.import_csv(tmp_path / "plain.csv", tmp_path / "store", mode="append")
    assert store.to_arrow()["s"].to_pylist() == [" a", " b", "b", " a", "b", "c", "a"]


def test_text_that_repeats_is_stored_once(tmp_path):
    cities = ["San Francisco", "New York City", None, "Los Angeles"] * 5000
    (tmp_path / "in.csv").write_text("n,city\n" + "".join(f"true,{city or ''}\n" for city in cities))
    store = ct.import_csv(tmp_path / "in.csv", tmp_path / "store")
    assert store.to_arrow()["city"].to_pylist() == cities
    assert sum(file.stat().st_size for file in (tmp_path / "store").rglob("*")) < 2 * len(cities)
