"""Stores survive damage, kills, full disks, rival writers and mistakes."""

import errno
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile.devices import backend_for
from coltile.errors import DataError, DestinationExistsError, SourceNotFoundError, StorageError
from coltile.io.filesystem import Location
from coltile.io.store import publishing
from coltile.io.store.manifest import read_manifest
from coltile.io.store.part import LoadedFile
from coltile.io.store.publishing import Destination, Save
from tests.support import faults
from tests.support.faults import MODES, NEW, OLD, UPDATED, numbers
from tests.support.stores import assert_tidy, forge, newest, part_rows, snapshot

SAVES = [mode for mode in MODES if mode != "compact"]


def held(store):
    """The numbers in a store, or None where there is no store."""
    try:
        return ct.open_store(store).to_arrow()["x"].to_pylist()
    except SourceNotFoundError:
        return None


@pytest.fixture
def store(tmp_path):
    numbers(OLD).save(tmp_path / "store")
    return tmp_path / "store"


@pytest.fixture
def mixed(tmp_path):
    """A store of one small file, with codes, nulls and labels."""
    row = np.arange(61)
    table = pa.table({"code": row % 5, "rare": row == 7, "x": pa.array(row, mask=row % 9 == 0), "s": ["oak"] * 61})
    rows = ct.from_arrow(table, partition_rows=61)
    rows.bin(rows.fit_bins(["code", "rare"])).save(tmp_path / "mixed")
    return tmp_path / "mixed"


def each_damage(path):
    """Yields with a bit flipped in each byte of the file in turn, then with the file at every other length."""
    data = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(data):
            file.write(bytes([byte ^ 1 << place % 8]))
            yield
            file.seek(place)
            file.write(bytes([byte]))
        for length in (len(data) + 1, *reversed(range(len(data)))):
            file.truncate(length)
            yield


# Damage


@pytest.mark.slow
def test_any_damage_to_the_manifest_names_it(mixed):
    path = newest(mixed)
    for _ in each_damage(path):
        with pytest.raises(DataError) as caught:
            ct.open_store(mixed)
        assert str(path) in str(caught.value)


def test_any_damage_to_a_part_names_it(mixed):
    location = Location.of(mixed)
    manifest = read_manifest(location)[1]
    (part,) = manifest.parts
    path = mixed / part.files[0].path
    for _ in each_damage(path):
        with pytest.raises(DataError) as caught:
            loaded = LoadedFile(location, part.files[0], manifest.schema.names)
            loaded.entries(part.rows, manifest.schema, backend_for("cpu"))
        assert str(path) in str(caught.value)


def test_a_damaged_column_stops_the_jobs_that_read_it_and_no_other(mixed, tmp_path, device):
    rows = ct.open_store(mixed, device=device)
    others = rows.select("code", "rare", "x").codes().to_arrow()
    (path,) = mixed.glob("*/*.arrow")
    path.write_bytes(path.read_bytes().replace(b"oak", b"elm"))
    assert rows.select("code", "rare", "x").codes().to_arrow().equals(others)
    for job in (rows.to_arrow, rows.collect, lambda: list(rows.batches(7)), lambda: rows.save(tmp_path / "copy")):
        with pytest.raises(DataError, match=path.name):
            job()
    assert not (tmp_path / "copy").exists()


def test_a_missing_or_swapped_part_is_named(store):
    first, second = sorted(store.glob("*/*.arrow"))[:2]
    shutil.copy(second, first)
    with pytest.raises(DataError, match=first.name):
        held(store)
    first.unlink()
    with pytest.raises(DataError, match=f"{first.name} is missing"):
        held(store)


def test_a_lost_manifest_does_not_bring_back_older_rows(store):
    numbers(NEW).save(store, mode="append")
    newest(store).unlink()
    with pytest.raises(DataError, match="manifest-00000001"):
        held(store)


def test_a_damaged_store_can_be_overwritten(store):
    newest(store).write_bytes(b"")
    numbers(NEW).save(store, mode="overwrite")
    assert held(store) == NEW
    assert_tidy(store)


