"""Cut rows into partitions: evenly at multiples of an alignment, or between groups so as to load workers evenly.

A `limit` is at least its `align`, and a list of cuts includes both ends of the range.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from heapq import heapreplace
from itertools import accumulate, pairwise

from tileplan.factors import align_up

# The search is bounded by counts, never by the clock, so that a plan is the same on every machine.
_MAX_TRIED_PARTITIONS = 100_000
_MAX_BACKTRACK_STEPS = 5_000


def fewest_pieces(start: int, stop: int, limit: int, align: int) -> int:
    """Return the least number of pieces of at most `limit` rows.

    The first and last pieces have a free end, so they may be longer than the aligned ones between.
    """
    if stop - start <= limit:
        return 1
    first_cut = (start + limit) // align * align
    middle_rows, step = max(0, stop - limit - first_cut), limit // align * align
    return 2 + (middle_rows + step - 1) // step


def even_cuts(start: int, stop: int, pieces: int, limit: int, align: int, workers: int = 1) -> list[int]:
    """Return the cuts of `pieces` pieces, or of as many as the alignment allows.

    `pieces` is at least `fewest_pieces`. Longer pieces come first and the unaligned tail joins the last,
    so a multiple of `workers` pieces loads the workers as evenly as any aligned cuts can.
    Rows 0 to 45 hold 11 units of 4, which three pieces share as 4, 4 and 3 with the odd row:

    >>> even_cuts(0, 45, pieces=3, limit=45, align=4)
    [0, 16, 32, 45]
    """
    if pieces == 1:
        return [start, stop]
    origin = start // align * align
    if fewest_pieces(origin, stop, limit, align) > pieces:
        # So few pieces are enough only if the first takes all that its unaligned start allows.
        return [start, *even_cuts((start + limit) // align * align, stop, pieces - 1, limit, align)]
    units = (stop - origin) // align
    if pieces > units:
        return [start, *range(origin + align, stop, align), stop]
    size, longer = divmod(units, pieces)
    if longer % workers and stop % align:
        # The last piece would go to a worker that already has a unit extra, so it passes one forward.
        longer += 1
    lengths = [(size + 1) * align] * longer + [size * align] * (pieces - longer)
    cuts = list(accumulate(lengths, initial=origin))
    cuts[0], cuts[-1] = start, stop
    return cuts


class Groups:
    """The groups between increasing `boundaries`, of which the first is 0 and the last the row count.

    A partition has at most `limit` rows, or is a single group. A list of cuts includes both ends.
    """

    def __init__(self, boundaries: list[int], limit: int) -> None:
        self._boundaries = boundaries
        self._limit = limit
        # From boundary number _earliest[n] on, and from none before it, n partitions reach the end.
        self._earliest = [len(boundaries) - 1]
        while stop := self._earliest[-1]:
            self._earliest.append(min(stop - 1, bisect_left(boundaries, boundaries[stop] - limit)))

    @property
    def fewest_partitions(self) -> int:
        return len(self._earliest) - 1

    def balance(self, workers: int, overhead_rows: int, max_partitions: int) -> list[int]:
        """Return cuts that keep the slowest worker within 5% of the mean, or else the quickest found.

        A task costs `overhead_rows` beside its own rows. Exact balancing is NP-hard, so this tries
        even shares in more and more partitions and, if the fewest will not do, a bounded backtracking.
        """
        if workers == 1:
            return self._share(self.fewest_partitions, round_up=False)
        fair_rows = balanced_rows(self._boundaries[-1], workers)

        def score(cuts: list[int]) -> tuple[bool, int, list[int]]:
            lengths = [stop - start for start, stop in pairwise(cuts)]
            slowest = slowest_rows(lengths, workers)
            return slowest > fair_rows, slowest * workers + overhead_rows * len(lengths), cuts

        scored = []
        for attempt, count in enumerate(self._counts(workers, max_partitions)):
            for round_up in (True, False):
                scored.append(score(self._share(count, round_up=round_up)))
                unbalanced, _, cuts = min(scored)
                if not unbalanced or count == len(self._boundaries) - 1:
                    break
            if not unbalanced:
                if attempt == 0:
                    return cuts
                break
        if found := self._backtrack(workers, fair_rows):
            scored.append(score(found))
        return min(scored)[-1]

    def _counts(self, workers: int, max_partitions: int) -> Iterator[int]:
        """Yield growing partition counts: multiples of `workers`, then one for each group."""
        most = min(len(self._boundaries) - 1, max_partitions)
        count = tried = 0
        while count < most and tried < _MAX_TRIED_PARTITIONS:
            count = min(most, align_up(max(self.fewest_partitions, count * 5 // 4 + 1), workers))
            tried += 2 * count
            yield count

    def _reach(self, start: int, rows: int) -> int:
        """Return the number of the last boundary within `rows` of boundary number `start`."""
        return bisect_right(self._boundaries, self._boundaries[start] + rows, start) - 1

    def _share(self, count: int, *, round_up: bool) -> list[int]:
        """Return `count` partitions, each ending near an equal share of the rows that are left.

        Rounding up puts the longer partitions first, which is best when the groups are of one size.
        """
        boundaries, earliest = self._boundaries, self._earliest
        last = len(boundaries) - 1
        if count == last:
            return boundaries
        cuts, start = [0], 0
        for later in reversed(range(count)):
            target = cuts[-1] + (boundaries[-1] - cuts[-1] + later) // (later + 1)
            stop = bisect_left(boundaries, target, start)
            if not round_up and target - boundaries[stop - 1] < boundaries[stop] - target:
                stop -= 1
            stop = min(stop, last - later, self._reach(start, self._limit))
            start = max(stop, start + 1, earliest[later] if later < len(earliest) else 0)
            cuts.append(boundaries[start])
        return cuts

    def _backtrack(self, workers: int, fair_rows: int) -> list[int] | None:
        """Search depth first, longest partition first, for cuts that give no worker over `fair_rows`."""
        boundaries = self._boundaries
        if max(workers, self.fewest_partitions) > _MAX_BACKTRACK_STEPS:
            return None
        if any(stop - start > fair_rows for start, stop in pairwise(boundaries)):
            return None

        def stops(start: int, load: int) -> Iterator[int]:
            longest = max(start + 1, self._reach(start, self._limit))
            return iter(range(min(longest, self._reach(start, fair_rows - load)), start, -1))

        # Each level: where a partition starts, the workers' sorted loads by then, and its untried stops.
        path = [(0, [0] * workers, stops(0, 0))]
        steps = 0
        while path and steps < _MAX_BACKTRACK_STEPS:
            steps += 1
            start, loads, untried = path[-1]
            stop = next(untried, None)
            if stop is None:
                path.pop()
            elif stop < len(boundaries) - 1:
                loads = sorted([*loads[1:], loads[0] + boundaries[stop] - boundaries[start]])
                path.append((stop, loads, stops(stop, loads[0])))
            else:
                cuts = [boundaries[level[0]] for level in path] + boundaries[-1:]
                if slowest_rows([b - a for a, b in pairwise(cuts)], workers) <= fair_rows:
                    return cuts
                steps += len(cuts) // 16
        return None


def slowest_rows(lengths: Sequence[int], workers: int) -> int:
    """Return the rows of the busiest worker when each partition goes to the first one free.

    Dask promises no order, so this is the worse of row order and largest first. On two workers,
    lengths 1, 1, 2 end as 1 + 2 beside 1 in row order, and as 2 beside 1 + 1 largest first.

    >>> slowest_rows([1, 1, 2], workers=2)
    3
    """
    slowest = 0
    for order in (lengths, sorted(lengths, reverse=True)):
        loads = [0] * min(workers, len(lengths))
        for length in order:
            heapreplace(loads, loads[0] + length)
        slowest = max(slowest, *loads)
    return slowest


def balanced_rows(rows: int, workers: int) -> int:
    """Return the most rows that a worker may get while staying within 5% of the mean."""
    return rows * 105 // (workers * 100)
