"""from_numpy and Model.predict take arrays, memory maps, CuPy arrays and sparse matrices."""

import os
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile.dataset import query_of
from coltile.devices import backend_for
from coltile.errors import ArgumentError, ColumnTypeError, DataError
from coltile.models import tables
from tests.support.fixtures import local_cluster

ROWS = 3000
X = np.random.default_rng(0).normal(size=(ROWS, 5)) * (np.random.default_rng(1).random((ROWS, 5)) < 0.4)
Y = X[:, 0] - 2 * X[:, 3]
NAMES = [f"column_{place}" for place in range(5)]
TABLE = pa.table({**dict(zip(NAMES, X.T, strict=True)), "y": Y})


def mapped(path, values, mode="r"):
    np.save(path, values)
    return np.load(path, mmap_mode=mode)


def sparse(kind, values=X):
    return getattr(pytest.importorskip("scipy.sparse"), kind)(values)


def with_repeated_entries(_):
    half = sparse("csc_array", X / 2)
    twice = (np.repeat(half.data, 2), np.repeat(half.indices, 2), 2 * half.indptr)
    return type(half)(twice, shape=X.shape)


def changed_in_memory(path):
    matrix = mapped(path, np.zeros_like(X), "c")
    matrix[:] = X
    return matrix


KINDS = {
    "by rows": lambda _: X,
    "by columns": lambda _: np.asfortranarray(X),
    "big-endian": lambda _: X.astype(">f8"),
    "map": lambda path: mapped(path, X),
    "map by columns": lambda path: mapped(path, np.asfortranarray(X)),
    "view of a map": lambda path: np.asarray(mapped(path, np.pad(X[::-1], 3))[-4:2:-1, 3:-3]),
    "private map": changed_in_memory,
    "csr": lambda _: sparse("csr_matrix"),
    "coo": lambda _: sparse("coo_array"),
    "csc with repeats": with_repeated_entries,
}


@pytest.fixture(params=KINDS)
def matrix(request, tmp_path):
    return KINDS[request.param](tmp_path / "x.npy")


@pytest.fixture(scope="module")
def model():
    return ct.train({}, ct.from_arrow(TABLE, device="cpu"), label="y", num_boost_round=5)


def shipped(ds, span):
    return pickle.dumps(query_of(ds).plan.source.cut(span, []))


def test_a_matrix_has_the_rows_of_its_table(matrix):
    ds = ct.from_numpy(matrix, y=Y, device="cpu", partition_rows=700)
    assert ds.to_arrow().equals(TABLE)
    picks, names = [2999, 5, 5, 1400], ["y", "column_3", "column_1"]
    assert ds.select(*names).take(picks).to_arrow().equals(TABLE.select(names).take(picks))
    assert ds.select("y").to_arrow().equals(TABLE.select(["y"]))
    piece = pickle.loads(shipped(ds, range(1000, 1100))).chunks[0]
    np.testing.assert_array_equal(piece.columns().T, X[1000:1100])


def test_a_matrix_trains_and_scores_as_its_table(matrix, model, monkeypatch):
    monkeypatch.setattr(tables, "_MATRIX_BYTES", 20_000)
    trained = ct.train({}, ct.from_numpy(matrix, y=Y, device="cpu"), label="y", num_boost_round=5)
    np.testing.assert_array_equal(trained.predict(matrix), model.predict(TABLE))


def test_an_array_of_the_device(device, model):
    with (backend := backend_for(device)).activate():
        matrix, y = backend.upload(X), backend.upload(Y)
    for target in {device, "cpu"}:
        ds = ct.from_numpy(matrix, y=y, device=target, partition_rows=1000)
        assert ds.to_arrow().equals(TABLE)
    assert ct.from_numpy(X, y=Y, device=device).to_arrow().equals(TABLE)
    np.testing.assert_array_equal(pickle.loads(shipped(ds, range(5, 9))).chunks[0].columns().T, X[5:9])
    np.testing.assert_array_equal(model.predict(matrix), model.predict(TABLE))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float32"])
def test_types_and_names_are_kept(dtype):
    values = np.arange(6).reshape(3, 2).astype(dtype)
    expected = pa.table({"a": values[:, 0], "b": values[:, 1], "text": ["x", None, "z"]})
    assert ct.from_numpy(values, names=["a", "b"], text=["x", None, "z"]).to_arrow().equals(expected)


def test_no_rows(model):
    assert ct.from_numpy(X[:0]).to_arrow().equals(TABLE.select(NAMES).slice(0, 0))
    assert model.predict(X[:0]).shape == (0,)


def test_a_task_takes_its_own_rows_and_of_a_map_none(tmp_path):
    assert len(shipped(ct.from_numpy(X), range(100))) < X.nbytes / 10
    assert len(shipped(ct.from_numpy(mapped(tmp_path / "x.npy", X)), range(ROWS))) < X.nbytes / 20


def test_a_worker_refuses_another_file_of_the_same_name(tmp_path):
    ds = ct.from_numpy(mapped(tmp_path / "x.npy", X))
    piece = pickle.loads(shipped(ds, range(ROWS))).chunks[0]
    np.save(tmp_path / "other.npy", X + 1)
    os.replace(tmp_path / "other.npy", tmp_path / "x.npy")
    with pytest.raises(DataError, match="other values"):
        piece.columns()
    os.remove(tmp_path / "x.npy")
    with pytest.raises(DataError, match="cannot map"):
        piece.columns()
    np.testing.assert_array_equal(pickle.loads(shipped(ds, range(ROWS))).chunks[0].columns().T, X)


