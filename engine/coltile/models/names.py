"""Spell column names so that a trainer accepts them."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote, unquote

from coltile.errors import ArgumentError, ColumnTypeError
from coltile.types.bins import Bins, recipes_of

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
