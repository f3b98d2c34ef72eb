"""A file that is written from its pieces."""

import os

import numpy as np
import pytest

from coltile.errors import SourceNotFoundError
from coltile.io.filesystem.files import Location
from coltile.io.filesystem.pieces import write_pieces


def written(location, count):
    random = np.random.default_rng(count)
    arrays = [random.integers(0, 255, random.integers(9), random.choice(["u1", "u4"])) for _ in range(count)]
    expected = b"first" + b"".join(array.tobytes() for array in arrays)
    write_pieces(location, [b"first", *arrays], len(expected))
    return expected


@pytest.mark.parametrize("count", [0, 3, 1_023, 1_024, 5_000])
def test_any_number_of_pieces_makes_the_file(count, tmp_path):
    assert written(Location.of(tmp_path / "a"), count) == (tmp_path / "a").read_bytes()


@pytest.mark.parametrize("most_bytes", [1, 5, 7])
def test_a_write_that_stops_short_is_taken_up_again(most_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda file, pieces: os.write(file, b"".join(pieces)[:most_bytes]))
    assert written(Location.of(tmp_path / "a"), 40) == (tmp_path / "a").read_bytes()


def test_a_system_without_writev_gets_the_same_file(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "writev")
    assert written(Location.of(tmp_path / "a"), 40) == (tmp_path / "a").read_bytes()


def test_a_failure_names_the_file(tmp_path):
    with pytest.raises(SourceNotFoundError, match=r"cannot write .*missing"):
        written(Location.of(tmp_path / "missing" / "a"), 1)
