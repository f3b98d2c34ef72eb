"""How much text a batch may hold, from the sizes of the pieces that its rows come from."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

_FEW_ROWS = 1024


class TextSize(NamedTuple):
    total_bytes: int = 0
    widest_bytes: int = 0
    """For a row, in the piece where that is the most."""
    widest_long_bytes: int = 0
    """The same among the pieces of more than a few rows."""
    short_bytes: int = 0
    """All of the other pieces."""
    rows: int = 0

    @classmethod
    def of(cls, size: int, rows: int) -> "TextSize":
        """Of one row group, part or partition."""
        width = size // max(rows, 1) + 1
        return cls(size, width, 0, size, rows) if rows < _FEW_ROWS else cls(size, width, width, 0, rows)

    def joined(self, other: "TextSize") -> "TextSize":
        return TextSize(
            self.total_bytes + other.total_bytes,
            max(self.widest_bytes, other.widest_bytes),
            max(self.widest_long_bytes, other.widest_long_bytes),
            self.short_bytes + other.short_bytes,
            self.rows + other.rows,
        )

    @property
    def row_bytes(self) -> int:
        """What to plan for a row. A long string in a short piece does not make all batches long."""
        spread_bytes = self.short_bytes // max(min(self.rows, _FEW_ROWS), 1)
        return min(self.widest_bytes, self.widest_long_bytes + spread_bytes + 1)


def planned_text_bytes(pieces: Iterable[tuple[int, Mapping[str, int]]]) -> dict[str, int]:
    """Each column's `row_bytes`, from the rows of some pieces and the bytes in a row of their columns."""
    sizes: dict[str, TextSize] = {}
    for rows, widths in pieces:
        for name, width in widths.items():
            sizes[name] = sizes.get(name, TextSize()).joined(TextSize.of(rows * width, rows))
    return {name: size.row_bytes for name, size in sizes.items()}
