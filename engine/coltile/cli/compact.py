"""`coltile compact`: merge a store's small parts, and clear its dead columns."""

import typer
from dask.utils import format_bytes

from coltile.cli.commands import OnStore
from coltile.cli.sites import Site
from coltile.io.filesystem.files import Location
from coltile.io.store.manifest import Manifest, read_manifest
from coltile.readers import compact_store
from coltile.types.text import escaped, plural


def compact(flags: OnStore, site: Site) -> None:
    location = Location.of(flags.store)
    before = read_manifest(location)[1]
    with site.connected():
        compact_store(flags.store, **site.options)
    after = read_manifest(location)[1]
    change = "with nothing to merge or clear" if after.parts == before.parts else f"from {_size(before)}"
    typer.echo(f"{escaped(flags.store)}: {_size(after)}, {change}")


def _size(manifest: Manifest) -> str:
    return f"{plural(len(manifest.parts), 'part')} of {format_bytes(sum(file.size for file in manifest.files))}"
