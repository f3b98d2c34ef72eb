"""Model files that are damaged in one place, and have the right checksum all the same."""

import hashlib
import json
import re

import coltile as ct
from coltile import errors

GONE = object()
ODD_VALUES = [
    GONE,
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    0.5,
    60_000,
    10**7,
    2**31 - 1,
    10**30,
    float("nan"),
    "",
    "x",
    [],
    [[1]],
    {},
]
ODD_WORDS = [
    "",
    "-1",
    "0",
    "1",
    "2",
    "7",
    "0.5",
    "-9",
    "60000",
    "10000000",
    "2147483647",
    "1e999",
    "nan",
    "x",
    "1 1",
    "\n",
]


def document_of(path):
    return json.loads(path.read_bytes().partition(b"\n")[2])


def write(path, document):
    body = json.dumps(document).encode()
    path.write_bytes(f"coltile-model 2 {hashlib.sha256(body).hexdigest()}\n".encode() + body)
    return path


def places(value, path=()):
    """Of a list, just the first item and the last."""
    keys = (
        value
        if isinstance(value, dict)
        else sorted({0, len(value) - 1})
        if isinstance(value, list) and value
        else ()
    )
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def replaced(value, path, new):
    copy = value.copy()
    if len(path) > 1:
        copy[path[0]] = replaced(value[path[0]], path[1:], new)
    elif new is GONE:
        del copy[path[0]]
    else:
        copy[path[0]] = new
    return copy


def damages(document):
    """Pairs of what is damaged and how, for `damaged`: in the file's own fields, and in the trainer's model."""
    found = [(path, new) for path in places(document) for new in ODD_VALUES]
    if document["trainer"] == "lightgbm":
        text = re.sub(
            r"(?s)(?<=\[num_leaves).*(?=end of parameters)", lambda found: " " * len(found[0]), document["model"]
        )
        spans = [word.span() for pattern in (r"[-.\w]+", r".+\n") for word in re.finditer(pattern, text)]
        return found + [(slice(*span), new) for span in spans for new in ODD_WORDS]
    # XGBoost writes many numbers as text.
    odd = ODD_VALUES + ODD_WORDS * (document["trainer"] == "xgboost")
    return found + [(("model", *path), new) for path in places(json.loads(document["model"])) for new in odd]


def damaged(document, where, new):
    text = document["model"]
    if isinstance(where, slice):
        return document | {"model": text[: where.start] + new + text[where.stop :]}
    if where[0] == "model" and where[1:]:
        return document | {"model": json.dumps(replaced(json.loads(text), where[1:], new))}
    return replaced(document, where, new)


def is_refused(path, rows):
    """By anything that reads a model. Damage to a name or a type can make it another's."""
    try:
        model = ct.load_model(path)
        model.predict(rows)
        model.predict(rows, contribs=True)
        booster = model.booster
    except (errors.DataError, errors.ColumnNotFoundError, errors.ColumnTypeError):
        return True
    return booster is None