def test_opening_reads_only_the_manifest(mixed):
    expected = ct.open_store(mixed)
    for folder in mixed.glob("data-*"):
        shutil.rmtree(folder)
    found = ct.open_store(mixed)
    assert (found.schema, found.bins, found.count()) == (expected.schema, expected.bins, 61)


# Kills and full disks


def check_survivor(store, mode):
    """Assert that the old or the new store is whole and that the next save works. Returns whether it was new."""
    before, after = MODES[mode]
    found = held(store)
    assert found in (before, after)
    is_new = part_rows(store) == [8, 9] if mode == "compact" else found == after
    numbers([7]).save(store, mode="create" if found is None else "append")
    assert held(store) == [*(found or []), 7]
    assert_tidy(store)
    return is_new


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_at_any_step_leaves_the_old_or_the_new_store(tmp_path):
    command = [sys.executable, "-m", "tests.support.faults", str(tmp_path)]
    endings = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    for mode, codes in endings.items():
        assert codes == [-signal.SIGKILL] * (len(codes) - 1) + [0]
        outcomes = [check_survivor(tmp_path / f"{mode}-{step}", mode) for step in range(len(codes) - 1)]
        assert outcomes == sorted(outcomes)
        assert outcomes.count(False) > 10 and outcomes.count(True) > 1
    assert endings.keys() == MODES.keys()


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from then on"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_a_full_disk_at_any_step_leaves_the_old_or_the_new_store(tmp_path, mode, lasting):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    outcomes = []
    while True:
        store = tmp_path / str(len(outcomes))
        faults.prepare(store, mode)
        before, failure = snapshot(tmp_path), None
        with faults.failing(store, len(outcomes), full, lasting) as steps:
            try:
                faults.change(store, mode)
            except StorageError as error:
                failure = error
        if len(steps) <= len(outcomes):
            break
        if failure is not None:
            assert failure.errno == errno.ENOSPC and str(store) in str(failure)
        untouched = snapshot(tmp_path) == before
        outcomes.append(check_survivor(store, mode))
        assert outcomes[-1] or (failure is not None and (lasting or untouched))
        assert outcomes[-1] == (failure is None or "cannot tell" in str(failure))
        shutil.rmtree(store)
    assert outcomes.count(False) > 10 and outcomes.count(True) > 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("mode", SAVES)
def test_a_job_that_fails_part_way_changes_nothing(store, tmp_path, mode, error):
    def fail_late(columns):
        if UPDATED[-1] in columns["x"]:
            raise error
        return {"x": columns["x"]}

    before = snapshot(tmp_path)
    with pytest.raises(error):
        rows = numbers(UPDATED).map_batches(fail_late, reads="x", adds={"x": "int64"})
        rows.save(tmp_path / "new" if mode == "create" else store, mode=mode, by_position=mode == "update")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("mode", [*MODES, "Parquet"])
def test_files_reach_the_disk_before_they_are_published_and_their_folders_before_the_return(
    tmp_path, monkeypatch, mode
):
    def flush(descriptor):
        is_published = newest_names() != old_names if mode != "Parquet" else (store / "_SUCCESS").exists()
        (late if is_published else early).add(os.fstat(descriptor).st_ino)

    def newest_names():
        return set(store.glob("manifest-*"))

    store, early, late = tmp_path / "new" / "store", set(), set()
    faults.prepare(store, "create" if mode == "Parquet" else mode)
    old, old_names = set(tmp_path.rglob("*")), newest_names()
    monkeypatch.setattr(os, "fsync", flush)
    numbers(NEW).write_parquet(store) if mode == "Parquet" else faults.change(store, mode)
    new = set(tmp_path.rglob("*")) - old
    files = {path.stat().st_ino for path in new if path.is_file() and path.name != "_SUCCESS"}
    assert len(files) > 1 and files <= early
    for folder in {path.parent for path in new}:
        assert folder.stat().st_ino in (early if folder.parent == store else late)


