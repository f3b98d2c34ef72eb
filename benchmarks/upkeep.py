"""Keeping a store up to date: a new column, an append, and a compaction after many small ones."""

import shutil
import tempfile
import warnings
from pathlib import Path

from benchmarks.harness import DATA, Result, best_of, synthetic_folder, synthetic_table

APPENDS, DAY_ROWS = 300, 1_000


def built(ds, path):
    return ds.bin(ds.fit_bins()).save(path, mode="overwrite")


def new_column(work, stored, wider, name, folder):
    """The store has the columns of `stored`, and `wider` has `name` too."""
    import coltile as ct

    store = folder / "store"
    built(stored, store)

    def update():
        new = wider.select(name)
        new.bin(new.fit_bins()).save(store, mode="update", by_position=True)

    def drop():
        """So that the next turn adds the column again, and does not replace it."""
        ct.open_store(store, device="cpu").drop(name).save(store, mode="update", drop=[name])

    ours, _, rebuild = best_of([update, drop, lambda: built(wider, folder / "rebuilt")], 5)
    return Result(work, ours, "s", "a rebuild", rebuild, 10)


def new_columns(source, folder):
    import coltile as ct

    rows = ct.read_parquet(source, device="cpu")
    with_ratio, millions = rows.with_columns(ratio=ct.col("f0") / ct.col("f1")), f"{rows.count() / 1e6:g}M"
    return [
        new_column(f"add a 32nd column from Parquet, {millions} rows", rows.drop("f0"), rows, "f0", folder),
        new_column(f"add the ratio of two columns to {millions} x 32", rows, with_ratio, "ratio", folder),
    ]


def audited_append(source, folder):
    import coltile as ct

    rows, store = ct.read_parquet(source, device="cpu"), folder / "store"
    bins = built(rows, store).bins
    jobs = [lambda: rows.save(store, mode="append"), lambda: rows.bin(bins).save(store, mode="overwrite")]
    ours, plain = best_of(jobs, 3)
    work = f"append {rows.count() / 1e6:g}M x 32, counting its losses"
    return Result(work, ours, "s", floor=plain, floor_name="binning and saving them")


def compaction(folder):
    import coltile as ct

    table, daily = synthetic_table(APPENDS * DAY_ROWS, 32, 0), folder / "daily"
    fresh = built(ct.from_arrow(table, device="cpu"), folder / "fresh")
    store = fresh.slice(0, 0).save(daily)
    with warnings.catch_warnings(action="ignore", category=ct.ColtileWarning):
        for day in range(APPENDS):
            rows = ct.from_arrow(table.slice(day * DAY_ROWS, DAY_ROWS), device="cpu", partition_rows=DAY_ROWS)
            store = rows.save(daily, mode="append")
    copy = shutil.copytree(daily, folder / "copy")
    (seconds,) = best_of([lambda: ct.compact_store(copy, device="cpu")], 1)
    compacted = ct.open_store(copy, device="cpu")
    after, before, floor = (
        1000 * each for each in best_of([compacted.histogram, store.histogram, fresh.histogram])
    )
    return [
        Result(f"compact {APPENDS} appends of {DAY_ROWS:,} x 32", seconds, "s"),
        Result("histogram of that store", after, "ms", "before compaction", before, None, floor, "a fresh save"),
    ]


def run(files=8):
    source = synthetic_folder(files)
    with tempfile.TemporaryDirectory(dir=DATA) as name:
        folder = Path(name)
        return [*new_columns(source, folder), audited_append(source, folder), *compaction(folder)]
