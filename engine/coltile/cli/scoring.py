"""`coltile score`: write a model's scores for some files or a store, as Parquet."""

from collections.abc import Sequence
from dataclasses import dataclass

from coltile.cli.sites import Site
from coltile.cli.sources import Sources, flag_names, implied_types, store_or_files
from coltile.dataset import query_of
from coltile.errors import ArgumentError
from coltile.io.filesystem.files import Location
from coltile.io.parquet.writing import ParquetFolder
from coltile.models.model import load_model
from coltile.table.export import is_worded
from coltile.types.bins import Bins
from coltile.types.dtypes import kind_of
from coltile.types.schema import Schema
from coltile.types.text import escaped, plural, printable


@dataclass(frozen=True)
class Request:
    model: str
    sources: Sources
    dest: str
    mode: str
    keep: Sequence[str]
    name: str
    margin: bool


def score(request: Request, site: Site) -> str:
    model, dest = load_model(request.model), Location.of(request.dest)
    # Making it checks the destination, before any CSV is converted.
    ParquetFolder(dest, request.mode)
    types = implied_types(Schema({}).binned(model.bins))
    with site.connected(), store_or_files(request.sources, dest, types, site) as ds:
        schema = query_of(ds).schema
        kept = _kept(request.keep, schema, model.bins)
        scored = ds.with_predictions(model, request.name, margin=request.margin)
        scores = query_of(scored).plan.steps[-1].writes
        if taken := [name for name in scores if name in kept]:
            raise ArgumentError(
                f"the source has a column {taken[0]!r} already: call the scores otherwise with --name"
            )
        scored.select(*kept, *scores).write_parquet(request.dest, mode=request.mode)
        rows = ds.count()
    return f"{escaped(request.dest)}: {plural(rows, 'row')} of {printable(', '.join([*kept, *scores]), 200)}"


def _kept(given: Sequence[str], schema: Schema, features: Bins) -> list[str]:
    """By default, all columns that are no feature and can be written."""
    if not given:
        others = (name for name in schema.types if name not in features and name not in schema.bins)
        return [name for name in others if kind_of(schema.types[name]) != "nested"]
    for name in (names := flag_names(given, schema.types)):
        schema.type_of(name)
        if is_worded(schema, name):
            raise ArgumentError(f"column {name!r} is binned in the store, so its values are gone: score the files")
    return names
