"""Appends bin raw rows, widen types, extend categories, and say what they lose."""

import datetime
import importlib
import warnings

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col
from coltile.errors import ArgumentError, ColumnTypeError, DataError, LimitError
from coltile.jobs.stores import stored_bins
from tests.support import reference
from tests.support.stores import data_files, manifest, snapshot

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")


def rows(device="cpu", **columns):
    return ct.from_arrow(pa.table(columns), device=device, partition_rows=97)


def built(path, categorical=(), **columns):
    first = rows(**columns)
    return first.bin(first.fit_bins(categorical=categorical)).save(path)


def told(ds, path, **options):
    """The store after an append, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        store = ds.save(path, mode="append", **options)
    # What earlier tests left open warns whenever it is collected.
    return store, [str(each.message) for each in caught if issubclass(each.category, ct.ColtileWarning)]


def codes(store, name):
    return store.select(name).codes().to_arrow()[name].to_pylist()


def noted(path, key):
    return [column["name"] for column in manifest(path)["columns"] if column.get(key)]


# Types


def times(values, unit, zone=None):
    return pa.array(values, pa.timestamp(unit, zone))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (pa.array([2**40]), pa.array([7, None], pa.int32()), pa.array([2**40, 7, None])),
        (pa.array([1]), pa.nulls(2), pa.array([1, None, None])),
        (pa.array(["a"]), pa.nulls(1), pa.array(["a", None])),
        (pa.array(["a"]).dictionary_encode(), pa.nulls(1), pa.array(["a", None]).dictionary_encode()),
        (pa.nulls(1), pa.array(["a"]).dictionary_encode(), pa.array([None, "a"]).dictionary_encode()),
        (pa.nulls(1), times([5], "s"), times([None, 5], "s")),
        (pa.array([-1], pa.int8()), pa.array([2**40]), pa.array([-1, 2**40])),
        (pa.array([-1], pa.int8()), pa.array([255], pa.uint8()), pa.array([-1, 255], pa.int16())),
        (pa.array([0.5], pa.float32()), pa.array([0.1]), pa.array([0.5, 0.1])),
        (pa.array([3], pa.int8()), pa.array(np.float16([0.5])), pa.array(np.float16([3, 0.5]))),
        (pa.array([2**31 - 1], pa.int32()), pa.array([0.5], pa.float32()), pa.array([2**31 - 1, 0.5])),
        (pa.array([2**60 + 1]), pa.array([3.0, np.nan, None]), pa.array([2**60 + 1, 3, None, None])),
        (pa.array([-1]), pa.array([2**62], pa.uint64()), pa.array([-1, 2**62])),
        (pa.array([0.5]), pa.array([2**60]), pa.array([0.5, 2.0**60])),
        (pa.array([1], pa.int8()), pa.array([500, 500]).dictionary_encode(), pa.array([1, 500, 500])),
        (pa.array([1]).dictionary_encode(), pa.array([2, 2, 1]), pa.array([1, 2, 2, 1]).dictionary_encode()),
        (times([1], "ms"), times([-2 * 10**6, None], "ns"), times([1, -2, None], "ms")),
        (times([1], "ms", "Asia/Tokyo"), times([2], "s", "UTC"), times([1, 2000], "ms", "Asia/Tokyo")),
        (pa.array([1], pa.date32()), times([-86_400], "s"), pa.array([1, -1], pa.date32())),
    ],
)
def test_other_types_are_taken_without_loss(tmp_path, device, old, new, expected):
    rows(x=old).save(tmp_path)
    before = data_files(tmp_path)
    rows(device, x=new).save(tmp_path, mode="append")
    assert before.items() < data_files(tmp_path).items()
    for store in (ct.open_store, ct.compact_store):
        reference.assert_same(store(tmp_path, device=device).to_arrow(), pa.table({"x": expected}))


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ([1], [2.0, 2.5], DataError, "value 2.5, which its type in the store, int64, cannot hold"),
        ([1], [np.inf], DataError, "value inf"),
        ([1], pa.array([2**63], pa.uint64()), DataError, str(2**63)),
        (pa.array([1], pa.uint64()), [-1], DataError, "value -1"),
        ([0.5], [2**53 + 1], DataError, str(2**53 + 1)),
        (pa.array([0.5], pa.float32()).dictionary_encode(), [0.1], DataError, "value 0.1"),
        (times([1], "s"), times([1500], "ms"), DataError, "00:00:01.500"),
        (times([1], "ns"), times([2**40], "s"), DataError, "cannot hold"),
        ([datetime.date(2024, 1, 1)], times([1], "s"), DataError, "00:00:01"),
        (times([1], "s"), times([1], "s", "UTC"), ColumnTypeError, r"timestamp\[s\] there"),
        ([1], ["1"], ColumnTypeError, "int64 there and string here"),
        (["a"], [b"\xff"], ColumnTypeError, "string there and binary here"),
        ([True], [1], ColumnTypeError, "bool there and int64 here"),
    ],
)
def test_a_value_that_the_store_cannot_hold_is_refused(tmp_path, device, old, new, error, message):
    rows(x=old).save(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(error, match=message):
        rows(device, x=new).save(tmp_path, mode="append")
    assert snapshot(tmp_path) == before


def test_codes_that_have_lost_their_bins_are_not_binned_again(tmp_path):
    store = built(tmp_path, x=[10, 20, 30])
    for ds in (
        ct.from_arrow(store.codes().to_arrow().to_pandas()),
        store.with_columns(x=col("x").codes().cast("int64")),
    ):
        with pytest.raises(ColumnTypeError, match="seems to hold codes"):
            ds.save(tmp_path, mode="append")
    assert codes(rows(x=np.uint8([20])).bin(store.bins).save(tmp_path, mode="append"), "x") == [1, 2, 3, 2]


# Losses

WAYS = {
    "raw": lambda ds, bins: ds,
    "binned": lambda ds, bins: ds.bin(bins),
    "then chosen": lambda ds, bins: ds.bin(bins).filter(col("temp").codes() >= 0).slice(None, None, -1),
    "renamed": lambda ds, bins: (
        ds.bin(bins).rename({"temp": "t", "plane": "temp"}).rename({"t": "temp", "temp": "plane"})
    ),
    "concatenated": lambda ds, bins: ct.concat([ds.slice(0, 9).bin(bins), ds.bin(bins).slice(9, None)]),
    "then windowed": lambda ds, bins: ds.bin(bins).with_columns(y=col("temp").codes().shift()).select(*bins),
}


@pytest.mark.parametrize("way", WAYS)
def test_losses_are_counted_wherever_the_rows_were_binned(tmp_path, device, way):
    row = np.arange(1000)
    bins = built(tmp_path, temp=row / 10, plane=[f"N{n % 10}" for n in row], gate=row % 3, calm=row / 10).bins
    july = pa.table(
        {
            "temp": pa.array(np.where(row < 5, np.nan, row / 4 - 10), mask=row == 999),
            "plane": pa.array([f"N{n % 20}" for n in row], mask=row < 20),
            "gate": np.where(row == 500, 3, row % 3).astype(np.int8),
            "calm": np.where(row == 7, 1e9, row / 10),
        }
    )
    new = WAYS[way](ct.from_arrow(july, device=device, partition_rows=300), bins)
    store, (message,) = told(new, tmp_path, new_categories="missing")
    # 35 rows lie below 0, and 559 above 99.9.
    assert message.startswith("of 1,000 new rows") and message.endswith(
        ": 594 in 'temp', 490 in 'plane', 1 in 'gate'"
    )
    expected = reference.binned(july, bins)
    reference.assert_same(
        store.slice(1000, None).codes().to_arrow(), expected[::-1] if way == "then chosen" else expected
    )
    assert store.bins == bins and noted(tmp_path, "covered") == []


def test_an_append_that_loses_nothing_says_nothing_and_leaves_the_store_covered(tmp_path, device):
    first = {
        "word": ["a", "b", None],
        "step": [0, 5, 10],
        "flag": [True, False, True],
        "top": np.uint8([0, 9, 255]),
    }
    built(tmp_path, **first)
    rows(device, word=pa.nulls(2), step=[10.0, None], flag=[False, True], top=[255, 0]).save(
        tmp_path, mode="append"
    )
    assert noted(tmp_path, "covered") == list(first)
    # Between the fitted values, a row gets a fair code, but the code no longer tells its value.
    told(rows(device, word=["b"], step=[7], flag=[True], top=[9]), tmp_path)
    assert noted(tmp_path, "covered") == ["word", "flag", "top"]


def test_zeros_that_count_as_missing_are_no_loss(tmp_path, device):
    first = rows(n=[0, 3, 4], x=[0.0, 3.0, 4.0])
    first.bin(first.fit_bins(categorical="n", zero_as_missing=True)).save(tmp_path)
    assert codes(rows(device, n=[0], x=[-0.0]).save(tmp_path, mode="append"), "n")[-1] == 0


@pytest.mark.parametrize("type", [pa.null(), pa.float64(), pa.int8()])
def test_first_values_for_bins_that_saw_none_are_refused(tmp_path, type):
    built(tmp_path, x=pa.nulls(3, type))
    rows(x=pa.nulls(1, pa.float32())).save(tmp_path, mode="append")
    with pytest.raises(DataError, match=r"'x' had no value when its bins were fitted.*new_categories='missing'"):
        rows(x=[1, 2, None]).save(tmp_path, mode="append")
    assert told(rows(x=[1, 2, None]), tmp_path, new_categories="missing")[0].count() == 7


def test_first_text_for_a_column_that_had_none_is_kept(tmp_path):
    built(tmp_path, x=pa.nulls(1, pa.string()))
    assert rows(x=["b", "a"]).save(tmp_path, mode="append").to_arrow()["x"].to_pylist() == [None, "b", "a"]


def test_a_warning_that_is_an_error_leaves_the_store_as_it_was(tmp_path):
    built(tmp_path, word=["a"])
    before = snapshot(tmp_path)
    with pytest.raises(ct.ColtileWarning, match="1 in 'word'"):
        rows(word=["b"]).save(tmp_path, mode="append", new_categories="missing")
    assert snapshot(tmp_path) == before


# Extending


@pytest.mark.parametrize(
    ("old", "new", "categories", "expected"),
    [
        (["m", "z"], ["q", "z", None, "a", "q"], ["m", "z", "a", "q"], [4, 2, 0, 3, 4]),
        ([b"m"], pa.array(["a", "m"]).dictionary_encode(), [b"m", b"a"], [2, 1]),
        ([5, 9], pa.array([7, -1, 9], pa.int8()), [5, 9, -1, 7], [4, 3, 2]),
        (np.int8([5, 9]), [1.0, np.nan, 5.0], [5, 9, 1], [3, 0, 1]),
        ([0.5], [-0.0, 0.0, np.inf], [0.5, 0.0, np.inf], [2, 2, 3]),
        (np.float16([2]), np.float16([1, 2]), [2, 1], [2, 1]),
        ([True], [False], [True, False], [2]),
        (pa.array([1], pa.date32()), times([0], "s"), [datetime.date(1970, 1, d) for d in (2, 1)], [2]),
    ],
)
def test_new_labels_get_codes_after_the_old_ones(tmp_path, device, old, new, categories, expected):
    before = codes(built(tmp_path, categorical="x", x=old), "x")
    rows(device, x=new).save(tmp_path, mode="append")
    store = ct.open_store(tmp_path)
    assert store.bins["x"].categories.tolist() == categories
    assert codes(store, "x") == before + expected and noted(tmp_path, "covered") == ["x"]
    assert codes(rows(device, x=new).bin(ct.Bins.from_json(store.bins.to_json())), "x") == expected
    assert store.split("x", {categories[-1]}, missing="right")[0].count() == expected.count(len(categories))


def test_a_number_that_the_categories_cannot_hold_is_refused(tmp_path):
    built(tmp_path, categorical="x", x=np.int8([5]))
    with pytest.raises(DataError, match="'x' has the new category 1000, and its categories are int8"):
        rows(x=[1000, 6]).save(tmp_path, mode="append")


@pytest.mark.slow
def test_codes_outgrow_their_width_and_no_file_is_rewritten(tmp_path, device):
    row = np.arange(90)
    # The first files have a bundle, a sparse column and nibbles.
    labels = {"a": (row == 1) * 1, "b": (row == 2) * 1, "sparse": (row < 3) * 1, "dense": row % 5, "kept": row == 4}
    built(tmp_path, categorical=list(labels), **labels)
    expected = {name: list(column + 1) for name, column in labels.items()}
    for count, bits in ((20, 8), (300, 16), (65_535, 32)):
        before, start = data_files(tmp_path), len(expected["a"])
        new = {name: np.arange(start, start + count) for name in labels} | {"kept": np.zeros(count, bool)}
        ct.from_arrow(pa.table(new)).save(tmp_path, mode="append")
        for name, found in expected.items():
            found += [1] * count if name == "kept" else range(max(found) + 1, max(found) + 1 + count)
        store = ct.open_store(tmp_path, device=device)
        assert store.bins["a"].bits == bits and before.items() < data_files(tmp_path).items()
        assert store.schema == store.collect().schema and store.codes().to_arrow().to_pydict() == expected
        assert store.histogram()["a"].counts[:4].tolist() == [0, 89, 1, 1]
    assert ct.compact_store(tmp_path, device=device).codes().to_arrow().to_pydict() == expected


def test_rows_with_older_or_longer_bins_can_be_appended(tmp_path):
    path, copy = tmp_path / "store", tmp_path / "copy"
    january = built(path, x=["m"]).save(copy)
    longer = rows(x=list(map(str, range(300)))).save(path, mode="append")
    assert codes(rows(x=["0"]).bin(january.bins).save(path, mode="append"), "x")[-1] == 2
    assert codes(january.save(path, mode="append"), "x")[-1] == 1
    with pytest.raises(ColumnTypeError, match="other bins"):
        longer.save(copy, mode="append", new_categories="missing")
    joined = longer.save(copy, mode="append")
    assert joined.bins == longer.bins and codes(joined, "x") == [1, *codes(longer, "x")]


def test_a_category_that_earlier_rows_lost_is_not_answered_for(tmp_path):
    built(tmp_path, x=["m"])
    told(rows(x=["z"]), tmp_path, new_categories="missing")
    rows(x=["z"]).save(tmp_path, mode="append")
    store = ct.open_store(tmp_path)
    assert codes(store, "x") == [1, 0, 2] and store.filter(col("x") == "m").count() == 1
    with pytest.raises(ArgumentError, match="may stand for values that its bins lack"):
        store.filter(col("x") == "z").count()


def test_too_many_new_labels_and_mistaken_options_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_bins, "_NEW_CATEGORIES", 100)
    built(tmp_path, x=["a"])
    before, many = snapshot(tmp_path), rows(x=list(map(str, range(101))))
    with pytest.raises(LimitError, match="'x' has more than 100 new categories"):
        many.save(tmp_path, mode="append")
    with pytest.raises(ValueError, match="new_categories must be 'missing' or 'extend', not 'add'"):
        many.save(tmp_path, mode="append", new_categories="add")
    with pytest.raises(ValueError, match="new_categories has no meaning without mode='append'"):
        many.save(tmp_path, mode="overwrite", new_categories="missing")
    assert snapshot(tmp_path) == before


def test_a_csv_is_read_as_text_where_the_store_has_labels(tmp_path):
    built(tmp_path / "store", zip=["10001", "x"], n=[1, 2])
    (tmp_path / "more.csv").write_text("zip,n\n10001,2\n")
    assert codes(ct.import_csv(tmp_path / "more.csv", tmp_path / "store", mode="append"), "zip") == [1, 2, 1]


# Models


@pytest.mark.parametrize("trainer", ["xgboost", "lightgbm"])
def test_models_from_before_and_after_an_extension_score_the_store_as_they_do_raw_rows(tmp_path, trainer):
    pytest.importorskip(trainer)
    module, random = importlib.import_module(f"coltile.interop.{trainer}"), np.random.default_rng(0)

    def month(low, high):
        shop, gate = random.integers(low, high, (2, 2000))
        shops = pa.array([f"s{n:03}" for n in shop], mask=shop % 7 == 0)
        return pa.table({"shop": shops, "gate": gate, "y": shop % 3 + gate % 2 * 1.0})

    january, july = month(200, 230), month(0, 400)
    first = ct.from_arrow(january)
    store = first.bin(first.fit_bins(["shop", "gate"], categorical="gate")).save(tmp_path)
    options = {"params": {"verbosity": 0 if trainer == "xgboost" else -1}, "label": "y", "num_boost_round": 5}
    before = module.train(ds=store, **options)
    store = ct.from_arrow(july).save(tmp_path, mode="append")
    assert (before.bins["shop"].bits, store.bins["shop"].bits) == (8, 16)
    raw = pa.concat_tables([january, july])
    for model in (before, module.train(ds=store, **options)):
        frame = model.booster_input(raw)
        expected = model.booster.inplace_predict(frame) if trainer == "xgboost" else model.booster.predict(frame)
        assert len(np.unique(expected)) > 3
        np.testing.assert_allclose(model.predict(raw), expected, rtol=1e-6)
        for data in (store, store.collect()):
            np.testing.assert_array_equal(model.predict(data), model.predict(raw))


def test_older_bins_read_later_codes_as_missing(tmp_path, device):
    bins = built(tmp_path, x=["m", None]).bins
    rows(x=[*map(str, range(300)), "m"]).save(tmp_path, mode="append")
    store = ct.open_store(tmp_path, device=device)
    for older in (store.bin(bins), store.collect().bin(bins)):
        assert older.bins == bins
        reference.assert_same(older.codes().to_arrow(), pa.table({"x": np.uint8([1, *[0] * 301, 1])}))
    with pytest.raises(ColumnTypeError, match="other bins"):
        store.bin(bins).bin(store.bins)


def test_an_append_names_the_odd_columns_of_both_sides(tmp_path):
    built(tmp_path, a=[1], b=[2])
    with pytest.raises(ColumnTypeError, match="store has column 'b', and only the new data has column 'c', 'd'"):
        rows(a=[1], c=[2], d=[3]).save(tmp_path, mode="append")


@pytest.mark.parametrize("type", ["int8", "uint64", "float16", "float32", "float64"])
def test_no_value_lies_outside_chosen_edges(tmp_path, device, type):
    first = rows(x=np.arange(10, 20).astype(type))
    first.bin(first.fit_bins(edges={"x": [5, 50]})).save(tmp_path)
    store, messages = told(rows(device, x=np.array([0] + [127] * 40).astype(type)), tmp_path)
    assert (codes(store, "x"), messages) == ([2] * 10 + [1] + [3] * 40, [])


@pytest.mark.parametrize("choice", ["missing", "extend"])
def test_rows_that_were_binned_and_recoded_still_have_their_labels(tmp_path, choice):
    first = rows(word=list("aaabbbccc"), y=[0, 0, 1, 0, 0, 1, 0, 1, 1])
    fine = first.fit_bins("word")
    merged = first.bin(fine).histogram(weights="y").merge_bins("y", max_bins=2)
    first.bin(fine).bin(merged).save(tmp_path)
    later = rows(word=["c", "z"], y=[0, 1]).bin(fine).bin(merged)
    store, messages = told(later, tmp_path, new_categories=choice)
    if choice == "extend":
        assert (codes(store, "word")[-2:], messages) == ([2, 3], [])
    else:
        assert codes(store, "word")[-2:] == [2, 0]
        assert "1 in 'word'" in messages[0]


def test_codes_that_may_have_lost_categories_are_refused(tmp_path):
    bins = built(tmp_path, word=["a", "b"]).bins
    rows(word=["a", None]).bin(bins).persist().save(tmp_path, mode="append")
    lost = rows(word=["a", "z"]).bin(bins).persist()
    with pytest.raises(DataError, match=r"'word' comes as codes.*append the raw rows"):
        lost.save(tmp_path, mode="append")
    assert codes(lost.slice(0, 1).save(tmp_path, mode="append"), "word") == [1, 2, 1, 0, 1]
    assert lost.save(tmp_path, mode="append", new_categories="missing").count() == 7


@pytest.mark.parametrize("values", [["a", "b"], [datetime.date(2024, 1, 1)] * 2, [True, False]])
def test_a_column_of_nan_fits_any_type(tmp_path, values):
    first = rows(raw=values, binned=values)
    first.bin(first.fit_bins("binned")).save(tmp_path)
    store = rows(raw=[np.nan], binned=[np.nan]).save(tmp_path, mode="append")
    assert store.to_arrow().to_pydict() == {"raw": [*values, None], "binned": [*values, None]}
    store = rows(binned=[np.nan] * 3).save(tmp_path, mode="update", by_position=True)
    assert store.to_arrow()["binned"].null_count == 3 and list(store.bins) == ["binned"]
    if not isinstance(values[0], bool):
        with pytest.raises(ColumnTypeError):
            rows(raw=[np.nan, 1.5], binned=values).save(tmp_path, mode="append")


@pytest.mark.parametrize("longer", [2.0**24 + 1, 2**24 + 1, 0.1 + 1e-12])
def test_digits_beyond_float32_are_not_lost(tmp_path, longer):
    narrow = np.array([0.1, 2.0**24], np.float32)
    rows(x=narrow).save(tmp_path / "raw")
    assert rows(x=[longer]).save(tmp_path / "raw", mode="append").to_arrow()["x"][2].as_py() == longer

    for name, categorical in (("discrete", ()), ("categorical", "x")):
        built(tmp_path / name, categorical, x=narrow)
        store = rows(x=[0.1, float(narrow[0])]).save(tmp_path / name, mode="append")
        assert store.to_arrow()["x"].to_pylist() == narrow[[0, 1, 0, 0]].tolist()
    store, (warning,) = told(rows(x=[longer]), tmp_path / "discrete")
    assert "1 in 'x'" in warning and isinstance(store.to_arrow()["x"][4].as_py(), str)
    with pytest.raises(DataError, match="its categories are float: round it"):
        rows(x=[longer]).save(tmp_path / "categorical", mode="append")
    assert codes(rows(x=[0.3]).save(tmp_path / "categorical", mode="append"), "x") == [1, 2, 1, 1, 3]


def test_concat_takes_bins_that_an_append_has_extended(tmp_path, device):
    new = [f"w{n}" for n in range(300)]
    before = built(tmp_path, c=["b", None, "a"])
    unsaved = rows(device, c=["w7", "z"]).bin(before.bins)
    after = rows(c=new).save(tmp_path, mode="append")
    for parts in ([before, after], [after, before]):
        both = ct.concat(parts)
        assert both.bins == after.bins and both.filter(col("c") != "a").count() == 302
        assert both.to_arrow() == pa.concat_tables(part.to_arrow() for part in parts)
    assert ct.concat([unsaved, after]).filter(col("c") == "w7").count() == 2
    with pytest.raises(ArgumentError, match="may stand for values that its bins lack"):
        ct.concat([unsaved.persist(), after]).filter(col("c") == "w7").count()


def test_a_categorical_feature_that_had_no_value_loses_none_silently(tmp_path):
    ds = ct.from_arrow(pa.table({"promo": pa.nulls(2)}))
    store = ds.bin(ds.fit_bins(categorical="promo")).save(path := tmp_path / "store")
    with pytest.raises(DataError, match="had no value when its bins were fitted"):
        ct.from_arrow(pa.table({"promo": ["A", "B"]})).save(path, mode="append")
    with pytest.raises(DataError, match="had no value when its bins were fitted"):
        store.with_columns(promo="Z").save(path, mode="update")
    assert ds.save(path, mode="append").count() == 4


@pytest.mark.parametrize(("prepared", "expected"), [(None, [0, 3]), (True, [None, 9])])
def test_steps_that_can_run_twice_are_repeated(tmp_path, prepared, expected):
    first, later = (ct.from_arrow(pa.table({"x": values})) for values in ([1, None], [None, 9]))
    first.with_columns(x=ct.col("x").clip(0, 3).fill_null(0)).save(tmp_path / "store")
    longer = later.save(tmp_path / "store", mode="append", prepared=prepared)
    assert longer.to_arrow()["x"].to_pylist() == [1, 0, *expected]


@pytest.mark.parametrize(
    ("first", "made", "later", "expected"),
    [
        (
            [datetime.date(2024, 1, 1)],
            col("x").cast(pa.timestamp("us")),
            [datetime.datetime(2024, 2, 1, 10, 30)],
            None,
        ),
        ([1.0, None], col("x").fill_null(-1).cast("int64"), [2**60 + 1, None], [2**60 + 1, -1]),
        (["a", None], col("x").fill_null("u"), [np.nan], ["u"]),
        (np.float32([1.5]), col("x").cast("float64"), [1234567.891], None),
        ([1, None], col("x").fill_null(1000), pa.array([5, None], pa.int8()), [5, 1000]),
        (np.array([0], "datetime64[s]"), col("x").cast("int64"), [datetime.date(1970, 1, 2)], [86_400]),
    ],
)
def test_repeated_steps_lose_nothing_to_the_type_that_the_source_had(tmp_path, first, made, later, expected):
    ct.from_arrow({"x": first}).with_columns(x=made).save(tmp_path / "store")
    store = ct.from_arrow({"x": later}).save(tmp_path / "store", mode="append")
    assert store.to_arrow()["x"].to_pylist()[len(first) :] == (expected or later)
