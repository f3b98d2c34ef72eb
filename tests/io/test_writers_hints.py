"""What a file's writer said about it: row labels, categories, zones, long decimals and row counts."""

import json
from decimal import Decimal
from functools import partial

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import coltile as ct
from coltile import col
from coltile.errors import DataError

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")


def by_fastparquet(frame, path, **options):
    pytest.importorskip("fastparquet")
    frame.to_parquet(path, engine="fastparquet", **options)


def by_dask(frame, path, **options):
    dd.from_pandas(frame, 2).to_parquet(path, **options)


def by_duckdb(frame, path):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.from_arrow(pa.table(frame)).write_parquet(str(path))


def by_polars(frame, path):
    pl.from_arrow(pa.table(frame)).write_parquet(path)


def by_pyarrow(frame, path, **options):
    pq.write_table(pa.table(frame), path, **options)


def by_coltile(frame, path):
    ct.from_arrow(frame, device="cpu").write_parquet(path)


FRAME_WRITERS = [pd.DataFrame.to_parquet, by_dask, by_fastparquet]


# Row labels


@pytest.mark.parametrize("writer", FRAME_WRITERS)
def test_an_unnamed_index_is_no_feature_and_a_named_one_is_a_column(tmp_path, writer):
    frame = pd.DataFrame({"noise": [0.5, 0.1, 0.3], "y": [0, 0, 1]}, index=[2, 3, 7])
    writer(frame, tmp_path / "unnamed")
    writer(frame.rename_axis("id"), tmp_path / "named")
    assert list(ct.read_parquet(tmp_path / "unnamed").fit_bins()) == ["noise", "y"]
    assert ct.read_parquet(tmp_path / "named").to_arrow()["id"].to_pylist() == [2, 3, 7]
    (label,) = set(pq.read_table(tmp_path / "unnamed").column_names) - {"noise", "y"}
    assert ct.read_parquet(tmp_path / "unnamed", columns=label).to_arrow()[label].to_pylist() == [2, 3, 7]


@pytest.mark.parametrize("writer", [by_duckdb, by_polars, by_pyarrow])
def test_dasks_index_stays_out_after_another_program_has_copied_it(tmp_path, writer):
    by_dask(pd.DataFrame({"x": [5, 6]}), tmp_path / "dask")
    table = pq.read_table(tmp_path / "dask").replace_schema_metadata()
    writer(table, tmp_path / "copy")
    assert "__null_dask_index__" in table.column_names
    assert ct.read_parquet(tmp_path / "copy").schema.names == ct.from_arrow(table).schema.names == ["x"]


def through_a_file(writer):
    def read(frame, folder):
        writer(frame, folder / "frame")
        return ct.read_parquet(folder / "frame", partition_rows=2)

    return read


def through_feather(frame, folder):
    feather.write_feather(frame, folder / "frame", chunksize=2)
    return ct.import_arrow(folder / "frame", folder / "store")


