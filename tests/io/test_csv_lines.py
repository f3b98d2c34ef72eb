"""import_csv drops, merges and splits no row, and reads real writers' files as they were meant."""

import csv
import logging
import random
import re

import pyarrow as pa
import pyarrow.csv
import pytest

import coltile as ct
from coltile.errors import DataError, Remedy, pieces_of

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")

TEXT = "id,city,price\n1,Bern,1.5\n2,Oslo,\n3,Rome,2.5\n"
ROWS = {"id": [1, 2, 3], "city": ["Bern", "Oslo", "Rome"], "price": [1.5, None, 2.5]}
MANY = "".join(f"{n},plain\n" for n in range(3000))
"""More rows than a guess looks at."""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.csv"


@pytest.fixture
def load(path):
    def load(content=None, **options):
        if content is not None:
            path.write_bytes(content.encode())
        return ct.import_csv(path, path.with_name("store"), mode="overwrite", **options).to_arrow().to_pydict()

    return load


def remedies(message):
    return [{piece.option: piece.value} for piece in pieces_of(message) if isinstance(piece, Remedy)]


# Real writers


def by_pandas(table, path, separator):
    table.to_pandas().to_csv(path, sep=separator, index=False)


def by_pandas_on_windows(table, path, separator):
    table.to_pandas().to_csv(path, sep=separator, index=False, lineterminator="\r\n", encoding="utf-8-sig")


def by_polars(table, path, separator):
    pytest.importorskip("polars").from_arrow(table).write_csv(path, separator=separator)


def by_duckdb(table, path, separator):
    with pytest.importorskip("duckdb").connect() as connection:
        connection.from_arrow(table).write_csv(str(path), sep=separator)


def by_pyarrow(table, path, separator):
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(delimiter=separator))


WRITERS = [by_pandas, by_pandas_on_windows, by_polars, by_duckdb, by_pyarrow]


@pytest.mark.parametrize("write", WRITERS)
def test_two_apostrophes_swallow_no_rows(load, path, write):
    titles = [f"Song {n}" for n in range(500)]
    titles[20], titles[400] = "'Til Dawn", "Keep Rollin'"
    write(table := pa.table({"id": range(500), "title": titles, "plays": range(500)}), path, ",")
    assert load() == table.to_pydict()
    assert load(quote='"') == table.to_pydict()


PIECES = [*"\"\"'',;\t|\\# ", "\n", "\r\n", "\n\n", "\n \n", "a", "word", "é", "sep=;", '\\"', "\x1a", "\u2028"]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.slow
def test_any_text_comes_back_from_a_real_writer(load, path, write, separator):
    draw = random.Random(f"{write.__name__}{separator}")
    for pieces in PIECES, draw.sample(PIECES, 3):
        first, last = (["".join(draw.choices(pieces, k=draw.randint(1, 4))) for _ in range(30)] for _ in range(2))
        table = pa.table({"first": first, "two\nlines": range(30), "last": last})
        write(table, path, separator)
        assert load() == table.to_pydict()


@pytest.mark.parametrize("write", WRITERS)
def test_the_nulls_of_a_single_column_are_rows(load, path, write):
    write(table := pa.table({"x": [None, 1.5, None, None, 2.5]}), path, ",")
    assert load() == table.to_pydict()


