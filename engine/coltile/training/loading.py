"""Open a model file of any trainer, without importing the trainer."""

import os
from functools import cached_property
from importlib import import_module
from typing import Any

from coltile.training.model import BaseModel, Score


class Model(BaseModel):
    """A model of any trainer, from `load_model`. The trainer is imported only for what the forest cannot do."""

    @cached_property
    def _own(self) -> Any:
        return import_module(f"coltile.interop.{self._trained.format}").Model(self._trained)

    @property
    def booster(self) -> Any:
        """The trainer's own model, with thresholds in raw units. Changing it does not change this Model."""
        return self._own.booster

    @property
    def feature_names(self) -> dict[str, str]:
        """For each feature's column, its name in the booster."""
        return dict(self._own.feature_names)

    def booster_input(self, frame: Any) -> Any:
        """The features of a raw table, as the pandas frame on which `booster` gives what `predict` does."""
        return self._own.booster_input(frame)

    def _scorer(self, margin: bool, threads: int) -> Score:
        score: Score = self._own._scorer(margin, threads)
        return score

    def _explainer(self, threads: int) -> Score:
        explain: Score = self._own._explainer(threads)
        return explain


def load_model(path: str | os.PathLike[str]) -> Model:
    """The model that `Model.save` wrote, whichever its trainer. Neither Dask nor the trainer is imported."""
    return Model.load(path)
