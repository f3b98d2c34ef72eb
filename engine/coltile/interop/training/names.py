"""Spell column names so that a trainer accepts them."""

import re
from collections.abc import Iterable

_EMPTY = "%FF"
"""Not UTF-8, so no other name is spelled this way."""


def trainer_names(names: Iterable[str], rejected: str) -> dict[str, str]:
    """Each name with control characters and the matches of a pattern percent-encoded.

    A percent sign is encoded only where it could be taken for an escape, so `urllib.parse.unquote` gives back
    any name but the empty one, and different names stay different.
    """
    pattern = re.compile(rf"{rejected}|[\x00-\x1f\x7f]|%(?=[0-9A-Fa-f]{{2}})")
    return {name: pattern.sub(_escape, name) or _EMPTY for name in names}


def _escape(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match.group().encode())
