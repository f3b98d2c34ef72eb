"""The models and bins that the first release wrote into the folder beside this file. They may never change.

`python -m tests.data.release1 FOLDER`, run on that release, shows how they were made.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

import coltile as ct

FOLDER = Path(__file__).with_name("release1-models")
FEATURES = ["size", "count", "day", "wood"]
PARAMETERS = {
    "xgboost": {"objective": "binary:logistic", "max_depth": 3, "nthread": 1},
    "lightgbm": {
        "objective": "binary",
        "num_leaves": 6,
        "min_data_per_group": 5,
        "num_threads": 1,
        "verbosity": -1,
    },
}


def training_rows():
    row = np.arange(400)
    size, count, day, wood = row * 37 % 101 / 8, row % 7, row * 13 % 30, row % 3
    return pa.table(
        {
            "size": pa.array(size, mask=row % 11 == 0),
            "count": count,
            "day": pa.array(day.astype(np.int32) + 19_000).cast(pa.date32()),
            "wood": np.array(["oak", "elm", "ash"])[wood],
            "y": size + 2 * count + day / 4 + 6 * (wood == 1) > 18,
        }
    )


def scored_rows():
    """With missing values, an unseen label, and values outside the fitted range."""
    return pa.table(
        {
            "size": [0.0, 6.25, 12.5, None, float("nan"), -3.0, 99.0, 7.0],
            "count": [0, 3, 6, 2, 5, None, 40, 4],
            "day": pa.array([19_000, 19_015, 19_029, 19_020, None, 0, 30_000, 19_003], pa.date32()),
            "wood": ["oak", "elm", "ash", "elm", "oak", "yew", None, "ash"],
        }
    )


def write(folder):
    from coltile.interop import lightgbm, xgboost

    ds = ct.from_arrow(training_rows())
    bins = ds.fit_bins(FEATURES, max_bins=16)
    (folder / "bins.json").write_text(bins.to_json())
    predictions = {}
    for name, trainer in {"xgboost": xgboost, "lightgbm": lightgbm}.items():
        model = trainer.train(PARAMETERS[name], ds.bin(bins), label="y", num_boost_round=4)
        model.save(folder / f"{name}.model")
        predictions[name] = model.predict(scored_rows()).tolist()
    codes = ct.from_arrow(scored_rows()).bin(bins).to_arrow().to_pydict()
    (folder / "expected.json").write_text(json.dumps({"codes": codes, "predictions": predictions}) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
