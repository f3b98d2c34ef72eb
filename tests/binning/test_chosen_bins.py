"""Bins that users control: edges, limits by column, a code for other categories, merged bins and recoding."""

import datetime
import json
import math
import warnings
from itertools import combinations, pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coltile as ct
from coltile import ColtileWarning, col
from coltile.errors import ArgumentError, ColumnNotFoundError, ColumnTypeError, DataError
from tests.support.credit import german_credit

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")


def of(device="cpu", **columns):
    return ct.from_arrow(pa.table(columns), device=device)


def codes(ds, name="x"):
    return ds.select(name).codes().to_arrow()[name].to_pylist()


@pytest.mark.parametrize("dtype", ["i2", "u8", "f4", "f8"])
def test_chosen_edges_give_the_bins_of_pandas(device, dtype):
    ages = np.arange(18, 70).astype(dtype)
    ds = of(device, x=ages, y=ages)
    bins = ds.fit_bins(["y"], edges={"x": [25, 35.5, 50]}, max_bins={"y": 4})
    assert codes(ds.bin(bins)) == (pd.cut(ages, [0, 25, 35.5, 50, 99], right=False).codes + 1).tolist()
    assert bins["y"].num_codes == 5
    assert ct.Bins.from_json(bins.to_json()) == bins
    assert ds.bin(bins).filter(col("x").raw() < 25).count() == 7


