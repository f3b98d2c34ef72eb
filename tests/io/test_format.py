"""The saved format: the reader that docs/format.md prints, its checksums, and the frozen store of format 1."""

import json
import re
import shutil
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import coltile as ct
from tests.data import format1, format2
from tests.support.stores import data_files

DOC = Path(__file__).parents[2] / "docs" / "format.md"


@pytest.fixture(scope="module")
def doc():
    source = re.search(r"```python\n(.*?)```", DOC.read_text(encoding="utf-8"), re.DOTALL)[1]
    assert set(re.findall(r"^(?:import|from) (\w+)", source, re.MULTILINE)) == {
        *("base64", "json", "pathlib", "numpy", "pyarrow")
    }
    names = {}
    exec(source, names)
    return SimpleNamespace(**names)


@pytest.fixture(scope="module", params=["frozen", "written now"])
def store(request, tmp_path_factory):
    if request.param == "frozen":
        return format1.STORE
    format1.write(folder := tmp_path_factory.mktemp("format") / "store")
    return folder


def codes_by_rank(column):
    """The codes of a column whose distinct values each have a bin."""
    values = column.to_pylist()
    ranks = {value: rank + 1 for rank, value in enumerate(sorted(set(values) - {None}))}
    return [ranks.get(value, 0) for value in values]


def plain(column):
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def assert_holds_the_table(found):
    source = format1.table()
    assert found.column_names == source.column_names
    for name in source.column_names:
        if name.startswith("code:"):
            assert found[name].to_pylist() == codes_by_rank(source[name]), name
        else:
            assert plain(found[name]).equals(plain(source[name])), name


def layouts(store, doc):
    for part in doc.read_manifest(store)["parts"]:
        for file in part["files"]:
            batch = pa.ipc.open_file((store / file["path"]).read_bytes()).get_batch(0)
            yield from json.loads(batch["layout"].values.to_numpy().tobytes())


def encodings(store, doc):
    return {(record["encoding"], "features" in record) for record in layouts(store, doc)}


def test_the_documented_reader_reads_every_type_and_encoding(store, doc):
    assert_holds_the_table(doc.read_store(store))
    assert encodings(store, doc) >= {
        *((encoding, False) for encoding in ("plain", "labels", "nibbles", "sparse")),
        ("nibbles", True),
    }
    assert [len(part["files"]) for part in doc.read_manifest(store)["parts"]][:2] == [2, 1]


def test_coltile_reads_every_type_and_encoding(store, device):
    found = ct.open_store(store, device=device).codes().to_arrow()
    assert_holds_the_table(found)
    assert found.select(format1.values().column_names).schema == format1.values().schema


