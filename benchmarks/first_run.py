"""The README's example as a whole process, with and without compiled kernels, beside pandas and LightGBM."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from shutil import rmtree

from benchmarks.harness import ROOT, Result, best_of
from examples.flights import write_flights

EXAMPLE = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
WITHOUT_COLTILE = """
import lightgbm, pandas as pd
from sklearn.model_selection import train_test_split

flights = pd.read_parquet("flights")
features = flights[["distance", "sched_dep_time", "temp", "carrier", "dest"]]
features = features.astype({"carrier": "category", "dest": "category"})
labels = flights["late"].dropna().astype(int)
train, test = train_test_split(labels.index, test_size=0.2, stratify=labels)
train, test = (lightgbm.Dataset(features.loc[rows], labels[rows]) for rows in (train, test))
model = lightgbm.train({"objective": "binary", "metric": "auc"}, train, valid_sets=[test])
flights[["flight", "time_hour"]].assign(prediction=model.predict(features)).to_parquet("scores.parquet")
"""
LOOK = "import coltile as ct; ds = ct.read_parquet('flights'); ds.head(); ds.describe()"


def run():
    with tempfile.TemporaryDirectory() as folder:
        write_flights(Path(folder, "flights"))

        def seconds(code):
            for made in ("flights.coltile", "scores"):
                rmtree(Path(folder, made), ignore_errors=True)
            env = os.environ | {"NUMBA_CACHE_DIR": str(Path(folder, "kernels"))}
            options = {"cwd": folder, "env": env, "check": True, "capture_output": True}
            return best_of([lambda: subprocess.run([sys.executable, "-c", code], **options)], 1)[0]

        peer, look = min(seconds(WITHOUT_COLTILE) for _ in range(2)), seconds(LOOK)
        cold, warm = seconds(EXAMPLE), seconds(EXAMPLE)
    return [
        Result("the README's example, with no kernel compiled", cold, "s", "pandas and LightGBM", peer, 0.4),
        Result("the same again", warm, "s", "pandas and LightGBM", peer),
        Result("import, `head()` and `describe()`, with no kernel compiled", look, "s"),
    ]
