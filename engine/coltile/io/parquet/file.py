"""What a task must know of one Parquet file."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

from coltile.io.filesystem.files import SourceFile
from coltile.io.filesystem.ranges import Ranges
from coltile.io.parquet.hints import Keys
from coltile.io.parquet.places import Leaves, Places, all_chunks, only_leaves

if TYPE_CHECKING:
    from coltile.io.parquet.outline import Outline


@dataclass(frozen=True)
class ParquetFile:
    """Tasks get this in place of the bulky footer."""

    source: SourceFile
    group_rows: tuple[int, ...]
    keys: Keys
    """The columns that the file does not store, with the one value of each, as of a hive key, or with a range."""
    footer: range
    """Where it lies in the file."""
    leaves: Leaves
    places: Places | None = None
    """Of a wide file."""
    outline: "Outline | None" = None
    """Of a file with `places`, for the columns that pyarrow decodes."""

    def only(self, names: tuple[str, ...], span: range, decodes: bool) -> "ParquetFile":
        """What a task must know to read some rows of some columns. `decodes` is whether pyarrow takes any."""
        places = outline = None
        if self.places is not None and (groups := self.groups_in(span)):
            reach = range(groups[0], groups[-1] + 1)
            places = self.places.only(names, reach)
            outline = self.outline.only(names, reach) if self.outline and decodes else None
        leaves = only_leaves(self.leaves, names)
        return ParquetFile(self.source, self.group_rows, self.keys, self.footer, leaves, places, outline)

    def places_of(self, names: Collection[str], groups: range, ranges: Ranges) -> Places:
        """From the open file, unless they have been noted."""
        if noted := self.places and self.places.only(names, groups):
            return noted
        chunks = all_chunks(ranges, self.footer, self.group_rows, self.leaves.total)
        return Places.of(chunks, self.leaves, names, groups)

    @cached_property
    def group_starts(self) -> list[int]:
        return list(accumulate(self.group_rows, initial=0))

    def groups_in(self, span: range) -> list[int]:
        """The row groups that have some of the file's rows in `span`."""
        groups = range(bisect_right(self.group_starts, span.start) - 1, bisect_left(self.group_starts, span.stop))
        return [group for group in groups if span and self.group_rows[group]]
