"""Rows by position, samples and folds."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import col
from coltile.errors import ArgumentError, RowIndexError
from tests.support import reference


def numbered(rows, columns=(), **options):
    return ct.from_arrow(pa.table({"n": np.arange(rows), **dict(columns)}), **options)


def numbers(ds):
    return ds.select("n").to_arrow()["n"].to_pylist()


def test_descending_indices_with_repeats_and_a_subset_of_them(device, tmp_path):
    rng = np.random.default_rng(0)
    table = pa.table({"x": rng.normal(size=900), "label": rng.choice(["a", "b"], 900), "weight": rng.random(900)})
    for number in range(3):
        pq.write_table(table.slice(300 * number, 300), tmp_path / f"{number}.parquet", row_group_size=70)
    ds = ct.read_parquet(tmp_path, device=device, partition_rows=128)
    bins, first, second = ds.fit_bins("x"), np.repeat(np.arange(899, 0, -7), 3), rng.integers(-387, 387, 200)
    expected = reference.binned(table, bins).take(first)
    reference.assert_same(ds.bin(bins).take(first).codes().to_arrow(), expected)
    reference.assert_same(ds.bin(bins).take(first).take(second).codes().to_arrow(), expected.take(second % 387))


def test_a_shuffle_larger_than_the_budget(device):
    index = np.random.default_rng(0).permutation(5000)
    assert numbers(numbered(5000, device=device, memory="32KiB").take(index)) == index.tolist()


@pytest.mark.parametrize(
    "bounds",
    [
        (None, None, 1),
        (5, 40, 1),
        (-9, None, 2),
        (None, None, -1),
        (40, 3, -11),
        (7, 7, 1),
        (9, 2, 1),
        (-(10**30), 10**30, 1),
        (3, None, 10**30),
        (None, None, -(10**30)),
    ],
    ids=str,
)
def test_slice_is_pythons(device, bounds):
    ds = numbered(100, device=device, partition_rows=16)
    assert numbers(ds.slice(*bounds)) == list(range(100))[slice(*bounds)]
    assert numbers(ds.filter(col("n") % 2 == 1).slice(*bounds)) == list(range(1, 100, 2))[slice(*bounds)]


def test_a_bad_index_is_refused_as_early_as_it_can_be():
    for index in ([10], [-11], [True], [0.5]):
        with pytest.raises(RowIndexError):
            numbered(10).take(index)
    late = numbered(10).filter(col("n") < 5).take([5])
    with pytest.raises(RowIndexError, match="row 5 is out of range for 5 rows"):
        late.to_arrow()


def test_a_plan_keeps_its_own_index():
    index = np.array([1, 2])
    ds = numbered(5).take(index)
    index[:] = 0
    assert numbers(ds) == [1, 2]


def test_row_numbers_past_2_to_the_32(device):
    """The chunks share one array of a million rows."""
    chunk, last = pa.array(np.zeros(2**20, np.int8)), pa.array(np.arange(1, 101), pa.int8())
    ds = ct.from_arrow(pa.table({"n": pa.chunked_array([chunk] * 2**12 + [last])}), device=device)
    assert ds.count() == 2**32 + 100
    assert numbers(ds.take([-1, 2**32, 2**32 - 1, 2**32 + 6])) == [100, 1, 0, 7]
    tail = ds.slice(2**32, None)
    assert numbers(tail.sample(0.5)) == (1 + reference.sample(range(2**32, 2**32 + 100), 0.5, 0)).tolist()
    assert numbers(tail.sample(0.5)) != (1 + reference.sample(range(100), 0.5, 0)).tolist()


GOLDEN = {
    "sample": (lambda ds: ds.sample(0.3, seed=1), [0, 2, 3, 7, 10, 14, 17, 18, 19, 20, 21, 22, 23]),
    "sample of a sample": (lambda ds: ds.sample(0.7).sample(0.5), [4, 8, 10, 11, 12, 18, 19, 21, 22, 23]),
    "with replacement": (lambda ds: ds.sample(0.5, seed=2, replace=True), [1, 3, 5, 7, 10, 13, 14, 15, 16, 18, 22]),
    "by text": (
        lambda ds: ds.sample(0.5, key="text"),
        [0, 1, 2, 4, 5, 6, 7, 8, 10, 11, 12, 13, 14, 16, 17, 18, 19, 20, 22, 23],
    ),
    "by float": (lambda ds: ds.sample(0.5, key="float"), [0, 1, 3, 7, 8, 9, 10, 11, 12, 13, 17, 22]),
    "fold": (lambda ds: ds.kfold(3, seed=3)[0][1], [1, 3, 6, 7, 9, 13, 16, 22, 23]),
    "grouped fold": (
        lambda ds: ds.kfold(3, key="text")[0][1],
        [0, 1, 3, 5, 6, 7, 9, 11, 12, 13, 15, 17, 18, 19, 21, 23],
    ),
    "stratified fold": (lambda ds: ds.kfold(3, stratify="text")[2][1], [4, 12, 13, 14, 15, 17, 20]),
}


def golden_input(**options):
    return numbered(24, {"text": ["a", "b", "c", "d", "é", None] * 4, "float": np.arange(24) / 2}, **options)


@pytest.mark.parametrize("partition_rows", [None, 5])
@pytest.mark.parametrize("name", GOLDEN)
def test_random_choices_never_change(device, name, partition_rows):
    """Users' saved experiments depend on these rows."""
    subset, expected = GOLDEN[name]
    assert numbers(subset(golden_input(device=device, partition_rows=partition_rows))) == expected


