"""Any pipeline, on any partitioning, budget, backend and scheduler, agrees with an independent reference."""

import math
import operator
import os
import re
import tempfile
from collections import Counter
from contextlib import nullcontext
from itertools import count, pairwise
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import coltile as ct
from coltile import col
from coltile.errors import ArgumentError, BudgetError
from coltile.plan import sizing
from tests.support import fitting, reference
from tests.support.boosting import text_of
from tests.support.fixtures import local_cluster
from tests.support.living import LivingStore
from tests.support.reference import is_missing
from tests.support.shaping import Shaping

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning", "ignore:.*which is slow")

EXAMPLES = int(os.environ.get("COLTILE_PIPELINES", "60"))
LABELS = ["", "ash", "elm", "oak", "yew", "érable"]


def random_table(rng, rows):
    """Floats are multiples of a quarter, so that sums are exact in any order."""

    def holed(values, type=None):
        return pa.array(
            values, type, mask=rng.random(rows) < rng.choice([0, 0, 0.1, 0.8, 1], p=[0.2, 0.2, 0.5, 0.07, 0.03])
        )

    hot = rng.integers(0, rng.choice([4, 12]), rows)
    columns = {
        "float": holed(np.where(rng.random(rows) < 0.1, np.nan, rng.integers(-40, 40, rows) / 4), pa.float32()),
        "small": holed(rng.integers(-3, 4, rows), pa.int8()),
        "rising": holed(np.arange(rows) * 3),
        "flag": holed(rng.random(rows) < 0.3),
        "text": holed(rng.choice(LABELS, rows), pa.string()),
        "tree": holed(rng.choice(LABELS, rows), pa.string()).dictionary_encode(),
        **{f"hot{n}": pa.array((hot == n) * rng.integers(1, 3, rows), pa.uint8()) for n in range(4)},
    }
    return pa.table(columns)


def without_nan(column):
    return pc.if_else(column.is_null(nan_is_null=True), None, column)


