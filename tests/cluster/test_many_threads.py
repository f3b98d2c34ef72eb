"""More threads than cores give the answers of one. On free-threaded Python, they do so without the GIL."""

import sys
import sysconfig

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from tests.support import pages, reference


@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip", "brotli"])
def test_sixteen_threads_build_what_one_does(codec, tmp_path):
    random = np.random.default_rng(0)
    types = "float32", "float64", "int8", "int64", "string", "bool"
    table = pa.table({type: pages.random_column(random, type, 60_000) for type in types})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=5_000, compression=codec)
    ds = ct.read_parquet(tmp_path / "rows.parquet", device="cpu", partition_rows=1_000)
    with dask.config.set(scheduler="sync"):
        expected = ds.fit_bins(sample_rows=3_000)
    with dask.config.set(num_workers=16):
        bins = ds.fit_bins(sample_rows=3_000)
        saved = ds.bin(bins).save(tmp_path / "store").codes().to_arrow()
    assert bins == expected
    assert saved.equals(reference.binned(table, bins))
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        # Importing an extension that needs the GIL would have turned it on.
        assert not sys._is_gil_enabled()
