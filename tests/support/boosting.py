"""Rows for the built-in trainer, and references for it that share no code with it."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

import coltile as ct

FEATURES = ["smooth", "steps", "holes", "kind", "pair", "noise"]
CATEGORICAL = ["kind", "pair"]
SAMPLING = {"bagging_fraction": 0.7, "bagging_freq": 2, "feature_fraction": 0.8, "feature_fraction_bynode": 0.7}
CASES = {
    "binary": ({"objective": "binary", "metric": ["auc", "binary"]}, {"label": "yes", "weight": "weight"}),
    "sampled": ({"objective": "tweedie", **SAMPLING}, {"label": "count", "offset": "start"}),
    "classes": ({"objective": "multiclass", "num_leaves": 8}, {"label": "class"}),
    "quantile": ({"objective": "quantile", "num_leaves": 8}, {"label": "real", "weight": "weight"}),
    "ranking": ({"objective": "lambdarank"}, {"label": "class", "group": "query"}),
}
"""Parameters, and the columns' roles."""


def rows(count=3000, seed=0):
    """Features of each kind, and labels for every objective."""
    rng = np.random.default_rng(seed)
    smooth, holes, noise = rng.normal(size=(3, count))
    steps, kind, pair = (rng.integers(0, values, count) for values in (12, 14, 3))
    is_hole = rng.random(count) < 0.2
    effects = np.random.default_rng(99).normal(size=14)
    signal = (
        np.sin(2 * smooth) + steps / 8 * (smooth > 0) + np.where(is_hole, 1, holes / 2) + effects[kind] + pair / 3
    )
    signal = signal - 1 + rng.normal(size=count) / 2
    return pa.table(
        {
            "smooth": smooth,
            "steps": steps,
            "holes": pa.array(holes, mask=is_hole),
            "kind": pa.array([f"k{each:02}" for each in kind], mask=rng.random(count) < 0.03),
            "pair": [f"p{each}" for each in pair],
            "noise": noise,
            "real": signal.astype(np.float32),
            "count": rng.poisson(np.exp(signal / 2)),
            "positive": np.exp(signal / 2).astype(np.float32),
            "chance": (1 / (1 + np.exp(-signal))).astype(np.float32),
            "yes": signal > 0.5,
            "class": np.digitize(signal, [-1, 0, 1]),
            "weight": rng.uniform(0.2, 3, count).astype(np.float32),
            "start": rng.normal(size=count) / 4,
            "query": np.cumsum(rng.random(count) < 0.05),
        }
    )


def binned(table, features=FEATURES, bins=None, max_bins=32, **settings):
    ds = ct.from_arrow(table, **{"device": "cpu"} | settings)
    return ds.bin(bins or ds.fit_bins(features, max_bins=max_bins))


def code_matrix(ds):
    """Rows by features of the codes, with NaN for missing."""
    table = ds.codes().select(*ds.bins).to_arrow()
    codes = np.column_stack([column.to_numpy() for column in table.columns]).astype(np.float64)
    return np.where(codes == 0, np.nan, codes)


def text_of(model):
    """All of a model's trees, with every digit."""
    with TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model"))
        return json.loads(path.read_bytes().partition(b"\n")[2])["model"]


def outcome(case, ds, num_threads=0, rounds=4, **arguments):
    """The trees and the metrics of one of `CASES`."""
    (params, roles), metrics = CASES[case], {}
    evals = [(ds, "all"), (ds.filter(ct.col("query") % 3 == 0), "some")]
    params = params | {"num_threads": num_threads}
    model = ct.train(params, ds, **roles, evals=evals, num_boost_round=rounds, evals_result=metrics, **arguments)
    return text_of(model), metrics


def naive_tree(codes, gradients, hessians, leaves, least_rows=20, l2=0.0):
    """Each row's output in a best-first tree on numeric codes. Every split is tried on the rows themselves."""

    def score(rows):
        return gradients[rows].sum() ** 2 / (hessians[rows].sum() + l2)

    def splits(rows, feature):
        column = codes[rows, feature]
        for last_left in np.unique(column[~np.isnan(column)]):
            for missing_left in (True, False):
                left = np.where(np.isnan(column), missing_left, column <= last_left)
                if least_rows <= left.sum() <= len(rows) - least_rows:
                    gain = score(rows[left]) + score(rows[~left]) - score(rows)
                    if gain > 0:
                        yield gain, feature, (rows[left], rows[~left])

    def leaf(rows, features):
        """As in LightGBM, a feature that cannot split a node is not tried below it."""
        found = [split for feature in features for split in splits(rows, feature)]
        gain, _, children = max(found, key=lambda split: split[0], default=(0, None, ()))
        return gain, children, {feature for _, feature, _ in found}, rows

    open_leaves = [leaf(np.arange(len(codes)), range(codes.shape[1]))]
    while len(open_leaves) < leaves and (best := max(open_leaves, key=lambda each: each[0]))[0] > 0:
        _, children, features, _ = best
        open_leaves = [each for each in open_leaves if each is not best] + [
            leaf(each, features) for each in children
        ]
    outputs = np.empty(len(codes))
    for *_, rows in open_leaves:
        outputs[rows] = -gradients[rows].sum() / (hessians[rows].sum() + l2)
    return outputs
