"""What the columns of a job share is not computed again for each block of them."""

import re
from functools import reduce
from operator import add

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import col
from coltile.interop import xgboost

ROWS = 20_000
OUTPUTS = [f"out{number}" for number in range(200)]


def blocks(ds):
    return int(re.search(r"column blocks: +(\d+)", ds.explain())[1])


def numbers(columns, prefix="f"):
    random = np.random.default_rng(0)
    return {f"{prefix}{number}": random.random(ROWS, np.float32) for number in range(columns)}


def with_many_outputs(ds, seen_rows):
    def spread(arrays):
        seen_rows.append(len(arrays["f0"]))
        return {name: arrays["f0"] + number for number, name in enumerate(OUTPUTS)}

    return ds.map_batches(spread, reads="f0", adds=dict.fromkeys(OUTPUTS, "float32"))


def test_a_model_of_many_classes_is_scored_in_one_block(tmp_path):
    table = pa.table({**numbers(7), "y": np.arange(ROWS) % 300})
    ds = ct.from_arrow(table, device="cpu", memory="128MiB")
    binned = ds.bin(ds.fit_bins(table.column_names[:7])).slice(0, 600)
    params = {"objective": "multi:softprob", "num_class": 300, "max_depth": 2, "nthread": 1}
    model = xgboost.train(params, binned, label="y", num_boost_round=1)
    scored = ds.with_predictions(model)
    assert blocks(scored) == 1
    saved = scored.save(tmp_path / "scores").to_arrow().drop_columns(table.column_names)
    np.testing.assert_array_equal(np.column_stack(saved.columns), model.predict(table))


@pytest.mark.parametrize(
    ("job", "most_passes"),
    [
        (lambda ds, path: ds.save(path), 1),
        (lambda ds, path: ds.write_parquet(path), 1),
        (lambda ds, path: ds.to_arrow(), 1),
        (lambda ds, path: ds.describe(), 1),
        (lambda ds, path: ds.persist(), 1),
        (lambda ds, path: list(ds.batches(1_000)), 1),
        (lambda ds, path: ds.fit_bins(sample_rows=1_000), 1),
        (lambda ds, path: ds.bin(ds.fit_bins(sample_rows=1_000)).histogram(), 2),
    ],
    ids=["save", "write_parquet", "to_arrow", "describe", "persist", "batches", "fit_bins", "histogram"],
)
def test_a_function_with_many_outputs_sees_each_row_once_in_a_pass(job, most_passes, tmp_path):
    seen_rows = []
    ds = with_many_outputs(ct.from_arrow(pa.table(numbers(1)), device="cpu", memory="64MiB"), seen_rows)
    job(ds, tmp_path / "out")
    assert sum(seen_rows) == most_passes * ROWS


def test_outputs_stay_together_where_other_columns_need_many_blocks(device, tmp_path):
    table, seen_rows = pa.table(numbers(600)), []
    pq.write_table(table, tmp_path / "wide.parquet", use_dictionary=False)
    ds = with_many_outputs(ct.read_parquet(tmp_path / "wide.parquet", device=device, memory="48MiB"), seen_rows)
    assert blocks(ds) > 2
    saved = ds.save(tmp_path / "store").to_arrow()
    assert sum(seen_rows) <= 2 * ROWS
    assert saved.select(table.column_names) == table
    np.testing.assert_array_equal(saved["out199"], table["f0"].to_numpy() + 199)


@pytest.mark.parametrize("use", ["filter", "expressions"])
def test_wide_inputs_that_all_columns_depend_on_are_read_once(use):
    table = pa.table(numbers(120))
    ds = ct.from_arrow(table, device="cpu", memory="16MiB")
    assert blocks(ds) > 1
    sums = [reduce(add, map(col, table.column_names[start::10])) for start in range(10)]
    ds = ds.with_columns(total=reduce(add, sums))
    if use == "filter":
        ds = ds.filter(col("total") > 60)
    else:
        ds = ds.with_columns(**{name: col(name) / col("total") for name in table.column_names})
    assert blocks(ds) == 1


def test_a_join_that_adds_many_columns_does_not_take_them_one_by_one():
    keys = np.arange(400_000)
    table = pa.table({"key": keys, **{f"j{number}": (keys % 100).astype(np.int8) for number in range(8)}})
    ds = ct.from_arrow(pa.table({"key": keys[:ROWS]}), device="cpu", memory="24MiB").join(table, on="key")
    assert blocks(ds) <= 4
    assert ds.to_arrow() == table[:ROWS]


def test_one_column_of_long_strings_does_not_part_all_the_others():
    table = pa.table({**numbers(50), "text": ["x" * 2_000] * ROWS})
    assert blocks(ct.from_arrow(table, device="cpu", memory="32MiB")) <= 2
