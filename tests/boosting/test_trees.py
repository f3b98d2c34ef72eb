"""The trees: against a naive grower, under constraints and sampling, and on rows that strain the sums."""

import re

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col
from tests.support.boosting import FEATURES, binned, code_matrix, naive_tree, rows, text_of

TABLE = rows()
NUMERIC = ["smooth", "steps", "holes", "noise"]


def field(model, name):
    """For each tree, one line of its text as numbers."""
    return [np.array(line.split(), float) for line in re.findall(rf"^{name}=(.*)$", text_of(model), re.MULTILINE)]


@pytest.mark.parametrize(("leaves", "l2"), [(2, 0), (9, 0), (20, 5)])
def test_rounds_match_a_naive_grower(device, leaves, l2):
    table = rows(500)
    ds, labels = binned(table, NUMERIC, max_bins=12, device=device), table["real"].to_numpy().astype(float)
    margins = np.full(len(labels), labels.mean())
    for _ in range(3):
        margins += 0.3 * naive_tree(code_matrix(ds), margins - labels, np.ones(len(labels)), leaves, 10, l2)
    params = {"num_leaves": leaves, "lambda_l2": l2, "eta": 0.3, "min_child_samples": 10}
    np.testing.assert_allclose(
        ct.train(params, ds, label="real", num_boost_round=3).predict(ds), margins, atol=1e-6
    )


def fitted_leaves(table, params, **roles):
    """Each row's prediction after one whole step, and the rows of each leaf."""
    ds = binned(table, [name for name in table.column_names if name in FEATURES])
    scores = ct.train(params | {"learning_rate": 1}, ds, label="y", num_boost_round=1, **roles).predict(ds)
    return scores, [np.flatnonzero(scores == each) for each in np.unique(scores)]


def test_one_positive_in_100_000_is_found():
    steps = np.arange(300_000) % 200
    labels = np.isin(np.arange(300_000), [77, 277, 477])
    ds = binned(pa.table({"steps": steps, "y": labels}), ["steps"], max_bins=255)
    scores = ct.train({"objective": "binary", "max_delta_step": 2}, ds, label="y", num_boost_round=60).predict(ds)
    assert scores[77] == pytest.approx(3 / 1500, rel=0.05)
    assert scores[steps != 77].max() < 1e-6


@pytest.mark.parametrize("size", [1e6, 1e12])
def test_a_huge_label_leaves_the_others_their_digits(size):
    steps = np.append(np.arange(2000) % 4, 9)
    labels = np.append(steps[:-1] + np.random.default_rng(0).normal(size=2000) / 10, size).astype(np.float32)
    params = {"min_data_in_leaf": 1, "boost_from_average": False}
    scores, _ = fitted_leaves(pa.table({"steps": steps, "y": labels}), params)
    means = np.bincount(steps, labels)[steps] / np.bincount(steps)[steps]
    np.testing.assert_allclose(scores, means, rtol=1e-6, atol=1e-6)


def test_weights_over_twelve_orders_of_magnitude():
    rng, steps = np.random.default_rng(0), np.arange(2600) % 13
    weights, labels = (10.0 ** (steps - 6)).astype(np.float32), (rng.normal(size=2600) + steps).astype(np.float32)
    params = {"min_data_in_leaf": 0, "min_sum_hessian_in_leaf": 0}
    scores, leaves = fitted_leaves(pa.table({"steps": steps, "y": labels, "w": weights}), params, weight="w")
    assert len(leaves) == 13
    for leaf in leaves:
        assert scores[leaf[0]] == pytest.approx(labels[leaf].mean(), abs=1e-3)


@pytest.mark.parametrize(("objective", "least_error"), [("regression", 1e-12), ("binary", 1e-15)])
def test_a_nearly_perfect_fit_goes_on_improving(objective, least_error):
    steps = np.arange(1000) % 10
    ds, labels = binned(pa.table({"steps": steps, "y": steps % 2}), ["steps"]), steps % 2
    params = {"objective": objective, "learning_rate": 0.5, "min_sum_hessian_in_leaf": 0}
    assert np.abs(ct.train(params, ds, label="y").predict(ds) - labels).max() < least_error


