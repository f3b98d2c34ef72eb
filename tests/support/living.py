"""Steps of a random pipeline that change a saved store, and checks of how its rows look."""

import math
import re
import statistics
import warnings

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from tests.support import reference

NEW_LABELS = ["", "ash", "birch", "oak", "zelkova", "érable"]


class LivingStore:
    """A part of `Pipeline`, whose `save` leaves the store at `path`. `options` are its readers' settings."""

    def append(self, rng):
        self.save(rng)
        rows, extend = int(rng.choice([0, 1, 70])) if len(self.table) else 0, bool(rng.integers(2))
        raw = self.table.take(rng.integers(0, max(len(self.table), 1), rows))
        for name, feature in self.bins.items():
            raw = raw.set_column(raw.column_names.index(name), name, _raw_values(rng, feature, rows))
        more = ct.from_arrow(raw.select(raw.column_names[::-1]), **self.options)
        if rng.random() < 0.5:
            more = more.bin(self.ds.bins or ct.Bins({}), prepared=True)
        extend &= not any(feature.saw_no_value for feature in self.bins.values())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            new_categories = "extend" if extend else "missing"
            self.ds = more.save(self.path, mode="append", new_categories=new_categories, prepared=True)

        told = "".join(str(each.message) for each in caught if "were not made for" in str(each.message))
        lost = {}
        for name, feature in self.bins.items():
            if feature.categorical:
                unseen, extends = reference.unseen(raw[name], feature), extend and not feature.other
                categories = [*feature.categories, *(sorted(set(unseen)) if extends else ())]
                assert self.ds.bins[name].categories.tolist() == categories
                lost |= {} if extends or not unseen else {name: str(len(unseen))}
            else:
                assert self.ds.bins[name] == feature
        counts = {name: count for count, name in re.findall(r"(\d+) in '(\w+)'", told)}
        assert " more" in told or {name: counts[name] for name in counts if self.bins[name].categorical} == lost
        self.bins = dict(self.ds.bins or {})
        self.table = pa.concat_tables([self.table, reference.binned(raw, self.bins)])
        self.rows = np.arange(len(self.table))

    def update(self, rng):
        """Saves the rows, spoils or drops some columns, and puts them back from the plan that made them."""
        plan, names = self.ds, self.table.column_names
        self.save(rng)
        key, *others = rng.permutation(names).tolist()
        spoiled, dropped = others[0::3], others[1::3]
        spoiled_values = {name: 0 for name in [*spoiled, "junk"] if name not in self.bins}
        self.ds.select(key).with_columns(**spoiled_values).save(self.path, mode="update", drop=dropped)
        is_key = key not in self.bins and len(set(self.values(key))) == len(self.table)
        options = {"match": key} if is_key else {"by_position": True}
        self.ds = plan.select(key, *spoiled, *dropped).save(self.path, mode="update", drop="junk", **options)
        if rng.random() < 0.5:
            self.ds = ct.compact_store(self.path, **self.options)
        self.ds = self.ds.select(*names)

    def compact(self, rng):
        self.append(rng)
        self.ds = ct.compact_store(self.path, **self.options)

    def check_looks(self, rng):
        plain = [name for name in self.table.column_names if name not in self.bins]
        head = self.ds.head(rows := int(rng.choice([1, 40])))
        if plain:
            reference.assert_same(head.select(plain), self.table.select(plain)[:rows])
        for name, feature in self.bins.items():
            codes, shown = self.table[name][:rows].to_pylist(), head[name].to_pylist()
            if feature.categorical and not feature.other:
                assert shown == [feature.categories[code - 1] if code else None for code in codes]
            assert [text is None for text in shown] == [code == 0 for code in codes]
        for found in self.ds.describe().to_pylist():
            values = self.values(found["column"])
            if found["column"] in self.bins:
                present = [code for code in values if code]
            else:
                present = [value for value in values if not reference.is_missing(value)]
                _assert_summary(found, present)
            assert (found["count"], found["missing"]) == (len(present), len(values) - len(present))


def _raw_values(rng, feature, rows):
    if feature.categorical:
        values = pa.array(rng.choice(NEW_LABELS, rows), pa.string())
    else:
        values = pa.array(rng.integers(0, rng.choice([2, 100]), rows)).cast(feature.type)
    return values.take(pa.array(np.arange(rows), mask=rng.random(rows) < 0.1))


def _assert_summary(found, present):
    extremes = [str(pick(present)) if present else None for pick in (min, max)]
    if present and isinstance(present[0], float):
        assert [float(found["min"]), float(found["max"])] == [min(present), max(present)]
    else:
        assert [found["min"], found["max"]] == extremes
    if len(present) > 1 and not isinstance(present[0], str) and all(map(math.isfinite, present)):
        numbers = list(map(float, present))
        expected = (statistics.fmean(numbers), statistics.stdev(numbers))
        assert (found["mean"], found["std"]) == pytest.approx(expected, abs=1e-9)
