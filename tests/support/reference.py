"""What coltile should compute, in plain Python, NumPy, pyarrow and pandas. It imports nothing from coltile."""

import math
from bisect import bisect_right
from collections import Counter

import numpy as np
import pyarrow as pa
import xxhash

ORDERS = ["row", "col", "col32", "col4_4r2_8c_cann", "col4_4r2_8c_cublas", "col32_2r_4r4"]
_WORD = 2**64


def is_missing(value):
    return value is None or value != value


def spelled(column):
    """A column's values in a form in which NaN equals itself and the two zeros differ."""
    if isinstance(column, pa.ChunkedArray):
        return [value for chunk in column.chunks for value in spelled(chunk)]
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_temporal(column.type):
        column = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return [repr(value) for value in column.to_pylist()]


def assert_same(found, expected):
    """Two Arrow tables have the same names, types and values."""
    assert found.schema.remove_metadata() == expected.schema.remove_metadata()
    assert len(found) == len(expected)
    found.validate(full=True)
    for name in expected.column_names:
        assert spelled(found[name]) == spelled(expected[name]), name


def codes(column, feature):
    """The codes of an Arrow column under a feature's public `edges` or `categories`."""
    if feature.type in (pa.float16(), pa.float32()) and column.type != feature.type:
        with np.errstate(over="ignore"):
            wide = np.array(column.to_pylist(), np.float64)
            column = pa.array(wide.astype(np.float32).astype(f"float{feature.type.bit_width}"))
    if feature.categories is not None:
        numbers = {label: number for number, label in enumerate(feature.categories.tolist(), 1)}
        if (feature.type, column.type) == (pa.float64(), pa.float32()):
            narrow = {}
            for label, number in numbers.items():
                if 1e-45 < abs(label) < 3.4e38:
                    narrow.setdefault(float(np.float32(label)), []).append(number)
            numbers |= {label: found[0] for label, found in narrow.items() if len(found) == 1}
        found = np.array(
            [0 if is_missing(x) else numbers.get(x, feature.other) for x in column.to_pylist()], np.int64
        )
    elif pa.types.is_temporal(column.type):
        found = 1 + np.searchsorted(feature.edges, column.to_numpy(), side="right")
        found[column.is_null().to_numpy(zero_copy_only=False)] = 0
    else:
        # Python compares integers and floats exactly.
        edges = feature.edges.tolist()
        found = np.array([0 if is_missing(x) else 1 + bisect_right(edges, x) for x in column.to_pylist()], np.int64)
    if feature.zero_as_missing:
        found[[value == 0 for value in column.to_pylist()]] = 0
    return found.astype(np.min_scalar_type(feature.num_codes - 1))


def unseen(column, feature):
    """The values of a column, one for each row that has it, that a feature's public `categories` lack."""
    known = set(feature.categories.tolist())
    return [value for value in column.to_pylist() if not is_missing(value) and value not in known]


def binned(table, bins):
    return pa.table({n: codes(table[n], bins[n]) if n in bins else table[n] for n in table.column_names})


def laid_out(matrix, order):
    """The flat buffer and the leading dimension of a two-dimensional array in an order."""
    rows, columns = matrix.shape
    if order in ("row", "col"):
        return (matrix.ravel("C"), columns) if order == "row" else (matrix.ravel("F"), rows)
    ld = leading_dimension(rows, order)
    flat = np.zeros(-(-columns // 32) * ld, matrix.dtype)
    flat[offset(*np.indices(matrix.shape), matrix.shape, order)] = matrix
    return flat, ld


def leading_dimension(rows, order):
    height = {"col32": 1, "col32_2r_4r4": 32}.get(order, 8)
    return 32 * height * -(-rows // height)


def offset(r, c, shape, order):
    if order in ("row", "col"):
        return r * shape[1] + c if order == "row" else c * shape[0] + r
    k = c % 32
    inside = {
        "col32": 32 * r + k,
        "col4_4r2_8c_cann": 256 * (r // 8) + 64 * (r % 8 // 2) + 8 * (k // 4) + 4 * (r % 2) + k % 4,
        "col4_4r2_8c_cublas": 256 * (r // 8) + 128 * (r % 2) + 16 * (k // 4) + 4 * (r % 8 // 2) + k % 4,
        "col32_2r_4r4": 1024 * (r // 32) + 256 * (r % 8 // 2) + 64 * (r % 32 // 8) + 32 * (r % 2) + k,
    }
    return c // 32 * leading_dimension(shape[0], order) + inside[order]


def rolling(column, statistic, window, dilation=1, min_periods=None):
    """pandas' trailing window over each of the `dilation` interleaved series. It must hold no infinity."""
    import pandas as pd

    series = pd.Series([math.nan if value is None else float(value) for value in column.to_pylist()], dtype=float)
    result = np.empty(len(series))
    for phase in range(dilation):
        result[phase::dilation] = getattr(series[phase::dilation].rolling(window, min_periods), statistic)()
    return pa.array(result, from_pandas=True)


def shifted(column, rows):
    return column.take(pa.array([row - rows if row >= rows else None for row in range(len(column))], pa.int64()))


def histogram(column, num_codes, weights=None):
    values = None if weights is None else [0.0 if is_missing(weight) else weight for weight in weights.to_pylist()]
    return np.bincount(np.asarray(column, np.int64), values, num_codes)


def _salt(seed, purpose, draws):
    return xxhash.xxh3_64_intdigest(f"{seed}/{purpose}/{draws}".encode())


def _splitmix(state, number):
    z = (state + number * 0x9E3779B97F4A7C15) % _WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % _WORD
    return z ^ z >> 31


def _key(value):
    if is_missing(value):
        return int.from_bytes(b"nullnull")
    if isinstance(value, str):
        return xxhash.xxh3_64_intdigest(value.encode())
    if isinstance(value, float) and not value.is_integer():
        return int(np.float64(value).view(np.uint64))
    return int(value) % _WORD


def _hashes(keys, salt):
    return [_splitmix(salt, _key(key)) for key in keys]


def sample(keys, fraction, seed, draws=0, replace=False, purpose="sample"):
    """The positions that a sample picks, given each row's source row number or key."""
    uniforms = [word / _WORD for word in _hashes(keys, _salt(seed, purpose, draws))]
    if not replace:
        return np.flatnonzero(np.array(uniforms) < fraction)
    chances = np.cumsum([math.exp(-fraction) * fraction**n / math.factorial(n) for n in range(60)])
    return np.repeat(np.arange(len(uniforms)), np.searchsorted(chances, uniforms, side="right"))


def folds(keys, k, seed, draws=0):
    return np.array([word % k for word in _hashes(keys, _salt(seed, "kfold", draws))], np.int64)


def stratified_folds(classes, k, seed, draws=0):
    salt, seen, found = _salt(seed, "kfold", draws), Counter(), []
    for word in _hashes(classes, salt):
        found.append((seen[word] + _splitmix(salt, word + seen[word] // k)) % k)
        seen[word] += 1
    return np.array(found, np.int64)