def test_edges_are_compared_as_literals_are():
    assert codes((ds := of(x=pa.array([0.6, 0.7], "float32"))).bin(ds.fit_bins(edges={"x": [0.7]}))) == [1, 2]
    days = [datetime.datetime(2024, 1, day) for day in (1, 2, 3)]
    assert codes((ds := of(x=days)).bin(ds.fit_bins(edges={"x": [days[1].date()]}))) == [1, 2, 2]
    categories = of(x=pa.array([5, 1, None]).dictionary_encode())
    assert codes(categories.bin(categories.fit_bins(edges={"x": np.array([3])}))) == [2, 1, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"edges": {"x": [3, 2]}}, ArgumentError, "must rise, but 2 follows 3"),
        ({"edges": {"x": [2, 2]}}, ArgumentError, "must rise"),
        ({"edges": {"x": [2.2, 2.7]}}, ArgumentError, "no int64 lies between"),
        ({"edges": {"x": [math.nan]}}, ArgumentError, "no int64 reaches"),
        ({"edges": {"x": ["a"]}}, ColumnTypeError, "cannot be compared"),
        ({"edges": {"x": 2}}, ColumnTypeError, "list of values"),
        ({"edges": {"s": [1]}}, ColumnTypeError, "only numbers and times"),
        ({"edges": {"z": [1]}}, ColumnNotFoundError, "'z'"),
        ({"edges": [1]}, ArgumentError, "a dict"),
        ({"edges": {"x": [1]}, "categorical": "x"}, ArgumentError, "both"),
        ({"edges": {"x": [1]}, "max_bins": {"x": 4}}, ArgumentError, "has edges"),
        ({"max_bins": {"s": 4}}, ArgumentError, "is categorical"),
        ({"max_bins": {"x": 4}, "columns": "s"}, ArgumentError, "is not fitted"),
        ({"max_bins": {"x": 1}}, ArgumentError, "at least 2"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        of(x=[1, 2], s=["a", "b"]).fit_bins(**options)


def test_bins_combine_as_dicts_do():
    ds = of(x=range(9), y=range(9))
    both = ds.fit_bins() | ds.fit_bins("x", max_bins=2)
    assert isinstance(both, ct.Bins)
    assert {name: feature.num_codes for name, feature in both.items()} == {"x": 3, "y": 10}


@pytest.mark.parametrize("labels", [["a", "b", "c", "d"], [10, 20, 30, 40], [0.5, 1.5, 2.5, 3.5]])
def test_other_labels_get_a_code_of_their_own(device, tmp_path, labels):
    a, b, c, unseen = labels
    ds = of(device, x=[a, a, b, c, c, None])
    bins = ds.fit_bins(categorical="x", max_categories=2, other=True)
    assert (bins["x"].categories.tolist(), bins["x"].other, bins["x"].num_codes) == ([a, c], 3, 4)
    assert json.loads(bins.to_json())["version"] == 2
    assert codes(of(device, x=[unseen, None, c]).bin(ct.Bins.from_json(bins.to_json()))) == [3, 0, 2]
    stored = ds.bin(bins).save(tmp_path / "store")
    assert codes(stored) == [1, 1, 3, 2, 2, 0]
    assert stored.histogram().table("x")["bin"].to_pylist() == ["missing", str(a), str(c), "(other)"]
    assert stored.filter(col("x").raw() != a).count() == stored.split("x", {a}, missing="left")[1].count() == 3
    assert stored.filter(col("x").is_null()).count() == 1
    for expr in (col("x").raw() == b, col("x").raw()):
        with pytest.raises(ArgumentError, match="share a code"):
            stored.with_columns(new=expr)
    with pytest.warns(ColtileWarning, match="were not made for: 1 in 'x'"):
        longer = of(device, x=[unseen, a]).save(tmp_path / "store", mode="append", new_categories="extend")
    assert (codes(longer)[-2:], longer.bins) == ([3, 1], bins)


def information_value(rows, events, all_rows, all_events):
    shares = [
        (event / all_events, (row - event) / (all_rows - all_events))
        for row, event in zip(rows, events, strict=True)
    ]
    return sum((other - event) * math.log(other / event) for event, other in shares)


@settings(max_examples=60)
@given(seed=st.integers(0, 2**32), monotone=st.booleans())
@pytest.mark.slow
def test_merged_bins_are_the_best_of_all(seed, monotone):
    rng = np.random.default_rng(seed)
    x = rng.choice(9, 200, p=rng.dirichlet(np.ones(9)))
    y = rng.random(200) < rng.random(9)[x]
    most, least = int(rng.integers(2, 6)), int(rng.choice([0, 14, 40]))
    ds = of(x=pa.array(x, mask=x == 8), y=y)
    merged = ds.bin(ds.fit_bins(edges={"x": range(1, 8)}, columns=[])).histogram(weights="y")
    edges = merged.merge_bins("y", max_bins=most, min_share=least / 200, monotone=monotone)["x"].edges.tolist()

    def worth(cuts):
        runs = [(low <= x) & (x < high) for low, high in pairwise([0, *cuts, 8])]
        rows, events = [run.sum() for run in runs], [y[run].sum() for run in runs]
        if not all(row >= least and 0 < event < row for row, event in zip(rows, events, strict=True)):
            return -1
        steps = np.diff(np.divide(events, rows))
        rises_and_falls = (steps > 0).any() and (steps < 0).any()
        return -1 if monotone and rises_and_falls else information_value(rows, events, 200, y.sum())

    assert len(edges) < most
    assert worth(edges) == pytest.approx(
        max(worth(cuts) for n in range(most) for cuts in combinations(range(1, 8), n))
    )


@pytest.mark.slow
@pytest.mark.parametrize("monotone", [False, True])
def test_merged_bins_tell_as_much_as_optbinnings_on_real_credit_data(monotone):
    optbinning = pytest.importorskip("optbinning")
    frame = german_credit()
    ds = ct.from_arrow(frame)
    binned = ds.bin(ds.fit_bins(frame.columns.drop("bad"), max_bins=1_000))
    merged = binned.histogram(weights="bad").merge_bins("bad", max_bins=6, min_share=0.05, monotone=monotone)
    ours = binned.bin(merged).histogram(weights="bad").woe("bad").to_pandas().groupby("feature")["iv"].sum()
    for name, feature in merged.items():
        kind, trend = "categorical" if feature.categorical else "numerical", "auto_asc_desc" if monotone else None
        theirs = optbinning.OptimalBinning(dtype=kind, max_n_bins=6, min_bin_size=0.05, monotonic_trend=trend)
        with warnings.catch_warnings(action="ignore"):
            theirs.fit(frame[name].to_numpy(), frame["bad"].to_numpy().astype(int)).binning_table.build()
        assert ours[name] >= 0.99 * theirs.binning_table.iv - 1e-12, name


def labelled(device="cpu", rows=3_000):
    rng = np.random.default_rng(0)
    kind, size = rng.integers(0, 300, rows), rng.normal(size=rows)
    y = rng.random(rows) < 0.1 + 0.2 * (kind % 3) + 0.2 * (size > 0)
    missing = rng.random(rows) < 0.05
    text = pa.array([f"k{each}" for each in kind], mask=missing)
    return of(device, text=text, kind=pa.array(kind, mask=missing), size=pa.array(size, mask=missing), y=y)


@pytest.mark.parametrize("options", [{}, {"other": True, "max_categories": 200}, {"zero_as_missing": True}])
def test_recoding_a_store_equals_binning_the_raw_values(device, tmp_path, options):
    ds = labelled(device)
    stored = ds.bin(ds.fit_bins(["text", "kind", "size"], categorical="kind", **options)).save(tmp_path / "fine")
    merged = stored.histogram(weights="y").merge_bins("y", max_bins=5)
    assert [feature.num_codes for feature in merged.values()] == [6, 6, 6]
    coarse = stored.bin(ct.Bins.from_json(merged.to_json())).save(tmp_path / "coarse")
    assert coarse.bins == merged
    assert (
        coarse.codes().to_arrow()
        == ds.bin(merged).codes().to_arrow()
        == stored.collect().bin(merged).codes().to_arrow()
    )
    by_label = {label: code for code, group in enumerate(merged["text"].groups, 1) for label in group}
    expected = [0 if label is None else by_label.get(label, merged["text"].other) for label in codes(ds, "text")]
    assert codes(coarse, "text") == expected
    coarser = coarse.histogram(weights="y").merge_bins("y", max_bins=2)
    assert coarse.bin(coarser).codes().to_arrow() == ds.bin(coarser).codes().to_arrow()
    for name in merged:
        with pytest.raises(ColumnTypeError, match="do not nest"):
            coarse.bin(ct.Bins({name: stored.bins[name]}))


def test_merged_labels_answer_for_whole_groups():
    ds = labelled()
    fine = ds.bin(ds.fit_bins("text"))
    coarse = fine.bin(fine.histogram(weights="y").merge_bins("y", max_bins=3)).persist()
    group = coarse.bins["text"].groups[1].tolist()
    expected = ds.filter(col("text").is_in(group)).count()
    assert coarse.filter(col("text").is_in(group)).count() == expected
    assert coarse.split("text", group, missing="right")[0].count() == expected
    assert coarse.histogram().table("text")["bin"][2].as_py() == ", ".join(group)
    for part_of_one in (lambda: coarse.filter(col("text") == group[0]), lambda: coarse.split("text", group[1:])):
        with pytest.raises(ArgumentError, match="share a code"):
            part_of_one()


def test_a_discrete_feature_takes_any_edges_only_on_the_rows_that_it_was_fitted_on():
    ds, later = of(x=[20.0, 30.0, 40.0]), of(x=[20.0, 33.0, 38.0])
    chosen = ds.fit_bins(edges={"x": [35]})
    assert codes(ds.bin(ds.fit_bins()).persist().bin(chosen)) == [1, 1, 2]
    assert codes(later.bin(ds.fit_bins()).bin(chosen)) == [1, 1, 2]
    with pytest.raises(ColumnTypeError, match="do not nest"):
        later.bin(ds.fit_bins()).persist().bin(chosen)


@pytest.mark.parametrize(
    "damage",
    [
        {"other": 9},
        {"other": -1},
        {"shared": {"labels": ["a"], "codes": [1]}},
        {"shared": {"labels": ["z"], "codes": [3]}},
    ],
)
def test_damaged_groups_are_refused(damage):
    document = json.loads(of(x=["a", "b"]).fit_bins().to_json())
    document["features"][0] |= damage
    with pytest.raises(DataError):
        ct.Bins.from_json(json.dumps(document))


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["xgboost", "lightgbm", "catboost"])
@pytest.mark.parametrize("merge", [False, True])
def test_models_on_merged_and_other_labels(tmp_path, trainer, merge):
    pytest.importorskip(trainer)
    interop = pytest.importorskip(f"coltile.interop.{trainer}")
    ds = labelled()
    binned = ds.bin(ds.fit_bins(["text", "kind", "size"], categorical="kind", other=True, max_categories=40))
    coarse = binned.bin(binned.histogram(weights="y").merge_bins("y", min_share=0.01)) if merge else binned
    interop.train({}, coarse, label="y", num_boost_round=5).save(tmp_path / "model")
    model, frame = ct.load_model(tmp_path / "model"), ds.to_arrow().to_pandas()
    scores = model.predict(coarse)
    assert len(np.unique(scores)) > 10
    np.testing.assert_array_equal(model.predict(frame), scores)
    np.testing.assert_array_equal(model.predict(binned), scores)
    np.testing.assert_array_equal(model.predict(ds.slice(0, 200).to_arrow().to_pylist()), scores[:200])
    given = model.booster_input(frame)
    theirs = model.booster.inplace_predict(given) if trainer == "xgboost" else model.booster.predict(given)
    np.testing.assert_allclose(theirs, scores, rtol=1e-5, atol=1e-6)
