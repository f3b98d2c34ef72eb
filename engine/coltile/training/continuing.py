"""Continue a model on rows that may reach beyond its bins: grow the bins, and restate its trees on their codes."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from coltile.binning.coercion import categories_as, points_as
from coltile.binning.fitting.edges import whole_range
from coltile.errors import ArgumentError
from coltile.models.file import FORMATS, Trained
from coltile.models.formats import with_moved_splits
from coltile.models.model import Model, trained_of
from coltile.training.inputs import Inputs
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import STRINGS, kind_of

_CONTINUABLE = "must be a Model with the same features and bins"
_CROWDED_SHARES = 8
"""An old bin is divided if it has this many times its share of the new rows."""


def continued(option: str, trainer: str, model: object) -> Trained | None:
    """The contents of the Model that an option names, if it is given. Its trees must have the trainer's format."""
    if model is None:
        return None
    if not isinstance(model, Model) or trained_of(model).format != FORMATS[trainer]:
        raise ArgumentError(
            f"{option} {_CONTINUABLE}, from this trainer: pass what train() or load_model() returned"
        )
    return trained_of(model)


def grown(name: str, old: FeatureBins, fresh: FeatureBins) -> FeatureBins:
    """A model's bins, with what they lack of those that were fitted on new rows. They have no code for others."""
    if kind_of(old.type) == "null" and fresh.num_codes > 1 and not fresh.saw_no_value:
        raise _cannot_grow(name, "had no type")
    if old.categorical != fresh.categorical or not len(fresh.points):
        return old
    points = _in_type_of(old, fresh)
    if len(points) < len(fresh.points) or not (old.categorical or _keep_apart(points)):
        raise _cannot_grow(name, f"are of {old.type}")
    if not old.categorical:
        return _with_edges(old, points)
    if kind_of(old.type) in STRINGS:
        new = points.filter(pc.invert(pc.is_in(points, old.listed.points)))
    else:
        new = np.setdiff1d(points, old.listed.points)
    if old.ordered and len(new):
        raise _cannot_grow(name, f"are the order {old.preview()}")
    return old.extending(new)


def _cannot_grow(name: str, cause: str) -> ArgumentError:
    return ArgumentError(
        f"the model's bins for {name!r} {cause}, and have no place for some values of these rows: train a new "
        "model, or accept the loss with ds.bin(model.bins)"
    )


def _in_type_of(old: FeatureBins, fresh: FeatureBins) -> Any:
    """Those of the fresh edges or categories that the old type has."""
    if kind_of(old.type) in STRINGS:
        return fresh.points.cast(old.points.type)
    if old.categorical:
        return categories_as(fresh, old.type).points
    if (kind_of(old.type), kind_of(fresh.type)) == ("float", "int"):
        # An edge beside 0 could not be exported.
        return (fresh.points - 0.5).astype(old.points.dtype)
    return points_as(fresh, old.type)[0]


def _keep_apart(edges: Any) -> bool:
    """Whether edges that were rounded to whole numbers still have a value below and between them."""
    if edges.dtype.kind not in "iu":
        return True
    return bool(edges[0] > np.iinfo(edges.dtype).min and (edges[1:] > edges[:-1]).all())


def _with_edges(old: FeatureBins, edges: Any) -> FeatureBins:
    """Bins that were cut to equal shares gain only the edges beyond their range, and those of crowded bins."""
    if (extent := old.extent) is not None and np.array_equal(extent, whole_range(extent.dtype)):
        # The user has chosen them.
        return old
    if extent is not None and old.values is None:
        codes = np.searchsorted(old.points, edges)
        fair_share = max(len(edges) / (len(old.points) + 1), 1)
        is_crowded = np.bincount(codes)[codes] > _CROWDED_SHARES * fair_share
        edges = edges[is_crowded | (edges <= extent[0]) | (edges > extent[1])]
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
