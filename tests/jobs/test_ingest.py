"""`import_arrow` streams other tools' results into a store, and `from_arrow` takes arrays."""

import subprocess
import sys
import weakref

import duckdb
import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as pads
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import coltile as ct
from coltile.errors import ArgumentError, ColumnTypeError, DataError, DestinationExistsError, SourceNotFoundError
from tests.data import format1
from tests.support.stores import snapshot

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")
ROW = np.arange(30_000)
TABLE = pa.table(
    {"x": ROW, "f": pa.array(ROW / 3, mask=ROW % 7 == 0), "s": [f"longer than a view {n % 50}" for n in ROW]}
)


def connection():
    return duckdb.connect(config={"autoinstall_known_extensions": False})


def stream_file(folder):
    with pa.ipc.new_stream(folder / "a.arrows", TABLE.schema) as writer:
        writer.write_table(TABLE, 7000)
    return folder / "a.arrows"


def remote_file(folder):
    fsspec.filesystem("memory").pipe(f"{folder}/a", (folder / "a.feather").read_bytes())
    return f"memory://{folder}/a"


PRODUCERS = {
    "DuckDB relation": lambda folder: connection().read_parquet(str(folder / "a.parquet")),
    "slices of views": lambda folder: (
        pl.from_arrow(TABLE).to_arrow(compat_level=pl.CompatLevel.newest()).to_reader(900)
    ),
    "LazyFrame": lambda folder: pl.scan_parquet(folder / "a.parquet"),
    "Polars categories": lambda folder: pl.scan_parquet(folder / "a.parquet").cast({"s": pl.Categorical}),
    "dataset": lambda folder: pads.dataset(folder / "a.parquet"),
    "scanner": lambda folder: pads.dataset(folder / "a.feather", format="ipc").scanner(batch_size=999),
    "file": lambda folder: folder / "a.feather",
    "stream file": stream_file,
    "URL": remote_file,
    "file reader": lambda folder: pa.ipc.open_file(folder / "a.feather"),
    "pandas": lambda folder: TABLE.to_pandas().set_axis(ROW[::-1] ** 2),
    "mapping": lambda folder: {name: TABLE[name] for name in TABLE.column_names},
    "unbinned Dataset": lambda folder: ct.from_arrow(TABLE),
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_each_producer_gives_its_rows_in_order_and_in_parts(tmp_path, device, producer):
    pq.write_table(TABLE, tmp_path / "a.parquet", row_group_size=4000)
    feather.write_feather(TABLE, tmp_path / "a.feather", chunksize=9000)
    rows = ct.import_arrow(PRODUCERS[producer](tmp_path), tmp_path / "store", memory="4MiB", device=device)
    assert len(list(tmp_path.glob("store/*/*.arrow"))) in range(2, 9)
    assert rows.to_arrow().to_pydict() == TABLE.to_pydict()


def test_every_type_is_kept(tmp_path, device):
    table = format1.values(40)
    found = ct.import_arrow(table.to_reader(17), tmp_path / "store", device=device).to_arrow()
    assert found.to_pydict() == table.to_pydict()
    assert found.drop_columns("dictionary").schema == table.drop_columns("dictionary").schema


def stream(*columns):
    batches = (pa.record_batch({"x": column() if callable(column) else column}) for column in columns)
    return pa.RecordBatchReader.from_batches(pa.schema({"x": pa.array(columns[0]).type}), batches)


def test_dictionaries_may_differ_from_batch_to_batch(tmp_path):
    labels = [[f"{letter}{number}" for number in range(100)] for letter in "aba"]
    arrays = (pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), each) for each in labels)
    rows = ct.import_arrow(stream(*arrays), tmp_path / "store")
    assert rows.to_arrow()["x"].to_pylist() == [label for each in labels for label in each]
    assert len(rows.fit_bins()["x"].categories) == 200


def test_a_stream_without_rows_gives_a_store_with_its_columns(tmp_path):
    assert ct.import_arrow(TABLE[:0], tmp_path / "store").to_arrow() == TABLE[:0]


