"""Messages whose remedies are data, so that Python and the command line can each put them into words."""

from typing import Any, NamedTuple, Self


class Remedy(NamedTuple):
    """An option to change, and the value to give it if one is known."""

    option: str
    value: Any = None
    wording: str | None = None
    """How Python says it, where that is not as a keyword argument."""

    def __str__(self) -> str:
        if self.wording is not None:
            return self.wording
        return f"{self.option}=" if self.value is None else f"{self.option}={self.value!r}"


class Message(str):
    """Text in Python's words, for an error or a warning, that remembers the pieces that it was made of."""

    pieces: tuple[str | Remedy, ...]

    def __new__(cls, *pieces: str | Remedy) -> Self:
        message = super().__new__(cls, "".join(map(str, pieces)))
        message.pieces = tuple(flat for piece in pieces for flat in pieces_of(piece))
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, self.pieces


def pieces_of(text: str | Remedy) -> tuple[str | Remedy, ...]:
    return text.pieces if isinstance(text, Message) else (text,)


def argument(option: str) -> Remedy:
    """An option by its bare name."""
    return Remedy(option, wording=option)


def must_be(option: str, wanted: str, given: object) -> Message:
    return Message(argument(option), f" must be {wanted}, not {given!r}")


LEAVE_OUT = Remedy("drop", wording="select()")
"""The way to leave a column out."""
