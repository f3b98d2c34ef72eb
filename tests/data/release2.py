"""The models and bins that the second release wrote into the folder beside this file. They may never change.

`python -m tests.data.release2 FOLDER`, run on that release, shows how they were made.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

import coltile as ct
from tests.data import release1

FOLDER = Path(__file__).with_name("release2-models")
GRADES = ["high", "low", "mid"]
_SMALL = {
    "xgboost": {"max_depth": 2, "nthread": 1},
    "lightgbm": {"num_leaves": 4, "min_data_per_group": 5, "num_threads": 1, "verbosity": -1},
    "catboost": {"depth": 3, "max_ctr_complexity": 1, "thread_count": 1, "verbose": False},
}
_OBJECTIVES = {
    "xgboost": {"classes": "multi:softprob", "offset": "count:poisson"},
    "lightgbm": {"classes": "multiclass", "offset": "poisson"},
    "catboost": {"classes": "MultiClass", "offset": "Poisson"},
}
_COLUMNS = {"classes": {"label": "grade"}, "offset": {"label": "claims", "offset": "log_years"}}
MODELS = [f"{trainer}-{task}" for trainer in _SMALL for task in _COLUMNS]
"""Those with classes are in format 1, and those with an offset in format 2."""


def training_rows():
    table, row = release1.training_rows(), np.arange(400)
    level = 2 * (row % 3 == 1) + (row % 7 > 3) + (row * 37 % 101 > 60)
    columns = {
        "grade": np.array(GRADES)[level % 3],
        "claims": level * (1 + row % 2),
        "log_years": np.log(1 + row % 2),
    }
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})


def scored_rows():
    return release1.scored_rows().append_column("log_years", pa.array(np.arange(8) / 4 - 1))


def write(folder):
    ds = ct.from_arrow(training_rows())
    # With a code for other categories, the bins are in their format 2.
    bins = ds.fit_bins(release1.FEATURES, max_bins=16, max_categories=2, other=True)
    (folder / "bins.json").write_text(bins.to_json() + "\n")
    expected = {"codes": ct.from_arrow(release1.scored_rows()).bin(bins).to_arrow().to_pydict()}
    for name in MODELS:
        trainer, task = name.split("-")
        params = _SMALL[trainer] | {"objective": _OBJECTIVES[trainer][task], "learning_rate": 0.3}
        model = importlib.import_module(f"coltile.interop.{trainer}").train(
            params, ds.bin(bins), evals=[ds], num_boost_round=3, **_COLUMNS[task]
        )
        model.save(folder / f"{name}.model")
        scores = model.predict(scored_rows()).tolist()
        expected[name] = {"scores": scores, "best_score": model.best_score, "best_iteration": model.best_iteration}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
