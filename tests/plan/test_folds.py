"""Folds neither leak nor come out empty, and draws stay independent, whatever came before them."""

import tempfile
from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coltile as ct
from coltile import col
from coltile.errors import ArgumentError, LimitError
from coltile.limits import MAX_NESTING
from coltile.plan.splits import group_folds


def numbered(rows, device="cpu", partition_rows=None, **columns):
    return ct.from_arrow(pa.table({"id": np.arange(rows), **columns}), device=device, partition_rows=partition_rows)


def column(ds, name="id"):
    return ds.select(name).to_arrow()[name].to_pylist()


def assert_no_leak(ds, pairs, key="id"):
    for train, test in pairs:
        assert set(column(train, key)).isdisjoint(column(test, key))
        assert sorted(column(train) + column(test)) == sorted(column(ds))
    assert sorted(row for _, test in pairs for row in column(test)) == sorted(column(ds))


@pytest.mark.parametrize("second_key", ["id", "before", "after"])
def test_a_keyed_sample_of_a_saved_one_is_independent(tmp_path, second_key):
    ds = numbered(8_000).with_columns(before=col("id")).sample(0.5, key="id").with_columns(after=col("id"))
    for number, share in enumerate([0.25, 0.125]):
        ds.save(tmp_path / str(number))
        ds = ct.open_store(tmp_path / str(number)).sample(0.5, key=second_key)
        assert ds.count() == pytest.approx(8_000 * share, rel=0.1)


def test_keyed_folds_of_a_saved_or_appended_fold_are_not_empty(tmp_path):
    train = numbered(3_000).kfold(3, key="id")[0][0]
    numbered(0).save(tmp_path / "appended")
    for stored in (train.persist().save(tmp_path / "saved"), train.save(tmp_path / "appended", mode="append")):
        assert min(test.count() for _, test in stored.kfold(3, key="id")) > 550


def test_a_store_does_not_change_the_draws_that_were_right(tmp_path):
    stored = numbered(500, other=np.arange(500) * 7 + 1_000).sample(0.5, key="id").save(tmp_path / "store")
    fresh = ct.from_arrow(stored.to_arrow())
    for options in ({}, {"key": "other"}, {"key": "id", "seed": 1}):
        assert column(stored.sample(0.5, **options)) == column(fresh.sample(0.5, **options))


COPYING = {
    "bootstrap": lambda ds: ds.sample(1.0, replace=True),
    "keyed bootstrap": lambda ds: ds.sample(2.0, replace=True, key="id"),
    "take": lambda ds: ds.take(np.random.default_rng(0).integers(0, 600, 600)),
    "concat": lambda ds: ct.concat([ds, ds.filter(col("y"))]),
    "take from both ends": lambda ds: ds.filter(col("id") >= 0).take(np.arange(-600, 600)),
}


def appended_in_pieces(ds, path):
    ds.slice(0, 0).save(path)
    for start in (0, 300):
        ds.slice(start, start + 300 if not start else None).save(path, mode="append")
    return ct.compact_store(path)


THEN = {
    "nothing": lambda ds, folder: ds,
    "persist": lambda ds, folder: ds.persist(),
    "slice": lambda ds, folder: ds.slice(None, None, -1),
    "save": lambda ds, folder: ds.save(folder / "first").persist().save(folder / "second"),
    "append": lambda ds, folder: appended_in_pieces(ds, folder / "store"),
    "update": lambda ds, folder: ds.save(folder / "a").with_columns(y=col("y")).save(folder / "a", mode="update"),
}


@pytest.mark.parametrize("copying", COPYING.values(), ids=COPYING)
@pytest.mark.parametrize("then", THEN.values(), ids=THEN)
@pytest.mark.slow
def test_copies_of_a_row_stay_in_one_fold(tmp_path, copying, then):
    ds = then(copying(numbered(600, y=np.arange(600) % 10 == 0)), tmp_path)
    assert ds.schema.names == ["id", "y"]
    assert_no_leak(ds, ds.kfold(2))
    pairs = ds.kfold(5, stratify="y")
    assert_no_leak(ds, pairs)
    positives = [sum(column(test, "y")) for _, test in pairs]
    assert max(positives) - min(positives) <= 2