@pytest.mark.parametrize("weight", [None, "weight"])
@pytest.mark.parametrize(("objective", "level"), [("regression_l1", 0.5), ("quantile", 0.125)])
def test_a_leaf_is_the_quantile_of_its_rows(objective, level, weight):
    table = TABLE.rename_columns({"real": "y"})
    params = {"objective": objective, "num_leaves": 7} | ({"alpha": level} if level != 0.5 else {})
    scores, leaves = fitted_leaves(table, params, weight=weight)
    labels, weights = table["y"].to_numpy().astype(float), table["weight"].to_numpy()
    assert len(leaves) == 7
    for leaf in leaves:
        options = {"weights": weights[leaf], "method": "inverted_cdf"} if weight else {}
        assert scores[leaf[0]] == pytest.approx(np.quantile(labels[leaf], level, **options), abs=1e-9)


@pytest.mark.parametrize("objective", ["regression", "binary", "multiclass"])
def test_constant_features_give_the_mean(objective):
    ds = binned(
        pa.table({"x": [1.0] * 100, "none": pa.nulls(100, pa.float32()), "y": [0, 1, 1, 1] * 25}), ["x", "none"]
    )
    model = ct.train({"objective": objective}, ds, label="y")
    np.testing.assert_allclose(model.predict(ds)[0], [0.25, 0.75] if objective == "multiclass" else 0.75)
    np.testing.assert_array_equal(
        ct.train({"objective": objective}, ds, label="y", init_model=model).predict(ds), model.predict(ds)
    )


def test_a_feature_whose_children_are_clipped_alike_is_tried_further_down():
    """Each half of `pair` is clipped at the root. The cell where both features are 1 is not."""
    steps, pair = np.arange(1200) % 2, np.arange(1200) // 2 % 2
    labels = np.choose(steps + 2 * pair, [9.0, 3, 9, -3])
    params = {"max_delta_step": 1, "boost_from_average": False}
    scores, _ = fitted_leaves(pa.table({"steps": steps, "pair": pair, "y": labels}), params)
    np.testing.assert_array_equal(scores, np.sign(labels))


def test_monotone_constraints_hold_everywhere():
    model = ct.train({"monotone_constraints": {"smooth": 1, "holes": -1}}, binned(TABLE), label="real")
    frame, grid = TABLE.slice(0, 200).to_pandas(), np.linspace(-3, 3, 40)
    for name, direction in (("smooth", 1), ("holes", -1)):
        moves = direction * np.diff([model.predict(frame.assign(**{name: value})) for value in grid], axis=0)
        assert moves.min() >= 0
        assert moves.max() > 0


def test_features_of_other_groups_do_not_interact():
    params = {"interaction_constraints": [["smooth", "holes"], ["steps", "kind"]]}
    model, frame = (
        ct.train(params, binned(TABLE), label="real", num_boost_round=20),
        TABLE.slice(0, 300).to_pandas(),
    )
    effects = model.predict(frame.assign(smooth=1.0, holes=0.0)) - model.predict(
        frame.assign(smooth=-1.0, holes=0.0)
    )
    assert np.ptp(effects) < 1e-12 < effects[0]
    assert set(np.concatenate(field(model, "split_feature"))) == {0, 1, 2, 3}


def test_each_bag_is_drawn_anew_and_all_rows_get_the_tree():
    params, ds, seen = {"subsample": 0.4, "subsample_freq": 2}, binned(TABLE), {}
    model = ct.train(params, ds, label="real", evals=[ds], num_boost_round=6, evals_result=seen)
    sizes = [counts.sum() for counts in field(model, "leaf_count")]
    assert sizes[::2] == sizes[1::2]
    assert len(set(sizes)) == 3
    assert np.allclose(sizes, 1200, atol=100)
    assert seen["valid_0"]["l2"][-1] == pytest.approx(np.mean((model.predict(ds) - TABLE["real"].to_numpy()) ** 2))
    assert text_of(model) != text_of(ct.train(params | {"seed": 1}, ds, label="real", num_boost_round=6))


