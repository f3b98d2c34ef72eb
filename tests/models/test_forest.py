"""The forest's kernels against a walk in plain Python, on random trees of every shape."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from coltile.models.forest import Forest, Link
from coltile.models.forest.building import LEAF, Tree
from coltile.types.bins import Bins, FeatureBins
from tests.support.kernels import put


def bins_of(counts):
    return Bins({f"f{n}": FeatureBins(pa.int64(), False, np.arange(count - 2)) for n, count in enumerate(counts)})


def random_tree(random, counts, leaves, width=1, output=0, chain=False, categorical=0.3):
    size = 2 * leaves - 1
    left, right, tips = np.full(size, LEAF), np.full(size, LEAF), [0]
    numbers = iter(1 + random.permutation(size - 1))
    feature, subsets = random.integers(0, len(counts), size), {}
    last_left = random.integers(-2, np.array(counts)[feature] + 2)
    for _ in range(leaves - 1):
        node = tips.pop(-1 if chain else random.integers(len(tips)))
        left[node], right[node] = next(numbers), next(numbers)
        tips += [left[node], right[node]]
        if chain:
            last_left[node] = counts[feature[node]] // 100
        elif random.random() < categorical:
            codes = random.integers(1, counts[feature[node]] + 2, random.integers(0, 40))
            subsets[node] = codes, random.random() < 0.5
    return Tree(
        left,
        right,
        feature,
        last_left,
        random.random(size) < 0.5,
        random.normal(size=(size, width)),
        subsets,
        output,
    )


def walked(trees, counts, columns, base):
    totals = np.repeat(base[:, None], len(columns[0]), axis=1)
    for tree in trees:
        for row, codes in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
            node = 0
            while tree.left[node] != LEAF:
                code = codes[tree.feature[node]]
                if not 0 < code < counts[tree.feature[node]]:
                    left = tree.missing_left[node]
                elif node in tree.subsets:
                    left = (code in tree.subsets[node][0]) == tree.subsets[node][1]
                else:
                    left = code <= tree.last_left[node]
                node = tree.left[node] if left else tree.right[node]
            totals[tree.output : tree.output + tree.values.shape[1], row] += tree.values[node].astype(base.dtype)
    return totals


def check(backend, trees, counts, base, rows):
    random, bins = np.random.default_rng(rows), bins_of(counts)
    # Some codes lie past their feature's last, and have to be read as missing.
    columns = [
        (
            random.integers(0, min(f.num_codes + 3, np.iinfo(f.dtype).max + 1), rows) * (random.random(rows) < 0.9)
        ).astype(f.dtype)
        for f in bins.values()
    ]
    forest = pickle.loads(pickle.dumps(Forest.of(trees, bins, base, Link())))
    by_name = dict(zip(bins, columns, strict=True))
    found = forest.scores(backend, [put(backend, by_name[name]) for name in forest.features], margin=True)
    assert found.dtype == base.dtype
    np.testing.assert_array_equal(backend.download(found), walked(trees, counts, columns, base))


@pytest.mark.parametrize("rows", [0, 1, 32, 33, 301])
@pytest.mark.parametrize(
    ("counts", "dtype"),
    [([2, 16, 256, 40], np.float32), ([256, 257, 9, 65_536], np.float64), ([70_000, 5, 300], np.float64)],
)
def test_trees_of_every_size(any_backend, counts, dtype, rows):
    random = np.random.default_rng(0)
    trees = [random_tree(random, counts, leaves) for leaves in (1, 2, 3, 31, 64, 700)]
    trees += [random_tree(random, counts, leaves, categorical=0) for leaves in (255, 256, 257)]
    trees += [random_tree(random, counts, leaves, chain=True) for leaves in (200, 400)]
    trees.append(random_tree(random, counts, 100, categorical=1))
    check(any_backend, trees, counts, np.array([0.25], dtype), rows)


@pytest.mark.parametrize("rows", [5, 2048 + 77])
@pytest.mark.parametrize("width", [1, 3])
def test_several_outputs(any_backend, width, rows):
    random, counts = np.random.default_rng(1), [50, 256, 7]
    trees = [
        random_tree(random, counts, leaves, width, n % (4 - width)) for n, leaves in enumerate([9, 300, 1, 20])
    ]
    check(any_backend, trees, counts, np.array([1.0, -2.0, 3.0]), rows)


@pytest.mark.parametrize("count", [0, 2])
def test_a_forest_without_splits(any_backend, count):
    random = np.random.default_rng(2)
    check(any_backend, [random_tree(random, [9], 1) for _ in range(count)], [9], np.array([1.5]), 40)


def stump(**changes):
    arrays = {"left": [1, LEAF, LEAF], "right": [2, LEAF, LEAF], "feature": [1, 0, 0], "last_left": [3, 0, 0]}
    arrays |= {"missing_left": [False] * 3, "values": [[0.0], [10.0], [20.0]], **changes}
    return Tree(**{name: np.array(values) for name, values in arrays.items()}, subsets={})


def test_a_split_by_hand(backend):
    forest = Forest.of([stump()], bins_of([4, 6]), np.array([1.0]), Link())
    assert forest.features == ("f1",)
    scores = forest.scores(backend, [backend.upload(np.arange(7, dtype=np.uint8))], margin=True)
    assert backend.download(scores).tolist() == [[21, 11, 11, 11, 21, 21, 21]]


@pytest.mark.parametrize(
    "tree",
    [
        stump(left=[0, LEAF, LEAF]),
        stump(left=[2, LEAF, LEAF]),
        stump(right=[3, LEAF, LEAF]),
        stump(right=[-2, LEAF, LEAF]),
        stump(feature=[2, 0, 0]),
        stump(feature=[-1, 0, 0]),
        stump(values=[[0.0], [1.0]]),
        stump()._replace(output=1),
    ],
)
def test_nodes_that_would_lead_out_of_bounds_are_refused(tree):
    with pytest.raises(ValueError, match="tree"):
        Forest.of([tree, stump()], bins_of([4, 6]), np.zeros(1), Link())


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        (Link("identity", divisor=2), [[0, -1, 500], [1, 0, 0]]),
        (Link("sigmoid", scale=0.5), [[0.5, 0.268941, 1], [0.731059, 0.5, 0.5]]),
        (Link("softmax"), [[0.119203, 0.119203, 1], [0.880797, 0.880797, 0]]),
        (Link("exp"), [[1, 0.135335, np.inf], [7.389056, 1, 1]]),
        (Link("softplus"), [[0.693147, 0.126928, np.inf], [2.126928, 0.693147, 0.693147]]),
        (Link("signed square"), [[0, -4, 1e6], [4, 0, 0]]),
        (Link("sorted"), [[0, -2, 0], [2, 0, 1000]]),
        (Link("step"), [[0, 0, 1], [1, 0, 0]]),
        (Link("argmax"), [[1, 1, 0]]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_links(backend, link, expected, dtype):
    found = link(backend, backend.upload(np.array([[0, -2, 1000], [2, 0, 0]], dtype)))
    assert found.dtype == dtype
    np.testing.assert_allclose(backend.download(found), expected, rtol=1e-5)