@pytest.mark.cluster
@pytest.mark.slow
def test_on_a_cluster(tmp_path, model):
    with local_cluster(processes=False, protocol="tcp://", n_workers=1, threads_per_worker=2):
        for matrix in (mapped(tmp_path / "x.npy", X), sparse("csr_array")):
            ds = ct.from_numpy(matrix, y=Y, device="cpu", partition_rows=700)
            trained = ct.train({}, ds, label="y", num_boost_round=5)
            np.testing.assert_array_equal(trained.predict(ds), model.predict(TABLE))


@pytest.mark.slow
def test_a_wide_sparse_matrix_trains_in_a_fraction_of_its_dense_size(model):
    rows, columns, random = 100_000, 1000, np.random.default_rng(2)
    places = random.integers(0, rows, rows), random.integers(0, columns, rows)
    matrix = pytest.importorskip("scipy.sparse").csr_array((np.ones(rows), places), shape=(rows, columns))
    y = matrix[:, [7]].toarray()[:, 0]
    ds, params = ct.from_numpy(matrix, y=y, device="cpu", memory="32MiB"), {"learning_rate": 1, "num_threads": 1}
    bins = ds.fit_bins(ds.columns[:-1])
    # Imports and compiling are not to count.
    ct.train(params, ds.slice(0, 2000).bin(bins), label="y", num_boost_round=2).predict(matrix[:2000])
    tracemalloc.start()
    try:
        scores = ct.train(params, ds.bin(bins), label="y", num_boost_round=2, memory="96MiB").predict(matrix)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 96 << 20
    assert np.array_equal(scores > 0.5, y > 0)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i2", "?"])
def test_a_sparse_matrix_has_the_bins_and_codes_of_its_array(dtype):
    values = np.where(X > 1.5, np.nan if dtype[0] == "f" else 1, X * 40 * (np.arange(5) != 2)).astype(dtype)
    matrix = sparse("csc_array", values)
    matrix.data[::7] = 0
    dense, pieces = (
        ct.from_numpy(matrix.toarray(), device="cpu"),
        ct.from_numpy(matrix, device="cpu", partition_rows=700),
    )
    for options in {"sample_rows": 100, "max_bins": 9}, {"zero_as_missing": True}, {"categorical": "column_1"}:
        bins = pieces.fit_bins(**options)
        assert bins.to_json() == dense.fit_bins(**options).to_json()
        assert pieces.bin(bins).codes().to_arrow().equals(dense.bin(bins).codes().to_arrow())


def test_predict_goes_by_the_places_that_the_names_tell():
    ds = ct.from_numpy(X, y=Y, device="cpu")
    turned = ct.train({}, ds, label="y", features=NAMES[::-1], num_boost_round=3)
    np.testing.assert_array_equal(turned.predict(X), turned.predict(TABLE))
    some = ct.train({}, ds, label="y", features=["column_3", "column_0"], num_boost_round=3)
    with pytest.raises(ArgumentError, match="has 5 columns, and the model takes 2"):
        some.predict(X)
    with pytest.raises(ArgumentError, match="not named for their places"):
        some.predict(X[:, :2])
    derived = ds.with_columns(z=ct.col("column_4") * 2).drop("column_4")
    model = ct.train({}, derived, label="y", num_boost_round=1)
    with pytest.raises(ArgumentError, match="not named for their places"):
        model.predict(X, prepared=True)
    np.testing.assert_array_equal(model.predict(X, prepared=False), model.predict(derived))
    named = ct.from_numpy(X[:, :4], names=list("dcba"), y=Y, start=X[:, 4], device="cpu")
    with_offset = ct.train({}, named, label="y", offset="start", num_boost_round=3)
    np.testing.assert_array_equal(with_offset.predict(X), with_offset.predict(named))


def test_a_sparse_matrix_is_ambiguous_for_xgboost():
    booster = pytest.importorskip("xgboost").XGBRegressor(n_estimators=2, n_jobs=1).fit(X, Y)
    imported = ct.import_model(booster)
    np.testing.assert_allclose(imported.predict(X), booster.predict(X), atol=1e-5)
    with pytest.raises(ArgumentError, match="for missing"):
        imported.predict(sparse("csr_array"))


@pytest.mark.parametrize(
    ("given", "options", "error", "words"),
    [
        (X[0], {}, ArgumentError, "rows by columns"),
        (X.astype(complex), {}, ColumnTypeError, "real numbers"),
        (np.ma.masked_equal(X, 0), {}, ColumnTypeError, "mask"),
        (TABLE, {}, ColumnTypeError, "from_arrow"),
        (X, {"names": ["a"]}, ArgumentError, "5 columns, and names has 1"),
        (X, {"y": Y[1:]}, ArgumentError, "2,999 rows"),
        (X, {"column_1": Y}, ArgumentError, "more than once"),
    ],
)
def test_refusals(given, options, error, words):
    with pytest.raises(error, match=words):
        ct.from_numpy(given, **options)


def test_the_matrix_of_a_training_is_not_read_in_another_order(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(200, 3))
    ds = ct.from_numpy(matrix, names=["b", "a", "c"], y=matrix[:, 0])
    for rows, features, prepared in (ds, ["a", "b", "c"], None), (ds.rename({"b": "d"}), ["a", "c", "d"], False):
        ct.train({}, rows, label="y", features=features, num_boost_round=2).save(tmp_path / "model")
        with pytest.raises(ArgumentError, match="that it was trained on"):
            ct.load_model(tmp_path / "model").predict(matrix, prepared=prepared)
    model = ct.train({}, ds, label="y", num_boost_round=2)
    np.testing.assert_array_equal(model.predict(matrix), model.predict(ds))
