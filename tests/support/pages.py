"""Seeded random tables, and Parquet files of them as four writers make them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

NUMBER_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]
TYPES = [*NUMBER_TYPES, "date32", "timestamp[us]", "string", "binary", "bool"]


def random_column(random, type, rows):
    """Its distinct values, its runs and its nulls each range from none to all."""
    distinct = int(random.choice([1, 2, 7, 100, 300, 5_000, 10**9]))
    run = int(random.choice([1, 1, 3, 20, 700]))
    keys = np.repeat(random.integers(0, distinct, rows // run + 1), run)[:rows]
    if random.random() < 0.3:
        keys[: rows // 2] %= 3
    null_run, null_share = int(random.choice([1, 5, 300])), random.choice([0, 0, 0, 0.01, 0.5, 0.99, 1])
    nulls = np.repeat(random.random(rows // null_run + 1) < null_share, null_run)[:rows]
    if type in ("string", "binary"):
        return pa.array(["é" * (key % 5) + str(key) * (key > 0) for key in keys.tolist()], mask=nulls).cast(type)
    if type.startswith("float"):
        special = np.array([0.0, np.nan, -0.0, np.inf])
        values = np.where(keys % 7 == 3, special[keys // 7 % 4], (keys - 50) / 8).astype(type)
    elif type in NUMBER_TYPES:
        values = ((keys - 1) * int(random.choice([1, 0x0123456789ABCDEF]))).astype(type)
    else:
        values = {"bool": keys % 2 == 1, "date32": (keys % 50_000).astype("i4"), "timestamp[us]": keys}[type]
    return pa.array(values, mask=nulls).cast(type)


def random_table(random, rows, columns):
    types = random.choice(TYPES, columns).tolist()
    return pa.table({f"c{place}": random_column(random, type, rows) for place, type in enumerate(types)})


def _pick(random, *options):
    return options[random.integers(len(options))]


def by_pyarrow(random, table, path, group_rows):
    required = [field.with_nullable(bool(table[field.name].null_count)) for field in table.schema]
    pq.write_table(
        table.cast(pa.schema(required)) if random.random() < 0.4 else table,
        path,
        row_group_size=group_rows,
        compression=_pick(random, "none", "none", "snappy", "snappy", "zstd", "gzip", "brotli"),
        data_page_version=_pick(random, "1.0", "2.0"),
        data_page_size=_pick(random, 1, 300, 5_000, None),
        dictionary_pagesize_limit=_pick(random, 50, 2_000, None),
        write_batch_size=_pick(random, 37, 1_024),
        use_dictionary=_pick(random, True, True, False),
        write_page_checksum=_pick(random, True, False, False),
        write_statistics=_pick(random, True, False),
        write_page_index=_pick(random, True, False),
    )


def by_polars(random, table, path, group_rows):
    pytest.importorskip("polars").from_arrow(table).write_parquet(
        path,
        row_group_size=group_rows,
        compression=_pick(random, "uncompressed", "snappy", "zstd", "gzip"),
        data_page_size=_pick(random, 500, None),
    )


def by_duckdb(random, table, path, group_rows):
    with pytest.importorskip("duckdb").connect(config={"threads": 1}) as connection:
        codec = _pick(random, "uncompressed", "snappy", "zstd", "gzip")
        connection.from_arrow(table).write_parquet(str(path), compression=codec, row_group_size=group_rows)


def by_fastparquet(random, table, path, group_rows):
    fastparquet, pd = pytest.importorskip("fastparquet"), pytest.importorskip("pandas")
    masked = {pa.type_for_alias(name): name.title().replace("Ui", "UI") for name in NUMBER_TYPES[:8]}
    masked = {type: pd.api.types.pandas_dtype(name) for type, name in {**masked, pa.bool_(): "boolean"}.items()}
    frame = table.to_pandas(types_mapper=masked.get, date_as_object=False)
    for name, type in zip(table.column_names, table.schema.types, strict=True):
        if type == pa.string() and table[name].null_count < len(table) and random.random() < 0.5:
            frame[name] = frame[name].astype("category")
    codec = _pick(random, None, "SNAPPY", "ZSTD", "GZIP")
    fastparquet.write(str(path), frame, row_group_offsets=group_rows, compression=codec, write_index=False)


WRITERS = {"pyarrow": by_pyarrow, "polars": by_polars, "duckdb": by_duckdb, "fastparquet": by_fastparquet}


def give_up_on_short_groups(monkeypatch, rows):
    """The page reader then leaves the row groups of fewer `rows` to pyarrow."""
    from coltile.io.parquet.pages.chunks import ColumnChunks

    def read_pages(self, first_row, original=ColumnChunks._read_pages):
        self.check(-1 if self._records["rows"][0] < rows else 0)
        original(self, first_row)

    monkeypatch.setattr(ColumnChunks, "_read_pages", read_pages)


def shrink_windows(monkeypatch, page_bytes):
    """Small files then take the ways of large ones."""
    monkeypatch.setattr("coltile.io.parquet.pages.chunks.WHOLE_CHUNK_BYTES", 600)
    monkeypatch.setattr("coltile.io.parquet.pages.chunks.PAGE_BYTES", page_bytes)
