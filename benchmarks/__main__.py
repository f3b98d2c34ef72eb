"""Run the benchmarks and print a table for each suite. `--publish` also writes those into the manual."""

import argparse
import importlib
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import CORES, ROOT

SUITES = ["boosting", "validation", "accuracy", "out_of_core", "build", "first_run", "scoring", "training"]
SUITES += ["kernels", "sources", "upkeep", "merging"]
HEADER = ["| work | coltile | peer | ratio | target | floor |", "|---" * 6 + "|"]
PACKAGES = ["numba", "numpy", "pyarrow", "dask", "catboost", "lightgbm", "xgboost", "polars", "scikit-learn"]


def figure(value, unit):
    return f"{value:,.0f} {unit}" if value >= 100 or isinstance(value, int) else f"{value:#.3g} {unit}"


def row(result):
    target = ""
    if result.target is not None:
        target = f"{result.target:.3g}x" if result.peer is not None else f"under {result.target:g} {result.unit}"
        target += "" if result.met else ", **missed**"
    cells = [
        result.work,
        figure(result.ours, result.unit),
        "" if result.peer is None else f"{result.peer_name}: {figure(result.peer, result.unit)}",
        "" if result.peer is None else f"{result.ratio:.{1 if result.ratio >= 10 else 2}f}x",
        target,
        "" if result.floor is None else f"{result.floor_name}: {figure(result.floor, result.unit)}",
    ]
    return "| " + " | ".join(cells) + " |"


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return f"{CORES} cores of {processor[1] if processor else 'an unnamed processor'}; {versions}."


def publish(name, lines):
    """Between the two comments of that name."""
    page, marker = ROOT / "docs" / "performance.md", f"<!-- {name} -->"
    before, _, after = page.read_text().split(marker)
    page.write_text("\n".join([before + marker, *lines, marker + after]))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--publish", action="store_true")
    args = parser.parse_args()
    if set(args.suites) - set(SUITES):
        parser.error(f"the suites are {', '.join(SUITES)}")
    subprocess.run([sys.executable, "-m", "coltile", "compile"], check=True)
    print(machine())
    if args.publish:
        publish("machine", [machine()])
    for suite in args.suites or SUITES:
        lines = [*HEADER, *map(row, importlib.import_module(f"benchmarks.{suite}").run())]
        print("", *lines, sep="\n", flush=True)
        if args.publish:
            publish(suite, lines)


if __name__ == "__main__":
    main()
