"""The `coltile` command: in this process where that will do, and as a real one for signals, pipes and imports."""

import gzip
import json
import os
import pickle
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import dask
import fsspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.cli import in_flags, main
from coltile.cli.commands import SiteFlags
from coltile.cli.opening import connected
from coltile.cluster.graphs import GraphExecutor
from coltile.cluster.surroundings import current_client
from coltile.errors import DataError, Message, Remedy

COMMAND = [sys.executable, "-m", "coltile"]
TABLE = pa.table({"x": [3.0, None, 1.0, 3.0], "s": ["b", "a", "b", "cc"], "n": [7, 8, 9, 7], "y": [0, 1, 1, 0]})
CODES = {"x": [2, 0, 1, 2], "s": [2, 1, 2, 3], "n": [1, 2, 3, 1], "y": [0, 1, 1, 0]}
CSV = "x,s,n,y\n3.0,b,7,0\n,a,8,1\n1.0,b,9,1\n3.0,cc,7,0\n"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(TABLE, "in.parquet")
    Path("in.csv").write_text(CSV)
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        outcome = Outcome(main(shlex.split(line)), *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture
def no_jobs(monkeypatch):
    monkeypatch.setattr(GraphExecutor, "feed", lambda *_: pytest.fail("a job ran"))


def saved(path="store"):
    return ct.open_store(path).codes().to_arrow().to_pydict()


def tree():
    return sorted(map(str, Path().rglob("*")))


def test_build(run):
    outcome = run("build in.parquet store --keep y")
    assert outcome.out.startswith("store: 4 rows, 3 binned columns, 1 kept, ")
    assert outcome.err == ""
    assert saved() == CODES


def test_column_flags(run):
    pq.write_table(TABLE.append_column("a,b", TABLE["n"]).append_column("z", TABLE["n"]), "wide.parquet")
    run("build wide.parquet store --drop s,z --drop a,b --categorical n --max-bins 2 --keep y")
    store = ct.open_store("store")
    assert store.schema.names == ["x", "n", "y"]
    assert store.bins["n"].categories.tolist() == [7, 8, 9]
    run("build in.parquet store --overwrite --max-bins 2")
    assert ct.open_store("store").bins["n"].num_codes == 3
    run("build in.parquet store --overwrite --keep x,s,n,y")
    assert saved() == TABLE.to_pydict()


@pytest.mark.parametrize("flags", ["", "--keep y --drop n"])
def test_append_takes_the_columns_and_bins_of_the_store(run, flags):
    run("build in.parquet store --keep y --drop n")
    pq.write_table(pa.table({"y": [5], "n": [1], "s": ["new"], "x": [100.0]}), "more.parquet")
    assert "appended 1 row, for 5" in run(f"build more.parquet store --append {flags}").out
    assert saved() == {"x": [2, 0, 1, 2, 2], "s": [2, 1, 2, 3, 4], "y": [0, 1, 1, 0, 5]}


@pytest.mark.parametrize("origin", ["store", "bins.json"])
def test_bins_are_reused(run, origin):
    run("build in.parquet store --keep y")
    Path("bins.json").write_text(ct.open_store("store").bins.to_json())
    pq.write_table(TABLE.slice(3).drop_columns("x"), "test.parquet")
    run(f"build test.parquet test --bins {origin} --keep n --drop x")
    assert saved("test") == {"s": [3], "n": [7], "y": [0]}


@pytest.mark.parametrize("dest", ["store", "st[o]re/", "memory://cli/store"])
def test_csv_gives_the_store_that_parquet_does_and_leaves_nothing_else(run, dest):
    Path("in.tsv.gz").write_bytes(gzip.compress(CSV.replace(",", "\t").encode()))
    notes = run(f"build in.tsv.gz {dest} --keep y").err
    assert notes.startswith("coltile: note: ")
    assert "'x' double" in notes
    assert saved(dest) == CODES
    fs = fsspec.url_to_fs(dest)[0]
    assert not [path for path in fs.find("/cli" if "://" in dest else ".", withdirs=True) if "-csv-" in path]


def test_csv_flags(run):
    Path("export").write_bytes("a note\n1,5;é;007\n?;a;008\n".encode("cp1252"))
    flags = "--separator ';' --decimal , --no-header --skip-rows 1 --encoding cp1252 --null ? --type column2=int16"
    assert "warning" not in run(f"build export store {flags} --keep column0,column1,column2").err
    assert saved() == {"column0": [1.5, None], "column1": ["é", "a"], "column2": [7, 8]}


def test_the_quote_flag_that_a_refusal_names_mends_the_rows(run):
    Path("stray.csv").write_text('size,y\n"big,0\nsmall,1\n12",1\n')
    assert "--quote ''" in run("build stray.csv store", 1).err
    run("build stray.csv store --quote ''")
    assert ct.open_store("store").bins["size"].categories.tolist() == ['"big', '12"', "small"]


def test_csv_that_is_appended_is_read_as_the_store_needs(run):
    Path("first.csv").write_text("zip,price,n\nN1,0.5,7\n10001,1.5,8\n")
    Path("second.csv").write_text("ZIP,Price,N\n10001,2,7\n")
    run("build first.csv store --keep price")
    run("build second.csv store --append")
    assert saved() == {"zip": [2, 1, 1], "price": [0.5, 1.5, 2.0], "n": [1, 2, 1]}


def test_a_refusal_names_flags_that_work(run):
    Path("odd.csv").write_text("the price,y\n" + "".join(f"{n},0\n" for n in range(200)) + "ask,1\n5,NA\n")
    error = run("build odd.csv store", 1).err
    assert "--type 'the price=string'" in error
    run(f"build odd.csv store --keep 'the price,y' {error[error.index('--null') : error.index(' if ')]}")
    assert saved() == {"the price": [*range(200), None, 5], "y": [*[0] * 200, 1, None]}


@pytest.mark.parametrize(
    ("remedy", "python", "flags"),
    [
        (Remedy("separator"), "separator=", "--separator"),
        (Remedy("skip_rows", 0), "skip_rows=0", "--skip-rows 0"),
        (Remedy("skip_rows", 1), "skip_rows=1", "--skip-rows 1"),
        (Remedy("header", False), "header=False", "--no-header"),
        (Remedy("decimal", ","), "decimal=','", "--decimal ,"),
        (Remedy("types", {"a b": "string"}), "types={'a b': 'string'}", "--type 'a b=string'"),
        (Remedy("null_values", ["NA", "a;b"]), "null_values=['NA', 'a;b']", "--null NA --null 'a;b'"),
        (Remedy("partition_rows", 5), "partition_rows=5", "partition_rows=5"),
    ],
)
def test_remedies_are_reworded_and_names_are_not(remedy, python, flags):
    found = "no column 'memory=1' in /data/device=a/x: pass "
    # An error from a worker has been pickled.
    error = pickle.loads(pickle.dumps(DataError(Message(found, remedy))))
    assert str(error) == found + python
    assert in_flags(error.args[0]) == found + flags


def test_a_failed_csv_build_leaves_nothing(run):
    before = tree()
    assert "no column 'why'" in run("build in.csv store --keep why", 1).err
    assert tree() == before


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "in.parquet store --keep y --memory 64MiB",
            ["3 binned; kept: y", "64.00 MiB", "projected peak", "(create)"],
        ),
        ("in.csv store", ["1 CSV file", "device:"]),
    ],
)
def test_plan_runs_no_job_and_writes_nothing(run, no_jobs, line, expected):
    before, shown = tree(), run(f"plan {line}").out
    assert [text for text in expected if text not in shown] == []
    assert tree() == before