# Files that mean the same as a clean one


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\n" + TEXT.replace(",", ";"),
        '\ufeff"sep=~"\r\n' + TEXT.replace(",", "~"),
        TEXT.replace("\n2", "\n   \n2"),
        TEXT.replace(",", "\t").replace("\n2", "\n \n2") + " ",
        TEXT.replace("\n", "\r\n", 2),
        TEXT.replace("5\n", "5\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "\r\r\n"),
        TEXT.replace("\n", "\n\n"),
        "\n \n" + TEXT,
        ",,\n" + TEXT,
        TEXT + "\x1a",
        TEXT.replace("\n", ",\n").replace("price,", "price"),
        TEXT.replace("Bern", ' "Bern" '),
        "Report,,\n" + TEXT,
        "Report,,\n,,\n" + TEXT,
        "Report\n" + TEXT,
        "Exported,2024-01-01,\n" + TEXT,
        "# Exported: 2024-01-01\n# By: A, B\n" + TEXT,
        "Account:,123\nBank:,ABC\nFrom:,today\nTo:,today\nNote\n\n" + TEXT,
        TEXT + ",,\n,,\n",
        TEXT.replace("\n2", '\n"","",""\n,\n2'),
        TEXT.replace("\n2", "\nid,city,price\n2"),
        TEXT.replace("\n2", '\n\ufeff"id","city","price"\r\n2'),
        TEXT.replace("\n1", "\n--,----,-----\n1"),
        TEXT.replace("\n", ",\n"),
        TEXT.replace("\n", ",,,\n"),
        TEXT.replace("price", "price,"),
        "," + TEXT.replace("\n", "\n,"),
        TEXT.replace(",", ", "),
        TEXT.replace(",", ", ").replace("Rome", '"Rome"').replace("id, city, ", "id,city,"),
        TEXT.replace(",", "   | "),
        TEXT.replace("id,city", " id ,city "),
        re.sub(r"([A-Za-z]+)", r"'\1'", TEXT),
        "Report\n\nBy me\n" + TEXT,
        "Report,,\n,,\nBy me,,\n\n" + TEXT,
        "# Mine\n" + TEXT.replace(",\n", ",NA\n").replace(",", " "),
        ' id  city   price\r\n  1  "Bern"   1.5 \r\n  2  Oslo      NA\r\n  3  Rome     2.5',
    ],
)
def test_untidy_lines_give_the_rows_of_the_clean_file(load, content):
    assert load(content) == ROWS


@pytest.mark.parametrize(
    ("notes", "skip_rows"), [("sep=,\n", 1), ('"open\nnote\n', 2), ('"two\nlines",,\n', 1), ("note\n\n", 1)]
)
def test_notes_are_skipped_whatever_they_hold(load, notes, skip_rows):
    assert load(notes + TEXT, skip_rows=skip_rows) == ROWS


def test_mending_the_lines_leaves_quoted_text_alone(load):
    assert load('"a\r\nb",n\n"x\r\n \n\ry",1\r\n \nz,2') == {"a\r\nb": ["x\r\n \n\ry", "z"], "n": [1, 2]}


@pytest.mark.parametrize(
    ("field", "options", "expected"),
    [
        (r'"say \"a,b\" \\"', {}, 'say "a,b" \\'),
        ('"C:\\a,\\"', {}, "C:\\a,\\"),
        ('5\\" nail', {}, '5\\" nail'),
        ('5" nail', {}, '5" nail'),
        ("'a,b''s'", {"quote": "'"}, "a,b's"),
        ("~a,b~", {"quote": "~"}, "a,b"),
        ('"a"', {"quote": ""}, '"a"'),
    ],
)
def test_the_first_quote_can_come_late(load, field, options, expected):
    columns = load(f"n,x\n{MANY}0,{field}\n1,end\n", **options)
    assert columns["x"][2999:] == ["plain", expected, "end"]


@pytest.mark.parametrize("seed", range(12))
def test_text_comes_back_wherever_the_blocks_end(load, path, seed):
    draw = random.Random(seed)
    pieces = draw.sample(PIECES, 6)
    rows = [[n, *("a" + "".join(draw.choices(pieces, k=draw.randint(0, 30))) for _ in "xy")] for n in range(4000)]
    with open(path, "w", newline="", encoding="utf-8") as file:
        quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(file, delimiter=draw.choice(",;\t|"), quoting=quoting).writerows([["n", "x", "y"], *rows])
    assert list(map(list, zip(*load(memory="8MiB").values(), strict=True))) == rows


def test_blank_lines_in_a_single_column_are_nulls_wherever_the_blocks_end(load):
    values = [n if n % 9 == 8 else None for n in range(90_000)]
    assert load("x\r\n" + "".join(f"{value or ''}\r\n" for value in values) + "\r\n", memory="8MiB") == {
        "x": values
    }


