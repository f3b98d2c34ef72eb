"""Run one coltile command on workers that Slurm starts, and release them afterwards.

    python deploy/slurm.py --interface ib0 --jobs 4 build /shared/flights /shared/flights.coltile

It needs dask-jobqueue and cryptography. The queue, the account and the time limit come from dask-jobqueue's own
configuration, under `jobqueue.slurm`.
"""

import argparse
import shlex
import sys
from pathlib import Path

import dask
from dask_jobqueue import SLURMCluster
from distributed import Client

import coltile.cli

SETTINGS = str(Path(__file__).resolve().with_name("dask.yaml"))


def slurm_cluster(interface, cores, memory):
    """A scheduler in this process, and the script of a worker's job. Nothing is submitted yet."""
    return SLURMCluster(
        cores=cores,
        processes=1,
        memory=memory,
        interface=interface,
        # Other users share the network, so only holders of this run's temporary key may connect.
        security=True,
        shared_temp_directory="~",
        scheduler_options={"dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--dashboard-address", "127.0.0.1:0"],
        job_script_prologue=[
            f"export DASK_CONFIG={shlex.quote(SETTINGS)}",
            # The environment may be read-only, and each worker would then compile the kernels again.
            'export NUMBA_CACHE_DIR="${NUMBA_CACHE_DIR:-$HOME/.cache/coltile}"',
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--interface", required=True, help="the private network's interface, on every node")
    parser.add_argument("--jobs", type=int, default=2, help="how many jobs to submit, each of one worker")
    parser.add_argument("--cores", type=int, default=4, help="for each job")
    parser.add_argument("--job-memory", default="8GiB", help="for each job")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the arguments of coltile")
    args = parser.parse_args()
    if not args.command:
        parser.error("name a coltile command, such as build SOURCE DEST")

    dask.config.update_defaults(dask.config.collect([SETTINGS], env={}))
    with slurm_cluster(args.interface, args.cores, args.job_memory) as cluster, Client(cluster) as client:
        cluster.scale(jobs=args.jobs)
        # A job is cut up for the workers that are there when it starts.
        client.wait_for_workers(args.jobs)
        return coltile.cli.main(args.command)


if __name__ == "__main__":
    sys.exit(main())
