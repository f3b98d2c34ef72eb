"""Continue a model on rows that may reach beyond its bins: grow the bins, and restate its trees on their codes."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from coltile.binning.coercion import categories_as, points_as
from coltile.errors import ArgumentError
from coltile.models.file import FORMATS, Trained
from coltile.models.formats import with_moved_splits
from coltile.models.model import Model, trained_of
from coltile.training.inputs import Inputs
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import STRINGS, kind_of

_CONTINUABLE = "must be a Model with the same features and bins"


def continued(option: str, trainer: str, model: object) -> Trained | None:
    """The contents of the Model that an option names, if it is given. Its trees must have the trainer's format."""
    if model is None:
        return None
    if not isinstance(model, Model) or trained_of(model).format != FORMATS[trainer]:
        raise ArgumentError(
            f"{option} {_CONTINUABLE}, from this trainer: pass what train() or load_model() returned"
        )
    return trained_of(model)


def can_grow(feature: FeatureBins) -> bool:
    """A new category has no place in an order, and has a code already where there is one for others."""
    return not (feature.ordered or feature.merges_categories or kind_of(feature.type) == "null")


def grown(old: FeatureBins, fresh: FeatureBins) -> FeatureBins:
    """A model's bins, with what they lack of those that were fitted on new rows."""
    if old.categorical != fresh.categorical or not len(fresh.points):
        return old
    if old.categorical and kind_of(old.type) in STRINGS:
        categories = fresh.points.cast(old.points.type)
        return old.extending(categories.filter(pc.invert(pc.is_in(categories, old.points))))
    if old.categorical:
        return old.extending(np.setdiff1d(categories_as(fresh, old.type).points, old.points))
    edges, _ = points_as(fresh, old.type)
    extent = old.extent
    if extent is not None and old.values is None:
        # Inside their range, the old bins are as fine as was asked for.
        edges = edges[(edges <= extent[0]) | (edges > extent[1])]
    if np.isin(edges, old.points).all():
        return old
    if extent is not None:
        extent = np.array([min(extent[0], edges[0]), max(extent[1], edges[-1])], extent.dtype)
    return replace(old, points=np.union1d(old.points, edges), values=None, extent=extent, fitted=None)


def _refines(new: FeatureBins, old: FeatureBins) -> bool:
    if new.categorical or old.categorical:
        return new.extends(old)
    is_alike = (new.type, new.zero_as_missing) == (old.type, old.zero_as_missing)
    return new == old or (is_alike and bool(np.isin(old.points, new.points).all()))


def restated(option: str, earlier: Trained, inputs: Inputs) -> Trained:
    """The same model on the codes of a training's bins, which must have all its edges and categories."""
    wanted = f"{option} {_CONTINUABLE}"
    if list(earlier.bins) != list(inputs.bins):
        raise ArgumentError(f"{wanted}, but it has other features or another order: pass features=list(model.bins)")
    if changed := [name for name, old in earlier.bins.items() if not _refines(inputs.bins[name], old)]:
        raise ArgumentError(f"{wanted}, but {changed[0]!r} has other bins: train on the raw rows")
    if earlier.offsets != inputs.offsets:
        raise ArgumentError(f"{option} was trained with offset={list(earlier.offsets) or None}: pass the same")
    return replace(earlier, bins=inputs.bins, text=with_moved_splits(earlier, inputs.bins))