# Separators and headers


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,y\na,b\n", {"x": ["a"], "y": ["b"]}),
        ("Report,,\nx,y,z\na,b,c\n", {"x": ["a"], "y": ["b"], "z": ["c"]}),
        ("Report\n\nx,y\na,b\n", {"x": ["a"], "y": ["b"]}),
        ("word\nthe\nword\n", {"word": ["the", "word"]}),
        ("note\nfine\nwell, yes\nno\n", {"note": ["fine", "well, yes", "no"]}),
        ("x\n1\nx\n2\n", {"x": [1, 2]}),
        ("1,2\n3,4\n", {"column0": [1, 3], "column1": [2, 4]}),
        ("Rome|7|\nOslo|8|\n", {"column0": ["Rome", "Oslo"], "column1": [7, 8]}),
        ("# made today\n7,a\n8,b\n", {"column0": [7, 8], "column1": ["a", "b"]}),
        ("1,5;2,5\n3,5;4,5\n", {"column0": [1.5, 3.5], "column1": [2.5, 4.5]}),
        ("Name;Price, net\na;1,5\n", {"Name": ["a"], "Price, net": [1.5]}),
        ("Last, first\tn\nDoe, Jo\t1\n", {"Last, first": ["Doe, Jo"], "n": [1]}),
        ("land,2023,2024\nPeru,5,6.5\n", {"land": ["Peru"], "2023": [5], "2024": [6.5]}),
        ("id,0,1,2\n9,5,6,3\n", {"id": [9], "0": [5], "1": [6], "2": [3]}),
        ("shop,2024-01-31\na,5\n", {"shop": ["a"], "2024-01-31": [5]}),
        (",x\n0,a\n1,b\n", {"column0": [0, 1], "x": ["a", "b"]}),
        ("x,x,X\n1,2,3\n", {"x": [1], "x_1": [2], "X_2": [3]}),
        ("A,,B,\nw,x,y,z\n1,2,3,4\n", {"w": [1], "x": [2], "y": [3], "z": [4]}),
        ("x,y\nNA,NA\n1,2\n", {"x": [None, 1], "y": [None, 2]}),
        ('n,x\n1,"Main St\nRome, Italy"\n', {"n": [1], "x": ["Main St\nRome, Italy"]}),
        ('n, x\n1, " a, b "\n2, c\n', {"n": [1, 2], "x": [" a, b ", "c"]}),
        ('n,x\n1,"{\\"a\\",\\"b\\"}"\n', {"n": [1], "x": ['{"a","b"}']}),
        ("sex,n\nmale,1\nTotal,3\nmale,2\nTotal,5\n", {"sex": ["male", "Total"] * 2, "n": [1, 3, 2, 5]}),
        ("x\n1\n2\n3\n", {"x": [1, 2, 3]}),
        ("a b c\n1 2.5 3\n4 5.5 6\n", {"a": [1, 4], "b": [2.5, 5.5], "c": [3, 6]}),
        ("street\n1 Main\n2 High\n", {"street": ["1 Main", "2 High"]}),
        ("x\n1 234 567\n2 000 000\n", {"x": [1_234_567, 2_000_000]}),
        ('"a","b"\n"1",5,"x"\n"2",NA,"y"\n', {"column0": [1, 2], "a": [5, None], "b": ["x", "y"]}),
        ('"a" "b"\n"r" 5 "x  y"\n"s" 6 "z"\n', {"column0": ["r", "s"], "a": [5, 6], "b": ["x  y", "z"]}),
        ('"Report"\n"x";"y"\n"1";"2"\n', {"x": [1], "y": [2]}),
        ("NA,1.5\n2,2.5\n", {"column0": [None, 2], "column1": [1.5, 2.5]}),
        ("shop,n\nShell,10\nBP,20\nTotal,17\n", {"shop": ["Shell", "BP", "Total"], "n": [10, 20, 17]}),
        ("full name\nAnn Lee\nBo Ek\n", {"full name": ["Ann Lee", "Bo Ek"]}),
        ("k,x\na,1\nb,2\nc,many\nd,4\ne,5\nf,6\ng,7\n", {"k": [*"abcdefg"], "x": ["1", "2", "many", *"4567"]}),
    ],
)
def test_the_layout_is_found(load, content, expected):
    assert load(content) == expected


def test_skipped_notes_and_kept_spaces_are_logged(load, caplog):
    with caplog.at_level(logging.INFO, "coltile"):
        assert load("Report\nn,x\n1, a \n2,b\n") == {"n": [1, 2], "x": [" a ", "b"]}
    assert re.search(r"(?s)line 1 of .*'Report', is a note.*column 'x' has text that begins or ends", caplog.text)


