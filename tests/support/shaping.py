"""Steps of a random pipeline that shape its table, ask in raw units, or merge its bins."""

import datetime
import warnings

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col, when
from coltile.errors import ArgumentError
from tests.support import reference

ZONE = datetime.timezone(datetime.timedelta(hours=-3, minutes=-30))


class Shaping:
    """A part of `Pipeline`. `spaces` counts the sources that number its rows, and `repeats` allows for copies."""

    def raw_names(self, numeric=False):
        fields = (field for field in self.table.schema if field.name not in self.bins)
        return [field.name for field in fields if not numeric or pa.types.is_primitive(field.type)]

    def rename(self, rng):
        a, b = self.pick(rng), self.pick(rng)
        mapping = {a: b, b: a} if a != b else {a: f"{a}'{len(self.table.column_names)}{rng.integers(10**6)}"}
        self.ds, self.table = self.ds.rename(mapping), self.table.rename_columns(mapping)
        self.bins = {mapping.get(name, name): feature for name, feature in self.bins.items()}
        if labels := [field.name for field in self.table.schema if not pa.types.is_primitive(field.type)]:
            self.ds, self.table = self.ds.drop(labels[0]), self.table.drop_columns(labels[0])

    def concat(self, rng):
        table, rows = self.table, self.rows
        if rng.random() < 0.5:
            more, positions = self.ds.slice(None, None, 3), np.arange(len(table))[::3]
            more_rows, self.subset, self.repeats = rows[positions], True, True
        else:
            more, positions = self.ds.save(next(self.paths)), np.arange(len(table))
            more_rows, self.spaces = positions + (self.spaces << 40), self.spaces + 1
        self.ds = ct.concat([self.ds, more.select(*table.column_names[::-1])])
        self.table, self.rows = pa.concat_tables([table, table.take(positions)]), np.concatenate([rows, more_rows])

    def when(self, rng):
        test, first, name = self.pick(rng, True), self.pick(rng), self.target(rng)
        expr = when(self.held(test) > 1).then(self.held(first))
        kept = [row if value is not None and value > 1 else None for row, value in enumerate(self.values(test))]
        column = self.table[first].take(pa.array(kept, pa.int64()))
        self.ds = self.ds.with_columns(**{name: expr})
        self.put(name, column)

    def calendar(self, rng):
        source, name, part = self.pick(rng, True), self.target(rng), str(rng.choice(["month", "day", "hour"]))
        seconds = (self.held(source).cast("float64").clip(-1e4, 1e4) * 400_000).cast("int64")
        expr = getattr(seconds.cast(pa.timestamp("s", "-03:30")).dt, part)()
        moments = [
            None
            if reference.is_missing(x)
            else datetime.datetime.fromtimestamp(min(max(x, -1e4), 1e4) * 400_000, ZONE)
            for x in self.values(source)
        ]
        self.ds = self.ds.with_columns(**{name: expr})
        self.put(name, pa.array([moment and getattr(moment, part) for moment in moments], pa.int32()))

    def join(self, rng):
        if not (names := self.raw_names()):
            return
        key, name, how = str(rng.choice(names)), f"joined{rng.integers(10**6)}", str(rng.choice(["left", "inner"]))
        values = self.values(key)
        known = [value for value in dict.fromkeys(values) if not reference.is_missing(value) and rng.random() < 0.8]
        partners = {value: f"p{number}" for number, value in enumerate(known)}
        type = getattr(self.table[key].type, "value_type", self.table[key].type)
        table = pa.table({key: pa.array(known, type), name: pa.array(partners.values(), pa.string())})
        self.ds = self.ds.join(table, on=key, how=how)
        self.put(name, pa.array([partners.get(value) for value in values], pa.string()))
        if how == "inner":
            self.keep(self.ds, np.flatnonzero([value in partners for value in values]))

    def time_folds(self, rng):
        name = self.pick(rng, True)
        if pa.types.is_boolean(self.table[name].type) or (name in self.bins and self.bins[name].categorical):
            return
        times = np.array(self.values(name), float)
        times[times == 0] = np.nan if name in self.bins else 0
        distinct = np.unique(times[times == times])
        with warnings.catch_warnings(action="ignore"):
            if len(distinct) < 2:
                with pytest.raises(ArgumentError, match="different values"):
                    self.ds.time_folds(1, by=name)
                return
            train, test = self.ds.time_folds(1, by=name)[0]
        # The cut is at the time that comes nearest to halving the rows.
        before = np.array([(times < time).sum() for time in distinct[1:]])
        half = (times == times).sum() // 2
        assert abs(train.count() - half) == np.abs(before - half).min()
        cut = distinct[1:][before == train.count()][0]
        self.keep(*[(train, np.flatnonzero(times < cut)), (test, np.flatnonzero(times >= cut))][rng.integers(2)])

    def raw_filter(self, rng):
        if not self.bins:
            return
        name = str(rng.choice(list(self.bins)))
        feature, codes = self.bins[name], np.array(self.values(name), np.int64)
        if not len(points := feature.categories if feature.categorical else feature.edges):
            return
        place = int(rng.integers(len(points)))
        if feature.categorical:
            self.keep(self.ds.filter(col(name) == points[place]), np.flatnonzero(codes == place + 1))
        else:
            self.keep(self.ds.filter(col(name) >= points[place]), np.flatnonzero(codes > place + 1))

    def recode(self, rng):
        names = [name for name, feature in self.bins.items() if not feature.categorical]
        if not names or not 0 < (label := np.array(self.values(names[0])) > 1).sum() < len(self.table):
            return
        histogram = self.ds.with_columns(label=col(names[0]).codes() > 1).histogram(names, weights="label")
        assert histogram[names[0]].sums["label"].sum() == label.sum()
        merged = histogram.merge_bins("label", max_bins=3, monotone=bool(rng.integers(2)))
        self.ds = self.ds.bin(merged)
        for name in names:
            table = [0, 1, *(1 + np.searchsorted(merged[name].edges, self.bins[name].edges, side="right"))]
            self.put(name, pa.array(np.array(table, np.uint8)[np.array(self.values(name), np.int64)]))
            self.bins[name] = merged[name]

    def grouped_folds(self, rng):
        """Whole groups, of which the laws say only that each is in one fold."""
        key, classes = self.plain(rng), self.strata(rng) if rng.random() < 0.5 else None
        groups = [None if reference.is_missing(value) else value for value in self.values(key)]
        pairs = self.ds.kfold(2, seed=next(self.seeds), key=key, stratify=classes, balanced=True)
        if len(set(groups)) == 1:
            with pytest.raises(ArgumentError, match="cannot fill"):
                pairs[0][0].count()
            return
        tested = pairs[1][1].select(key).to_arrow()[key].to_pylist()
        tested = {None if reference.is_missing(value) else value for value in tested}
        assert not groups or 0 < len(tested) < len(set(groups))
        self.keep(pairs[0][1], np.flatnonzero([group not in tested for group in groups]))
        self.draws += 1
