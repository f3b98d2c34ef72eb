"""import_csv drops, merges and splits no line without a word, and reads real writers' files as they were meant."""

import datetime as dt
import random
import re
import warnings

import duckdb
import pyarrow as pa
import pyarrow.csv
import pytest

import coltile as ct
from coltile.errors import DataError
from coltile.errors.remedies import Remedy, pieces_of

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
        """The columns, and the message of each warning."""
        if content is not None:
            path.write_bytes(content.encode())
        with warnings.catch_warnings(record=True, action="always", category=ct.ColtileWarning) as caught:
            table = ct.import_csv(path, path.with_name("store"), mode="overwrite", **options).to_arrow()
        return table.to_pydict(), [each.message.args[0] for each in caught if each.category is ct.ColtileWarning]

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
    with duckdb.connect() as connection:
        connection.from_arrow(table).write_csv(str(path), sep=separator)


def by_pyarrow(table, path, separator):
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(delimiter=separator))


WRITERS = [by_pandas, by_pandas_on_windows, by_polars, by_duckdb, by_pyarrow]


@pytest.mark.parametrize("write", WRITERS)
def test_two_apostrophes_swallow_no_rows(load, path, write):
    titles = [f"Song {n}" for n in range(500)]
    titles[20], titles[400] = "'Til Dawn", "Keep Rollin'"
    write(table := pa.table({"id": range(500), "title": titles, "plays": range(500)}), path, ",")
    assert load() == (table.to_pydict(), [])
    assert load(quote='"') == (table.to_pydict(), [])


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
        assert load()[0] == table.to_pydict()


@pytest.mark.parametrize("write", WRITERS)
def test_the_nulls_of_a_single_column_are_rows(load, path, write):
    write(table := pa.table({"x": [None, 1.5, None, None, 2.5]}), path, ",")
    assert load(separator=",", header=True) == (table.to_pydict(), [])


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
    ],
)
def test_untidy_lines_give_the_rows_of_the_clean_file(load, content):
    assert load(content) == (ROWS, [])


@pytest.mark.parametrize(
    ("notes", "skip_rows"), [("sep=,\n", 1), ('"open\nnote\n', 2), ('"two\nlines",,\n', 1), ("note\n\n", 1)]
)
def test_notes_are_skipped_whatever_they_hold(load, notes, skip_rows):
    assert load(notes + TEXT, skip_rows=skip_rows) == (ROWS, [])


def test_mending_the_lines_leaves_quoted_text_alone(load):
    assert load('"a\r\nb",n\n"x\r\n \n\ry",1\r\n \nz,2') == ({"a\r\nb": ["x\r\n \n\ry", "z"], "n": [1, 2]}, [])


@pytest.mark.parametrize(
    ("field", "options", "expected"),
    [
        (r'"say \"a,b\" \\"', {}, 'say "a,b" \\'),
        ('"C:\\a,\\"', {}, "C:\\a,\\"),
        ('5" nail', {}, '5" nail'),
        ("'a,b''s'", {"quote": "'"}, "a,b's"),
        ("~a,b~", {"quote": "~"}, "a,b"),
        ('"a"', {"quote": ""}, '"a"'),
    ],
)
def test_the_first_quote_can_come_late(load, field, options, expected):
    columns, told = load(f"n,x\n{MANY}0,{field}\n1,end\n", **options)
    assert (columns["x"][2999:], told) == (["plain", expected, "end"], [])


# Doubts


def test_an_escape_outside_quotes_is_noticed_however_late(load):
    _, (told,) = load(f'n,x\n{MANY}0,say \\"hi\\"\n1,end\n')
    assert "backslash before a quote was kept as text (line 3,002)" in told


@pytest.mark.parametrize(
    ("content", "message", "taken", "option", "mended"),
    [
        ('x,n\n"a,1\nb,2\nc",3\n', r"joins lines .*line 2", ["a,1\nb,2\nc"], {"quote": ""}, ['"a', "b", 'c"']),
        ('x\tn\n"Al" Y\t1\n"b"\t2\n', "kept as text", ['"Al" Y', '"b"'], {"quote": ""}, ['"Al" Y', '"b"']),
        ("x,n\n'a',1\n'b',2\n", "taken for quotes", ["a", "b"], {"quote": '"'}, ["'a'", "'b'"]),
        ("x,n\n'a,b',1\nc,2\nd,3\n", "taken for quotes", ["a,b", "c", "d"], {"quote": "'"}, ["a,b", "c", "d"]),
        ("x,n\n'a b',1\nc,2\n", "taken for quotes", ["a b", "c"], {"quote": "'"}, ["a b", "c"]),
        ("'x','n'\n5,1\n6,2\n", "taken for quotes", [5, 6], {"quote": "'"}, [5, 6]),
        ("x,n\n'a',1\nb c,2\n", "around 'a'", ["'a'", "b c"], {"quote": "'"}, ["a", "b c"]),
        ('x,n\n5\\" nail,1\n', "backslash .*line 2", ['5\\" nail'], {"quote": '"'}, ['5\\" nail']),
        ("Report\nx,n\na,1\n", "'Report' was skipped", ["a"], {"skip_rows": 1}, ["a"]),
        ("By: A, B\nnote\n\nx,n\na,1\n", "line 4 on", ["a"], {"skip_rows": 3}, ["a"]),
        ("x;n,m\na;b,1\n", "';' splits its lines as evenly", None, {"separator": ","}, None),
        ("x,y\na,b\n", "'x,y' was taken for the header", ["a"], {"header": True}, ["a"]),
    ],
)
def test_a_guess_in_doubt_is_told_with_an_option_that_settles_it(load, content, message, taken, option, mended):
    columns, (told,) = load(content)
    assert re.search(message, told)
    assert option in remedies(told)
    assert columns.get("x") == taken
    columns, told = load(**option)
    assert (columns.get("x"), told) == (mended, [])