@pytest.mark.parametrize(
    ("content", "message", "option", "expected"),
    [
        ('x,n\n"a,1\nb,2\nc",3\n', "line 2 has a quote that joins", {"quote": ""}, ['"a', "b", 'c"']),
        ('x,n\n"a,1\nb,2\nc",3\n', "line 2 has a quote that joins", {"quote": '"'}, ["a,1\nb,2\nc"]),
        ('x,n\n1,"a\n2,b"\n3,c\n', "line 2 has a quote that joins", {"quote": ""}, [1, 2, 3]),
        ('x\tn\n"Al" Y\t1\n"b"\t2\n', "line 2 opens a quote", {"quote": ""}, ['"Al" Y', '"b"']),
        ("x;n,m\na;b,1\n", "two separators", {"separator": ";"}, ["a"]),
        ("n city\n1 Rome\n4 Oslo\n", "between spaces", {"separator": " "}, [1, 4]),
        ("1 200 300\n4 500 600\n", "between spaces", {"separator": " "}, [1, 4]),
        ("1 200 300\n4 500 600\n", "between spaces", {"separator": ";"}, [1_200_300, 4_500_600]),
        ("Sales, by city\n\nshop,city\na,Rome\nb,Oslo\n", "line 3 .* blank", {"skip_rows": 2}, ["a", "b"]),
        ("Report\n\nname\nAnn\nBo\n", "line 3 .* blank", {"skip_rows": 2}, ["Ann", "Bo"]),
        ("k,n\na,10\nb,7\nTotal,17\n", "totals", {"skip_footer": 0}, ["a", "b", "Total"]),
        ("k,n\na,10\nb,7\nTotal,17\n", "totals", {"skip_footer": 1}, ["a", "b"]),
        ("k,n\na,10\nb,7\nTotal,17\n\nSource: ONS,2020\n,\n", "totals", {"skip_footer": 2}, ["a", "b"]),
        ("k,n\ra,10\rb,7\rTotal,17\rSource: ONS, UK", "totals", {"skip_footer": 2}, ["a", "b"]),
        ("k,j,n\r\na,x,10\r\nb,y,7\r\n,Total,17\r\n", "totals", {"skip_footer": 1}, ["a", "b"]),
        ("k,n\na,10\nb,7\nSource: ONS,\n", "a note", {"skip_footer": 1}, ["a", "b"]),
        ("Ann,NA,x\nBob,3,y\nCy,4,z\n", "line 1 .* header or a row", {"header": False}, ["Ann", "Bob", "Cy"]),
        ("Account,12345\nCurrency,EUR\n\nshop,n\na,5\nb,6\n", "line 4 .* header", {"skip_rows": 3}, ["a", "b"]),
        ("Bank,X\nAccount,12345\nid,n\n1,5\n2,6\n", "line 3 .* header", {"skip_rows": 2}, [1, 2]),
        ('"a","b"\n"r",1,"x"\n"s",2,"y"\n', "line 1 .* each column", {"skip_rows": 0}, ["r", "s"]),
        ("x,y\nx,z\nw,y\n", "line 1 .* header or a row", {"header": True}, ["x", "w"]),
        ("L1,Rome\nL2,Oslo\n", "line 1 .* header or a row", {"header": False}, ["L1", "L2"]),
        ("0,1,2\n5,3,4\n", "line 1 .* header or a row", {"header": True}, [5]),
        ("1,a\n2,b,c\n3,d,e\n", "line 1 .*'1,a'", {"skip_rows": 1}, [2, 3]),
        ("Report\nx,y\na,b\n", "line 1 .*'Report'", {"skip_rows": 1}, ["a"]),
        ("Place,Money\nx,y\n1,2\n3,4\n", "line 2 .* second header", {"skip_rows": 1}, [1, 3]),
        ("x,y\nlow,few\n1,2\n3,4\n", "line 2 .* second header", {"header": True}, ["low", "1", "3"]),
    ],
)
def test_a_layout_in_doubt_is_refused_with_an_option_that_settles_it(load, content, message, option, expected):
    with pytest.raises(DataError, match=message) as caught:
        load(content)
    assert option in remedies(caught.value.args[0])
    assert next(iter(load(**option).values())) == expected


def test_an_empty_field_between_single_spaces_is_kept(load):
    assert load("a b c\n1  3\n 5 6\n", separator=" ") == {"a": [1, None], "b": [None, 5], "c": [3, 6]}


