"""Sources and stores behind fsspec URLs. S3 is a moto server on the loopback address."""

import errno
import gzip
import io
import uuid
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import count, repeat
from typing import ClassVar

import dask
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import coltile as ct
from coltile.errors import ArgumentError, DataError, DestinationExistsError, SourceNotFoundError, StorageError
from tests.support.faults import MODES, NEW, OLD, UPDATED, numbers
from tests.support.fixtures import local_cluster
from tests.support.servers import faulty_relay


@pytest.fixture(scope="module")
def s3_options(tmp_path_factory):
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch:
        # Nothing may look for real credentials or take a route other than the given endpoint.
        nowhere = str(tmp_path_factory.mktemp("aws") / "none")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", nowhere)
        patch.setenv("AWS_CONFIG_FILE", nowhere)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("AWS_PROFILE", raising=False)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        yield {
            "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "key": "testing",
            "secret": "testing",
            "client_kwargs": {"region_name": "eu-west-1"},
        }
        server.stop()


@dataclass
class Remote:
    """An empty folder."""

    url: str
    options: dict

    def __post_init__(self):
        self.fs, self.root = fsspec.url_to_fs(self.url, use_listings_cache=False, **self.options)
        self.fs.mkdir(self.root)

    def put(self, name, data):
        if isinstance(data, dict):
            pq.write_table(pa.table(data), buffer := io.BytesIO(), row_group_size=2)
            data = buffer.getvalue()
        self.fs.makedirs(f"{self.root}/{name}".rpartition("/")[0], exist_ok=True)
        self.fs.pipe_file(f"{self.root}/{name}", data)

    def files(self):
        return {path.removeprefix(f"{self.root}/"): self.fs.cat_file(path) for path in self.fs.find(self.root)}

    def read(self, name):
        return ct.read_parquet(f"{self.url}/{name}", storage_options=self.options)

    def save(self, rows, name="store", mode="create"):
        return rows.save(
            f"{self.url}/{name}", mode=mode, by_position=mode == "update", storage_options=self.options
        )

    def held(self, name="store"):
        return ct.open_store(f"{self.url}/{name}", storage_options=self.options).to_arrow()["x"].to_pylist()


@pytest.fixture
def s3(s3_options):
    return Remote(f"s3://{uuid.uuid4()}", s3_options)


