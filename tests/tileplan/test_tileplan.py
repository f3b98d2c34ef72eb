"""The planner: worked examples, and laws checked against plain references that share no code with it."""

import doctest
import importlib
import pickle
import pkgutil
import random
from dataclasses import FrozenInstanceError
from itertools import accumulate, combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tileplan
from tileplan import (
    BudgetError,
    Tiling,
    TilingError,
    align_up,
    ceil_div,
    divisors,
    divisors_with_powers_of_two,
    even_sizes,
    input_rows,
    plan,
    shared_size,
)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
ROOMY = {"row_bytes": 1, "budget": 10**9}


def lengths_of(tiling):
    return [len(partition) for partition in tiling.partitions]


def slowest(lengths, workers):
    """The busiest worker's rows, in row order or largest first, whichever is worse."""
    worst = 0
    for order in (lengths, sorted(lengths, reverse=True)):
        loads = [0] * workers
        for length in order:
            loads[loads.index(min(loads))] += length
        worst = max(worst, *loads)
    return worst


def is_balanced(lengths, workers):
    return 100 * workers * slowest(lengths, workers) <= 105 * sum(lengths)


def fewest_by_walking(start, stop, limit, allowed):
    count = 1
    while stop - start > limit:
        start = next(row for row in range(start + limit, start, -1) if allowed(row))
        count += 1
    return count


def checked_plan(rows, **options):
    """Plan, and assert everything that every tiling promises."""
    tiling = plan(rows, **options)
    row_bytes, budget = options["row_bytes"], options["budget"]
    halo, fixed_bytes = options.get("halo", 0), options.get("fixed_bytes", 0)
    boundaries, max_rows = options.get("boundaries"), options.get("max_rows") or rows
    align = options.get("align", 1)

    def peak(held_rows):
        return fixed_bytes + row_bytes * min(held_rows + halo, rows)

    cuts = [0, *(partition.stop for partition in tiling.partitions)]
    assert tiling.partitions == tuple(range(start, stop) for start, stop in pairwise(cuts))
    assert cuts[-1] == rows
    assert all(0 < length <= max_rows for length in lengths_of(tiling))
    assert tiling.batch_rows >= 1
    assert tiling.peak_bytes == peak(tiling.batch_rows) <= budget
    if rows == 0:
        return tiling

    longest = max(lengths_of(tiling))
    if options.get("whole"):
        assert tiling.batch_rows == longest
    else:
        assert tiling.batch_rows % align == 0 or min(rows, max_rows) < align
        assert tiling.batch_rows >= longest or peak(2 * tiling.batch_rows + 1) > budget

    cheap = {0, rows, *(boundaries or ())}
    for cut in set(cuts) - cheap:
        assert cut % align == 0 or max_rows < align
        if boundaries is not None:
            group_rows = min(row for row in cheap if row > cut) - max(row for row in cheap if row < cut)
            assert group_rows > max_rows or (options.get("whole") and peak(group_rows) > budget)
    return tiling


@pytest.mark.parametrize("module", [found.name for found in pkgutil.iter_modules(tileplan.__path__)])
def test_docstring_examples(module):
    assert doctest.testmod(importlib.import_module(f"tileplan.{module}")).failed == 0


@pytest.mark.parametrize(
    ("a", "b", "quotient", "aligned"),
    [(0, 4, 0, 0), (1, 4, 1, 4), (8, 4, 2, 8), (9, 4, 3, 12), (10**18 + 1, 10, 10**17 + 1, 10**18 + 10)],
)
def test_rounding(a, b, quotient, aligned):
    assert (ceil_div(a, b), align_up(a, b)) == (quotient, aligned)


@pytest.mark.parametrize(
    ("candidates", "length", "expected"),
    [
        (divisors, 1, [1]),
        (divisors, 36, [1, 2, 3, 4, 6, 9, 12, 18, 36]),
        (divisors, 41 * 41, [1, 41, 1681]),
        (divisors, 10**12 + 39, [1, 10**12 + 39]),
        (divisors, 2**61 - 1, [1, 2**61 - 1]),
        (divisors, 998_244_353 * 1_000_000_007, [1, 998_244_353, 1_000_000_007, 998_244_359_987_710_471]),
        # A composite that passes Miller-Rabin for the bases 2, 3, 5 and 7.
        (divisors, 3_215_031_751, [1, 151, 751, 28_351, 113_401, 4_281_001, 21_291_601, 3_215_031_751]),
        (divisors_with_powers_of_two, 1, [1]),
        (divisors_with_powers_of_two, 20, [1, 2, 4, 5, 8, 10, 16, 20]),
        (even_sizes, 1, []),
        (even_sizes, 8, [2, 4, 6, 8]),
    ],
)
def test_factor_candidates(candidates, length, expected):
    assert list(candidates(length)) == expected


