"""A year of a store: January's build, eleven appends, a new feature, a drift report and a compaction."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from flights import flights

import coltile as ct
from coltile import col

FEATURES = ["carrier", "tailnum", "dest", "distance", "sched_dep_time", "temp"]
year = flights().sort_by("month")


def month(number):
    return ct.from_arrow(year.filter(pc.field("month") == number)).select("month", "flight", "late", *FEATURES)


def live_a_year(path):
    january = month(1)
    store = january.bin(january.fit_bins(FEATURES, max_bins=20)).save(path)
    print(f"January: {store.count():,} flights of {len(store.bins['tailnum'].categories):,} aircraft")

    # Raw rows get the store's bins. New aircraft get codes of their own, and a warning tells what else is lost.
    for number in range(2, 13):
        with warnings.catch_warnings(record=True, action="always") as told:
            store = month(number).save(path, mode="append")
        if number == 7:
            print(*(f"July: {warning.message}" for warning in told), sep="\n")
    print(f"December: {store.count():,} flights of {len(store.bins['tailnum'].categories):,} aircraft")

    # Only this column is written, and `match` makes sure that the rows line up.
    speed = ct.from_arrow(year).with_columns(speed=col("distance") / col("air_time") * 60).select("flight", "speed")
    store = speed.bin(speed.fit_bins("speed", max_bins=20)).save(
        path, mode="update", match="flight", by_position=True
    )

    winter, summer = (store.filter(col("month") == number).histogram() for number in (1, 7))
    drift = winter.drift(summer).to_pandas().set_index("feature")
    print(f"\nFrom January to July:\n{drift.round(3)}\n")

    # January's bins cannot tell summer's temperatures apart, so that one column is binned again.
    temp = ct.from_arrow(year).select("flight", "temp")
    temp.bin(temp.fit_bins("temp", max_bins=20)).save(path, mode="update", match="flight", by_position=True)

    files = len(list(path.glob("*/*.arrow")))
    store = ct.compact_store(path)
    print(f"Compacted {files} files into {len(list(path.glob('*/*.arrow')))}")
    print(store.head(3).to_pandas().to_string())
    return store, drift


def check_with_pandas(store, drift):
    frame, stored = year.to_pandas(), store.codes().to_arrow().to_pandas()
    frame["speed"] = frame["distance"] / frame["air_time"] * 60
    codes = {}
    for name, bins in store.bins.items():
        if bins.categorical:
            found = pd.Categorical(frame[name], bins.categories)
        else:
            found = pd.cut(frame[name], [-np.inf, *bins.edges, np.inf], right=False).array
        codes[name] = found.codes + 1
    print("\ncodes agree with pandas:", all((stored[name] == codes[name]).all() for name in codes))
    print("no aircraft was lost:", ((stored["tailnum"] == 0) == frame["tailnum"].isna()).all())
    shares = pd.crosstab(codes["speed"], frame["month"], normalize="columns")
    psi = ((shares[1] - shares[7]) * np.log(shares[1] / shares[7])).sum()
    print("drift agrees with pandas:", np.isclose(drift["psi"]["speed"], psi))


with tempfile.TemporaryDirectory() as folder:
    check_with_pandas(*live_a_year(Path(folder, "flights.coltile")))