def test_plan_checks_an_append(run):
    run("build in.parquet store --keep y")
    assert "those of store" in run("plan in.parquet store --append").out
    assert "column 'x' is binned in the store" in run("plan in.parquet store --append --keep x", 1).err


def test_info(run):
    run("build in.parquet store --keep y")
    report = json.loads(run("info store --json").out)
    assert (report["rows"], report["raw_bytes"]) == (4, 3 * 32 + 16 + 5)
    assert report["stored_bytes"] == sum(file.stat().st_size for file in Path("store").rglob("*.arrow"))
    numeric = {"kind": "numeric", "bins": 2, "bits": 4, "missing_share": 0.25, "counts": [1, 1, 2]}
    assert report["columns"][0] == {"name": "x", "type": "double", **numeric}
    assert report["columns"][3] == {"name": "y", "type": "int64", "kind": "kept"}
    lines = [line.split() for line in run("info store").out.splitlines()]
    assert ["x", "double", "numeric", "2", "4", "25.0%", "▄█"] in lines


def test_a_store_without_rows_or_bins(run):
    pq.write_table(TABLE.slice(0, 0), "none.parquet")
    for flags in ("", "--overwrite --keep x,s,n,y"):
        run(f"build none.parquet store {flags}")
        assert "0 rows, 4 columns" in run("info store").out
        assert "intact: 0 rows" in run("verify store").out


