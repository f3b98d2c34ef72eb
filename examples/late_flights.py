"""One project, from raw files to a served record: which flights will arrive late?

It derives features, tunes, cross-validates and evaluates by airport, and checks each step against pandas and
scikit-learn, which it needs for that alone.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from flights import write_flights
from sklearn.metrics import roc_auc_score

import coltile as ct
from coltile import col

ALLIANCES = pa.table({"carrier": ["AA", "DL", "UA", "US"], "alliance": ["oneworld", "SkyTeam", "Star", "Star"]})
FEATURES = ["weekday", "departure", "log_distance", "wind_gust", "alliance", "month", "visib", "origin", "dest"]
ROUNDS = 15
SERVE = """
import datetime, json, sys
import coltile

record = json.loads(sys.argv[2])
record["time_hour"] = datetime.datetime.fromisoformat(record["time_hour"])
print(coltile.load_model(sys.argv[1]).predict(record)[0])
"""


def prepared(flights):
    """The model keeps these steps, so they are written once."""
    return flights.join(ALLIANCES, on="carrier").with_columns(
        weekday=col("time_hour").dt.weekday(),
        departure=col("hour") + col("minute") / 60,
        log_distance=col("distance").log(),
        wind_gust=col("wind_gust").fill_null(0),
    )


def main(folder):
    source = write_flights(folder / "flights")
    rows = prepared(ct.read_parquet(source)).filter(col("late").is_not_null()).select(*FEATURES, "late")
    store = rows.bin(rows.fit_bins(FEATURES)).save(folder / "flights.coltile")

    frame = pd.read_parquet(source).dropna(subset="late").reset_index(drop=True)
    labels, departures = frame["late"].astype(bool), rows.select("departure").to_pandas()["departure"]
    print(f"features agree with pandas: {np.allclose(departures, frame['hour'] + frame['minute'] / 60)}")

    train, test = store.kfold(5, stratify="late")[0]
    trials = [
        {"objective": "binary", "metric": "auc", "learning_rate": 0.3, "num_leaves": each} for each in (7, 63)
    ]
    params = max(
        trials,
        key=lambda trial: ct.train(trial, train, label="late", evals=[test], num_boost_round=ROUNDS).best_score,
    )
    print(f"the best trial has {params['num_leaves']} leaves")

    found = ct.cv(params, store, label="late", folds=3, num_boost_round=ROUNDS)
    out_of_fold = roc_auc_score(labels, found.predictions.select("prediction").to_pandas()["prediction"])
    print(found)
    print(f"folds agree with scikit-learn: {abs(out_of_fold - np.mean(found.scores)) < 1e-3}")

    earlier, later = store.split("month", 11)
    model = ct.train(params, earlier, label="late", num_boost_round=ROUNDS)
    by_airport = model.evaluate(later, label="late", metrics="auc", by="origin").to_pandas()
    frame["chance"] = model.predict(frame)
    expected = [
        roc_auc_score(labels[each.index], each["chance"])
        for _, each in frame[frame["month"] >= 11].groupby("origin")
    ]
    print(by_airport)
    print(f"airports agree with scikit-learn: {np.allclose(by_airport['auc'], expected, atol=1e-4)}")

    model.save(folder / "late.model")
    record = frame.loc[:0, list(model.inputs)].to_json(orient="records", date_format="iso", lines=True)
    served = subprocess.check_output([sys.executable, "-c", SERVE, folder / "late.model", record], text=True)
    is_same = float(served) == model.predict(store.slice(0, 1))[0]
    print(f"a raw record gets its row's score in a new process: {is_same}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
