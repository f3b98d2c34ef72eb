"""Each stated limit is refused by name before any data is read, and what lies within it works."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import limits
from coltile.errors import ArgumentError, LimitError
from tests.support.faults import OLD, numbers
from tests.support.stores import forge, newest, snapshot


def test_the_docs_state_every_limit():
    text = (Path(__file__).parents[2] / "docs" / "reliability.md").read_text(encoding="utf-8")
    stated = {name: int(n.replace(",", "")) for n, name in re.findall(r"\| ([\d,]+) \| `(MAX_\w+)` \|", text)}
    assert stated == {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: rows.fit_bins(max_bins=2**24 + 1), "max_bins: 16,777,217 is past the limit of 16,777,216"),
        (lambda rows: rows.fit_bins(max_categories=10**30), "max_categories: .* limit of 16,777,216"),
        (lambda rows: rows.kfold(10**9), "k: .* limit of 10,000"),
        (lambda rows: rows.sample(101, replace=True), "100"),
        (lambda rows: rows.with_columns(y=ct.col("x").shift(10**13)), "limit of 1,000,000,000,000"),
    ],
)
def test_an_argument_past_its_limit_is_refused_without_a_job(call, message):
    def never(columns):
        raise AssertionError("a job ran")

    with pytest.raises((LimitError, ArgumentError), match=message):
        call(numbers(OLD).map_batches(never, reads="x", adds={"x": "int64"}))


def test_the_largest_bin_budget_works():
    assert numbers(OLD).fit_bins(max_bins=limits.MAX_BINS)["x"].num_codes == len(OLD) + 1


@pytest.mark.slow
def test_columns(tmp_path):
    names = [f"c{number}" for number in range(limits.MAX_COLUMNS + 1)]
    table = pa.table([pa.array([1], pa.int8())] * len(names), names)
    assert ct.from_arrow(table.remove_column(0)).select(names[-1]).to_arrow().to_pydict() == {names[-1]: [1]}
    pq.ParquetWriter(tmp_path / "wide", table.schema, store_schema=False).close()
    bins = json.dumps({"format": "coltile-bins", "version": 1, "features": [{}] * len(names)})
    for call in (
        lambda: ct.from_arrow(table),
        lambda: ct.read_parquet(tmp_path / "wide"),
        lambda: ct.Bins.from_json(bins),
    ):
        with pytest.raises(ct.ColtileError, match="100,001 is past the limit of 100,000"):
            call()


def test_rows(tmp_path):
    numbers([1]).save(store := tmp_path / "store")
    forge(store, lambda document: document["parts"][0].update(rows=limits.MAX_ROWS))
    assert ct.open_store(store).count() == 10**12
    before = snapshot(store)
    with pytest.raises(LimitError, match="rows: 1,000,000,000,001 is past the limit"):
        numbers([1]).save(store, mode="append")
    assert snapshot(store) == before
    forge(store, lambda document: document["parts"][0].update(rows=limits.MAX_ROWS + 1))
    with pytest.raises(ct.ColtileError, match="rows: 1,000,000,000,001 is past the limit"):
        ct.open_store(store)


def test_classes():
    rows = ct.from_arrow(pa.table({"x": np.arange(limits.MAX_CLASSES + 1)}))
    with pytest.raises(LimitError, match="classes of column 'x': 65,537 is past the limit of 65,536"):
        rows.kfold(2, stratify="x")[0][0].count()


def test_a_huge_manifest_is_refused_by_its_size(tmp_path):
    numbers(OLD).save(store := tmp_path / "store")
    with newest(store).open("r+b") as file:
        file.truncate(limits.MAX_MANIFEST_BYTES + 1)
    with pytest.raises(LimitError, match=r"manifest-00000001\.json: 1,073,741,825 is past the limit"):
        ct.open_store(store)


def test_a_manifest_too_large_to_open_is_not_published(tmp_path, monkeypatch):
    numbers(OLD).save(store := tmp_path / "store")
    before = snapshot(store)
    monkeypatch.setattr("coltile.io.store.manifest.MAX_MANIFEST_BYTES", newest(store).stat().st_size)
    with pytest.raises(LimitError, match="bytes of the manifest"):
        numbers(OLD).save(store, mode="append")
    assert snapshot(store) == before
