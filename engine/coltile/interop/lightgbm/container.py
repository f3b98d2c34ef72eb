"""Build a LightGBM Dataset that has exactly our bins, by way of its binary file, which it loads without binning.

Every call in LightGBM's API searches each value's bin, and that search is most of the cost of a Dataset. The
file is LightGBM's private format, so little is assumed of it: all but the rows is copied from the file of a
reference Dataset, and `Reference` has LightGBM confirm the result before any real data goes this way.

The file is a token and then sections, each after its length: a header, the labels, and one for each feature,
which ends in a stored value for each row. Numbers and arrays are padded to 8 bytes.
"""

import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from coltile.cluster.surroundings import scratch_folder
from coltile.columns.batch import Batch
from coltile.devices import Array
from coltile.errors import ColtileError, StorageError, optional_module
from coltile.limits import check_limit
from coltile.models.adapter import chunks
from coltile.models.formats import trainer_names
from coltile.training.inputs import Inputs, bin_count, float_positions, host_codes
from coltile.training.placement import Footprint
from coltile.training.rows import Reading
from coltile.types.bins import Bins, code_bits, code_dtype
from coltile.types.dtypes import kind_of

lgb = optional_module("lightgbm", "lightgbm")
sparse = optional_module("scipy.sparse", "lightgbm")
LIBRARY = lgb.basic._LIB
"""LightGBM's C API is public, but its Python package wraps only a part and has no public handle of the rest."""

Start = Callable[[Batch], NDArray[Any]]
"""Gives the margins that boosting starts from."""

_MAX_ROWS = 2**31 - 1
_REFERENCE_CELLS = 1 << 22
_TOKEN = b"______LightGBM_Binary_File_Token______\n\0"
_WORD = struct.Struct("<Q")


def footprint(bins: Bins, outputs: int) -> Footprint:
    """Training adds gradients, and a copy of the codes by rows."""
    held_bytes = 8 * outputs + sum(feature.dtype.itemsize for feature in bins.values())
    return Footprint("LightGBM", 8 + 2 * held_bytes, 8 + held_bytes)


def dataset_params(bins: Bins) -> dict[str, Any]:
    """The parameters under which a reference gives each code a bin, and each feature a dense column."""
    # LightGBM sets bins aside for zero and for NaN before it counts the others.
    most_bins = max(map(bin_count, bins.values())) + 3
    return {
        "max_bin": most_bins,
        "min_data_in_bin": 1,
        "bin_construct_sample_cnt": max(most_bins, 200_000),
        "feature_pre_filter": False,
        "enable_bundle": False,
        "is_enable_sparse": False,
    }


def pandas_categories(bins: Bins) -> list[list[Any]] | None:
    """The categories by which LightGBM maps a frame's categorical columns, or None if JSON cannot hold them all."""
    features = [feature for feature in bins.values() if feature.nominal]
    if any(kind_of(feature.type) not in ("text", "int", "float", "bool", "null") for feature in features):
        return None
    if any(feature.merges_categories for feature in features):
        return None
    return [feature.categories.tolist() for feature in features]


Codes = Mapping[str, NDArray[Any]]


