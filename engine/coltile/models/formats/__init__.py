"""Read each trainer's saved model as a forest over codes, without the trainer's library.

The trainers' own readers trust a model's sizes and indices, and a wrong one can end the process. So these readers
check all that those rely on, also in a model that only its trainer can score.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from coltile.errors import ColtileError, DataError
from coltile.models.file import Trained
from coltile.models.forest import Forest
from coltile.models.forest.building import Inexpressible
from coltile.models.formats import catboost, lightgbm, xgboost

_FORMATS = {"catboost": catboost, "lightgbm": lightgbm, "xgboost": xgboost}
"""Each has `read`, `objective` and `rounds`."""
_GAINS = {"lightgbm": lightgbm.gains, "xgboost": xgboost.gains}


def read_gains(trained: Trained) -> NDArray[np.float64] | None:
    """For each feature, by how much its splits have lowered the loss. None for CatBoost, which does not keep it."""
    with reading_trees(trained.trainer):
        return _GAINS[trained.format](trained.text, len(trained.bins)) if trained.format in _GAINS else None


def read_forest(trained: Trained) -> Forest | None:
    """None if only the trainer can score the model."""
    with reading_trees(trained.trainer):
        try:
            forest: Forest = _FORMATS[trained.format].read(trained.text, trained.bins, trained.possible_outputs)
        except Inexpressible:
            return None
    return forest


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
    return str(_FORMATS[trained.format].objective(trained.text))


def count_rounds(trained: Trained) -> int:
    """Those that the model has, which are fewer than were asked for if no leaf could be split."""
    return int(_FORMATS[trained.format].rounds(trained.text))
