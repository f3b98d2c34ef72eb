"""Gather the fitting samples of a block's columns, all in one kernel call."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.binning.fitting.sketches import (
    HELD_SAMPLES,
    LAST_HASH,
    LONG_STRING_BYTES,
    SPARE_TEXT_BYTES,
    Rule,
    Sample,
)
from coltile.binning.fitting.tallies import FITTING_KERNELS, PLAIN_SECONDS, bit_patterns
from coltile.binning.search.strings import StringSet
from coltile.columns.arrow import used_places
from coltile.columns.column import Column
from coltile.columns.hashing import mix_on
from coltile.devices import Array, Backend
from coltile.devices.addresses import address, record
from coltile.types.dtypes import dictionary_type, storage_dtype

SAMPLE = record(
    "item_bytes",
    "magnitude",
    "greatest",
    "threshold",
    "values_address",
    "hashes_address",
    "capacity",
    "held",  # Rows above the threshold stay until their room is needed.
    "wanted",  # The capacity that would have taken an offer that did not fit, or 0.
    "is_paused",  # Whether pages offer it nothing.
)

OFFER = record("column", "address", "valid_address")
PRUNE = 0
"""In the place of an offer's address, asks to drop the rows above the threshold now."""

_NO_HASHES = np.empty(0, np.uint32)
_HELD_LONG_TEXTS = 1.25


class Candidates:
    """The rows of a batch whose hashes are within one threshold or another."""

    def __init__(self, source_rows: range | Array, salt: int, backend: Backend) -> None:
        """Only the CPU takes a range."""
        self._source_rows, self._salt, self._backend = source_rows, salt, backend
        self._reach = -1
        self._widest: tuple[Array, NDArray[np.uint32]] = None, _NO_HASHES
        """The places and host hashes of all rows up to the threshold `_reach`."""

    def groups(self, thresholds: Mapping[str, int]) -> Iterator[tuple[list[str], Array, NDArray[np.uint32]]]:
        """Columns with like thresholds, the rising places of the rows that they may want, and their host hashes."""
        groups: dict[int, list[str]] = {}
        for name in sorted(thresholds, key=thresholds.__getitem__, reverse=True):
            groups.setdefault(thresholds[name].bit_length(), []).append(name)
        for names in groups.values():
            places, hashes = self._within(thresholds[names[0]])
            if len(hashes):
                yield names, places, hashes

    def _within(self, threshold: int) -> tuple[Array, NDArray[np.uint32]]:
        """At least the rows up to a threshold, and at most about twice as many."""
        if threshold > self._reach:
            self._reach, self._widest = threshold, self._found(threshold)
        places, hashes = self._widest
        if threshold.bit_length() == self._reach.bit_length():
            return places, hashes
        (kept,) = (hashes <= np.uint32(threshold)).nonzero()
        return places.take(self._backend.upload(kept)), hashes.take(kept)

    def _found(self, threshold: int) -> tuple[Array, NDArray[np.uint32]]:
        backend, rows = self._backend, self._source_rows
        if backend.device == "cpu" and FITTING_KERNELS.pay_off(PLAIN_SECONDS * len(rows)):
            from coltile.binning.fitting.kernels import rows_within

            return rows_within(rows, self._salt, threshold)
        keys = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        hashes = (mix_on(backend, keys, self._salt) >> np.uint64(32)).astype(np.uint32)
        (places,) = (hashes <= np.uint32(threshold)).nonzero()
        return places, backend.download(hashes.take(places))


def sample_records(dtypes: Sequence[np.dtype[Any]]) -> NDArray[Any]:
    """`SAMPLE`s that take every row, once they have been given room."""
    records = np.zeros(len(dtypes), SAMPLE)
    records[["item_bytes", "magnitude", "greatest"]] = list(map(bit_patterns, dtypes))
    records["threshold"] = LAST_HASH
    return records


