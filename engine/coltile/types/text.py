"""Single lines of text. It imports nothing, so the command line can use it before NumPy is loaded."""

from collections.abc import Sequence


def escaped(value: object) -> str:
    """Text with its control characters spelled out, so that they cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def printable(value: object, length: int = 60) -> str:
    """One short line of `escaped` text."""
    text = escaped(str(value)[: length + 1])
    return text if len(text) <= length else text[: length - 1] + "…"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(map(repr, names[:most])) + (", …" if len(names) > most else "")
