"""No footer, Arrow file or manifest ends the process or gives a bare error."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.errors import DataError
from tests.support import footers

TABLE = pa.table({"secret": [1, 2, 3], "x": [4, 5, 6], "s": list("abc"), "flag": [True, False, None]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "mutants"),
    [
        ("parquet", 500),
        ("wide", 200),
        ("plain", 100),
        ("remote", 100),
        pytest.param("shim", 60, marks=pytest.mark.shim),
        ("delta", 60),
        ("checkpoint", 400),
        ("ipc", 260),
        ("manifest", 500),
    ],
)
def test_damaged_metadata_gives_rows_or_an_error_of_coltiles(route, mutants):
    if route in ("delta", "checkpoint"):
        pytest.importorskip("deltalake")
    command = [sys.executable, "-m", "tests.support.metadata_fuzzing", route, "0", str(mutants)]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]
    outcomes = json.loads(ended.stdout)
    assert min(outcomes["rows"], outcomes["DataError"]) > mutants // 20


@pytest.mark.slow
def test_each_flipped_bit_of_a_footer_gives_pyarrows_values_or_a_data_error(tmp_path):
    pq.write_table(TABLE.select(["x"]), path := tmp_path / "a", store_schema=False)
    data, outcomes = path.read_bytes(), set()
    for bit in range(8 * footers.footer_start(data), 8 * len(data)):
        path.write_bytes(data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :])
        try:
            found = ct.read_parquet(path, device="cpu").to_arrow()
        except DataError as error:
            outcomes.add(str(path) in str(error))
        else:
            outcomes.add("rows")
            if found.columns != [TABLE["x"]]:
                assert found.columns == pq.ParquetFile(path).read().columns, bit
    assert outcomes == {True, "rows"}


def test_a_footer_with_spelled_out_ids_and_unknown_fields_is_read(tmp_path, device):
    def extend(footer):
        for struct in list(footers.structs_in(footers.STRUCT, footer))[::3]:
            if len(struct) > 1:
                struct[77] = footers.LIST, (footers.STRUCT, [{1: (footers.DOUBLE, bytes(8))}])

    pq.write_table(TABLE, path := tmp_path / "a", row_group_size=2)
    path.write_bytes(footers.rewritten(path.read_bytes(), extend))
    assert ct.read_parquet(path, device=device).to_arrow() == TABLE


def write_encrypted(path, **options):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, master):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration(footer_key="a", column_keys={"b": ["secret"]}, **options)
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    pq.write_table(TABLE, path, encryption_properties=properties)
    return path


@pytest.mark.parametrize("wide_columns", [1, 512])
def test_a_file_with_an_encrypted_column_gives_its_plain_ones(tmp_path, device, monkeypatch, wide_columns):
    monkeypatch.setattr("coltile.io.parquet.footers._WIDE_COLUMNS", wide_columns)
    rows = ct.read_parquet(write_encrypted(tmp_path / "a", plaintext_footer=True), device=device)
    assert rows.select("x", "s", "flag").to_arrow() == TABLE.drop_columns("secret")
    with pytest.raises(DataError, match=r"column 'secret' of .*a is encrypted: leave it out"):
        rows.to_arrow()


def test_an_encrypted_footer_is_refused(tmp_path):
    with pytest.raises(DataError, match="it is encrypted: decrypt it"):
        ct.read_parquet(write_encrypted(tmp_path / "a"))


def test_a_summary_of_other_files_is_refused_and_passed_over_in_their_folder(tmp_path):
    pq.write_to_dataset(TABLE, tmp_path, basename_template="part-{i}.parquet", metadata_collector=(found := []))
    pq.write_metadata(TABLE.schema, tmp_path / "_metadata", metadata_collector=found)
    assert ct.read_parquet(tmp_path).to_arrow() == TABLE
    with pytest.raises(DataError, match=r"_metadata only describes rows .* such as 'part-0\.parquet'"):
        ct.read_parquet(tmp_path / "_metadata")
