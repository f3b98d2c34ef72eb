"""Bin a folder of Parquet files once, save the store, and slice it."""

import tempfile
from pathlib import Path

from flights import FEATURES, write_flights

import coltile as ct

with tempfile.TemporaryDirectory() as folder:
    work = Path(folder)
    ds = ct.read_parquet(write_flights(work / "flights")).select(*FEATURES, "late")
    bins = ds.fit_bins(FEATURES)
    ds.bin(bins).save(work / "flights.coltile")

    binned = ct.open_store(work / "flights.coltile")
    print(binned)
    print(binned.histogram(["sched_dep_time", "distance", "wind_gust"]))

    origins = binned.histogram("origin", weights="late")["origin"]
    # Code 0 is for missing values, so category i is at i + 1.
    for code, name in enumerate(bins["origin"].categories, start=1):
        print(f"{name}: {origins.counts[code]:,} flights, {origins.sums['late'][code]:,.0f} late")

    print(binned.sample(0.1, seed=1).select("distance", "carrier").collect())