def test_rows_that_a_store_appends_to_itself_are_copies(tmp_path):
    stored = numbered(300, y=np.arange(300) % 3 == 0).save(tmp_path / "store")
    stored.filter(col("y")).save(tmp_path / "store", mode="append")
    later = numbered(50, y=[False] * 50).with_columns(id=col("id") + 300).save(tmp_path / "store", mode="append")
    assert later.count() == 450
    assert_no_leak(later, later.kfold(3))
    with pytest.raises(ArgumentError, match="all its columns"):
        later.select().save(tmp_path / "store", mode="update", drop=["id", "y"])


def test_a_store_of_a_bootstrap_knows_the_rows_that_it_was_drawn_from(tmp_path):
    ds = numbered(300)
    ds.sample(1.0, replace=True).save(tmp_path / "store")
    both = ds.save(tmp_path / "store", mode="append")
    assert_no_leak(both, both.kfold(3))


def test_a_bootstrap_keeps_its_copies_together_through_arrow(tmp_path):
    bootstrap = numbered(300).sample(1.0, replace=True)
    for again in (ct.from_arrow(bootstrap), ct.import_arrow(bootstrap, tmp_path / "streamed")):
        assert again.to_arrow() == bootstrap.to_arrow()
        assert_no_leak(again, again.kfold(3))


def test_balanced_folds_of_ten_groups(device):
    ds = numbered(200, device, g=np.arange(200) % 10)
    pairs = ds.kfold(5, key="g", balanced=True)
    assert [test.count() for _, test in pairs] == [40] * 5
    assert_no_leak(ds, pairs, "g")
    assert column(ds.kfold(5, key="g", balanced=True, seed=1)[0][1]) != column(pairs[0][1])
    assert [test.count() for _, test in ds.kfold(4, balanced=True)] == [50] * 4
    with pytest.raises(ArgumentError, match="10 groups cannot fill 11 folds"):
        ds.kfold(11, key="g", balanced=True)[0][1].count()
    assert numbered(0, device).kfold(2, balanced=True)[0][0].count() == 0


def test_groups_and_classes_together(device):
    groups = np.arange(1_000) % 100
    ds = numbered(1_000, device, g=[f"user {group}" for group in groups], y=groups < 10)
    pairs = ds.kfold(5, key="g", stratify="y")
    assert [Counter(column(test, "y")) for _, test in pairs] == [{True: 20, False: 180}] * 5
    assert_no_leak(ds, pairs, "g")


def test_uneven_groups_are_as_well_balanced_as_by_scikit_learn():
    model_selection = pytest.importorskip("sklearn.model_selection")
    rng = np.random.default_rng(0)
    groups = rng.zipf(1.3, 5_000) % 300 + 300 * rng.integers(0, 2, 5_000)
    classes = (rng.random(5_000) < (groups % 7) / 20) + (rng.random(5_000) < 0.05).astype(int)

    def imbalance(tests):
        return np.ptp(
            [np.bincount(classes[test], minlength=3) / np.bincount(classes) for test in tests], axis=0
        ).max()

    ours = [column(test) for _, test in numbered(5_000, g=groups, y=classes).kfold(4, key="g", stratify="y")]
    theirs = [test for _, test in model_selection.StratifiedGroupKFold(4).split(groups, classes, groups)]
    assert imbalance(ours) <= imbalance(theirs) + 0.01


def test_more_groups_than_can_be_listed_give_the_same_folds_on_any_partitions():
    rng = np.random.default_rng(0)
    columns = {"g": rng.integers(0, 3_000, 9_000), "y": rng.random(9_000) < 0.01}
    with mock.patch.object(group_folds, "MAX_CELLS", 256):
        found = []
        for partition_rows in (None, 700, 90):
            ds = numbered(9_000, partition_rows=partition_rows, **columns)
            found.append([column(test) for _, test in ds.kfold(3, key="g", stratify="y")])
        with pytest.raises(LimitError, match="too many classes"):
            ds.kfold(3, key="g", stratify="id")[0][0].count()
    assert found[0] == found[1] == found[2]
    assert np.ptp([len(test) for test in found[0]]) < 100
    assert np.ptp([columns["y"][test].sum() for test in found[0]]) <= 1
    assert sum(len(set(columns["g"][test])) for test in found[0]) == len(set(columns["g"]))


