"""Real peaks stay within the projection and the budget, and what cannot fit is refused before it runs."""

import re
import shutil
import sys
from contextlib import suppress

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dask.utils import parse_bytes

import coltile as ct
from coltile import col
from coltile.errors import BudgetError
from tests.support.peaks import measure, small_twin
from tests.support.tables import synthetic_table

MIB = 1 << 20
ROWS = 2_000_000

measures = pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc")


def write(folder, table, small_rows=2_000, **options):
    for place, rows in ((folder, table), (small_twin(folder), table.slice(0, small_rows))):
        place.mkdir()
        pq.write_table(rows, place / "0.parquet", **options)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def numbers(root):
    return write(root / "numbers", synthetic_table(ROWS, 32, 0), row_group_size=250_000)


@pytest.fixture(scope="module")
def store(root, numbers):
    for source, path in (
        (numbers, root / "codes.coltile"),
        (small_twin(numbers), small_twin(root / "codes.coltile")),
    ):
        ds = ct.read_parquet(source, device="cpu")
        ds.bin(ds.fit_bins()).save(path)
    return root / "codes.coltile"


@pytest.fixture(scope="module")
def one_group(root):
    random = np.random.default_rng(0)
    table = pa.table({f"f{number}": random.random(3_200_000) for number in range(8)})
    folder = write(root / "one-group", table, row_group_size=table.num_rows)
    assert pq.read_metadata(folder / "0.parquet").row_group(0).total_byte_size > 200_000_000
    return folder


@pytest.fixture(scope="module")
def wide(root):
    return write(root / "wide", synthetic_table(10_000, 5_000, 0), small_rows=8, use_dictionary=False)


@pytest.fixture(scope="module")
def strings(root):
    ids = pa.array(np.random.default_rng(0).integers(2**61, 2**62, 3_000_000)).cast(pa.string())
    return write(root / "strings", pa.table({"id": ids, "again": ids[::-1]}))