def test_names_stay_text(run):
    names = ["[bold]a[/bold]", "[/x]", ":smile:", "\x1b]0;title\x07", "two\nlines"]
    pq.write_table(pa.table({name: [1] for name in names}), "odd.parquet")
    shown = [run(line).out for line in ("plan odd.parquet store", "build odd.parquet store", "info store")]
    shown.append(run("build odd.parquet other --keep \x1b[2J", 1).err)
    assert not {"\x1b", "\x07"} & set("".join(shown))
    assert all(repr(name)[1:-1] in shown[2] for name in names)


@pytest.mark.parametrize("name", ["x", "s", "y"])
def test_verify_reads_every_column(run, name):
    rows = np.arange(50_000)
    columns = {"x": rows % 200, "s": (rows * 7919 % 50_000).astype(str), "y": rows / 2}
    pq.write_table(pa.table(columns), "long.parquet")
    run("build long.parquet store --keep s,y")
    assert run("verify store --memory 16MiB").out == "store is intact: 50,000 rows of 3 columns\n"
    marks = {"x": bytes(range(1, 201)), "s": b"0791915838", "y": (rows[:8] / 2).tobytes()}
    file = min(Path("store").rglob("*.arrow"))
    data = bytearray(file.read_bytes())
    data[data.index(marks[name])] ^= 2
    file.write_bytes(data)
    assert f"{file.name} is damaged" in run("verify store", 1).err


def test_a_folder_that_gained_a_column_and_a_store_builds_again(run):
    Path("in.csv").unlink()
    run("build . store")
    pq.write_table(TABLE.append_column("new", pa.array([1, 2, 1, 2])), "later.parquet")
    assert "null there with --missing-columns null," in run("build . store --overwrite", 1).err
    run("build . store --overwrite --missing-columns null")
    assert ct.open_store("store").codes().to_arrow()["new"].to_pylist() == [0, 0, 0, 0, 1, 2, 1, 2]


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("build", 2, "Missing argument"),
        ("build in.parquet", 2, "give SOURCE, and then DEST"),
        ("build in.parquet out.parquet", 1, "named like a source"),
        ("build store new", 1, "store, which is a coltile store"),
        ("build in.parquet new --missing-columns zero", 1, "--missing-columns must be 'error' or 'null'"),
        ("build in.csv new --missing-columns null", 1, "is for Parquet files"),
        ("bild", 2, "No such command"),
        ("build in.parquet new --append --overwrite", 2, "--append and --overwrite"),
        ("build in.parquet new --bins store --max-bins 3", 2, "--bins and --max-bins"),
        ("build in.csv new --type x", 2, "NAME=TYPE"),
        ("verify store --workers 0", 2, "at least 1"),
        ("verify store --workers 2 --device cuda:1", 2, "CUDA_VISIBLE_DEVICES"),
        ("build nowhere new", 1, "nowhere"),
        ("build in.parquet store", 1, "add --overwrite or add --append"),
        ("build in.csv store", 1, "add --overwrite or add --append"),
        ("build in.parquet in.csv --overwrite", 1, "is not a coltile store"),
        ("build in.parquet new --append", 1, "there is no store"),
        ("build in.parquet in.csv new", 1, "mix text and Parquet"),
        ("build in.parquet new --no-header", 1, "leave out the CSV flags"),
        ("build in.csv new --max-bins 1", 1, "--max-bins must be at least 2"),
        ("build in.csv new --decimal x", 1, "--decimal must be"),
        ("build in.csv new --device cuda:99", 1, "cuda"),
        ("build in.parquet new --keep yy", 1, "did you mean 'y'"),
        ("build in.parquet new --keep y --drop y", 1, "both --keep and --drop"),
        ("build in.parquet new --keep y --categorical y", 1, "--categorical"),
        ("build in.parquet new --drop x,s,n,y", 1, "no column is left"),
        ("build in.parquet new --bins in.csv", 1, "as bins"),
        ("build in.parquet new --bins store", 1, "no binned column"),
        ("build in.parquet new --memory lots", 1, "--memory must be"),
        ("build in.parquet new --memory 1kB", 1, "--memory 1,000 bytes cannot hold"),
        ("build nested.parquet new --keep list", 1, "with --drop"),
        ("info .", 1, "not a coltile store"),
    ],
)
def test_an_error_is_one_line_and_comes_before_any_job(run, request, line, status, expected):
    ct.from_arrow(TABLE).save("store")
    pq.write_table(pa.table({"x": [1], "list": [[1]]}), "nested.parquet")
    request.getfixturevalue("no_jobs")
    before, outcome = tree(), run(line, status)
    assert (outcome.out, outcome.err.count("\n")) == ("", 1)
    assert outcome.err.startswith("coltile: error: ")
    assert expected.lower() in outcome.err.lower()
    assert tree() == before


