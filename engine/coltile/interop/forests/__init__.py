"""Read each trainer's saved model as a forest over codes, without the trainer's library."""

from coltile.errors import DataError
from coltile.interop.forests import catboost, lightgbm, xgboost
from coltile.trees.building import Inexpressible
from coltile.trees.forest import Forest
from coltile.types.bins import Bins

_READERS = {"catboost": catboost.read, "lightgbm": lightgbm.read, "xgboost": xgboost.read}


def read_forest(trainer: str, text: str, bins: Bins) -> Forest | None:
    """The forest of a model that was trained on codes, or None if only its trainer can score it."""
    try:
        return _READERS[trainer](text, bins)
    except Inexpressible:
        return None
    except (LookupError, TypeError, ValueError) as error:
        raise DataError(f"cannot read the trees of this {trainer} model: {error!r}") from error
