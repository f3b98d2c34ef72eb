"""A user's program against the first release: all of its manual's names, keywords, flags and import paths.

A test here may be changed only by an upgrade step that CHANGELOG.md gives. New parameters are allowed, and so are
better edges for a column with more values than bins.
"""

import datetime as dt
import json
import math
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
import coltile.cli
import coltile.errors
import coltile.limits
import tileplan
from coltile import col
from tests.data import release1
from tests.support.fixtures import local_cluster

pytestmark = pytest.mark.filterwarnings("ignore::coltile.ColtileWarning")

ROWS = {
    "id": [0, 1, 2, 3, 4, 5],
    "x": [3, None, 1, 3, 0, 7],
    "s": ["b", "a", "b", None, "c", "a"],
    "w": [0.5, 1.5, 2.0, 4.0, 1.0, 0.25],
}
CODES = {**ROWS, "x": [3, 0, 2, 3, 1, 4], "s": [2, 1, 2, 0, 3, 1]}
CODE_MATRIX = [[3, 2], [0, 1], [2, 2], [3, 0], [1, 3], [4, 1]]
SETTINGS = {"device": "cpu", "memory": "64MiB", "partition_rows": 4}
AWKWARD_CSV = "a note\n01/02/2024;01234;1,5;Zürich\n03/02/2024;80331;?;Köln\n".encode("cp1252")
AWKWARD_ROWS = {
    "column0": [dt.date(2024, 2, 1), dt.date(2024, 2, 3)],
    "column1": ["01234", "80331"],
    "column2": [1.5, None],
    "column3": ["Zürich", "Köln"],
}


def rows_of(data):
    return data.codes().to_arrow().to_pydict()


def ids(data):
    return rows_of(data)["id"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table(ROWS), "in.parquet")


@pytest.fixture
def ds():
    return ct.from_arrow(pa.table(ROWS), **SETTINGS)


@pytest.fixture
def binned(ds):
    return ds.bin(bins=ds.fit_bins(["x", "s"]))


@pytest.fixture
def store(binned):
    return binned.collect()


# Sources and Datasets


def test_sources():
    import dask.dataframe as dd

    assert isinstance(ct.__version__, str)
    parquet = ct.read_parquet(paths=["in.parquet"], columns=["s", "id"], storage_options=None, **SETTINGS)
    assert isinstance(parquet, ct.Dataset)
    assert (parquet.schema, parquet.bins) == (pa.schema({"s": pa.string(), "id": pa.int64()}), None)
    assert rows_of(parquet) == {"s": ROWS["s"], "id": ROWS["id"]}
    assert rows_of(ct.from_arrow(data=pa.table(ROWS), device="auto", memory=2**26)) == ROWS
    frame = dd.from_pandas(pa.table(ROWS).select(["id", "w"]).to_pandas(), npartitions=2)
    assert rows_of(ct.from_dask(frame=frame, **SETTINGS)) == {"id": ROWS["id"], "w": ROWS["w"]}


def test_saving_and_opening(binned):
    assert rows_of(binned.save(path="out", mode="create", storage_options=None)) == CODES
    assert ids(binned.slice(0, 2).save("out", mode="overwrite")) == [0, 1]
    assert ids(binned.slice(5, 6).save(Path("out"), mode="append")) == [0, 1, 5]
    opened = ct.open_store(path="out", storage_options=None, **SETTINGS)
    assert (opened.count(), opened.bins) == (3, binned.bins)


def test_import_csv():
    Path("in.csv").write_bytes(AWKWARD_CSV)
    imported = ct.import_csv(
        paths="in.csv",
        dest="out",
        separator=";",
        header=False,
        skip_rows=1,
        decimal=",",
        encoding="cp1252",
        null_values=["?"],
        types={"column0": "%d/%m/%Y", "column1": pa.string()},
        mode="create",
        storage_options=None,
        **SETTINGS,
    )
    assert rows_of(imported) == AWKWARD_ROWS


