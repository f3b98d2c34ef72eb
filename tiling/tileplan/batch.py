"""Choose the batch size for partitions of known lengths."""

from collections import Counter
from collections.abc import Iterable

from tileplan.factors import MAX_FACTORED, divisors_with_powers_of_two, even_sizes, shared_size
from tileplan.rounding import align_up, ceil_div

# Scoring every length of an irregular table would take longer than the choice can save.
_SCORED_LENGTHS = 16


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