class Samplers:
    def __init__(self, rules: Sequence[Rule], rows: int) -> None:
        """`rows` is about how many may come."""
        dtypes = [storage_dtype(rule.type) for rule in rules]
        self._records = sample_records(dtypes)
        self.thresholds = self._records["threshold"]
        """To be lowered by the caller."""
        self.is_paused = self._records["is_paused"]
        self.records_at = address(self._records)
        self._arrays: dict[int, tuple[NDArray[np.uint32], NDArray[Any]]] = {}
        self.texts = {n: StringSet(dictionary_type(rule.type)) for n, rule in enumerate(rules) if rule.is_text}
        """What the samples of strings refer to. The caller may add to them."""
        self._tidy_bytes = dict.fromkeys(self.texts, 0)
        for column, (rule, dtype) in enumerate(zip(rules, dtypes, strict=True)):
            self._place(column, int(min(HELD_SAMPLES * rule.sample_rows, rows)) + 1, dtype)

    def active_thresholds(self) -> list[int]:
        """Those of the samples that are not paused."""
        pairs = zip(self.thresholds.tolist(), self.is_paused.tolist(), strict=True)
        return [threshold for threshold, is_paused in pairs if not is_paused]

    def offer(self, columns: Mapping[int, Column], hashes: NDArray[np.uint32]) -> None:
        """Keep the rows of some host columns that belong to their samples."""
        arrays = {n: c.values if c.labels is None else self._numbered(n, c) for n, c in columns.items()}
        if not FITTING_KERNELS.pay_off(PLAIN_SECONDS * len(columns) * len(hashes)):
            for number, column in columns.items():
                self._offer_plainly(number, arrays[number], column.valid, hashes)
            return
        from coltile.binning.fitting.kernels import offer_rows

        offers = np.array(
            [(n, address(arrays[n]), 0 if c.valid is None else address(c.valid)) for n, c in columns.items()],
            np.int64,
        )
        offer_rows(self._records, offers, hashes)
        if len(offers := offers[self._records["wanted"][offers[:, 0]] > 0]):
            for column in offers[:, 0].tolist():
                self.grow(column)
            offer_rows(self._records, offers, hashes)

    def _offer_plainly(
        self, column: int, values: NDArray[Any], valid: NDArray[np.bool_] | None, hashes: NDArray[np.uint32]
    ) -> None:
        sample = self._records[column]
        belongs = (hashes <= np.uint32(sample["threshold"])) & (values != 0) & (values == values)
        rows = np.flatnonzero(belongs if valid is None else belongs & valid)
        if sample["held"] + len(rows) >= sample["capacity"]:
            self._prune(column)
        start, stop = sample["held"], sample["held"] + len(rows)
        if stop >= sample["capacity"]:
            sample["wanted"] = stop + 1
            self.grow(column)
        for held, offered in zip(self._arrays[column], (hashes, values), strict=True):
            held[start:stop] = offered.take(rows)
        sample["held"], sample["wanted"] = stop, 0

    def _numbered(self, number: int, column: Column) -> NDArray[np.int32]:
        """Take in the strings of a host column, and number its rows from 1, since a sample holds no zero."""
        assert column.labels is not None
        numbers = self.texts[number].add(column.labels, used_places(column, len(column.labels)))
        found: NDArray[np.int32] = column.look_up(numbers + np.int32(1), 0)
        return found

    def tidy(self, column: int, is_last: bool = False) -> None:
        """Let go of the strings that a sample lacks, if they may be many. Short ones may repeat until the last."""
        known = self.texts[column]
        is_long = known.nbytes > LONG_STRING_BYTES * len(known)
        growth = _HELD_LONG_TEXTS if is_long else HELD_SAMPLES
        if is_last or known.nbytes > growth * self._tidy_bytes[column] + SPARE_TEXT_BYTES:
            numbers, used = self._pruned(column)[1], np.zeros(len(known), np.bool_)
            used[numbers - 1] = True
            numbers[:] = known.keep(used, is_indexed=is_long or is_last).take(numbers - 1) + 1
            self._tidy_bytes[column] = known.nbytes

    def finish(self, column: int) -> Sample:
        """A column's sample. It takes no more offers."""
        hashes, values = self._pruned(column)
        capacity = len(self._arrays.pop(column)[0])
        if column in self.texts:
            return Sample(hashes.copy(), values - 1, self.texts.pop(column).strings)
        return Sample(hashes, values) if len(hashes) + 1 == capacity else Sample(hashes.copy(), values.copy())

    def _pruned(self, column: int) -> list[NDArray[Any]]:
        """Views of the hashes and the values within the threshold."""
        if self.thresholds[column] < LAST_HASH:
            self._prune(column)
        return [array[: self._records["held"][column]] for array in self._arrays[column]]

    def _prune(self, column: int) -> None:
        if FITTING_KERNELS.pay_off():
            from coltile.binning.fitting.kernels import offer_rows

            offer_rows(self._records, np.array([(column, PRUNE, 0)], np.int64), _NO_HASHES)
            return
        sample, arrays = self._records[column], self._arrays[column]
        rows = np.flatnonzero(arrays[0][: sample["held"]] <= np.uint32(sample["threshold"]))
        for array in arrays:
            array[: len(rows)] = array.take(rows)
        sample["held"] = len(rows)

    def _place(self, column: int, capacity: int, dtype: np.dtype[Any]) -> None:
        hashes, values = self._arrays[column] = np.empty(capacity, np.uint32), np.empty(capacity, dtype)
        sample = self._records[column]
        sample["hashes_address"], sample["values_address"] = address(hashes), address(values)
        sample["capacity"] = capacity

    def grow(self, column: int) -> None:
        """Make room for the offer that did not fit."""
        before, sample = self._arrays[column], self._records[column]
        self._place(column, int(HELD_SAMPLES * sample["wanted"]), before[1].dtype)
        for new, old in zip(self._arrays[column], before, strict=True):
            new[: len(old)] = old
