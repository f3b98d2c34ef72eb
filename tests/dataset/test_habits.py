"""What users of pandas and Polars write first."""

import builtins
import code
import math
import sys
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col

TABLE = pa.table({"n": [2**60 + 1, None, 0], "x": [1e-20, math.nan, -2.0], "shop": ["a", None, "<b>"]})


def test_names_come_singly_or_in_lists():
    ds = ct.from_arrow(TABLE)
    assert ds.columns == ds.bin(ds.fit_bins("x")).columns == ["n", "x", "shop"]
    assert ds.select(["shop", "x"], "n").columns == ["shop", "x", "n"]
    assert ds.drop(["n", "x"]).columns == ["shop"]
    with pytest.raises(ValueError, match="more than once"):
        ds.select(["x"], "x")


def test_to_pandas_keeps_values():
    pandas, ds = pytest.importorskip("pandas"), ct.from_arrow(TABLE)
    frame = ds.bin(ds.fit_bins("shop")).to_pandas()
    assert frame["n"].tolist() == [2**60 + 1, pandas.NA, 0]
    assert frame["shop"].dropna().tolist() == ["a", "<b>"]


def test_functions(device):
    ds = ct.from_arrow(TABLE, device=device)
    found = ds.with_columns(a=col("x").exp(), b=col("x").log1p().fill_null(7), c=col("x").is_not_null()).to_arrow()
    assert found["a"].to_pylist()[::2] == pytest.approx([1, math.exp(-2)])
    assert found["b"].to_pylist() == [1e-20, 7, 7]
    assert found["c"].to_pylist() == [True, False, True]


def test_indexing_says_what_to_write():
    ds = ct.from_arrow(TABLE)
    assert ds
    for habit, remedy in (len, r"count\(\)"), (lambda ds: ds["x"], r"col\('x'\)"), (list, r"count|batches"):
        with pytest.raises(TypeError, match=remedy):
            habit(ds)


def test_a_model_shows_its_features():
    ds = ct.from_arrow({"flat": [0.0] * 60, "<x>": [0.0, 1.0] * 30, "y": ["no", "yes"] * 30})
    model = ct.train({"objective": "binary"}, ds, label="y", num_boost_round=1)
    title, _, first, _ = repr(model).splitlines()
    assert title.startswith("coltile Model of 2 features: binary")
    assert first.split() == ["<x>", "double", "2", "100.0%"]
    assert "&lt;x&gt;" in model._repr_html_()


def test_a_notebook_shows_rows():
    shells = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell
    try:
        show = shells.instance().display_formatter.format
        forms, _ = show(ct.from_arrow(TABLE).head())
        assert forms["text/plain"].splitlines()[-1].split() == ["0", "-2", "<b>"]
        assert "&lt;b&gt;" in forms["text/html"]
        assert show(TABLE)[0] == {"text/plain": repr(TABLE)}
    finally:
        shells.clear_instance()


def test_the_prompt_shows_rows(monkeypatch, capsys):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    monkeypatch.setattr(sys, "displayhook", sys.__displayhook__)
    monkeypatch.setattr(builtins, "_", None, raising=False)
    console = code.InteractiveConsole({"ds": ct.from_arrow(TABLE), "table": TABLE})
    console.push("ds.head()")
    assert capsys.readouterr().out.splitlines()[-1].split() == ["0", "-2", "<b>"]
    console.push("_.num_rows, table")
    assert capsys.readouterr().out == f"{(3, TABLE)}\n"


def test_a_dataset_is_not_taken_for_a_dask_frame():
    with pytest.raises(ct.ColtileError, match="from_dask"):
        ct.from_dask(ct.from_arrow(TABLE))


def test_a_frame_can_be_written_to():
    frame = ct.from_arrow(pa.table({"x": [-1.0, 2.0]}), partition_rows=9).to_pandas()
    frame.loc[frame.x < 0, "x"] = 0
    assert frame.x.tolist() == [0, 2]


def test_dates_beside_times_leave_those_their_hours():
    pandas, times = pytest.importorskip("pandas"), [datetime(2020, 1, 1), datetime(2020, 1, 1, 12)]
    mixed = pandas.DataFrame({"t": pandas.Series([times[0].date(), times[1]], dtype=object)})
    sides = pa.array([times[0].date()], pa.date64()), pa.array(times[1:], pa.timestamp("s"))
    for ds in ct.from_arrow(mixed), ct.concat([ct.from_arrow(pa.table({"t": side})) for side in sides]):
        assert ds.to_arrow()["t"].to_pylist() == times
    with pytest.raises(ct.errors.ColumnTypeError, match="test for nulls with is_null"):
        ds.filter(ct.col("t") == pandas.NaT)
    with pytest.raises(ct.errors.ColumnTypeError, match="no one length"):
        ds.with_columns(later=ct.col("t") + np.timedelta64(1, "M"))
    with pytest.raises(ct.errors.ColumnTypeError, match="Sparse"):
        ct.from_arrow(pandas.get_dummies(pandas.Series(["a", "b"]), sparse=True))


def test_shared_codes_tell_no_extremes(tmp_path):
    ds = ct.from_arrow(pa.table({"k": [5, 5, 5, 7, 7, 1, 9]}))
    (found,) = ds.bin(ds.fit_bins(categorical="k", max_categories=2)).save(tmp_path / "s").describe().to_pylist()
    assert (found["count"], found["min"], found["max"]) == (7, None, None)
