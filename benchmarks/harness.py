"""What all benchmarks share: results, fresh processes, and the synthetic table."""

import importlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("COLTILE_BENCH_DATA", ROOT / "build" / "bench"))
"""Generated inputs stay here between runs."""
CORES = 2


@dataclass(frozen=True)
class Result:
    """One row of the table. Without a peer it is a plain figure."""

    work: str
    ours: float
    unit: str
    """"s", "ms", "MiB", "%" or "requests". Less is better."""
    peer_name: str = ""
    peer: float | None = None
    target: float | None = None
    """The least ratio of the peer to us. Without a peer, the most that we may take."""
    floor: float | None = None
    floor_name: str = ""

    @property
    def ratio(self):
        return None if self.peer is None else self.peer / self.ours

    @property
    def met(self):
        if self.target is None:
            return None
        return self.ours <= self.target if self.peer is None else self.ratio >= self.target


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_mib: float
    """The most resident memory of the whole process, imports included."""
    value: object


def in_fresh_process(function, *args, imports=(), cores=CORES, repeats=1, env=None):
    """Run a module-level function of JSON arguments in a new process, clocked after `imports`.

    With `repeats`, the run of median time is returned.
    """
    request = json.dumps([function.__module__, function.__name__, args, imports], default=str)
    pinned = set(sorted(os.sched_getaffinity(0))[:cores])
    runs = []
    for _ in range(repeats):
        # Pages that an earlier contender left unwritten would be flushed during this one.
        os.sync()
        output = subprocess.run(
            [sys.executable, "-m", "benchmarks.harness", request],
            cwd=ROOT,
            env={**os.environ, "OMP_NUM_THREADS": str(cores), **(env or {})},
            preexec_fn=lambda: os.sched_setaffinity(0, pinned),
            stdout=subprocess.PIPE,
            check=True,
        ).stdout
        runs.append(Measured(*json.loads(output.splitlines()[-1])))
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def peak_mib():
    # getrusage would report the parent's peak where that is higher.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def best_of(functions, repeats=9):
    """The least time in seconds of each function, taking turns so that all meet the same noise."""
    best = [float("inf")] * len(functions)
    for _ in range(repeats):
        for place, function in enumerate(functions):
            start = time.perf_counter()
            function()
            best[place] = min(best[place], time.perf_counter() - start)
    return best


def synthetic_table(rows, columns, seed):
    """float32 columns that take turns: normal, log-normal, uniform with 5% NaN, and small integers."""
    import numpy as np
    import pyarrow as pa

    random = np.random.default_rng(seed)
    kinds = [
        lambda: random.normal(size=rows),
        lambda: random.lognormal(size=rows),
        lambda: np.where(random.random(rows) < 0.05, np.nan, random.random(rows)),
        lambda: random.integers(0, 20, rows),
    ]
    return pa.table({f"f{number}": kinds[number % 4]().astype(np.float32) for number in range(columns)})


def parquet_folder(name, files, make_table):
    """A folder under `DATA` of files in 250,000-row groups, written once from `make_table(file number)`."""
    import pyarrow.parquet as pq

    folder = DATA / name
    if not (folder / "_SUCCESS").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(files):
            pq.write_table(make_table(number), folder / f"part-{number:04d}.parquet", row_group_size=250_000)
        (folder / "_SUCCESS").touch()
    return folder


def synthetic_folder(files=8):
    """The build workload: files of 1M x 32 float32."""
    return parquet_folder(f"synthetic-{files}", files, lambda number: synthetic_table(1_000_000, 32, number))


if __name__ == "__main__":
    module, name, arguments, first = json.loads(sys.argv[1])
    for each in first:
        importlib.import_module(each)
    contender = getattr(importlib.import_module(module), name)
    began = time.perf_counter()
    value = contender(*arguments)
    print("\n" + json.dumps([time.perf_counter() - began, peak_mib(), value]))