def test_batches_are_let_go_and_parts_follow_the_length_of_the_strings(tmp_path):
    def batch(width):
        def make():
            live.append(sum(each() is not None for each in made))
            made.append(weakref.ref(data := np.frombuffer(random.bytes(2000 * width), np.uint8).copy()))
            return pa.Array.from_buffers(pa.binary(width), 2000, [None, pa.py_buffer(data)]).cast(pa.binary())

        return make

    made, live, random = [], [], np.random.default_rng(0)
    rows = ct.import_arrow(stream([b""], *map(batch, [10] * 20 + [1000] * 5)), tmp_path / "store", memory="4MiB")
    assert rows.count() == 50_001 and max(live[20:]) <= 10 and max(live[22:]) <= 2
    assert max(path.stat().st_size for path in tmp_path.glob("store/*/*.arrow")) < 1.2 * (4 << 20) / 16


def test_an_append_bins_the_new_rows_and_an_update_adds_columns(tmp_path, device):
    old = ct.from_arrow({"x": [1, 2, 3]})
    old.bin(old.fit_bins()).save(tmp_path / "store")
    ct.import_arrow(stream([3], [1]), tmp_path / "store", mode="append")
    rows = ct.import_arrow({"y": list("abcde")}, tmp_path / "store", mode="update", by_position=True, device=device)
    assert rows.to_arrow().to_pydict() == {"x": [1, 2, 3, 3, 1], "y": list("abcde")} and list(rows.bins) == ["x"]
    with pytest.raises(ColumnTypeError, match=r"lose their bins: use Dataset\.save"):
        ct.import_arrow(rows, tmp_path / "copy")


@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_a_stream_that_fails_leaves_the_store_as_it_was(tmp_path, mode):
    ct.import_arrow({"x": [1]}, tmp_path / "store")
    before = snapshot(tmp_path)
    late = connection().sql(
        "SELECT CASE WHEN i < 300000 THEN i ELSE error('no luck') END x FROM range(400000) t(i)"
    )
    for failing, cause in ((stream(ROW, lambda: 1 / 0), "division by zero"), (late, "no luck")):
        with pytest.raises(DataError, match=f"cannot read this .*{cause}"):
            ct.import_arrow(failing, tmp_path / "store", mode=mode, memory="2MiB")
    assert snapshot(tmp_path) == before


