"""The commands that keep a store alive: `build --update` and `--extend`, `compact` and `drift`."""

import json
import math
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.cli import main
from tests.support.stores import part_rows, snapshot

ROW = np.arange(400)
TABLE = pa.table({"id": ROW, "x": ROW % 2, "zip": np.array(["100", "e1"])[ROW // 200], "y": ROW % 3})


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that has a store of `TABLE`."""

    def run(line, status=0):
        found, printed = main(shlex.split(line)), capsys.readouterr()
        assert found == status, printed.err
        return printed

    monkeypatch.chdir(tmp_path)
    pq.write_table(TABLE, "in.parquet")
    run("build in.parquet store --keep id,y")
    return run


def write(name, **columns):
    (pyarrow.csv.write_csv if name.endswith(".csv") else pq.write_table)(pa.table(columns), name)
    return name


def saved(name):
    return ct.open_store("store").codes().to_arrow()[name].to_pylist()


def test_an_append_keeps_new_categories_unless_it_is_told_not_to(run):
    write("more.parquet", id=[400], x=[1], zip=["new"], y=[0])
    assert run("build more.parquet store --append --new-categories missing").err == (
        "coltile: warning: of 1 new rows, some have values that the store's bins were not made for: 1 in 'zip'\n"
    )
    assert run("build more.parquet store --append").err == ""
    assert saved("zip")[-2:] == [0, 3]


def test_drift_sees_what_the_bins_fold_away(run):
    write("scaled.parquet", x=ROW % 2 * 100, zip=TABLE["zip"])
    assert json.loads(run("drift store scaled.parquet --json", 3).out)["drifted"] == ["x"]
    run("build scaled.parquet scaled --bins store")
    assert json.loads(run("drift store scaled --json", 3).out)["drifted"] == ["x"]


@pytest.mark.parametrize(("source", "flags"), [("more.parquet", "--extend"), ("more.csv", "--append --extend")])
def test_extend_gives_new_labels_codes(run, source, flags):
    write(source, id=[400, 401], x=[1, 0], zip=["007", "100"], y=[0, 0])
    printed = run(f"build {source} store {flags}")
    assert "appended 2 rows, for 402" in printed.out and "warning" not in printed.err
    assert saved("zip")[-2:] == [3, 1] and ct.open_store("store").bins["zip"].categories[-1] == "007"


@pytest.mark.parametrize("source", ["new.parquet", "new.csv"])
def test_update_bins_new_columns_and_leaves_a_label_unbinned(run, source):
    write(source, id=ROW, z=ROW % 4 * 10, y=ROW % 5, w=ROW, junk=ROW)
    printed = run(f"build {source} store --update --match id --keep w --drop junk")
    assert printed.out.startswith("store: new: z, w; replaced: y; 400 rows, 3 binned columns, 3 kept, ")
    assert ct.open_store("store").schema.names == ["id", "x", "zip", "y", "z", "w"]
    assert (saved("z"), saved("y"), saved("w")) == (list(ROW % 4 + 1), list(ROW % 5), list(ROW))


def test_update_takes_given_bins_and_a_binned_key(run):
    write("new.parquet", x=TABLE["x"], zip=["e1"] * 400)
    assert "replaced: zip" in run("plan new.parquet store --update --match x --by-position --bins store").out
    run("build new.parquet store --update --match x --by-position --bins store")
    assert saved("zip") == [2] * 400 and ct.open_store("store").bins["zip"].num_codes == 3


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("build short.parquet store --update --by-position", 1, "it has 400 rows and the new columns have 1"),
        ("plan short.parquet store --update --by-position", 1, "it has 400 rows and the new columns have 1"),
        ("build backwards.parquet store --update --match id", 1, "in row 0, column 'id' has 0 there and 399 here"),
        ("build backwards.parquet store --update --match di", 1, "no column 'di'"),
        ("build backwards.parquet store --update --match y", 1, "--match needs column 'y'"),
        ("build backwards.parquet store --update --match id --drop z", 1, "no column is left"),
        ("build backwards.parquet store --update", 1, "with --match, or vouch for the order with --by-position"),
        ("build in.parquet store --update --match id --keep x", 1, "'x' is binned in the store"),
        ("build in.parquet other --new-categories missing", 2, "--new-categories goes with --append"),
        ("build in.parquet nowhere --update", 1, "there is no store at"),
        ("build in.parquet store --match id", 2, "--match has no meaning without --update"),
        ("build in.parquet store --update --extend", 2, "--extend and --update cannot be used together"),
        ("build in.parquet store --extend --max-bins 3", 2, "--extend and --max-bins"),
        ("compact nowhere", 1, "there is no store at"),
        ("drift store", 2, "Missing argument 'SOURCE'"),
        ("drift store short.parquet", 1, "the source has no column 'x': leave it out with --drop"),
        ("drift store in.parquet --drop x,zip", 1, "no binned column to compare"),
        ("drift store in.parquet --drop zap", 1, "no column 'zap'"),
        ("drift store lost.parquet", 1, "lost.parquet"),
        ("drift store in.parquet --threshold nan", 2, "--threshold must be"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(run, tmp_path, line, status, message):
    write("short.parquet", z=[1])
    write("backwards.parquet", id=ROW[::-1], z=ROW)
    before = snapshot(tmp_path)
    (error,) = run(line, status).err.splitlines()
    assert message in error and snapshot(tmp_path) == before


def test_a_store_of_copied_rows_counts_only_its_own_columns(run):
    ct.from_arrow(TABLE).select("id").take([0, 0, 1]).save("copies")
    assert (
        "1 binned column, 1 kept"
        in run(f"build {write('z.parquet', z=[1, 2, 3])} copies --update --by-position").out
    )


def test_compact(run):
    run("build in.parquet store --append")
    before = len(part_rows(Path("store")))
    assert run("compact store").out.startswith("store: 1 part of ") and before > 1
    assert saved("id") == [*ROW, *ROW]
    assert "with nothing to merge or clear" in run("compact store").out


@pytest.mark.parametrize("source", ["new.parquet", "new.csv", "other"])
def test_drift_has_an_exit_status_of_its_own(run, tmp_path, source):
    columns = {"x": (ROW % 10 > 0) * 1, "zip": TABLE["zip"]}
    if source == "other":
        run(f"build {write('new.parquet', **columns)} other --bins store")
    else:
        write(source, **columns)
    before = snapshot(tmp_path)
    report = json.loads(run(f"drift store {source} --json", 3).out)
    assert [report[key] for key in ("rows", "other_rows", "threshold", "drifted")] == [400, 400, 0.25, ["x"]]
    psi = 0.4 * math.log(0.5 / 0.1) + 0.4 * math.log(0.9 / 0.5)
    assert [(column["feature"], column["psi"]) for column in report["columns"]] == [
        ("x", pytest.approx(psi)),
        ("zip", 0),
    ]
    header, worst, calm, verdict = run(f"drift store {source}", 3).out.splitlines()
    assert (
        worst.split() == ["x", f"{psi:.3f}", "0.005", "0.0%", "0.0%", "drifted"] and "drifted" not in header + calm
    )
    assert verdict == "1 of 2 columns drifted past 0.25, in 400 rows against the store's 400"
    for flags in ("--threshold 1", "--drop x"):
        assert "0 of" in run(f"drift store {source} {flags}").out
    assert snapshot(tmp_path) == before


def test_an_update_keeps_a_feature_categorical_unless_it_is_told_not_to(run):
    update = f"build {write('x.parquet', id=ROW, x=ROW % 5)} store --update --match id"
    for flags, is_categorical in ("--categorical x", True), ("", True), ("--feature x", False):
        run(f"{update} {flags}")
        assert ct.open_store("store").bins["x"].categorical == is_categorical


def test_codes_that_a_spreadsheet_has_changed_are_restored_or_refused(run):
    write("first.csv", id=[1234567890123, 1234567890124], zip=["007", "010"])
    run("build first.csv codes --categorical id")
    Path("short.csv").write_text("id,zip\n1.23457E+12,007\n")
    assert "1.23457E+12" in run("build short.csv codes --append", 1).err
    write("lost.csv", zip=[10, 7])
    run("build lost.csv codes --update --by-position")
    assert ct.open_store("codes").to_arrow()["zip"].to_pylist() == ["010", "007"]
