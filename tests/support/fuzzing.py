"""Read damaged Parquet files under Numba's bounds checks: `python -m tests.support.fuzzing FIRST_SEED FILES`.

Each must give pyarrow's rows or a DataError. Where pyarrow refuses one, the undamaged rows are right too.
"""

import faulthandler
import json
import os
import sys
import tempfile
import tracemalloc
import warnings
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import coltile as ct
from coltile.errors import DataError
from tests.support import pages, reference

MUTANTS_OF_A_FILE = 25
_MOST_SECONDS = 300
_MOST_BYTES = 1 << 28


def mutated(random, data, chunks):
    """The pages with a few bytes changed, most often in a header, in levels or in the first indices."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 8])):
        chunk = chunks[random.integers(len(chunks))]
        starts = [chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset]
        anywhere = min(starts) + random.integers(chunk.total_compressed_size)
        at = anywhere if random.random() < 0.4 else random.choice(starts) + random.integers(60)
        at = min(at, min(starts) + chunk.total_compressed_size - 1)
        changes = [
            [data[at] ^ 1 << random.integers(8)],
            [(data[at] + random.choice([-2, -1, 1, 2])) % 256],
            [random.choice([0, 0x7F, 0x80, 0xFF])],
            [0xFE, 0xFF, 0xFF, 0xFF, random.choice([0x07, 0x0F])],
        ]
        change = changes[random.choice(4, p=[0.4, 0.3, 0.2, 0.1])][: min(starts) + chunk.total_compressed_size - at]
        data[at : at + len(change)] = bytes(map(int, change))
    return data


def _spelled(table):
    """Damaged text need not be UTF-8."""
    labelled = (pa.types.is_string, pa.types.is_large_string, pa.types.is_dictionary, pa.types.is_string_view)
    return [
        reference.spelled(c.cast(pa.large_binary()) if any(test(c.type) for test in labelled) else c) for c in table
    ]


def _by_pyarrow(path):
    try:
        file = pq.ParquetFile(path, page_checksum_verification=True)
        table = file.read(use_threads=False)
    except (pa.ArrowException, OSError):
        return None
    return _spelled(table) if len(table) == file.metadata.num_rows else None


def judge(path, original, bins):
    """What became of one damaged file."""
    ds = ct.read_parquet(path, device="cpu")
    for job in (lambda: ds.fit_bins(sample_rows=50), ds.bin(bins).to_arrow, ds.slice(150, 420).to_arrow):
        try:
            job()
        except DataError:
            continue
    try:
        found = _spelled(ds.to_arrow())
    except DataError:
        return "refused"
    assert found == (_by_pyarrow(path) or original)
    return "unharmed" if found == original else "changed"


def run(seeds, folder):
    writers = [write for name, write in pages.WRITERS.items() if find_spec(name)]
    outcomes = Counter()
    for seed in seeds:
        random, path = np.random.default_rng(seed), folder / "rows.parquet"
        write = writers[0 if seed % 2 else seed // 2 % len(writers)]
        write(random, pages.random_table(random, 600, 3), path, 350)
        metadata, data, original = pq.read_metadata(path), path.read_bytes(), _by_pyarrow(path)
        chunks = [metadata.row_group(g).column(c) for g in range(metadata.num_row_groups) for c in range(3)]
        bins = ct.read_parquet(path, device="cpu").fit_bins()
        for number in range(MUTANTS_OF_A_FILE):
            path.write_bytes(mutated(random, data, chunks))
            faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
            try:
                outcomes[judge(path, original, bins)] += 1
                assert tracemalloc.get_traced_memory()[1] < _MOST_BYTES
            except BaseException as error:
                error.add_note(f"seed {seed}, mutant {number}")
                raise
        # The first file has compiled the kernels, which tracing would slow.
        if not tracemalloc.is_tracing():
            tracemalloc.start()
    return outcomes


if __name__ == "__main__":
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    assert "numba" not in sys.modules
    warnings.simplefilter("ignore", ct.ColtileWarning)
    first, files = map(int, sys.argv[1:])
    with dask.config.set(scheduler="sync"), tempfile.TemporaryDirectory() as folder:
        print(json.dumps(run(range(first, first + files), Path(folder))))
