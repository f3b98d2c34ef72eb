"""Awkward inputs, guarded outputs and NumPy references for the tests of kernels."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from coltile.binning.search import BinJob, Search, bin_columns

UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
INTEGERS = ["int8", "int16", "int32", "int64", *UNSIGNED]
FLOATS = ["float32", "float64"]
ORDERS = ["row", "col", "col32", "col4_4r2_8c_cann", "col4_4r2_8c_cublas", "col32_2r_4r4"]
GUARD_ITEMS = 67
ROOT = Path(__file__).parents[2]


def python(*arguments, **environment):
    """What a new process prints, since Numba reads its settings and its cache once."""
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def put(backend, array):
    """An input at its least convenient: read-only, and aligned to its item size only."""
    padded = np.concatenate([np.zeros(1, array.dtype), array])
    padded.flags.writeable = False
    return backend.upload(padded)[1:]


class Output:
    """An unaligned output that starts dirty, between guards that no kernel may touch."""

    def __init__(self, backend, length, dtype):
        self.backend = backend
        dirt = np.full((length + 2 * GUARD_ITEMS) * np.dtype(dtype).itemsize, 0xA5, np.uint8)
        self.buffer = backend.upload(dirt.view(dtype))
        self.array = self.buffer[GUARD_ITEMS : GUARD_ITEMS + length]

    def read(self):
        host = self.backend.download(self.buffer)
        for guard in host[:GUARD_ITEMS], host[-GUARD_ITEMS:]:
            assert (guard.view(np.uint8) == 0xA5).all()
        return host[GUARD_ITEMS:-GUARD_ITEMS]


def random_bits(rng, length, dtype):
    return rng.integers(0, 256, length * np.dtype(dtype).itemsize, dtype=np.uint8).view(dtype)


def extremes(dtype):
    if dtype in FLOATS:
        info = np.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.smallest_normal, 1, 1 + info.eps, info.max, np.inf]
        return np.array([-size for size in map(float, sizes[::-1])] + sizes, dtype)
    info = np.iinfo(dtype)
    middle = info.max // 2
    return np.array(sorted({info.min, info.min + 1, 0, 1, middle, middle + 1, info.max - 1, info.max}), dtype)


def around(edges):
    """Each edge and the values next to it; integers wrap."""
    if edges.dtype.kind != "f":
        return np.concatenate([edges - 1, edges, edges + 1])
    with np.errstate(over="ignore"):
        return np.concatenate([np.nextafter(edges, -np.inf), edges, np.nextafter(edges, np.inf)])


def run_bin(backend, values, edges, *, valid=None, zero_as_missing=False, code_dtype=None):
    out = Output(backend, len(values), code_dtype or np.min_scalar_type(len(edges) + 1))
    mask = None if valid is None else put(backend, valid)
    search = Search(edges)
    bin_columns(backend, [BinJob(put(backend, values), mask, search, zero_as_missing, out.array)])
    return out.read()


def reference_codes(values, edges, *, valid=None, zero_as_missing=False):
    with np.errstate(invalid="ignore"):
        missing = (values != values) | ((values == 0) & zero_as_missing)
        codes = np.where(missing, 0, 1 + np.searchsorted(edges, values, side="right"))
    return codes if valid is None else codes * valid


def check_bin(backend, values, edges, *, code_dtype=None, **options):
    codes = run_bin(backend, values, edges, code_dtype=code_dtype, **options)
    np.testing.assert_array_equal(codes, reference_codes(values, edges, **options))


def reference_layout(matrix, order):
    if order in ("row", "col"):
        return matrix.ravel("C" if order == "row" else "F")
    rows, columns = matrix.shape
    r, c = np.indices(matrix.shape)
    k = c % 32
    height, inside = {
        "col32": (1, 32 * r + k),
        "col4_4r2_8c_cann": (8, 256 * (r // 8) + 64 * (r % 8 // 2) + 8 * (k // 4) + 4 * (r % 2) + k % 4),
        "col4_4r2_8c_cublas": (8, 256 * (r // 8) + 128 * (r % 2) + 16 * (k // 4) + 4 * (r % 8 // 2) + k % 4),
        "col32_2r_4r4": (32, 1024 * (r // 32) + 256 * (r % 8 // 2) + 64 * (r % 32 // 8) + 32 * (r % 2) + k),
    }[order]
    ld = 32 * -(-rows // height) * height
    data = np.zeros(-(-columns // 32) * ld, matrix.dtype)
    data[c // 32 * ld + inside] = matrix
    return data
