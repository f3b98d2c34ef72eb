"""The rounds so far: their trees and metrics, whether to stop, and the checkpoint that keeps them."""

import hashlib
import inspect
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

import dask
import numpy as np
from dask.utils import parse_timedelta

from coltile.boosting.rounds import Round
from coltile.boosting.shard import Setup
from coltile.boosting.tree import model_text
from coltile.errors import ArgumentError, DataError
from coltile.models.file import Trained, local_path, read_model, write_model
from coltile.models.formats import read_forest, trainer_names
from coltile.models.formats.lightgbm import Text
from coltile.training.inputs import Inputs

Callback = Callable[[int, dict[str, dict[str, float]]], Any]

_CHECKPOINT_SECONDS = 30
_PROBE_ROWS = 16
_NOTE_START, _NOTE_END = "\nparameters:\n[checkpoint: ", "]\n\nend of parameters\n"
_LAST_LINE = "\npandas_categorical:"
_CHANGE_NO_TREE = (
    "num_iterations early_stopping_round early_stopping_min_delta first_metric_only verbosity num_threads metric"
)


def checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    listed: list[Any] = list(callbacks) if isinstance(callbacks, Iterable) else [None]
    for callback in listed:
        try:
            inspect.signature(callback).bind(1, {})
        except TypeError:
            raise ArgumentError(
                "callbacks must be a list of functions of the round and its metrics. In place of LightGBM's, pass "
                "early_stopping_rounds or evals_result"
            ) from None
    return listed


class History:
    """Rounds are counted with those of the `earlier` model."""

    def __init__(self, setup: Setup, inputs: Inputs, sets: Sequence[str], earlier: Trained | None) -> None:
        """`sets` names those that are measured."""
        self._setup, self._inputs, self._sets, self._params = setup, inputs, sets, setup.objective.params
        self.outputs = setup.objective.outputs
        self._trees = [] if earlier is None else Text.of(earlier.text).trees
        if earlier is not None and Text.of(earlier.text).outputs != self.outputs:
            raise ArgumentError(
                "init_model has another number of outputs: pass the objective that it was trained with"
            )
        self.first_round = self.rounds
        self.last_round = self.first_round + (self._params.num_iterations or 0)
        self.metrics: list[list[list[float]]] = []
        """By round, set and metric."""
        self._best: dict[int, tuple[int, float]] = {}
        """For each metric that early stopping watches, its best round and the loss there."""
        self._stopped_at: int | None = None

    @property
    def rounds(self) -> int:
        return len(self._trees) // self.outputs

    @property
    def is_over(self) -> bool:
        return self.rounds >= self.last_round or self._stopped_at is not None

    def add(self, done: Round) -> None:
        self._trees += done.trees
        self.metrics.append(done.metrics)
        if self._params.early_stopping_round > 0:
            self._watch(done.metrics[-1][: 1 if self._params.first_metric_only else None])

    def _watch(self, values: Sequence[float]) -> None:
        """As in LightGBM, the first metric that has not improved for long ends the training at its best round."""
        for place, (metric, value) in enumerate(zip(self._setup.metrics, values, strict=False)):
            if math.isnan(value):
                raise ArgumentError(
                    f"early stopping cannot watch {metric.name}, which is NaN for {self._sets[-1]!r}: "
                    "give that set rows of both classes, or choose another metric"
                )
            loss = -value if metric.greater_is_better else value
            if place not in self._best or loss < self._best[place][1] - self._params.early_stopping_min_delta:
                self._best[place] = self.rounds, loss
            elif self.rounds - self._best[place][0] >= self._params.early_stopping_round:
                self._stopped_at = self._best[place][0]
                return

    def latest(self) -> dict[str, dict[str, float]]:
        names = [metric.name for metric in self._setup.metrics]
        return {
            name: dict(zip(names, values, strict=True))
            for name, values in zip(self._sets, self.metrics[-1], strict=True)
        }

    def by_set(self) -> dict[str, dict[str, list[float]]]:
        return {
            name: {
                metric.name: [each[row][column] for each in self.metrics]
                for column, metric in enumerate(self._setup.metrics)
            }
            for row, name in enumerate(self._sets)
        }

    def so_far(self, rounds: int | None = None) -> Trained:
        inputs, setup = self._inputs, self._setup
        names = list(trainer_names(inputs.bins, "lightgbm").values())
        trees = self._trees if rounds is None else self._trees[: rounds * self.outputs]
        text = model_text(setup.objective, names, setup.features, trees)
        return Trained(
            "coltile", inputs.bins, text, None, None, inputs.classes, inputs.offsets, recipes=inputs.recipes
        )

    def trained(self) -> Trained:
        """It ends with the best round."""
        best = self._stopped_at or (self._best[0][0] if self._best else None)
        is_measured = self.metrics and self._sets and self._setup.metrics
        score = self.metrics[(best or self.rounds) - self.first_round - 1][-1][0] if is_measured else None
        return replace(self.so_far(best), best_iteration=best, best_score=score)

    def fingerprint(self) -> str:
        """Of all but the rows that decides the trees and the metrics."""
        params: dict[str, Any] = {
            each.name: _described(getattr(self._params, each.name))
            for each in fields(self._params)
            if each.name not in _CHANGE_NO_TREE.split() and getattr(self._params, each.name) != each.default
        }
        objective = self._params.objective
        params["objective"] = self._probed(objective) if callable(objective) else self._setup.objective.name
        wanted = self._params.metric if isinstance(self._params.metric, list | tuple) else [self._params.metric]
        params["metric"] = [self._probed(each) for each in wanted if callable(each)]
        model, measured = self.so_far(self.first_round), [self._sets, [each.name for each in self._setup.metrics]]
        classes = None if model.classes is None else model.classes.to_dict()
        parts = [params, measured, model.text, model.bins.to_json(), classes, model.offsets]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def _probed(self, function: Callable[..., Any]) -> list[str]:
        """A function is known by its results on a few rows, since its name and its code tell too little."""
        margins = np.linspace(-3, 3, _PROBE_ROWS * self.outputs).reshape(_PROBE_ROWS, -1)
        labels = (
            np.arange(_PROBE_ROWS, dtype=np.float64) % 2
            if self._setup.classes
            else np.linspace(0.1, 0.9, _PROBE_ROWS)
        )
        with np.errstate(all="ignore"):
            results = function(margins[:, 0] if self.outputs == 1 else margins, labels)
        return [f"{value:.5g}" for each in results for value in np.ravel(each)]


