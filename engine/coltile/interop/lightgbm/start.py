"""The score that workers begin from. LightGBM would take the mean of their own, however their shares differ."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from coltile.cluster.mesh import Mesh
from coltile.interop.lightgbm.parameters import averages, is_on, objective_of

_SQUARED = ("regression", "regression_l2", "l2", "mean_squared_error", "mse")
_ROOT = ("l2_root", "root_mean_squared_error", "rmse")
_LINKS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((*_SQUARED, *_ROOT, "huber", "fair"), lambda mean: mean),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), np.log),
    **dict.fromkeys(("cross_entropy", "xentropy"), lambda mean: np.log(mean / (1 - mean))),
    **dict.fromkeys(("cross_entropy_lambda", "xentlambda"), lambda mean: np.log(np.expm1(mean))),
}
"""The objectives that begin at a function of the mean label. Classifiers count all workers' rows by themselves."""


def common_start(params: Mapping[str, Any], train_set: Any, mesh: Mesh) -> float | None:
    """Where one process would begin on all the rows, or None to leave it to LightGBM. Every member calls it."""
    link = _LINKS.get(objective_of(params).name)
    if link is None or averages(params) or train_set.get_init_score() is not None:
        return None
    if not is_on(params, "boost_from_average", True):
        return None
    labels = train_set.get_label().astype(np.float64)
    if is_on(params, "reg_sqrt", False) and objective_of(params).name in (*_SQUARED, *_ROOT, "fair"):
        labels = np.sign(labels) * np.sqrt(np.abs(labels))
    weights = np.ones(len(labels)) if train_set.get_weight() is None else train_set.get_weight().astype(np.float64)
    sums = np.frombuffer(mesh.gathered(np.array([labels @ weights, weights.sum()]).tobytes()))
    with np.errstate(all="ignore"):
        start = float(link(sums[0::2].sum() / sums[1::2].sum()))
    return start if np.isfinite(start) else None
