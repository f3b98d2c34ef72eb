"""An ordered category keeps its order: in comparisons, in its bins and in a store."""

import pandas as pd
import polars
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col, when
from coltile.errors import ArgumentError, ColumnTypeError, DataError

ORDER = ["low", "medium", "high", "extreme"]
LEVELS = ["high", "low", None, "medium", "high", "low"]


def frame(levels=LEVELS, order=ORDER):
    return pd.DataFrame({"level": pd.Categorical(levels, order, ordered=True)})


@pytest.fixture(params=["pandas", "polars", "parquet", "fastparquet", "store", "dask"])
def ds(request, tmp_path, device):
    options = {"device": device, "partition_rows": 2}
    match request.param:
        case "pandas":
            return ct.from_arrow(frame(), **options)
        case "polars":
            return ct.from_arrow(
                polars.DataFrame({"level": polars.Series(LEVELS, dtype=polars.Enum(ORDER))}), **options
            )
        case "parquet":
            frame().to_parquet(tmp_path / "rows.parquet", row_group_size=2)
            return ct.read_parquet(tmp_path / "rows.parquet", **options)
        case "fastparquet":
            pytest.importorskip("fastparquet").write(tmp_path / "rows.parquet", frame(), row_group_offsets=2)
            return ct.read_parquet(tmp_path / "rows.parquet", **options)
        case "store":
            return ct.import_arrow(frame(), tmp_path / "raw", **options)
    return ct.from_dask(pytest.importorskip("dask.dataframe").from_pandas(frame(), npartitions=2), **options)


def test_comparisons_and_codes_follow_the_order(ds, tmp_path):
    bins = ct.Bins.from_json(ds.fit_bins().to_json())
    assert bins["level"].categories.tolist() == ORDER
    stored = ds.bin(bins).save(tmp_path / "store")
    assert stored.codes().to_arrow()["level"].to_pylist() == [3, 1, 0, 2, 3, 1]
    pd.testing.assert_frame_equal(stored.to_arrow().to_pandas(), frame())
    for rows in (ds, ds.bin(bins), stored):
        assert rows.filter(col("level") >= "high").to_arrow()["level"].to_pylist() == ["high", "high"]
        assert rows.filter(col("level") < "extreme").count() == 5
        assert [side.count() for side in rows.split("level", "medium")] == [3, 3]
        with pytest.raises(ArgumentError, match="'hot' has no place among the ordered categories 'low', 'medium'"):
            rows.filter(col("level") > "hot").count()
    assert stored.describe().to_pylist()[0].items() >= {"min": "low", "max": "high"}.items()
    assert ds.describe().to_pylist()[0].items() >= {"min": "low", "max": "high"}.items()


def test_text_without_an_order_is_not_compared():
    ds = ct.from_arrow(frame())
    for expr in (col("level").fill_null("unknown") > "low", col("level") > col("level")):
        with pytest.raises(ColumnTypeError, match="accepts"):
            ds.filter(expr)
    assert ds.with_columns(level=col("level").fill_null("unknown")).to_arrow()["level"][2].as_py() == "unknown"


def test_an_order_that_a_file_or_an_append_has_lost_is_not_guessed(tmp_path):
    frame().to_parquet(tmp_path / "rows.parquet", use_dictionary=False)
    ct.from_arrow(frame()).save(tmp_path / "store")
    longer = ct.from_arrow({"level": ["high", "low"]}).save(tmp_path / "store", mode="append")
    for ds in (ct.read_parquet(tmp_path / "rows.parquet"), longer):
        assert ds.collect().to_arrow()["level"].to_pylist()[:6] == LEVELS
        with pytest.raises(ColumnTypeError, match="accepts"):
            ds.filter(col("level") > "low")


def test_pieces_with_some_of_the_categories_make_one_order_or_are_refused():
    def pieces(*orders):
        return ct.concat([ct.from_arrow(frame(order, order)) for order in orders])

    joined = pieces(["medium", "high"], ["low", "high"], ["low", "medium"])
    assert joined.fit_bins()["level"].categories.tolist() == ORDER[:3]
    assert pieces(["b", "d"], ["a", "c"]).collect().to_arrow()["level"].chunk(0).dictionary.to_pylist() == list(
        "abcd"
    )
    for orders in ((["low", "high"], ["high", "low"]), (["low", "high"], ["low", "medium"])):
        with pytest.raises(DataError, match="make no one order"):
            pieces(*orders).fit_bins()


