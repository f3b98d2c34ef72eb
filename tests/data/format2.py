"""The store in format2-store/, which has what format 2 added. Later releases must open it as it is."""

import warnings
from pathlib import Path

import pyarrow as pa

import coltile as ct
from coltile import col

STORE = Path(__file__).with_name("format2-store")
FIRST = {
    "id": pa.array([0, 1, 2, 3], pa.int16()),
    "tree": ["oak", "elm", "oak", "yew"],
    "kind": ["a", "b", "c", "d"],
    "size": [0.5, 1.5, None, 3.5],
    "y": [0, 1, 0, 1],
}
LATER = {"id": [2**40], "tree": ["ash"], "kind": ["z"], "size": [9.0], "y": [1]}
EXPECTED = {
    "id": [0, 1, 2, 3, 3, 2**40],
    "tree": [2, 1, 2, 3, 3, 4],
    "kind": [1, 1, 1, 1, 1, 1],
    "size": [1, 2, 0, 2, 2, 2],
    "twice": [0, 2, 4, 6, 6, 2**41],
}


def write(path):
    """Extended and merged categories, chosen edges, a copied row, a widened column, a new one and a dead one."""
    ds = ct.from_arrow(pa.table(FIRST), device="cpu")
    kinds = ds.bin(ds.fit_bins("kind", other=True)).histogram(weights="y").merge_bins("y", min_share=1)
    ds.bin(ds.fit_bins("tree", edges={"size": [1]}) | kinds).take([0, 1, 2, 3, 3]).save(path)
    with warnings.catch_warnings(action="ignore"):
        longer = ct.from_arrow(pa.table(LATER), device="cpu").save(path, mode="append", new_categories="extend")
    longer.with_columns(twice=col("id") * 2).select("twice").save(path, mode="update", drop="y")
