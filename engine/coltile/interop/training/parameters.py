"""Refuse trainer parameters that would undo the bins."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from coltile.errors import ArgumentError


@dataclass(frozen=True)
class Reserved:
    """A parameter that is not the user's to choose freely."""

    names: str
    """Its name and its aliases, with spaces between them."""
    reason: str
    allowed: tuple[Any, ...] = ()


def checked(params: Mapping[str, Any], reserved: Iterable[Reserved]) -> dict[str, Any]:
    """A copy of the parameters without those that are None, which both trainers take for unset."""
    if not isinstance(params, Mapping):
        raise ArgumentError(f"params must be a dict, not {type(params).__name__}")
    given = {name: value for name, value in params.items() if value is not None}
    for rule in reserved:
        # Both trainers read parameters as text, so "false" and False are one value.
        allowed = [str(value).lower() for value in rule.allowed]
        for name in rule.names.split():
            if name in given and str(given[name]).lower() not in allowed:
                raise ArgumentError(f"{name}={given[name]!r} cannot be used: {rule.reason}")
    return given
