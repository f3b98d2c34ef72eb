"""`coltile verify`: read every column of a store under its checksums."""

import typer

from coltile.cli.commands import OnStore
from coltile.cli.sites import Site
from coltile.dataset import query_of
from coltile.jobs.stores.verify import verify as verified_rows
from coltile.readers import open_store
from coltile.types.text import escaped, plural


def verify(flags: OnStore, site: Site) -> None:
    ds = open_store(flags.store, **site.options)
    with site.connected():
        rows = verified_rows(query_of(ds).runner())
    typer.echo(f"{escaped(flags.store)} is intact: {plural(rows, 'row')} of {plural(len(ds.schema), 'column')}")
