"""The runs of chunks that are read together, against what a run promises."""

from itertools import groupby, pairwise

import numpy as np
import pytest

from coltile.devices.jit import address
from coltile.io.parquet.pages.runs import cut_runs
from coltile.io.parquet.pages.table import CHUNK, CONSTANT_FIELDS, PLACE_FIELDS

MOST_CHUNK_BYTES, MOST_RUN_BYTES = 60, 150


def random_places(random, groups, columns):
    stored, gaps = random.integers(1, 70, groups * columns), random.choice([0, 0, 0, 5], groups * columns)
    ends = np.cumsum(stored + gaps)
    sizes, codecs = random.integers(1, 70, len(ends)), random.choice([1, 1, 1, 1, 6], len(ends))
    return np.column_stack([ends - stored, ends, sizes, codecs]).reshape(groups, columns, 4)


def can_share(chunks):
    held = np.maximum(chunks["size_bytes"], chunks["end"] - chunks["position"])
    is_small = chunks["size_bytes"].max() <= MOST_CHUNK_BYTES and held.sum() <= MOST_RUN_BYTES
    return is_small and len(set(chunks["codec"])) == 1


@pytest.mark.parametrize("columns", [0, 1, 2, 40])
@pytest.mark.parametrize("seed", range(5))
def test_runs_cover_each_row_group_and_are_as_long_as_they_may_be(seed, columns):
    random, group_rows = np.random.default_rng(seed), [7, 0, 9]
    places, constants = random_places(random, 3, columns), random.integers(0, 9, (columns, len(CONSTANT_FIELDS)))
    chunks = np.zeros((3, columns), CHUNK)
    given = places, constants.ravel().tolist(), group_rows, address(chunks)
    runs = cut_runs(*given, MOST_CHUNK_BYTES, MOST_RUN_BYTES)

    for fields, expected in (PLACE_FIELDS, places), (CONSTANT_FIELDS, np.stack([constants] * 3)):
        assert np.array_equal(np.stack([chunks[name] for name in fields], axis=-1), expected)
    assert chunks["rows"].tolist() == [[rows] * columns for rows in group_rows]
    groups = np.cumsum([first == 0 for first, *_ in runs], dtype=int) - 1
    assert set(groups) == ({0, 1, 2} if columns else set())
    for group, found in groupby(zip(groups, runs, strict=True), lambda pair: pair[0]):
        reached = 0
        for _, (first, stop, codec, position, end, has_gaps, size) in found:
            own = chunks[group, first:stop]
            assert first == reached and (len(own) == 1 or can_share(own))
            assert stop == columns or not can_share(chunks[group, first : stop + 1])
            assert (codec, position, end) == (own["codec"][0], own["position"][0], own["end"][-1])
            assert size == own["size_bytes"].sum()
            assert has_gaps == any(one["end"] != other["position"] for one, other in pairwise(own))
            reached = stop
        assert reached == columns