def _described(value: Any) -> str:
    """The same in every process."""
    if isinstance(value, tuple):
        return repr([sorted(each) if isinstance(each, frozenset) else each for each in value])
    return repr(value)


class Checkpoint:
    """A model file of all rounds so far. A line among its parameters has their metrics, and what they came from."""

    def __init__(self, path: str | os.PathLike[str], history: History) -> None:
        """It adds the rounds of the file, if there is one, to the history."""
        self._path, self._history, self._fingerprint = local_path(path), history, history.fingerprint()
        self._interval = parse_timedelta(dask.config.get("coltile.checkpoint-interval", _CHECKPOINT_SECONDS))
        self._due = 0.0
        self._rows_digest: str | None = None
        if self._path.exists():
            self._resume(read_model(self._path))
        self._saved_rounds = history.rounds

    def _resume(self, saved: Trained) -> None:
        history, note_text = self._history, saved.text.partition(_NOTE_START)[2].rpartition(_NOTE_END)[0]
        if not note_text:
            raise ArgumentError(
                f"{self._path} is a model and no checkpoint: continue it with init_model, or name another file"
            )
        read_forest(saved)
        trees = Text.of(saved.text).trees
        try:
            note = json.loads(note_text)
            if note["fingerprint"] != self._fingerprint:
                self._refuse("other features, bins, parameters or evaluation sets")
            self._rows_digest = str(note["rows"])
            for metrics in note["metrics"]:
                if not history.is_over:
                    first = history.rounds * history.outputs
                    history.add(Round(trees[first : first + history.outputs], True, metrics))
        except (json.JSONDecodeError, LookupError, TypeError) as error:
            raise DataError(f"cannot read the checkpoint in {self._path}: {error!r}") from error

    def _refuse(self, what: str) -> None:
        raise ArgumentError(
            f"the checkpoint {self._path} is of a training with {what}: delete it, or name another file"
        )

    def check_rows(self, digest: str) -> None:
        if self._rows_digest not in (None, digest):
            self._refuse("other rows")
        self._rows_digest = digest

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        history = self._history
        if history.rounds == self._saved_rounds:
            return
        note = json.dumps({"fingerprint": self._fingerprint, "rows": self._rows_digest, "metrics": history.metrics})
        model = history.so_far()
        trees, _, end = model.text.rpartition(_LAST_LINE)
        write_model(self._path, replace(model, text=f"{trees}{_NOTE_START}{note}{_NOTE_END}{_LAST_LINE}{end}"))
        self._saved_rounds, self._due = history.rounds, time.monotonic() + self._interval
