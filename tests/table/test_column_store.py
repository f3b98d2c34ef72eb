"""The ColumnStore, and every flat type on its way through it."""

import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile.errors import ArgumentError, ColumnNotFoundError, RowIndexError
from tests.support import reference


def _flat_columns():
    columns = {"null": pa.nulls(5), "bool": pa.array([True, None, False, True, False])}
    for type in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"):
        columns[type] = pa.array([np.iinfo(type).max, None, np.iinfo(type).min, 1, 2], type)
    for type in ("float16", "float32", "float64"):
        columns[type] = pa.array(np.array([np.nan, 1, -0.0, np.inf, 0.1], type), mask=np.arange(5) == 1)
    times = [pa.date32(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns"), pa.duration("s")]
    times += [pa.duration("ns"), pa.timestamp("s"), pa.timestamp("ns"), pa.timestamp("us", "Europe/Paris")]
    columns |= {str(type): pa.array([86_399, None, 0, 1, 2], type) for type in times}
    columns["date64"] = pa.array([86_400_000, None, 0, -86_400_000, 0], pa.date64())
    text = ["érable, and longer than a view", None, "", "a\0b", ""]
    for type in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
        pa.binary_view(),
    ):
        columns[str(type)] = pa.array(text, type)
    columns["fixed"] = pa.array([b"\xff\0", None, b"ab", b"cd", b"ab"], pa.binary(2))
    for index, values in [
        ("int8", "string"),
        ("uint16", "binary"),
        ("int64", "int16"),
        ("int32", "float32"),
        ("int8", "bool"),
    ]:
        indices = pa.array([0, None, 2, 2, 0], index)
        columns[f"{values} by {index}"] = pa.DictionaryArray.from_arrays(
            indices, columns[values], ordered=index == "int8"
        )
    columns["no labels"] = pa.nulls(5, pa.dictionary(pa.int32(), pa.string()))
    columns["null labels"] = pa.DictionaryArray.from_arrays(pa.nulls(5, pa.int8()), pa.nulls(0))
    return columns


FLAT = pa.table(_flat_columns())
ROWS = [3, 1, 4, 0, 2, 2, 1, 0, 4, 3] * 4


def flat_rows(rows):
    # Arrow has no `take` for views.
    plain = FLAT.schema
    for name in ("string", "binary"):
        plain = plain.set(plain.get_field_index(f"{name}_view"), pa.field(f"{name}_view", name))
    return FLAT.cast(plain).take(pa.array(rows, pa.int64())).cast(FLAT.schema)


@pytest.mark.parametrize("partition_rows", [None, 7])
def test_every_flat_type_passes_through_unchanged(device, tmp_path, partition_rows):
    # The offset falls inside a byte of the bitmaps.
    table = flat_rows([0, 1, 2, *ROWS]).slice(3)
    ds, index = ct.from_arrow(table, device=device, partition_rows=partition_rows), [39, 1, 1, 0, 17]
    saved = ds.save(tmp_path / "store")
    for whole in (
        ds,
        ds.collect(),
        ds.persist(),
        saved,
        ct.open_store(tmp_path / "store", device=device).collect(),
    ):
        assert whole.schema == table.schema
        reference.assert_same(whole.to_arrow(), table)
        reference.assert_same(pa.table(whole), table)
        reference.assert_same(whole.take(index).to_arrow(), flat_rows(ROWS[row] for row in index))
        reference.assert_same(whole.take([]).to_arrow(), flat_rows([]))
    reference.assert_same(pickle.loads(pickle.dumps(ds.collect())).to_arrow(), table)


@pytest.mark.parametrize("rows", [[], [1, 1]])
def test_every_flat_type_can_be_empty_or_all_null(device, tmp_path, rows):
    ds = ct.from_arrow(flat_rows(rows), device=device)
    reference.assert_same(ds.save(tmp_path / "store").collect().to_arrow(), flat_rows(rows))
    assert ds.bin(ds.fit_bins()).codes().to_arrow().to_pydict() == dict.fromkeys(FLAT.column_names, [0] * len(rows))


def assert_same_values(found, expected):
    """But for NaN, which is null, and the sign of zero."""
    alike = {"nan": "None", "-0.0": "0.0"}
    found, expected = ([alike.get(text, text) for text in reference.spelled(each)] for each in (found, expected))
    assert found == expected


@pytest.mark.parametrize("sample_rows", [1000, 3])
def test_every_flat_type_can_be_binned(device, sample_rows):
    ds = ct.from_arrow(flat_rows(ROWS), device=device, partition_rows=16)
    bins = ct.Bins.from_json(ds.fit_bins(sample_rows=sample_rows).to_json())
    binned = ds.collect().bin(bins)
    assert binned.bins == bins
    codes = binned.codes().to_arrow()
    assert codes.equals(ds.bin(bins).codes().to_arrow())
    for name in FLAT.column_names:
        column = FLAT[name].chunk(0)
        values = (
            column.view(f"int{column.type.bit_width}") if pa.types.is_temporal(column.type) else column
        ).to_pylist()
        present = sorted({value for value in values if not reference.is_missing(value)})
        if pa.types.is_dictionary(column.type) and column.type.ordered:
            order = list(dict.fromkeys(column.dictionary.drop_null().to_pylist()))
            present = order if column.type.value_type == pa.string() or order != sorted(order) else present
        expected = [present.index(values[row]) + 1 if values[row] in present else 0 for row in ROWS]
        assert codes[name].to_pylist() == expected, name
        for exported in (binned, ds.bin(bins)):
            table = exported.select(name).to_arrow()
            assert table.schema == exported.select(name).schema
            assert_same_values(table[name], flat_rows(ROWS)[name])
        assert binned.feature(name).max_bin == bins[name].num_codes - 1


def test_every_flat_type_can_be_shifted_and_be_a_key(device):
    ds = ct.from_arrow(flat_rows(ROWS), device=device, partition_rows=16)
    shifted = ds.with_columns(**{name: ct.col(name).shift(3) for name in FLAT.column_names})
    reference.assert_same(shifted.to_arrow(), flat_rows([1, 1, 1, *ROWS[:-3]]))
    for name in FLAT.column_names:
        assert ds.sample(0.5, key=name).count() % 8 == 0, name


def test_dictionaries_that_together_outgrow_their_index(device, tmp_path):
    labels = [f"label {n}" for n in range(200)]
    chunks = [pa.DictionaryArray.from_arrays(pa.array(range(100), "int8"), labels[n : n + 100]) for n in (0, 100)]
    ds = ct.from_arrow(pa.table({"x": pa.chunked_array(chunks)}), device=device)
    for whole in (ds, ds.collect(), ds.save(tmp_path / "store"), ds.persist()):
        assert whole.to_arrow()["x"].to_pylist() == labels
        assert pa.table(whole)["x"].to_pylist() == labels
    assert pa.table(ds.persist()).schema == ds.schema


@pytest.mark.parametrize("partition_rows", [30, 100, 200])
@pytest.mark.parametrize(("second", "index"), [(28, pa.int8()), (29, pa.int32())])
def test_a_dictionarys_index_widens_alike_on_any_partitioning(second, index, partition_rows):
    labels = [[f"label {n}" for n in range(first, first + 100)] for first in (0, second)]
    chunks = [pa.DictionaryArray.from_arrays(pa.array(range(100), "int8"), each) for each in labels]
    found = ct.from_arrow(pa.table({"x": pa.chunked_array(chunks)}), partition_rows=partition_rows).to_arrow()
    assert found["x"].type == pa.dictionary(index, pa.string())
    assert found["x"].to_pylist() == [*labels[0], *labels[1]]


def test_decimals_become_the_nearest_float64(device):
    table = pa.table({"x": [Decimal("0.1"), None, Decimal("123456789.123456789")]})
    assert ct.from_arrow(table, device=device).to_arrow().to_pydict() == {"x": [0.1, None, 123456789.123456789]}


@pytest.fixture
def store(device):
    table = pa.table(
        {"n": np.arange(100), "x": pa.array(np.arange(100) / 2, "float32", mask=np.arange(100) % 3 == 0)}
    )
    return ct.from_arrow(table, device=device).collect()


def numbers(store):
    return store.to_arrow()["n"].to_pylist()


def test_a_store_describes_itself(store, device):
    assert (store.num_rows, len(store), store.device, store.nbytes, store.bins) == (100, 100, device, 1300, None)
    assert (store["x"].null_count, "x" in store, "y" in store) == (34, True, False)
    assert store.select("x", "n").schema.names == ["x", "n"]
    assert store.select("n")["n"].values is store["n"].values
    assert store.to_device("cpu").device == "cpu"
    assert store.to_device("cpu").to_device(device).to_arrow().equals(store.to_arrow())
    with pytest.raises(ColumnNotFoundError, match="'y'"):
        store["y"]


INDEXES = [
    [7, 3, 3, -1, -100],
    range(90, 10, -7),
    np.arange(100) % 4 == 0,
    np.arange(100)[::-3],
    np.array([-128 + 28, 99], "int8"),
    np.array([99, 0], "uint64"),
    np.array([5, 1], ">i8"),
    pa.array([4, 2]),
    [],
]


@pytest.mark.parametrize("index", INDEXES)
def test_take_is_numpy_indexing(store, index):
    expected = np.arange(100)[np.asarray(index) if len(index) else []]
    assert store.take(index).to_arrow().equals(store.to_arrow().take(expected))


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([0, 100], "row 100 is out of range for 100 rows"),
        ([-101], "row -101"),
        ([2**32], "row 4,294,967,296"),
        (np.array([2**64 - 1], "uint64"), "out of range"),
        ([True], "mask of 1 booleans"),
        *[
            (index, "flat list")
            for index in ([1.0], [[1]], [[1], [1, 2]], 3, "a", None, [2**70], pa.array([1, None]))
        ],
    ],
)
def test_a_bad_index_is_refused_and_changes_nothing(store, index, message):
    out = store.take([5])
    with pytest.raises(RowIndexError, match=message):
        store.take(index, out=out)
    assert numbers(out) == [5]


