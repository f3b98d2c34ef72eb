"""The score that workers begin from. LightGBM would take the mean of their own, however their shares differ."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from coltile.cluster.mesh import Mesh
from coltile.interop.lightgbm.parameters import is_on, objective_of
from coltile.models.formats.lightgbm import Text, fields_of, with_fields

_LINKS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("regression", "huber", "fair"), lambda mean: mean),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), np.log),
    "cross_entropy": lambda mean: np.log(mean / (1 - mean)),
    "cross_entropy_lambda": lambda mean: np.log(np.expm1(mean)),
}
"""The objectives that begin at a function of the mean label. Classifiers count all workers' rows by themselves."""
_VALUES = ("leaf_value", "internal_value")


def common_start(params: Mapping[str, Any], train_set: Any, mesh: Mesh) -> float | None:
    """Where one process would begin on all the rows, or None to leave it to LightGBM. Every member calls it."""
    link = _LINKS.get(objective_of(params).name)
    if link is None or mesh.size == 1 or train_set.get_init_score() is not None:
        return None
    if not is_on(params, "boost_from_average", True):
        return None
    labels = train_set.get_label().astype(np.float64)
    if is_on(params, "reg_sqrt", False):
        labels = np.sign(labels) * np.sqrt(np.abs(labels))
    weights = np.ones(len(labels)) if train_set.get_weight() is None else train_set.get_weight().astype(np.float64)
    sums = np.frombuffer(mesh.gathered(np.array([labels @ weights, weights.sum()]).tobytes()))
    with np.errstate(all="ignore"):
        start = float(link(sums[0::2].sum() / sums[1::2].sum()))
    return start if np.isfinite(start) else None


def with_bias(text: str, bias: float) -> str:
    """The model of one output with a constant added, where LightGBM keeps it: in all values of the first tree."""
    head, (first, *others), tail = Text.of(text)
    fields = fields_of(first)
    raised = {name: [float(value) + bias for value in fields[name].split()] for name in _VALUES}
    return str(Text(head, [with_fields(first, **raised), *others], tail))
