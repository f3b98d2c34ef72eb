"""The text, HTML and plotted forms."""

import io
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile.errors import ColumnNotFoundError

NAME, LABEL = "<b>$\\x$&", "<i>\x1b[2J\n$\\y$"

# What earlier tests left open warns from its finalizer, whenever it is collected.
warns_of_nothing = pytest.mark.filterwarnings("error", "ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def binned(device):
    ds = ct.from_arrow(
        pa.table({NAME: [LABEL, "b", None, "b"], "x": [0.1, 0.2, 0.3, 0.3], "w": [1, 2, 3, -4]}), device=device
    )
    return ds.bin(ds.fit_bins([NAME, "x"]))


def cells(shown):
    return ["".join(cell.itertext()) for cell in ElementTree.fromstring(shown._repr_html_()).iter("td")]


def test_showing_a_dataset_starts_no_job(binned):
    ds = binned.map_batches(pytest.fail, reads="w", adds={"keep": bool})
    assert repr(ds).startswith("Dataset of 4 rows and 4 columns, from an Arrow table")
    unknown = ds.filter(ct.col("keep")).slice(1, None)
    assert "an unknown number of rows" in repr(unknown)
    assert cells(unknown)[3:6] == ["x", "uint8", "3 bins of double, 4 bits"]


def test_names_and_labels_stay_text(binned):
    for shown in (binned, binned.bins, binned.collect(), binned.histogram(weights="w")):
        assert NAME in repr(shown)
        assert cells(shown)[0] == NAME
        assert all(line.isprintable() for line in repr(shown).split("\n"))
    assert cells(binned.bins)[5] == "<i>\\x1b[2J\\n$\\y$, b"


def test_bins_and_histograms_show_what_they_hold(binned, device):
    assert cells(binned.bins)[6:] == ["x", "double", "numeric", "3", "4", "0.2, 0.3"]
    assert cells(binned.histogram(weights="w")) == [NAME, "2", "25.0%", "▄█", "w", "x", "3", "0.0%", "▄▄█", "w"]
    store = binned.select("x").collect()
    assert repr(store.to_layout("col")) == f"<Matrix of 4 x 1 uint8, col, on {device}>"
    assert repr(store["x"]) == f"<Column of 4 uint8 on {device}>"
    assert repr((ct.col("x") + 1).abs()) == "abs((col('x') + 1))"


def test_a_wide_table_is_shown_in_part():
    ds = ct.from_arrow(pa.table({f"{n} " + "long " * 99: [1] for n in range(1030)}))
    assert repr(ds).endswith("… and 1,000 more")
    assert max(len(repr(ds)), len(ds._repr_html_()) // 5) < 4000


@pytest.fixture
def pyplot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")


def test_a_plot_keeps_text_as_text_and_shows_the_totals(binned, pyplot):
    histogram = binned.histogram(weights="w")
    for weight, heights, missing in [(None, [1, 2], 1), ("w", [1, -2], 3)]:
        figure = histogram.plot(weight=weight)
        figure.savefig(io.BytesIO(), format="png")
        assert [axes.get_title() for axes in figure.axes] == [f"{NAME} (missing: {missing})", "x"]
        assert [bar.get_height() for bar in figure.axes[0].patches] == heights
        assert figure.axes[1].get_xlim() == pytest.approx((0.1, 0.4), abs=0.02)
    with pytest.raises(ColumnNotFoundError):
        histogram.plot(weight="x")


@warns_of_nothing
def test_awkward_columns_can_be_shown_and_plotted(pyplot):
    columns = {
        "infinite": [-np.inf, 0, 1e305, np.inf],
        "constant": [1] * 4,
        "null": pa.nulls(4),
        "no text": pa.nulls(4, pa.string()),
        "flag": [True, False] * 2,
        "huge": [2**60 + n for n in range(4)],
        "day": pa.array(range(4), pa.date32()),
        "instant": pa.array([0, 1, 2**59, 2**60], pa.timestamp("ns")),
        "time": pa.array(range(4), pa.time32("s")),
        "bytes": [b"\xff"] * 4,
    }
    ds = ct.from_arrow(pa.table(columns))
    histogram = ds.bin(ds.fit_bins()).histogram()
    assert cells(histogram)[::5] == cells(ds.fit_bins())[::6] == list(columns)
    figure = histogram.plot()
    figure.savefig(io.BytesIO(), format="png")
    assert len(figure.axes) == len(columns)


@warns_of_nothing
def test_plot_of_times_at_the_ends_of_their_range(tmp_path):
    days = pa.array([-719_162, 0, 20_000, 2_932_896], pa.date32())
    ticks = pa.array([-(2**63) + 1, 0, 10**18, 2**63 - 1], pa.timestamp("ns"))
    ds = ct.from_arrow(pa.table({"day": days, "tick": ticks}), device="cpu")
    figure = ds.bin(ds.fit_bins()).histogram().plot()
    figure.savefig(tmp_path / "plot.png")
    assert [axes.get_title() for axes in figure.axes] == ["day", "tick"]


def test_a_notebook_closes_the_figure_that_it_shows_as_a_value(binned, pyplot, monkeypatch):
    monkeypatch.setattr(pyplot, "get_backend", lambda: "inline")
    figure = binned.histogram().plot()
    assert pyplot.fignum_exists(figure.number)
    assert figure._repr_mimebundle_(include=None, exclude=None) == {}
    assert not pyplot.fignum_exists(figure.number)


def test_a_dataset_says_whether_it_has_a_column():
    ds = ct.from_arrow({"x": [1]})
    assert ("x" in ds, "y" in ds, [] in ds) == (True, False, False)