def test_take_reuses_and_grows_its_buffers(store, backend):
    def memory(taken):
        return [taken["n"].values, taken["x"].values, taken["x"].valid]

    def shared(arrays, taken):
        return [bool(backend.xp.may_share_memory(*pair)) for pair in zip(arrays, memory(taken), strict=True)]

    out = store.take(np.arange(50))
    first = memory(out)
    for rows in ([9, 8], [], range(50, 100)):
        assert store.take(rows, out=out) is out
        assert out.to_arrow().equals(store.to_arrow().take(pa.array(rows, "int64")))
    assert shared(first, out) == [True] * 3
    grown = memory(store.take(np.arange(400) % 100, out=out))
    assert (shared(first, out), numbers(out)) == ([False] * 3, list(range(100)) * 4)
    assert shared(grown, store.take([1], out=out)) == [True] * 3
    assert shared(grown, store.take(np.arange(410) % 100, out=out)) == [True] * 3


def test_out_can_come_from_a_store_of_other_columns(store):
    out = store.select("x").take([1, 2])
    assert store.take([3, 4, 5], out=out).to_arrow().equals(store.to_arrow().slice(3, 3))


def test_take_never_writes_to_memory_that_it_did_not_allocate(store):
    store.take([9, 9, 9], out=store.select("n", "x"))
    assert numbers(store) == list(range(100))


