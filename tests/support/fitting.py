"""Which rows `fit_bins` samples, and the laws that its bins obey. It imports nothing from coltile."""

from bisect import bisect_right
from collections import Counter

import numpy as np

from tests.support import reference


def fitting_sample(values, source_rows, sample_rows, seed, draws):
    """The values that stand for a column which has too many distinct ones. None of them is missing."""
    present = [
        (row, value) for row, value in zip(source_rows, values, strict=True) if not reference.is_missing(value)
    ]
    zeros = [value for _, value in present if value == 0]
    others = [(row, value) for row, value in present if value != 0]
    fraction = sample_rows / max(len(others), 1)
    positions = reference.sample([row for row, _ in others], fraction, seed, draws, purpose="fit")
    zeros_in_proportion = max(len(zeros) * len(positions) // max(len(others), 1), 1)
    return [others[position][1] for position in positions] + zeros[:1] * zeros_in_proportion


def assert_fitted(feature, values, sample, max_bins, max_categories):
    """A feature's bins are right for a column's values, of which `sample` is the fitting sample."""
    present = [value for value in values if not reference.is_missing(value)]
    limit = max_categories if feature.categorical else max_bins
    # Where every value can have a code, every value gets one, however rare.
    counts = Counter(present if len(set(present)) <= limit else sample)
    if feature.categorical:
        _assert_commonest(feature.categories.tolist(), counts, limit)
    else:
        _assert_near_equal(feature.edges.tolist(), counts, limit)


def _assert_commonest(categories, counts, limit):
    commonest_first = sorted(counts, key=lambda label: (-counts[label], label))
    assert categories == sorted(commonest_first[:limit])


def _assert_near_equal(edges, counts, max_bins):
    bins = [[] for _ in range(len(edges) + 1)]
    for value in sorted(counts):
        bins[bisect_right(edges, value)].append(value)
    assert len(bins) == max(min(len(counts), max_bins), 1)
    assert [np.float32(edge) for edge in edges] == [np.float32(values[0]) for values in bins[1:]]
    # Ties cannot be cut, so a bin may pass its share by its first and last value. Between heavily tied values, a
    # run with nearly two shares of the rows may get one bin.
    share = counts.total() / max_bins
    for values in bins:
        assert sum(counts[value] for value in values[1:-1]) <= 2 * share
    if set(counts.values()) == {1}:
        assert max(map(len, bins)) - min(map(len, bins)) <= 1
