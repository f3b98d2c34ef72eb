"""Build a store on a Dask cluster, and see that its bins and samples are those of a single process.

With no arguments it starts two local workers. To use your own cluster, give the scheduler's address and a folder
that the workers see too:  python examples/cluster_job.py tcp://scheduler:8786 /shared
"""

import sys
import tempfile
from pathlib import Path

from distributed import Client
from flights import FEATURES, write_flights

import coltile as ct


def main(address=None, shared=None):
    local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with tempfile.TemporaryDirectory(dir=shared) as folder:
        work = Path(folder)
        ds = ct.read_parquet(write_flights(work / "flights"), memory="64MiB").select(*FEATURES, "late")

        # Every job inside this block runs on the cluster.
        with Client(address) if address else Client(**local):
            bins = ds.fit_bins(FEATURES)
            print(ds.bin(bins).explain())
            bag = ds.bin(bins).save(work / "flights.coltile").sample(0.5, seed=1).to_arrow()

        print(f"the bag has {bag.num_rows:,} rows")
        print("same bins without the cluster:", ds.fit_bins(FEATURES) == bins)
        print("same bag without the cluster:", ds.bin(bins).sample(0.5, seed=1).to_arrow().equals(bag))


if __name__ == "__main__":
    main(*sys.argv[1:])
