"""Tables with a log: `read_delta` follows it, and `read_parquet` refuses them."""

import datetime as dt
import json
import os
import struct
import uuid
import zlib
from decimal import Decimal

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.cli import main
from coltile.errors import ArgumentError, DataError, SourceNotFoundError

deltalake = pytest.importorskip("deltalake")
pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")


def write(folder, columns, **options):
    deltalake.write_deltalake(folder, pa.table(columns), **options)
    return deltalake.DeltaTable(folder)


def by_deltalake(folder):
    return sorted(pa.table(deltalake.DeltaTable(folder).scan()).to_pylist(), key=lambda row: row["x"])


@pytest.fixture(params=["local", "remote"])
def read(request):
    def read(folder, **options):
        if request.param == "remote":
            url = f"memory://{uuid.uuid4()}"
            fsspec.filesystem("memory").pipe(
                {
                    f"{url}/{path.relative_to(folder)}": path.read_bytes()
                    for path in folder.rglob("*")
                    if path.is_file()
                }
            )
        return ct.read_delta(folder if request.param == "local" else url, **options)

    return read


@pytest.fixture
def table(tmp_path):
    """Versions of 0 to 3, 0 to 5, and 1 to 5."""
    folder = tmp_path / "lake" / "my table"
    write(folder, {"x": [0, 1, 2, 3], "year": [2013, 2013, 2014, 2014]}, partition_by="year")
    write(folder, {"x": [4, 5], "year": [2013, 2013]}, mode="append").delete("x = 0")
    return folder


def commit(folder, *actions):
    """Add to the log what deltalake does not write itself."""
    version = deltalake.DeltaTable(folder).version() + 1
    (folder / "_delta_log" / f"{version:020d}.json").write_text("\n".join(map(json.dumps, actions)))


def test_each_version_has_its_own_rows(table, device, read):
    def values(**options):
        return sorted(read(table, device=device, **options).to_arrow()["x"].to_pylist())

    assert [values(version=0), values(version=1), values()] == [[0, 1, 2, 3], [0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5]]
    deltalake.DeltaTable(table).create_checkpoint()
    deltalake.DeltaTable(table).update({"x": "50"}, predicate="x = 5")
    deltalake.DeltaTable(table).optimize.compact()
    assert [values(version=0), values()] == [[0, 1, 2, 3], [1, 2, 3, 4, 50]]


def test_rows_come_in_the_order_of_their_appends_and_a_dataset_keeps_its_version(tmp_path):
    for number in range(8):
        write(tmp_path, {"x": [number]}, mode="append")
    rows = ct.read_delta(tmp_path)
    write(tmp_path, {"x": [9]}, mode="overwrite")
    assert rows.to_arrow()["x"].to_pylist() == list(range(8))
    deltalake.DeltaTable(tmp_path).vacuum(0, dry_run=False, enforce_retention_duration=False)
    for job in (rows.count, lambda: ct.read_delta(tmp_path, version=0)):
        with pytest.raises(SourceNotFoundError, match=r"part-.*parquet"):
            job()


@pytest.mark.parametrize("mapping", ["none", "name"])
def test_partition_values_and_types_are_the_logs(tmp_path, device, read, mapping):
    keys = {
        "text": ["a b/c%20=é", "007", None],
        "digits": ["1", "2", "2"],
        "day": [dt.date(2024, 1, 1), None, dt.date(2024, 1, 3)],
        "time": pa.array([1, 2, None], pa.timestamp("us", "UTC")),
        "flag": [True, False, None],
        "small": pa.array([1, -2, None], pa.int8()),
    }
    columns = {**keys, "x": [1, 2, 3], "money": [Decimal("1.50"), None, Decimal("2.25")]}
    write(tmp_path, columns, partition_by=list(keys), configuration={"delta.columnMapping.mode": mapping})
    found = read(tmp_path, device=device).to_arrow().sort_by("x")
    assert found.to_pydict() == pa.table(columns).to_pydict() and found.column_names == list(columns)
    assert found.select(list(keys)).schema == pa.table(keys).schema


def test_added_columns_are_null_in_older_files_and_a_nested_one_can_be_left_out(tmp_path, device):
    write(tmp_path, {"x": [1], "list": [[1]]})
    table = write(tmp_path, {"x": [2], "s": ["a"], "list": [[2]]}, mode="append", schema_mode="merge")
    table.alter.add_columns(deltalake.Field("later", "double"))
    rows = ct.read_delta(tmp_path, device=device).select("x", "s", "later")
    assert rows.to_arrow().to_pydict() == {"x": [1, 2], "s": [None, "a"], "later": [None, None]}
    assert rows.bin(rows.fit_bins()).to_arrow()["s"].to_pylist() == [0, 1]


def test_a_table_without_rows_has_its_columns(tmp_path, read):
    write(tmp_path, {"x": [1], "s": ["a"]}).delete()
    assert read(tmp_path).to_arrow() == pa.table({"x": [1], "s": ["a"]})[:0]


