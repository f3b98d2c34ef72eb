"""Tables with a log: `read_delta` follows it, and `read_parquet` refuses them."""

import datetime as dt
import json
import os
import struct
import uuid
import zlib
from contextlib import nullcontext
from decimal import Decimal
from urllib.parse import quote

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
    assert rows.bin(rows.fit_bins()).codes().to_arrow()["s"].to_pylist() == [0, 1]


def test_a_table_without_rows_has_its_columns(tmp_path, read):
    write(tmp_path, {"x": [1], "s": ["a"]}).delete()
    assert read(tmp_path).to_arrow() == pa.table({"x": [1], "s": ["a"]})[:0]


def by_hand(folder, fields, files, partitions=(), configuration=None, reader_version=1):
    """A table with a log as other writers make it. `files` has each path in the log, with its partition values."""
    columns = [{"name": name, "type": type, "nullable": True, "metadata": notes} for name, type, notes in fields]
    metadata = {
        "id": str(uuid.uuid4()),
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": columns}),
        "partitionColumns": list(partitions),
        "configuration": configuration or {},
    }
    protocol = {"minReaderVersion": reader_version, "minWriterVersion": 5 if reader_version == 2 else 2}
    actions = [{"protocol": protocol}, {"metaData": metadata}]
    for time, (path, values) in enumerate(files.items()):
        added = {"path": path, "partitionValues": values, "size": 1, "modificationTime": time, "dataChange": True}
        actions.append({"add": added})
    (folder / "_delta_log").mkdir(parents=True)
    (folder / "_delta_log" / f"{0:020d}.json").write_text("\n".join(map(json.dumps, actions)))
    return folder


def test_the_log_outranks_a_files_own_partition_column_and_the_case_of_its_names(tmp_path, device, read):
    pq.write_table(pa.table({"K": pa.array([None, 1], pa.int64()), "AMOUNT": [1, 2]}), tmp_path / "a")
    pq.write_table(pa.table({"amount": [3], "k": [5]}), tmp_path / "b")
    by_hand(tmp_path, [("amount", "long", {}), ("k", "long", {})], {"a": {"k": "7"}, "b": {"k": None}}, ["k"])
    assert read(tmp_path, device=device).to_arrow().to_pydict() == {"amount": [1, 2, 3], "k": [7, 7, None]}


@pytest.mark.parametrize("first", [2**60, 10**20])
def test_long_decimal_ids_as_partition_values_stay_apart_or_are_refused(tmp_path, first):
    for name in "ab":
        pq.write_table(pa.table({"x": [1]}), tmp_path / name)
    files = {"a": {"id": str(first + 1)}, "b": {"id": str(first + 2)}}
    rows = ct.read_delta(by_hand(tmp_path, [("x", "long", {}), ("id", "decimal(38,0)", {})], files, ["id"]))
    with nullcontext() if first < 2**63 else pytest.raises(DataError, match=r"column 'id'.*would merge"):
        assert rows.to_arrow()["id"].to_pylist() == [first + 1, first + 2]


@pytest.mark.parametrize("prefix", ["file:", "file://", ""])
def test_a_log_may_name_a_file_by_its_absolute_path(tmp_path, prefix):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "a b")
    by_hand(tmp_path / "clone", [("x", "long", {})], {f"{prefix}{tmp_path}/a%20b": {}})
    assert ct.read_delta(tmp_path / "clone").to_arrow()["x"].to_pylist() == [1]


@pytest.mark.parametrize(
    ("mode", "reader_version", "expected"),
    [("name", 2, 2), ("Name", 2, 2), ("NONE", 2, 1), ("name", 1, 1), ("id", 1, 1), ("ID", 2, None)],
)
def test_the_mapping_mode_has_any_case_and_counts_only_with_the_protocol(tmp_path, mode, reader_version, expected):
    pq.write_table(pa.table({"x": [1], "col-1": [2]}), tmp_path / "a")
    notes = {} if expected == 1 else {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"}
    by_hand(tmp_path, [("x", "long", notes)], {"a": {}}, (), {"delta.columnMapping.mode": mode}, reader_version)
    with nullcontext() if expected else pytest.raises(ArgumentError, match="column mapping by id"):
        assert ct.read_delta(tmp_path).to_arrow().to_pydict() == {"x": [expected]}


@pytest.mark.parametrize("hint", ["", '{"vers', "[]", '{"version": "2"}'])
def test_a_hint_of_the_last_checkpoint_that_is_unreadable_is_passed_over(table, read, hint):
    deltalake.DeltaTable(table).create_checkpoint()
    (table / "_delta_log" / "_last_checkpoint").write_text(hint)
    assert sorted(read(table).to_arrow()["x"].to_pylist()) == [1, 2, 3, 4, 5]


def z85(data):
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = struct.unpack(f">{len(data) // 4}I", data)
    return "".join(digits[word // 85**power % 85] for word in words for power in range(4, -1, -1))


@pytest.mark.parametrize("absolute", [False, True])
def test_rows_that_a_deletion_vector_marks_are_gone(tmp_path, device, read, absolute):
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
    if absolute:
        added["path"] = f"file:{quote(str(folder))}/{added['path']}"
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
    assert sorted(ct.open_store(tmp_path / "current").codes().to_arrow()["x"].to_pylist()) == [1, 2, 3, 4, 5]
    assert main(["build", str(table), str(table), str(tmp_path / "two"), "--delta"]) == 1
    assert "--delta takes one source" in capsys.readouterr().err