class Pipeline(LivingStore, Shaping):
    """A Dataset beside the table that it should give. Each step draws its arguments from `rng`."""

    def __init__(self, rng, rows, source, folder, **options):
        self.table, self.rows, self.draws, self.subset, self.bins = (
            random_table(rng, rows),
            np.arange(rows),
            0,
            False,
            {},
        )
        self.paths, self.options = (folder / f"{number}" for number in count()), options
        self.spaces, self.repeats = 1, False
        self.seeds = count(10)
        """For keyed draws, which a store would otherwise have to keep apart from earlier ones."""
        cuts = [0, *np.sort(rng.integers(0, rows + 1, rng.integers(4))), rows]
        pieces = [self.table.slice(start, stop - start) for start, stop in pairwise(cuts)]
        if source == "parquet":
            paths = [next(self.paths) for _ in pieces]
            for piece, path in zip(pieces, paths, strict=True):
                pq.write_table(piece, path, row_group_size=int(rng.integers(20, 200)))
            self.ds = ct.read_parquet(paths, **options)
        else:
            self.ds = ct.from_arrow(pa.concat_tables(pieces), **options)
        if source == "store":
            self.bin(rng, [name for name in self.table.column_names if name.startswith("hot")])
            self.save(rng)

    def pick(self, rng, numeric=False):
        fits = [f.name for f in self.table.schema if not numeric or pa.types.is_primitive(f.type)]
        return str(rng.choice(fits))

    def put(self, name, column):
        self.table = pa.table({**dict(zip(self.table.column_names, self.table.columns, strict=True)), name: column})
        self.bins.pop(name, None)

    def target(self, rng):
        return self.pick(rng) if rng.random() < 0.3 else f"new{rng.integers(3)}"

    def keep(self, ds, positions):
        positions = np.asarray(positions, np.int64)
        self.ds, self.table, self.rows, self.subset = ds, self.table.take(positions), self.rows[positions], True

    def held(self, name):
        return col(name).codes() if name in self.bins else col(name)

    def values(self, name):
        return self.table[name].to_pylist()

    def with_columns(self, rng):
        a, b, name = self.pick(rng, True), self.pick(rng, True), self.target(rng)
        if rng.random() < 0.3:
            a = self.pick(rng)
            expr, column = self.held(a), self.table[a]
        else:
            expr = (self.held(a).cast("float64") - self.held(b).fill_null(True)).abs().clip(upper=50)
            left, right = (self.table[each].cast(pa.float64()) for each in (a, b))
            column = pc.abs(pc.subtract(without_nan(left), pc.if_else(right.is_null(nan_is_null=True), 1.0, right)))
            column = pc.if_else(pc.greater(column, 50), 50.0, column)
        self.ds = self.ds.with_columns(**{name: expr})
        self.put(name, column)

    def window(self, rng):
        name, lag = self.target(rng), int(rng.choice([1, 2, 45]))
        if rng.random() < 0.3:
            source = self.pick(rng)
            expr, column = self.held(source).shift(lag), reference.shifted(self.table[source], lag)
        else:
            source, statistic = self.pick(rng, True), rng.choice(["sum", "min", "max"])
            shape = int(rng.choice([2, 5, 30])), int(rng.integers(1, 4)), [None, 0, 2][rng.integers(3)]
            expr = getattr(self.held(source).rolling(*shape), statistic)().shift(lag - 1)
            column = reference.shifted(reference.rolling(self.table[source], statistic, *shape), lag - 1)
        if self.subset:
            with pytest.raises(ArgumentError, match="persist"):
                self.ds.with_columns(**{name: expr})
            self.persist(rng)
        self.ds = self.ds.with_columns(**{name: expr})
        self.put(name, column)

    def filter(self, rng):
        a, b, bound = self.pick(rng, True), self.pick(rng), rng.choice([0, 1, 1.5, 100]).item()
        compare = [operator.le, operator.ne, operator.ge][rng.integers(3)]
        labelled = not pa.types.is_primitive(self.table[b].type)
        predicate = compare(self.held(a), bound) | (
            col(b).is_in(LABELS[:3]) if labelled else self.held(b).is_null()
        )
        kept = [
            (not is_missing(x) and compare(x, bound)) or (y in LABELS[:3] if labelled else is_missing(y))
            for x, y in zip(self.values(a), self.values(b), strict=True)
        ]
        self.keep(self.ds.filter(predicate), np.flatnonzero(kept))

    def map_batches(self, rng):
        source, name = self.pick(rng, True), self.target(rng)
        ds = self.ds.with_columns(held=self.held(source))
        ds = ds.map_batches(lambda c: {name: c["held"].astype("f8") + 1}, reads="held", adds={name: "f8"})
        self.ds = ds.drop("held")
        self.put(name, pc.add(without_nan(self.table[source].cast(pa.float64())), 1))

    def bin(self, rng, names=None):
        names = names or [name for name in self.raw_names() if rng.random() < 0.7]
        if not names:
            return
        limits = {"max_bins": int(rng.choice([3, 15, 255, 300])), "max_categories": int(rng.choice([4, 99, 99]))}
        sample_rows, seed = int(rng.choice([20, 90, 200_000])), int(rng.integers(9))
        bins = self.ds.fit_bins(names, sample_rows=sample_rows, seed=seed, **limits)
        assert list(bins) == names
        for name, feature in bins.items():
            assert feature.categorical != pa.types.is_primitive(self.table[name].type)
            values = self.values(name)
            sample = fitting.fitting_sample(values, self.rows.tolist(), sample_rows, seed, self.draws)
            fitting.assert_fitted(feature, values, sample, **limits)
        if sample_rows < len(self.table):
            event("a sampled fit")
        else:
            # The laws leave some choice, which must not depend on how the rows came.
            assert bins == ct.from_arrow(self.table, device="cpu").fit_bins(names, **limits)
        self.table = reference.binned(self.table, bins)
        self.ds, self.bins = self.ds.bin(bins), {**self.bins, **bins}

    def select(self, rng):
        names = list(dict.fromkeys([*(self.pick(rng) for _ in range(8)), self.pick(rng, True)]))
        self.ds, self.table = self.ds.select(*names), self.table.select(names)
        self.bins = {name: self.bins[name] for name in names if name in self.bins}

    def take(self, rng):
        rows = len(self.table)
        index = rng.integers(-rows, rows, rng.integers(2 * rows)) if rows else np.empty(0, int)
        index = [index, np.sort(np.abs(index + 0.5).astype(int)), rng.random(rows) < 0.7][rng.integers(3)]
        self.repeats |= index.dtype != bool
        self.keep(self.ds.take(index), np.arange(rows)[index])

    def slice(self, rng):
        rows, step = len(self.table), int(rng.choice([1, 1, 2, 7, -1, -3]))
        ends = [rng.choice([None, rows // 5, -rows - 3]), rng.choice([None, -1 - rows // 5, rows + 3])]
        start, stop = ends if step > 0 else ends[::-1]
        self.keep(self.ds.slice(start, stop, step), np.arange(rows)[start:stop:step])

    def plain(self, rng):
        """A column that is not binned. Draws by binned ones have their law in test_same_values.py."""
        if (name := self.pick(rng)) in self.bins:
            self.ds = self.ds.with_columns(**{name: self.held(name)})
            del self.bins[name]
        return name

    def strata(self, rng):
        """A column to stratify by, or None where that would be refused."""
        name = self.plain(rng)
        sizes = Counter(None if is_missing(value) else value for value in self.values(name))
        return name if list(sizes.values()).count(1) < 100 else None

    def keys(self, rng, keyed=False):
        """The key of a draw, what it hashes in each row, and its seed."""
        if keyed or rng.random() < 0.3:
            return (key := self.plain(rng)), self.values(key), next(self.seeds)
        return None, self.rows.tolist(), int(rng.integers(9))

    def sample(self, rng):
        (key, keys, seed), replace = self.keys(rng), bool(rng.integers(2))
        fraction = rng.choice([0.5, 0.9, 2.5 if replace else 1]).item()
        positions = reference.sample(keys, fraction, seed, self.draws, replace)
        self.keep(self.ds.sample(fraction, seed=seed, replace=replace, key=key), positions)
        self.draws, self.repeats = self.draws + 1, self.repeats or replace

    def kfold(self, rng):
        # Folds that keep copies together have their law in tests/plan/test_folds.py.
        (key, keys, seed), k, test = self.keys(rng, self.repeats), int(rng.integers(2, 5)), int(rng.random() < 0.3)
        if key is None and rng.random() < 0.6 and (name := self.strata(rng)):
            pairs = self.ds.kfold(k, seed=seed, stratify=name)
            folds = reference.stratified_folds(self.values(name), k, seed, self.draws)
        else:
            pairs, folds = self.ds.kfold(k, seed=seed, key=key), reference.folds(keys, k, seed, self.draws)
        self.keep(pairs[1][test], np.flatnonzero((folds == 1) == test))
        self.draws += 1

    def split(self, rng):
        name, missing, side = self.pick(rng), str(rng.choice(["left", "right"])), int(rng.integers(2))
        values, feature = self.values(name), self.bins.get(name)
        if feature is not None:
            points = feature.categories if feature.categorical else feature.edges
            place = int(rng.integers(len(points))) if len(points) else None
            if feature.categorical:
                threshold, last, missing = set(points[:place]), place or 0, "right"
            else:
                threshold, last = (-math.inf, 0) if place is None else (points[place], place + 1)
            left = [code <= last if code else missing == "left" for code in values]
        elif pa.types.is_primitive(self.table[name].type):
            threshold = 0.5
            left = [missing == "left" if is_missing(x) else x < threshold for x in values]
        else:
            threshold = set(LABELS[::2])
            left = [missing == "left" if x is None else x in threshold for x in values]
        self.keep(self.ds.split(name, threshold, missing=missing)[side], np.flatnonzero(np.array(left) != side))

    def persist(self, rng):
        self.ds, self.subset = self.ds.persist(), False

    def save(self, rng):
        self.path = next(self.paths)
        self.ds = self.ds.save(self.path)
        self.rows, self.draws, self.subset, self.spaces = np.arange(len(self.table)), 0, False, 1

    def check(self, rng):
        ds, table = self.ds.codes(), self.table
        assert ds.schema == table.schema
        assert dict(self.ds.bins or {}) == self.bins
        reference.assert_same(ds.to_arrow(), table)
        match rng.integers(5):
            case 0:
                assert ds.count() == len(table)
            case 1:
                reference.assert_same(self.ds.collect().codes().to_arrow(), table)
            case 2:
                stores = list(self.ds.batches(50))
                assert len(stores) == math.ceil(len(table) / 50)
                for number, store in enumerate(stores):
                    reference.assert_same(store.codes().to_arrow(), table.slice(50 * number, 50))
            case 3:
                name = self.pick(rng)
                reference.assert_same(ds.select(name).to_arrow(), table.select([name]))
            case 4:
                self.check_looks(rng)
        if self.bins:
            weights = [name for name in [self.pick(rng, True)] if name not in self.bins]
            for name, found in self.ds.histogram(weights=weights).items():
                size = self.bins[name].num_codes
                np.testing.assert_array_equal(found.counts, reference.histogram(table[name], size))
                for weight in weights:
                    expected = reference.histogram(table[name], size, table[weight])
                    np.testing.assert_array_equal(found.sums[weight], expected)
            if len(table) and rng.random() < 0.5:
                self.check_training(rng)

    def check_training(self, rng):
        """The model is that of the same rows in a plain store, on this process's CPU."""
        first, last = (list(self.bins)[place] for place in (0, -1))
        ds = self.ds.with_columns(learnt=(col(first).codes() * 7 + col(last).codes()) % 5)
        params = {"objective": str(rng.choice(["l2", "l1", "huber"])), "num_leaves": 6, "min_data_in_leaf": 2}
        params |= {"min_data_per_group": 2, "cat_smooth": 1, "bagging_fraction": 0.8, "bagging_freq": 1}
        given = {"label": "learnt", "features": list(self.bins), "num_boost_round": 2}
        ds.select("learnt", *self.bins).save(path := next(self.paths))
        with dask.config.set(scheduler="sync"):
            expected = text_of(ct.train(params, ct.open_store(path, device="cpu"), **given))
        assert text_of(ct.train(params, ds, **given)) == expected


STEPS = "with_columns window filter map_batches bin select take slice sample kfold split persist save".split()  # noqa: SIM905
STEPS += ["append", "update", "compact"]
STEPS += ["rename", "concat", "when", "calendar", "join", "time_folds", "raw_filter", "recode", "grouped_folds"]


def check_pipeline(device, seed, steps):
    # Hypothesis varies one choice at a time, so the steps join the seed to give each example its own setting.
    seed = [seed, *map(STEPS.index, steps)]
    setting = np.random.default_rng(seed)
    if setting.random() < 0.4:
        steps = [*steps[:-1], "bin", steps[-1]]
    rows = int(setting.choice([301, 301, 301, 150, 150, 150, 64, 33, 5, 1, 0]))
    source, partition_rows = setting.choice(["arrow", "parquet", "store"]), setting.choice([None, None, 100, 19])
    # Budgets narrow the blocks before they shorten the batches, so roomy runs get short batches of all columns.
    short_batches = mock.patch.multiple(sizing, _CPU_BATCH_ROWS=32, _GPU_BATCH_ROWS=32)
    # A tight run gets the least of these budgets that is not refused, and so has short batches and narrow blocks.
    for memory in [2**power for power in range(12, 26)] if setting.random() < 0.5 else [None]:
        with tempfile.TemporaryDirectory() as folder, short_batches if memory is None else nullcontext():
            rng, options = np.random.default_rng(seed), {"memory": memory, "partition_rows": partition_rows}
            try:
                pipeline = Pipeline(rng, rows, source, Path(folder), device=device, **options)
                for step in steps:
                    getattr(pipeline, step)(rng)
                pipeline.check(rng)
            except BudgetError:
                continue
            event(f"{source} in {memory} bytes")
            return
    pytest.fail("every budget was refused")


pipelines = given(seed=st.integers(0, 2**32), steps=st.lists(st.sampled_from(STEPS), min_size=2, max_size=7))


@settings(max_examples=EXAMPLES)
@pipelines
def test_a_random_pipeline_agrees_with_the_reference(device, seed, steps):
    check_pipeline(device, seed, steps)


@pytest.fixture
def cluster():
    with local_cluster():
        yield


@pytest.mark.cluster
@pytest.mark.slow
@settings(max_examples=max(EXAMPLES // 3, 1))
@pipelines
def test_a_random_pipeline_on_a_cluster_agrees_with_the_reference(cluster, seed, steps):
    check_pipeline("cpu", seed, steps)


def test_tight_budgets_give_several_batches_and_blocks():
    sizes = []

    def note(arrays):
        sizes.append(len(arrays["small"]))
        return {"copy": arrays["small"]}

    ds = ct.from_arrow(random_table(np.random.default_rng(0), 301), device="cpu", memory=2**13)
    ds = ds.map_batches(note, reads="small", adds={"copy": "int8"})
    assert len(ds.to_arrow()) == sum(sizes) == 301
    assert max(sizes) < 150
    assert int(re.search(r"column blocks: +(\d+)", ds.explain())[1]) > 1