@pytest.fixture(params=["memory", "file", "s3"])
def remote(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3")
    return Remote(f"{request.param}://{tmp_path}/{uuid.uuid4()}", {})


def test_files_folders_globs_and_lists(remote):
    remote.put("a b[1]/year=2013/0.parquet", {"x": [1, 2, 3], "s": ["a", "b", "a"]})
    remote.put("a b[1]/year=2014/0.parquet", {"s": ["c"], "x": [4]})
    remote.put("a b[1]/_SUCCESS", b"")
    expected = {"x": [1, 2, 3, 4], "s": ["a", "b", "a", "c"], "year": [2013, 2013, 2013, 2014]}
    for name in ("a b[1]", "a b[1]/", "a b[1]/*/*.parquet"):
        assert remote.read(name).to_arrow().to_pydict() == expected
    urls = [f"{remote.url}/a b[1]/year={year}/0.parquet" for year in (2014, 2013)]
    rows = ct.read_parquet(urls, storage_options=remote.options)
    assert rows.take([3, 0]).to_arrow()["x"].to_pylist() == [3, 4]
    for name in ("lost.parquet", "lost/*.parquet"):
        with pytest.raises(SourceNotFoundError, match="lost"):
            remote.read(name)


def test_a_rewritten_source_is_an_error(remote):
    remote.put("a.parquet", {"x": [1, 2]})
    rows = remote.read("a.parquet")
    remote.put("a.parquet", {"x": [3, 4, 5]})
    with pytest.raises(DataError, match=r"a\.parquet has changed"):
        rows.to_arrow()
    assert remote.read("a.parquet").count() == 3


@pytest.mark.parametrize("name", ["deep/er/store", "störe [1]"])
def test_create_append_and_overwrite(remote, name):
    first = remote.save(numbers(OLD), name)
    with pytest.raises(DestinationExistsError, match="a store exists"):
        remote.save(numbers(NEW), name)
    longer = remote.save(numbers(NEW), name, "append")
    assert remote.held(name) == OLD + NEW
    remote.save(longer.filter(ct.col("x") >= NEW[-2]), name, "overwrite")
    assert remote.held(name) == NEW[-2:]
    with pytest.raises(DataError, match="has been replaced"):
        first.count()
    left = [path.removeprefix(f"{name}/")[:13] for path, data in remote.files().items() if data]
    assert set(left) == {"data-00000002", "manifest-0000"} and left.count("manifest-0000") == 1


def test_update_and_compact(remote):
    url, options = f"{remote.url}/store", {"storage_options": remote.options}
    remote.save(numbers(OLD).with_columns(id=ct.col("x"), old=1))
    numbers(OLD).with_columns(id=ct.col("x"), x=-ct.col("x")).save(url, mode="update", match="id", **options)
    numbers(OLD).select().save(url, mode="update", drop="old", **options)
    assert ct.compact_store(url, **options).to_arrow().to_pydict() == {"x": [-x for x in OLD], "id": OLD}
    left = [path.removeprefix("store/")[:13] for path, data in remote.files().items() if data]
    assert sorted(left) == ["data-00000003", "manifest-0000"] and len(remote.files()) == 5


def test_of_two_writers_the_slower_is_told(remote):
    def overtake(columns):
        remote.save(numbers(NEW), mode="append")
        return columns

    remote.save(numbers(OLD))
    with pytest.raises(DestinationExistsError, match="another writer"):
        remote.save(numbers([7]).map_batches(overtake, reads="x", adds={"x": "int64"}), mode="append")
    assert remote.held() == OLD + NEW
    assert len({path.split("/")[1] for path in remote.files() if "/data-" in path}) == 2


def test_a_manifest_that_appears_at_the_last_moment_is_not_replaced(remote):
    def publish(columns):
        remote.put("store/manifest-00000001.json", b"the rival's")
        return columns

    with pytest.raises(DestinationExistsError, match="another writer"):
        remote.save(numbers([7]).map_batches(publish, reads="x", adds={"x": "int64"}))
    assert remote.files()["store/manifest-00000001.json"] == b"the rival's"


def test_what_is_not_a_store_is_left_alone(remote):
    remote.put("folder/thesis.tex", b"years of work")
    for name in ("folder", "folder/thesis.tex"):
        with pytest.raises(DestinationExistsError, match="not a coltile store"):
            remote.save(numbers(NEW), name, "overwrite")
    assert remote.files() == {"folder/thesis.tex": b"years of work"}


def test_damage_is_named(remote):
    remote.save(numbers([0x0102030405060708]))
    ((name, data),) = (item for item in remote.files().items() if item[0].endswith(".arrow"))
    for damaged in (data.replace(b"\x08\x07\x06", b"\x08\x00\x06"), data[:-1]):
        remote.put(name, damaged)
        with pytest.raises(DataError, match=f"{name} is damaged"):
            remote.held()


def test_a_parquet_folder_is_written_and_replaced(remote):
    url = f"{remote.url}/deep/scores [1]"
    for mode, values in (("create", NEW), ("overwrite", OLD)):
        numbers(values).write_parquet(url, mode=mode, storage_options=remote.options)
        assert remote.read("deep/scores [1]").to_arrow()["x"].to_pylist() == values
        assert len(remote.files()) == len(values) // 8 + 1
    with pytest.raises(DestinationExistsError, match="has Parquet files"):
        numbers(NEW).write_parquet(url, storage_options=remote.options)


def test_csv_in_and_store_out(remote):
    remote.put("a.csv.gz", gzip.compress(b"x,y\n1,a\n2,b\n"))
    ct.import_csv(f"{remote.url}/*.csv.gz", f"{remote.url}/store", storage_options=remote.options)
    assert remote.held() == [1, 2]


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("coltile.io.filesystem._PAUSES", (0,) * 5)
    monkeypatch.setattr("coltile.io.filesystem._COPY_PAUSES", (0,) * 5)


@pytest.fixture
def relayed(s3_options, no_pauses):
    """A bucket behind a relay, and the relay."""
    with faulty_relay(s3_options["endpoint_url"]) as relay:
        options = {"endpoint_url": relay.url, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
        yield Remote(f"s3://{uuid.uuid4()}", s3_options | options), relay


def at_the_next_manifest(remote, faults):
    name = f"manifest-{sum('manifest' in path for path in remote.files()) + 1:08d}.json"
    return lambda method, path: next(faults, None) if method == "PUT" and path.endswith(name) else None


CONFLICT = 409, "ConditionalRequestConflict"


@pytest.mark.parametrize("faults", [["lose the reply"], [CONFLICT, CONFLICT]], ids=["lost reply", "409"])
@pytest.mark.parametrize("mode", MODES)
def test_a_save_that_reaches_s3_returns(relayed, mode, faults):
    (remote, relay), (before, after) = relayed, MODES[mode]
    if before:
        remote.save(numbers(before))
    relay.fault = at_the_next_manifest(remote, left := iter(faults))
    if mode == "compact":
        saved = ct.compact_store(f"{remote.url}/store", storage_options=remote.options)
    else:
        saved = remote.save(numbers(UPDATED if mode == "update" else NEW), mode=mode)
    assert saved.to_arrow()["x"].to_pylist() == remote.held() == after and not list(left)


@pytest.mark.parametrize("later", ["append", "overwrite"])
def test_a_save_that_is_overtaken_while_its_reply_is_lost_is_never_said_to_have_failed(relayed, s3_options, later):
    def overtake():
        numbers([7]).save(f"{remote.url}/store", mode=later, storage_options=s3_options)

    remote, relay = relayed
    remote.save(numbers(OLD))
    relay.fault = at_the_next_manifest(remote, iter([overtake]))
    with nullcontext() if later == "append" else pytest.raises(StorageError, match="cannot tell"):
        remote.save(numbers(NEW), mode="append")
    assert remote.held() == ([*OLD, *NEW, 7] if later == "append" else [7])


def test_a_manifest_that_s3_denies_changes_nothing(relayed):
    remote, relay = relayed
    remote.save(numbers(OLD))
    before, relay.fault = remote.files(), at_the_next_manifest(remote, repeat((403, "AccessDenied")))
    with pytest.raises(StorageError, match=r"cannot write .*AccessDenied"):
        remote.save(numbers(NEW), mode="append")
    assert remote.files() == before


class ObjectStore(MemoryFileSystem):
    """Has no folders. It lists a folder's marker as gcsfs does, and like adlfs it only starts a copy."""

    protocol, cachable = "objects", False
    store: ClassVar = {}
    pseudo_dirs: ClassVar = [""]
    markers: ClassVar = set()
    copies: ClassVar = {}
    looks_for_a_copy = 3

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("objects://"))

    def mkdir(self, path, **_):
        pass

    def ls(self, path, detail=True, **options):
        if path not in self.markers:
            return super().ls(path, detail, **options)
        found = super().ls(path) if any(name.startswith(f"{path}/") for name in self.store) else []
        return [{"name": path, "size": 0, "type": "directory"}, *found]

    def cp_file(self, source, target):
        self.pipe_file(target, b"")
        self.copies[target] = source, count(1)

    def info(self, path, **options):
        source, looks = self.copies.get(path, (None, None))
        if source in self.store and next(looks) == self.looks_for_a_copy:
            self.pipe_file(path, self.cat_file(source))
        return super().info(path, **options)


@pytest.fixture
def objects(no_pauses):
    fsspec.register_implementation("objects", ObjectStore)
    return Remote(f"objects://{uuid.uuid4()}", {})


def test_a_marker_that_is_listed_without_a_slash_leaves_its_folder_empty(objects):
    ObjectStore.markers |= {f"{objects.root}/store", f"{objects.root}/out"}
    objects.save(numbers(OLD))
    numbers(NEW).write_parquet(f"{objects.url}/out")
    assert objects.held() == OLD and objects.read("out").to_arrow()["x"].to_pylist() == NEW


def test_a_move_waits_for_its_copy_and_one_that_never_ends_changes_nothing(objects, monkeypatch):
    numbers(OLD).write_parquet(f"{objects.url}/out")
    assert objects.read("out").to_arrow()["x"].to_pylist() == OLD
    before = objects.files()
    monkeypatch.setattr(ObjectStore, "looks_for_a_copy", 1000)
    with pytest.raises(StorageError, match=r"cannot write .*has not finished"):
        numbers(NEW).write_parquet(f"{objects.url}/out", mode="overwrite")
    assert objects.files() == before


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from then on"])
@pytest.mark.parametrize(
    ("form", "mode"), [("store", "create"), ("store", "append"), ("parquet", "create"), ("parquet", "overwrite")]
)
def test_whichever_reply_is_lost_the_outcome_is_told_truly(objects, monkeypatch, form, mode, lasting):
    def losing(name):
        def call(fs, *arguments, **options):
            result = getattr(MemoryFileSystem, name)(fs, *arguments, **options)
            steps.append(name)
            if len(steps) == step or (lasting and len(steps) > step):
                raise ConnectionResetError(errno.ECONNRESET, "no reply")
            return result

        return call

    def write(values, mode):
        (numbers(values).save if form == "store" else numbers(values).write_parquet)(url, mode=mode)

    def held():
        with suppress(SourceNotFoundError):
            return (ct.open_store if form == "store" else ct.read_parquet)(url).to_arrow()["x"].to_pylist()

    before, after, outcomes = *MODES[mode], []
    for step in count(1):
        url, steps = f"{objects.url}/{step}", []
        if before:
            write(before, "create")
        try:
            with monkeypatch.context() as patch, dask.config.set(scheduler="sync"):
                for name in ("pipe_file", "rm_file"):
                    patch.setattr(ObjectStore, name, losing(name))
                write(NEW, mode)
        except StorageError as error:
            outcomes.append("in doubt" if "cannot tell" in str(error) else "failed")
        else:
            outcomes.append("saved")
        assert outcomes[-1] == "in doubt" or held() == (after if outcomes[-1] == "saved" else before)
        if len(steps) < step:
            break
    assert outcomes[-1] == "saved" and len(set(outcomes)) > 1 and (lasting or "in doubt" not in outcomes)


def test_a_manifest_that_lands_after_its_request_has_failed_finds_its_parts(monkeypatch, no_pauses):
    remote, delayed = Remote(f"memory://{uuid.uuid4()}", {}), []
    remote.save(numbers(OLD))
    pipe = type(remote.fs).pipe_file

    def time_out(fs, path, data, **options):
        if options.get("mode") != "create":
            return pipe(fs, path, data, **options)
        delayed.append((path, data))
        raise RuntimeError("the client's own timeout")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match=r"cannot tell.*own timeout"):
        patch.setattr(type(remote.fs), "pipe_file", time_out)
        remote.save(numbers(NEW), mode="overwrite")
    assert remote.held() == OLD
    remote.fs.pipe_file(*delayed[0])
    assert remote.held() == NEW