@seeded
@given(st.integers(1, 20_000))
def test_divisors_match_trial_division(length):
    assert divisors(length) == [size for size in range(1, length + 1) if length % size == 0]


@pytest.mark.parametrize(("length", "limit", "size"), [(1, 5, 1), (10, 5, 5), (11, 5, 4), (101, 100, 51)])
def test_shared_size(length, limit, size):
    assert shared_size(length, limit) == size


@pytest.mark.parametrize(
    ("out", "window", "options", "expected"),
    [
        (0, 5, {}, 0),
        (10, 1, {}, 10),
        (10, 3, {}, 12),
        (10, 3, {"stride": 2}, 21),
        (10, 3, {"dilation": 4}, 18),
        (10, 3, {"length": 11}, 11),
        (10, 3, {"length": 50}, 12),
    ],
)
def test_input_rows(out, window, options, expected):
    assert input_rows(out, window, **options) == expected


@pytest.mark.parametrize(
    ("rows", "options", "lengths", "batch_rows", "peak_bytes"),
    [
        (0, {"fixed_bytes": 7, "halo": 3, "boundaries": []}, [], 1, 7),
        (1000, {}, [1000], 1000, 1000),
        (1000, {"row_bytes": 0, "budget": 0}, [1000], 1000, 0),
        (1000, {"budget": 300}, [1000], 250, 250),
        (1000, {"budget": 300, "halo": 50, "fixed_bytes": 50}, [1000], 200, 300),
        (1000, {"budget": 1000, "halo": 5000}, [1000], 1000, 1000),
        (1000, {"budget": 300, "whole": True}, [250] * 4, 250, 250),
        (1000, {"budget": 300, "whole": True, "workers": 3}, [167] * 4 + [166] * 2, 167, 167),
        (1600, {"budget": 50, "workers": 2}, [400] * 4, 50, 50),
        (10_000, {"max_rows": 1000}, [1000] * 10, 1000, 1000),
        (10_000, {"max_rows": 5000, "budget": 10}, [5000] * 2, 10, 10),
        (3, {"workers": 8}, [1, 1, 1], 1, 1),
        (100, {"workers": 4}, [25] * 4, 25, 25),
        (1281, {"workers": 4, "align": 32}, [320, 320, 320, 321], 352, 352),
        (41, {"workers": 2, "align": 8}, [24, 17], 24, 24),
        (5, {"workers": 4, "align": 32}, [5], 5, 5),
        (10, {"align": 32, "max_rows": 4}, [4, 3, 3], 4, 4),
        # A group over the budget streams, unless a whole partition must fit.
        (1000, {"budget": 100, "workers": 4, "boundaries": []}, [1000], 100, 100),
        (1000, {"budget": 400, "whole": True, "boundaries": [300]}, [300, 350, 350], 350, 350),
        (1000, {"max_rows": 450, "boundaries": range(0, 1000, 200)}, [400, 400, 200], 400, 400),
        (900, {"workers": 3, "align": 32, "boundaries": [601, 299, 299]}, [299, 302, 299], 320, 320),
        (1000, {"workers": 4, "boundaries": range(1000)}, [250] * 4, 250, 250),
        # No single cut balances these, but the short groups can share a worker.
        (400, {"workers": 2, "boundaries": [100, 300]}, [100, 200, 100], 200, 200),
    ],
)
def test_worked_plans(rows, options, lengths, batch_rows, peak_bytes):
    tiling = checked_plan(rows, **ROOMY | options)
    assert (lengths_of(tiling), tiling.batch_rows, tiling.peak_bytes) == (lengths, batch_rows, peak_bytes)


