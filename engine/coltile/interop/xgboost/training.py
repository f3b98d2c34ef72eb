"""One process's part in an XGBoost training: build its matrices and boost."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from coltile.devices import backend_for
from coltile.errors import ArgumentError
from coltile.interop.xgboost.matrix import Recipe, xgb, xgboost_device
from coltile.interop.xgboost.parameters import drops_trees, metrics_of, objective_of
from coltile.models.file import Trained
from coltile.models.formats.xgboost import tree_weights
from coltile.models.names import without_offsets
from coltile.training.inputs import Inputs
from coltile.training.survey import Reading
from coltile.training.task import Outcome

_RISING = ("ams", "interval-regression-accuracy")
"""Metrics of which more is better, and which XGBoost's early stopping takes for losses."""


@dataclass(frozen=True)
class Training:
    recipe: Recipe
    params: Mapping[str, Any]
    options: Mapping[str, Any]
    """Keyword arguments of `xgboost.train`."""

    def run(self, train: Reading, evals: Mapping[str, Reading]) -> Outcome:
        matrix = self.recipe.build(train)
        return self.boost(matrix, {name: self.recipe.build(each, matrix) for name, each in evals.items()})

    def boost(self, matrix: Any, evals: Mapping[str, Any]) -> Outcome:
        recipe, history = self.recipe, dict[str, Any]()
        params = {"device": xgboost_device(backend_for(recipe.device)), **self.params}
        if recipe.threads is not None:
            params.setdefault("nthread", recipe.threads)
        if recipe.inputs.classes is not None and objective_of(params).kind == "multiclass":
            params["num_class"] = len(recipe.inputs.classes.points)
        options, keeper = dict(self.options), _BestKeeper()
        watched = [] if options.get("custom_metric") else metrics_of(params)[-1:]
        if options.get("maximize") is None and any(metric in _RISING for metric in watched):
            options["maximize"] = True
        if (earlier := options.get("xgb_model")) is not None:
            earlier.feature_names = matrix.feature_names
        if drops_trees(params):
            options["callbacks"] = [*(options.get("callbacks") or ()), keeper]
        named = [(each, name) for name, each in evals.items()]
        booster = xgb.train(params, matrix, evals=named, evals_result=history, **options)
        return Outcome(trained_of(keeper.best_of(booster), recipe.inputs, history), history)


class _BestKeeper(xgb.callback.TrainingCallback):  # type: ignore[misc]
    """Each round of DART reweighs earlier trees, so the best round's model has to be copied while it exists."""

    def __init__(self) -> None:
        super().__init__()
        self._best: Any = None

    def before_iteration(self, model: Any, *_: object) -> bool:
        if model.attr("best_iteration") == str(model.num_boosted_rounds() - 1):
            self._best = model.copy()
        return False

    def best_of(self, last: Any) -> Any:
        kept = self._best is not None and self._best.attr("best_iteration") == last.attr("best_iteration")
        return self._best if kept else last


def trained_of(booster: Any, inputs: Inputs, history: Mapping[str, Any]) -> Trained:
    """Without the rounds after the best, with all of which a booster predicts unless told otherwise."""
    attributes = booster.attributes()
    best = int(attributes["best_iteration"]) if "best_iteration" in attributes else None
    if best is not None and best + 1 < booster.num_boosted_rounds():
        booster = booster[: best + 1]
        booster.set_attr(**attributes)
    text = without_offsets(booster.save_raw("json").decode())
    scores = [values[-1] for metrics in history.values() for values in metrics.values()]
    score = float(attributes["best_score"]) if "best_score" in attributes else scores[-1] if scores else None
    return Trained("xgboost", inputs.bins, text, best, score, inputs.classes, inputs.offsets)


def refuse_stopped_dart(booster: Any) -> None:
    """It may have been cut back to its best round already, so nothing tells whether that was its last."""
    if booster.attr("best_iteration") is None:
        return
    weights = tree_weights(json.loads(booster.save_raw("json"))["learner"]["gradient_booster"])
    if any(weight != 1 for weight in weights):
        raise ArgumentError(
            "later rounds of dart have reweighed the trees of the best one: use train(), which keeps that model, "
            "or train again for best_iteration + 1 rounds without early stopping"
        )
