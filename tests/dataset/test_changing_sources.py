"""NumPy arrays and Dask frames can change between two jobs, which then must not rely on the first."""

import dask
import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col
from coltile.errors import ArgumentError


@pytest.fixture(params=["numpy", "dask"])
def changing(request):
    """An array, and a Dataset that sees what is written to it."""
    x = np.array([10, 30, 10, 30])
    if request.param == "numpy":
        return x, ct.from_arrow({"x": x})
    pandas, frames = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    return x, ct.from_dask(frames.from_map(lambda _: pandas.DataFrame({"x": x.copy()}), [0], meta={"x": "int64"}))


def without_raw(binned, path):
    """The rows as codes, by every way there is."""
    stores = [binned.collect(), next(binned.batches(9)), dask.compute(*binned.to_delayed())[0]]
    return [binned.save(path, mode="overwrite"), binned.persist(), *stores]


def test_codes_tell_values_only_while_those_are_the_fitted_ones(changing, tmp_path):
    x, ds = changing
    binned = ds.bin(ds.fit_bins())
    for rows in without_raw(binned, tmp_path):
        assert rows.to_arrow()["x"][0].as_py() == 10
    x[0] = 20
    assert binned.to_arrow()["x"].to_pylist() == [20, 30, 10, 30]
    for rows in without_raw(binned, tmp_path):
        assert rows.to_arrow()["x"][0].as_py() == "< 30"
    with pytest.raises(ArgumentError, match="inside a bin"):
        ct.open_store(tmp_path).filter(col("x") > 15)


def test_rows_are_counted_again(changing):
    x, ds = changing
    large = ds.filter(col("x") > 15)
    assert large.count() == 2
    x[0] = 20
    assert large.count() == 3 and large.slice(0, None).to_arrow()["x"].to_pylist() == [20, 30, 30]


def test_persisted_and_collected_rows_are_copies(changing):
    x, ds = changing
    held = ds.persist(), ds.collect()
    x[0] = 20
    assert [rows.to_arrow()["x"][0].as_py() for rows in held] == [10, 10]


def test_rows_are_counted_again_when_only_the_categories_have_changed():
    categories = np.array([10, 30])
    large = ct.from_arrow({"x": pa.DictionaryArray.from_arrays([0, 1, 0, 1], categories)}).filter(col("x") > 15)
    assert large.count() == 2
    categories[0] = 20
    assert large.count() == 4
