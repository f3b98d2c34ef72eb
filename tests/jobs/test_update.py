"""Updates add, replace and drop a store's columns, and compaction tidies up after them and after appends."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import col
from coltile.errors import ArgumentError, BudgetError, DataError
from tests.support import reference
from tests.support.stores import assert_tidy, data_files, manifest, newest, part_rows, snapshot

ROW = np.arange(100)
TABLE = pa.table({"id": ROW, "x": ROW % 7 / 2, "word": [f"w{n % 5}" for n in ROW]})


@pytest.fixture
def store(tmp_path):
    """Parts of 30, 30, 1 and 39 rows, with `x` binned."""
    path, bins = tmp_path / "store", ct.from_arrow(TABLE).fit_bins("x")
    for start, stop in ((0, 30), (30, 60), (60, 61), (61, 100)):
        rows = ct.from_arrow(TABLE[start:stop], partition_rows=100)
        rows.bin(bins).save(path, mode="append" if start else "create")
    return path


def stored(**changes):
    columns = {"id": ROW, "x": TABLE["x"], "word": TABLE["word"], **changes}
    return pa.table({name: column for name, column in columns.items() if column is not None})


def sources(table, folder, **options):
    """The same rows by every kind of plan."""
    pq.write_table(table, folder / "new.parquet", row_group_size=17)
    yield ct.read_parquet(folder / "new.parquet", **options)
    yield ct.from_arrow(table, partition_rows=7, **options).persist()
    yield ct.from_arrow(table.take(ROW[::-1]), **options).slice(None, None, -1)
    twice = table.take(np.repeat(ROW, 2)).append_column("odd", pa.array(np.arange(200) % 2 == 1))
    yield ct.from_arrow(twice, partition_rows=11, **options).filter(col("odd")).select(*table.column_names)


def test_an_update_is_cut_at_the_parts_and_touches_no_other_file(store, tmp_path, device):
    before = data_files(store)
    for step, rows in enumerate(sources(TABLE, tmp_path, device=device)):
        updated = rows.with_columns(y=col("id") * step).select("id", "y").save(store, mode="update", match="id")
        reference.assert_same(updated.to_arrow(), stored(y=ROW * step))
        assert part_rows(store) == [30, 30, 1, 39]
        # The files of a replaced column go as soon as nothing else lives in them.
        assert before.items() < data_files(store).items() and len(data_files(store)) == 8
        assert_tidy(store)


def test_a_replaced_column_keeps_its_place_and_can_change_its_type_and_bins(store, device):
    rows = ct.from_arrow(TABLE, device=device).with_columns(id=col("word"))
    bins = rows.fit_bins(["x", "word"], max_bins=2)
    updated = rows.bin(bins).save(store, mode="update", by_position=True)
    assert updated.bins == ct.open_store(store).bins == bins
    expected = reference.binned(TABLE.set_column(0, "id", TABLE["word"]), bins)
    reference.assert_same(ct.open_store(store, device=device).codes().to_arrow(), expected)


def test_dropping_writes_no_file_and_a_name_can_come_back(store):
    before = data_files(store)
    dropped = ct.open_store(store).save(store, mode="update", drop="x")
    assert dropped.bins is None and data_files(store) == before
    reference.assert_same(dropped.to_arrow(), stored(x=None))
    back = dropped.with_columns(x=-col("id")).save(store, mode="update", drop=["word"])
    reference.assert_same(back.to_arrow(), pa.table({"id": ROW, "x": -ROW}))
    assert_tidy(store)


def test_columns_that_a_plan_only_hands_on_from_the_store_are_not_rewritten(store):
    rows = ct.open_store(store).with_columns(before=col("id").shift(1), word=col("id"))
    updated = rows.save(store, mode="update")
    assert {str([file["ids"] for file in part["files"]]) for part in manifest(store)["parts"]} == {
        "[[[0, 3]], [[3, 5]]]"
    }
    reference.assert_same(updated.to_arrow(), stored(word=ROW, before=pa.array([None, *range(99)])))


def test_the_same_column_of_another_store_or_in_another_order_is_written_if_vouched_for(store, tmp_path):
    other = ct.from_arrow(pa.table({"id": -ROW})).save(tmp_path / "other")
    assert other.save(store, mode="update", by_position=True).to_arrow()["id"].to_pylist() == list(-ROW)
    backwards = ct.open_store(store).select("id").slice(None, None, -1)
    assert backwards.save(store, mode="update", by_position=True).to_arrow()["id"].to_pylist() == list(-ROW[::-1])


@pytest.mark.parametrize(
    ("ours", "theirs", "wrong"),
    [
        (pa.array([1, None, 3]), pa.array([1, None, 3], pa.int8()), pa.array([1, 0, 3])),
        (pa.array([1, None, 3]), pa.array([1.0, np.nan, 3.0]), pa.array([1, 2.5, 3])),
        (pa.array([1, 2**53 + 1, 3]), pa.array([1, 2**53 + 1, 3], pa.uint64()), pa.array([1.0, 2.0**53, 3.0])),
        (pa.array([1, -1, 3]), pa.array([1, -1, 3]).dictionary_encode(), pa.array([1, 2**64 - 1, 3], pa.uint64())),
        (pa.array(["a", "", None]), pa.array(["a", "", None]).dictionary_encode(), pa.array(["a", None, None])),
        (pa.nulls(3), pa.nulls(3, pa.string()), pa.array([None, "b", None])),
        (
            pa.array([datetime.date(1970, 1, day) for day in (1, 2, 3)]),
            pa.array([0, 86_400, 172_800], pa.timestamp("s")),
            pa.array([0, 86_400 * 10**9 + 1, 172_800 * 10**9], pa.timestamp("ns")),
        ),
    ],
)
def test_keys_are_matched_by_value(tmp_path, device, ours, theirs, wrong):
    ct.from_arrow(pa.table({"key": ours})).save(store := tmp_path / "store")
    options = {"mode": "update", "match": "key", "by_position": ours.null_count > 1}
    with pytest.raises(ArgumentError, match="in row 1, column 'key' has"):
        ct.from_arrow(pa.table({"key": wrong}), device=device).save(store, **options)
    rows = ct.from_arrow(pa.table({"key": theirs, "y": [4, 5, 6]}), device=device)
    reference.assert_same(rows.save(store, **options).to_arrow(), pa.table({"key": ours, "y": [4, 5, 6]}))


def test_a_binned_key_is_matched_by_its_values_or_refused(store):
    rows, options = ct.from_arrow(TABLE).select("x", "id").with_columns(y=1), {"match": "x", "by_position": True}
    with pytest.raises(ArgumentError, match="values of 'x' repeat"):
        rows.save(store, mode="update", match="x")
    with pytest.raises(ArgumentError, match=r"column 'x' has \d\.\d there and \d\.\d here"):
        rows.slice(None, None, -1).save(store, mode="update", **options)
    assert rows.save(store, mode="update", **options).to_arrow()["x"].equals(TABLE["x"])
    ranges = rows.bin(rows.fit_bins("id", max_bins=4))
    ranges.select("x", "id").save(store, mode="update", **options)
    with pytest.raises(ArgumentError, match="each hold a range"):
        rows.save(store, mode="update", match="id")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows.slice(1, None), {}, "it has 100 rows and the new columns have 99"),
        (lambda rows: rows.filter(col("id") < 50), {}, "it has 100 rows and the new columns have 50"),
        (lambda rows: rows.select().slice(1, None), {"drop": "x"}, "the new columns have 99"),
        (lambda rows: rows.take([*range(98), 99, 98]), {"match": "id"}, "row 98, .* has 98 there and 99 here"),
        (
            lambda rows: rows.take([*range(99), 0]),
            {"match": "word", "by_position": True},
            "row 99, .* has 'w4' there and 'w0' here",
        ),
        (lambda rows: rows.select("x"), {"match": "id"}, "match names 'id', which the new data lacks"),
        (lambda rows: rows.with_columns(y=1), {"match": "y"}, "match names 'y', which the store lacks"),
        (lambda rows: rows, {"match": ["id"]}, "must be a string"),
        (lambda rows: rows.with_columns(id=col("word")), {"match": "id"}, "int64 in the store and string here"),
        (lambda rows: rows.slice(None, None, -1), {}, "not read from it.*match=.*by_position=True"),
        (lambda rows: rows.with_columns(x=col("x") * 9), {"match": "id"}, r"not made for \(\d+ in 'x'\): bin them"),
        (lambda rows: rows.bin(rows.fit_bins("x")).codes(), {"match": "id"}, "seems to hold codes"),
        (lambda rows: rows, {"mode": "create", "by_position": True}, "by_position has no meaning"),
        (lambda rows: rows.select("id"), {"drop": "wrod"}, "no column 'wrod'; did you mean 'word'"),
        (lambda rows: rows, {"drop": "word"}, "'word' is to be dropped, but is among the new columns"),
        (lambda rows: rows.select(), {"drop": ["id", "x", "word"]}, "cannot lose all its columns"),
        (lambda rows: rows.select(), {}, "no column to save"),
        (lambda rows: rows, {"mode": "append", "match": "id"}, "match has no meaning without mode='update'"),
        (lambda rows: rows, {"mode": "overwrite", "drop": "id"}, "drop has no meaning without mode='update'"),
    ],
)
def test_a_mistaken_update_is_refused_and_changes_nothing(store, change, options, message):
    before = snapshot(store)
    with pytest.raises(ct.ColtileError, match=message):
        change(ct.from_arrow(TABLE)).save(store, **{"mode": "update", **options})
    assert snapshot(store) == before


def test_an_opened_store_outlives_new_columns_but_not_the_loss_of_its_own(store):
    opened = ct.open_store(store)
    wider = opened.with_columns(y=1).save(store, mode="update")
    reference.assert_same(opened.to_arrow(), stored())
    wider.with_columns(y=2).save(store, mode="update")
    assert opened.count() == 100
    with pytest.raises(DataError, match="an update has replaced or dropped a column: call open_store"):
        wider.codes().to_arrow()
    ct.compact_store(store)
    with pytest.raises(DataError, match="compacted"):
        opened.codes().to_arrow()


def test_a_store_without_rows_can_be_updated_and_compacted(tmp_path):
    empty = ct.from_arrow(TABLE[:0]).save(store := tmp_path / "store")
    empty.with_columns(y=1.5).save(store, mode="update", match="id", drop="x")
    assert ct.compact_store(store).schema.names == ["id", "word", "y"]
    assert_tidy(store)


def test_an_update_narrows_its_blocks_to_fit_whole_parts_in_the_budget(tmp_path):
    row = np.arange(20_000)
    ct.from_arrow(pa.table({"id": row}), partition_rows=len(row)).save(store := tmp_path / "store")
    table = pa.table({"id": row, **{f"c{n}": row * n for n in range(8)}})
    with pytest.raises(BudgetError, match="try memory="):
        ct.from_arrow(table, memory="512KiB").save(store, mode="update", match="id")
    updated = ct.from_arrow(table, memory="5MiB").save(store, mode="update", match="id")
    assert len(manifest(store)["parts"][0]["files"]) > 2
    assert updated.to_arrow().equals(table)
    updated.save(store, mode="update", drop=[f"c{n}" for n in range(7)])
    assert len(data_files(store)) == 2
    assert_tidy(store)


def test_an_update_keeps_what_is_known_of_each_column(tmp_path):
    rows = ct.from_arrow(TABLE).sample(0.5, key="id")
    rows.bin(rows.fit_bins("word")).save(store := tmp_path / "store")
    rows.bin(rows.fit_bins("x")).select("x").save(store, mode="update", by_position=True)
    ids = ct.from_arrow(ct.open_store(store).select("id").to_arrow()).save(store, mode="update", by_position=True)
    assert 0 < ids.sample(0.5, key="id").count() < ids.count()
    ct.compact_store(store)
    assert [column.get("covered", False) for column in manifest(store)["columns"]] == [False, True, True]


# Compaction


def test_compaction_merges_small_parts_and_leaves_the_others(store, device):
    untouched = {path: data for path, data in data_files(store).items() if "data-00000000" in str(path)}
    compacted = ct.compact_store(store, device=device, partition_rows=40)
    assert part_rows(store) == [30, 31, 39] and untouched.items() < data_files(store).items()
    reference.assert_same(compacted.to_arrow(), stored())
    reference.assert_same(ct.compact_store(store, device=device).to_arrow(), stored())
    assert part_rows(store) == [100] and compacted.bins == ct.open_store(store).bins
    assert_tidy(store)


def test_compaction_clears_dead_columns_and_then_has_nothing_to_do(store):
    ct.open_store(store).with_columns(id=-col("id")).save(store, mode="update", drop="word")
    assert all(b"w0" in data for path, data in data_files(store).items() if "data-00000004" not in str(path))
    compacted = ct.compact_store(store, partition_rows=1)
    assert part_rows(store) == [30, 30, 1, 39]
    assert len(data_files(store)) == 4 and not any(b"w0" in data for data in data_files(store).values())
    before, last = snapshot(store), newest(store)
    reference.assert_same(ct.compact_store(store, partition_rows=1).to_arrow(), stored(id=-ROW, word=None))
    assert snapshot(store) == before and newest(store) == last and compacted.count() == 100


def test_compaction_bundles_the_merged_rows_anew(tmp_path, device):
    table = pa.table({f"hot{n}": n == ROW % 10 for n in range(10)})
    rows = ct.from_arrow(table, partition_rows=9)
    bins = rows.bin(rows.fit_bins()).save(store := tmp_path / "store").bins
    merged = ct.compact_store(store, device=device).collect()
    assert len({merged.feature(name).column for name in bins}) == 1
    reference.assert_same(merged.codes().to_arrow(), reference.binned(table, bins))


def test_rows_of_the_store_that_have_changed_places_are_refused(store, device):
    opened = ct.open_store(store, device=device).with_columns(score=col("id") * 2, constant=0)
    opened.select("constant").save(store, mode="update")
    folds = ct.concat([test for _, test in opened.kfold(3)])
    before = snapshot(store)
    swapped = opened.take([1, 0, *range(2, 100)])
    for moved in (folds, swapped, opened.slice(None, None, -1), opened.take([0, *range(99)])):
        for match in (None, "constant"):
            with pytest.raises(ArgumentError, match="would go to row"):
                moved.select("score", "constant").save(store, mode="update", match=match)
    with pytest.raises(ArgumentError, match="would go to row"):
        ct.open_store(store).with_columns(score=1).take(ROW[::-1]).persist().save(store, mode="update")
    assert snapshot(store) == before


@pytest.mark.parametrize(
    "detour",
    [
        lambda ds: ds.persist(),
        lambda ds: ds.filter(col("id") >= 0).persist(),
        lambda ds: ct.concat([ds.slice(0, 40), ds.slice(40, None)]),
        lambda ds: ds.take(ROW[::-1]).take(ROW[::-1]),
    ],
)
def test_rows_of_the_store_in_their_own_order_need_no_key(store, device, detour):
    rows = detour(ct.open_store(store, device=device)).with_columns(score=col("id") * 2)
    assert rows.select("score").save(store, mode="update").to_arrow()["score"].to_pylist() == list(2 * ROW)


def test_a_key_that_cannot_show_the_order_is_refused(tmp_path):
    ct.from_arrow({"day": ROW // 50, "id": ROW}).save(tmp_path)
    with pytest.raises(ArgumentError, match="values of 'day' repeat"):
        ct.from_arrow({"day": ROW // 50, "y": ROW % 50}).save(tmp_path, mode="update", match="day")


def test_raw_values_for_a_binned_column_get_its_bins(tmp_path, device):
    rows = ct.from_arrow(TABLE, device=device)
    bins = rows.bin(rows.fit_bins(["x", "word"])).save(tmp_path).bins
    changed = rows.with_columns(x=3 - col("x"), word=ct.when(col("id") < 9).then("new").otherwise(col("word")))
    updated = changed.save(tmp_path, mode="update", match="id")
    assert updated.bins["x"] == bins["x"] and updated.bins["word"].categories[-1] == "new"
    assert updated.to_arrow() == changed.to_arrow()


def test_an_update_that_only_lacks_a_column_says_how_to_drop_it(store):
    with pytest.raises(ArgumentError, match=r"leaves 'word'.*drop="):
        ct.open_store(store).drop("word").save(store, mode="update")


@pytest.mark.parametrize("form", [np.asarray, lambda ids: ids.astype(str), lambda ids: ids / 2])
def test_a_key_with_one_repeat_is_refused(tmp_path, form):
    ids = np.random.default_rng(0).permutation(300_000)
    for repeats in (False, True):
        ids[-1] = ids[0] if repeats else ids[-1]
        ct.from_arrow({"id": form(ids)}, partition_rows=5000).save(tmp_path, mode="overwrite")
        rows = ct.from_arrow({"id": form(ids), "y": ids}, memory="4MiB")
        if repeats:
            with pytest.raises(ArgumentError, match="values of 'id' repeat"):
                rows.save(tmp_path, mode="update", match="id")
        store = rows.save(tmp_path, mode="update", match="id", by_position=repeats)
        assert (store.to_arrow()["y"].to_numpy() == ids).all()
