"""Rewrite a LightGBM model's text from codes to raw units."""

import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.interop.training.thresholds import blurs_an_edge, rounded_edges, warn_inexact
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import kind_of

_ZERO = float(np.float32(1e-35))
"""LightGBM reads anything of at most this size as 0."""

# The bits of a split's `decision_type`.
_CATEGORICAL, _MISSING, _MISSING_IS_ZERO = 0b0001, 0b1100, 0b0100


def without_sizes(text: str) -> str:
    """With this line LightGBM parses trees in threads, where any error, as from a stale size, ends the process."""
    return re.sub(r"^tree_sizes=.*\n", "", text, count=1, flags=re.MULTILINE)


def pandas_categories(bins: Bins) -> list[list[Any]] | None:
    """The labels by which LightGBM maps a frame's categorical columns, or None if JSON cannot hold them all."""
    features = [feature for feature in bins.values() if feature.categorical]
    if any(kind_of(feature.type) not in ("text", "int", "float", "bool", "null") for feature in features):
        return None
    return [feature.categories.tolist() for feature in features]


def warn_where_inexact(bins: Bins) -> None:
    warn_inexact(
        [name for name, feature in bins.items() if blurs_an_edge(feature, np.float64) or _has_tiny_edge(feature)],
        "LightGBM cannot tell two bins apart, since it reads values as float64 and those within 1e-35 of 0 as 0",
    )


def _has_tiny_edge(feature: FeatureBins) -> bool:
    if feature.categorical:
        return False
    edges = rounded_edges(feature, np.float64)
    tiny = edges[np.abs(edges) <= _ZERO]
    # The lower edge of the bin of 0 itself does no harm.
    return len(tiny) > 1 or bool((tiny > 0).any() or tiny.astype(np.float32).any())


def _thresholds(feature: FeatureBins) -> NDArray[np.float64]:
    """For each bin, the greatest value that LightGBM is to count in it or below it."""
    edges = rounded_edges(feature, np.float64)
    with np.errstate(over="ignore"):
        below = np.nextafter(edges, -np.inf)
    return np.append(np.where(np.abs(edges) <= _ZERO, np.where(edges > 0, _ZERO, -_ZERO), below), np.inf)


def raw_text(text: str, bins: Bins) -> str:
    """The model that gives on raw values what `text` gives on codes less one."""
    features = list(bins.values())
    thresholds = [None if feature.categorical else _thresholds(feature) for feature in features]

    def rewrite(tree: re.Match[str]) -> str:
        fields = dict(line.split("=", 1) for line in tree.group().splitlines())
        cuts, kinds = fields["threshold"].split(), [int(kind) for kind in fields["decision_type"].split()]
        for node, place in enumerate(map(int, fields["split_feature"].split())):
            if (table := thresholds[place]) is not None and not kinds[node] & _CATEGORICAL:
                cuts[node] = repr(float(table[int(min(float(cuts[node]), len(table) - 1))]))
                if features[place].zero_as_missing:
                    # LightGBM then reads NaN as 0, so both take the missing side.
                    kinds[node] = kinds[node] & ~_MISSING | _MISSING_IS_ZERO
        fields |= {"threshold": " ".join(cuts), "decision_type": " ".join(map(str, kinds))}
        return "".join(f"{key}={value}\n" for key, value in fields.items())

    def ranges(line: re.Match[str]) -> str:
        infos = zip(features, line[1].split(), strict=True)
        return "feature_infos=" + " ".join(info if f.categorical else _edge_range(f) for f, info in infos)

    trees, end, rest = without_sizes(text).partition("\nend of trees\n")
    trees = re.sub(r"^Tree=\d+\n(?:.+\n)+", rewrite, trees, flags=re.MULTILINE)
    trees = re.sub(r"^feature_infos=(.*)", ranges, trees, count=1, flags=re.MULTILINE)
    rest = rest.rpartition("\npandas_categorical:")[0]
    return f"{trees}{end}{rest}\npandas_categorical:{json.dumps(pandas_categories(bins))}\n"


def _edge_range(feature: FeatureBins) -> str:
    """What the model shows as a feature's range. The bins know only their edges."""
    edges = np.clip(rounded_edges(feature, np.float64), -1e300, 1e300).tolist() or [0.0]
    return f"[{edges[0]!r}:{edges[-1]!r}]"
