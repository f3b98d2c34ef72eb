"""Refuse trainer parameters that would undo the bins or do nothing, and spell out those that name features."""

import difflib
import inspect
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from coltile.errors import ArgumentError
from coltile.models.formats import trainer_names
from coltile.training.task import Objective
from coltile.types.bins import Bins

_CHANGE_NO_MODEL = ("num_threads", "verbosity")


@dataclass(frozen=True)
class Reserved:
    """A parameter that is not the user's to choose freely."""

    names: str
    """One or more, with spaces between them."""
    reason: str
    allowed: tuple[Any, ...] = ()
    unless: bool = False
    """Whether this training is one in which the parameter does its job."""


def only_for(names: str, users: str, in_use: Collection[str], *allowed: Any) -> Reserved:
    """Parameters that only some objectives, metrics or ways of boosting read."""
    return Reserved(
        names,
        f"it has no effect without {' or '.join(users.split())}, so choose that or leave it out",
        allowed,
        unless=any(user in in_use for user in users.split()),
    )


def checked(
    params: Mapping[str, Any], reserved: Iterable[Reserved], main_names: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """A copy of the parameters without those that are None, which the trainers take for unset.

    `main_names` has the parameter that each alias stands for.
    """
    if not isinstance(params, Mapping):
        raise ArgumentError(f"params must be a dict, not {type(params).__name__}")
    given = {name: value for name, value in params.items() if value is not None}
    rules = [rule for rule in reserved if not rule.unless]
    first_names: dict[str, str] = {}
    for name, value in given.items():
        main = (main_names or {}).get(name, name)
        for rule in rules:
            if main in rule.names.split() and not any(_same(value, each) for each in rule.allowed):
                # A Dataset shows itself as a table.
                shown = name if "\n" in repr(value) else f"{name}={value!r}"
                raise ArgumentError(f"{shown} cannot be used: {rule.reason}")
        first = first_names.setdefault(main, name)
        if first != name and main not in _CHANGE_NO_MODEL and not _same(value, given[first]):
            raise ArgumentError(f"{first}={given[first]!r} and {name}={value!r} set one parameter: pass only one")
    return given


def _same(first: Any, second: Any) -> bool:
    """The trainers read parameters as text, so "false" and False are one value, as are "1" and 1.0."""
    if str(first).lower() == str(second).lower():
        return True
    with suppress(TypeError, ValueError):
        return float(first) == float(second)
    return False


def refuse_unknown(
    given: Iterable[str], known: Collection[str], what: str, reserved: Iterable[Reserved] = ()
) -> None:
    """A trainer only warns of a name that it lacks, and then trains another model than the one that was meant."""
    for name in given:
        if name not in known:
            usable = set(known).difference(*(rule.names.split() for rule in reserved))
            close = difflib.get_close_matches(str(name), sorted(usable), 1)
            raise ArgumentError(
                f"{name!r} is no {what}: " + (f"did you mean {close[0]!r}?" if close else "remove it")
            )


def check_arguments(
    given: Mapping[str, Any],
    function: Callable[..., Any],
    own: Callable[..., Any],
    reserved: Iterable[Reserved] = (),
) -> None:
    """Of keyword arguments that `own` is to pass on to a trainer's `function`."""
    checked(given, reserved)
    known = {*inspect.signature(function).parameters, *inspect.signature(own).parameters}
    refuse_unknown(
        given, known, f"argument of {function.__module__.partition('.')[0]}.{function.__name__}", reserved
    )


class FeatureOptions:
    """Turns options that name features into the positions that every trainer takes."""

    def __init__(self, bins: Bins, format: str) -> None:
        self._bins = bins
        spelled = trainer_names(bins, format).values()
        # A feature also goes by its name in the booster, unless that is another's column.
        self._places = {name: place for names in (spelled, bins) for place, name in enumerate(names)}

    def place(self, option: str, feature: Any) -> int:
        """The position of a feature that is given by name or by position."""
        if isinstance(feature, str):
            refuse_unknown([feature], self._places, f"feature of the model, but {option} names it")
            return self._places[feature]
        if feature not in range(len(self._bins)):
            raise ArgumentError(f"{option} names feature {feature!r}, but there are {len(self._bins)}")
        return int(feature)

    def for_each(self, option: str, given: Any, default: Any) -> Any:
        """A tuple with a value for each feature, from a dict by name or from a list. Text is left as it is."""
        if isinstance(given, str):
            return given
        if not isinstance(given, Mapping):
            if len(given) > len(self._bins):
                raise ArgumentError(f"{option} has {len(given)} values for {len(self._bins)} features")
            given = dict(enumerate(given))
        values = {self.place(option, feature): value for feature, value in given.items()}
        return tuple(values.get(place, default) for place in range(len(self._bins)))

    def monotone(self, option: str, given: Any, objective: Objective) -> tuple[int, ...]:
        """Like `for_each`, for directions of -1, 0 and 1."""
        directions = self.for_each(option, _directions(option, given) if isinstance(given, str) else given, 0)
        if any(directions) and objective.breaks_constraints:
            raise ArgumentError(
                f"{option} cannot hold with objective={objective.name!r}, {objective.breaks_constraints}: "
                "choose another objective, or leave the constraints out"
            )
        for (name, feature), direction in zip(self._bins.items(), directions, strict=True):
            if direction not in (-1, 0, 1):
                raise ArgumentError(f"{option} for {name!r} must be -1, 0 or 1, not {direction!r}")
            if direction and feature.nominal:
                raise ArgumentError(f"{option} cannot hold for {name!r}, whose categories have no order")
        return tuple(map(int, directions))

    def sets(self, option: str, given: Any) -> list[list[int]]:
        """Lists of features as lists of positions."""
        if isinstance(given, str):
            with suppress(ValueError):
                # LightGBM's text has no outer brackets.
                given = json.loads(given if given.replace(" ", "").startswith(("[[", "[]")) else f"[{given}]")
        if any(isinstance(each, str) or not isinstance(each, Iterable) for each in given):
            raise ArgumentError(f"{option} must be a list of lists of features, not {given!r}")
        return [[self.place(option, feature) for feature in each] for each in given]


def _directions(option: str, text: str) -> list[int] | dict[int | str, int]:
    """From a trainer's text: "(1,0,-1)", or CatBoost's "0:1,temp:-1"."""
    items = [item.rpartition(":") for item in text.strip("()[] ").split(",") if item.strip()]
    try:
        if ":" not in text:
            return [int(direction) for _, _, direction in items]
        return {int(name) if name.strip().isdigit() else name.strip(): int(each) for name, _, each in items}
    except ValueError as error:
        raise ArgumentError(f"{option} must be a dict of directions by feature, not {text!r}") from error
