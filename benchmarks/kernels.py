"""The hot loops through the public API, on one thread, beside NumPy, Polars and scikit-learn."""

from dataclasses import astuple
from functools import partial

import numpy as np
import pyarrow as pa

import coltile as ct
from benchmarks.harness import Result, best_of, in_fresh_process

ROWS = 2_000_000
COLUMNS = 32


def result(work, ours, peer_name, peer, target, arrays):
    """The floor is a copy of `arrays` into memory that is already mapped."""
    outs = [np.empty_like(array) for array in arrays]
    times = best_of([ours, peer, lambda: [np.copyto(out, array) for out, array in zip(outs, arrays, strict=True)]])
    ours_ms, peer_ms, floor_ms = (1000 * seconds for seconds in times)
    return Result(work, ours_ms, "ms", peer_name, peer_ms, target, floor_ms, "copy")


def binning():
    values = np.random.default_rng(0).normal(size=ROWS).astype(np.float32)
    ds = ct.from_arrow(pa.table({"x": values}), device="cpu")
    bins, store = ds.fit_bins(), ds.collect()
    peer = partial(np.searchsorted, bins["x"].edges, values, side="right")
    assert (store.bin(bins)["x"].values == peer() + 1).all()
    yield result("bin one float32 column", partial(store.bin, bins), "np.searchsorted", peer, 15, [values])


def _codes():
    """A store of 32 binned columns and two weights, and the codes as NumPy arrays."""
    random = np.random.default_rng(0)
    names = [f"f{number}" for number in range(COLUMNS)]
    table = pa.table(
        {name: random.normal(size=ROWS).astype(np.float32) for name in [*names, "gradient", "hessian"]}
    )
    ds = ct.from_arrow(table, device="cpu")
    store = ds.bin(ds.fit_bins(names)).collect()
    return store, names, [store[name].values for name in names]


def gathering():
    import polars as pl

    store, names, codes = _codes()
    store, frame, random = (
        store.select(*names),
        pl.DataFrame(dict(zip(names, codes, strict=True))),
        np.random.default_rng(1),
    )
    indices = {f"{share:.0%} sorted": np.flatnonzero(random.random(ROWS) < share) for share in (0.8, 0.5, 0.1)}
    indices["50% in random order"] = random.integers(0, ROWS, ROWS // 2)
    for (name, rows), target in zip(indices.items(), (1.5, 1.5, 1, 1), strict=True):
        # Polars gets the index in its own type, so that it converts nothing.
        out, peer = store.take(rows), partial(frame.__getitem__, pl.Series(rows, dtype=pl.UInt32))
        assert pl.DataFrame(out.codes()).equals(peer())
        copied = [column[: len(rows)] for column in codes]
        yield result(
            f"take(out=), {name}", partial(store.take, rows, out=out), "Polars gather", peer, target, copied
        )


# How NumPy makes each order from a columns-by-rows array: split both axes, then permute the pieces.
PERMUTATIONS = {
    "col32": ((32, ROWS), (1, 0)),
    "col4_4r2_8c_cann": ((8, 4, ROWS // 8, 4, 2), (2, 3, 0, 4, 1)),
    "col4_4r2_8c_cublas": ((8, 4, ROWS // 8, 4, 2), (2, 4, 0, 3, 1)),
    "col32_2r_4r4": ((32, ROWS // 32, 4, 4, 2), (1, 3, 2, 4, 0)),
}


def layouts():
    store, names, codes = _codes()
    store, matrix = store.select(*names), np.stack(codes)
    for order, (shape, axes) in PERMUTATIONS.items():
        peer = matrix.reshape(shape).transpose(axes).copy
        assert (store.to_layout(order).data == peer().ravel()).all()
        yield result(f"layout {order}", partial(store.to_layout, order), "NumPy transpose", peer, 2, codes)


def histograms():
    from sklearn.ensemble._hist_gradient_boosting.histogram import HistogramBuilder

    store, names, codes = _codes()
    weights = ["gradient", "hessian"]
    builder = HistogramBuilder(np.stack(codes).T, 256, *(store[name].values for name in weights), False, 1)
    ours = partial(store.histogram, weights=weights)
    peer = partial(builder.compute_histograms_brute, np.arange(ROWS, dtype=np.uint32))
    assert np.allclose(np.asarray(peer())["sum_gradients"][0], ours()[names[0]].sums["gradient"])
    yield result("histogram with two weights", ours, "scikit-learn", peer, 1, codes)


def measure():
    return [astuple(each) for family in (binning, gathering, layouts, histograms) for each in family()]


def run():
    env = {"POLARS_MAX_THREADS": "1", "COLTILE_KERNELS": "compiled"}
    return [Result(*row) for row in in_fresh_process(measure, cores=1, env=env).value]
