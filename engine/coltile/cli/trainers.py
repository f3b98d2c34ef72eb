"""How `coltile train` says a task, a seed and early stopping to each trainer."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from coltile.training.parameters import Reserved, checked

Options = dict[str, Any]

_OF_FLAGS = {
    "--rounds": "iterations max_iter n_estimators n_iter nrounds num_boost_round num_iteration num_iterations "
    "num_round num_rounds num_tree num_trees",
    "--early-stop": "early_stopping early_stopping_round early_stopping_rounds n_iter_no_change od_pval od_type "
    "od_wait use_best_model",
}
"""Parameters that would act behind the back of a flag."""


@dataclass(frozen=True)
class Trainer:
    module: str
    objectives: str
    """The modules that have `train` and `objective_of`."""
    tasks: Mapping[str, tuple[str, str]]
    """Each task's objective and metric."""
    metric: str
    """The names of this parameter, with spaces between them. So too for the next three."""
    objective: str
    seed: str
    quiet: tuple[str, Any]
    """With the value that silences the trainer."""
    stopping: Callable[[int | None], tuple[Options, Options]]
    """The parameters, and the arguments of `train`, that stop after so many rounds without a gain, or never."""
    first_round: int = 0
    ranking_depth: str | None = None
    """The parameter that says how many rows of a query count, where the metric's name does not."""
    opens_ports: bool = True
    chosen: Callable[[str], Options] = lambda text: {}
    """From a saved model, the parameters that the trainer chose by the number of rounds."""

    @property
    def objective_names(self) -> frozenset[str]:
        return frozenset(self.objective.split())

    def params(self, task: str | None, seed: int, given: Mapping[str, Any]) -> Options:
        """Those that were given, and ours where those have it under none of its names."""
        checked(given, [Reserved(names, f"pass {flag}") for flag, names in _OF_FLAGS.items()])
        checked(
            given, [Reserved(self.seed, "--seed sets it too, so leave one of them out", (seed,), unless=not seed)]
        )
        ours = [(self.seed, seed), self.quiet]
        if task is not None:
            ours += zip((self.objective, self.metric), self.tasks[task], strict=True)
        if task == "ranking" and self.ranking_depth is not None:
            ours.append((self.ranking_depth, 10))
        return {names.split()[0]: value for names, value in ours if given.keys().isdisjoint(names.split())} | dict(
            given
        )


def _catboost_rate(text: str) -> Options:
    return {"learning_rate": json.loads(text)["model_info"]["params"]["boosting_options"]["learning_rate"]}


_LIGHTGBM = Trainer(
    module="coltile.interop.lightgbm",
    objectives="coltile.interop.lightgbm.parameters",
    tasks={
        "binary": ("binary", "auc"),
        "multiclass": ("multiclass", "multi_logloss"),
        "regression": ("regression", "rmse"),
        "ranking": ("lambdarank", "ndcg"),
    },
    metric="metric metrics metric_types",
    objective="objective objective_type app application loss",
    seed="seed random_seed random_state",
    quiet=("verbosity verbose", -1),
    stopping=lambda patience: ({"early_stopping_round": patience, "first_metric_only": True}, {}),
    first_round=1,
    ranking_depth="eval_at ndcg_eval_at ndcg_at map_eval_at map_at",
)
TRAINERS = {
    "coltile": replace(
        _LIGHTGBM,
        module="coltile.training.builtin",
        objectives="coltile.training.builtin",
        quiet=("verbosity verbose", 1),
        opens_ports=False,
    ),
    "xgboost": Trainer(
        module="coltile.interop.xgboost",
        objectives="coltile.interop.xgboost.parameters",
        tasks={
            "binary": ("binary:logistic", "auc"),
            "multiclass": ("multi:softprob", "mlogloss"),
            "regression": ("reg:squarederror", "rmse"),
            "ranking": ("rank:ndcg", "ndcg@10"),
        },
        metric="eval_metric",
        objective="objective",
        seed="seed random_state",
        quiet=("verbosity", 1),
        stopping=lambda patience: ({}, {"early_stopping_rounds": patience, "verbose_eval": False}),
    ),
    "lightgbm": _LIGHTGBM,
    "catboost": Trainer(
        module="coltile.interop.catboost",
        objectives="coltile.interop.catboost.parameters",
        tasks={
            "binary": ("Logloss", "AUC"),
            "multiclass": ("MultiClass", "MultiClass"),
            "regression": ("RMSE", "RMSE"),
            "ranking": ("YetiRank", "NDCG:top=10"),
        },
        metric="eval_metric",
        objective="loss_function objective",
        seed="random_seed random_state",
        quiet=("logging_level verbose silent", "Silent"),
        stopping=lambda patience: ({"use_best_model": patience is not None}, {"early_stopping_rounds": patience}),
        opens_ports=False,
        chosen=_catboost_rate,
    ),
}