@measures
@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "source", "memory", "rows"),
    [
        ("bin", "numbers", "64MiB", ROWS),
        ("derive", "numbers", "64MiB", pytest.approx(0.841 * ROWS, rel=0.01)),
        ("window", "numbers", "32MiB", ROWS),
        ("resample", "store", "32MiB", pytest.approx(2 * ROWS, rel=0.01)),
        ("shape", "numbers", "64MiB", 2 * ROWS),
        ("shuffle", "store", "32MiB", ROWS),
        ("copy", "one_group", "32MiB", 3_200_000),
        ("bin", "wide", "64MiB", 10_000),
        ("copy", "strings", "64MiB", 3_000_000),
        ("bin", "strings", "64MiB", 3_000_000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_save_stays_within_its_projection(job, source, memory, rows, request):
    peak = measure(job, request.getfixturevalue(source), memory=memory)
    assert peak.value == rows
    assert peak.used <= peak.projected <= parse_bytes(memory)
    # Not every step holds its scratch at once, and a shuffle allows for rows that all lie in different parts.
    slack = 4 if job in ("shape", "shuffle") else 2.5
    assert peak.projected <= slack * peak.used, "a wasteful projection makes batches shorter than they need be"


@measures
@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "source", "memory", "value"),
    [
        ("fit", "one_group", "32MiB", 8),
        ("fit", "wide", "64MiB", 5_000),
        ("fit", "strings", "64MiB", 2),
        ("stratify", "numbers", "64MiB", pytest.approx(0.8 * ROWS, abs=20)),
        ("balance", "numbers", "64MiB", pytest.approx(0.8 * ROWS, rel=0.001)),
        ("histogram", "store", "16MiB", ROWS),
        ("layout", "store", "32MiB", ROWS),
        ("describe", "numbers", "48MiB", 32),
        ("append", "numbers", "48MiB", 2 * ROWS),
        ("update", "numbers", "48MiB", ROWS),
        ("compact", "store", "32MiB", ROWS),
        ("batches", "numbers", "48MiB", ROWS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_jobs_stay_within_the_budget(job, source, memory, value, request):
    peak = measure(job, request.getfixturevalue(source), memory=memory)
    assert peak.value == value
    assert peak.used <= parse_bytes(memory)


@measures
@pytest.mark.slow
def test_the_peak_of_a_build_does_not_grow_with_its_rows(numbers, root):
    (longer := root / "longer").mkdir()
    shutil.copytree(small_twin(numbers), small_twin(longer))
    for number in range(10):
        (longer / f"{number}.parquet").hardlink_to(numbers / "0.parquet")
    short, long = (measure("build", source, memory="128MiB", threads=2) for source in (numbers, longer))
    assert (short.value, long.value) == (ROWS, 10 * ROWS)
    assert long.whole < 600 * MIB
    assert long.whole < 1.2 * short.whole
    assert long.used <= 2 * 128 * MIB


@measures
@pytest.mark.slow
def test_a_csv_import_stays_within_twice_the_budget(root):
    lines = [f"{number},{number / 7},{'x' * 1_000}{number}\n" for number in range(10_000)]
    for folder, block, repeats in ((root / "csv", lines, 64), (small_twin(root / "csv"), lines[:100], 1)):
        folder.mkdir()
        with open(folder / "0.csv", "w") as file:
            file.writelines(["n,ratio,text\n", *block * repeats])
    bound = 2 * 64 * MIB
    assert (root / "csv" / "0.csv").stat().st_size > 4 * bound
    peak = measure("import", root / "csv", memory="64MiB")
    assert peak.value == 640_000
    assert peak.used <= bound


def explained(ds):
    return {name.strip(): text.strip() for name, text in (line.split(":", 1) for line in ds.explain().splitlines())}


@pytest.fixture(scope="module")
def small(root):
    return write(root / "small", synthetic_table(50_000, 16, 0))


def test_a_projection_is_the_buffers_that_one_can_count_by_hand(device):
    table = pa.table({"x": np.zeros(1024, np.float32)})
    lines = explained(ct.from_arrow(table, memory="1MiB", device=device).sample(0.5))
    there = "host" if device == "cpu" else "device"
    # A row has a float32 and its mask. The sample needs row numbers too.
    expected = {
        "columns as read": (5, there),
        "source row numbers": (8, there),
        "the batch before": (13, there),
        "keys, on their way from floats to words": (32, there),
        "hashes": (8, there),
        "a mask, and the numbers of the rows that it keeps": (10, there),
        "copies of the live columns": (13, there),
        "a part, in pieces and joined": (10, there),
        "its encoded columns": (5, "host"),
        "its file": (5, "host"),
        "which bundles use each row, and one feature's rows": (16, "host"),
        "freed but not yet returned": (128, "host"),
    }
    if device != "cpu":
        expected["pinned memory"] = 64, "host"
    for name, (kib, place) in expected.items():
        assert lines[name] == f"{kib}.00 kiB on the {place}"
    assert f"({1024 * sum(kib for kib, _ in expected.values()):,} bytes)" in lines["projected peak"]
    assert lines["live columns"] == f"26.00 kiB on the {there}"
    output = "36.00 kiB on the host" if device == "cpu" else "10.00 kiB on the device, 26.00 kiB on the host"
    assert lines["output"] == output


def test_a_smaller_budget_means_more_blocks_and_the_same_answer(small, tmp_path):
    results = {}
    for memory in ("4MiB", "1GiB"):
        ds = ct.read_parquet(small, memory=memory, device="cpu")
        bins = ds.fit_bins(sample_rows=5_000)
        results[int(explained(ds)["column blocks"])] = (
            bins.to_json(),
            ds.bin(bins).save(tmp_path / memory).codes().to_arrow(),
        )
    (many, narrow), (one, whole) = results.items()
    assert many > one == 1
    assert narrow == whole


def test_partitions_that_are_kept_whole_fit_the_budget(small):
    stores = dask.compute(*ct.read_parquet(small, memory="4MiB", device="cpu").to_delayed())
    assert sum(store.num_rows for store in stores) == 50_000
    assert max(store.nbytes for store in stores) <= 2 * MIB


def test_a_budget_that_leaves_only_crumbs_of_partitions_gets_a_warning(small, recwarn):
    with pytest.raises(BudgetError) as refusal:
        ct.read_parquet(small, memory=100_000, device="cpu").select("f0").to_delayed()
    least = int(re.search(r"needs ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    for memory in range(least, 2 * least, 1_000):
        with suppress(BudgetError):
            crumbs = ct.read_parquet(small, memory=memory, device="cpu").select("f0").to_delayed()
            break
    told = str(recwarn.pop(ct.ColtileWarning).message)
    advised = re.search(f"each of {len(crumbs):,} partitions, .* try memory='(.+)'", told)[1]
    assert len(ct.read_parquet(small, memory=advised, device="cpu").select("f0").to_delayed()) < len(crumbs) / 10
    assert len(ct.read_parquet(small, partition_rows=100, device="cpu").select("f0").to_delayed()) == 500
    assert ct.ColtileWarning not in [each.category for each in recwarn]


@pytest.mark.parametrize(
    "job",
    [
        lambda ds, path: ds.save(path),
        lambda ds, path: ds.explain(),
        lambda ds, path: ds.fit_bins(),
        lambda ds, path: ds.persist(),
        lambda ds, path: ds.batches(10),
        lambda ds, path: ds.to_layout("row"),
    ],
    ids=["save", "explain", "fit_bins", "persist", "batches", "to_layout"],
)
def test_what_cannot_fit_a_column_at_a_time_is_refused_with_the_numbers(job, small, tmp_path):
    calls = []
    ds = ct.read_parquet(small, memory=100_000).map_batches(calls.append, reads="f0", adds={"f0": "f4"})
    with pytest.raises(BudgetError, match=r"memory=100,000 bytes cannot hold the work for 'f\d+'") as caught:
        job(ds, tmp_path / "store")
    assert not calls
    assert not (tmp_path / "store").exists()

    enough = re.search(r"needs [\d,]+ .* try memory='(\w+)'", str(caught.value))[1]
    assert job(ct.read_parquet(small, memory=enough), tmp_path / "store") is not None


def test_a_sample_or_a_window_beyond_the_budget_is_refused_and_not_made_smaller():
    ds = ct.from_arrow(pa.table({"x": np.arange(1e6)}), memory="4MiB")
    with pytest.raises(BudgetError, match=r"'x'.*, or lower sample_rows"):
        ds.fit_bins(sample_rows=900_000)
    with pytest.raises(BudgetError, match="halo of 899,999") as caught:
        ds.with_columns(mean=col("x").rolling(900_000).mean()).fit_bins("mean", sample_rows=1_000)
    assert "sample_rows" not in str(caught.value)
    with pytest.raises(BudgetError, match="halo of 899,999"):
        ds.with_columns(mean=col("x").rolling(900_000).mean()).to_arrow()
