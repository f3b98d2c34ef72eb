"""Rows for every task, and the four trainers under one vocabulary."""

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct

FEATURES = ["x", "shop", "noise", "day"]
TRAINERS = ["coltile", "lightgbm", "xgboost", "catboost"]
_OBJECTIVES = {
    "xgboost": {"binary": "binary:logistic", "multiclass": "multi:softprob", "regression": "reg:squarederror"},
    "catboost": {"binary": "Logloss", "multiclass": "MultiClass", "regression": "RMSE"},
}


def shop_rows(rows=1500):
    """They come in the order of `day`, which matters. Some have no `late`."""
    random = np.random.default_rng(3)
    x, shop, day = random.normal(size=rows), random.choice(["a", "b", "c"], rows), np.arange(rows) * 50 // rows
    amount = 2 * x + (shop == "b") + day / 15 - 2 + random.normal(size=rows)
    return pa.table(
        {
            "x": x,
            "shop": pa.array(shop, mask=random.random(rows) < 0.1),
            "noise": random.random(rows),
            "day": day,
            "amount": amount,
            "late": pa.array(amount > 0, mask=random.random(rows) < 0.1),
            "size": np.array(["low", "mid", "top"])[np.digitize(amount, [-1, 1])],
            "grade": np.digitize(amount, [-1, 1]),
            "query": np.arange(rows) // 13,
            "w": 2 * random.random(rows),
        }
    )


def training(trainer, task):
    """The trainer's `train`, and its parameters."""
    if trainer == "coltile":
        return ct.train, {"objective": task, "num_threads": 1, "learning_rate": 0.3}
    pytest.importorskip(trainer)
    train = pytest.importorskip(f"coltile.interop.{trainer}").train
    if trainer == "lightgbm":
        return train, {"objective": task, "num_threads": 1, "verbosity": -1}
    if trainer == "xgboost":
        return train, {"objective": _OBJECTIVES[trainer][task], "nthread": 1}
    quiet = {"thread_count": 1, "logging_level": "Silent", "allow_writing_files": False}
    return train, {"loss_function": _OBJECTIVES[trainer][task], **quiet}