@seeded
@given(st.data())
def test_any_plan_keeps_its_promises_or_cannot_fit(data):
    rows = data.draw(st.integers(0, 3000))
    options = data.draw(
        st.fixed_dictionaries(
            {
                "row_bytes": st.integers(0, 9),
                "budget": st.integers(0, 9000),
                "workers": st.integers(1, 9),
                "align": st.sampled_from([1, 2, 7, 32]),
                "halo": st.integers(0, 40),
                "fixed_bytes": st.integers(0, 100),
                "boundaries": st.none() | st.lists(st.integers(0, rows), max_size=30),
                "whole": st.booleans(),
                "max_rows": st.none() | st.integers(1, 1000),
            }
        )
    )
    try:
        checked_plan(rows, **options)
    except BudgetError:
        least_rows = min(options["align"] + options["halo"], rows)
        assert options["fixed_bytes"] + options["row_bytes"] * least_rows > options["budget"]


@seeded
@given(
    st.integers(1, 20_000),
    st.integers(1, 12),
    st.sampled_from([1, 8, 32]),
    st.integers(32, 5000),
    st.booleans(),
)
def test_free_cuts_load_workers_as_evenly_as_the_alignment_allows(rows, workers, align, budget, whole):
    tiling = checked_plan(rows, row_bytes=1, budget=budget, workers=workers, align=align, whole=whole)
    finest = [min(align, rows - start) for start in range(0, rows, align)]
    assert slowest(lengths_of(tiling), workers) <= slowest(finest, workers)
    assert max(lengths_of(tiling)) <= 16 * tiling.batch_rows


def test_few_groups_are_balanced_whenever_any_cuts_would_be():
    rng = random.Random(0)
    for _ in range(300):
        *boundaries, rows = accumulate(rng.randint(1, 100) for _ in range(rng.randint(2, 9)))
        workers = rng.randint(2, 4)
        possible = any(
            is_balanced([stop - start for start, stop in pairwise([0, *cuts, rows])], workers)
            for count in range(len(boundaries) + 1)
            for cuts in combinations(boundaries, count)
        )
        tiling = checked_plan(rows, **ROOMY, workers=workers, boundaries=boundaries)
        assert is_balanced(lengths_of(tiling), workers) == possible


@seeded
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=200), st.integers(2, 8), st.integers(10, 10**5))
def test_many_groups_are_balanced_if_one_task_for_each_would_be(groups, workers, budget):
    *boundaries, rows = accumulate(groups)
    tiling = checked_plan(rows, row_bytes=1, budget=budget, workers=workers, boundaries=boundaries)
    assert is_balanced(lengths_of(tiling), workers) or not is_balanced(groups, workers)


@seeded
@given(st.integers(1, 2000), st.integers(8, 300), st.sampled_from([1, 3, 8]))
def test_one_worker_gets_the_fewest_aligned_partitions(rows, max_rows, align):
    tiling = checked_plan(rows, row_bytes=1, budget=16, align=align, max_rows=max_rows)
    assert len(tiling.partitions) == fewest_by_walking(0, rows, max_rows, lambda row: row % align == 0)


@seeded
@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(50, 300))
def test_one_worker_gets_the_fewest_partitions_of_whole_groups(groups, max_rows):
    *boundaries, rows = accumulate(groups)
    tiling = checked_plan(rows, **ROOMY, boundaries=boundaries, max_rows=max_rows)
    assert len(tiling.partitions) == fewest_by_walking(0, rows, max_rows, boundaries.__contains__)


@seeded
@given(st.lists(st.integers(1, 200), min_size=1, max_size=8), st.integers(8, 60), st.integers(1, 4))
def test_a_long_group_is_cut_no_more_often_than_it_must_be(groups, max_rows, workers):
    ends = [0, *accumulate(groups)]
    tiling = checked_plan(ends[-1], **ROOMY, workers=workers, align=8, boundaries=ends, max_rows=max_rows)
    for start, stop in pairwise(ends):
        inside = sum(start < partition.start < stop for partition in tiling.partitions)
        assert inside + 1 == fewest_by_walking(start, stop, max_rows, lambda row: row % 8 == 0)


