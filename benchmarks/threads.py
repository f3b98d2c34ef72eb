"""How much of their time a build's tasks hold the GIL. Its inverse bounds the cores that one process can use."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.build import flights_folder
from benchmarks.harness import ROOT, Result, synthetic_folder

SAMPLES_A_SECOND = 500
BUILDS = """
import sys
from benchmarks.bare import BareBuild
from benchmarks.harness import DATA
from benchmarks.waiting import build_alone

def measured(source):
    build_alone(source, "built.coltile")

build_alone(sys.argv[1], "built.coltile")
bare = BareBuild(sys.argv[1], DATA / "built.coltile")
for _ in range(int(sys.argv[2])):
    measured(sys.argv[1])
    bare.clear()
    bare.run()
"""


def samples(source, builds, flag):
    """How often py-spy finds a warm build in a task, and how often a bare one.

    With `--gil` it counts only a thread that holds the GIL, and with `--idle` any.
    """
    with tempfile.TemporaryDirectory() as folder:
        stacks, spy = Path(folder) / "stacks", Path(sys.executable).with_name("py-spy")
        options = ["--rate", str(SAMPLES_A_SECOND), "--nonblocking", "--format", "raw", "--output", stacks, flag]
        command = [spy, "record", *options, "--", sys.executable, "-c", BUILDS, source, str(builds)]
        # py-spy's status also tells of the race with its child's exit.
        output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        assert stacks.exists(), output.stderr
        found = [line.rpartition(" ") for line in stacks.read_text().splitlines()]
    in_tasks = sum(int(count) for stack, _, count in found if "measured (" in stack and "cluster/tasks.py" in stack)
    return in_tasks, sum(int(count) for stack, _, count in found if re.search(r"run \([^;]*bare\.py", stack))


def gil_share(work, source, builds):
    # Taking turns, all meet the same noise.
    turns = [[*samples(source, builds, "--gil"), samples(source, builds, "--idle")[0]] for _ in range(3)]
    held, bare_held, running = map(sum, zip(*turns, strict=True))
    floor = 100 * bare_held / (running - held + bare_held)
    work = f"build {work}: time that tasks hold the GIL"
    return Result(work, 100 * held / running, "%", target=4, floor=floor, floor_name="library calls alone")


def run():
    return [gil_share("8M x 32 float32", synthetic_folder(), 3), gil_share("10M flights", flights_folder(), 8)]
