"""The Dataset's ways of giving results, the columns that it reads, and its errors."""

import inspect
import pickle

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import col, errors
from tests.support import reference

TABLE = pa.table({"n": np.arange(100), "x": np.arange(100) % 7 / 2, "label": ["a", "b", None, "c"] * 25})


@pytest.fixture
def ds(device):
    return ct.from_arrow(TABLE, device=device, partition_rows=30)


def test_a_dataset_is_immutable_and_knows_its_schema(ds):
    bins = ds.fit_bins(["label", "x"])
    binned = ds.bin(bins)
    assert (ds.schema, ds.bins, list(bins)) == (TABLE.schema, None, ["label", "x"])
    assert binned.codes().schema == pa.schema({"n": pa.int64(), "x": pa.uint8(), "label": pa.uint8()})
    assert (binned.bins, list(binned.select("x").bins), binned.select("n").bins) == (bins, ["x"], None)
    reference.assert_same(pickle.loads(pickle.dumps(binned)).codes().to_arrow(), reference.binned(TABLE, bins))
    reference.assert_same(ds.to_arrow(), TABLE)


def test_every_kind_of_result_has_the_same_rows(ds, device):
    stores = dask.compute(*ds.to_delayed())
    assert len(stores) == 4
    assert {store.device for store in (*stores, ds.collect())} == {device}
    reference.assert_same(pa.concat_tables(store.to_arrow() for store in stores), TABLE)
    reference.assert_same(
        pa.Table.from_pandas(ds.select("n", "x").to_dask_dataframe().compute(), preserve_index=False),
        TABLE.select(["n", "x"]),
    )
    np.testing.assert_array_equal(ds.select("x").to_dask_array().compute()[:, 0], TABLE["x"])
    assert ds.count() == ds.select().count() == len(ds.select().to_arrow()) == len(ds.select().collect()) == 100


@pytest.mark.parametrize(("rows", "sizes"), [(45, [45, 45, 10]), (10, [10] * 10), (10**9, [100])])
def test_batches_have_exactly_the_size_asked_for(ds, rows, sizes):
    batches = [store.to_arrow() for store in ds.batches(rows)]
    assert list(map(len, batches)) == sizes
    reference.assert_same(pa.concat_tables(batches), TABLE)


def counting(ds):
    seen = []

    def note(arrays):
        seen.append(len(arrays["n"]))
        return {"copy": arrays["n"]}

    return ds.map_batches(note, reads="n", adds={"copy": "int64"}), seen


def test_work_is_done_when_it_is_asked_for_and_persisted_work_once(ds):
    ds, seen = counting(ds)
    ds.filter(col("copy") > 1).take([0]).kfold(2, stratify="label")[0][0].explain()
    assert not seen
    next(ds.batches(5))
    assert 5 <= sum(seen) <= 30
    seen.clear()
    kept = ds.persist()
    assert kept.to_arrow()["copy"].equals(TABLE["n"])
    assert (kept.filter(col("copy") < 9).count(), sum(seen)) == (9, 100)


def test_a_function_whose_result_changes_between_passes_is_found_out(ds):
    passes = []

    def fickle(arrays):
        passes.append(len(arrays["n"]))
        return {"keep": arrays["n"] >= (0 if sum(passes) <= 100 else 50)}

    subset = ds.map_batches(fickle, reads="n", adds={"keep": bool}).filter(col("keep")).slice(1, None)
    with pytest.raises(errors.DataError, match="not deterministic"):
        subset.to_arrow()


def test_no_rows(ds, tmp_path):
    for number, empty in enumerate([ds.filter(col("n") < 0), ds.slice(0, 0), ds.sample(0, replace=True)]):
        for each in (empty, empty.collect(), empty.persist(), empty.save(tmp_path / str(number))):
            reference.assert_same(each.to_arrow(), TABLE.slice(0, 0))
        assert (empty.count(), list(empty.batches(3))) == (0, [])
        assert empty.kfold(2, stratify="label")[0][0].count() == 0
        assert empty.bin(empty.fit_bins()).histogram()["x"].counts.tolist() == [0, 0]


MARK = np.float64(1.2345e67)


def damage(path):
    """Overwrite the values of column "spare", and in a Parquet file the header of its first page too."""
    data = path.read_bytes()
    start = data.index(MARK.tobytes() * 10)
    if path.suffix == ".parquet":
        start = pq.read_metadata(path).row_group(0).column(3).data_page_offset
    path.write_bytes(data[:start] + b"\xff" * 64 + data[start + 64 :])