@pytest.mark.parametrize("rows", [10**12, 10**12 + 39, 2**61 - 1])
def test_huge_tables_get_a_bounded_number_of_tasks(rows):
    tiling = checked_plan(rows, row_bytes=128, budget=2**28, workers=7, align=32)
    assert 7 * 8 <= len(tiling.partitions) <= 10_007
    assert is_balanced(lengths_of(tiling), 7)


def test_many_boundaries():
    rng = random.Random(0)
    *boundaries, rows = accumulate(rng.randint(1, 10**6) for _ in range(100_000))
    tiling = checked_plan(rows, row_bytes=128, budget=2**24, workers=16, boundaries=boundaries)
    assert len(tiling.partitions) <= 20_016
    assert is_balanced(lengths_of(tiling), 16)


def test_a_group_that_cannot_be_balanced_does_not_scatter_the_rest():
    tiling = checked_plan(10_000, **ROOMY, workers=4, boundaries=range(1000))
    assert len(tiling.partitions) <= 4


def test_numpy_integers_become_python_integers():
    tiling = plan(np.int32(2**30), row_bytes=np.int32(64), budget=2**40, boundaries=np.array([5, 9]))
    assert tiling == Tiling((range(2**30),), 2**30, 2**36)
    assert type(tiling.peak_bytes) is int


def test_a_tiling_is_frozen_and_picklable():
    tiling = plan(10, **ROOMY, workers=2)
    assert pickle.loads(pickle.dumps(tiling)) == tiling
    with pytest.raises(FrozenInstanceError):
        tiling.batch_rows = 1


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ceil_div(7, 0), ZeroDivisionError, "cannot divide 7 by 0"),
        (lambda: align_up(7, 0), ZeroDivisionError, "cannot divide 7 by 0"),
        (lambda: plan(9, **ROOMY, workers=0), ZeroDivisionError, "9 by 0: workers"),
        (lambda: plan(9, **ROOMY, align=0), ZeroDivisionError, "9 by 0: align"),
        (lambda: plan(9, **ROOMY, max_rows=0), ZeroDivisionError, "9 by 0: max_rows"),
        (lambda: ceil_div(-1, 2), TilingError, "at least 0, got -1"),
        (lambda: ceil_div(1, -2), TilingError, "at least 1, got -2"),
        (lambda: divisors(0), TilingError, "at least 1, got 0"),
        (lambda: divisors(2**64), TilingError, "to be factored"),
        (lambda: input_rows(4, 3, stride=0), TilingError, "stride must be at least 1"),
        (lambda: plan(1e3, **ROOMY), TilingError, "rows must be an integer, got 1000.0"),
        (lambda: plan(9, **ROOMY, workers=True), TilingError, "workers must be an integer"),
        (lambda: plan(9, row_bytes=1, budget="1MiB"), TilingError, "budget must be an integer"),
        (lambda: plan(9, **ROOMY, halo=-1), TilingError, "halo must be at least 0"),
        (lambda: plan(9, **ROOMY, boundaries=3), TilingError, "row numbers or None, got 3"),
        (lambda: plan(9, **ROOMY, boundaries=[-1]), TilingError, "boundary must be at least 0"),
        (lambda: plan(9, **ROOMY, boundaries=[10]), TilingError, "10 lies beyond the 9 rows"),
        (lambda: plan(0, row_bytes=1, budget=5, fixed_bytes=6), BudgetError, "5 bytes .* needs 6"),
        (
            lambda: plan(1000, row_bytes=8, budget=300, align=32, halo=2, fixed_bytes=50),
            BudgetError,
            "300 bytes .* needs 322 .32 rows and a halo of 2 at 8 bytes a row, and 50 fixed",
        ),
        (lambda: plan(10**12, **ROOMY, max_rows=1000), TilingError, "1,000,000,000 partitions"),
        (lambda: plan(10**12, **ROOMY, max_rows=1000, boundaries=[]), TilingError, "1,000,000,000 part"),
        (lambda: plan(10**12, row_bytes=8, budget=800, whole=True), BudgetError, "holds 100 rows"),
    ],
)
def test_errors_give_the_numbers_and_survive_pickling(call, kind, message):
    with pytest.raises(kind, match=message) as raised:
        call()
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, TilingError)
    assert isinstance(copy, ValueError)
    assert (type(copy), str(copy)) == (raised.type, str(raised.value))
