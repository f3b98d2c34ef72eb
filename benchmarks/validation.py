"""From Parquet to the out-of-fold scores of five folds, beside Polars with LightGBM."""

from pathlib import Path

import numpy as np

from benchmarks.harness import CORES, Result, in_fresh_process, parquet_folder

FOLDS, ROUNDS = 5, 30
PARAMS = {"objective": "binary", "num_leaves": 63, "num_threads": CORES, "verbosity": -1}


def with_coltile(folder, rounds):
    import coltile as ct

    found = ct.cv(PARAMS, ct.read_parquet(folder, device="cpu"), label="label", folds=FOLDS, num_boost_round=rounds)
    return float(np.mean(found.predictions.select("prediction").to_arrow()["prediction"]))


def with_lightgbm(folder, rounds):
    """As `lightgbm.cv` does, it bins all rows once."""
    import lightgbm
    import polars

    frame = polars.read_parquet(Path(folder, "*.parquet"))
    labels, matrix = frame["label"].to_numpy(), frame.drop("label").to_numpy(order="c")
    del frame
    whole, scores = lightgbm.Dataset(matrix, labels, params=PARAMS).construct(), np.empty(len(labels))
    folds = np.random.default_rng(0).integers(0, FOLDS, len(labels))
    for test in (folds == number for number in range(FOLDS)):
        scores[test] = lightgbm.train(PARAMS, whole.subset(np.flatnonzero(~test)), rounds).predict(matrix[test])
    return float(scores.mean())


def run():
    from benchmarks.boosting import floats

    folder = parquet_folder("learnable", 1, lambda _: floats())
    # The first run fills the cache of kernels.
    _, ours = (
        in_fresh_process(with_coltile, folder, each, imports=["coltile.training.builtin"]) for each in (1, ROUNDS)
    )
    peer = in_fresh_process(with_lightgbm, folder, ROUNDS, imports=["lightgbm", "polars"])
    assert abs(ours.value - peer.value) < 0.01
    work, name = f"{FOLDS} folds of {ROUNDS} rounds on 1M x 32, with their scores", "Polars and LightGBM"
    return [
        Result(work, ours.seconds, "s", name, peer.seconds, 2),
        Result(f"{work}: peak", ours.peak_mib, "MiB", name, peer.peak_mib, 1),
    ]
