"""Choose the features of a training, and fit bins for those that are raw."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError, warn
from coltile.expr import col
from coltile.jobs.keys import find_keys
from coltile.models.file import Trained
from coltile.training.continuing import grown
from coltile.training.inputs import Inputs, Names, default_features, refuse_values, require_dataset
from coltile.training.parameters import checked, refuse_unknown
from coltile.types.bins import Bins
from coltile.types.dtypes import kind_of, value_type
from coltile.types.lineage import Recipe
from coltile.types.schema import Schema, as_names
from coltile.types.text import listed

_OF_BINS = {
    "max_bin": "max_bin max_bins",
    "categorical_feature": "categorical_feature categorical_features categorical_column cat_feature cat_features "
    "cat_column",
}
_MAIN_NAMES = {alias: name for name, aliases in _OF_BINS.items() for alias in aliases.split()}
"""The parameters that go to `fit_bins`, as LightGBM and CatBoost spell them."""


class Columns(NamedTuple):
    """The arguments of `train` that name columns."""

    label: Names
    features: Names | None = None
    weight: str | None = None
    group: str | None = None
    offset: Names | None = None

    def with_bins(self, bins: Bins) -> Inputs:
        refuse_values(label=self.label, weight=self.weight, group=self.group, offset=self.offset)
        if not (labels := as_names(self.label)):
            raise ArgumentError("label must name a column")
        return Inputs(bins, labels, self.weight, self.group, () if self.offset is None else as_names(self.offset))


def chosen_inputs(
    ds: Dataset, columns: Columns, params: Mapping[str, Any], earlier: Trained | None = None
) -> tuple[Inputs, dict[str, Any]]:
    """The inputs of a training, and the parameters that are left for its trainer.

    Raw features are fitted here, in a job. With `earlier`, a model to continue, its bins gain what they lack.
    Without raw features the parameters of bins stay, for the trainer to refuse.
    """
    require_dataset(ds, "the data")
    params, schema, roles = checked(params, (), _MAIN_NAMES), query_of(ds).schema, columns.with_bins(Bins({}))
    if columns.features is None:
        names: Sequence[str] = default_features(schema, roles.taken)
    elif not (names := as_names(columns.features)):
        raise ArgumentError("features is empty: name some columns, or leave it out")
    roles.refuse_as_features(names)
    roles.check_targets(schema)
    if names and all(name in schema.bins for name in names):
        return _with_features(roles, Bins({name: schema.bins[name] for name in names}), schema), params
    of_bins = {_MAIN_NAMES[name]: value for name, value in params.items() if name in _MAIN_NAMES}
    categorical = _categorical(of_bins.get("categorical_feature", ()), columns.features)
    names = names or (list(earlier.bins) if earlier else _all_but_keys(ds, roles, categorical))
    refuse_unknown(categorical, names, "feature of the model, but categorical_feature names it")
    known = {**(earlier.bins if earlier else {}), **schema.bins}
    if numeric := [name for name in categorical if name in known and not known[name].categorical]:
        raise ArgumentError(
            f"categorical_feature names {numeric[0]!r}, which has the bins of a number: take it out"
        )
    growing = {name: known[name] for name in names if name in known and name not in schema.bins}
    # This refuses a column that the earlier bins do not fit, before a job reads it.
    schema.unbinned(Bins(growing))
    if raw := [name for name in names if name not in known or (name in growing and not known[name].other)]:
        categorical += [name for name, feature in growing.items() if feature.categorical]
        limit = {"max_bins": of_bins["max_bin"]} if "max_bin" in of_bins else {}
        ds = _as_numbers(ds, {name: schema.types[name] for name, each in growing.items() if not each.categorical})
        fresh = ds.fit_bins(raw, categorical=[name for name in raw if name in categorical], **limit)
        known |= {name: grown(name, known[name], each) if name in known else each for name, each in fresh.items()}
    return _with_features(roles, Bins({name: known[name] for name in names}), schema), without_those_of_bins(params)


def _as_numbers(ds: Dataset, types: Mapping[str, Any]) -> Dataset:
    """A dictionary of numbers would be fitted as categories."""
    casts = {name: col(name).cast(value_type(type)) for name, type in types.items() if type != value_type(type)}
    return ds.with_columns(**casts) if casts else ds


def _with_features(roles: Inputs, bins: Bins, schema: Schema) -> Inputs:
    known = schema.recipes
    return replace(
        roles, bins=bins, recipes={name: known[name] for name in (*bins, *roles.offsets) if name in known}
    )


def replaced_labels(ds: Dataset, *names: str | None) -> dict[str, Recipe]:
    """The records of labels and weights, where those took the place of a source's column."""
    known = query_of(ds).schema.recipes.items()
    return {name: each for name, each in known if name in names and each.hides_input(name)}


def without_those_of_bins(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name not in _MAIN_NAMES}


def binned_inputs(ds: Dataset, columns: Columns) -> Inputs:
    """For a container, whose user has to hold the bins."""
    schema, roles = query_of(ds).schema, columns.with_bins(Bins({}))
    names = default_features(schema, roles.taken) if columns.features is None else as_names(columns.features)
    if not names:
        cause = "no column is binned" if columns.features is None else "features is empty"
        raise ArgumentError(f"{cause}, so there is no feature: pass ds.bin(ds.fit_bins(features))")
    return _with_features(roles, Bins({name: schema.bins_of(name) for name in names}), schema)


def _all_but_keys(ds: Dataset, roles: Inputs, categorical: Sequence[str]) -> list[str]:
    """Of the columns that have no other role."""
    others = [name for name in query_of(ds).schema.types if name not in roles.taken]
    if scores := [name for name in others if _is_prediction(name, query_of(ds).schema)]:
        warn(f"passed over as predictions: {listed(scores, 20)}; features= trains on such a column all the same")
        others = [name for name in others if name not in scores]
    keys = find_keys(query_of(ds).runner([name for name in others if name not in categorical]))
    if len(keys) == len(others):
        cause = f"the other columns are keys ({listed(keys)})" if keys else "there is no other column"
        raise ArgumentError(f"there is no feature to learn the label from, as {cause}: name some as features=")
    if keys:
        warn(f"passed over as keys: {listed(keys, 20)}; features= trains on such a column all the same")
    return [name for name in others if name not in keys]


def _is_prediction(name: str, schema: Schema) -> bool:
    """By the names that `cv` gives them. Made from the labels of other folds, they would leak those."""
    return name.partition("_")[0] == "prediction" and kind_of(schema.types[name]) == "float"


def _categorical(given: Any, features: Names | None) -> list[str]:
    """The names in `categorical_feature`. Positions count among `features`."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = () if given == "auto" else [given]
    names = []
    for each in given:
        if isinstance(each, Integral) and features is not None and 0 <= int(each) < len(as_names(features)):
            each = as_names(features)[int(each)]
        if not isinstance(each, str):
            raise ArgumentError(f"categorical_feature takes names, or positions in features=, and not {each!r}")
        names.append(each)
    return names
