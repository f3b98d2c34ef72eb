"""From Parquet to binned data: coltile to a saved store, each peer to its own container in memory."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import (
    CORES,
    DATA,
    Result,
    in_fresh_process,
    parquet_folder,
    synthetic_folder,
    synthetic_table,
)

# coltile imports Numba on first use. Loading the kernels' machine code is clocked.
OUR_IMPORTS = ["coltile.readers", "coltile.devices.jit"]
PEER_IMPORTS = ["pandas", "pyarrow.dataset", "pyarrow.parquet"]


def with_coltile(source, memory=None, store="built.coltile"):
    import coltile as ct

    ds = ct.read_parquet(source, device="cpu", memory=memory)
    return ds.bin(ds.fit_bins()).save(DATA / store).count()


def _text_columns(schema):
    import pyarrow as pa

    return [field.name for field in schema if field.type in (pa.string(), pa.large_string(), pa.string_view())]


def _table(source):
    """The table with strings as dictionaries and times as integers, as the peers want them."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pq.read_schema(next(Path(source).glob("*.parquet")))
    text = _text_columns(schema)
    table = pq.read_table(source, read_dictionary=text)
    for place, field in enumerate(schema):
        if pa.types.is_timestamp(field.type):
            table = table.set_column(place, field.name, table[place].cast(pa.int64()))
    return table, text


def _frame(table):
    return table.to_pandas(split_blocks=True, self_destruct=True)


def with_catboost(source):
    import catboost

    table, text = _table(source)
    pool = catboost.Pool(_frame(table), cat_features=text, thread_count=CORES)
    pool.quantize(border_count=254)
    return pool.num_row()


def lightgbm_dataset(source):
    import lightgbm

    table, text = _table(source)
    # LightGBM reads Arrow without a copy, but aborts on its dictionaries.
    params = {"max_bin": 255, "num_threads": CORES, "verbose": -1}
    return lightgbm.Dataset(_frame(table) if text else table, params=params).construct()


def with_lightgbm(source):
    return lightgbm_dataset(source).num_data()


def decode_once(source):
    """The floor: decode every value once, a row group to a thread, and do nothing with it."""
    import pyarrow.parquet as pq

    def decode(task):
        path, group, text, columns = task
        file = pq.ParquetFile(path, read_dictionary=text)
        return sum(len(b) for b in file.iter_batches(1 << 16, [group], columns, use_threads=False))

    tasks = []
    for path in Path(source).glob("*.parquet"):
        file = pq.ParquetFile(path)
        names = file.schema_arrow.names
        text = _text_columns(file.schema_arrow)
        runs = [names[start : start + 500] for start in range(0, len(names), 500)]
        tasks += [(path, group, text, run) for group in range(file.num_row_groups) for run in runs]
    with ThreadPoolExecutor(CORES) as pool:
        return sum(pool.map(decode, tasks))


PEERS = {"CatBoost": with_catboost, "LightGBM": with_lightgbm}


def compare(work, source, peer, speed_target, memory_target, memory=None):
    def measure_ours():
        shutil.rmtree(DATA / "built.coltile", ignore_errors=True)
        return in_fresh_process(with_coltile, source, memory, imports=OUR_IMPORTS)

    def measure(name):
        return in_fresh_process(PEERS[name], source, imports=[*PEER_IMPORTS, name.lower()])

    # This run fills the page cache, and compiles any kernel that is still missing.
    measure_ours()
    # Taking turns, both meet the same noise.
    turns = [(measure_ours(), measure(peer)) for _ in range(3)]
    ours, theirs = (sorted(runs, key=lambda run: run.seconds)[1] for runs in zip(*turns, strict=True))
    floor = in_fresh_process(decode_once, source, imports=["pyarrow.parquet"], repeats=3).seconds
    assert theirs.value == ours.value
    return [
        Result(work, ours.seconds, "s", peer, theirs.seconds, speed_target, floor, "one decode"),
        Result(f"{work}: peak memory", ours.peak_mib, "MiB", peer, theirs.peak_mib, memory_target),
    ]


def flights_folder():
    """The flights' 15 features, repeated to 10M rows."""
    import pyarrow as pa

    from examples.flights import FEATURES, flights

    return parquet_folder("flights", 10, lambda _: pa.concat_tables([flights().select(FEATURES)] * 3))


def by_polars(source, target):
    import polars

    polars.read_parquet(source).write_parquet(target)


def rewritten_flights(rewrite):
    """The same files as another writer makes them with its defaults."""
    folder = DATA / f"flights-{rewrite.__name__}"
    if not (folder / "_SUCCESS").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for path in flights_folder().glob("*.parquet"):
            rewrite(path, folder / path.name)
        (folder / "_SUCCESS").touch()
    return folder


def wide_folder():
    return parquet_folder("wide", 1, lambda _: synthetic_table(20_000, 5_000, 0))


def run():
    return [
        *compare("build 8M x 32 float32", synthetic_folder(), "CatBoost", 7, 4),
        *compare("build 10M flights", flights_folder(), "CatBoost", 6, None),
        *compare("build 10M flights, written by Polars", rewritten_flights(by_polars), "CatBoost", 3.5, None),
        *compare("build 20,000 x 5,000 float32", wide_folder(), "LightGBM", 2, 2, "256MiB"),
    ]
