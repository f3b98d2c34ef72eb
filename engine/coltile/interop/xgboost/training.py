"""One process's part in an XGBoost training: build its matrices and boost."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from coltile.interop.training.inputs import require_rows
from coltile.interop.training.model_file import Trained
from coltile.interop.xgboost.matrix import Read, Recipe, xgb, xgboost_device
from coltile.kernels import backend_for


class Outcome(NamedTuple):
    trained: Trained
    history: dict[str, Any]
    """What XGBoost calls `evals_result`."""


@dataclass(frozen=True)
class Training:
    recipe: Recipe
    params: Mapping[str, Any]
    options: Mapping[str, Any]
    """Keyword arguments of `xgboost.train`."""

    def run(self, read: Read, evals: Mapping[str, Read]) -> Outcome:
        recipe, history = self.recipe, dict[str, Any]()
        matrix = recipe.build(read)
        named = [(recipe.build(each, matrix), name) for name, each in evals.items()]
        if not xgb.collective.is_distributed():
            require_rows(matrix.num_row(), "the training set")
            for each, name in named:
                require_rows(each.num_row(), f"evaluation set {name!r}")
        params = {"device": xgboost_device(backend_for(recipe.device)), **self.params}
        if recipe.threads is not None:
            params.setdefault("nthread", recipe.threads)
        booster = xgb.train(params, matrix, evals=named, evals_result=history, **self.options)
        attributes = booster.attributes()
        best = int(attributes["best_iteration"]) if "best_iteration" in attributes else None
        if best is not None:
            # A booster predicts with all its rounds unless told otherwise.
            booster = booster[: best + 1]
            booster.set_attr(**attributes)
        return Outcome(Trained("xgboost", recipe.inputs.bins, booster.save_raw("json").decode(), best), history)
