"""What is particular to LightGBM: its Dataset, its parameters, and input that could end the process."""

import tempfile

import lightgbm
import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import errors
from coltile.interop import lightgbm as ctl
from coltile.interop.lightgbm import container

PARAMS = {"num_threads": 1, "verbose": -1, "force_col_wise": True}
ROWS = 2001


def widths(device="cpu"):
    """Codes on both sides of each width, in partitions of an odd length."""
    random = np.random.default_rng(0)
    columns = {
        f"{kind}{count}": pa.array(random.permutation(ROWS) % count, mask=np.arange(ROWS) % 97 == 0)
        for kind in "nc"
        for count in (1, 14, 15, 16, 255, 256)
    }
    table = pa.table({**columns, "y": random.random(ROWS), "w": random.random(ROWS)})
    ds = ct.from_arrow(table, device=device, partition_rows=333)
    return ds.bin(ds.fit_bins(columns, max_bins=256, categorical=[name for name in columns if name[0] == "c"]))


def bins_by_row(built, path):
    """Each row's bins, by LightGBM's own account."""
    built._dump_text(path)
    lines = path.read_text().splitlines()[-built.num_data() :]
    return np.array([[int(cell) for cell in line.split(",")[:-1]] for line in lines])


@pytest.fixture(params=["file", "api"])
def way_in(request, monkeypatch):
    """Codes go in as a binary file, or through the API where LightGBM's file is not the one that we know."""
    monkeypatch.setattr(container, "_references", {})
    if request.param == "api":
        monkeypatch.setattr(container, "_TOKEN", b"another format")
    return request.param


def test_the_dataset_has_a_bin_for_each_code(way_in, device, tmp_path):
    ds = widths(device)
    built, table = ctl.dataset(ds, label="y", weight="w"), ds.codes().to_arrow()
    assert (built.reference.template is not None) == (way_in == "file")
    assert built.get_feature_name() == list(ds.bins)
    np.testing.assert_array_equal(built.get_field("label"), table["y"].to_numpy().astype(np.float32))
    np.testing.assert_array_equal(built.get_field("weight"), table["w"].to_numpy().astype(np.float32))
    for (name, feature), found in zip(ds.bins.items(), bins_by_row(built, tmp_path / "dump").T, strict=True):
        codes = table[name].to_numpy().astype(int)
        assert built.feature_num_bin(name) == feature.num_codes
        if feature.categorical:
            assert len(set(zip(codes, found, strict=True))) == len(set(codes)) == len(set(found))
            np.testing.assert_array_equal(found == 0, codes == 0)
        else:
            np.testing.assert_array_equal(found, np.where(codes, codes, feature.num_codes) - 1)


def test_it_trains_as_lightgbm_does_on_the_same_values(way_in):
    random = np.random.default_rng(1)
    matrix = np.where(random.random((ROWS, 3)) < 0.1, np.nan, random.integers(0, 30, (ROWS, 3)))
    y = np.sin(np.nan_to_num(matrix)).sum(axis=1) + random.random(ROWS)
    ds = ct.from_arrow(pa.table({**dict(zip("abc", matrix.T, strict=True)), "y": y}), device="cpu")
    model = ctl.train(PARAMS, ds.bin(ds.fit_bins(["a", "b", "c"])), label="y", num_boost_round=10)
    theirs = lightgbm.train(PARAMS, lightgbm.Dataset(matrix, y), 10)
    np.testing.assert_allclose(model.predict(ds), theirs.predict(matrix), rtol=1e-6)


def test_a_feature_with_many_categories_does_not_blow_up_the_reference(way_in, monkeypatch):
    ds = widths()
    expected = ctl.train(PARAMS, ds, label="y", num_boost_round=3).predict(ds)
    monkeypatch.setattr(container, "_references", {})
    monkeypatch.setattr(container, "_REFERENCE_CELLS", 1)
    np.testing.assert_allclose(ctl.train(PARAMS, ds, label="y", num_boost_round=3).predict(ds), expected)


def test_datasets_work_with_lightgbms_own_functions():
    train, test = (ctl.dataset(part, label="y") for part in widths().kfold(3)[0])
    booster = lightgbm.train(PARAMS | {"min_data_in_leaf": 5}, train, 3, valid_sets=[test])
    assert booster.best_score["valid_0"]["l2"] < 0.1
    assert len(lightgbm.cv(PARAMS, train, 3, nfold=2, stratified=False)["valid l2-mean"]) == 3


