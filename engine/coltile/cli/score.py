"""`coltile score` and `coltile evaluate`: a model's scores for some files or a store, or its metrics there."""

import json
from collections.abc import Sequence
from dataclasses import replace

import typer

from coltile.cli.commands import Evaluate, Score
from coltile.cli.opening import connected, flag_names, input_types, store_or_files
from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError
from coltile.expr import col
from coltile.io.filesystem import Location
from coltile.io.parquet.writing import ParquetFolder
from coltile.models.model import Model, load_model, trained_of
from coltile.models.tables import check_scorable
from coltile.plan.scoring import prediction_names
from coltile.table.exchange import is_worded
from coltile.training.scoring import marked
from coltile.types.bins import Bins
from coltile.types.display import aligned, cell_text
from coltile.types.dtypes import kind_of
from coltile.types.schema import Schema
from coltile.types.text import escaped, plural, printable


def score(flags: Score) -> None:
    mode = "overwrite" if flags.overwrite else "create"
    model, dest = load_model(flags.model), Location.of(flags.dest)
    # Making it checks the destination, before any CSV is converted.
    ParquetFolder(dest, mode)
    types = input_types(Schema({}).binned(model.bins), model._preparation, flags.prepared)
    with connected(flags), store_or_files(flags, dest, types) as rows:
        ds = _settled(rows, model, flags.binned)
        schema = query_of(ds).schema
        kept = kept_columns(flags.keep, schema, model.bins)
        scored = ds.with_predictions(
            model, flags.name, margin=flags.margin, prepared=flags.binned or flags.prepared
        )
        scores = prediction_names(model, model._scorer(flags.margin), flags.name)
        if taken := [name for name in scores if name in kept]:
            raise ArgumentError(
                f"the source has a column {taken[0]!r} already: call the scores otherwise with --name"
            )
        scored.select(*kept, *scores).write_parquet(flags.dest, mode=mode)
        count = ds.count()
    typer.echo(f"{escaped(flags.dest)}: {plural(count, 'row')} of {printable(', '.join([*kept, *scores]), 200)}")


def evaluate(flags: Evaluate) -> None:
    model = load_model(flags.model)
    classes = trained_of(model).classes
    expected = Schema({}).binned({**model.bins, **({} if classes is None else {flags.label: classes})})
    types = input_types(expected, model._preparation, flags.prepared)
    with connected(flags), store_or_files(flags, Location.of(flags.model), types) as rows:
        table = model.evaluate(
            _settled(rows, model, flags.binned),
            label=flags.label,
            metrics=flag_names(flags.metrics, ()) or None,
            weight=flags.weight,
            group=flags.group,
            by=flags.by,
            prepared=flags.binned or flags.prepared,
        )
    if flags.as_json:
        typer.echo(json.dumps(table.to_pylist(), default=str))
    else:
        lines = [table.column_names, *(record.values() for record in table.to_pylist())]
        typer.echo("\n".join(aligned([[printable(cell_text(value)) for value in line] for line in lines])))


def _settled(ds: Dataset, model: Model, binned: bool | None) -> Dataset:
    """So that no feature's type leaves it in doubt whether it holds codes or values."""
    schema = query_of(ds).schema
    features = Bins(
        {name: each for name, each in model.bins.items() if binned or name not in trained_of(model).recipes}
    )
    check_scorable(schema, features, (), binned)
    if binned:
        return marked(ds, features)
    raw = [name for name in features if name in schema.types and name not in schema.bins]
    widened = {
        name: col(name).cast("int64") for name in raw if features[name].has_type_of_codes(schema.types[name])
    }
    if not widened:
        return ds
    # Their values are as they were, and so are their recipes.
    query = query_of(ds.with_columns(**widened))
    same = query.schema.with_recipes({name: schema.lineage_of(name).recipe for name in widened})
    return Dataset(replace(query, plan=replace(query.plan, schema=same)))


def kept_columns(given: Sequence[str] | None, schema: Schema, features: Bins) -> list[str]:
    """By default, all columns that are no feature and can be written."""
    if not given:
        others = (name for name in schema.types if name not in features and name not in schema.bins)
        return [name for name in others if kind_of(schema.types[name]) != "nested"]
    for name in (names := flag_names(given, schema.types)):
        schema.type_of(name)
        if is_worded(schema, name):
            raise ArgumentError(f"column {name!r} is binned in the store, so its values are gone: score the files")
    return names