ROUTES = {
    "from_arrow": lambda frame, folder: ct.from_arrow(frame),
    "an Arrow table": lambda frame, folder: ct.from_arrow(pa.table(frame)),
    "import_arrow": lambda frame, folder: ct.import_arrow(frame, folder / "store"),
    "Feather": through_feather,
    "from_dask": lambda frame, folder: ct.from_dask(dd.from_pandas(frame, 2, sort=False)),
    "pandas' file": through_a_file(partial(pd.DataFrame.to_parquet, row_group_size=3)),
    "a file for pyarrow to decode": through_a_file(partial(pd.DataFrame.to_parquet, compression="lz4")),
    "fastparquet's file": through_a_file(by_fastparquet),
    "Dask's files": through_a_file(by_dask),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("ids", [range(1, 6), range(5), range(-4, 10, 3), [2, 3, 7, 8, 20], list("abcde")], ids=str)
def test_a_named_index_is_a_column_by_every_route(tmp_path, route, ids):
    frame = pd.DataFrame({"x": [0.5, 0.1, 0.3, 0.2, 0.9]}, pd.Index(ids, name="id"))
    rows = ROUTES[route](frame, tmp_path)
    assert rows.to_arrow().to_pydict() == {"x": frame["x"].tolist(), "id": list(ids)}
    assert rows.select("id").take([4, 1]).to_arrow()["id"].to_pylist() == [ids[4], ids[1]]


@pytest.mark.parametrize("route", ROUTES)
def test_an_unnamed_range_is_no_column_by_any_route(tmp_path, route):
    assert ROUTES[route](pd.DataFrame({"x": [5, 6, 7]}), tmp_path).schema.names == ["x"]


def test_files_with_a_range_and_with_stored_ids_make_one_column(tmp_path, device):
    for number, ids in enumerate([range(1, 4), [9, 5, 7], range(20, 14, -2)]):
        pd.DataFrame({"x": [1, 2, 3]}, pd.Index(ids, name="id")).to_parquet(tmp_path / str(number))
    rows, ids = ct.read_parquet(tmp_path, device=device, partition_rows=4), [1, 2, 3, 9, 5, 7, 20, 18, 16]
    assert rows.to_arrow()["id"].to_pylist() == ids
    assert rows.fit_bins() == ct.from_arrow({"x": [1, 2, 3] * 3, "id": ids}).fit_bins()
    assert rows.bin(rows.fit_bins()).filter(col("id").raw() == 18).count() == 1


def test_a_range_that_has_outlived_a_filter_gives_no_wrong_ids(tmp_path):
    table = pa.table(pd.DataFrame({"x": [5, 6, 7]}, pd.RangeIndex(1, 4, name="id"))).slice(1)
    pq.write_table(table, tmp_path / "a")
    for rows in (ct.from_arrow(table), ct.read_parquet(tmp_path), ct.import_arrow(table, tmp_path / "store")):
        assert rows.to_arrow().to_pydict() == {"x": [6, 7]}
    assert ct.open_store(tmp_path / "store").schema.names == ["x"]


def test_the_keys_of_a_group_by_are_columns_and_can_be_joined_on():
    frame = pd.DataFrame({"shop": list("abab"), 0: [1, 1, 1, 2], "x": [1.0, 2.0, 3.0, 4.0]})
    means = frame.groupby(["shop", 0])["x"].mean().to_frame("mean")
    assert ct.from_arrow(frame).join(means, on=["shop", "0"]).to_arrow()["mean"].to_pylist() == [2, 2, 2, 4]
    lazy = dd.from_pandas(frame.rename(columns=str), 2).groupby(["shop", "0"]).sum()
    assert ct.from_dask(lazy).to_arrow().sort_by("x").to_pylist()[0] == {"x": 2, "shop": "b", "0": 1}
    assert ct.from_arrow(frame.groupby("shop")[["x"]].agg(["max"])).to_arrow()["shop"].to_pylist() == ["a", "b"]
    assert ct.from_arrow(frame.set_index(0)).schema.names == ["shop", "x", "0"]
    assert ct.from_arrow(frame.set_index("shop", append=True)).schema.names == ["0", "x", "shop"]
    assert ct.from_arrow(frame.set_index("shop", drop=False)).schema.names == ["shop", "0", "x"]


def test_a_column_named_index_is_a_column(tmp_path):
    for number, writer in enumerate(FRAME_WRITERS):
        writer(pd.DataFrame({"index": [4, 5, 6]}, index=[2, 3, 7]), tmp_path / str(number))
    assert ct.read_parquet(tmp_path).to_arrow().to_pydict() == {"index": [4, 5, 6] * 3}


# Categories


@pytest.mark.parametrize("writer", [*FRAME_WRITERS, by_pyarrow, by_coltile])
def test_a_category_of_numbers_or_times_is_categorical_as_from_arrow(tmp_path, device, writer):
    values = pd.Series(np.arange(2000) % 1000 * 7, dtype="Int64").mask(lambda each: each == 14)
    frame = pd.DataFrame(
        {
            "int": pd.Categorical(values.astype(object), values.dropna().unique().astype("int64")),
            "float": pd.Categorical(values.astype("float64") / 2, ordered=True),
            "time": pd.Categorical(pd.to_datetime(np.arange(2000) % 300, unit="D").as_unit("us")),
            "plain": np.arange(2000.0),
        }
    )
    writer(frame, tmp_path / "frame")
    rows, reference = ct.read_parquet(tmp_path / "frame", device=device, partition_rows=700), ct.from_arrow(frame)
    bins = rows.fit_bins()
    assert bins == reference.fit_bins() and bins["plain"].categories is None
    assert bins["int"].categories.tolist() == [7 * number for number in range(1000) if number != 2]
    assert rows.bin(bins).codes().to_arrow() == reference.bin(bins).codes().to_arrow()
    assert rows.save(tmp_path / "store").to_arrow().to_pydict() == pa.table(frame).to_pydict()
    assert rows.schema.field("float").type.ordered and len(rows.to_arrow().to_pandas()["int"].cat.categories) == 999


@pytest.mark.parametrize("writer", [*FRAME_WRITERS, by_pyarrow, by_coltile])
def test_ordered_numbers_are_not_ranked_by_where_they_first_turn_up(tmp_path, writer):
    writer(pd.DataFrame({"stars": pd.Categorical([3, 1, None, 2, 3], [1, 2, 3], ordered=True)}), tmp_path / "a")
    rows = ct.read_parquet(tmp_path / "a", device="cpu")
    assert rows.fit_bins()["stars"].categories.tolist() == [1, 2, 3]
    assert rows.filter(col("stars") > 1).to_arrow()["stars"].to_pylist() == [3, 2, 3]


def test_an_order_of_numbers_that_a_file_cannot_keep_is_left_out(tmp_path):
    by_coltile(pd.DataFrame({"rank": pd.Categorical([1, 3, 2], [3, 2, 1], ordered=True)}), tmp_path / "a")
    rows = ct.read_parquet(tmp_path / "a", device="cpu")
    assert not rows.schema.field("rank").type.ordered and rows.to_arrow()["rank"].to_pylist() == [1, 3, 2]


def test_a_category_of_numbers_still_serves_as_numbers(tmp_path, device):
    frame = pd.DataFrame({"k": np.arange(200, dtype=np.int32) % 20 * 3, "x": np.arange(200.0)})
    frame.to_parquet(tmp_path / "plain")
    frame.astype({"k": "category"}).to_parquet(tmp_path / "category")
    plain, category = (ct.read_parquet(tmp_path / name, device=device) for name in ("plain", "category"))
    numeric_bins, x_bins = plain.fit_bins(), plain.fit_bins("x")
    for use in (
        lambda rows: rows.with_columns(z=col("k") * 2 + col("k").rolling(3).sum()).filter(col("k") > 30),
        lambda rows: rows.with_columns(z=col("k").cast("float32"), w=col("k").is_in([3]), v=col("k").shift()),
        lambda rows: rows.map_batches(lambda columns: {"z": columns["k"] + 1}, reads="k", adds={"z": "int64"}),
        lambda rows: rows.sample(0.5, key="k"),
        lambda rows: rows.kfold(3, key="k")[0][1],
        lambda rows: rows.kfold(3, stratify="k")[0][1],
        lambda rows: rows.split("k", 30)[0],
        lambda rows: rows.bin(numeric_bins),
    ):
        assert use(category).codes().to_arrow().to_pydict() == use(plain).codes().to_arrow().to_pydict()
    sums = [rows.bin(x_bins).histogram(weights="k")["x"].sums["k"].tolist() for rows in (plain, category)]
    assert sums[0] == sums[1]
    matrices = [np.asarray(rows.collect().to_device("cpu").to_layout("row")).tolist() for rows in (plain, category)]
    assert matrices[0] == matrices[1]
    assert np.asarray(category.collect().to_device("cpu")["k"]).tolist() == frame["k"].tolist()
    plain.save(tmp_path / "store")
    assert category.save(tmp_path / "store", mode="append").to_arrow()["k"].to_pylist() == frame["k"].tolist() * 2


def test_a_category_of_numbers_is_a_label_for_every_trainer(tmp_path):
    pytest.importorskip("lightgbm")
    from coltile.interop import lightgbm, xgboost

    frame = pd.DataFrame({"x": np.arange(200.0), "y": np.arange(200) // 100})
    frame.astype({"y": pd.CategoricalDtype([1, 0])}).iloc[::-1].to_parquet(tmp_path / "a")
    rows = ct.read_parquet(tmp_path / "a")
    binned = rows.bin(rows.fit_bins("x"))
    for trainer, params in ((lightgbm, {"objective": "binary", "verbose": -1}), (xgboost, {})):
        model = trainer.train(params, binned, label="y", num_boost_round=10)
        assert (model.predict(frame) > 0.5).tolist() == frame["y"].astype(bool).tolist()


def test_a_category_that_became_hive_folders_is_categorical(tmp_path, device):
    pd.DataFrame({"x": [1, 2, 3], "k": pd.Categorical([10, 20, 30])}).to_parquet(tmp_path, partition_cols=["k"])
    rows = ct.read_parquet(tmp_path, device=device)
    assert rows.fit_bins()["k"].categories.tolist() == rows.to_arrow()["k"].to_pylist() == [10, 20, 30]


def test_notes_that_are_stale_or_malformed_change_nothing(tmp_path):
    table = pa.table(pd.DataFrame({"k": pd.Categorical([1, 2])}))
    pq.write_table(table.set_column(0, "k", pa.array([1, 2])), tmp_path / "stale")
    zoned = {"name": "t", "pandas_type": "datetimetz", "metadata": {"timezone": "tzfile('x')"}}
    for number, notes in enumerate(["{", "[1]", '{"columns": [3]}', json.dumps({"columns": [zoned]})]):
        table = pa.table({"k": [1, 2], "t": pa.array([1, 2], pa.timestamp("us", "UTC"))})
        with pq.ParquetWriter(tmp_path / str(number), table.schema, store_schema=False) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({"pandas": notes})
        assert ct.read_parquet(tmp_path / str(number)).to_arrow() == table
    assert ct.read_parquet(tmp_path / "stale").schema.types == [pa.int64()]


@pytest.mark.parametrize("writer", [*FRAME_WRITERS, partial(by_pyarrow, use_deprecated_int96_timestamps=True)])
def test_zones_and_durations_are_as_pandas_had_them(tmp_path, device, writer):
    frame = pd.DataFrame(
        {
            "zoned": pd.to_datetime(["2024-01-01 00:30", None, "2024-06-01 23:00"]).tz_localize("Asia/Tokyo"),
            "span": pd.to_timedelta([3, None, -40], "D").as_unit("ns"),
        }
    )
    writer(frame, tmp_path / "frame")
    found = ct.read_parquet(tmp_path / "frame", device=device).to_arrow()
    assert found["zoned"].type.tz == "Asia/Tokyo" and found.to_pydict() == pa.table(frame).to_pydict()


# Decimals


def decimals(first, type):
    return pa.table({"id": pa.array([*(Decimal(first + step) for step in range(6)), None], type)})


@pytest.mark.parametrize("first", [10**18, -(10**18), 2**53 - 2])
@pytest.mark.parametrize("writer", [by_pyarrow, by_duckdb, by_polars, None])
def test_long_decimal_ids_stay_apart(tmp_path, device, writer, first):
    table = decimals(first, pa.decimal128(38, 0))
    if writer is not None:
        writer(table, tmp_path / "ids")
    rows = ct.read_parquet(tmp_path / "ids", device=device) if writer else ct.from_arrow(table, device=device)
    assert rows.to_arrow()["id"].to_pylist() == [*range(first, first + 6), None]
    assert rows.bin(rows.fit_bins()).codes().to_arrow()["id"].to_pylist() == [1, 2, 3, 4, 5, 6, 0]


@pytest.mark.parametrize("type", [pa.decimal64(18, 0), pa.decimal128(18, 0), pa.decimal256(60, 0)])
def test_long_ids_of_any_width_and_in_one_file_of_several(tmp_path, type):
    by_pyarrow(decimals(1, pa.decimal128(9, 0)), tmp_path / "a")
    by_pyarrow(decimals(10**17, type), tmp_path / "b", store_decimal_as_integer=True, row_group_size=6)
    by_pyarrow({"id": [7]}, tmp_path / "c")
    expected = [*range(1, 7), None, *range(10**17, 10**17 + 6), None, 7]
    assert ct.read_parquet(tmp_path).to_arrow()["id"].to_pylist() == expected
    assert ct.from_arrow(decimals(10**17, type)).to_arrow()["id"].to_pylist() == expected[7:14]


def test_decimals_that_float64_holds_stay_float64_without_a_word(tmp_path):
    third = pa.array([Decimal("0." + "3" * 18)] * 7, pa.decimal128(38, 18))
    by_pyarrow(decimals(2**53 - 5, pa.decimal128(38, 0)).append_column("third", third), tmp_path / "a")
    assert ct.read_parquet(tmp_path).schema.types == [pa.float64()] * 2


def without_statistics(table, folder):
    by_pyarrow(table, folder / "a", write_statistics=False)
    return ct.read_parquet(folder / "a")


def with_statistics(table, folder):
    by_pyarrow(table, folder / "a")
    return ct.read_parquet(folder / "a")


DECIMAL_ROUTES = [
    with_statistics,
    without_statistics,
    lambda table, folder: ct.from_arrow(table),
    lambda table, folder: ct.from_dask(dd.from_pandas(table.to_pandas(types_mapper=pd.ArrowDtype), 3)),
    lambda table, folder: ct.import_arrow(table.to_reader(2), folder / "store"),
]


@pytest.mark.parametrize("route", DECIMAL_ROUTES)
def test_long_ids_stay_apart_by_every_route_even_after_short_ones(tmp_path, route):
    table = pa.concat_tables([decimals(first, pa.decimal128(38, 0)) for first in (1, 2**60)])
    assert route(table, tmp_path).to_arrow()["id"].to_pylist() == table["id"].to_pylist()


@pytest.mark.parametrize("route", DECIMAL_ROUTES)
@pytest.mark.parametrize(("first", "scale"), [(10**20, 0), (2**60, 9), (Decimal(2**60) + Decimal("0.5"), 9)])
def test_ids_past_int64_or_with_a_scale_are_exact_or_refused(tmp_path, route, first, scale):
    table = decimals(first, pa.decimal128(38, scale))
    if first == 2**60 and route in (with_statistics, DECIMAL_ROUTES[2]):
        assert route(table, tmp_path).to_arrow()["id"].to_pylist() == table["id"].to_pylist()
        return
    with pytest.raises(DataError, match=r"column 'id' .* would merge .*cast ids to text"):
        route(table, tmp_path).to_arrow()


def test_decimals_that_no_type_holds_stop_only_the_jobs_that_read_them(tmp_path):
    by_pyarrow(decimals(10**18, pa.decimal128(38, 0)).append_column("x", [range(7)]), tmp_path / "a")
    by_pyarrow({"id": [0.5], "x": [7]}, tmp_path / "b")
    assert ct.read_parquet(tmp_path, columns="x").to_arrow()["x"].to_pylist() == list(range(8))
    with pytest.raises(DataError, match=r"column 'id' of .*b does not fit"):
        ct.read_parquet(tmp_path).to_arrow()


# Row counts


def recounted(path, total, group):
    """A file of six rows, with other counts in its footer."""
    fastparquet = pytest.importorskip("fastparquet")
    by_pyarrow({"x": range(6), "s": list("abcabc")}, path)
    data, footer = path.read_bytes(), fastparquet.ParquetFile(path).fmd
    footer.num_rows, footer.row_groups[0].num_rows = total, group
    text = bytes(footer.to_bytes())
    body = data[: -8 - int.from_bytes(data[-8:-4], "little")]
    path.write_bytes(body + text + len(text).to_bytes(4, "little") + b"PAR1")
    assert pq.read_metadata(path).num_rows == total
    return path


@pytest.mark.parametrize("total", [0, 2, 100])
def test_the_row_groups_tell_the_rows_whatever_the_total_says(tmp_path, device, total):
    rows = ct.read_parquet(recounted(tmp_path / "a", total, 6), device=device)
    assert rows.count() == 6 and rows.to_arrow().to_pydict() == {"x": [*range(6)], "s": list("abcabc")}


@pytest.mark.parametrize("claimed", [0, 4, 9, -1])
def test_a_row_group_that_miscounts_its_rows_is_refused(tmp_path, claimed):
    with pytest.raises(DataError, match=f"a is damaged: row group 0 claims {claimed} rows and holds 6"):
        ct.read_parquet(recounted(tmp_path / "a", 6, claimed))