def _padded(size: int) -> int:
    return -(-size // 8) * 8


def _data_bytes(rows: int, bits: int) -> int:
    return _padded(-(-rows * bits // 8))


@dataclass(frozen=True)
class _Feature:
    definition: bytes
    bits: int
    stored: NDArray[Any]
    """LightGBM's stored value for each code."""


@dataclass(frozen=True)
class Template:
    """A binary Dataset file without its rows."""

    header: bytes
    features: Mapping[str, _Feature]

    @classmethod
    def of(cls, file: bytes, counts: Mapping[str, int]) -> "Template":
        """From the file of a Dataset in which row i has code i, for each feature's count of codes.

        Raises ValueError if it is laid out in another way.
        """
        header, _, *sections = _sections(file)
        rows = _WORD.unpack_from(header)[0]
        # Eleven numbers and four tables of int32 precede the running total of the features' stored values.
        totals = np.frombuffer(header, "<u8", len(counts) + 1, 88 + 4 * _padded(4 * len(counts)))
        features = {}
        for (name, count), section, values in zip(counts.items(), sections, np.diff(totals).tolist(), strict=True):
            if not count <= values <= count + 1:
                raise ValueError(f"{values} stored values for {count} codes")
            bits = code_bits(values)
            start = len(section) - _data_bytes(rows, bits)
            data = np.frombuffer(section[start:], code_dtype(values))
            stored = (np.stack([data & 15, data >> 4], axis=1).ravel() if bits == 4 else data)[:count].copy()
            if len(np.unique(stored)) != count:
                raise ValueError("codes share a stored value")
            features[name] = _Feature(section[:start], bits, stored)
        return cls(header, features)

    def write(self, path: Path, rows: int, batches: Iterable[Codes]) -> None:
        """Write a file whose labels are zero. The batches have `rows` rows in all, and none is empty."""
        with path.open("wb") as file:
            file.write(_TOKEN + _WORD.pack(len(self.header)) + _WORD.pack(rows) + self.header[8:])
            file.write(struct.pack("<4Q", 24 + _padded(4 * rows), rows, 0, 0))
            starts, end = {}, file.tell() + _padded(4 * rows)
            for name, feature in self.features.items():
                size = _data_bytes(rows, feature.bits)
                file.seek(end)
                file.write(_WORD.pack(len(feature.definition) + size) + feature.definition)
                starts[name], end = file.tell(), file.tell() + size
            file.truncate(end)
            done, last = 0, dict[str, NDArray[Any]]()
            for codes in batches:
                for name, feature in self.features.items():
                    values = feature.stored.take(codes[name], mode="clip")
                    if feature.bits == 4:
                        # After an odd number of rows, the last byte is written again with both its halves.
                        values = np.concatenate([last[name], values]) if done % 2 else values
                        last[name], values = values[-1:].copy(), _nibbles(values)
                    file.seek(starts[name] + done * feature.bits // 8)
                    file.write(values.data)
                done += len(codes[name])


def _nibbles(values: NDArray[Any]) -> NDArray[np.uint8]:
    pairs = (np.append(values, np.uint8(0)) if len(values) % 2 else values).view("<u2")
    return np.asarray(pairs | (pairs >> 4), np.uint8)


def _sections(file: bytes) -> list[bytes]:
    if not file.startswith(_TOKEN):
        raise ValueError("unknown token")
    sections, place = [], len(_TOKEN)
    while place < len(file):
        size = int.from_bytes(file[place : place + 8], "little")
        if not 8 <= size <= len(file) - place - 8:
            raise ValueError("a section's length is wrong")
        sections.append(file[place + 8 : place + 8 + size])
        place += 8 + size
    return sections


class Reference(lgb.Dataset):  # type: ignore[misc,name-defined]
    """A tiny Dataset that holds every code of every feature, so that LightGBM finds our bins in it."""

    def __init__(self, bins: Bins) -> None:
        counts = {name: bin_count(feature) + 1 for name, feature in bins.items()}
        super().__init__(
            _every_code(list(counts.values())),
            feature_name=list(trainer_names(bins, "lightgbm").values()),
            categorical_feature=[place for place, feature in enumerate(bins.values()) if feature.nominal],
            params={**dataset_params(bins), "verbosity": -1},
        )
        self.construct()
        self.pandas_categorical = pandas_categories(bins)
        self.template = self._confirmed_template(counts)

    def _confirmed_template(self, counts: Mapping[str, int]) -> Template | None:
        """None unless a file of ours equals, byte for byte, the one that LightGBM writes of the same rows."""
        with _scratch() as folder:
            self.save_binary(folder / "reference")
            self.subset([0, 1, 2]).construct().save_binary(folder / "theirs")
            try:
                template = Template.of((folder / "reference").read_bytes(), counts)
            except ValueError:
                return None
            template.write(folder / "ours", 3, [{name: np.arange(3) % count for name, count in counts.items()}])
            return template if (folder / "ours").read_bytes() == (folder / "theirs").read_bytes() else None


def _every_code(counts: list[int]) -> Any:
    """A matrix of codes less one, in which each column runs through its codes from 0, over and over.

    LightGBM would take a column padded with zeros for a sparse one and train more slowly, so they are padded
    only where one feature's many categories would make the matrix large.
    """
    rows = max(*counts, 4)
    lengths = np.maximum(counts, min(rows, max(_REFERENCE_CELLS // len(counts), 4)))
    numbers = [np.arange(length, dtype=np.int32) for length in lengths]
    codes = np.concatenate([column % count for column, count in zip(numbers, counts, strict=True)])
    values = np.where(codes, codes - 1, np.nan).astype(np.float32)
    return sparse.csc_matrix((values, np.concatenate(numbers), np.cumsum([0, *lengths])), (rows, len(counts)))


# LightGBM evaluates only on a Dataset that shares a reference with the training set.
_references: WeakValueDictionary[str, Reference] = WeakValueDictionary()


def _reference_for(bins: Bins) -> Reference:
    key = bins.to_json()
    return found if (found := _references.get(key)) is not None else _references.setdefault(key, Reference(bins))


@contextmanager
def _scratch() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="coltile-", dir=scratch_folder()) as folder:
            yield Path(folder)
    except ColtileError:
        raise
    except OSError as error:
        raise StorageError(f"cannot pass the codes to LightGBM through a file in TMPDIR: {error}") from error


def build_dataset(reading: Reading, inputs: Inputs, start: Start | None = None) -> Any:
    """A constructed Dataset. `start` takes the place of the offsets."""
    rows, reference = reading.rows, _reference_for(inputs.bins)
    check_limit("rows of a LightGBM Dataset", rows, _MAX_ROWS)
    targets: dict[str, NDArray[Any]] = {}
    batches = reading.gathering(partial(_targets, inputs, start), targets)
    options = {"reference": reference, "params": dict(reference.params), "feature_name": reference.feature_name}
    if reference.template is None:
        source = _Rows(batches, rows, inputs.bins)
        built = lgb.Dataset(source, **options).construct()
    else:
        with _scratch() as folder:
            reference.template.write(folder / "codes", rows, map(partial(host_codes, bins=inputs.bins), batches))
            built = lgb.Dataset(folder / "codes", **options).construct()
    built.set_label(targets["label"]).set_weight(targets.get("weight"))
    return built.set_init_score(targets.get("offset")).set_group(reading.queries)


def _targets(inputs: Inputs, start: Start | None, batch: Batch) -> dict[str, Array]:
    return inputs.targets(batch) | ({} if start is None else {"offset": batch.backend.upload(start(batch))})


class _Rows(lgb.Sequence):  # type: ignore[misc,name-defined]
    """The slower way in, through the public API. Given a reference, LightGBM reads it once and in order."""

    def __init__(self, batches: Iterable[Batch], rows: int, bins: Bins) -> None:
        self._arrays = (float_positions(chunk, bins) for batch in batches for chunk in chunks(batch, len(bins)))
        self._rows = rows
        self._pending = np.empty((0, len(bins)), np.float32)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, span: slice) -> NDArray[np.float32]:
        wanted = span.stop - span.start
        while len(self._pending) < wanted:
            self._pending = np.concatenate([self._pending, next(self._arrays)])
        if span.stop == self._rows:
            # Only at its end does the stream notice rows that were not counted.
            next(self._arrays, None)
        taken, self._pending = self._pending[:wanted], self._pending[wanted:]
        return taken
