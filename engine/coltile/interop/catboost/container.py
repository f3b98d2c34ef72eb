"""Build a CatBoost Pool that has exactly our bins."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.errors import optional_module
from coltile.limits import check_limit
from coltile.models.formats import trainer_names, with_offsets
from coltile.models.formats.catboost import spelled_categories
from coltile.training.inputs import Inputs, host_codes
from coltile.training.placement import Footprint
from coltile.training.rows import Reading, query_weights
from coltile.types.bins import Bins

cb = optional_module("catboost", "catboost")
pd = optional_module("pandas", "catboost")

_MAX_BORDERS = 65_535

Codes = Mapping[str, NDArray[Any]]


class Pool(cb.Pool):  # type: ignore[misc,name-defined]
    """Known by its identity. CatBoost's own compares its contents, and so cannot be the key of a dict."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


@contextmanager
def temporary_file() -> Iterator[Path]:
    """CatBoost takes borders, and reads and writes JSON models, only by way of files."""
    with tempfile.TemporaryDirectory(prefix="coltile-") as folder:
        yield Path(folder, "file")


def footprint(bins: Bins, outputs: int) -> Footprint:
    code_bytes = 2.4 * sum(feature.dtype.itemsize for feature in bins.values())
    counter_bytes = 20 * sum(feature.nominal for feature in bins.values())
    return Footprint("CatBoost", 85 + 72 * outputs + code_bytes + counter_bytes, 25 * outputs + code_bytes)


def check_bins(bins: Bins) -> None:
    for name, feature in bins.items():
        if not feature.nominal:
            check_limit(f"bins of feature {name!r} in CatBoost", feature.num_codes - 1, _MAX_BORDERS)


def pool_of(codes: Codes, bins: Bins, **targets: Any) -> Any:
    """Numeric features are their codes. Categorical ones are their text, since a model keeps hashes of that."""
    columns = {
        place: pd.Categorical.from_codes(codes[name], spelled_categories(each)) if each.nominal else codes[name]
        for place, (name, each) in enumerate(bins.items())
    }
    return Pool(
        pd.DataFrame(columns, copy=False),
        cat_features=[place for place, feature in enumerate(bins.values()) if feature.nominal],
        feature_names=list(trainer_names(bins, "catboost").values()),
        **targets,
    )


def every_category(bins: Bins) -> Any:
    """A Pool from which CatBoost can list each category's hash."""
    rows = np.arange(max(feature.num_codes if feature.nominal else 1 for feature in bins.values()))
    return pool_of({name: rows % feature.num_codes for name, feature in bins.items()}, bins)


def build_pool(reading: Reading, inputs: Inputs, quantize: bool, recorded: Sequence[str] = ()) -> Any:
    """An evaluation set is not quantized: CatBoost does that in the training, with the training set's borders.

    `recorded` are the offsets for its feature names to record.
    """
    codes, targets = _read(reading, inputs)
    if inputs.classes is not None:
        targets["label"] = targets["label"].astype(np.int32)
    if inputs.bounds:
        targets["label"][np.isinf(targets["label"])] = -1
    if "offset" in targets:
        targets["baseline"] = targets.pop("offset").reshape(reading.rows, -1)
    if reading.queries is not None:
        targets["group_id"] = np.repeat(np.arange(len(reading.queries)), reading.queries)
        if "weight" in targets and query_weights(targets["weight"], reading.queries) is not None:
            # Pairwise losses and the metrics of rankings go only by these.
            targets["group_weight"] = targets.pop("weight")
    pool = pool_of(codes, inputs.bins, **targets)
    pool.set_feature_names(with_offsets(pool.get_feature_names(), recorded))
    pool.coltile_weighs_rows = "weight" in targets
    pool.coltile_borders = _borders(codes, inputs.bins)
    if quantize:
        with given_borders(pool) as options:
            pool.quantize(**options)
    return pool


@contextmanager
def given_borders(pool: Any) -> Iterator[dict[str, Any]]:
    """The parameters under which CatBoost gives a Pool from `build_pool` our bins. None once it has them."""
    borders = {} if pool.is_quantized() else pool.coltile_borders
    with temporary_file() as path:
        path.write_text("".join(f"{place}\t{code}.5\n" for place, codes in borders.items() for code in codes))
        most = max(map(len, borders.values()), default=0)
        yield {"input_borders": str(path), "border_count": most} if most else {}


def _read(reading: Reading, inputs: Inputs) -> tuple[Codes, dict[str, NDArray[Any]]]:
    codes = {name: np.empty(reading.rows, feature.dtype) for name, feature in inputs.bins.items()}
    targets, done = dict[str, NDArray[Any]](), 0
    for batch in reading.gathering(inputs.targets, targets):
        for name, values in host_codes(batch, inputs.bins).items():
            codes[name][done : done + batch.rows] = values
        done += batch.rows
    return codes, targets


def _borders(codes: Codes, bins: Bins) -> dict[int, range]:
    """The codes that have a border just above them.

    One with no rows on one side is left out. CatBoost could pick it, and a new row there would find empty leaves.
    """
    return {
        place: range(int(codes[name].min()), int(codes[name].max()))
        for place, (name, feature) in enumerate(bins.items())
        if not feature.nominal
    }
