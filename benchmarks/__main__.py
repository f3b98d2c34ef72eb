"""Run the benchmarks and print their table. `--publish` also writes it, and its chart, into the docs."""

import argparse
import importlib
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import CORES, ROOT

SUITES = [
    "build",
    "kernels",
    "waiting",
    "threads",
    "sources",
    "upkeep",
    "boosting",
    "accuracy",
    "training",
    "scoring",
    "merging",
    "out_of_core",
]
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


def draw_chart(results, path):
    from matplotlib.figure import Figure

    shown = [result for result in results if result.peer is not None and result.target is not None][::-1]
    chart = Figure(figsize=(10, 0.26 * len(shown) + 1), layout="constrained")
    axes, places = chart.subplots(), range(len(shown))
    colours = ["#3b7dd8" if result.met else "#d8843b" for result in shown]
    axes.barh(places, [result.ratio for result in shown], color=colours)
    axes.plot([result.target for result in shown], places, "k|", markersize=11, label="target (orange: missed)")
    for place, result in zip(places, shown, strict=True):
        axes.text(1.06 * max(result.ratio, result.target), place, f"{result.ratio:.1f}x", va="center", fontsize=8)
    axes.set_yticks(places, [f"{r.work.replace('`', '')} / {r.peer_name.split(',')[0]}" for r in shown], fontsize=8)
    axes.set(xscale="log", xlabel="times less time or memory than the peer", ylim=(-1, len(shown)))
    axes.set_xlim(0.5, 1.6 * max(result.ratio for result in shown))
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.legend(loc="lower right")
    chart.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--publish", action="store_true")
    args = parser.parse_args()
    if set(args.suites) - set(SUITES) or (args.publish and args.suites):
        parser.error(f"the suites are {', '.join(SUITES)}, and --publish takes one run of them all")
    results, lines = [], [machine(), "", "| work | coltile | peer | ratio | target | floor |", "|---" * 6 + "|"]
    print("\n".join(lines))
    for suite in args.suites or SUITES:
        for result in importlib.import_module(f"benchmarks.{suite}").run():
            results.append(result)
            lines.append(row(result))
            print(lines[-1], flush=True)
    if args.publish:
        page, marker = ROOT / "docs" / "performance.md", "<!-- table -->"
        before, _, after = page.read_text().split(marker)
        page.write_text("\n".join([before + marker, *lines, marker + after]))
        draw_chart(results, ROOT / "docs" / "performance.png")


if __name__ == "__main__":
    main()
