"""How much of their time a build's tasks hold the GIL. Its inverse bounds the cores that one process can use."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.build import flights_folder
from benchmarks.harness import ROOT, Result, synthetic_folder

SAMPLES_A_SECOND = 500
BUILDS = """
import sys
from benchmarks.waiting import build_alone

def measured(source):
    build_alone(source, "built.coltile")

build_alone(sys.argv[1], "built.coltile")
for _ in range(int(sys.argv[2])):
    measured(sys.argv[1])
"""


def task_samples(source, builds, flag):
    """How often py-spy finds a warm build in a task: with `--gil` only if it holds that, with `--idle` always."""
    with tempfile.TemporaryDirectory() as folder:
        stacks, spy = Path(folder) / "stacks", Path(sys.executable).with_name("py-spy")
        options = ["--rate", str(SAMPLES_A_SECOND), "--nonblocking", "--format", "raw", "--output", stacks, flag]
        command = [spy, "record", *options, "--", sys.executable, "-c", BUILDS, source, str(builds)]
        # py-spy's status also tells of the race with its child's exit.
        output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        assert stacks.exists(), output.stderr
        lines = stacks.read_text().splitlines()
    return sum(
        int(line.rpartition(" ")[2]) for line in lines if "measured (" in line and "cluster/tasks.py" in line
    )


def gil_share(work, source, builds):
    # Taking turns, both meet the same noise.
    turns = [[task_samples(source, builds, flag) for flag in ("--gil", "--idle")] for _ in range(3)]
    held, running = map(sum, zip(*turns, strict=True))
    return Result(f"build {work}: time that tasks hold the GIL", 100 * held / running, "%", target=4)


def run():
    return [gil_share("8M x 32 float32", synthetic_folder(), 3), gil_share("10M flights", flights_folder(), 8)]