def test_a_disk_that_cannot_flush_folders_takes_saves(tmp_path, monkeypatch):
    def flush(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", flush)
    numbers(OLD).save(tmp_path / "store").write_parquet(tmp_path / "out")
    assert ct.read_parquet(tmp_path / "out").to_arrow()["x"].to_pylist() == OLD


def test_a_link_that_is_made_although_it_fails_is_a_save(store, monkeypatch):
    """NFS does that when its reply is lost."""

    def link(*paths, real=os.link):
        real(*paths)
        raise FileExistsError

    monkeypatch.setattr(os, "link", link)
    numbers(NEW).save(store, mode="append")
    assert held(store) == OLD + NEW


@pytest.mark.parametrize("mode", MODES)
def test_a_part_that_the_disk_refuses_late_changes_nothing(tmp_path, monkeypatch, mode):
    faults.prepare(store := tmp_path / "store", mode)
    before, failures = snapshot(tmp_path), [OSError(errno.EIO, "Input/output error")]

    def fail_first(descriptor):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fail_first)
    with dask.config.set(num_workers=1), pytest.raises(StorageError, match=r"\.arrow.*Input/output error"):
        faults.change(store, mode)
    assert snapshot(tmp_path) == before


# Several writers


def pausing(values, pause):
    """Rows whose save calls `pause` once, after it has begun and before it publishes."""
    once = threading.Lock()

    def wait(columns):
        if once.acquire(blocking=False):
            pause()
        return columns

    return numbers(values).map_batches(wait, reads="x", adds={"x": "int64"})


@pytest.mark.parametrize("mode", SAVES)
def test_of_several_writers_one_wins_and_the_others_are_told(store, tmp_path, mode):
    store, barrier = tmp_path / "new" if mode == "create" else store, threading.Barrier(3, timeout=120)
    with ThreadPoolExecutor(3) as pool:
        saves = [
            pool.submit(pausing([n] * 16, barrier.wait).save, store, mode=mode, by_position=mode == "update")
            for n in range(3)
        ]
    (winner,) = (n for n, save in enumerate(saves) if save.exception() is None)
    for error in filter(None, (save.exception() for save in saves)):
        assert isinstance(error, DestinationExistsError) and "another writer" in str(error)
    assert held(store) == (OLD if mode == "append" else []) + [winner] * 16
    assert_tidy(store)


@pytest.mark.parametrize("rival", ["append", "update", "overwrite", "compact"])
@pytest.mark.parametrize("slow", ["append", "update", "drop", "compact"])
def test_a_change_that_another_overtakes_loses_and_leaves_nothing(tmp_path, monkeypatch, slow, rival):
    store, rows = tmp_path / "store", numbers(OLD).with_columns(y=1)
    changes = {
        "append": lambda: rows.save(store, mode="append"),
        "update": lambda: numbers(UPDATED).save(store, mode="update", by_position=True),
        "drop": lambda: rows.select().save(store, mode="update", drop="y"),
        "overwrite": lambda: numbers(NEW).save(store, mode="overwrite"),
        "compact": lambda: ct.compact_store(store),
    }
    won = []

    def overtaken(save, manifest):
        monkeypatch.undo()
        won.append(changes[rival]().to_arrow())
        save.publish(manifest)

    rows.save(store)
    monkeypatch.setattr(Save, "publish", overtaken)
    with pytest.raises(DestinationExistsError, match="another writer"):
        changes[slow]()
    assert ct.open_store(store).to_arrow().equals(won[0])
    assert_tidy(store)


@pytest.mark.parametrize("mode", ["update", "compact"])
def test_a_change_whose_input_is_overwritten_under_it_is_told_of_the_rival(store, monkeypatch, mode):
    def overtake(destination):
        monkeypatch.undo()
        numbers(NEW).save(store, mode="overwrite")

    opened = ct.open_store(store)
    monkeypatch.setattr(Destination, "check_shared", overtake)
    with dask.config.set(scheduler="sync"), pytest.raises(DestinationExistsError, match="another writer"):
        ct.compact_store(store) if mode == "compact" else opened.with_columns(y=ct.col("x")).save(store, mode=mode)
    assert held(store) == NEW
    assert_tidy(store)


