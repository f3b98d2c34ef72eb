"""Expressions against Python's own arithmetic, at the ends of their types."""

import itertools
import operator

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col, when
from coltile.errors import ArgumentError

COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]


def computed(expr, device, **columns):
    return ct.from_arrow(columns, device=device).with_columns(out=expr).to_arrow()["out"].to_pylist()


@pytest.mark.parametrize("whole", ["int32", "int64", "uint64"])
@pytest.mark.parametrize("real", ["float32", "float64"])
def test_integers_compare_with_floats_by_value(device, whole, real):
    limits = np.iinfo(whole)
    near = [sign * 2**power + step for sign in (1, -1) for power in (0, 24, 53, 63, 64) for step in (-1, 0, 1)]
    integers = [n for n in near if limits.min <= n <= limits.max]
    floats = np.array([*map(float, near), 0.5, np.inf, -np.inf], real).tolist()
    pairs = list(itertools.product(integers, floats))
    columns = {"i": np.array([i for i, _ in pairs], whole), "f": np.array([f for _, f in pairs], real)}
    for compare in COMPARISONS:
        assert computed(compare(col("i"), col("f")), device, **columns) == [compare(i, f) for i, f in pairs]
        assert computed(compare(col("f"), col("i")), device, **columns) == [compare(f, i) for i, f in pairs]


def test_booleans_count_as_zero_and_one(device):
    a, b = [True, True, False, False], [True, False, True, False]
    for apply in (operator.add, operator.sub, operator.mul):
        assert computed(apply(col("a"), col("b")), device, a=a, b=b) == list(map(apply, a, b))


def test_nan_is_null_in_and_out_of_a_function(device):
    def function(columns):
        with np.errstate(invalid="ignore"):
            return {"big": columns["x"] > 1, "ratio": columns["x"] * np.inf}

    ds = ct.from_arrow({"x": [2.0, np.nan, None, 0.0]}, device=device)
    found = ds.map_batches(function, reads="x", adds={"big": "?", "ratio": "f8"}).drop("x").to_arrow().to_pydict()
    assert found == {"big": [True, None, None, False], "ratio": [np.inf, None, None, None]}


X, SMALL = col("x"), col("x").abs() < 100
GUARDED = [
    (when(SMALL).then(X * 4).otherwise(-1), [4, -1, -12, -1]),
    (when(~SMALL).then(0).otherwise(X.cast("int8")), [1, 0, -3, None]),
    (when(X > 100).then(0).when(X * 4 > 0).then(X * 8).otherwise(9), [8, 0, 9, 9]),
    (
        when(SMALL).then(when(X.cast("int8") > 0).then(X * 4)) + when(SMALL).then(X * 4).otherwise(1),
        [8, *[None] * 3],
    ),
    (when(col("text") != "?").then(col("text").cast("int64")), [7, None, 8, None]),
    (X.fill_null(X * 4).fill_null(col("text").cast("int64")), [1, 2**62, -3, None]),
    (when(SMALL.shift(1)).then(X.shift(1) * 4), [None, 4, None, -12]),
]


@pytest.mark.parametrize(("expr", "expected"), GUARDED)
def test_a_branch_does_not_fail_on_rows_that_do_not_take_it(device, expr, expected):
    assert computed(expr, device, x=[1, 2**62, -3, None], text=["7", "?", "8", None]) == expected


def test_a_branch_fails_on_rows_that_take_it(device):
    product = X * 4
    for expr in (when(X > 0).then(product), when(SMALL).then(product).otherwise(0) + product):
        with pytest.raises(ArgumentError, match="overflows"):
            computed(expr, device, x=pa.array([1, 2**62]))
