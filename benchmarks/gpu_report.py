"""Test and time coltile on this machine's GPU, in under ten minutes, and write one Markdown file.

Each section is a process with a time limit, so one that fails, crashes or hangs does not stop the others.
Only the core dependencies, CuPy and pytest are needed: what lacks another package is skipped by name.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import ROOT

PACKAGES = ("coltile", "cupy", "dask", "numba", "pyarrow", "torch", "xgboost")
LOG_LINES = 40
# The checkout need not be installed.
SOURCES = os.pathsep.join(filter(None, [str(ROOT / "engine"), str(ROOT / "tiling"), os.environ.get("PYTHONPATH")]))
STOPPING_SECONDS = 2
# The shim is slow, and its report says nothing of speed.
SHIM_PATIENCE = 4
# An overrun that stays inside CuPy's pool would go unseen.
WITHOUT_POOL = "import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))"


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    command: list[str]
    seconds: float
    prints_markdown: bool = True
    skipped: str = ""
    """Why it cannot run here."""


@dataclass(frozen=True)
class Outcome:
    section: Section
    state: str
    seconds: float = 0
    text: str = ""

    @property
    def failed(self):
        return self.state != "passed" and not self.section.skipped


def lacking(*packages):
    absent = [name for name in packages if not find_spec(name)]
    return f"it needs {' and '.join(absent)}" if absent else ""


def stages(on_shim):
    """Sections of one stage run side by side. Those that are timed have the machine to themselves.

    The tests of the kernels and the build come first, so that a run that is cut short has them.
    """

    def job(name, title, seconds, *packages):
        command = [sys.executable, "-m", "benchmarks.gpu_jobs", name, *["--shim"] * on_shim]
        return Section(name, title, command, seconds, skipped=lacking(*packages))

    def tests(name, title, seconds, chosen, chosen_on_shim):
        options = [*on_gpu, *chosen]
        if on_shim:
            options = [*quiet, "--skip-missing", "-m", "shim", *chosen, "-k", chosen_on_shim]
        elif find_spec("xdist"):
            options += ["--numprocesses", str(min(len(os.sched_getaffinity(0)), 8))]
        return Section(name, title, [sys.executable, "-m", "pytest", *options], seconds, False)

    def sanitized(tool, *tests):
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        command = [str(sanitizer), *options, sys.executable, "-c", WITHOUT_POOL, *on_gpu, *tests]
        skipped = "it needs a card" if on_shim else "" if sanitizer else "compute-sanitizer is not on PATH"
        return Section(tool, f"compute-sanitizer: {tool}", command, 120, False, skipped)

    sanitizer, quiet = shutil.which("compute-sanitizer"), ["-q", "--tb=line", "-rsfE"]
    on_gpu = [*quiet, "--require-gpu", "-m", "gpu"]
    return [
        [
            tests("kernel-tests", "The tests of the kernels", 100, ["tests/devices"], "literal"),
            job("data", "Data", 100),
        ],
        [job("builds", "Builds on threads", 50)],
        [job("cluster", "Builds on LocalCUDACluster", 60, *[] if on_shim else ["dask_cuda"])],
        [job("kernels", "Kernels", 30)],
        [job("training", "The built-in trainer", 90)],
        [job("persisted", "A persisted store", 25)],
        [job("scoring", "Scoring", 30)],
        [job("xgboost", "An XGBoost fold", 50, "xgboost")],
        [job("torch", "A PyTorch epoch", 35, "torch")],
        [
            tests("tests", "The other GPU tests", 120, ["--ignore", "tests/devices"], "test_cards"),
            sanitized("memcheck", "tests/devices/test_cuda.py", "tests/devices/test_kernels.py"),
            sanitized("racecheck", "tests/devices/test_cuda.py", "-k", "launch or sparse"),
        ],
    ]


def run(section, seconds):
    if section.skipped:
        return Outcome(section, f"not run: {section.skipped}")
    start = time.monotonic()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        process = subprocess.Popen(
            section.command,
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": SOURCES},
            stdout=out if section.prints_markdown else log,
            stderr=log,
            process_group=0,
        )
        try:
            state = f"failed with status {status}" if (status := process.wait(seconds)) else "passed"
        except subprocess.TimeoutExpired:
            state = "stopped at its time limit"
            # On an interrupt, pytest says what has failed so far.
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOPPING_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0)
        log.seek(0)
        text, lines = out.read(), log.read().splitlines()
    # Each test that was skipped is named, however many there are.
    lines = [line for line in lines[:-LOG_LINES] if line.startswith("SKIPPED")] + lines[-LOG_LINES:]
    if state != "passed" or not section.prints_markdown:
        text += "\n" + "".join(f"    {line}\n" for line in lines)
    return Outcome(section, state, time.monotonic() - start, text.strip("\n"))


def run_stages(stages, patience=1):
    """Time that a stage leaves unused goes to the later ones."""
    deadline = time.monotonic()
    for stage in filter(None, stages):
        deadline += patience * max(section.seconds for section in stage)
        with ThreadPoolExecutor(len(stage)) as pool:
            yield from pool.map(run, stage, [deadline - time.monotonic()] * len(stage))


def machine(on_shim):
    card = "**The shim, at a tiny size: no GPU was used, and the times mean nothing.**"
    if not on_shim:
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        try:
            card = f"GPUs and driver: {subprocess.check_output(query, text=True, timeout=10).strip()}."
        except (OSError, subprocess.SubprocessError) as error:
            card = f"No GPU was found: {error}."
    found = {f"{each.name} {each.version}" for each in distributions() if each.name.startswith(PACKAGES)}
    return f"{card}\n\n{date.today()}; {len(os.sched_getaffinity(0))} cores; {', '.join(sorted(found))}."


def report(heading, outcomes):
    lines = ["# coltile on a GPU", "", heading, "", "| section | result | seconds |", "|---|---|--:|"]
    lines += [f"| {each.section.title} | {each.state} | {each.seconds:.0f} |" for each in outcomes]
    lines += [f"\n## {each.section.title}\n\n{each.text}" for each in outcomes if each.text]
    return "\n".join(lines) + "\n"


def main():
    names = [section.name for stage in stages(False) for section in stage]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--shim", action="store_true", help="use the tests' stand-in for a card, at a tiny size")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-report.md")
    args = parser.parse_args()
    if set(args.sections) - set(names):
        parser.error(f"the sections are {', '.join(names)}")
    chosen = [[each for each in stage if each.name in (args.sections or names)] for stage in stages(args.shim)]
    heading, outcomes = machine(args.shim), []
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for outcome in run_stages(chosen, SHIM_PATIENCE if args.shim else 1):
        outcomes.append(outcome)
        args.output.write_text(report(heading, outcomes))
        print(f"{outcome.section.title}: {outcome.state}\n{outcome.text}\n", flush=True)
    print(f"The report is {args.output}")
    sys.exit(any(outcome.failed for outcome in outcomes))


if __name__ == "__main__":
    main()
