"""Cut a range of rows into near-equal pieces at multiples of an alignment.

Both functions need `limit >= align`. A list of cuts includes both ends of the range.
"""

from itertools import accumulate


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
