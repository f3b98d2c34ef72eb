"""Read each trainer's saved model as a forest over codes, without the trainer's library.

The trainers' own readers trust a model's sizes and indices, and a wrong one can end the process. So these readers
check all that those rely on, also in a model that only its trainer can score.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from coltile.errors import ColtileError, DataError
from coltile.models.file import Trained
from coltile.models.forest import Forest
from coltile.models.forest.building import Inexpressible
from coltile.models.formats import catboost, lightgbm, xgboost
from coltile.models.formats.lightgbm import Text

_READERS = {"catboost": catboost.read, "lightgbm": lightgbm.read, "xgboost": xgboost.read}
_GAINS = {"lightgbm": lightgbm.gains, "xgboost": xgboost.gains}


def read_gains(trained: Trained) -> NDArray[np.float64] | None:
    """For each feature, by how much its splits have lowered the loss. None for CatBoost, which does not keep it."""
    with reading_trees(trained.trainer):
        return _GAINS[trained.format](trained.text, len(trained.bins)) if trained.format in _GAINS else None


def read_forest(trained: Trained) -> Forest | None:
    """None if only the trainer can score the model."""
    with reading_trees(trained.trainer):
        try:
            return _READERS[trained.format](trained.text, trained.bins, trained.possible_outputs)
        except Inexpressible:
            return None


@contextmanager
def reading_trees(trainer: str, action: str = "read") -> Iterator[None]:
    """A damaged model can make a reader, ours or the trainer's, raise nearly anything."""
    try:
        yield
    except (ColtileError, ImportError, MemoryError, OSError, Warning):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\nStack trace:")[0]
        raise DataError(f"cannot {action} the trees of this {trainer} model: {cause[:500]}") from error


def objective_name(trained: Trained) -> str:
    """As its trainer spells it."""
    if trained.format == "lightgbm":
        return Text.of(trained.text).header.get("objective", "custom").split()[0]
    document = json.loads(trained.text)
    if trained.format == "xgboost":
        return str(document["learner"]["objective"]["name"])
    return str(document["model_info"].get("params", {}).get("loss_function", {}).get("type", "custom"))