def test_each_class_has_its_own_share_of_a_bag():
    params = {"objective": "binary", "neg_bagging_fraction": 0.1, "bagging_freq": 1}
    (counts,) = field(ct.train(params, binned(TABLE), label="yes", num_boost_round=1), "leaf_count")
    positives = TABLE["yes"].to_numpy().sum()
    assert counts.sum() == pytest.approx(positives + (3000 - positives) / 10, abs=50)


def test_features_are_sampled_by_tree_and_by_node():
    by_tree, by_node = (
        [
            set(each)
            for each in field(
                ct.train({name: 0.34}, binned(TABLE), label="real", num_boost_round=12), "split_feature"
            )
        ]
        for name in ("feature_fraction", "feature_fraction_bynode")
    )
    assert max(map(len, by_tree)) == 2
    assert set.union(*by_tree) == set(range(6))
    assert min(map(len, by_node)) > 3


@pytest.mark.parametrize("class_weight", [{True: 4}, "balanced"], ids=str)
def test_class_weights_act_as_the_rows_weights(class_weight):
    share = TABLE["yes"].to_numpy().mean()
    weights = (0.5 / share, 0.5 / (1 - share)) if class_weight == "balanced" else (4.0, 1.0)
    ds = binned(TABLE).with_columns(w=ct.when(col("yes")).then(weights[0]).otherwise(weights[1]))
    by_class = ct.train({"objective": "binary", "class_weight": class_weight}, ds, label="yes", num_boost_round=3)
    by_row = ct.train({"objective": "binary"}, ds, label="yes", weight="w", num_boost_round=3)
    np.testing.assert_allclose(by_class.predict(ds), by_row.predict(ds), atol=1e-6)


@pytest.mark.parametrize("count", [300, 70_000], ids=["two bytes", "four bytes"])
def test_wide_codes(device, count):
    values = np.arange(70_000) % count
    chosen = [3, count - 2]
    table = pa.table(
        {
            "number": values,
            "name": values.astype(str),
            "y": 1.0 * (values >= count - 5),
            "z": 1.0 * np.isin(values, chosen),
        }
    )
    ds = ct.from_arrow(table, device=device)
    ds = ds.bin(ds.fit_bins(["number", "name"], max_bins=count + 1, max_categories=count + 1))
    params = {"learning_rate": 1, "num_leaves": 2, "min_data_in_leaf": 1}
    by_number = ct.train(params, ds, label="y", features=["number"], num_boost_round=1)
    np.testing.assert_allclose(by_number.predict(ds), table["y"], atol=1e-7)
    params |= {"cat_smooth": 0, "cat_l2": 0, "min_data_per_group": 1}
    by_name = ct.train(params, ds, label="z", features=["name"], num_boost_round=1)
    np.testing.assert_allclose(by_name.predict(ds), table["z"], atol=1e-7)


def test_bundled_and_sparse_features_match_a_naive_grower(device, tmp_path):
    rng = np.random.default_rng(0)
    hot, rare = rng.integers(0, 30, 1500), np.where(rng.random((4, 1500)) < 0.06, rng.integers(1, 5, (4, 1500)), 0)
    columns = {f"hot{each}": (hot == each).astype(np.float32) for each in range(30)}
    columns |= {f"rare{number}": values for number, values in enumerate(rare)} | {"dense": rng.integers(0, 5, 1500)}
    labels = (rng.normal(size=30)[hot] + rare.sum(axis=0) + columns["dense"] / 3 + rng.normal(size=1500)).astype(
        np.float32
    )
    ds = binned(pa.table(columns | {"y": labels}), list(columns), device=device).save(tmp_path / "store")
    model = ct.train({"learning_rate": 1, "num_leaves": 12}, ds, label="y", num_boost_round=1)
    expected = naive_tree(code_matrix(ds), -labels.astype(float), np.ones(1500), 12)
    np.testing.assert_allclose(model.predict(ds), expected, atol=1e-6)
