"""Remove what a store's newest manifest has no use for."""

import os
import posixpath
from collections.abc import Collection, Iterable
from contextlib import suppress

from coltile.io.filesystem.files import Location, storage_errors
from coltile.io.store.manifest import MANIFEST_NAME, SAVE_FOLDER, Manifest
from coltile.io.store.part import PartFile


def folders_of(files: Iterable[PartFile]) -> set[str]:
    return {posixpath.dirname(file.path) for file in files}


def clear(own: Location, generation: int, old: Manifest, new: Manifest) -> None:
    """After the save whose folder is `own` has replaced manifest `generation` by `new`.

    Old manifests are emptied last, so one that is not empty tells the next save that this did not finish.
    """
    store, used = own.parent, folders_of(new.files)
    listing = store.listing()
    matches = (MANIFEST_NAME.fullmatch(name) or SAVE_FOLDER.fullmatch(name) for name in listing)
    older = {match.string: int(match[1]) for match in matches if match and int(match[1]) <= generation}
    manifests = [name for name in older if MANIFEST_NAME.fullmatch(name) and listing[name]]
    for name in older:
        if SAVE_FOLDER.fullmatch(name) and name not in used:
            # Its writer can no longer win. It may be removing the folder too, which must not stop this.
            with suppress(OSError), storage_errors("clear", store):
                (store / name).remove_folder()

    if any(older[name] < generation for name in manifests):
        unswept = used
    else:
        # A task of the save before may have run twice, and finished late.
        recent = {name for name in used if older.get(name, generation) >= generation - 1}
        unswept = recent | (used & folders_of(set(old.files).difference(new.files)))
    paths = {file.path for file in new.files}
    for folder in sorted(unswept):
        _sweep(store, folder, paths)

    for name in manifests:
        # An old manifest keeps its name, or a slow writer could take that number again.
        with suppress(OSError):
            _empty(store / name, own)
    if own.name not in used:
        own.remove_folder()


def _sweep(store: Location, folder: str, used: Collection[str]) -> None:
    """Remove a published folder's marker, its files of tasks that ran twice, and those with no live column."""
    location = store.inside(folder)
    for name in location.listing():
        if f"{folder}/{name}" not in used:
            location.fs.rm_file((location / name).path)


def _empty(target: Location, scratch: Location) -> None:
    if not target.local:
        target.fs.pipe_file(target.path, b"")
        return
    # Replaced, not truncated: a reader may be half way through it, and a backup may be a hard link to it.
    blank = (scratch / "blank").path
    target.fs.makedirs(scratch.path, exist_ok=True)
    target.fs.pipe_file(blank, b"")
    os.replace(blank, target.path)
