"""A store and models in format 3, in the folder beside this file, which later releases must open as they are.

`python -m tests.data.release3 FOLDER`, run on the release that brought that format, shows how they were made.
"""

import json
import sys
from pathlib import Path

import pyarrow as pa

import coltile as ct
from coltile import col, when

FOLDER = Path(__file__).with_name("release3")
MODELS = ["regression", "multiclass"]
SIZES = {"ash": 3.5, "elm": 1.0, "oak": 7.25}


def raw_rows(rows=range(300)):
    return pa.table(
        {
            "when": pa.array([row * 5000 for row in rows], pa.timestamp("s", "Asia/Tokyo")),
            "amount": [None if row % 11 == 0 else row * 37 % 101 for row in rows],
            "tree": [("ash", "elm", "oak", "yew")[row * 7 % 13 % 4] for row in rows],
        }
    )


def prepared(table):
    """With a calendar part, a lookup, a choice, and a feature that takes the place of its input."""
    sizes = pa.table({"tree": list(SIZES), "size": list(SIZES.values())})
    ds = ct.from_arrow(table, device="cpu").join(sizes, on="tree")
    ds = ds.with_columns(hour=col("when").dt.hour(), amount=col("amount").fill_null(0) * 2)
    is_large = (col("amount") > 100) & (col("size") > 2)
    return ds.with_columns(y=when(col("hour") > 11).then(2).when(is_large).then(1).otherwise(0))


def write(folder):
    ds = prepared(raw_rows())
    store = ds.bin(ds.fit_bins(["amount", "hour", "size", "tree"], max_bins=32)).save(folder / "store")
    expected = {}
    for objective in MODELS:
        params = {"objective": objective, "num_leaves": 6, "learning_rate": 0.5}
        model = ct.train(params, store, label="y", evals=[store], num_boost_round=3)
        model.save(folder / f"{objective}.model")
        expected[objective] = model.predict(prepared(raw_rows(range(300, 312)))).tolist()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