def test_an_append_cannot_place_a_new_category(tmp_path):
    ds = ct.from_arrow(frame())
    ds.bin(ds.fit_bins()).save(tmp_path)
    assert (
        ct.from_arrow({"level": ["extreme"]}).save(tmp_path, mode="append").filter(col("level") > "high").count()
        == 1
    )
    with pytest.raises(DataError, match="place in the order low, medium, high, extreme is not known"):
        ct.from_arrow({"level": ["tepid"]}).save(tmp_path, mode="append")


def test_supervised_bins_join_only_neighbours():
    levels, events = [level for level in ORDER for _ in range(10)], [1, 9, 2, 8]
    rows = frame(levels).assign(y=[int(row < count) for count in events for row in range(10)])
    ds = ct.from_arrow(pa.table(rows))
    merged = ds.bin(ds.fit_bins("level")).histogram(weights="y").merge_bins("y", max_bins=2)
    assert sorted(map(sorted, merged["level"].groups)) == [["extreme", "high", "medium"], ["low"]]


ORDERS = {"text": ORDER, "numbers": [30, 10, 40, 20], "rising numbers": [1.5, 2.5, 3.5, 4.5]}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("stored", [False, True])
def test_choices_and_concat_keep_the_order(order, stored, device, tmp_path):
    low, medium, high, extreme = order
    rows = frame([high, low, None, medium, None, extreme], order).assign(n=range(6))
    ds, level, n = ct.from_arrow(rows, device=device, partition_rows=2), rows["level"], rows["n"]
    if stored:
        ds = ds.bin(ds.fit_bins("level")).save(tmp_path)
    chain = when(col("n") < 2).then(col("level")).when(col("n") < 4).then(low).otherwise(high)
    cases = [
        (col("level").fill_null(medium), level.fillna(medium)),
        (col("level").fill_null(col("level").shift(1)), level.ffill()),
        (when(col("n") > 3).then(low).otherwise(col("level")), level.mask(n > 3, low)),
        (when(col("n") < 4).then(col("level")), level.where(n < 4)),
        (chain, level.mask(n >= 2, low).mask(n >= 4, high)),
    ]
    for expr, expected in cases:
        made = ds.with_columns(level=expr).select("level")
        assert ds.filter(expr >= medium).count() == (expected >= medium).sum()
        for each, wanted in ((made, expected), (ct.concat([made, made]), pd.concat([expected, expected]))):
            pd.testing.assert_series_equal(each.to_arrow().to_pandas()["level"], wanted, check_index=False)
            assert each.filter(col("level") < high).count() == (wanted < high).sum()
            binned = each.bin(ct.Bins.from_json(each.fit_bins().to_json()))
            assert binned.filter(col("level") < high).count() == (wanted < high).sum()
            assert binned.collect().to_arrow()["level"].to_pylist() == pa.array(wanted).to_pylist()
            codes = binned.codes().to_arrow()["level"].to_numpy()
            assert (codes.argsort(kind="stable") == wanted.cat.codes.to_numpy().argsort(kind="stable")).all()


def test_numbers_in_another_order_are_not_ranked_by_value(tmp_path):
    ds = ct.from_arrow(frame([10, 30, None], [30, 10, 20]).assign(other=15))
    for expr in (col("level") > 15, col("level") > col("other"), col("level").clip(0, 20) == 20):
        with pytest.raises(ArgumentError, match="ordered categories 30, 10, 20"):
            ds.filter(expr).count()
    assert ds.describe().to_pylist()[0].items() >= {"min": "30", "max": "10", "mean": 20}.items()
    assert ds.filter(col("level").cast("int64") > 15).to_arrow()["level"].to_pylist() == [30]
    assert ds.with_columns(level=col("level").fill_null(0)).to_arrow()["level"].to_pylist() == [10, 30, 0]
    ds.select("level").save(tmp_path)
    with pytest.raises(DataError, match="make no one order"):
        ct.from_arrow(frame([10], [10, 20, 30])).save(tmp_path, mode="append")
    longer = ct.from_arrow({"level": [20, 5]}).save(tmp_path, mode="append")
    assert longer.collect().to_arrow()["level"].to_pylist() == [10, 30, None, 20, 5]
    assert not longer.schema.field("level").type.ordered