def test_one_pass_deals_all_folds_and_explain_makes_none():
    seen = []

    def group(arrays):
        seen.append(len(arrays["id"]))
        return {"g": arrays["id"] % 10}

    pairs = numbered(100).map_batches(group, reads="id", adds={"g": "int64"}).kfold(5, key="g", balanced=True)
    assert "after a counting pass" in pairs[0][0].explain()
    assert not seen
    assert sum(test.count() for _, test in pairs) == 100
    assert sum(seen) == 100 * (1 + 5)


@pytest.mark.parametrize("counted", [False, True])
def test_a_thousand_slices_and_takes(counted):
    ds, expected = numbered(3_000), np.arange(3_000)
    ds = ds.filter(col("id") >= 0) if counted else ds
    for step in range(1_000):
        if step % 100 == 99:
            ds, expected = ds.take(np.arange(len(expected))[::-1]), expected[::-1]
        else:
            ds, expected = ds.slice(1, None), expected[1:]
    assert column(ds) == expected.tolist()


@pytest.mark.slow
def test_a_thousand_windows():
    ds = numbered(1_500)
    for _ in range(1_000):
        ds = ds.with_columns(id=col("id").shift(1))
    assert column(ds) == [None] * 1_000 + list(range(500))


CHAINS = {
    "filters and slices": lambda ds: ds.filter(col("id") >= 0).slice(None, None),
    "bootstraps": lambda ds: ds.sample(0.8, replace=True),
    "stratified folds": lambda ds: ds.kfold(50, stratify="id")[0][0],
    "balanced folds": lambda ds: ds.kfold(2, balanced=True)[0][0],
}


@pytest.mark.slow
@pytest.mark.parametrize("link", CHAINS.values(), ids=CHAINS)
def test_the_longest_chain_runs_and_a_longer_one_is_refused(link):
    ds = numbered(0 if link is CHAINS["balanced folds"] else 20)
    with pytest.raises(LimitError, match="persist"):
        for _ in range(MAX_NESTING + 1):
            ds = link(ds)
    assert set(column(ds)) <= set(range(20))
    assert set(column(link(ds.persist()))) <= set(column(ds))


def _appended_to_itself(ds, path, rng):
    ds.save(path).sample(0.3, seed=int(rng.integers(9))).save(path, mode="append")
    return ct.open_store(path)


ANY_STEP = [
    lambda ds, path, rng: ds.sample(1.2, replace=True, key=rng.choice([None, "id", "g"])),
    lambda ds, path, rng: ds.sample(0.8, key=rng.choice([None, "id", "g"])),
    lambda ds, path, rng: ds.take(rng.integers(0, ds.count(), 300)),
    lambda ds, path, rng: ds.slice(None, None, -1),
    lambda ds, path, rng: ds.filter(col("id") % 7 != 0),
    lambda ds, path, rng: ds.kfold(4, key=rng.choice([None, "id", "g"]), stratify=rng.choice([None, "y"]))[0][0],
    lambda ds, path, rng: ct.concat([ds.slice(0, 90), ds]),
    lambda ds, path, rng: ds.persist().with_columns(y=col("y").shift(1)),
    lambda ds, path, rng: ds.save(path),
    lambda ds, path, rng: ds.save(path),
    _appended_to_itself,
]


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32))
@pytest.mark.slow
def test_no_source_row_is_on_both_sides_of_a_fold_after_any_steps(seed):
    rng = np.random.default_rng(seed)
    ds = numbered(400, g=np.arange(400) // 2, y=rng.random(400) < 0.3)
    with tempfile.TemporaryDirectory() as folder:
        for number, step in enumerate(rng.choice(ANY_STEP, rng.integers(1, 6))):
            ds = step(ds, f"{folder}/{number}", rng)
        key, stratify = rng.choice([None, None, "id", "g"]), rng.choice([None, "y"])
        pairs = ds.kfold(2, key=key, stratify=stratify, balanced=rng.random() < 0.3)
        assert_no_leak(ds, pairs)
        assert min(test.count() for _, test in pairs) > 0
