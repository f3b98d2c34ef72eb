"""One round of boosting: gradients, a tree for each output, and the metrics."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.boosting.grower import Grower
from coltile.boosting.quantiles import quantiles
from coltile.boosting.shard import TRAINING, Leaves, Shard
from coltile.boosting.tree import NO_ROUTES, ROOT, Routes, Tree, tree_text
from coltile.errors import ArgumentError
from coltile.models.arithmetic import Floats, weight_unit

_SUM_BITS = 61
_FINEST_SCALE = 124
"""At this scale, what is too small for a normal float32 rounds to 0. A GPU has flushed it to 0 already."""
_EXPONENT_BOUNDS = np.ldexp(1.0, np.arange(255) - 126)


class Round(NamedTuple):
    trees: list[str]
    """In LightGBM's text, one for each output."""
    has_splits: bool
    metrics: list[list[float]]
    """For each watched set."""


class Booster:
    """It runs beside one shard, whose threads it borrows, and reaches the rows of all through `ask`."""

    def __init__(self, shard: Shard, ask: Callable[..., Any], watched: Sequence[int], from_average: bool) -> None:
        """`from_average` is false if the margins come from an offset or an earlier model."""
        self._setup, self._ask, self._watched = shard.setup, ask, watched
        self._objective, self._params = shard.setup.objective, shard.setup.objective.params
        sizes, sum_wave = shard.sizes, partial(ask, "sum_wave")
        self._grower = Grower(
            self._params, self._setup.features, sum_wave, shard.threads, sizes.pool_slots, sizes.wave_nodes
        )
        totals = [ask("label_totals", number) for number in range(self._setup.sets)]
        self._weight_units = [weight_unit(each[0]) for each in totals]
        weight, weighted_label, class_rows, class_totals = totals[TRAINING]
        self._class_weights = self._weigh_classes(class_rows)
        self._bias = np.zeros(self._objective.outputs)
        if from_average and self._params.boost_from_average:
            self._bias = self._start(Fraction(weighted_label) / weight, class_rows, class_totals)
            ask("raise_margins", self._bias)

    def _own_class_weights(self, class_rows: NDArray[np.int64]) -> Floats:
        """From `class_weight`, which acts as the rows' weights would."""
        if self._params.class_weight == "balanced":
            return np.asarray(class_rows.sum() / np.count_nonzero(class_rows) / np.maximum(class_rows, 1))
        return np.array(self._params.class_weight or [1.0] * len(class_rows), np.float64)

    def _weigh_classes(self, class_rows: NDArray[np.int64]) -> Floats | None:
        weights = self._own_class_weights(class_rows)
        if self._params.is_unbalance and class_rows.all():
            weights *= class_rows.max() / class_rows
        weights[1:2] *= self._params.scale_pos_weight
        return weights if (weights != 1).any() else None

    def _start(self, mean_label: Fraction, class_rows: NDArray[np.int64], class_totals: Sequence[Any]) -> Floats:
        if self._objective.quantile is not None:
            return self._quantiles(np.array([ROOT]))
        if not len(class_rows):
            return self._objective.start(np.array([float(mean_label)]))
        weights = np.array(class_totals, np.float64) * self._own_class_weights(class_rows)
        if not weights.any():
            raise ArgumentError("class_weight leaves no row with a weight above 0")
        return self._objective.start((weights / math.fsum(weights))[-self._objective.outputs :])

    def _quantiles(self, leaves: NDArray[np.int64]) -> Floats:
        assert self._objective.quantile is not None
        unit = self._weight_units[TRAINING] if self._setup.weighted else None
        return quantiles(partial(self._ask, "count_residuals"), leaves, self._objective.quantile, unit)

    def boost(self, number: int) -> Round:
        """`number` counts the model's rounds from 0."""
        exponents = self._ask("compute_gradients", number, self._class_weights)
        if exponents[..., -1].any():
            raise ArgumentError(
                f"in round {number + 1}, some gradients are NaN or too large for float32: scale the label and the "
                "weight down, lower learning_rate, set max_delta_step, or check the objective"
            )
        texts, has_splits = [], False
        for output, (of_gradients, of_hessians) in enumerate(exponents):
            scales = _scale(of_gradients), _scale(of_hessians)
            tree = self._grower.grow(number * len(exponents) + output, output, scales)
            texts.append(self._add(tree, output))
            has_splits |= bool(tree.parents)
        self._bias = np.zeros(len(exponents))
        return Round(texts, has_splits, [self._measure(watched) for watched in self._watched])

    def _add(self, tree: Tree, output: int) -> str:
        features, nodes = self._setup.features, np.array([leaf.number for leaf in tree.leaves])
        unrouted, outputs = Routes.of(tree.unrouted, features), np.array([leaf.output for leaf in tree.leaves])
        if not tree.parents:
            outputs[:] = 0
        elif self._objective.quantile is not None:
            self._ask("route", unrouted)
            unrouted, outputs = NO_ROUTES, self._quantiles(nodes)
        values = outputs * self._params.learning_rate
        has_other_rows = self._setup.sets > 1 or self._params.samples_rows
        routes = Routes.of(tree.parents if has_other_rows else [], features)
        counts = self._ask("add_leaves", Leaves(output, nodes, values, unrouted, routes))
        for leaf, rows in zip(tree.leaves, counts.tolist(), strict=True):
            leaf.rows = rows
        return tree_text(tree, values, self._params.learning_rate, float(self._bias[output]))

    def _measure(self, number: int) -> list[float]:
        if not self._setup.metrics:
            return []
        summaries = self._ask("measure", number, self._weight_units[number])
        return [metric.value(summary) for metric, summary in zip(self._setup.metrics, summaries, strict=True)]


def _scale(exponent_counts: NDArray[np.int64]) -> float:
    """The greatest power of two by which all values can be multiplied, and still be summed in an int64.

    It follows from their total size, and not from the largest, so an outlier costs the others few of their bits.
    """
    bound = math.fsum(exponent_counts[:-1] * _EXPONENT_BOUNDS)
    return math.ldexp(1, min(_SUM_BITS - math.frexp(bound)[1], _FINEST_SCALE))
