"""Grow a decision tree that predicts late flights, from `histogram` and `split` alone."""

import tempfile
from pathlib import Path

import numpy as np
from flights import FEATURES, write_flights

import coltile as ct

DEPTH = 3
LEAST_ROWS = 1000


def best_split(histogram):
    """The column, threshold and side for missing rows that lower the squared error most, or None."""
    best_gain, best = 0, None
    for name, h in histogram.items():
        rows, late = h.counts, h.sums["late"]
        # Labels are cut in the order of their share of late flights.
        order = np.argsort(late[1:] / np.maximum(rows[1:], 1)) if h.bins.categorical else np.arange(len(rows) - 1)
        for missing in ("left", "right"):
            left_rows, left_late = (np.cumsum(x[1:][order])[:-1] + x[0] * (missing == "left") for x in (rows, late))
            sizes = np.maximum(left_rows * (rows.sum() - left_rows), 1)
            gains = (left_late - left_rows * late.sum() / rows.sum()) ** 2 / sizes
            gains[np.minimum(left_rows, rows.sum() - left_rows) < LEAST_ROWS] = 0
            if gains.max(initial=0) > best_gain:
                cut = gains.argmax()
                threshold = h.bins.categories[order[: cut + 1]] if h.bins.categorical else h.bins.edges[cut]
                best_gain, best = gains[cut], (name, threshold, missing)
    return best


def grow(train, test, depth=0, rule="all flights"):
    """Print the tree, with each node's share of late flights among the rows that it was and was not grown on."""
    histogram, held_out = train.histogram(weights="late"), test.histogram("month", weights="late")["month"]
    seen, unseen = (h.sums["late"].sum() / h.counts.sum() for h in (histogram["month"], held_out))
    print(f"{histogram['month'].counts.sum():7,}  {seen:6.1%}  {unseen:8.1%}  {'  ' * depth}{rule}")
    if depth == DEPTH or (split := best_split(histogram)) is None:
        return
    name, threshold, missing = split
    if (feature := train.bins[name]).categorical:
        rules = [f"{name} {verb} {{{', '.join(threshold)}}}" for verb in ("in", "not in")]
    else:
        shown = feature.shown_edges()[np.searchsorted(feature.edges, threshold)]
        rules = [f"{name} < {shown}", f"{name} >= {shown}"]
    if histogram[name].counts[0]:
        rules[missing == "right"] += " or missing"
    for *sides, rule in zip(
        *(ds.split(name, threshold, missing=missing) for ds in (train, test)), rules, strict=True
    ):
        grow(*sides, depth + 1, rule)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        flights = ct.read_parquet(write_flights(Path(folder) / "flights"), columns=[*FEATURES, "late"])
        arrived = flights.filter(~ct.col("late").is_null())
        binned = arrived.bin(arrived.fit_bins(FEATURES)).persist()
        print("   rows    late  held out")
        grow(*binned.kfold(5)[0])