def test_a_slow_writer_loses_to_any_number_of_later_saves(store):
    def overtake():
        for number in range(3):
            numbers([number]).save(store, mode="overwrite")

    with pytest.raises(DestinationExistsError, match="another writer"):
        pausing(NEW, overtake).save(store, mode="append")
    assert held(store) == [2]
    assert_tidy(store)


def test_a_save_clears_only_parts_begun_against_older_manifests(store):
    abandoned, running = store / f"data-00000001-{'a' * 16}", store / f"data-00000002-{'b' * 16}"
    for folder in (abandoned, running, store / "notes"):
        folder.mkdir()
        (folder / "0.arrow").write_text("kept?")
    numbers(NEW).save(store, mode="overwrite")
    assert {path.parent for path in store.glob("*/0.arrow")} == {running, store / "notes"}


def test_a_folder_that_cannot_be_cleared_does_not_stop_the_clearing(store, monkeypatch):
    def refuse(folder):
        tried.append(folder)
        raise PermissionError

    tried = []
    numbers(NEW).save(store, mode="append")
    monkeypatch.setattr(Location, "remove_folder", refuse)
    numbers([7]).save(store, mode="overwrite")
    assert held(store) == [7] and len(tried) == 2
    assert not (store / "manifest-00000002.json").stat().st_size


def test_a_writer_that_is_slow_to_clear_spares_a_later_save(store, monkeypatch):
    clear = publishing._clear

    def late(*arguments):
        monkeypatch.undo()
        numbers([7]).save(store, mode="append")
        clear(*arguments)

    monkeypatch.setattr(publishing, "_clear", late)
    numbers(NEW).save(store, mode="overwrite")
    assert held(store) == [*NEW, 7]
    assert_tidy(store)


def test_opening_finds_the_manifest_that_has_just_replaced_the_listed_one(store, monkeypatch):
    def stale(location):
        monkeypatch.undo()
        names = location.listing()
        numbers(NEW).save(store, mode="overwrite")
        return names

    monkeypatch.setattr(Location, "listing", stale)
    assert held(store) == NEW


def test_saves_work_without_hard_links(store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(DestinationExistsError, match="another writer"):
        pausing([7], lambda: numbers(NEW).save(store, mode="append")).save(store, mode="append")
    assert held(store) == OLD + NEW
    assert_tidy(store)


# Plans that read the store


def test_a_plan_can_overwrite_or_extend_the_store_that_it_reads(store, device):
    doubled = ct.open_store(store, device=device, partition_rows=2).with_columns(x=ct.col("x") * 2)
    doubled.save(store, mode="overwrite").slice(None, None, -1).save(store, mode="append")
    assert held(store) == [2 * x for x in OLD + OLD[::-1]]
    assert_tidy(store)


@pytest.mark.parametrize("first", [OLD, []], ids=["rows", "no rows"])
@pytest.mark.parametrize("anew", [False, True], ids=["overwritten", "deleted and made again"])
def test_a_replaced_store_never_gives_its_old_rows(tmp_path, first, anew):
    opened = numbers(first).save(tmp_path / "store")
    if anew:
        shutil.rmtree(tmp_path / "store")
    numbers(NEW).save(tmp_path / "store", mode="overwrite")
    for job in (opened.count, opened.to_arrow):
        with pytest.raises(DataError, match="has been replaced"):
            job()


def test_an_opened_store_keeps_its_rows_through_an_append(store):
    opened = ct.open_store(store)
    numbers(NEW).save(store, mode="append")
    assert opened.to_arrow()["x"].to_pylist() == OLD


# Appending


def test_an_append_matches_columns_by_name_and_takes_any_kind_of_string(tmp_path):
    first = pa.table({"x": [1], "s": pa.array(["oak"]).dictionary_encode()})
    ct.from_arrow(first).save(tmp_path / "store")
    more = pa.table({"s": ["elm", "ash", "elm"], "x": [2, 3, 4]})
    found = ct.from_arrow(more, partition_rows=3).save(tmp_path / "store", mode="append").to_arrow()
    assert found.schema == first.schema
    assert found.to_pandas().to_dict("list") == {"x": [1, 2, 3, 4], "s": ["oak", "elm", "ash", "elm"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows, bins: rows.bin(bins).select("x"), "only the store has column"),
        (lambda rows, bins: rows.bin(bins).with_columns(z=1), "only the new data has column 'z'"),
        (
            lambda rows, bins: rows.bin(rows.fit_bins(["x", "blob"])).persist(),
            "'blob' is binned here and not there",
        ),
        (lambda rows, bins: rows.with_columns(x=ct.col("blob")), "its bins were fitted on int64"),
        (lambda rows, bins: rows.bin(rows.fit_bins("x", max_bins=2)).persist(), "'x' has other bins"),
        (lambda rows, bins: rows.bin(bins).with_columns(id=1.5), "'id' is fixed_size_binary"),
        (lambda rows, bins: rows.bin(bins).with_columns(id=ct.col("blob")), "'id' is fixed_size_binary"),
    ],
)
def test_an_append_of_other_columns_types_or_bins_is_refused(tmp_path, change, message):
    rows = ct.from_arrow(
        pa.table({"x": [1, 2, 3], "id": pa.array([b"ab"] * 3, pa.binary(2)), "blob": [b"abc"] * 3})
    )
    bins = rows.bin(rows.fit_bins("x")).save(tmp_path / "store").bins
    before = snapshot(tmp_path)
    with pytest.raises(ct.ColtileError, match=message):
        change(rows, bins).save(tmp_path / "store", mode="append")
    assert snapshot(tmp_path) == before