def test_out_may_not_be_what_is_read(store):
    out = store.take([2, 1, 0])
    for source in (out, out.select("x")):
        with pytest.raises(ArgumentError, match="shares memory"):
            source.take([0], out=out)
    with pytest.raises(ArgumentError, match="out must be a ColumnStore"):
        store.take([0], out=np.empty(1))
    assert numbers(out) == [2, 1, 0]


def test_out_may_not_be_read_through_any_view():
    store = ct.from_arrow(pa.table({"n": [10**9] * 3, "row": [2, 1, 0]}), device="cpu").collect()
    out = store.select("row").take([0, 1, 2])
    rows = out["row"]
    for index in (rows, rows.values[1:], np.asarray(rows), np.from_dlpack(rows), out.to_arrow()["row"].chunk(0)):
        with pytest.raises(ArgumentError, match="shares memory"):
            store.take(index, out=out)
    with pytest.raises(ArgumentError, match="shares memory"):
        next(ct.from_arrow(out, device="cpu").batches(3)).take([2, 1, 0], out=out)


def test_bin_leaves_the_store_and_its_other_columns_alone(store):
    binned = store.bin(ct.from_arrow(store).fit_bins("x", max_bins=2))
    assert binned.codes().schema == pa.schema({"n": pa.int64(), "x": pa.uint8()})
    assert binned.take([0, 1, 98]).codes().to_arrow().to_pydict() == {"n": [0, 1, 98], "x": [0, 1, 2]}
    assert (store.bins, binned.select("n").bins, list(binned.take([0]).bins)) == (None, None, ["x"])
    assert binned["n"].values is store["n"].values
