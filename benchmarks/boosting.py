"""From a store to a model: the built-in trainer against LightGBM and XGBoost, on the same bins and two threads.

A peer's time includes building its container from the store. Its quickest of several settings counts.
"""

import importlib
import shutil
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import coltile as ct
from benchmarks.harness import CORES, DATA, Result, in_fresh_process, synthetic_table
from examples import flights

LEAVES = 63
SMALL_MEMORY_MIB = 64
XGBOOST_OBJECTIVES = {"binary": "binary:logistic", "multiclass": "multi:softprob", "lambdarank": "rank:ndcg"}
SETTINGS = {
    "lightgbm": {
        "LightGBM, by rows": {"force_row_wise": True},
        "LightGBM, by columns": {"force_col_wise": True},
        "LightGBM, quantized": {"use_quantized_grad": True},
    },
    "xgboost": {
        "XGBoost, best first": {"grow_policy": "lossguide"},
        "XGBoost, by depth": {"grow_policy": "depthwise"},
    },
}


def _signal(table, seed):
    """A noisy function of a dozen features, with interactions."""
    x = [np.nan_to_num(table[f"f{number}"].to_numpy()) for number in range(12)]
    smooth = x[0] + np.sin(2 * x[4]) + np.log(x[1]) * (x[2] - 0.5) + x[8] * (x[3] > 9) + np.minimum(x[5], 3) * x[6]
    return smooth + (x[7] - x[11]) / 10 - 0.7 + np.random.default_rng([seed, 1]).logistic(size=len(table))


def floats(rows=1_000_000, columns=32, seed=0):
    table = synthetic_table(rows, columns, seed)
    return table.append_column("label", pa.array(_signal(table, seed) > 0))


def late_flights():
    table = flights.flights()
    return (
        table.filter(table["late"].is_valid()).select([*flights.FEATURES, "late"]).rename_columns({"late": "label"})
    )


def one_hot(rows=500_000, variables=10, values=50):
    random, columns, signal = np.random.default_rng(0), {}, 0
    for variable in range(variables):
        drawn = random.integers(0, values, rows)
        signal = signal + random.normal(size=values)[drawn]
        columns |= {f"v{variable}={value}": drawn == value for value in range(values)}
    return pa.table(columns | {"label": signal + random.logistic(size=rows) > 0})


def graded(rows, edges, **columns):
    table = synthetic_table(rows, 32, 0)
    return pa.table(
        {
            **dict(zip(table.column_names, table.columns, strict=True)),
            **columns,
            "label": np.digitize(_signal(table, 0), edges),
        }
    )


class Work(NamedTuple):
    title: str
    tables: object
    """It gives the parts of the rows."""
    objective: str
    rounds: int
    targets: dict


WORKS = {
    "floats": Work(
        "4M x 32 floats", lambda: (floats(seed=n) for n in range(4)), "binary", 20, {"lightgbm": 2, "xgboost": 1.5}
    ),
    "flights": Work("the flights", lambda: [late_flights()], "binary", 100, {"lightgbm": 1.3, "xgboost": 1.3}),
    "wide": Work("50,000 x 2,000 floats", lambda: [floats(50_000, 2_000)], "binary", 10, {"lightgbm": 1}),
    "one-hot": Work("500,000 x 500 one-hot", lambda: [one_hot()], "binary", 30, {"lightgbm": 1}),
    "ranking": Work(
        "500,000 x 32 in queries of 100",
        lambda: [graded(500_000, [0.5, 2, 3.5, 5], query=np.arange(500_000) // 100)],
        "lambdarank",
        20,
        {"lightgbm": 1},
    ),
    "classes": Work(
        "500,000 x 32, 10 classes", lambda: [graded(500_000, np.arange(-4, 5))], "multiclass", 6, {"lightgbm": 1}
    ),
}


def store_of(name, tables):
    """Built once."""
    if not (path := DATA / f"boosting-{name}.coltile").exists():
        ds = ct.concat([ct.from_arrow(table, device="cpu") for table in tables()])
        shutil.rmtree(draft := path.with_suffix(".draft"), ignore_errors=True)
        ds.bin(ds.fit_bins([name for name in ds.schema.names if name not in ("label", "query")])).save(draft)
        draft.rename(path)
    return path


def train(trainer, path, objective, rounds, settings=None, options=None):
    """Returns the rows."""
    ds = ct.open_store(path, device="cpu")
    params = {"objective": objective, "num_leaves": LEAVES, "num_threads": CORES, "verbosity": -1}
    if trainer == "xgboost":
        params = {"objective": XGBOOST_OBJECTIVES[objective], "max_leaves": LEAVES, "max_depth": 0, "eta": 0.1}
        params |= {"nthread": CORES}
    function = ct.train if trainer == "coltile" else importlib.import_module(f"coltile.interop.{trainer}").train
    group = "query" if objective == "lambdarank" else None
    function(params | (settings or {}), ds, label="label", group=group, num_boost_round=rounds, **options or {})
    return ds.count()


def timed(trainer, *arguments):
    module = "coltile.training.builtin" if trainer == "coltile" else f"coltile.interop.{trainer}"
    return in_fresh_process(train, trainer, *arguments, imports=[module])


def _against_peers(name, work):
    path = store_of(name, work.tables)
    # This fills the cache of kernels.
    timed("coltile", path, work.objective, 1)
    ours = timed("coltile", path, work.objective, work.rounds)
    for trainer, target in work.targets.items():
        peers = {
            name: timed(trainer, path, work.objective, work.rounds, each).seconds
            for name, each in SETTINGS[trainer].items()
        }
        print(f"{work.title}: " + ", ".join(f"{name} {seconds:.3g} s" for name, seconds in peers.items()))
        quickest = min(peers, key=peers.get)
        yield Result(
            f"train {work.rounds} rounds on {work.title}", ours.seconds, "s", quickest, peers[quickest], target
        )


def _in_little_memory(rounds=10):
    few, many = (
        store_of(f"{files}M", lambda files=files: (floats(seed=n) for n in range(files))) for files in (1, 8)
    )
    options = {"memory": f"{SMALL_MEMORY_MIB}MiB"}
    small, spilled = (timed("coltile", path, "binary", rounds, None, options) for path in (few, many))
    ample = timed("coltile", many, "binary", rounds)
    external = timed("xgboost", many, "binary", rounds, {"grow_policy": "depthwise"}, {"external_memory": True})
    work = f"train {rounds} rounds on 8M x 32 in {SMALL_MEMORY_MIB} MiB"
    yield Result(work, spilled.seconds, "s", "itself, in memory", ample.seconds, 0.5)
    yield Result(work, spilled.seconds, "s", "XGBoost, external memory", external.seconds, 3)
    yield Result(f"{work}: peak", spilled.peak_mib, "MiB", "XGBoost, external memory", external.peak_mib)
    growth = round(spilled.peak_mib - small.peak_mib)
    yield Result(f"{work}: peak, less that on 1M rows", growth, "MiB", target=SMALL_MEMORY_MIB)


def run():
    for name, work in WORKS.items():
        yield from _against_peers(name, work)
    yield from _in_little_memory()
