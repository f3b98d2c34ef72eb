"""Open files whose metadata is damaged, under Numba's bounds checks.

`python -m tests.support.metadata_fuzzing ROUTE FIRST_SEED MUTANTS`. Each must give rows or one of coltile's errors.
"""

import datetime as dt
import faulthandler
import json
import os
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext, suppress
from decimal import Decimal
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

os.environ["NUMBA_BOUNDSCHECK"] = "1"

import dask
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import coltile as ct
from tests.support import footers, pages, shim, stores

_MOST_SECONDS = 300
_MOST_KIB = 2 << 20
_NUMBERS = (-1, 0, 1, 2, 7, 100, 2**31 - 1, -(2**31), 2**40, 2**62)
TABLE = pa.table(
    {
        "x": [1, None, 3],
        "f": pa.array([0.5, 1.5, None], pa.float32()),
        "s": ["oak", "elm", "oak"],
        "flag": [True, False, None],
        "id": pa.array([Decimal(2**60), None, Decimal(1)], pa.decimal128(38, 0)),
        "time": pa.array([dt.datetime(2024, 1, 1)] * 3, pa.timestamp("us", "UTC")),
        "tree": pa.array(["ash", None, "yew"]).dictionary_encode(),
    }
)


def _pick(random, choices):
    return choices[random.integers(len(choices))]


def _with_a_changed_byte(random, data, start=0):
    data, at = bytearray(data), random.integers(start, len(data))
    data[at] = data[at] ^ 1 << random.integers(8) if random.random() < 0.8 else _pick(random, [0, 0x7F, 0x80, 0xFF])
    return bytes(data)


def _change_a_field(random, footer):
    struct = _pick(random, [each for each in footers.structs_in(footers.STRUCT, footer) if each])
    kind, value = struct.pop(id := _pick(random, list(struct)))
    if random.random() < 0.3:
        # It is gone, or has another id.
        struct.setdefault(int(random.integers(1, 40)), (kind, value))
    elif kind == footers.LIST:
        struct[id] = kind, (value[0], _pick(random, [[], value[1][1:], value[1] * 2, value[1][::-1]]))
    elif kind == footers.BINARY:
        struct[id] = kind, _pick(random, [b"", value[1:], value * 2, b"\xff" + value[1:]])
    elif isinstance(value, int):
        struct[id] = kind, _pick(random, [value - 1, value + 1, _pick(random, _NUMBERS)])


def _damaged_parquet(random, data):
    if random.random() < 0.4:
        return _with_a_changed_byte(random, data, footers.footer_start(data))
    return footers.rewritten(data, partial(_change_a_field, random))


def _use(ds):
    ds = ds.select(*(field.name for field in ds.schema if not pa.types.is_nested(field.type)))
    for job in (ds.explain, ds.head, lambda: ds.bin(ds.fit_bins()).collect(), ds.slice(1, 3).to_arrow):
        with suppress(ct.ColtileError):
            job()
    table = ds.to_arrow()
    assert len(table) == ds.count() or not table.num_columns


def _parquet(folder, device="cpu", remote=False):
    path, originals = folder / "rows.parquet", []
    for options in ({}, {"store_schema": False, "row_group_size": 2}, {"compression": "lz4", "flavor": "spark"}):
        pq.write_table(TABLE.append_column("nested", [[[1], [], None]]), path, **options)
        originals.append(path.read_bytes())
    for write in (write for name, write in pages.WRITERS.items() if find_spec(name)):
        random = np.random.default_rng(0)
        write(random, pages.random_table(random, 20, 4), path, 20)
        originals.append(path.read_bytes())

    def attempt(random):
        url = f"memory://{path}" if remote else str(path)
        with fsspec.open(url, "wb") as file:
            file.write(_damaged_parquet(random, _pick(random, originals)))
        _use(ct.read_parquet(url, device=device))

    return attempt


def _delta(folder):
    import deltalake

    deltalake.write_deltalake(folder, TABLE.drop_columns("tree"))
    (path,) = folder.glob("*.parquet")
    data = path.read_bytes()

    def attempt(random):
        path.write_bytes(_damaged_parquet(random, data))
        _use(ct.read_delta(folder, device="cpu"))

    return attempt


def _checkpoint(folder):
    import deltalake

    deltalake.write_deltalake(folder, TABLE.drop_columns("tree"), partition_by="s")
    deltalake.DeltaTable(folder).create_checkpoint()
    (path,) = folder.glob("_delta_log/*.parquet")
    data = path.read_bytes()

    def attempt(random):
        path.write_bytes(_damaged_parquet(random, data))
        ct.read_delta(folder, device="cpu")

    return attempt


def _ipc(folder):
    path, originals = folder / "rows.arrow", []
    for new in (pa.ipc.new_file, pa.ipc.new_stream):
        for compression in (None, "zstd"):
            with new(path, TABLE.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
                writer.write_table(TABLE)
            originals.append(path.read_bytes())

    def attempt(random):
        path.write_bytes(_with_a_changed_byte(random, _pick(random, originals)))
        _use(ct.import_arrow(path, folder / "store", mode="overwrite", device="cpu"))

    return attempt


def _slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _slots(value[key])


def _manifest(folder):
    rows = ct.from_arrow(TABLE.append_column("word", TABLE["s"]), device="cpu")
    rows.bin(rows.fit_bins(["x", "f", "s", "flag"])).save(folder / "store")
    path = stores.newest(folder / "store")
    text = path.read_bytes()

    def change(random, document):
        slots = [(holder, key) for holder, key in _slots(document) if key != "checksum"]
        (holder, key), (other, other_key) = _pick(random, slots), _pick(random, slots)
        strange = [
            None,
            True,
            "",
            "x",
            0.5,
            float("inf"),
            [],
            {},
            [[]],
            10**30,
            json.loads(json.dumps(other[other_key])),
        ]
        holder[key] = _pick(random, [*strange, *_NUMBERS])
        if random.random() < 0.1:
            del holder[key]

    def attempt(random):
        path.write_bytes(text)
        stores.forge(folder / "store", partial(change, random))
        _use(ct.open_store(folder / "store", device="cpu"))

    return attempt


ROUTES = {
    "parquet": (_parquet, nullcontext),
    "plain": (_parquet, partial(patch.dict, "os.environ", COLTILE_KERNELS="plain")),
    "remote": (partial(_parquet, remote=True), nullcontext),
    "wide": (_parquet, partial(patch, "coltile.io.parquet.footers._WIDE_COLUMNS", 1)),
    "shim": (partial(_parquet, device="cuda:0"), shim.installed),
    "delta": (_delta, nullcontext),
    "checkpoint": (_checkpoint, nullcontext),
    "ipc": (_ipc, nullcontext),
    "manifest": (_manifest, nullcontext),
}


def _peak_kib():
    # getrusage would report the parent's peak where that is higher.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def run(route, seeds, folder):
    (prepare, setting), outcomes = ROUTES[route], Counter()
    with setting():
        attempt = prepare(folder)
        for seed in seeds:
            faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
            # If the process ends, this is the last line.
            print(f"seed {seed}", file=sys.stderr)
            try:
                attempt(np.random.default_rng(seed))
            except ct.ColtileError as error:
                outcomes[type(error).__name__] += 1
            else:
                outcomes["rows"] += 1
            assert sys.platform != "linux" or _peak_kib() < _MOST_KIB
    return outcomes


if __name__ == "__main__":
    first, count = map(int, sys.argv[2:])
    with dask.config.set(scheduler="sync"), tempfile.TemporaryDirectory() as folder:
        print(json.dumps(run(sys.argv[1], range(first, first + count), Path(folder))))