def test_lazy_steps(ds, binned):
    assert ds.select("w", "id").schema.names == ["w", "id"]
    swapped = rows_of(ds.with_columns(id=col("w"), w=col("id")))
    assert (swapped["id"], swapped["w"]) == (ROWS["w"], ROWS["id"])
    assert ids(ds.filter(predicate=col("x") > 1)) == [0, 3, 5]
    mapped = ds.map_batches(fn=lambda columns: {"y": columns["x"] * 2}, reads=["x"], adds={"y": "int64"})
    assert rows_of(mapped)["y"] == [6, None, 2, 6, 0, 14]
    assert ids(ds.take(rows=[4, 1, 1, -1])) == [4, 1, 1, 5]
    assert ids(ds.take(np.array([True, False, False, True, False, False]))) == [0, 3]
    assert ids(ds.slice(start=1, stop=None, step=2)) == [1, 3, 5]
    for data in (ds, binned):
        assert [ids(side) for side in data.split(name="x", threshold=3)] == [[1, 2, 4], [0, 3, 5]]
        assert [ids(side) for side in data.split("s", {"a", "c"}, missing="right")] == [[1, 4, 5], [0, 2, 3]]


def test_jobs(binned):
    assert binned.count() == 6
    assert rows_of(binned) == rows_of(binned.collect()) == rows_of(binned.persist()) == CODES
    assert pa.table(binned.codes()).to_pydict() == CODES
    assert [ids(batch) for batch in binned.batches(rows=4)] == [[0, 1, 2, 3], [4, 5]]
    for topic in ("device", "columns read", "partitions", "batch size", "projected peak"):
        assert topic in binned.explain()


def test_dask_collections(binned):
    codes = binned.select("x", "s")
    assert [id for part in dask.compute(*binned.to_delayed()) for id in ids(part)] == ROWS["id"]
    matrices = dask.compute(*codes.to_layout(order="row", dtype="uint16"))
    assert np.concatenate([np.asarray(matrix) for matrix in matrices]).tolist() == CODE_MATRIX
    assert codes.codes().to_dask_dataframe().compute().to_numpy().tolist() == CODE_MATRIX
    assert codes.to_dask_array().compute().tolist() == CODE_MATRIX


# Samples and folds


@pytest.fixture
def population():
    row = np.arange(24)
    table = pa.table({"id": row, "group": row // 2, "name": [f"n{each % 8}" for each in row], "y": row % 3 == 0})
    return ct.from_arrow(table, partition_rows=10)


def test_the_rows_of_samples(population):
    sample = population.sample
    assert ids(sample(0.5)) == [0, 4, 5, 6, 11, 12, 14, 15, 21]
    assert ids(sample(fraction=0.5, seed=7)) == [0, 1, 2, 4, 7, 8, 11, 12, 15, 17, 21, 23]
    assert ids(sample(0.5, key="group")) == [0, 1, 8, 9, 10, 11, 12, 13, 22, 23]
    assert ids(sample(0.5, seed=1, key="name")) == [2, 5, 6, 10, 13, 14, 18, 21, 22]
    assert ids(sample(0.5).sample(0.5)) == ids(sample(0.5).persist().sample(0.5)) == [4, 11, 12, 21]
    assert ids(population.slice(4, 20).sample(0.5)) == [4, 5, 6, 11, 12, 14, 15]
    copies = [0, 2, 1, 2, 0, 0, 0, 2, 1, 2, 1, 0, 1, 2, 0, 0, 5, 1, 1, 1, 2, 0, 1, 1]
    assert ids(sample(1.0, replace=True)) == np.repeat(np.arange(24), copies).tolist()


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ({}, [2, 4, 5, 6, 9, 14, 15, 17, 18, 22, 23], [0, 3, 7, 10, 12, 19]),
        ({"seed": 7}, [0, 1, 2, 3, 6, 7, 8, 14, 15], [10, 11, 12, 16, 17, 19, 21, 22]),
        ({"key": "group"}, [4, 5, 8, 9, 10, 11, 12, 13, 18, 19], [0, 1, 6, 7, 14, 15, 20, 21]),
        ({"key": "name"}, [0, 3, 5, 8, 11, 13, 16, 19, 21], [1, 4, 6, 9, 12, 14, 17, 20, 22]),
        ({"stratify": "y"}, [0, 4, 8, 10, 12, 16, 21, 22, 23], [1, 3, 5, 11, 15, 17, 19]),
    ],
)
def test_the_rows_of_folds(population, options, first, second):
    third = [id for id in range(24) if id not in first + second]
    folds = [(ids(train), ids(test)) for train, test in population.kfold(k=3, **options)]
    assert folds == [
        (sorted(second + third), first),
        (sorted(first + third), second),
        (sorted(first + second), third),
    ]


