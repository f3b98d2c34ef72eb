"""One process's part in an XGBoost training: build its matrices and boost."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from coltile.errors import warn
from coltile.interop.forests.xgboost import tree_weights
from coltile.interop.training.inputs import Inputs
from coltile.interop.training.model_file import Trained
from coltile.interop.training.survey import Reading
from coltile.interop.training.task import Outcome
from coltile.interop.xgboost.matrix import Recipe, xgb, xgboost_device
from coltile.interop.xgboost.parameters import objective_of
from coltile.kernels import backend_for

_DROPOUT = frozenset({"rate_drop", "one_drop"})
"""In XGBoost's later releases, either makes the plain tree booster a DART."""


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
        if params.get("booster") == "dart" or not _DROPOUT.isdisjoint(params):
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
    rounds = booster.num_boosted_rounds()
    kept_rounds = rounds if best is None else best + 1
    if kept_rounds < rounds:
        booster = booster[:kept_rounds]
        booster.set_attr(**attributes)
    text = booster.save_raw("json").decode()
    if kept_rounds < rounds and tree_weights(json.loads(text)["learner"]["gradient_booster"]):
        warn("later rounds of dart have reweighed the best round's trees: use train(), which keeps that model")
    scores = [values[-1] for metrics in history.values() for values in metrics.values()]
    score = float(attributes["best_score"]) if "best_score" in attributes else scores[-1] if scores else None
    return Trained("xgboost", inputs.bins, text, best, score, inputs.classes, inputs.offsets)
