"""The page reader gives what pyarrow gives, for any writer, and leaves to it what it does not understand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import col
from coltile.binning.fitting.sketches import Sketch
from coltile.devices import jit
from coltile.errors import DataError
from coltile.io.parquet.pages import DICTIONARY, chunks, rle
from coltile.io.parquet.statistics import IrregularError
from tests.support import pages, reference
from tests.support.stores import part_rows

pytestmark = pytest.mark.filterwarnings("ignore::coltile.ColtileWarning")


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setattr(IrregularError, "__init__", lambda _: pytest.fail("the page reader gave up"))


@pytest.fixture
def decompressed(monkeypatch):
    """The rows of each data page that is loaded."""
    rows, original = [], chunks.PageBuffer

    def buffer(*arguments):
        table = (made := original(*arguments)).page_records
        rows.extend(table["rows"][table["kind"] != DICTIONARY].tolist())
        return made

    monkeypatch.setattr(chunks, "PageBuffer", buffer)
    return rows


def paths(ds):
    lines = dict(line.strip().split(":", 1) for line in ds.explain().splitlines())
    return tuple(lines.get(label, "").strip() for label in ("from pages", "by pyarrow"))


def assert_read_as_by_pyarrow(random, path, device, **options):
    ds = ct.read_parquet(path, device=device, **options)
    expected = pq.read_table(path).cast(ds.schema)
    reference.assert_same(ds.to_arrow(), expected)
    start, stop = sorted(random.integers(0, len(expected), 2).tolist())
    reference.assert_same(ds.slice(start, stop).to_arrow(), expected[start:stop])

    limits = {"max_bins": int(random.choice([7, 255, 400])), "max_categories": int(random.choice([5, 999]))}
    limits |= {"sample_rows": int(random.choice([30, 900, 10**6])), "zero_as_missing": random.random() < 0.3}
    in_memory = ct.from_arrow(expected, device="cpu")
    bins = in_memory.fit_bins(**limits)
    assert ds.fit_bins(**limits).to_json() == bins.to_json()
    assert ds.bin(bins).codes().to_arrow().equals(in_memory.bin(bins).codes().to_arrow())
    assert (
        ds.slice(start, stop)
        .bin(bins)
        .codes()
        .to_arrow()
        .equals(in_memory.bin(bins).codes().to_arrow()[start:stop])
    )


@pytest.mark.parametrize(
    ("writer", "seed"), [(name, seed) for name in pages.WRITERS for seed in range(14 if name == "pyarrow" else 5)]
)
def test_a_random_table_is_read_fitted_and_binned_as_through_pyarrow(
    writer, seed, tmp_path, monkeypatch, no_fallback
):
    random, path = np.random.default_rng([seed, len(writer)]), tmp_path / "rows.parquet"
    rows = int(random.choice([9, 700, 5_000]))
    pages.WRITERS[writer](
        random, pages.random_table(random, rows, 7), path, int(random.integers(rows // 3, 2 * rows))
    )
    if seed % 2:
        pages.shrink_windows(monkeypatch, 400)
    if seed % 3:
        monkeypatch.setattr("coltile.plan.sizing._CPU_BATCH_ROWS", 352)
    assert paths(ct.read_parquet(path))[0]
    assert_read_as_by_pyarrow(random, path, "cpu", partition_rows=int(random.integers(rows // 4, 2 * rows)))


@pytest.mark.parametrize("writer", pages.WRITERS)
def test_a_small_table_goes_through_pyarrow_with_the_same_results(writer, tmp_path, monkeypatch):
    random, path = np.random.default_rng(len(writer)), tmp_path / "rows.parquet"
    pages.WRITERS[writer](random, pages.random_table(random, 5_000, 12), path, 2_048)
    paged = ct.read_parquet(path, device="cpu")
    monkeypatch.setenv("COLTILE_KERNELS", "auto")
    small = ct.read_parquet(path, device="cpu")
    assert paths(paged)[0] and paths(small)[0] == "" and paths(small)[1].endswith("(a small table)")
    assert small.fit_bins(sample_rows=900).to_json() == paged.fit_bins(sample_rows=900).to_json()
    assert_read_as_by_pyarrow(random, path, "cpu")


def test_long_strings_that_a_footer_may_hide_are_read_from_pages_however_few(tmp_path, monkeypatch):
    fastparquet, pd = pytest.importorskip("fastparquet"), pytest.importorskip("pandas")
    labels = pd.Index([f"{number:05}" * 1_000 for number in range(500)], dtype=object)
    frame = pd.DataFrame({"text": pd.Categorical.from_codes(np.arange(2_000) % 500, labels)})
    fastparquet.write(str(tmp_path / "a"), frame, write_index=False)
    monkeypatch.setenv("COLTILE_KERNELS", "auto")
    assert paths(ct.read_parquet(tmp_path, device="cpu")) == ("text", "")


def test_a_first_look_at_a_small_or_a_large_table_needs_no_numba(tmp_path):
    pq.write_table(pa.table({"x": [1.5, None], "s": ["a", "b"]}), tmp_path / "small")
    pq.write_table(pa.table({"x": np.zeros(17_000_000, "i1")}), tmp_path / "large")
    script = """if True:
        import sys, coltile as ct
        small, large = (ct.read_parquet(name, device="cpu") for name in ("small", "large"))
        assert small.head().to_pydict() == {"x": [1.5, None], "s": ["a", "b"]}
        assert large.head(3).to_pydict() == {"x": [0, 0, 0]} and "from pages" in large.explain()
        assert "numba" not in sys.modules
    """
    environment = os.environ | {"COLTILE_KERNELS": "auto"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_every_type_on_every_device(device, tmp_path, no_fallback):
    random = np.random.default_rng(0)
    table = pa.table({type: pages.random_column(random, type, 2_000) for type in pages.TYPES})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=1_500, data_page_size=500)
    assert paths(ct.read_parquet(tmp_path))[1] == "bool (bool stored as BOOLEAN)"
    assert_read_as_by_pyarrow(random, tmp_path / "rows.parquet", device)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_large_chunk_that_outgrows_its_dictionary(version, tmp_path, no_fallback):
    random, rows = np.random.default_rng(0), 400_000
    numbers = pa.array(random.integers(0, 2**40, rows), mask=random.random(rows) < 0.1)
    table = pa.table({"number": numbers, "text": numbers.cast(pa.string())})
    pq.write_table(table, tmp_path / "rows.parquet", data_page_version=version)
    ds = ct.read_parquet(tmp_path, device="cpu", memory="48MiB")
    assert ds.to_arrow().equals(table)
    assert ds.slice(333_333, None).to_arrow().equals(table[333_333:])
    bins = ds.fit_bins(sample_rows=5_000, max_categories=9)
    assert bins == ct.from_arrow(table, device="cpu").fit_bins(sample_rows=5_000, max_categories=9)


def test_pages_are_binned_by_the_plain_form_too(tmp_path, no_fallback, monkeypatch):
    monkeypatch.setattr("coltile.binning.search._KERNELS._are_broken", True)
    random = np.random.default_rng(1)
    table = pa.table(
        {type: pages.random_column(random, type, 900) for type in ("int8", "uint64", "float32", "string")}
    )
    pq.write_table(table, tmp_path / "rows.parquet", dictionary_pagesize_limit=200, write_batch_size=50)
    ds = ct.read_parquet(tmp_path, device="cpu")
    bins = ds.fit_bins(max_bins=300)
    assert ds.bin(bins).codes().to_arrow().equals(reference.binned(table, bins))


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_labels_that_differ_in_one_byte_or_in_length_get_their_own_codes(use_dictionary, tmp_path, no_fallback):
    known = [b"a" * size for size in range(26)] + [b"a" * place + b"\0" + b"a" * 8 for place in range(18)]
    unseen = [label + b"\0" for label in known] + [b"\xff" + label[1:] for label in known]
    bins = ct.from_arrow(pa.table({"x": known}), device="cpu").fit_bins(other=True)
    labels = [*unseen, None, *known]
    pq.write_table(pa.table({"x": labels}), tmp_path / "rows.parquet", use_dictionary=use_dictionary)
    expected = [len(known) + 1] * len(unseen) + [0] + [1 + sorted(known).index(label) for label in known]
    assert ct.read_parquet(tmp_path, device="cpu").bin(bins).codes().to_arrow()["x"].to_pylist() == expected


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_thousands_of_categories_that_keep_coming(use_dictionary, tmp_path, no_fallback):
    numbers = pa.array(np.random.default_rng(0).integers(0, np.arange(1, 40_001)) * 3)
    table = pa.table({"number": numbers, "text": numbers.cast(pa.string())})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=5_000, use_dictionary=use_dictionary)
    ds = ct.read_parquet(tmp_path, device="cpu", partition_rows=40_000)
    bins = ds.fit_bins(categorical=["number"], max_categories=30_000, sample_rows=500)
    codes = ds.bin(bins).codes().to_arrow()
    for name in table.column_names:
        categories, places = np.unique(table[name].to_pylist(), return_inverse=True)
        assert bins[name].categories.tolist() == categories.tolist()
        assert codes[name].to_pylist() == (places + 1).tolist()


ODD_NAN = np.array([0x7FF8_4000_0000_0000]).view("f8")[0]


@pytest.mark.parametrize("unusual", [[], [0], [np.nan], [0, -0.0, np.nan], [0, -0.0, np.nan, ODD_NAN]])
@pytest.mark.parametrize("type", ["float32", "float64", "int16"])
def test_zeros_and_nans_are_counted_in_dictionaries_of_every_width(
    type, unusual, tmp_path, monkeypatch, no_fallback
):
    random, rows, found = np.random.default_rng(len(unusual)), 9_000, []
    # The first row group has too many values for each to get a bin.
    sizes = [5_000, 0, *(2 ** np.arange(13))]
    values = np.concatenate([random.integers(1, size + 2, rows) for size in sizes]).astype("f8")
    if type == "int16":
        unusual = [0] if 0 in unusual else []
    for value in unusual:
        values[np.repeat(random.random(len(values) // 30) < 0.03, 30) | (random.random(len(values)) < 0.05)] = value
    values, nulls = values.astype(type), random.random(len(values)) < np.repeat(np.arange(len(sizes)) % 3 / 9, rows)
    table = pa.table({"x": pa.array(values, mask=nulls)})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=rows, data_page_size=2_000)

    to_bins = Sketch.to_bins
    monkeypatch.setattr(Sketch, "to_bins", lambda sketch: found.append(sketch) or to_bins(sketch))
    monkeypatch.setattr("coltile.plan.sizing._CPU_BATCH_ROWS", 4_000)
    ct.read_parquet(tmp_path, device="cpu", partition_rows=len(table)).fit_bins(max_bins=10, sample_rows=10**6)
    zeros, nans = (values[~nulls] == 0).sum(), np.isnan(values[~nulls]).sum()
    assert [(each.zero_rows, each.ordinary_rows) for each in found] == [(zeros, (~nulls).sum() - zeros - nans)]


@pytest.mark.parametrize("options", [{"compression": "none"}, {"data_page_version": "2.0"}])
def test_batches_that_are_kept_outlive_the_memory_that_their_pages_were_read_in(options, tmp_path, no_fallback):
    random = np.random.default_rng(0)
    numbers = pa.array(random.integers(0, 3_000, 60_000), mask=random.random(60_000) < 0.1)
    table = pa.table({"number": numbers, "text": numbers.cast(pa.string()), "plain": random.random(60_000, "f4")})
    pq.write_table(
        table, tmp_path / "rows.parquet", row_group_size=7_000, use_dictionary=["number", "text"], **options
    )
    ds = ct.read_parquet(tmp_path, device="cpu", partition_rows=60_000)
    assert pa.concat_tables(batch.to_arrow() for batch in list(ds.batches(7_000))).equals(table)
    # Codes of four bytes need more room than their pages lead one to expect.
    bins = ds.fit_bins(edges={"plain": np.linspace(0, 1, 70_000)})
    for names in table.column_names, ["plain"]:
        assert ds.bin(bins).select(*names).codes().to_arrow().equals(reference.binned(table, bins).select(names))


def test_a_row_group_that_nearly_fills_a_part_becomes_one(tmp_path):
    pq.write_table(pa.table({"x": np.arange(700_000) % 251}), tmp_path / "rows.parquet", row_group_size=230_000)
    ds = ct.read_parquet(tmp_path / "rows.parquet", device="cpu", partition_rows=700_000)
    saved = ds.bin(ds.fit_bins()).save(tmp_path / "store")
    assert part_rows(tmp_path / "store") == [230_000, 230_000, 230_000, 10_000]
    assert np.array_equal(saved.codes().to_arrow()["x"], np.arange(700_000) % 251 + 1)


def test_entries_that_no_row_uses_get_no_bin(tmp_path, no_fallback):
    labels = pa.DictionaryArray.from_arrays(pa.array([2, 0, None, 2], pa.int8()), ["oak", "elm", "ash"])
    pq.write_table(pa.table({"tree": labels}), tmp_path / "rows.parquet")
    ds = ct.read_parquet(tmp_path, device="cpu")
    assert ds.to_arrow()["tree"].chunk(0).dictionary.to_pylist() == ["oak", "elm", "ash"]
    assert ds.fit_bins()["tree"].categories.tolist() == ["ash", "oak"]

    pq.write_table(pa.table({"x": [7.5, 0.0, 1.5, 2.5]}), path := tmp_path / "rows.parquet", compression="none")
    packed = bytes([2, 3, 0b11_10_01_00])
    assert path.read_bytes().count(packed) == 1
    path.write_bytes(path.read_bytes().replace(packed, bytes([2, 3, 0b11_10_11_10])))
    assert pq.read_table(path)["x"].to_pylist() == [1.5, 2.5, 1.5, 2.5]
    assert ct.read_parquet(path, device="cpu").fit_bins()["x"].values.tolist() == [1.5, 2.5]


@pytest.mark.parametrize("job", [ct.Dataset.to_arrow, ct.Dataset.fit_bins])
def test_an_index_outside_its_dictionary_is_refused(job, tmp_path):
    pq.write_table(pa.table({"x": [7.5, 0.5, 1.5, 1.5]}), path := tmp_path / "rows.parquet", compression="none")
    path.write_bytes(path.read_bytes().replace(bytes([2, 3, 0b10_10_01_00]), bytes([2, 3, 0b10_11_01_00])))
    with pytest.raises(DataError, match="an entry that its dictionary lacks"):
        job(ct.read_parquet(path, device="cpu"))


def test_a_count_of_only_zeros_refuses_a_stray_index_too(tmp_path):
    table = pa.table({"x": [*range(1, 5_001), 7.5, 0, 1.5, 1.5]})
    pq.write_table(table, path := tmp_path / "rows.parquet", compression="none", row_group_size=5_000)
    packed = bytes([2, 3, 0b10_10_01_00])
    assert path.read_bytes().count(packed) == 1
    path.write_bytes(path.read_bytes().replace(packed, bytes([2, 3, 0b10_11_01_00])))
    with pytest.raises(DataError, match="an entry that its dictionary lacks"):
        ct.read_parquet(path, device="cpu", partition_rows=len(table)).fit_bins(sample_rows=10)


@pytest.mark.parametrize("width", range(33))
def test_packed_numbers_of_every_width_are_unpacked_from_any_bit(width):
    random = np.random.default_rng(width)
    for bit, count in enumerate([0, 1, 7, 8, 9, 16, 61, 512, 100]):
        numbers = random.integers(0, 2**width, count).tolist()
        packed = sum(number << bit + place * width for place, number in enumerate(numbers)) | 2**bit - 1
        data, out = np.frombuffer(packed.to_bytes(2_100, "little"), np.uint8), np.empty(count, np.uint32)
        assert (unpacked(data, bit, width, out), out.tolist()) == (max(numbers, default=0), numbers)


@jit.loop
def unpacked(data: jit.Input, bit: int, width: int, out: jit.Output):
    return rle.unpack(data, bit, width, out)


def test_a_column_is_binned_early_only_if_no_step_needs_its_values(tmp_path):
    table = pa.table({"x": [10, 20, 30, 40], "y": [5, 6, 7, 8], "z": [1, 1, 2, 2]})
    pq.write_table(table, tmp_path / "rows.parquet")
    ds = ct.read_parquet(tmp_path, device="cpu")
    changed = ds.filter(col("x") > 10).with_columns(z=col("z") + 1, w=col("y") * 2).bin(ds.fit_bins())
    assert changed.codes().to_arrow().to_pydict() == {
        "x": [2, 3, 4],
        "y": [2, 3, 4],
        "z": [2, 2, 2],
        "w": [12, 14, 16],
    }


def test_a_range_of_rows_skips_the_pages_around_it(tmp_path, decompressed):
    table = pa.table({"x": np.arange(10_000)})
    pq.write_table(table, tmp_path / "rows.parquet", data_page_size=1, write_batch_size=100, use_dictionary=False)
    assert ct.read_parquet(tmp_path, device="cpu").slice(5_050, 5_150).to_arrow().equals(table[5_050:5_150])
    assert decompressed == [100, 100]


def test_explain_says_why_a_column_goes_through_pyarrow(tmp_path):
    table = pa.table({"a": [1, 2], "b": [3, 4], "c": [5, 6], "d": pa.array([7, 8], pa.int32()), "e": ["x", "y"]})
    options = {"use_dictionary": ["a", "e"], "column_encoding": {"b": "DELTA_BINARY_PACKED"}}
    pq.write_table(table, tmp_path / "0.parquet", compression={"c": "lz4"}, **options)
    pq.write_table(table.set_column(3, "d", [[9, 10]]), tmp_path / "1.parquet")
    ds = ct.read_parquet(tmp_path, device="cpu")
    by_pyarrow = "b (DELTA_BINARY_PACKED encoding); c (LZ4 compression); d (int64 stored as INT32)"
    assert paths(ds) == ("a, e", by_pyarrow)
    assert ds.to_arrow().to_pydict() == {name: 2 * table[name].to_pylist() for name in "abce"} | {
        "d": [7, 8, 9, 10]
    }


@pytest.mark.parametrize("job", [ct.Dataset.to_arrow, ct.Dataset.fit_bins])
def test_a_file_that_is_cut_short_while_its_pages_are_read_is_said_to_have_changed(job, tmp_path, monkeypatch):
    path, original = tmp_path / "rows.parquet", chunks.ColumnChunks._read_pages
    pq.write_table(pa.table({"x": np.arange(9_000)}), path)

    def load(self, *arguments):
        path.write_bytes(b"PAR1")
        return original(self, *arguments)

    monkeypatch.setattr(chunks.ColumnChunks, "_read_pages", load)
    with pytest.raises(DataError, match="has changed since it was opened"):
        job(ct.read_parquet(path, device="cpu"))


def test_pyarrow_takes_over_at_pages_that_are_not_understood(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    pq.write_table(pages.random_table(random, 3_000, 6), tmp_path / "rows.parquet", row_group_size=1_100)
    pages.give_up_on_short_groups(monkeypatch, 1_100)
    assert_read_as_by_pyarrow(random, tmp_path / "rows.parquet", "cpu")


@pytest.mark.parametrize("job", [ct.Dataset.to_arrow, ct.Dataset.fit_bins])
def test_a_page_that_claims_gigabytes_is_refused(job, tmp_path):
    path = tmp_path / "rows.parquet"
    pq.write_table(
        pa.table({"x": np.zeros(200_000)}),
        path,
        use_dictionary=False,
        max_rows_per_page=10**6,
        data_page_size=10**7,
    )
    data = bytearray(path.read_bytes())
    # The header begins with the page's type and its size. The longer number takes a byte of the one after it.
    assert (data[4], data[6], data[11], data[12] > 0x7F) == (0x15, 0x15, 0x15, True)
    data[7:15] = bytes([0xFE, 0xFF, 0xFF, 0xFF, 0x0F, 0x15, 0x80, 0x01])
    path.write_bytes(data)
    with pytest.raises(DataError, match="larger than its column"):
        job(ct.read_parquet(path, device="cpu"))


@pytest.mark.slow
def test_damaged_pages_give_pyarrows_rows_or_a_data_error():
    command = [sys.executable, "-m", "tests.support.fuzzing", "0", "12"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout).keys() == {"refused", "unharmed", "changed"}
