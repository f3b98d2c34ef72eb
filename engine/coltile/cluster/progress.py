"""The progress bar of a job."""

import sys
from typing import Any

import dask
from tqdm import tqdm

from coltile.cluster.graphs import Graph


def progress_bar(graph: Graph) -> Any:
    """Shown once a job has run for a moment, on a terminal or in a notebook, unless `coltile.progress` says."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    shown = dask.config.get("coltile.progress", watched)
    total = round(sum(graph.rows.values()))
    return tqdm(
        desc=graph.label, total=total, unit=" rows", unit_scale=True, delay=0.5, leave=False, disable=not shown
    )