# What is not a store, or not inside it


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name", ["dest", "dest/thesis.tex", "dest/.hidden", "dest/data/a.arrow", "dest/manifest-20240131.json"]
)
def test_no_mode_touches_what_is_not_a_store(tmp_path, name, mode):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"format": "other"}')
    before = snapshot(tmp_path)
    with pytest.raises(DestinationExistsError, match="dest exists and is not a coltile store"):
        faults.change(tmp_path / "dest", mode)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("path", ["../{}", "{store}/{}", "{folder}/../../{}", "file://{store}/{}", "{}\n"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(store, path):
    def redirect(document):
        file = document["parts"][0]["files"][0]
        file["path"] = path.format(file["path"], store=store, folder=file["path"].split("/")[0])

    forge(store, redirect)
    with pytest.raises(DataError, match="inside the store's folder"):
        ct.open_store(store)


@pytest.mark.parametrize("pattern", ["data-*", "data-*/*.arrow", "manifest-*"])
def test_a_link_out_of_the_store_is_neither_read_nor_cleared(store, tmp_path, pattern):
    inner, outside = min(store.glob(pattern)), tmp_path / "store-outside"
    outside.mkdir()
    inner.symlink_to(inner.rename(outside / inner.name))
    before = snapshot(outside)
    with pytest.raises(DataError, match="a link out of the store's folder"):
        held(store)
    numbers(NEW).save(store, mode="overwrite")
    assert held(store) == NEW and snapshot(outside) == before
    assert_tidy(store)


def test_the_store_itself_may_be_behind_a_link(store, tmp_path):
    (tmp_path / "link").symlink_to(store)
    numbers(NEW).save(tmp_path / "link", mode="append")
    assert held(tmp_path / "link") == held(store) == OLD + NEW


@pytest.mark.parametrize(
    "change",
    [
        lambda document: document.update(version=0),
        lambda document: document.update(parts=7),
        lambda document: document["columns"][0].update(type="list"),
        lambda document: document["columns"][0].update(type="double"),
        lambda document: document["columns"][0].update(name="y"),
        lambda document: document["columns"].append(document["columns"][0]),
        lambda document: document["columns"][0].update(type="int32"),
        lambda document: document["columns"][0].update(id=1),
        lambda document: document["columns"].append({**document["columns"][0], "name": "y"}),
        lambda document: document["parts"][0]["files"].append(document["parts"][1]["files"][0]),
        lambda document: document["parts"][0]["files"][0].update(ids=[]),
        lambda document: document["parts"][0]["files"][0].update(ids=[[0, 10**30]]),
        lambda document: document["parts"][0]["files"][0].update(ids=[[0.0, 1]]),
        lambda document: document["parts"][0].update(rows=1),
        lambda document: document["parts"][0].update(rows=1000),
        lambda document: document["parts"][0]["files"][0].update(tail=-1),
        lambda document: document["parts"][0]["files"][0].update(size="large"),
    ],
)
def test_a_manifest_that_misdescribes_its_parts_is_refused(store, change):
    forge(store, change)
    with pytest.raises(DataError, match="is damaged"):
        ct.open_store(store).to_arrow()


def test_unknown_keys_in_a_manifest_are_passed_over(store):
    def extend(document):
        for record in (document, document["columns"][0], document["parts"][0], document["parts"][0]["files"][0]):
            record["later"] = [1]

    forge(store, extend)
    assert held(store) == OLD


def test_a_newer_format_is_refused_by_name_and_left_alone(store):
    newest(store).write_text('{"format": "coltile", "version": 4, "all else": "has changed"}')
    before = snapshot(store)
    for mode in (None, "append", "overwrite", "update", "compact"):
        with pytest.raises(DataError, match=r"format version 4.*up to version 3: upgrade coltile"):
            ct.open_store(store) if mode is None else faults.change(store, mode)
    assert snapshot(store) == before


# Mistakes and names


@pytest.mark.parametrize(
    ("mistake", "builtin", "message"),
    [
        (lambda store: numbers(NEW).save(store), FileExistsError, "a store exists at .*store: overwrite it"),
        (lambda store: numbers(NEW).save(store, mode="w"), ValueError, "mode must be"),
        (lambda store: numbers(NEW).save(""), ValueError, "not a path"),
        (lambda store: numbers(NEW).save(store / "new", mode="append"), FileNotFoundError, "no store at .*new"),
        (lambda store: numbers(NEW).save(newest(store) / "new"), OSError, "json/new: Not a directory"),
        (lambda store: numbers(NEW).select("xx").save(store, mode="overwrite"), KeyError, "no column 'xx'"),
        (lambda store: numbers(NEW).take([99]).save(store, mode="overwrite"), IndexError, "99"),
        (lambda store: numbers(NEW).filter(ct.col("x") < 0).take([0]).save(store / "new"), IndexError, "0"),
        (lambda store: ct.read_parquet(store / "lost.parquet"), FileNotFoundError, "lost.parquet"),
        (lambda store: ct.compact_store(store / "lost"), FileNotFoundError, "no store at .*lost"),
        (lambda store: numbers(OLD).save(store / "new", mode="update"), FileNotFoundError, "no store at .*new"),
        (lambda store: ct.open_store(store / "lost"), FileNotFoundError, "no store at .*lost"),
        (lambda store: ct.open_store(store.parent), FileNotFoundError, "is not a coltile store"),
    ],
)
def test_a_mistake_is_a_clear_error_and_changes_nothing(store, tmp_path, mistake, builtin, message):
    before = snapshot(tmp_path)
    with pytest.raises(ct.ColtileError, match=message) as caught:
        mistake(store)
    assert isinstance(caught.value, builtin)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["my store", "store[e]", "stor*", "stor?", "größe 日本", "a::b", "50%20 #1 it's"])
def test_any_name_is_taken_as_it_is(store, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for mode in ("create", "overwrite", "append"):
        numbers(NEW).save(name, mode=mode)
    numbers(NEW + NEW).save(name, mode="update", by_position=True)
    ct.compact_store(name)
    assert held(tmp_path / name) == NEW + NEW and held(store) == OLD
    assert {path.name for path in tmp_path.iterdir()} == {"store", name}
    assert_tidy(tmp_path / name)