@pytest.mark.parametrize("source", ["parquet", "store"])
def test_columns_that_no_result_needs_are_never_read(device, tmp_path, source):
    table = TABLE.append_column("spare", pa.array(np.full(100, MARK)))
    if source == "parquet":
        pq.write_table(table, tmp_path / "t.parquet", compression="none", use_dictionary=False)
        damage(tmp_path / "t.parquet")
        ds = ct.read_parquet(tmp_path, device=device)
    else:
        ct.from_arrow(table, partition_rows=100).save(tmp_path / "store")
        damage(next(tmp_path.rglob("*.arrow")))
        ds = ct.open_store(tmp_path / "store", device=device)
    with pytest.raises(errors.DataError):
        ds.to_arrow()
    bins = ct.from_arrow(table).fit_bins(["x", "spare"])
    busy = ds.with_columns(a=col("spare").rolling(3).sum(), b=col("n").shift(), c=col("spare") + 1).bin(bins)
    busy = (
        busy.map_batches(pytest.fail, reads="spare", adds={"d": "int8"}).filter(col("b") >= 9).slice(None, None, -1)
    )
    busy = busy.kfold(2, stratify="label")[0][0].sample(1)
    assert busy.count() == len(busy.select("b").to_arrow()) == busy.histogram("x")["x"].counts.sum() > 40
    assert list(ds.fit_bins("x")) == ["x"]
    assert ds.with_columns(spare=1).to_arrow()["spare"].to_pylist() == [1] * 100
    assert "spare" not in busy.select("x").explain()


def test_a_nested_column_is_an_error_only_when_a_result_needs_it(device, tmp_path):
    ds = ct.from_arrow(TABLE.append_column("tags", pa.array([[1]] * 100)), device=device)
    assert ds.sample(1).take([3]).select("n").to_arrow()["n"].to_pylist() == [3]
    assert ds.count() == 100
    for use in (ds.to_arrow, ds.fit_bins, lambda: ds.save(tmp_path / "store"), lambda: ds.sample(1, key="tags")):
        with pytest.raises(errors.ColumnTypeError, match=r"'tags' has type list.*select\(\)"):
            use()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "use",
    [
        lambda ds: ds.select("lable"),
        lambda ds: ds.with_columns(y=col("lable")),
        lambda ds: ds.filter(col("lable") == "a"),
        lambda ds: ds.map_batches(dict, reads="lable", adds={"y": int}),
        lambda ds: ds.sample(0.5, key="lable"),
        lambda ds: ds.kfold(2, stratify="lable"),
        lambda ds: ds.split("lable", {"a"}),
        lambda ds: ds.fit_bins("lable"),
        lambda ds: ds.fit_bins(categorical="lable"),
        lambda ds: ds.histogram("lable"),
    ],
)
def test_an_unknown_column_is_refused_at_plan_time(use):
    ds, seen = counting(ct.from_arrow(TABLE))
    with pytest.raises(KeyError) as raised:
        use(ds.filter(col("copy") > 0))
    assert isinstance(raised.value, ct.ColtileError)
    assert str(pickle.loads(pickle.dumps(raised.value))) == "no column 'lable'; did you mean 'label'?"
    assert not seen


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda ds: ds.select("n", "n"), ValueError, "'n' is named more than once"),
        (lambda ds: ds.select([["n"]]), TypeError, "must be a string"),
        (lambda ds: ds.select("x").select("n"), KeyError, "the columns include 'x'"),
        (lambda ds: ds.bin({}), TypeError, r"fit_bins\(\)"),
        (lambda ds: ds.batches(0), ValueError, "rows must be at least 1"),
        (lambda ds: ds.fit_bins([]), ValueError, "no column to fit"),
        (lambda ds: ds.fit_bins("x", categorical="n"), ValueError, "not among the columns"),
        (lambda ds: ds.fit_bins(max_bins=2**25), ValueError, "past the limit"),
        (lambda ds: ds.take([100]), IndexError, "row 100 is out of range for 100 rows"),
        (lambda ds: ds.map_batches(dict, reads="label", adds={"y": int}), TypeError, "'label' is text: bin it"),
        (lambda ds: ds.map_batches(dict, reads="n", adds={"y": str}), TypeError, "'y'"),
        (lambda ds: ds.map_batches(dict, reads="n", adds=["y"]), ValueError, "a dict"),
        (lambda ds: ct.from_arrow(TABLE, memory=100).to_arrow(), MemoryError, "memory=100 bytes"),
    ],
)
def test_errors_are_coltiles_and_the_fitting_built_in(use, error, message):
    with pytest.raises(error, match=message) as raised:
        use(ct.from_arrow(TABLE))
    assert isinstance(raised.value, ct.ColtileError)


@pytest.mark.parametrize(
    "name", [name for name, _ in inspect.getmembers(errors, inspect.isclass) if name.endswith("Error")]
)
def test_errors_survive_pickling(name):
    error = getattr(errors, name)("it's 'x'")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), isinstance(copy, ct.ColtileError)) == (type(error), "it's 'x'", True)
