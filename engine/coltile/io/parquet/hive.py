"""The columns that hive folders such as ``year=2013/`` stand for."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

_NULL = "__HIVE_DEFAULT_PARTITION__"
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DIGITS = re.compile(r"-?[0-9]{1,18}")

Keys = dict[str, str | pa.Scalar | range | None]


def hive_keys(folders: Sequence[str]) -> Keys:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {unquote(name): None if value == _NULL else unquote(value) for name, value in pairs}


def hive_types(all_keys: Sequence[Keys]) -> dict[str, pa.DataType]:
    """int64 for a key that is always spelled as an integer prints, else string: 007 and 7 must stay apart."""
    types: dict[str, pa.DataType] = {}
    for keys in all_keys:
        for name, value in keys.items():
            text = isinstance(value, str) and not _CANONICAL_INTEGER.fullmatch(value)
            types[name] = pa.string() if text else types.get(name, pa.int64())
    return types


def digit_keys(all_keys: Sequence[Keys]) -> list[str]:
    """The keys that every file has, and that as integers would be as distinct as they are as text."""
    names = []
    for name in set.intersection(*map(set, all_keys)):
        spellings = {keys[name] for keys in all_keys} - {None}
        numbers = {int(each) for each in spellings if isinstance(each, str) and _DIGITS.fullmatch(each)}
        if len(numbers) == len(spellings):
            names.append(name)
    return names
