"""Read each trainer's saved model as a forest over codes, without the trainer's library.

The trainers' own readers trust a model's sizes and indices, and a wrong one can end the process. So these readers
check all that those rely on, also in a model that only its trainer can score.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import quote, unquote

import numpy as np
from numpy.typing import NDArray

from coltile.errors import ArgumentError, ColtileError, ColumnTypeError, DataError
from coltile.models.file import Trained
from coltile.models.forest import Forest
from coltile.models.forest.building import Inexpressible
from coltile.models.formats import catboost, lightgbm, xgboost
from coltile.types.bins import Bins, recipes_of

_FORMATS = {"catboost": catboost, "lightgbm": lightgbm, "xgboost": xgboost}
"""Each has `read`, `objective`, `rounds` and `with_splits`."""
_GAINS = {"lightgbm": lightgbm.gains, "xgboost": xgboost.gains}

_REJECTED = {
    "catboost": r"(?!)",
    # Its models are text, in which these are separators.
    "lightgbm": r'[ ",:=\[\]{}]',
    # It refuses the first three, and its JSON writer leaves a backslash before "u" unescaped.
    "xgboost": r"[\[\]<]|\\(?=u)",
}
"""For each format of model, the pattern of what a feature's name cannot have."""
_EMPTY = "%FF"
"""Not UTF-8, so no other name is spelled this way."""
_OFFSET = "%FEoffset%FE"
"""Nor is this. Feature names are all that a booster keeps of its container, so the last one names the offsets."""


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


def with_moved_splits(trained: Trained, bins: Bins) -> str:
    """The model's text, for the codes of bins that have all its edges and may have more."""
    moves = {
        place: [0, *(np.searchsorted(new.points, old.points) + 1).tolist(), len(new.points) + 1]
        for place, (old, new) in enumerate(zip(trained.bins.values(), bins.values(), strict=True))
        if not old.categorical and old != new
    }

    def moved(place: int, bins_left: float) -> int | None:
        table = moves.get(place)
        return table[int(min(bins_left, len(table) - 1))] if table and bins_left > 0 else None

    return str(_FORMATS[trained.format].with_splits(trained.text, bins, moved)) if moves else trained.text


def trainer_names(names: Iterable[str], format: str) -> dict[str, str]:
    """Each name with control characters and those that the format rejects percent-encoded.

    A percent sign is encoded only where it could be taken for an escape, so `urllib.parse.unquote` gives back
    any name but the empty one, and different names stay different.
    """
    pattern = re.compile(rf"{_REJECTED[format]}|[\x00-\x1f\x7f]|%(?=[0-9A-Fa-f]{{2}})")
    return {name: pattern.sub(_escape, name) or _EMPTY for name in names}


def with_offsets(spelled: Sequence[str], offsets: Sequence[str]) -> list[str]:
    """The feature names of a container that a user may train on."""
    return [*spelled[:-1], _OFFSET.join([spelled[-1], *(quote(name, safe="") for name in offsets)])]


def offsets_in(spelled: Sequence[str]) -> tuple[str, ...]:
    return tuple(unquote(offset) for name in spelled for offset in name.split(_OFFSET)[1:])


def without_offsets(text: str) -> str:
    """A feature's name, or a whole saved model, as it would be from a container without offsets."""
    return re.sub(rf"{_OFFSET}[\w.~%-]*", "", text)


def booster_bins(spelled: Sequence[str], bins: Bins, format: str) -> Bins:
    """The bins of a booster's features, in its order."""
    if not isinstance(bins, Bins):
        raise ColumnTypeError(f"from_booster() takes the Bins of the booster's features, not {type(bins).__name__}")
    spelled = list(map(without_offsets, spelled))
    columns = {spelling: name for name, spelling in trainer_names(bins, format).items()}
    if not spelled or (strays := [name for name in spelled if name not in columns]):
        cause = f"there are no bins for its feature {strays[0]!r}" if spelled else "its features have no names"
        raise not_on_codes(cause)
    return Bins({columns[name]: bins[columns[name]] for name in spelled}, recipes_of(bins))


def not_on_codes(cause: str) -> ArgumentError:
    return ArgumentError(f"this booster was not trained on a container of these bins' codes: {cause}")


def _escape(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match.group().encode())