@pytest.mark.parametrize(
    ("period", "levels", "encoding"), [(4, 20, "plain"), (4, 200, "plain"), (400, 9, "sparse")]
)
def test_the_documented_reader_reads_bundles_in_each_encoding(tmp_path, doc, period, levels, encoding):
    row = np.arange(4001)
    table = pa.table({str(n): np.where(row % period == n, 1 + row // period % levels, 0) for n in range(3)})
    rows = ct.from_arrow(table, partition_rows=len(row))
    rows.bin(rows.fit_bins()).save(tmp_path / "store")
    assert (encoding, True) in encodings(tmp_path / "store", doc)
    assert doc.read_store(tmp_path / "store").to_pydict() == {
        n: codes_by_rank(table[n]) for n in table.column_names
    }


def test_the_documented_reader_reads_32_bit_codes_and_an_empty_store(tmp_path, doc):
    rows = ct.from_arrow(pa.table({"x": np.arange(70_000)}))
    binned = rows.bin(rows.fit_bins(max_bins=70_000))
    binned.save(tmp_path / "wide")
    binned.slice(0, 0).save(tmp_path / "empty")
    expected = pa.table({"x": np.arange(1, 70_001, dtype=np.uint32)})
    assert doc.read_store(tmp_path / "wide").equals(expected)
    assert doc.read_store(tmp_path / "empty").equals(expected.slice(0, 0))


def test_the_documented_bins_give_the_stored_codes(store, doc):
    source, stored = format1.features(), doc.read_store(store)
    columns = [column for column in doc.read_manifest(store)["columns"] if "bins" in column]
    assert [column["name"] for column in columns] == source.column_names
    for column in columns:
        points, values = doc.read_points(column["bins"]).to_pylist(), source[column["name"]].to_pylist()
        if "edges" in column["bins"]:
            codes = [0 if x is None else 1 + sum(edge <= x for edge in points) for x in values]
        else:
            codes = [0 if x is None else 1 + points.index(x) for x in values]
        assert stored[column["name"]].to_pylist() == codes, column["name"]


def test_the_documented_checksums_cover_every_byte(store, doc):
    text, manifest = (store / "manifest-00000002.json").read_bytes(), doc.read_manifest(store)
    assert xxhash.xxh3_64_hexdigest(text.replace(manifest["checksum"].encode(), b"0" * 16)) == manifest["checksum"]
    for file in (file for part in manifest["parts"] for file in part["files"]):
        data = (store / file["path"]).read_bytes()
        assert len(data) == file["size"]
        assert xxhash.xxh3_64_hexdigest(data[: file["head"]] + data[file["tail"] :]) == file["checksum"]
        numbers = pa.ipc.open_file(data).get_batch(0)["checksums"].values.to_pylist()
        bounds = [file["head"], *numbers[::2]]
        assert bounds[-1] == file["tail"]
        assert [xxhash.xxh3_64_intdigest(data[start:stop]) for start, stop in pairwise(bounds)] == numbers[1::2]


def test_the_frozen_bins_load_and_give_the_frozen_codes(device):
    bins = ct.Bins.from_json(format1.BINS.read_text())
    frozen = ct.open_store(format1.STORE)
    assert bins == frozen.bins
    assert bins["code:string"].categories.tolist() == ["", "oak", "日本"]
    assert [bins[f"code:{bits} bits"].bits for bits in (4, 8, 16)] == [4, 8, 16]
    codes = ct.from_arrow(format1.features(), device=device).bin(bins).codes().to_arrow()
    assert codes.equals(frozen.select(*bins).codes().to_arrow())


def test_the_frozen_store_can_be_moved_and_appended_to(tmp_path):
    moved = shutil.copytree(format1.STORE, tmp_path / "moved")
    longer = (
        ct.from_arrow(format1.table()).bin(ct.open_store(moved).bins).save(moved, mode="append").codes().to_arrow()
    )
    assert_holds_the_table(longer.slice(0, format1.ROWS))
    assert_holds_the_table(longer.slice(format1.ROWS))


@pytest.mark.parametrize("compacted", [False, True])
def test_the_frozen_store_can_be_updated_and_compacted(tmp_path, doc, compacted):
    moved = shutil.copytree(format1.STORE, tmp_path / "moved")
    assert doc.read_manifest(moved)["version"] == 1
    old, row = data_files(moved), np.arange(format1.ROWS)
    # The replaced and the dropped feature stay in their bundle, beside two that live on.
    new = pa.table({"code:one-hot 0": row * 0.5, "added": row, "int32": format1.table()["int32"]})
    ct.open_store(moved).save(moved, mode="update", drop="code:one-hot 0")
    ct.from_arrow(new).save(moved, mode="update", by_position=True, drop=["code:one-hot 1", "string"])
    assert old.items() < data_files(moved).items()
    if compacted:
        ct.compact_store(moved)
        assert len(data_files(moved)) == 1
    assert doc.read_manifest(moved)["version"] == 2
    expected = doc.read_store(format1.STORE).drop_columns(["code:one-hot 0", "code:one-hot 1", "string"])
    expected = expected.append_column("code:one-hot 0", new[0])
    expected = expected.append_column("added", new["added"])
    assert doc.read_store(moved).equals(expected)
    found = ct.open_store(moved).codes().to_arrow()
    assert pa.table(list(map(plain, found.columns)), found.column_names).equals(expected)


def test_the_documented_reader_reads_columns_that_appends_have_widened(tmp_path, doc):
    first = ct.from_arrow(pa.table({"code": ["z", "z"], "n": pa.array([1, None], pa.int8()), "none": pa.nulls(2)}))
    first.bin(first.fit_bins("code")).save(tmp_path)
    labels = [f"{number:03}" for number in range(300)]
    more = pa.table({"code": labels, "n": [0.5] * 300, "none": labels})
    ct.from_arrow(more).save(tmp_path, mode="append", new_categories="extend")
    codes = np.uint16([1, 1, *range(2, 302)])
    expected = pa.table({"code": codes, "n": [1, None, *[0.5] * 300], "none": [None, None, *labels]})
    assert doc.read_store(tmp_path).equals(expected)
    assert doc.read_points(doc.read_manifest(tmp_path)["columns"][0]["bins"]).to_pylist() == ["z", *labels]


@pytest.mark.parametrize("frozen", [True, False])
def test_what_format_2_added(doc, tmp_path, frozen):
    if not frozen:
        format2.write(tmp_path)
    ds = ct.open_store(path := format2.STORE if frozen else tmp_path)
    assert ds.codes().to_arrow().to_pydict() == format2.EXPECTED
    assert doc.read_store(path).select(list(format2.EXPECTED)).to_pydict() == format2.EXPECTED
    assert ds.bins["tree"].categories.tolist() == ["elm", "oak", "yew", "ash"]
    assert (ds.bins["kind"].groups[0].tolist(), ds.bins["kind"].other) == (["a", "b", "c", "d"], 1)
    for seed in range(8):
        assert ds.kfold(2, seed=seed)[0][1].codes().to_arrow()["id"].to_pylist().count(3) in (0, 2)