@pytest.mark.parametrize(
    "params",
    [
        {"boosting": "dart"},
        {"boosting": "rf", "bagging_fraction": 0.5, "bagging_freq": 1},
        {"data_sample_strategy": "goss", "seed": 7, "data_random_seed": 3},
        {"force_col_wise": False, "force_row_wise": True, "linear_tree": "false", "use_missing": True},
        {"min_gain_to_split": 1e9},
    ],
)
def test_other_ways_of_boosting_are_exact(params):
    x = np.random.default_rng(2).normal(size=500)
    ds = ct.from_arrow(pa.table({"x": np.where(x > 1, np.nan, x), "y": x}), device="cpu")
    model = ctl.train(PARAMS | params, ds.bin(ds.fit_bins("x")), label="y", num_boost_round=5)
    np.testing.assert_array_equal(model.booster.predict(ds.to_arrow()["x"].to_numpy()[:, None]), model.predict(ds))
    assert model.booster.dump_model()["feature_names"] == ["x"]


def test_conflicting_parameters_are_refused_under_every_alias():
    ds = widths()
    conflicts = {
        **dict.fromkeys(["max_bin", "min_data_in_bin", "bin_construct_sample_cnt", "num_machines"], 7),
        **dict.fromkeys(["zero_as_missing", "linear_tree", "feature_pre_filter", "enable_bundle"], True),
        **dict.fromkeys(["categorical_feature", "max_bin_by_feature", "ignore_column", "label_column"], (2,)),
        **dict.fromkeys(["forcedbins_filename", "forcedsplits_filename", "weight_column", "machines"], "name"),
        "use_missing": False,
        "is_enable_sparse": True,
    }
    for name, value in conflicts.items():
        for alias in lightgbm.basic._ConfigAliases.get(name):
            with pytest.raises(errors.ArgumentError, match=f"^{alias}="):
                ctl.train({alias: value}, ds, label="y")
    for name in ("valid_sets", "early_stopping_rounds"):
        with pytest.raises(errors.ArgumentError, match=f"^{name}="):
            ctl.train(PARAMS, ds, label="y", **{name: "other"})


@pytest.mark.parametrize("stray", [-1, 3, 1e9, 0.5])
def test_a_label_outside_the_classes_is_refused_in_evals_too(stray):
    good, bad = (ct.from_arrow(pa.table({"x": [1, 2, 3], "y": [0, 1, last]}), device="cpu") for last in (2, stray))
    params = PARAMS | {"objective": "multiclass", "num_classes": 3}
    with pytest.raises(errors.ArgumentError, match=r"'y' is .* not among the classes \(0, 1, 2\)"):
        ctl.train(params, good.bin(good.fit_bins("x")), label="y", evals=[bad])


def test_binary_labels_of_one_and_two_are_two_classes_under_every_alias():
    ds = ct.from_arrow(pa.table({"x": [1, 2, 3, 4], "y": [1, 2, 2, 2]}), device="cpu")
    for alias in lightgbm.basic._ConfigAliases.get("objective"):
        model = ctl.train(PARAMS | {alias: "binary"}, ds.bin(ds.fit_bins("x")), label="y", num_boost_round=1)
        assert (model.classes.tolist(), model.predict(ds)[0]) == ([1, 2], pytest.approx(0.75))


@pytest.mark.parametrize("change", [-5, 5])
def test_rows_that_differ_from_their_count_are_an_error(way_in, change):
    limits = iter([50, 50 + change])
    ds = widths().slice(0, 100).persist()
    ds = ds.map_batches(lambda _: {"kept": np.arange(100) < next(limits)}, reads="y", adds={"kept": bool})
    with pytest.raises(errors.DataError, match="two passes"):
        ctl.dataset(ds.filter(ct.col("kept")), label="y")


def test_one_row_trains_and_no_file_is_left(tmp_path, monkeypatch):
    ds = widths().slice(1, 2)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert ctl.train(PARAMS, ds, label="y").predict(ds) == pytest.approx(ds.codes().to_arrow()["y"].to_numpy())
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(errors.StorageError, match="TMPDIR"):
        ctl.dataset(ds, label="y")


def test_a_raw_frame_may_have_unseen_and_accented_labels():
    table = pa.table({"tree": ["émeu", "oak", "ash", None] * 200, "y": [1, 5, 2, 9] * 200})
    ds = ct.from_arrow(table, device="cpu")
    model = ctl.train(PARAMS | {"learning_rate": 1}, ds.bin(ds.fit_bins("tree")), label="y", num_boost_round=9)
    frame = pa.table({"tree": ["box", "oak", "émeu", None]}).to_pandas().astype("category")
    np.testing.assert_array_equal(model.booster.predict(frame), model.predict(frame))
    np.testing.assert_allclose(model.predict(frame), [9, 5, 1, 9], atol=0.01)
