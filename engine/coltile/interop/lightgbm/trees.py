"""Read, join and check the text of LightGBM's models, and rewrite it from codes to raw units."""

import json
import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.errors import warn
from coltile.training.inputs import bin_count
from coltile.training.names import not_on_codes
from coltile.training.thresholds import Thresholds, blurred_edges, rounded_edges
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import kind_of

_ZERO = float(np.float32(1e-35))
"""LightGBM reads anything of at most this size as 0."""

_TREE = re.compile(r"^Tree=\d+\n(?:.+\n)+", re.MULTILINE)
_BLANK, _END = "\n\n", "\nend of trees\n"

# The bits of a split's `decision_type`.
_CATEGORICAL, _MISSING, _MISSING_IS_ZERO = 0b0001, 0b1100, 0b0100


def without_sizes(text: str) -> str:
    """With this line LightGBM parses trees in threads, where any error, as from a stale size, ends the process."""
    return re.sub(r"^tree_sizes=.*\n", "", text, count=1, flags=re.MULTILINE)


def _fields(lines: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in lines.splitlines())}


def _header(text: str) -> dict[str, str]:
    return _fields(text[: text.index(_BLANK)])


def is_averaged(text: str) -> bool:
    return "average_output" in _header(text)


def with_bias(text: str, bias: float) -> str:
    """The model of one output with a constant added, where LightGBM keeps it: in all values of the first tree."""

    def raised(line: re.Match[str]) -> str:
        return line[1] + " ".join(repr(float(value) + bias) for value in line[2].split())

    return _TREE.sub(lambda tree: re.sub(r"(\n(?:leaf|internal)_value=)(.*)", raised, tree[0]), text, count=1)


def joined_text(earlier: str, later: str) -> str:
    """The later model, with the earlier one's trees before its own."""
    trees, end, rest = later.partition(_END)
    bodies = [
        tree.partition("\n")[2] for text in (earlier.partition(_END)[0], trees) for tree in _TREE.findall(text)
    ]
    numbered = "\n\n".join(f"Tree={number}\n{body}" for number, body in enumerate(bodies))
    return f"{trees[: trees.index(_BLANK)]}{_BLANK}{numbered}\n{end}{rest}"


def check_splits_on_codes(text: str, bins: Bins) -> None:
    """Refuse a model that cannot have come from a Dataset of these bins."""
    features, trees = list(bins.items()), [_fields(tree) for tree in _TREE.findall(text.partition(_END)[0])]
    if any(tree["is_linear"] == "1" for tree in trees):
        raise not_on_codes("its leaves are linear")
    for (name, feature), found in zip(features, _header(text)["feature_infos"].split(), strict=True):
        count = bin_count(feature)
        wanted = set(map(str, range(-1, count))) if feature.nominal else {"[0", f"{count - 1}]"}
        if set(found.split(":")) != wanted:
            raise not_on_codes(f"{name!r} had other values there than its {count:,} bins")
    for tree in trees:
        for place, cut in zip(tree["split_feature"].split(), map(float, tree["threshold"].split()), strict=True):
            name, feature = features[int(place)]
            if not (feature.nominal or cut == _ZERO or cut >= 1e300 or abs(cut % 1 - 0.5) < 1e-6):
                raise not_on_codes(f"it splits {name!r} at {cut}")


def pandas_categories(bins: Bins) -> list[list[Any]] | None:
    """The labels by which LightGBM maps a frame's categorical columns, or None if JSON cannot hold them all."""
    features = [feature for feature in bins.values() if feature.nominal]
    if any(kind_of(feature.type) not in ("text", "int", "float", "bool", "null") for feature in features):
        return None
    if any(feature.merges_labels for feature in features):
        return None
    return [feature.categories.tolist() for feature in features]


def _blurred_edges(feature: FeatureBins) -> NDArray[np.bool_]:
    edges = rounded_edges(feature, np.float64)
    # The lower edge of the bin of 0 itself does no harm.
    beside_zero = (np.abs(edges) <= _ZERO) & (edges != _edge_below_zero(feature))
    return np.asarray(blurred_edges(feature, np.float64) | beside_zero)


