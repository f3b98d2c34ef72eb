"""The same rows, bins and parameters give the same bits, however they are trained on."""

import dask
import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col
from tests.support.boosting import CASES, binned, outcome, rows, text_of

TABLE = rows(6000)


@pytest.fixture(scope="module")
def bins():
    return binned(TABLE).bins


@pytest.mark.parametrize("case", CASES)
def test_on_any_threads_partitions_and_budget(bins, case, tmp_path):
    table = rows(100_000)
    expected = outcome(case, binned(table, bins=bins), num_threads=1)
    store = binned(table, bins=bins, partition_rows=17_001).save(tmp_path / "store")
    with dask.config.set(num_workers=3):
        assert outcome(case, store, num_threads=3) == expected
    assert outcome(case, binned(table, bins=bins, partition_rows=9_999), memory="10MiB") == expected


@pytest.mark.parametrize("case", CASES)
def test_on_any_device(bins, case, device):
    assert outcome(case, binned(TABLE, bins=bins, device=device, partition_rows=1_001)) == outcome(
        case, binned(TABLE, bins=bins)
    )


@pytest.mark.parametrize("case", [case for case in CASES if case != "sampled"])
def test_in_any_order_of_the_rows(bins, case):
    rng = np.random.default_rng(0)
    queries = rng.permutation(10_000)[TABLE["query"].to_numpy()]
    shuffled = TABLE.take(np.lexsort((rng.random(len(TABLE)), queries)))
    assert outcome(case, binned(shuffled, bins=bins)) == outcome(case, binned(TABLE, bins=bins))


@pytest.mark.parametrize("case", ["sampled", "ranking"])
@pytest.mark.parametrize("partition_rows", [7, 1000])
def test_after_a_filter_that_leaves_partitions_empty(bins, case, partition_rows):
    table = TABLE.slice(0, 1500)
    kept = (col("query") % 5 != 1) & (col("noise") > -1)
    filtered = table.filter((table["query"].to_numpy() % 5 != 1) & (table["noise"].to_numpy() > -1))
    expected = outcome(case, binned(filtered, bins=bins))
    assert outcome(case, binned(table, bins=bins, partition_rows=partition_rows).filter(kept)) == expected


@pytest.mark.parametrize("case", CASES)
def test_in_two_parts(bins, case):
    ds, (params, roles) = binned(TABLE, bins=bins), CASES[case]
    first = ct.train(params, ds, **roles, num_boost_round=3)
    continued = ct.train(params, ds, **roles, num_boost_round=4, init_model=first)
    assert text_of(continued) == text_of(ct.train(params, ds, **roles, num_boost_round=7))


@pytest.mark.parametrize("has_queries", [False, True])
def test_with_more_columns_than_a_task_can_read_at_once(has_queries, tmp_path):
    rng = np.random.default_rng(0)
    columns = {f"x{number}": rng.normal(size=4000).astype(np.float32) for number in range(400)}
    table = pa.table(columns | {"y": (columns["x7"] + columns["x399"] > 0) * 1, "query": np.arange(4000) // 23})
    ct.from_arrow(table).write_parquet(tmp_path / "rows")
    ds = ct.read_parquet(tmp_path / "rows", device="cpu")
    ds = ds.bin(ds.fit_bins(list(columns), max_bins=16))
    params, group = ({"objective": "lambdarank"}, "query") if has_queries else ({}, None)
    small, large = (
        ct.train(params, ds, label="y", group=group, num_boost_round=2, memory=memory) for memory in ("24MiB", None)
    )
    assert text_of(small) == text_of(large)