@pytest.mark.parametrize(
    ("content", "message", "ids"),
    [
        (TEXT + ",,\n,,\n", r"without any value \(line 5 and 1 more\)", [1, 2, 3, None, None]),
        (TEXT.replace("\n2", '\n"","",""\n2'), r"without any value \(line 3\)", [1, None, 2, 3]),
        ("id\n1\n\n", r"without any value \(line 3\)", [1, None]),
        ("id,x\na,b\n\ufeffid,x\r\nc,d\n", r"header .* comes again \(line 3\)", ["a", "\ufeffid", "c"]),
        ("id,x\na,b\nid,x\nc,d\n", r"header .* comes again \(line 3\)", ["a", "id", "c"]),
        ("id,name,x\n1,Al,\n2,Bo, Jr,\n3,Cy,\n", r"spare separator \(line 3\)", [1, 2, 3]),
    ],
)
def test_rows_that_may_be_none_are_kept_and_told(load, content, message, ids):
    columns, (told,) = load(content, separator=",", header=True)
    assert re.search(message, told)
    assert columns["id"] == ids


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT + "4,Ba", "line 5 has 2 fields, but line 1 has 3: '4,Ba'"),
        (TEXT + "\n3 rows exported\n", "line 6 has 1 field, but"),
        ("sep=,\n" + TEXT.replace("Rome", "Rome, Italy"), "line 5 has 4 fields, but line 2 has 3"),
        (f'n,x\n0,"two\nlines"\n{MANY}1,a,b\n', "line 3,004 has 3 fields"),
        ('n,x\n0,"a,b"\n1,"open\n2,c\n3,d\n', "line 3 opens a quote that is not closed"),
        (f'n,x\n0,"a,b"\n{MANY}1,"open\n2,"c"\n', "line 3,003 opens a quote whose end"),
        (f"n,x\n{MANY}1,'Til\n2,a\n3,b,c\n4,Rollin'\n", "line 3,004 has 3 fields"),
        (f"n,x\n{MANY}1,'Til\n2,a\n3,b,c\n4,Rollin'\n".replace(MANY, "0,a\n"), "line 5 has 3 fields"),
        ("x\na\rb\n", "line 2 ends differently"),
        ("n,x\n1,a\n2," + "a" * 2_000_001, "line 3 is longer than 2,000,000"),
    ],
    ids=lambda value: value[:40],
)
def test_a_line_that_cannot_be_read_is_named(load, content, message):
    with pytest.raises(DataError, match=re.escape(message)):
        load(content)


@pytest.mark.parametrize(
    "format", ["%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%a, %d %b %Y", "%d%b%Y", "%d %B %Y %I:%M %p", "%m/%d/%Y %H:%M"]
)
def test_dates_that_stay_text_are_told_with_their_format(load, format):
    days = [dt.datetime(2024, 1, 15), dt.datetime(2024, 11, 30)]
    columns, (told,) = load("day;n\n" + "".join(f"{day:{format}};1\n" for day in days))
    assert columns["day"] == [f"{day:{format}}" for day in days]
    assert remedies(told)[0] == {"types": {"day": format}}
    expected = days if ":" in format else [day.date() for day in days]
    assert load(types={"day": format}) == ({"day": expected, "n": [1, 1]}, [])


def test_a_word_among_dates_is_named(load):
    _, (told,) = load("day,n\n2024-01-15,1\nunknown,2\n2024-01-16,3\n")
    assert load(**remedies(told)[0])[0]["day"] == [dt.date(2024, 1, 15), None, dt.date(2024, 1, 16)]


def test_text_that_is_only_near_to_a_date_is_not_told(load):
    assert load("a,b,c,n\nMay,v1.2.3,Marketing 12 24,1\nJune,v2.0.1,Decathlon 10 20,2\n")[1] == []