def test_row_names_without_quotes_take_the_options_that_the_refusal_names(load):
    with pytest.raises(DataError, match="skip_rows=0 and header=True if it is a header above R's row names"):
        load("a\tb\nr\t1\t2\ns\t3\t4\n")
    assert load(skip_rows=0, header=True) == {"column0": ["r", "s"], "a": [1, 3], "b": [2, 4]}


@pytest.mark.parametrize(("missing", "options"), [("void", {"null_values": "void"}), ("", {"skip_rows": 0})])
def test_a_first_row_with_a_null_is_not_taken_for_the_header(load, missing, options):
    with pytest.raises(DataError, match="header or a row"):
        load(f"Annabel,{missing},Rome\nBob,3,Oslo\nCy,4,Paris\n", **options)
    assert load(header=False, **options)["column1"] == [None, 3, 4]


def test_totals_are_still_found_above_a_skipped_line_and_the_file_stays_whole(load, path):
    with pytest.raises(DataError, match=r"line 5 has 1 field.*skip_footer="):
        load(content := "k,n\na,10\nb,7\nTotal,17\nSource: ONS\n")
    with pytest.raises(DataError, match="skip_footer=2"):
        load(skip_footer=1)
    assert load(skip_footer=2) == {"k": ["a", "b"], "n": [10, 7]}
    assert path.read_text() == content
    with pytest.raises(DataError, match="is empty after the skipped lines"):
        load(skip_footer=9)


def test_a_name_over_decimal_commas_is_not_two_columns(load):
    with pytest.raises(DataError, match=r"line 1 .*'price'.* separator="):
        load("price\n1,5\n2,5\n")
    assert load(separator=";") == {"price": [1.5, 2.5]}


LOANS = "id,amount,bad\n" + "".join(f"L{n},{10 * n},{n % 2}\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT + "4,Ba", "line 5 has 2 fields, not 3: '4,Ba'"),
        (TEXT + "\n3 rows exported\n", "line 6 has 1 field, not 3"),
        (TEXT.replace("Oslo,", "Oslo, Norway,"), "line 3 has 4 fields, not 3"),
        ("sep=,\n" + TEXT.replace("Rome", "Rome, Italy"), "line 5 has 4 fields"),
        ("n,x\n" + MANY.replace("\n", ",\n") + "1,Bo, Jr\n", "' Jr' after its last column"),
        (f'n,x\n0,"two\nlines"\n{MANY * 4}1,a,b\n', "line 12,004 has 3 fields"),
        (f"n,x\n{MANY * 4}1,a,b\n".replace("\n", "\r\n"), "line 12,002 has 3 fields"),
        ('n,x\n0,"a,b"\n1,"open\n2,c\n3,d\n', "line 3 opens a quote that is not closed"),
        (f'n,x\n0,"a,b"\n{MANY * 4}1,"open\n2,"c"\n', "line 12,003 opens a quote whose end"),
        (f'n,x\n1,"open\n{MANY * 100}', "line 2 opens a quote that is not closed"),
        (f"n,x\n{MANY}1,'Til\n2,a\n3,b,c\n4,Rollin'\n", "line 3,004 has 3 fields"),
        ("n,x\n1,a\n2," + "a" * 2_100_000, "line 3 is longer than 2,000,000"),
        ("id,amount,bad\nL1,100,1\nL2,300,1\nTotal,400,2\n", "'Total, 400, 2' of"),
        (LOANS + "Total,660,6\nSource: ONS,,\n", "'Total, 660, 6' of"),
        (LOANS + "Total,55,0.5\n", "looks like totals"),
        (LOANS + "Total,9000,\n", "looks like totals"),
        (LOANS + "GRAND TOTAL:,55,\n", "looks like totals"),
        (LOANS + "Yhteensä,660,6\n", "looks like totals"),
        (LOANS + ",660,\n", "looks like totals"),
        (LOANS.replace("L", "") + "Sum,660,6\n", "looks like totals"),
        (LOANS.replace("bad\n", "bad\n,EUR,-\n"), "looks like units"),
        (LOANS.replace("bad\n", "bad\ntext,[kg],flag\n"), "looks like units"),
    ],
    ids=lambda value: value[:40],
)
def test_a_line_that_is_no_row_is_named(load, content, message):
    with pytest.raises(DataError, match=re.escape(message)):
        load(content, memory="8MiB")
