"""Turn a row count and a memory budget into partitions and a batch size."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from tileplan.cuts import Groups, even_cuts, fewest_pieces
from tileplan.errors import BudgetError, TilingError, require_divisor, require_int
from tileplan.factors import MAX_FACTORED, align_up, ceil_div, divisors_with_powers_of_two, even_sizes, shared_size

MAX_PARTITIONS = 1_000_000

# Short tasks suit progress bars, retries and work stealing, until there are so many that they slow the
# scheduler. A batch is at least half of what fits, so 8 full batches are at most 16 chosen ones.
_PARTITION_BATCHES = 8
_PLENTY_PARTITIONS = 10_000

# The rough cost of starting a task or a batch, as the bytes that could be processed in that time.
_TASK_OVERHEAD_BYTES = 1 << 20
_BATCH_OVERHEAD_BYTES = 1 << 17


# Scoring every length of an irregular table would take longer than the choice can save.
_SCORED_LENGTHS = 16


@dataclass(frozen=True)
class Tiling:
    """How a job goes through its rows."""

    partitions: tuple[range, ...]
    """One for each task. They cover the rows in order, and none is empty."""
    batch_rows: int
    """The most rows that a task takes at one time, halo aside. At least 1; it may exceed a partition."""
    peak_bytes: int
    """`fixed_bytes + row_bytes * min(batch_rows + halo, rows)`, which is within the budget."""


def plan(
    rows: int,
    *,
    row_bytes: int,
    budget: int,
    workers: int = 1,
    align: int = 1,
    halo: int = 0,
    fixed_bytes: int = 0,
    boundaries: Iterable[int] | None = None,
    whole: bool = False,
    max_rows: int | None = None,
) -> Tiling:
    """Cut `rows` into partitions that load `workers` evenly, and batches that fit `budget` bytes.

    Two workers get 500 of 1,000 rows each. At 8 bytes a row, 1,600 bytes hold 200, so each takes three
    batches, and 167 + 167 + 166 holds less than 200 + 200 + 100:

    >>> plan(1000, row_bytes=8, budget=1600, workers=2)
    Tiling(partitions=(range(0, 500), range(500, 1000)), batch_rows=167, peak_bytes=1336)

    Args:
        row_bytes: What a task holds for each row of its batch. May be 0.
        budget: The most bytes that one task may hold.
        workers: How many tasks run at once.
        align: Batch sizes, and cuts that are not on boundaries, are multiples of this. It gives way to
            a table or a `max_rows` that is shorter.
        halo: Rows held beside each batch, for windows.
        fixed_bytes: What a task holds whatever its batch size.
        boundaries: The rows where a cut is cheap, in any order; None means every aligned row. A group
            between two of them is cut only if it is too long for `whole` or `max_rows`, and then into
            the fewest pieces, since each cut decodes the start of the group again.
        whole: Each partition must itself fit the budget. `batch_rows` is then the longest of them.
        max_rows: A hard limit on the length of a partition. With one worker, the plan then has the
            fewest partitions that respect it and the boundaries.

    Raises:
        BudgetError: The least batch does not fit, or `whole` would need over a million partitions.
        TilingError: An argument is out of range, or `max_rows` would need over a million partitions.
    """
    rows = require_int("rows", rows)
    row_bytes = require_int("row_bytes", row_bytes)
    budget = require_int("budget", budget)
    workers = require_divisor("workers", workers, rows)
    align = require_divisor("align", align, rows)
    halo = require_int("halo", halo)
    fixed_bytes = require_int("fixed_bytes", fixed_bytes)
    limit = rows if max_rows is None else require_divisor("max_rows", max_rows, rows)
    cheap_cuts = None if boundaries is None else _sorted_boundaries(boundaries, rows)

    def peak_bytes(held_rows: int) -> int:
        return fixed_bytes + row_bytes * min(held_rows + halo, rows)

    align = 1 if limit < min(align, rows) else max(1, min(align, rows))
    if peak_bytes(align) > budget:
        least_rows = min(align, rows)
        raise BudgetError(
            f"a budget of {budget:,} bytes is too small: the least batch needs {peak_bytes(align):,} "
            f"({least_rows:,} rows and a halo of {min(halo, rows - least_rows):,} at {row_bytes:,} bytes "
            f"a row, and {fixed_bytes:,} fixed); raise the budget or hold fewer columns"
        )
    if rows == 0:
        return Tiling((), 1, fixed_bytes)

    all_fits = peak_bytes(rows) <= budget
    fit_rows = align_up(rows, align) if all_fits else (budget - fixed_bytes) // row_bytes - halo
    budget_binds = whole and fit_rows < min(limit, rows)
    if budget_binds:
        limit = fit_rows

    def check_count(count: int) -> None:
        if count <= MAX_PARTITIONS:
            return
        need = f"{rows:,} rows need at least {count:,} partitions, and a plan has at most {MAX_PARTITIONS:,}"
        if budget_binds:
            raise BudgetError(f"a budget of {budget:,} bytes holds {limit:,} rows, so {need}; raise the budget")
        raise TilingError(f"at {limit:,} rows each, {need}; allow longer partitions")

    wanted_rows = limit
    if workers > 1 or max_rows is None:
        short_rows = _PARTITION_BATCHES * (fit_rows // align * align)
        wanted_rows = min(limit, max(short_rows, align_up(ceil_div(rows, _PLENTY_PARTITIONS), align)))

    if cheap_cuts is None:
        count = fewest_pieces(0, rows, wanted_rows, align)
        check_count(count)
        cuts = even_cuts(0, rows, min(align_up(count, workers), MAX_PARTITIONS), wanted_rows, align, workers)
    else:
        groups = Groups(_cut_long_groups(cheap_cuts, limit, align, check_count), wanted_rows)
        check_count(groups.fewest_partitions)
        cuts = groups.balance(workers, halo + ceil_div(_TASK_OVERHEAD_BYTES, row_bytes or 1), MAX_PARTITIONS)

    lengths = (stop - start for start, stop in pairwise(cuts))
    if whole:
        batch_rows = max(lengths)
    else:
        overhead_rows = ceil_div(_BATCH_OVERHEAD_BYTES, row_bytes or 1)
        batch_rows = choose_batch_rows(lengths, fit_rows, align, halo, overhead_rows)
    return Tiling(tuple(map(range, cuts, cuts[1:])), batch_rows, peak_bytes(batch_rows))


def _sorted_boundaries(boundaries: Iterable[int], rows: int) -> list[int]:
    """Return the distinct boundaries in order, with both ends of the table."""
    if not isinstance(boundaries, Iterable):
        raise TilingError(f"boundaries must be row numbers or None, got {boundaries!r}")
    ordered = sorted({0, rows, *(require_int("a boundary", row) for row in boundaries)})
    if ordered[-1] > rows:
        raise TilingError(f"boundary {ordered[-1]:,} lies beyond the {rows:,} rows")
    return ordered


def _cut_long_groups(
    boundaries: list[int], limit: int, align: int, check_count: Callable[[int], None]
) -> list[int]:
    """Return `boundaries` with the fewest aligned cuts added that leave no group over `limit` rows."""
    long_groups = [(start, stop) for start, stop in pairwise(boundaries) if stop - start > limit]
    counts = [fewest_pieces(start, stop, limit, align) for start, stop in long_groups]
    # Every added cut ends a partition, so a hopeless plan is refused before its cuts are listed.
    check_count(sum(counts) - len(counts) + 1)
    cuts = boundaries.copy()
    for (start, stop), count in zip(long_groups, counts, strict=True):
        cuts += even_cuts(start, stop, count, limit, align)[1:-1]
    return sorted(cuts)


def choose_batch_rows(lengths: Iterable[int], fit_rows: int, align: int, halo: int, overhead_rows: int) -> int:
    """Return the best multiple of `align` that is at most `fit_rows`.

    It is at least half of `fit_rows`, unless a smaller one holds any partition. Each batch is charged as
    if full, which counts against ragged tails, and for its halo and `overhead_rows` as well. With room
    for 300, an overhead of 10 and a partition of 1,000, batches of 300 cost 4 * 310, of 200 cost
    5 * 210, and of 250 cost 4 * 260, which wins.
    """
    tally = Counter(lengths)
    longest = max(tally)
    if align_up(longest, align) <= fit_rows:
        return align_up(longest, align)

    length_units, fit_units = ceil_div(longest, align), fit_rows // align
    candidates = {fit_units, shared_size(length_units, fit_units)}
    if length_units <= MAX_FACTORED:
        candidates.update(divisors_with_powers_of_two(length_units))
    if not halo:
        candidates.update(even_sizes(fit_units)[-1:])
    sizes = [units * align for units in candidates if fit_rows <= 2 * units * align <= 2 * fit_rows]
    commonest = tally.most_common(_SCORED_LENGTHS)

    def cost(size: int) -> int:
        batches = sum(ceil_div(length, size) * repeats for length, repeats in commonest)
        return batches * (size + halo + overhead_rows)

    return min(sorted(sizes, reverse=True), key=cost)
