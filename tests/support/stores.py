"""Look at the files of a store, and change them behind coltile's back."""

import json

import xxhash


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def newest(store):
    return max(store.glob("manifest-*.json"))


def manifest(store):
    return json.loads(newest(store).read_bytes())


def part_rows(store):
    return [part["rows"] for part in manifest(store)["parts"]]


def data_files(store):
    return {path: path.read_bytes() for path in store.glob("*/*.arrow")}


def assert_tidy(store):
    """Nothing is in the folder but the newest manifest, its parts, and empty manifests."""
    used = {store / file["path"] for part in manifest(store)["parts"] for file in part["files"]}
    old = {path for path in store.glob("manifest-*.json") if not path.stat().st_size}
    assert set(store.rglob("*")) - old == {newest(store), *used, *(path.parent for path in used)}


def forge(store, change):
    """Edit the manifest and give it the right checksum, as a faulty writer would."""
    document = manifest(store) | {"checksum": "0" * 16}
    change(document)
    document["checksum"] = xxhash.xxh3_64_hexdigest(json.dumps(document).encode())
    newest(store).write_text(json.dumps(document))
