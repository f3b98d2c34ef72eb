"""The CUDA kernels that take all columns of a batch, against plain NumPy and against the CPU's files."""

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile.binning.fitting import cuda as sketching
from coltile.columns.encoding import Form
from coltile.columns.encoding import cuda as encoding
from coltile.columns.hashing import mix, mix_on
from coltile.devices.cuda import BLOCK_THREADS, open_gpu
from tests.support import shim

LONG = sketching.CHUNK_ROWS + 13


@pytest.fixture(params=["small blocks", "real blocks", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param != "gpu":
        shim.require_compiler()
    backend = {
        "small blocks": shim.ShimBackend,
        "real blocks": lambda: shim.ShimBackend(block_threads=BLOCK_THREADS),
        "gpu": lambda: open_gpu(0),
    }[request.param]()
    with backend.activate():
        yield backend


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def floats(gpu, values, valid=None):
    infinity = int(np.array([np.inf], values.dtype).view(f"u{values.itemsize}")[0])
    mask = None if valid is None else gpu.upload(valid)
    return sketching.Values(gpu.upload(values), mask, 2 ** (8 * values.itemsize - 1) - 1, infinity)


def test_mix_is_the_hosts(gpu):
    keys = np.array([0, 1, 2**63, 2**64 - 1], np.uint64)
    assert gpu.download(mix_on(gpu, gpu.upload(keys), 0))[1] == 0xE220A8397B1DCDAF
    np.testing.assert_array_equal(gpu.download(mix_on(gpu, gpu.upload(keys), 2**64 - 5)), mix(keys, 2**64 - 5))


def test_tally_counts_and_collects_up_to_the_limit(gpu, rng):
    pool = np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 1.5, -1.5, 2.0])
    values, valid = rng.choice(pool, LONG), rng.random(LONG) < 0.7
    values[-1], valid[-1] = 3.0, True
    columns = [floats(gpu, values.astype(dtype), valid) for dtype in ("f2", "f4", "f8", "f8")]
    columns.append(floats(gpu, np.arange(1.0, LONG + 1)))
    *some, crowded = sketching.tally(gpu, columns, [6, 10**9, 5, None, 1])
    kept = values[valid]
    zeros, nans = (kept == 0).sum(), np.isnan(kept).sum()
    assert [each[:3] for each in some] == [(len(kept) - zeros - nans, zeros, nans)] * 4
    for each, dtype in zip(some, ("f2", "f4"), strict=False):
        assert sorted(each.distinct.view(dtype)) == [-np.inf, -1.5, 1.5, 2, 3, np.inf]
    assert (some[2].distinct, some[3].distinct, crowded) == (None, None, (LONG, 0, 0, None))


@pytest.mark.parametrize("copies", [1, 5_000])
def test_pick_takes_the_ordinary_rows_within_a_threshold(gpu, rng, copies):
    values, valid = rng.choice([0, np.nan, *range(1, 30)], LONG).astype("f4"), rng.random(LONG) < 0.9
    keys, is_ordinary = np.arange(LONG) // copies, valid & (values > 0)
    hashes = (mix(keys, 9) >> np.uint64(32)).astype(np.uint32)
    thresholds = [0, int(hashes.min()), 2**29, 2**32 - 1]
    columns = [floats(gpu, values, valid)] * 4
    samples = sketching.pick(gpu, columns, [int(is_ordinary.sum())] * 4, thresholds, gpu.upload(keys), 9)
    for threshold, sample in zip(thresholds, samples, strict=True):
        wanted = is_ordinary & (hashes <= threshold)
        assert sorted(zip(*sample, strict=True)) == sorted(zip(hashes[wanted], values[wanted], strict=True))


def test_small_forms_by_hand(gpu):
    codes = np.array([7, 7, 3, 7, 7, 7, 1], np.uint8)
    assert encoding.dominants_of(gpu, [gpu.upload(codes)])[0] == [(7, 2, 4)]
    forms = [Form("plain"), Form("nibbles"), Form("sparse", 7, 2, 2)]
    made = encoding.encode(gpu, [gpu.upload(codes)] * 3, forms, np.zeros((3, 1, 2), np.int64))
    expected = [[codes.tolist()], [[0x77, 0x73, 0x77, 0x01]], [[2, 4], [3, 1]]]
    assert [[array.tolist() for array in arrays] for arrays in made] == expected
    outs = [gpu.upload(np.full(7, 99, dtype)) for dtype in ("u4", "u1", "u2")]
    encoding.widen(gpu, [(form.encoding, arrays, 7) for form, arrays in zip(forms, made, strict=True)], outs)
    assert [out.tolist() for out in gpu.download_all(outs)] == [codes.tolist()] * 3


@pytest.mark.parametrize("rows", [1, 10, 70_001])
def test_both_backends_write_the_same_bytes(device, rng, rows, tmp_path):
    row = np.arange(rows)
    columns = {
        "nibbles": row % 15,
        "bytes": rng.random(rows),
        "wide": row % 300,
        "wide and sparse": np.where(row % 9, 0, row % 2_999),
        "just dominant": row % 10 // 7,
        "just not": row % 1000 < 699,
        "a long gap": (row == rows - 1) * 5,
        "gaps of two bytes": (row % 300 == 0) * 1,
        "bundled": (row % 300 == 1) * 1,
        "constant": row * 0,
    }
    kept = {"label": pa.array(row / 2, mask=row % 3 == 0), "text": pa.array(row % 5).cast(pa.string())}
    table = pa.table(columns | kept)
    bins = ct.from_arrow(table, device="cpu").fit_bins(list(columns), max_bins=400)
    files = []
    for number, each in enumerate(("cpu", device)):
        binned = ct.from_arrow(table, device=each, partition_rows=rows).bin(bins)
        binned.save(store := tmp_path / str(number))
        assert ct.open_store(store, device=each).codes().to_arrow().equals(binned.codes().to_arrow())
        files.append([file.read_bytes() for file in store.rglob("*.arrow")])
    assert len(files[0]) == 1
    assert files[0] == files[1]
