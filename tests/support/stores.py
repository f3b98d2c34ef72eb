"""Look at the files of a store, and change them behind coltile's back."""

import json

import xxhash


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def newest(store):
    return max(store.glob("manifest-*.json"))


def forge(store, change):
    """Edit the manifest and give it the right checksum, as a faulty writer would."""
    document = json.loads(newest(store).read_bytes()) | {"checksum": "0" * 16}
    change(document)
    document["checksum"] = xxhash.xxh3_64_hexdigest(json.dumps(document).encode())
    newest(store).write_text(json.dumps(document))