def z85(data):
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = struct.unpack(f">{len(data) // 4}I", data)
    return "".join(digits[word // 85**power % 85] for word in words for power in range(4, -1, -1))


def test_rows_that_a_deletion_vector_marks_are_gone(tmp_path, device, read):
    folder = tmp_path / "a table"
    options = {"partition_by": "k", "configuration": {"delta.enableDeletionVectors": "true"}}
    write(folder, {"x": range(12), "k": ["a b%"] * 8 + ["c"] * 4}, **options)
    actions = map(json.loads, (folder / "_delta_log" / f"{0:020d}.json").read_text().splitlines())
    (added,) = (each["add"] for each in actions if each.get("add", {}).get("partitionValues") == {"k": "a b%"})
    # The protocol's magic number, and a 64-bit Roaring bitmap of one array with rows 1 and 4.
    bitmap = struct.pack("<IQIIIHHIHH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 1, 4)
    name = uuid.UUID(int=7)
    framed = b"\x01" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (folder / f"deletion_vector_{name}.bin").write_bytes(framed)
    vector = {"storageType": "u", "pathOrInlineDv": z85(name.bytes), "offset": 1, "sizeInBytes": len(bitmap)}
    removed = {"path": added["path"], "dataChange": True}
    commit(folder, {"remove": removed}, {"add": added | {"deletionVector": vector | {"cardinality": 2}}})
    found = read(folder, device=device).to_arrow().sort_by("x")
    assert found.to_pylist() == by_deltalake(folder) and found["x"].to_pylist() == [0, 2, 3, *range(5, 12)]


def test_what_cannot_be_read_is_told(table, tmp_path, read):
    with pytest.raises(SourceNotFoundError, match="there is no Delta table at"):
        read(table / "year=2013")
    with pytest.raises(ArgumentError, match="has no version 3: its newest is 2"):
        read(table, version=3)
    with pytest.raises(ArgumentError, match="version must be at least 0"):
        read(table, version=-1)
    features = {"readerFeatures": ["novelty"], "writerFeatures": ["novelty"]}
    commit(table, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(ct.ColtileError, match="novelty"):
        read(table)
    (table / "_delta_log" / f"{3:020d}.json").write_text("{ nonsense")
    with pytest.raises(DataError, match="cannot read the log of the Delta table"):
        read(table)


@pytest.mark.parametrize(
    "part",
    ["", "/", "/year=2013", "/*/*.parquet", "/year=2013/*", "/**", "/..", "/../*/*/*.parquet", "/../../link"],
)
def test_read_parquet_refuses_a_table(table, tmp_path, part):
    (tmp_path / "link").symlink_to(table / "year=2013")
    with pytest.raises(ArgumentError, match=r"my table is a table of Delta Lake.*deleted.*use read_delta\(\)$"):
        ct.read_parquet(f"{table}{part}")


def test_a_list_of_the_current_files_is_read(table):
    files = [table / path for path in pa.table(deltalake.DeltaTable(table).get_add_actions())["path"].to_pylist()]
    assert ct.read_parquet(files).to_arrow().sort_by("x").to_pylist() == by_deltalake(table)


@pytest.mark.parametrize(
    ("log", "format"),
    [
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark"),
        ("../metadata/1.metadata.json", "Iceberg"),
    ],
)
@pytest.mark.parametrize("partition", ["k=1", "2024/01"])
@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_tables_of_other_formats_are_refused_too(tmp_path, log, format, partition, protocol):
    fs, folder = fsspec.filesystem(protocol, auto_mkdir=True), tmp_path / "lake" / "table" / "data"
    for name in (folder / partition / "a.parquet", tmp_path / "lake" / "plain" / "data" / "a.parquet"):
        with fs.open(str(name), "wb") as file:
            pq.write_table(pa.table({"x": [1]}), file)
    fs.pipe_file(os.path.normpath(folder / log), b"{}")
    for path in (folder, folder.parent, folder / partition, folder / "**/*.parquet", tmp_path / "**/*.parquet"):
        with pytest.raises(ArgumentError, match=f"a table of {format}.*a list of its current files"):
            ct.read_parquet(f"{protocol}://{path}")
    for path in (folder / partition / "a.parquet", tmp_path / "lake" / "plain" / "data"):
        assert ct.read_parquet(f"{protocol}://{path}").count() == 1


def test_the_command_line_names_its_flag_and_takes_it(table, tmp_path, capsys):
    assert main(["build", str(table), str(tmp_path / "all")]) == 1
    assert capsys.readouterr().err.endswith("use --delta\n") and not (tmp_path / "all").exists()
    assert main(["build", str(table), str(tmp_path / "current"), "--delta", "--keep", "x"]) == 0
    assert sorted(ct.open_store(tmp_path / "current").to_arrow()["x"].to_pylist()) == [1, 2, 3, 4, 5]
    assert main(["build", str(table), str(table), str(tmp_path / "two"), "--delta"]) == 1
    assert "--delta takes one source" in capsys.readouterr().err
