"""A trainer's floats never merge a label's values in silence."""

import importlib

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile.errors import ArgumentError

SIDE = np.arange(200) % 2
QUIET = {
    "coltile": {"verbosity": -1},
    "xgboost": {"nthread": 1},
    "lightgbm": {"verbosity": -1, "num_threads": 1},
    "catboost": {"verbose": False, "thread_count": 1},
}
BINARY = {"xgboost": "binary:logistic", "catboost": "Logloss"}


def dataset(labels, device="cpu"):
    ds = ct.from_arrow(pa.table({"x": SIDE, "y": labels}), device=device, partition_rows=67)
    return ds.bin(ds.fit_bins("x"))


def train(name, ds, **params):
    pytest.importorskip(name)
    module = ct if name == "coltile" else importlib.import_module(f"coltile.interop.{name}")
    return module.train(QUIET[name] | params, ds, label="y", num_boost_round=3)


@pytest.mark.parametrize("name", QUIET)
@pytest.mark.parametrize("classes", [[2**24, 2**24 + 1], [2**60, 2**60 + 1], [3.0, 3 + 1e-12]])
def test_classes_stay_apart(name, classes):
    model = train(name, dataset(np.array(classes)[SIDE]), objective=BINARY.get(name, "binary"))
    assert model.classes.tolist() == classes
    assert (model.predict(pa.table({"x": [0, 1]})) > 0.5).tolist() == [False, True]


@pytest.mark.parametrize("name", QUIET)
@pytest.mark.parametrize("start", [1_700_000_000, -1.7e9, 2**60])
def test_amounts_that_would_merge_are_refused(name, start):
    ds = dataset(start + 10 * SIDE)
    if name == "coltile" and start < 2**53:
        low, high = train(name, ds, learning_rate=1).predict(pa.table({"x": [0, 1]}))
        assert (low - start, high - start) == pytest.approx((0, 10), abs=1e-3)
    else:
        with pytest.raises(ArgumentError, match=r"'y' runs from .* subtract a starting point"):
            train(name, ds)


def test_the_range_is_that_of_all_partitions(device):
    train("coltile", dataset(2**60 + (np.arange(200) // 67 << 40), device))
    with pytest.raises(ArgumentError, match=f"from {2**60} to {2**60 + 2}"):
        train("coltile", dataset(2**60 + np.arange(200) // 67, device))


@pytest.mark.parametrize(
    "labels", [123_456_789 * SIDE, 2**24 - 1 - SIDE, np.full(200, 1.7e9 + 1), np.float32(2**30 + 128 * SIDE)]
)
def test_rounding_that_merges_nothing_is_let_be(labels):
    train("xgboost", dataset(labels))


def test_a_container_needs_the_classes_that_float32_would_merge():
    pytest.importorskip("xgboost")
    from coltile.interop.xgboost import dmatrix

    ds = dataset(2**24 + SIDE)
    with pytest.raises(ArgumentError, match="classes="):
        dmatrix(ds, label="y")
    assert dmatrix(ds, label="y", classes=[2**24, 2**24 + 1]).get_label().tolist() == SIDE.tolist()