def _edge_below_zero(feature: FeatureBins) -> float:
    """The lower edge of the bin of 0."""
    edges = rounded_edges(feature, np.float64)
    return float(edges[edges <= 0].max(initial=-np.inf))


def _thresholds(feature: FeatureBins) -> NDArray[np.float64]:
    """For each edge, the greatest value that LightGBM is to count below it."""
    edges = rounded_edges(feature, np.float64)
    with np.errstate(over="ignore"):
        below = np.nextafter(edges, -np.inf)
    return np.where(np.abs(edges) <= _ZERO, -_ZERO, below)


def clear_of_zero(values: NDArray[np.float64], feature: FeatureBins) -> NDArray[np.float64]:
    """With those that LightGBM would read as 0, and that do not have the code of 0, moved just out of its reach."""
    is_tiny = (np.abs(values) <= _ZERO) & (values != 0)
    differs = feature.zero_as_missing | (values < _edge_below_zero(feature))
    return np.where(is_tiny & differs, np.copysign(np.nextafter(_ZERO, 1), values), values)


def warn_of_float32_exports(bins: Bins) -> None:
    if names := [
        name for name, feature in bins.items() if not feature.categorical and _rounds_past_an_edge(feature)
    ]:
        warn(
            f"in {', '.join(map(repr, names))}, an export that rounds thresholds to float32, as ONNX does, sends "
            "a value on an edge the wrong way: for that, cast the column to float32 before fit_bins(). "
            "The booster itself is exact"
        )


def _rounds_past_an_edge(feature: FeatureBins) -> bool:
    """Whether a threshold rounds up to an edge that is a short decimal, and so is likely to have rows on it."""
    edges, cuts = rounded_edges(feature, np.float64), _thresholds(feature)
    with np.errstate(over="ignore"):
        short = edges.astype(np.float32).astype(str).astype(np.float64) == edges
        return feature.points.dtype == np.float64 and bool((short & (cuts.astype(np.float32) > cuts)).any())


def raw_text(text: str, bins: Bins) -> str:
    """The model that gives on raw values what `text` gives on codes less one."""
    features = list(bins.values())
    reads = "LightGBM reads values as float64, and those within 1e-35 of 0 as 0"
    thresholds = Thresholds(bins, _thresholds, _blurred_edges, reads)

    def rewrite(tree: re.Match[str]) -> str:
        fields = _fields(tree.group())
        cuts, kinds = fields["threshold"].split(), [int(kind) for kind in fields["decision_type"].split()]
        for node, place in enumerate(map(int, fields["split_feature"].split())):
            if not features[place].nominal:
                cuts[node] = repr(thresholds.at(place, np.floor(float(cuts[node])) + 1, -math.inf, math.inf))
                if features[place].zero_as_missing:
                    # LightGBM then reads NaN as 0, so both take the missing side.
                    kinds[node] = kinds[node] & ~_MISSING | _MISSING_IS_ZERO
        fields |= {"threshold": " ".join(cuts), "decision_type": " ".join(map(str, kinds))}
        return "".join(f"{key}={value}\n" for key, value in fields.items())

    def ranges(line: re.Match[str]) -> str:
        infos = zip(features, line[1].split(), strict=True)
        return "feature_infos=" + " ".join(info if f.nominal else _edge_range(f) for f, info in infos)

    trees, end, rest = without_sizes(text).partition(_END)
    trees = _TREE.sub(rewrite, trees)
    trees = re.sub(r"^feature_infos=(.*)", ranges, trees, count=1, flags=re.MULTILINE)
    rest = rest.rpartition("\npandas_categorical:")[0]
    return f"{trees}{end}{rest}\npandas_categorical:{json.dumps(pandas_categories(bins))}\n"


def _edge_range(feature: FeatureBins) -> str:
    """What the model shows as a feature's range. The bins know only their edges."""
    edges = np.clip(rounded_edges(feature, np.float64), -1e300, 1e300).tolist() or [0.0]
    return f"[{edges[0]!r}:{edges[-1]!r}]"