def test_a_bug_has_a_traceback_only_on_request(run, monkeypatch):
    monkeypatch.setattr(GraphExecutor, "feed", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in run("build in.parquet store", 1).err
    monkeypatch.setenv("COLTILE_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        run("build in.parquet store")


def test_a_scheduler_that_is_not_there(run):
    # If distributed were first imported inside the block, leaving it would remove all of distributed's defaults.
    import distributed  # noqa: F401

    with socket.socket() as unanswered, dask.config.set({"distributed.comm.timeouts.connect": "300ms"}):
        unanswered.bind(("127.0.0.1", 0))
        for scheme in ("", "tls://", "nonsense://"):
            address = f"{scheme}127.0.0.1:{unanswered.getsockname()[1]}"
            (line,) = run(f"build in.parquet store --scheduler {address}", 1).err.splitlines()
            assert f"cannot reach a scheduler at {address}" in line
    assert current_client() is None


@pytest.mark.cluster
@pytest.mark.slow
def test_local_workers_listen_on_loopback_only():
    def listening(pid):
        return {each.laddr for each in psutil.Process(pid).net_connections() if each.status == psutil.CONN_LISTEN}

    left_by_other_tests = listening(os.getpid())
    with connected(SiteFlags(workers=2, device="cpu")):
        pids = [os.getpid(), *current_client().run(os.getpid).values()]
        hosts = [{address.ip for address in listening(pid) - left_by_other_tests} for pid in pids]
    assert hosts == [{"127.0.0.1"}] * 3


@pytest.mark.gpu
def test_build_on_a_local_cuda_cluster(run):
    run("build in.parquet store --keep y --workers 1 --device cuda")
    assert saved() == CODES


@pytest.mark.parametrize("args", [[], ["--version"], ["build", "--help"]])
def test_help_imports_no_engine(args):
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], *args], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "coltile" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "pyarrow", "dask"}


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.slow
def test_a_closed_pipe_is_quiet(flags):
    ct.from_arrow(TABLE).save("store")
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "info", "store", *flags], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")


# The fit says that it has begun and then waits, so that the signal comes while the temporary store exists.
STALLED = """
import sys, time, coltile.cli, coltile.dataset
def stall(*args, **options):
    print(flush=True)
    while True:
        time.sleep(0.05)
coltile.dataset.Dataset.fit_bins = stall
sys.exit(coltile.cli.main())
"""


@pytest.mark.parametrize(
    ("send", "number", "flags"),
    [
        (os.kill, signal.SIGTERM, []),
        pytest.param(os.killpg, signal.SIGINT, ["--workers", "1"], marks=pytest.mark.cluster),
    ],
)
@pytest.mark.slow
def test_an_interrupted_build_leaves_nothing(send, number, flags):
    before = tree()
    with subprocess.Popen(
        [sys.executable, "-c", STALLED, "build", "in.csv", "store", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell leaves the signal ignored in a job that it runs in the background.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        during = tree()
        send(process.pid, number)
        # The pipes close only once the workers have gone too.
        errors = process.communicate()[1].splitlines()
    assert during != before
    assert (process.returncode, errors[1:]) == (130, ["coltile: error: interrupted"])
    assert tree() == before