def test_bad_input_is_told_and_a_taken_destination_spares_the_stream(tmp_path):
    ct.import_arrow(TABLE, tmp_path / "taken")
    with pytest.raises(DestinationExistsError):
        ct.import_arrow(once := stream([1]), tmp_path / "taken")
    assert once.read_all().num_rows == 1
    pq.write_table(TABLE, tmp_path / "a.parquet")
    feather.write_feather(pa.table({"s": ["abcd", "e"]}), tmp_path / "a.feather", compression="uncompressed")
    data = (tmp_path / "a.feather").read_bytes()
    (tmp_path / "a.feather").write_bytes(data.replace(b"\4\0\0\0\5\0\0\0", b"\0\0\0\4\5\0\0\0"))
    for bad, error, text in (
        (tmp_path / "a.parquet", DataError, r"a\.parquet is not an Arrow IPC file.*read_parquet"),
        (tmp_path / "a.feather", DataError, r"cannot read .*a\.feather"),
        (tmp_path / "lost", SourceNotFoundError, "lost"),
        ([1, 2], ColumnTypeError, r"import_arrow\(\) takes .* not list"),
        ({"x": [[1]]}, ColumnTypeError, "'x' has type list.*leave it out of the stream"),
        ({}, ArgumentError, "no column"),
        (pl.LazyFrame({"x": [1]}).select("y"), DataError, "this LazyFrame"),
    ):
        with pytest.raises(error, match=text):
            ct.import_arrow(bad, tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_a_producer_that_holds_far_more_than_the_budget_is_told(tmp_path):
    def hoard():
        held.append(pa.allocate_buffer(129 << 20))
        return [1]

    held = []
    with pytest.warns(ct.ColtileWarning, match="the source holds .* MiB.*fragment_readahead=0"):
        assert ct.import_arrow(stream([1], hoard, [2]), tmp_path / "store", memory="8MiB").count() == 3


PEAK = """
import sys, duckdb, coltile as ct
def resident(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) >> 10
def query(rows):
    connection = duckdb.connect(config={"threads": 1}).execute("SET enable_progress_bar = false")
    return connection.sql(f"SELECT i, i * 0.5e0 f, i::TEXT s FROM range({rows}) t(i)")
# Enough rows to load the kernels.
ct.import_arrow(query(300_000), sys.argv[1], memory="64MiB")
before = resident("VmRSS:")
print(ct.import_arrow(query(6_000_000), sys.argv[1], mode="overwrite", memory="64MiB").count())
print(resident("VmHWM:") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc")
def test_a_result_of_several_budgets_passes_through_one(tmp_path):
    rows, peak_mib = map(int, subprocess.check_output([sys.executable, "-c", PEAK, tmp_path]).split())
    assert rows == 6_000_000 and peak_mib < 64


def test_from_arrow_takes_a_mapping_of_any_arrays(device):
    arrays = {
        "numpy": np.arange(6.0)[::2],
        "masked": np.ma.masked_equal([1, 2, 3], 2),
        "days": np.array(["2024-01-01", "NaT", "1970-01-02"], "datetime64[D]"),
        "texts": np.array(["a", "bc", ""]),
        "list": ["a", None, "c"],
        "range": range(3),
        "pandas": pd.Series([1.5, np.nan, 2], index=[2, 1, 0]),
        "category": pd.Categorical(["u", None, "u"]),
        "polars": pl.Series([True, None, False]),
        "arrow": pa.chunked_array([[1], [None, 3]]),
    }
    found = ct.from_arrow(arrays, device=device).to_arrow()
    assert found["days"].cast(pa.int32()).to_pylist() == [19_723, None, 1]
    assert found.drop_columns("days").to_pydict() == {
        "numpy": [0, 2, 4],
        "masked": [1, None, 3],
        "texts": ["a", "bc", ""],
        "list": ["a", None, "c"],
        "range": [0, 1, 2],
        "pandas": [1.5, None, 2],
        "category": ["u", None, "u"],
        "polars": [True, None, False],
        "arrow": [1, None, 3],
    }


@pytest.mark.parametrize("bad", ["abc", {1, 2, 3}, {"a": 1}, 7, np.zeros((3, 2)), [1, "a", 2], [2**70] * 3, None])
def test_what_is_no_array_is_named(bad):
    with pytest.raises(ColumnTypeError, match="column 'y' must be a one-dimensional array"):
        ct.from_arrow({"x": [1, 2, 3], "y": bad})


def test_unequal_lengths_names_that_are_no_text_and_lazy_frames_are_told():
    with pytest.raises(ArgumentError, match="column 'y' has 1 rows, and 'x' has 2"):
        ct.from_arrow({"x": [1, 2], "y": [1]})
    with pytest.raises(ColumnTypeError, match="name must be a string, not 0"):
        ct.from_arrow({0: [1]})
    with pytest.raises(ColumnTypeError, match=r"not LazyFrame: stream it into a store with import_arrow\(\)"):
        ct.from_arrow(pl.LazyFrame({"x": [1]}))


@pytest.mark.parametrize("form", ["arrow", "csv"])
def test_an_import_takes_the_options_of_a_save(tmp_path, form):
    def imported(columns, **options):
        if form == "arrow":
            return ct.import_arrow(columns, tmp_path / "store", **options)
        pd.DataFrame(columns).to_csv(tmp_path / "rows.csv", index=False)
        return ct.import_csv(tmp_path / "rows.csv", tmp_path / "store", **options)

    first = ct.from_arrow({"id": [1], "word": ["a"]})
    first.bin(first.fit_bins("word")).save(tmp_path / "store")
    store = imported({"id": [2], "word": ["b"]}, mode="append", new_categories="extend")
    assert store.head()["word"].to_pylist() == ["a", "b"]
    with pytest.raises(ArgumentError, match="same order"):
        imported({"id": [2, 1], "z": [8, 7]}, mode="update", match="id")
    store = imported({"id": [1, 2], "z": [7, 8]}, mode="update", match="id", drop="word")
    assert store.to_arrow().to_pydict() == {"id": [1, 2], "z": [7, 8]}
    with pytest.raises(ArgumentError, match="match has no meaning"):
        imported({"id": [1], "z": [7]}, mode="overwrite", match="id")


def test_a_dataset_with_a_damaged_page_is_a_data_error(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "a.parquet")
    path.write_bytes(b"PAR1" + bytes(40) + path.read_bytes()[44:])
    with pytest.raises(DataError, match="cannot read this FileSystemDataset"):
        ct.import_arrow(pads.dataset(path), tmp_path / "store")


def test_a_file_of_another_kind_is_named(tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n1,2\n")
    with pytest.raises(DataError, match=r"rows\.csv as an Arrow IPC file"):
        ct.import_arrow(tmp_path / "rows.csv", tmp_path / "store")
