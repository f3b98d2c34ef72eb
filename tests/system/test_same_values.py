"""A `bin` or a `save` in any pipeline changes no value that the bins can tell, or leads to a refusal."""

import ast
import datetime
import operator
import os
import re
import tempfile
import warnings
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
from hypothesis import event, given, settings
from hypothesis import strategies as st

import coltile as ct
from coltile import col, when
from coltile.errors import ArgumentError, ColumnTypeError, DataError
from tests.support.reference import is_missing

ROWS = 80
WORDS = ["ash", "elm", "oak", "yew", "zelkova"]
DAY = datetime.datetime(2024, 1, 1)
FEATURES = ["few", "many", "word", "flag", "time"]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def random_table(rng):
    """Later rows have values that the first lack."""

    def holed(values):
        return pa.array(values, mask=rng.random(ROWS) < rng.choice([0, 0.1]))

    reach = 3 + np.arange(ROWS) // 30
    columns = {
        "row": np.arange(ROWS),
        "few": holed((rng.integers(0, reach) * 7 % 30 - 7).astype(np.int8)),
        "many": holed(np.where(rng.random(ROWS) < 0.05, np.nan, rng.integers(-20, 20, ROWS) / 4)),
        "word": holed(np.array(WORDS)[rng.integers(0, reach)]),
        "flag": holed(rng.random(ROWS) < 0.4),
        "time": holed(np.datetime64(DAY, "s") + rng.integers(0, reach) * 86_400),
    }
    return pa.table(columns)


def random_test(rng):
    name, compare = str(rng.choice(FEATURES)), COMPARISONS[rng.integers(6)]
    if rng.random() < 0.25:
        return col(name).is_null() if rng.random() < 0.5 else ~random_test(rng) | random_test(rng)
    match name:
        case "word":
            return col(name).is_in(rng.choice(WORDS, 2).tolist()) if rng.random() < 0.5 else col(name) != "elm"
        case "flag":
            return col(name)
        case "time":
            return compare(col(name), DAY + datetime.timedelta(days=int(rng.integers(4))))
    return compare(col(name), int(rng.choice([-7, 0, 1, 7, 14])))


def random_step(rng, number):
    """A function of a Dataset. None draws by row number, which a save changes."""
    name, numeric, new = str(rng.choice(FEATURES)), str(rng.choice(["few", "many"])), f"new{number}"
    test, side, missing = random_test(rng), int(rng.integers(2)), str(rng.choice(["left", "right"]))
    partners = {"word": WORDS[1:], "few": [0, 7, 14, 21], "flag": [True]}
    key = str(rng.choice(list(partners)))
    table = {key: partners[key], new: range(len(partners[key]))}
    steps = [
        lambda ds: ds.filter(test),
        lambda ds: ds.with_columns(**{new: test}),
        lambda ds: ds.with_columns(**{new: when(test).then(col(numeric)).otherwise(col("few") * 30)}),
        lambda ds: ds.with_columns(**{new: col(name), f"{new}'": col(numeric).fill_null(-1)}),
        lambda ds: ds.with_columns(**{numeric: col(numeric).clip(0)}),
        lambda ds: ds.persist().with_columns(**{new: col(name).shift(2), f"{new}'": col("time").dt.day()}),
        lambda ds: ds.map_batches(lambda c: {new: c["few"] * 0.5}, reads="few", adds={new: "f8"}),
        lambda ds: ds.split(numeric, 0, missing=missing)[side],
        lambda ds: ds.split("word", {"ash", "yew"}, missing=missing)[side],
        lambda ds: ds.join(table, on=key, how="left" if side else "inner"),
        lambda ds: ds.slice(3, None) if side else ds.slice(None, None, -1),
        lambda ds: ct.concat([ds.filter(col("row") % 2 == 0), ds.filter(col("row") % 2 == 1)]),
        lambda ds: ds.rename({name: new}).rename({new: name}),
    ]
    draws = [lambda ds: ds.sample(0.7, key=name, seed=number), lambda ds: ds.kfold(3, key=name, seed=number)[0][0]]
    return (draws[side], True) if rng.random() < 0.15 else (steps[rng.integers(len(steps))], False)


def detour(rng, ds, paths, may_save):
    """Bins some columns with bins from all rows or from the first, and may then lose the raw values."""
    names = [name for name in FEATURES if name not in (ds.bins or ()) and rng.random() < 0.6]
    if names:
        options = {"max_bins": int(rng.choice([3, 255, 255])), "max_categories": int(rng.choice([2, 99, 99]))}
        options["categorical"] = [name for name in names if name != "many" and rng.random() < 0.2]
        bins = (ds.slice(0, 25) if rng.random() < 0.4 else ds).fit_bins(names, **options)
        ds = ds.bin(ct.Bins.from_json(bins.to_json()) if rng.random() < 0.3 else bins)
    match rng.integers(4) if may_save else rng.integers(2):
        case 1:
            return ds.persist()
        case 2:
            return ds.save(next(paths))
        case 3:
            ds.slice(0, 25).save(path := next(paths))
            with warnings.catch_warnings(action="ignore"):
                return ds.slice(25, None).save(path, mode="append")
    return ds


def is_told_by(word, value, feature):
    """Whether the text for a bin is true of a value."""
    if feature.categorical:
        listed = [str(category) for category in feature.categories.tolist()]
        return str(value) not in listed if word == "(other)" else word.lower() == str(value).lower()
    parse = datetime.datetime.fromisoformat if isinstance(value, datetime.datetime) else ast.literal_eval
    lower, upper = re.fullmatch(r"any|(?:>= |\[)?([^<,]+)?(?:, |< )?([^)]+)?\)?", word).groups()
    return (lower is None or parse(lower) <= value) and (upper is None or value < parse(upper))


def assert_told(ds, expected):
    found = ds.to_arrow()
    assert found.schema == ds.schema and found.column_names == expected.column_names
    for name in expected.column_names:
        feature, is_worded = (ds.bins or {}).get(name), pa.types.is_dictionary(found[name].type)
        for ours, theirs in zip(found[name].to_pylist(), expected[name].to_pylist(), strict=True):
            if is_missing(theirs):
                assert is_missing(ours), name
            elif ours is None and feature is not None and feature.categorical:
                assert theirs not in feature.categories.tolist() or feature.extended, name
            else:
                assert is_told_by(ours, theirs, feature) if is_worded else ours == theirs, name


@settings(max_examples=3 * int(os.environ.get("COLTILE_PIPELINES", "60")))
@given(seed=st.integers(0, 2**32))
def test_binning_and_saving_change_no_value(device, seed):
    rng = np.random.default_rng(seed)
    plain = changed = ct.from_arrow(random_table(rng), device=device, partition_rows=rng.choice([None, 30]))
    with tempfile.TemporaryDirectory() as folder:
        paths, has_drawn = (Path(folder, str(number)) for number in count()), False
        try:
            for number in range(rng.integers(1, 5)):
                step, draws = random_step(rng, number)
                plain = step(plain)
                if rng.random() < 0.6:
                    # A store counts its draws anew.
                    changed = detour(rng, changed, paths, may_save=not has_drawn)
                changed, has_drawn = step(changed), has_drawn or draws
            assert_told(changed, plain.to_arrow())
            event("answered")
        except (ArgumentError, ColumnTypeError, DataError) as refusal:
            assert re.search(r"keep an unbinned copy|the raw rows|had no value when", str(refusal))
            event("refused")