def test_the_rows_of_folds_of_a_sample(population):
    half = population.sample(0.5)
    assert [ids(test) for _, test in half.kfold(3)] == [[6, 12, 21], [0, 5, 11, 14, 15], [4]]
    assert [ids(test) for _, test in half.kfold(3, stratify="y")] == [[0, 11], [4, 6, 14, 15], [5, 12, 21]]


# Expressions


def test_expressions():
    a, f, yes = col(name="a"), col("f"), col("a") > 1
    cases = [
        (a + 1, [2, 5, None, -2]),
        (10 - a, [9, 6, None, 13]),
        (a * a, [1, 16, None, 9]),
        (a / 2, [0.5, 2.0, None, -1.5]),
        (a // 2, [0, 2, None, -2]),
        (a % 3, [1, 1, None, 0]),
        (a**2, [1.0, 16.0, None, 9.0]),
        (-a, [-1, -4, None, 3]),
        (abs(a), [1, 4, None, 3]),
        (a.abs(), [1, 4, None, 3]),
        (a < 1, [False, False, None, True]),
        (a <= 1, [True, False, None, True]),
        (a >= 1, [True, True, None, False]),
        (a == 4, [False, True, None, False]),
        (a != 4, [True, False, None, True]),
        (yes & (f < 3), [False, True, False, False]),
        (yes | (f > 3), [False, True, True, False]),
        (yes ^ (f < 3), [True, False, None, True]),
        (~yes, [True, False, None, True]),
        (f.ceil(), [1.0, 3.0, 7.0, 1.0]),
        (f.floor(), [0.0, 2.0, 6.0, 1.0]),
        (f.round(), [0.0, 2.0, 6.0, 1.0]),
        (f.round(decimals=1), [0.2, 2.2, 6.2, 1.0]),
        (f.sqrt(), pytest.approx([0.5, 1.5, 2.5, 1.0])),
        (f.log(), pytest.approx([math.log(0.25), math.log(2.25), math.log(6.25), 0.0])),
        (a.clip(lower=0, upper=2), [1, 2, None, 0]),
        (a.cast(type="float32") / 4, [0.25, 1.0, None, -0.75]),
        (a.is_null(), [False, False, True, False]),
        (a.fill_null(value=9), [1, 4, 9, -3]),
        (a.is_in(values=[4, -3]), [False, True, None, True]),
        (a.shift(), [None, 1, 4, None]),
        (a.shift(n=2), [None, None, 1, 4]),
        (f.rolling(window=2).sum(), [None, 2.5, 8.5, 7.25]),
        (f.rolling(2, dilation=2).mean(), [None, None, 3.25, 1.625]),
        (a.rolling(2, min_periods=1).min(), [1.0, 1.0, 4.0, -3.0]),
        (a.rolling(3, min_periods=2).max(), [None, 4.0, 4.0, 4.0]),
    ]
    assert isinstance(a, ct.Expr)
    source = ct.from_arrow(pa.table({"a": [1, 4, None, -3], "f": [0.25, 2.25, 6.25, 1.0]}))
    for expr, expected in cases:
        assert rows_of(source.with_columns(result=expr))["result"] == expected, expr


def test_expressions_on_codes(binned):
    assert ids(binned.filter(col("x").codes() > 2)) == [0, 3, 5]
    assert ids(binned.filter(col("s").codes() == 0)) == [3]


# Bins and histograms


def test_bins(ds):
    bins = ds.fit_bins(["x", "s"])
    x, s = bins["x"], bins["s"]
    assert isinstance(bins, ct.Bins) and list(bins) == ["x", "s"]
    assert (x.edges.tolist(), x.shown_edges().tolist(), x.categories) == ([1, 3, 7], [1, 3, 7], None)
    assert (x.num_codes, x.bits, x.type, x.categorical, x.zero_as_missing) == (5, 4, pa.int64(), False, False)
    assert (s.edges, s.categories.tolist(), s.num_codes, s.categorical) == (None, ["a", "b", "c"], 4, True)
    assert ct.Bins.from_json(text=bins.to_json()) == bins
    assert list(ds.fit_bins()) == ["id", "x", "s", "w"]


def test_the_keywords_of_fit_bins(ds):
    assert ds.fit_bins(columns="w", max_bins=2, sample_rows=1000, seed=3)["w"].num_codes == 3
    assert ds.fit_bins("x", categorical=["x"])["x"].categories.tolist() == [0, 1, 3, 7]
    assert ds.fit_bins("s", max_categories=2)["s"].categories.tolist() == ["a", "b"]
    assert rows_of(ds.bin(ds.fit_bins("x", zero_as_missing=True)))["x"] == [2, 0, 1, 2, 0, 3]


def test_histograms(binned, store):
    from matplotlib import pyplot

    for data in (binned, store):
        histogram = data.histogram(columns=["x"], weights=["w"])
        assert isinstance(histogram, ct.Histogram) and list(histogram) == ["x"]
        assert histogram["x"].counts.tolist() == [1, 1, 1, 2, 1]
        assert histogram["x"].sums["w"].tolist() == [1.5, 1.0, 2.0, 4.5, 0.25]
        assert histogram["x"].bins == binned.bins["x"]
        assert list(data.histogram()) == ["x", "s"]
    figure = histogram.plot(columns=["x"], weight="w")
    assert len(figure.axes) == 1
    pyplot.close(figure)


# Stores in memory


def test_column_stores(ds, store):
    assert isinstance(store, ct.ColumnStore)
    assert (store.num_rows, store.nbytes, store.device, list(store.bins)) == (6, 108, "cpu", ["x", "s"])
    assert store.codes().schema.types == [pa.int64(), pa.uint8(), pa.uint8(), pa.float64()]
    assert rows_of(store.select("s")) == {"s": CODES["s"]}
    assert rows_of(ds.collect().bin(bins=store.bins)) == rows_of(store.to_device(device="cpu")) == CODES
    assert pa.table(store.codes()).to_pydict() == CODES
    taken = store.take(rows=[5, 0])
    assert ids(taken) == [5, 0]
    assert store.take([1, 2, 3], out=taken) is taken and ids(taken) == [1, 2, 3]


def test_the_record_of_a_feature(store):
    x = store.feature(name="x")
    assert (x.column, x.min_bin, x.max_bin, x.offset, x.most_freq_bin, x.default_bin) == (1, 0, 4, 0, 3, 1)
    assert (x.missing_is_zero, x.missing_is_na, x.mfb_is_zero, x.mfb_is_na) == (False, True, False, False)


def test_columns(ds, store):
    x, s, codes = ds.collect()["x"], ds.collect()["s"], store["x"]
    assert isinstance(x, ct.Column)
    assert (len(x), x.null_count, x.values[x.valid].tolist()) == (6, 1, [3, 1, 3, 0, 7])
    assert s.labels.take(s.values[s.valid]).to_pylist() == ["b", "a", "b", "c", "a"]
    assert (codes.valid, codes.type, codes.device, codes.nbytes) == (None, pa.uint8(), "cpu", 6)
    assert np.asarray(codes).tolist() == np.from_dlpack(codes).tolist() == CODES["x"]
    interface = json.loads(codes.interface_json())
    assert (interface["data"][0], interface["shape"]) == (codes.values.ctypes.data, [6])


@pytest.mark.parametrize(
    ("order", "ld", "nbytes", "last_row_at"),
    [
        ("row", 2, 12, [10, 11]),
        ("col", 6, 12, [5, 11]),
        ("col32", 192, 192, [160, 161]),
        ("col4_4r2_8c_cann", 256, 256, [132, 133]),
        ("col4_4r2_8c_cublas", 256, 256, [136, 137]),
        ("col32_2r_4r4", 1024, 1024, [544, 545]),
    ],
)
def test_matrices(store, order, ld, nbytes, last_row_at):
    matrix = store.select("x", "s").to_layout(order=order, dtype=None)
    assert isinstance(matrix, ct.Matrix)
    assert (matrix.shape, matrix.order, matrix.ld, matrix.nbytes, matrix.device) == (
        (6, 2),
        order,
        ld,
        nbytes,
        "cpu",
    )
    assert matrix.data[last_row_at].tolist() == [4, 1]
    assert np.from_dlpack(matrix.to_layout(order="row")).tolist() == CODE_MATRIX
    assert store.select("x", "s").to_layout(order, dtype="int8").data[last_row_at].tolist() == [-124, -127]


# Errors and limits


@pytest.mark.parametrize(
    ("name", "built_ins"),
    {
        "ColumnNotFoundError": [KeyError],
        "RowIndexError": [IndexError],
        "ColumnTypeError": [TypeError],
        "ArgumentError": [ValueError],
        "LimitError": [ValueError],
        "DataError": [ValueError, OSError],
        "BudgetError": [MemoryError],
        "SourceNotFoundError": [FileNotFoundError],
        "DestinationExistsError": [FileExistsError],
        "StorageError": [OSError],
        "DeviceError": [RuntimeError],
        "ClusterError": [RuntimeError],
        "ExportError": [BufferError],
        "DependencyError": [ImportError],
    }.items(),
)
def test_error_classes(name, built_ins):
    error = pickle.loads(pickle.dumps(getattr(coltile.errors, name)("the cause")))
    assert all(isinstance(error, base) for base in (ct.ColtileError, coltile.errors.ColtileError, *built_ins))
    assert (type(error).__name__, str(error)) == (name, "the cause")


def test_which_error_a_mistake_gets(ds):
    ds.save("taken")
    Path("damaged.parquet").write_text("not Parquet")
    mistakes = {
        "ColumnNotFoundError": lambda: ds.select("absent"),
        "RowIndexError": lambda: ds.take([6]).collect(),
        "ColumnTypeError": lambda: ds.filter(col("s") + 1),
        "ArgumentError": lambda: ds.sample(-1),
        "LimitError": lambda: ds.kfold(10**9),
        "DataError": lambda: ct.read_parquet("damaged.parquet"),
        "BudgetError": lambda: ct.read_parquet("in.parquet", memory=100).save("out"),
        "SourceNotFoundError": lambda: ct.open_store("absent"),
        "DestinationExistsError": lambda: ds.save("taken"),
        "ExportError": lambda: np.asarray(ds.collect()["x"]),
    }
    for name, mistake in mistakes.items():
        with pytest.raises(getattr(coltile.errors, name)):
            mistake()
    assert issubclass(ct.ColtileWarning, Warning)


def test_no_limit_is_lowered():
    limits = coltile.limits
    assert limits.MAX_ROWS >= 10**12 and limits.MAX_COLUMNS >= 100_000 and limits.MAX_BINS >= 2**24
    assert limits.MAX_CLASSES >= 65_536 and limits.MAX_FOLDS >= 10_000 and limits.MAX_REPEATS >= 100
    assert limits.MAX_MANIFEST_BYTES >= 2**30


def test_tileplan():
    tiling = tileplan.plan(1000, row_bytes=8, budget=1600, workers=2)
    assert isinstance(tiling, tileplan.Tiling)
    assert (tiling.partitions, tiling.batch_rows, tiling.peak_bytes) == ((range(500), range(500, 1000)), 167, 1336)
    tiling = tileplan.plan(
        1000, row_bytes=8, fixed_bytes=100, budget=1600, workers=2, align=10, halo=5, boundaries=[490], max_rows=600
    )
    assert (tiling.partitions, tiling.batch_rows, tiling.peak_bytes) == ((range(490), range(490, 1000)), 170, 1500)
    assert tileplan.plan(400, row_bytes=8, budget=1600, whole=True).partitions == (range(200), range(200, 400))
    assert (tileplan.ceil_div(10, 4), tileplan.align_up(33, 32), tileplan.shared_size(20, 9)) == (3, 64, 7)
    assert tileplan.input_rows(4, window=3, stride=2, dilation=2, length=100) == 11
    assert tileplan.divisors(12) == [1, 2, 3, 4, 6, 12]
    assert tileplan.divisors_with_powers_of_two(13) == [1, 2, 4, 8, 13]
    assert list(tileplan.even_sizes(7)) == [2, 4, 6]
    with pytest.raises(tileplan.BudgetError):
        tileplan.plan(10, row_bytes=8, budget=4)
    with pytest.raises(tileplan.TilingError):
        tileplan.plan(-1, row_bytes=8, budget=1600)


# Trainers


@pytest.fixture(params=["xgboost", "lightgbm"])
def name(request):
    return request.param


@pytest.fixture
def trainer(name):
    from coltile.interop import lightgbm, xgboost

    return {"xgboost": xgboost, "lightgbm": lightgbm}[name]


@pytest.fixture
def labelled():
    """Rows whose label is whether `a[0]` is 2 or more."""
    row = np.arange(200)
    raw = ct.from_arrow(pa.table({"a[0]": row % 4, "y": row % 4 >= 2, "weight": 1.0 + row % 3}))
    return raw.bin(raw.fit_bins("a[0]"))


def test_training(name, trainer, labelled):
    model = trainer.train(
        params=release1.PARAMETERS[name],
        ds=labelled,
        label="y",
        weight="weight",
        evals=[labelled, (labelled, "again")],
        num_boost_round=3,
    )
    assert isinstance(model, trainer.Model)
    assert (model.bins, model.feature_names, model.best_iteration) == (labelled.bins, {"a[0]": "a%5B0%5D"}, None)
    head, raw = labelled.slice(0, 4), pa.table({"a[0]": [0, 1, 2, 3]})
    chances = model.predict(data=head)
    assert (chances > 0.5).tolist() == [False, False, True, True]
    for data in (head.collect(), raw, raw.to_pandas(), ct.from_arrow(raw)):
        assert model.predict(data).tolist() == chances.tolist()
    assert model.predict(head.codes().to_arrow(), binned=True).tolist() == chances.tolist()
    assert 1 / (1 + np.exp(-model.predict(raw, margin=True, binned=False))) == pytest.approx(chances, rel=1e-6)
    score = model.booster.inplace_predict if name == "xgboost" else model.booster.predict
    assert score(np.array([[0.0], [1.0], [2.0], [3.0]])) == pytest.approx(chances, rel=1e-6)
    model.save(path="saved.model")
    for loaded in (trainer.load(path="saved.model"), trainer.Model.load("saved.model")):
        assert loaded.predict(raw).tolist() == chances.tolist()


def test_early_stopping_counts_rounds_as_the_trainer_does(labelled):
    from coltile.interop import lightgbm, xgboost

    contrary = [labelled.with_columns(y=~col("y"))]
    params = {**release1.PARAMETERS["lightgbm"], "early_stopping_round": 2}
    assert lightgbm.train(params, labelled, label="y", evals=contrary).best_iteration == 1
    model = xgboost.train(
        release1.PARAMETERS["xgboost"], labelled, label="y", evals=contrary, early_stopping_rounds=2
    )
    assert model.best_iteration == 0


def test_more_keywords_of_xgboost(labelled):
    from coltile.interop.xgboost import train

    params, history = release1.PARAMETERS["xgboost"], {}
    first = train(params, labelled, label="y", num_boost_round=2, external_memory=True, tracker_host="127.0.0.1")
    more = train(
        params, labelled, label="y", evals=[labelled], num_boost_round=1, xgb_model=first, evals_result=history
    )
    assert (more.booster.num_boosted_rounds(), list(history)) == (3, ["valid_0"])


def test_the_trainers_own_containers(labelled):
    from coltile.interop.lightgbm import dataset
    from coltile.interop.xgboost import dmatrix

    matrix = dmatrix(ds=labelled, label="y", weight="weight", external_memory=False)
    head = dmatrix(labelled.slice(0, 4), label="y", weight="weight", ref=matrix)
    assert (matrix.num_row(), matrix.num_col(), head.num_row()) == (200, 1, 4)
    container = dataset(ds=labelled, label="y", weight="weight")
    assert (container.num_data(), container.num_feature()) == (200, 1)
    for each in (head, container):
        assert (each.get_label()[:4].tolist(), each.get_weight()[:4].tolist()) == ([0, 0, 1, 1], [1, 2, 3, 1])


def test_torch(binned):
    torch = pytest.importorskip("torch", reason="the environment of the lowest versions leaves PyTorch out")
    from coltile.interop.torch import TorchDataset

    data = TorchDataset(ds=binned, label="id", weight="w", batch_rows=6, shuffle=False)
    ((codes, label, weight),) = torch.utils.data.DataLoader(data, batch_size=None)
    assert (list(data.features), list(data.num_codes), len(data)) == (["x", "s"], [5, 4], 1)
    assert (codes.tolist(), codes.dtype) == (CODE_MATRIX, torch.int64)
    assert (label.tolist(), weight.tolist()) == (ROWS["id"], ROWS["w"])
    seen = []
    for rank in (0, 1):
        share = TorchDataset(binned, label="id", shuffle=True, seed=3, buffer_rows=4096, rank=rank, world_size=2)
        share.set_epoch(epoch=1)
        seen += [id for _, label in share for id in label.tolist()]
    assert sorted(seen) == ROWS["id"]


# What that release wrote


@pytest.fixture
def expected():
    return json.loads((release1.FOLDER / "expected.json").read_text())


def test_saved_bins(expected):
    bins = ct.Bins.from_json((release1.FOLDER / "bins.json").read_text())
    assert rows_of(ct.from_arrow(release1.scored_rows()).bin(bins).save("out")) == expected["codes"]


def test_saved_models(name, trainer, expected):
    saved = trainer.load(release1.FOLDER / f"{name}.model")
    saved.save("again.model")
    rows, predictions = release1.scored_rows(), pytest.approx(expected["predictions"][name], rel=1e-6)
    for model in (saved, trainer.load("again.model")):
        assert isinstance(model, trainer.Model)
        assert (list(model.bins), model.best_iteration) == (release1.FEATURES, None)
        assert model.predict(rows) == predictions
        assert model.predict(ct.from_arrow(rows)) == predictions
        score = model.booster.inplace_predict if name == "xgboost" else model.booster.predict
        assert score(np.array([[6.25, 3, 19_015, 1]])) == pytest.approx(expected["predictions"][name][1], rel=1e-6)


# The command line


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        returned = coltile.cli.main(shlex.split(line))
        out, err = capsys.readouterr()
        assert returned == status, err
        return out

    return run


def test_build(run):
    run("build in.parquet out --keep id --keep w --device cpu --memory 64MiB")
    assert rows_of(ct.open_store("out")) == CODES
    run("build in.parquet out --append")
    assert ids(ct.open_store("out")) == ROWS["id"] * 2
    Path("bins.json").write_text(ct.open_store("out").bins.to_json())
    for bins in ("out", "bins.json"):
        run(f"build in.parquet other --bins {bins} --overwrite")
        assert rows_of(ct.open_store("other")) == CODES
    run("build in.parquet out --overwrite --drop id,s --categorical x --max-bins 2")
    bins = ct.open_store("out").bins
    assert (list(bins), bins["x"].categories.tolist(), bins["w"].num_codes) == (["x", "w"], [0, 1, 3, 7], 3)


def test_build_from_csv(run):
    Path("in.csv").write_bytes(AWKWARD_CSV)
    run(
        "build in.csv out --separator ';' --decimal , --no-header --skip-rows 1 --encoding cp1252 --null ? "
        "--type column0=%d/%m/%Y --type column1=string --keep column0,column1,column2,column3"
    )
    assert rows_of(ct.open_store("out")) == AWKWARD_ROWS
    Path("years.tsv").write_text("2023\t2024\n5\t6\n")
    run("build years.tsv years --header --separator '\\t' --keep 2023")
    assert rows_of(ct.open_store("years")) == {"2023": [5], "2024": [1]}


def test_plan_info_and_verify(run):
    here = "--device cpu --memory 64MiB"
    assert "projected peak" in run(f"plan in.parquet out --keep id,w {here}")
    assert not Path("out").exists()
    run("build in.parquet out --keep id --drop w")
    assert "6 rows" in run(f"info out {here}")
    info = json.loads(run("info out --json"))
    assert info["path"].endswith("out") and (info["rows"], info["parts"]) == (6, 1)
    assert info["compression"] == pytest.approx(info["raw_bytes"] / info["stored_bytes"], abs=0.01)
    kinds = [(column["name"], column["type"], column["kind"]) for column in info["columns"]]
    assert kinds == [("id", "int64", "kept"), ("x", "int64", "numeric"), ("s", "string", "categorical")]
    x = info["columns"][1]
    assert (x["bins"], x["bits"], x["counts"]) == (4, 4, [1, 1, 1, 2, 1])
    assert x["missing_share"] == pytest.approx(1 / 6, abs=0.001)
    run(f"verify out {here}")
    run("verify absent", status=1)
    run("verify out --no-such-flag", status=2)


@pytest.mark.cluster
@pytest.mark.slow
def test_commands_on_a_cluster(run, tmp_path):
    line = "-m coltile build in.parquet own --keep id,w --workers 1"
    subprocess.run([sys.executable, *line.split()], check=True)
    with local_cluster(processes=False, protocol="tcp://", n_workers=1) as client:
        run(f"build {tmp_path}/in.parquet {tmp_path}/joined --keep id,w --scheduler {client.scheduler.address}")
    assert rows_of(ct.open_store("own")) == rows_of(ct.open_store("joined")) == CODES
