"""One process's part in a LightGBM training: build its Datasets and boost."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from coltile.errors import ArgumentError
from coltile.interop.lightgbm.container import Start, build_dataset, lgb
from coltile.interop.lightgbm.parameters import objective_of, setting
from coltile.models.file import Trained
from coltile.models.formats.lightgbm import Text
from coltile.models.names import without_offsets
from coltile.training.inputs import Inputs
from coltile.training.survey import Reading
from coltile.training.task import Outcome


@dataclass(frozen=True)
class Training:
    inputs: Inputs
    params: Mapping[str, Any]
    options: Mapping[str, Any]
    """Keyword arguments of `lightgbm.train`."""
    earlier: Trained | None = None
    """The model to continue. LightGBM would need raw rows for that, so it is given `start` instead."""
    start: Start | None = None

    def build(self, train: Reading, evals: Mapping[str, Reading]) -> tuple[Any, dict[str, Any]]:
        built = build_dataset(train, self.inputs, self.start)
        return built, {name: build_dataset(each, self.inputs, self.start) for name, each in evals.items()}

    def boost(self, train_set: Any, evals: Mapping[str, Any]) -> Outcome:
        params, history, classes = dict(self.params), dict[str, Any](), self.inputs.classes
        if classes is not None and objective_of(params).kind == "multiclass" and not setting(params, "num_class"):
            params["num_class"] = len(classes.points)
        options = {**self.options, "valid_sets": list(evals.values()), "valid_names": list(evals)}
        ours = [lgb.record_evaluation(history), *map(_WatchOnly, list(evals)[-1:])]
        options |= {"callbacks": [*(options.get("callbacks") or ()), *ours], "keep_training_booster": True}
        booster = lgb.train(params, train_set, **options)
        trained = trained_of(booster, self.inputs, booster.current_iteration())
        return Outcome(trained if self.earlier is None else _after(self.earlier, trained), history)


@dataclass(eq=False)
class _WatchOnly:
    """A callback that hides all other sets from early stopping, which would let any of them end the training."""

    name: str

    def __post_init__(self) -> None:
        # Logging and recording have come by then, and early stopping is at 30.
        self.order = 29

    def __call__(self, env: Any) -> None:
        env.evaluation_result_list[:] = [each for each in env.evaluation_result_list if each[0] == self.name]


def trained_of(booster: Any, inputs: Inputs, rounds: int | None = None) -> Trained:
    """The text ends with the best round. `rounds` is how many were trained, if that is known."""
    best = booster.best_iteration if booster.best_iteration > 0 else None
    scores = [float(next(iter(metrics.values()))) for metrics in booster.best_score.values() if metrics]
    text, score = without_offsets(_text_of(booster)), scores[-1] if scores else None
    if best not in (None, rounds) and "\n[boosting: dart]\n" in text:
        raise ArgumentError(
            f"later rounds of dart have reweighed the trees of round {best}: train for just so many"
        )
    return Trained("lightgbm", inputs.bins, text, best, score, inputs.classes, inputs.offsets)


def _after(earlier: Trained, later: Trained) -> Trained:
    # LightGBM counts the features' importances again as it writes the model.
    head, trees, tail = Text.of(later.text)
    booster = lgb.Booster(model_str=str(Text(head, Text.of(earlier.text).trees + trees, tail)))
    best = None if later.best_iteration is None else booster.current_iteration()
    return replace(later, text=_text_of(booster), best_iteration=best)


def _text_of(booster: Any) -> str:
    return str(Text.of(booster.model_to_string()))