def test_the_folder_markers_of_an_object_store_are_not_files(s3):
    s3.put("data/a.parquet", {"x": [1]})
    for key in ("data/", "data/sub/", "store/"):
        s3.fs.call_s3("put_object", Bucket=s3.root, Key=key, Body=b"")
    s3.save(s3.read("data"))
    assert s3.held() == [1]


def test_a_misspelt_bucket_is_not_created(s3):
    with pytest.raises(SourceNotFoundError, match="misspelt"):
        numbers(OLD).save("s3://misspelt/store", storage_options=s3.options)
    with pytest.raises(SourceNotFoundError, match="misspelt"):
        numbers(OLD).write_parquet("s3://misspelt/scores", storage_options=s3.options)
    assert not s3.fs.exists("misspelt")


def test_an_unknown_protocol_is_named():
    with pytest.raises(ArgumentError, match="cannot open nonesuch://a"):
        ct.read_parquet("nonesuch://a")


@pytest.mark.cluster
@pytest.mark.slow
def test_workers_read_and_write_s3_and_import_csv_runs_beside_them(s3):
    s3.put("a.parquet", {"x": np.arange(12) % 3})
    s3.put("a.csv", b"x,y\n1,a\n2,b\n")
    with local_cluster(n_workers=1):
        rows = s3.read("a.parquet")
        saved = s3.save(rows.bin(rows.fit_bins()))
        assert saved.histogram()["x"].counts.tolist() == [0, 4, 4, 4]
        assert ct.import_csv(f"{s3.url}/a.csv", f"{s3.url}/csv", storage_options=s3.options).count() == 2
        assert s3.held("csv") == [1, 2]
