"""The chunks that coltile finds in a footer, against pyarrow's parser."""

import pickle

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.dataset import query_of
from coltile.io.filesystem.ranges import open_ranges
from coltile.io.parquet import statistics as footer
from coltile.io.parquet.statistics import IrregularError
from tests.support import pages

CODECS = ["UNCOMPRESSED", "SNAPPY", "GZIP", "LZO", "BROTLI", "LZ4", "ZSTD"]
"""In the order of Parquet's specification."""


def found_by_coltile(path, names):
    (file,) = query_of(ct.read_parquet(path, columns=names, device="cpu")).plan.source.chunks
    with open_ranges(file.source) as ranges:
        offsets = file.offsets_of(names, range(len(file.group_rows)), ranges)
    return {
        name: [(start, stop - start, size, CODECS[codec]) for start, stop, size, codec in offsets.chunks[:, number]]
        for name, number in offsets.numbers.items()
    }


def found_by_pyarrow(path, names):
    metadata, found = pq.read_metadata(path), {name: [] for name in names}
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            sizes = chunk.total_compressed_size, chunk.total_uncompressed_size
            found.get(chunk.path_in_schema, []).append((start, *sizes, chunk.compression))
    return found


def rewrite_footer(path, change):
    data, described = path.read_bytes(), pytest.importorskip("fastparquet").ParquetFile(path).fmd
    change(described)
    new = bytes(described.to_bytes())
    path.write_bytes(
        data[: -8 - int.from_bytes(data[-8:-4], "little")] + new + len(new).to_bytes(4, "little") + b"PAR1"
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("writer", pages.WRITERS)
@pytest.mark.parametrize("form", ["plain", "compiled"])
def test_every_writers_chunks_are_found(form, writer, seed, tmp_path, monkeypatch):
    monkeypatch.setenv("COLTILE_KERNELS", form)
    random = np.random.default_rng(seed)
    table = pages.random_table(random, 5_000, 17)
    pages.WRITERS[writer](random, table, tmp_path / "a", int(random.choice([300, 2_048])))
    names = random.permutation(table.column_names)[:9].tolist()
    assert found_by_coltile(tmp_path / "a", names) == found_by_pyarrow(tmp_path / "a", names)


@pytest.mark.parametrize("writer", pages.WRITERS)
def test_python_finds_the_kernels_fields_and_survives_damage(writer, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    pages.WRITERS[writer](random, pages.random_table(random, 3_000, 17), tmp_path / "a", 2_048)
    data, groups = (tmp_path / "a").read_bytes(), pq.read_metadata(tmp_path / "a").num_row_groups
    sound = np.frombuffer(data[-8 - int.from_bytes(data[-8:-4], "little") :], np.uint8)
    compiled = footer.chunk_fields(sound, groups, 17, footer._IDS)
    monkeypatch.setenv("COLTILE_KERNELS", "plain")
    assert np.array_equal(footer.chunk_fields(sound, groups, 17, footer._IDS), compiled)
    for _ in range(300):
        damaged = sound.copy()
        damaged[random.integers(len(sound), size=2)] = random.integers(256, size=2)
        found = footer.chunk_fields(damaged, groups, 17, footer._IDS)
        assert found is None or found.shape == compiled.shape


def test_nested_columns_indexes_and_sorting_are_passed_over(tmp_path):
    table = pa.table({"nested": [{"a": 1, "b": [2]}] * 40, "x": range(40), "list": [[1.5]] * 40, "y": ["a"] * 40})
    options = {"write_page_index": True, "sorting_columns": [pq.SortingColumn(2)]}
    pq.write_table(table, tmp_path / "a", row_group_size=2, **options)
    assert found_by_coltile(tmp_path / "a", ["y", "x"]) == found_by_pyarrow(tmp_path / "a", ["x", "y"])


@pytest.mark.parametrize(
    ("field", "value"),
    [("total_compressed_size", 2**62 - 1), ("total_compressed_size", 0), ("total_uncompressed_size", -1)],
)
def test_a_chunk_with_impossible_sizes_is_left_to_pyarrow(field, value, tmp_path):
    pq.write_table(pa.table({"x": [1, 2], "y": [3, 4]}), tmp_path / "a")
    rewrite_footer(tmp_path / "a", lambda each: setattr(each.row_groups[0].columns[1].meta_data, field, value))
    (file,) = query_of(ct.read_parquet(tmp_path, device="cpu")).plan.source.chunks
    with open_ranges(file.source) as ranges:
        _, stops, _, codecs = file.offsets_of(["x", "y"], range(1), ranges).chunks[0].T.tolist()
    assert (stops[1], codecs) == (0, [1, -1])


def test_a_footer_is_walked_once_for_a_sparse_take_and_pyarrow_never_opens_the_file(tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": np.arange(50_000)}), tmp_path / "a", row_group_size=5_000)
    ds, walks, real = ct.read_parquet(tmp_path, device="cpu", partition_rows=50_000), [], footer.chunk_fields
    monkeypatch.setattr(footer, "chunk_fields", lambda *arguments: walks.append(1) or real(*arguments))
    monkeypatch.setattr(pq.ParquetFile, "__init__", lambda *_, **__: pytest.fail("pyarrow has opened the file"))
    rows = np.arange(5, 50_000, 10_000)
    with dask.config.set(scheduler="sync"):
        assert ds.take(rows).to_arrow()["x"].to_pylist() == rows.tolist()
    assert len(walks) == 1


def test_a_task_carries_only_the_leaves_of_its_own_columns(tmp_path):
    pq.write_table(pa.table({f"column {number}": [1] for number in range(400)}), tmp_path / "a")
    plan = query_of(ct.read_parquet(tmp_path, device="cpu")).plan
    assert b"column 6" not in pickle.dumps(plan.narrow(["column 5"]).cut(range(1), []).source)


def test_files_with_one_arrow_schema_in_their_notes_can_differ_in_having_levels(tmp_path, monkeypatch):
    """Some tools copy the notes of the file that they rewrite."""
    monkeypatch.setattr(IrregularError, "__init__", lambda _: pytest.fail("the page reader gave up"))
    required = pa.table({"x": [1, 2, 3]}, pa.schema([pa.field("x", pa.int64(), nullable=False)]))
    pq.write_table(required, tmp_path / "a")
    with pq.ParquetWriter(tmp_path / "b", pa.schema({"x": pa.int64()}), store_schema=False) as writer:
        writer.add_key_value_metadata(pq.read_metadata(tmp_path / "a").metadata)
        writer.write_table(pa.table({"x": [4, None, 6]}))
    assert ct.read_parquet(tmp_path, device="cpu").to_arrow()["x"].to_pylist() == [1, 2, 3, 4, None, 6]
