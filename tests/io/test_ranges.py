"""Byte ranges are joined and fetched ahead, and are always the file's own bytes."""

import sysconfig
import threading
import weakref
from contextlib import closing
from itertools import accumulate, pairwise

import dask
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coltile as ct
from coltile.errors import DataError
from coltile.io.filesystem.finding import find_files
from coltile.io.filesystem.prefetch import Ahead, in_advance
from coltile.io.filesystem.ranges import open_ranges
from tests.support.servers import http_server

MIB = 1 << 20
DATA = np.random.default_rng(0).integers(0, 256, 16 * MIB, np.uint8)


class Responses:
    """Stands for a server, and knows how many of its bytes are still held."""

    def __init__(self):
        self.asked, self.live, self.peak = [], weakref.WeakValueDictionary(), 0

    def __call__(self, wanted):
        self.asked.append(wanted)
        self.live[len(self.asked)] = response = DATA[wanted.start : wanted.stop]
        self.peak = max(self.peak, sum(map(len, list(self.live.values()))))
        return response


def chunks(groups, columns, size):
    starts = range(0, groups * columns * size, size)
    return [[range(start, start + size) for start in starts[g * columns :][:columns]] for g in range(groups)]


@given(
    sizes=st.lists(st.integers(0, 600_000), min_size=6, max_size=24),
    room=st.integers(50_000, 8 * MIB),
    reads=st.lists(st.tuples(st.integers(0, 4 * MIB), st.integers(1, MIB)), max_size=20),
    threaded=st.booleans(),
)
def test_any_reads_in_any_order_give_the_bytes(sizes, room, reads, threaded):
    places = [range(*pair) for pair in pairwise(accumulate(sizes))]
    groups = [places[start : start + 4 : 2] for start in range(0, len(places), 4)]
    with closing(Ahead(Responses(), groups, room, threaded)) as ahead:
        for start, size in reads:
            assert b"".join(ahead.read(range(start, start + size))) == DATA[start : start + size].tobytes()


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize(
    ("groups", "room", "most"),
    [
        (chunks(32, 8, MIB // 16), 4 * MIB, 16),
        (chunks(4, 4, MIB), 16 * MIB, 4),
        (chunks(1, 2, 8 * MIB), 8 * MIB, 24),
    ],
    ids=["short groups", "groups that fit", "a group that does not"],
)
def test_columns_read_side_by_side_are_fetched_once_and_within_the_room(groups, room, most, threaded):
    server, step = Responses(), MIB // 16
    with closing(Ahead(server, groups, room, threaded)) as ahead:
        for group in groups:
            for offset in range(0, len(group[0]), step):
                for wanted in (chunk[offset : offset + step] for chunk in group):
                    assert b"".join(ahead.read(wanted)) == DATA[wanted.start : wanted.stop].tobytes()
    assert sum(map(len, server.asked)) == len(DATA)
    assert len(server.asked) <= most
    # Free-threaded Python frees an object only once the thread that made it runs again.
    assert server.peak <= (2 * room if threaded and sysconfig.get_config_var("Py_GIL_DISABLED") else room)


def test_work_in_advance_overlaps_and_keeps_to_its_room():
    together, begun = threading.Barrier(3, timeout=60), []

    def work(number):
        begun.append(number)
        return together.wait() * 0 + number if number < 3 else number

    for taken, result in enumerate(in_advance(work, list(enumerate([10, 10, 10, 10, 99, 10])), 30)):
        assert result == taken and max(begun) <= [2, 3, 3, 3, 4, 5][taken]


def test_a_group_of_small_chunks_that_outgrows_the_room_still_comes_in_long_requests():
    server, (group,) = Responses(), chunks(1, 16, MIB)
    with closing(Ahead(server, [group], 8 * MIB, threaded=True)) as ahead:
        assert b"".join(run.tobytes() for chunk in group for run in ahead.read(chunk)) == DATA.tobytes()
    assert len(server.asked) == 8


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_ranges_come_end_to_end_and_those_outside_the_file_are_refused(tmp_path, protocol):
    with fsspec.open(url := f"{protocol}{tmp_path}/bytes", "wb") as file:
        file.write(DATA[:MIB].data)
    wanted = [range(5, 9), range(9, 20), range(3, 3), range(MIB - 70_000, MIB - 10), range(MIB - 2, MIB), range(2)]
    with open_ranges(find_files(url)[0], MIB) as ranges:
        ranges.expect([[range(-5, 12), range(MIB - 80_000, 1 << 60)]])
        assert ranges.read(wanted).tolist() == [value for each in wanted for value in DATA[each].tolist()]
        for outside in (range(-1, 4), range(MIB - 1, MIB + 1), range(1 << 60)):
            with pytest.raises(DataError, match="bytes is damaged"):
                ranges.read([outside])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """36 MiB in six row groups of 32 columns."""
    folder, random = tmp_path_factory.mktemp("served"), np.random.default_rng(1)
    table = pa.table({f"f{number}": random.random(6 * 49_152, np.float32) for number in range(32)})
    pq.write_table(table, folder / "a.parquet", row_group_size=49_152, use_dictionary=False, compression="none")
    with http_server(folder) as server:
        yield server, table


@pytest.mark.parametrize("threads", [1, 16])
def test_a_pass_takes_under_twenty_requests(served, threads):
    server, table = served
    rows = ct.read_parquet(f"{server.url}/a.parquet", memory="256MiB")
    server.requests.clear()
    with dask.config.set(num_workers=threads):
        assert rows.to_arrow().equals(table)
    assert len(server.requests) < 20
    assert sum(size for _, _, size in server.requests) < 1.01 * table.nbytes


def test_only_the_wanted_columns_and_row_groups_are_fetched(served):
    server, table = served
    rows = ct.read_parquet(f"{server.url}/a.parquet", columns=["f3", "f20"])
    server.requests.clear()
    assert rows.slice(0, 60_000).to_arrow().equals(table.select(["f3", "f20"])[:60_000])
    assert sum(size for _, _, size in server.requests) < 1.01 * 2 * 2 * 49_152 * 4


def test_fetching_ahead_has_a_share_of_the_budget(served):
    server, table = served
    rows = ct.read_parquet(f"{server.url}/a.parquet", memory="8MiB", columns=["f0", "f1", "f2"])
    assert "bytes fetched ahead: 1.00 MiB" in rows.explain()
    assert rows.to_arrow().equals(table.select(["f0", "f1", "f2"]))


def test_a_store_takes_a_request_for_each_part_and_only_the_wanted_bytes_of_a_few_columns(served):
    server, table = served
    ct.from_arrow(table, partition_rows=49_152).save(server.folder / "store")
    rows = ct.open_store(f"{server.url}/store", memory="256MiB")
    server.requests.clear()
    assert rows.to_arrow().equals(table) and len(server.requests) < 10
    server.requests.clear()
    assert rows.select("f3", "f4", "f20").to_arrow().equals(table.select(["f3", "f4", "f20"]))
    assert sum(size for _, path, size in server.requests[2:]) < 1.1 * table.nbytes * 3 / 32


def test_small_files_are_fetched_whole_and_one_that_changes_is_told(tmp_path):
    def rewrite(columns):
        pq.write_table(pa.table({"x": [1, 2, 3]}), tmp_path / "9.parquet")
        return columns

    for number in range(10):
        pq.write_table(pa.table({"x": np.arange(30_000) + 30_000 * number}), tmp_path / f"{number}.parquet")
    with http_server(tmp_path) as server, dask.config.set(num_workers=1):
        rows = ct.read_parquet(server.url)
        server.requests.clear()
        assert rows.to_arrow()["x"].to_pylist() == list(range(300_000))
        assert [method for method, _, _ in server.requests].count("GET") == 10
        with pytest.raises(DataError, match=r"9\.parquet .*has changed"):
            ct.read_parquet(server.url, memory="16MiB").map_batches(
                rewrite, reads="x", adds={"x": "int64"}
            ).to_arrow()


def test_a_closed_file_does_not_read_the_one_that_has_its_descriptor_now(tmp_path):
    for name in "first", "other":
        (tmp_path / name).write_text(name)
    with open_ranges(find_files(tmp_path / "first")[0]) as ranges:
        pass
    with open(tmp_path / "other", "rb"), pytest.raises(ValueError, match="closed file"):
        ranges.read([range(5)])