def assert_binomial(count, rows, chance):
    assert abs(count - rows * chance) <= 4 * math.sqrt(rows * chance * (1 - chance))


def test_samples_have_their_size_and_are_independent(device):
    ds = numbered(100_000, device=device)
    for fraction in (0, 0.01, 0.5, 1):
        assert_binomial(ds.sample(fraction).count(), 100_000, fraction)
    assert_binomial(ds.sample(0.5).sample(0.5).count(), 100_000, 0.25)
    first, second = (np.array(numbers(ds.sample(0.5, seed=seed))) for seed in (0, 1))
    assert_binomial(len(np.intersect1d(first, second)), 100_000, 0.25)
    assert_binomial(np.count_nonzero(np.diff(first) == 1), len(first), 0.5)
    assert_binomial(ds.sample(0.5).kfold(2)[0][1].count(), 100_000, 0.25)


@pytest.mark.parametrize(("mean", "rows"), [(0, 100), (1, 50_000), (3.5, 20_000), (100, 1000)])
def test_repeats_are_poisson_and_in_row_order(device, mean, rows):
    drawn = np.array(numbers(numbered(rows, device=device).sample(mean, replace=True)), np.int64)
    assert (np.diff(drawn) >= 0).all()
    repeats = np.bincount(drawn, minlength=rows)
    for times in range(int(mean), int(mean) + 3):
        assert_binomial(
            np.count_nonzero(repeats == times), rows, math.exp(-mean) * mean**times / math.factorial(times)
        )


def test_a_sample_depends_on_source_rows_not_on_other_steps(device):
    ds = numbered(300, device=device, partition_rows=64)
    even = ds.filter(col("n") % 2 == 0)
    expected = [n for n in numbers(ds.sample(0.5)) if n % 2 == 0]
    assert numbers(even.sample(0.5)) == numbers(even.persist().sample(0.5)) == expected
    assert numbers(ds.sample(0.8).persist().sample(0.5)) == numbers(ds.sample(0.8).sample(0.5))


def test_a_key_decides_by_value_alone(device):
    keys = pa.array(np.arange(400) % 50, mask=np.arange(400) % 50 == 7)
    columns = {
        "int64": keys,
        "int8": keys.cast("int8"),
        "float": keys.to_numpy(False),
        "coded": keys.dictionary_encode(),
    }
    ds = numbered(400, columns, device=device, partition_rows=90)
    for replace in (False, True):
        expected = reference.sample(keys.to_pylist(), 0.5, 4, replace=replace).tolist()
        assert [numbers(ds.sample(0.5, seed=4, key=key, replace=replace)) for key in columns] == [expected] * 4
    assert numbers(ds.slice(None, None, -1).sample(0.5, key="int8"))[::-1] == numbers(ds.sample(0.5, key="int8"))


@pytest.mark.parametrize("options", [{}, {"key": "group"}, {"stratify": "label"}], ids=str)
def test_folds_share_out_the_rows(device, options):
    rng = np.random.default_rng(0)
    group, label = rng.integers(0, 200, 2000), np.sort(rng.choice(4, 2000, p=[0.8, 0.15, 0.048, 0.002]))
    ds = numbered(
        2000, {"group": group, "label": pa.array(label, mask=label == 1)}, device=device, partition_rows=700
    )
    pairs = [(numbers(train), numbers(test)) for train, test in ds.kfold(5, **options)]
    assert sorted(n for _, test in pairs for n in test) == list(range(2000))
    for train, test in pairs:
        assert sorted(train + test) == list(range(2000))
        if "key" in options:
            assert not set(group[train]) & set(group[test])
            assert_binomial(len(set(group[test])), 200, 0.2)
        else:
            assert_binomial(len(test), 2000, 0.2)
    if "stratify" in options:
        assert np.ptp([np.bincount(label[test], minlength=4) for _, test in pairs], axis=0).max() <= 1


def test_stratified_folds_of_a_stratified_fold(device):
    train = numbered(240, {"label": np.arange(240) % 3 == 0}, device=device, partition_rows=50).kfold(
        4, stratify="label"
    )[0][0]
    for _, test in train.kfold(3, stratify="label"):
        assert np.bincount(test.to_arrow()["label"]).tolist() == [40, 20]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *[(lambda ds, f=fraction: ds.sample(f), "fraction must be") for fraction in (-0.1, 1.1, math.nan, "half")],
        (lambda ds: ds.sample(101, replace=True), "from 0 to 100"),
        (lambda ds: ds.sample(0.5, seed=0.5), "seed"),
        (lambda ds: ds.kfold(1), "at least 2"),
        (lambda ds: ds.kfold(2, key="n", seed=0.5), "seed"),
        (lambda ds: ds.slice(0, 1, 0), "cannot be 0"),
        (lambda ds: ds.slice(0.5, 1), "whole number"),
    ],
)
def test_bad_arguments_are_refused_at_plan_time(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(numbered(3))
