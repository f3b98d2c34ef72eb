"""The CPU's dominant codes, compact forms and bundles of codes, against NumPy."""

import numpy as np
import pytest

from coltile.columns.encoding import Dominant, Form, bundles, dominants_of, encode

pytestmark = [pytest.mark.usefixtures("form"), pytest.mark.filterwarnings("error")]


def mostly(random, rows, dtype, share):
    codes = random.integers(0, np.iinfo(dtype).max, rows, dtype, endpoint=True)
    codes[random.random(rows) < share] = random.choice([0, 7, np.iinfo(dtype).max])
    return np.sort(codes) if random.random() < 0.3 else codes


@pytest.mark.parametrize("rows", [1, 2, 63, 64, 65, 1_000, 70_001])
def test_a_dominant_code_is_found_and_the_other_rows_are_listed(rows):
    random, most = np.random.default_rng(rows), 3 * rows // 10
    shares = (0, 0.4, 0.69, 0.71, 0.99, 0.9999, 1)
    columns = [mostly(random, rows, dtype, share) for dtype in ("u1", "u2", "u4") for share in shares]
    for codes, dominant in zip(columns, dominants_of(columns), strict=True):
        values, counts = np.unique(codes, return_counts=True)
        code = values[counts.argmax()]
        others = np.flatnonzero(codes != code)
        assert (dominant is None) == (len(others) > most)
        if dominant is not None:
            assert (dominant.code, dominant.other_rows) == (code, len(others))
            assert max(dominant.longest_gap, 64) == np.diff(others, prepend=0).max(initial=64)
            gaps, items = encode([codes], [Form("sparse", dominant.code, len(others), 4)])[0].arrays
            assert (gaps.cumsum().tolist(), items.tolist()) == (others.tolist(), codes[others].tolist())


def test_a_dominant_code_is_found_where_the_rows_of_the_first_guess_have_another():
    codes = np.full(6_400, 5, np.uint8)
    codes[:: 6_400 // 64 + 1] = 9
    assert dominants_of([codes])[0][:2] == (5, 64)


def test_nibbles_have_even_rows_in_their_low_bits():
    columns = [np.array(codes, np.uint8) for codes in ([1, 2, 15, 0, 7], [3, 4])]
    found = encode(columns, [Form("nibbles")] * 2)
    assert [each.arrays[0].tolist() for each in found] == [[0x21, 0x0F, 0x07], [0x43]]


@pytest.mark.parametrize(("features", "share"), [(5, 0.002), (12, 0.02), (30, 0.03), (200, 0.05), (200, 0.001)])
def test_features_of_a_bundle_share_neither_a_row_nor_a_value(monkeypatch, features, share):
    random, most_values = np.random.default_rng(features), 700
    dominants = random.choice([0, 3, 255], features).tolist()
    away = random.random((features, 1_001)) < share
    columns = [
        np.where(rows, random.integers(4, 200, 1_001), code).astype("u1")
        for rows, code in zip(away, dominants, strict=True)
    ]
    monkeypatch.setattr(bundles, "MAX_STORED_VALUES", most_values)
    by_number = {number: Dominant(code, 0, 0) for number, code in enumerate(dominants)}
    found = bundles.bundle_features(dict(enumerate(columns)), by_number)
    assert found
    for bundle, stored in found:
        assert away[list(bundle.slots)].sum(axis=0).max() <= 1
        assert stored.max() < bundle.num_values <= most_values
        for number, (low, high, offset, commonest) in bundle.slots.items():
            codes = np.where((low <= stored) & (stored <= high), stored.astype(int) - low + offset, commonest)
            assert codes.tolist() == columns[number].tolist()
