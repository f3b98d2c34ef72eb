"""A set of labels against a dict."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coltile.binning.search.strings import StringSet, taken
from coltile.devices import forms

# A small alphabet makes strings that differ only in their length or their last byte.
LABELS = st.lists(st.lists(st.sampled_from(b"\0a"), max_size=18).map(bytes), max_size=40)


@pytest.mark.parametrize("plain_arrays", [0, 2, 5])
@given(arrays=st.lists(LABELS, max_size=4), asked=LABELS)
def test_labels_are_numbered_as_they_come(monkeypatch, plain_arrays, arrays, asked):
    known, numbers = StringSet(pa.large_binary(), expected=1), {}
    for place, labels in enumerate(arrays):
        monkeypatch.setenv(forms.SETTING, "plain" if place < plain_arrays else "compiled")
        added = known.add(pa.array([b"cut off", *labels], pa.large_binary())[1:])
        assert added.tolist() == [numbers.setdefault(label, len(numbers)) for label in labels]
    assert known.find(pa.array(asked, pa.large_binary())).tolist() == [numbers.get(label, -1) for label in asked]
    assert taken(known.strings, np.arange(len(known))[::-1]).to_pylist() == list(numbers)[::-1]

    known.keep(np.arange(len(known)) % 2 == 0, is_indexed=False)
    kept = list(numbers)[::2]
    known.add(pa.array(kept, pa.large_binary()))
    assert known.keep(np.ones(len(known), np.bool_), is_indexed=True).tolist() == [*range(len(kept))] * 2
    assert known.strings.to_pylist() == kept
