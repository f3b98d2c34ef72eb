"""The progress bar of a job."""

import sys
from typing import Any

import dask
from tqdm import tqdm

from coltile.cluster.graphs import Graph


def progress_bar(graph: Graph) -> Any:
    return bar(graph.label, round(sum(graph.rows.values())), " rows", unit_scale=True)


def bar(label: str, total: int, unit: str, wanted: bool = True, **options: Any) -> Any:
    """Shown once a job has run for a moment, on a terminal or in a notebook, unless `coltile.progress` says."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    shown = wanted and dask.config.get("coltile.progress", watched)
    return tqdm(desc=label, total=total, unit=unit, delay=0.5, leave=False, disable=not shown, **options)
