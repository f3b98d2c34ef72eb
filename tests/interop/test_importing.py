"""`import_model`, against the libraries' own predictions."""

import numpy as np
import pytest

import coltile as ct
from coltile import errors

pd, lgb, xgb = map(pytest.importorskip, ["pandas", "lightgbm", "xgboost"])
QUIET = {"verbosity": -1, "num_threads": 1, "min_data_per_group": 5, "cat_smooth": 1}
ROWS = 800


def frame(seed, gaps=("x",)):
    """With missing values in `gaps`, and in its categories."""
    random = np.random.default_rng(seed)
    columns = {
        "x": random.normal(size=ROWS),
        "whole": random.integers(-3, 4, ROWS).astype(float),
        "shop": pd.Categorical.from_codes(random.integers(-1, 5, ROWS), ["e", "a", "d", "b", "c"]),
        "zone": pd.Categorical.from_codes(random.integers(0, 3, ROWS), [30, 10, 20]),
        "flat": np.zeros(ROWS),
        "code": random.choice([0, 3, 40, 41, 700], ROWS).astype(float),
    }
    rows = pd.DataFrame(columns)
    for name in gaps:
        rows.loc[random.random(ROWS) < 0.15, name] = np.nan
    return rows


TRAIN = frame(0)
AMOUNT = (
    TRAIN.x.fillna(3) + np.sign(TRAIN.whole) + TRAIN.shop.isin(["e", "b"]) + (TRAIN.zone == 10) + TRAIN.code % 3
).to_numpy()
NUMBERS = ["x", "whole", "code"]


def hard_rows(model):
    """New rows, with gaps where the training had none, unseen numbers, and values on and beside each edge."""
    rows = frame(1, NUMBERS)
    rows.loc[:40, "code"] = np.resize([-1, 5, 9000], 41)
    rows.loc[:40, "whole"] = np.resize([1e-30, -1e-30, -0.0], 41)
    edges = model.bins[next(iter(model.bins))].edges.astype(np.float64)
    near = np.concatenate([edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf), edges * (1 - 4e-8)])
    near = near[np.abs(near) > 1e-34][: ROWS // 2]
    rows.loc[: len(near) - 1, "x"] = near
    return rows


def check(model, rows, expected, folder):
    model.save(folder / "imported")
    loaded = ct.load_model(folder / "imported")
    for found in model.predict(rows), loaded.predict(ct.from_arrow(rows)), loaded.predict(rows.to_dict("records")):
        np.testing.assert_allclose(found, expected, 1e-6, 1e-6)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"zero_as_missing": True},
        {"use_missing": False},
        {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5},
        {"objective": "multiclass", "num_class": 3},
    ],
    ids=str,
)
def test_lightgbm(params, tmp_path):
    label = np.digitize(AMOUNT, [1, 3]) if "num_class" in params else AMOUNT
    booster = lgb.train(QUIET | params, lgb.Dataset(TRAIN, label), 6)
    booster.save_model(tmp_path / "model.txt")
    rows = hard_rows(model := ct.import_model(tmp_path / "model.txt"))
    check(model, rows, booster.predict(rows), tmp_path)
    np.testing.assert_array_equal(ct.import_model(booster).predict(rows), model.predict(rows))
    np.testing.assert_allclose(model.booster.predict(model.booster_input(rows)), booster.predict(rows))
    parts = model.predict(rows, contribs=True).reshape(ROWS, -1)
    np.testing.assert_allclose(parts, booster.predict(rows, pred_contrib=True), atol=1e-9)
    narrow = rows.astype({"x": np.float32})
    np.testing.assert_allclose(model.predict(narrow), booster.predict(narrow))


@pytest.mark.parametrize("suffix", ["json", "ubj"])
@pytest.mark.parametrize("params", [{}, {"booster": "dart", "rate_drop": 0.3, "max_cat_to_onehot": 1}], ids=str)
def test_xgboost(params, suffix, tmp_path):
    booster = xgb.train({"nthread": 1, **params}, xgb.DMatrix(TRAIN, AMOUNT, enable_categorical=True), 6)
    booster.save_model(tmp_path / f"model.{suffix}")
    rows = hard_rows(model := ct.import_model(tmp_path / f"model.{suffix}"))
    expected = booster.predict(xgb.DMatrix(rows, enable_categorical=True))
    check(model, rows, expected, tmp_path)
    np.testing.assert_allclose(model.booster.inplace_predict(model.booster_input(rows)), expected, 1e-6, 1e-6)


def test_categories_that_were_numbers_in_a_matrix(tmp_path):
    matrix, kinds = TRAIN[NUMBERS].to_numpy(), {"feature_types": ["q", "q", "c"], "enable_categorical": True}
    theirs = lgb.train(QUIET, lgb.Dataset(matrix, AMOUNT, categorical_feature=[2]), 6)
    rows = hard_rows(model := ct.import_model(theirs, names=NUMBERS))
    check(model, rows, theirs.predict(rows[NUMBERS].to_numpy()), tmp_path)
    theirs = xgb.train({"nthread": 1}, xgb.DMatrix(matrix, AMOUNT, **kinds), 6)
    rows = hard_rows(model := ct.import_model(theirs, names=NUMBERS))
    check(model, rows, theirs.inplace_predict(rows[NUMBERS].to_numpy()), tmp_path)
    assert list(ct.import_model(theirs).bins) == ["f0", "f1", "f2"]


def test_wrappers_that_stopped_early(tmp_path):
    pytest.importorskip("sklearn")
    noisy, rows = AMOUNT + 3 * np.random.default_rng(0).normal(size=ROWS) > 2, frame(1)
    theirs = xgb.XGBClassifier(n_jobs=1, early_stopping_rounds=2, enable_categorical=True)
    theirs.fit(TRAIN[:600], noisy[:600], eval_set=[(TRAIN[600:], noisy[600:])], verbose=False)
    theirs.save_model(tmp_path / "model.json")
    for source in theirs, tmp_path / "model.json":
        check(ct.import_model(source), rows, theirs.predict_proba(rows)[:, 1], tmp_path)
    theirs = lgb.LGBMClassifier(n_estimators=3, n_jobs=1, verbosity=-1).fit(TRAIN, np.where(noisy, "yes", "no"))
    check(model := ct.import_model(theirs), rows, theirs.predict_proba(rows)[:, 1], tmp_path)
    assert model.classes.tolist() == ["no", "yes"]


@pytest.mark.parametrize("shape", [(2, None), (3, None), (2, 3)])
def test_an_xgboost_classifier_has_its_classes(shape, tmp_path):
    (count, labels), random = shape, np.random.default_rng(0)
    rows, y = random.random((60, 2)), random.integers(0, count, (60, labels) if labels else 60)
    theirs = pytest.importorskip("xgboost").XGBClassifier(n_estimators=2, n_jobs=1).fit(rows, y)
    ct.import_model(theirs).save(tmp_path / "model")
    classes = ct.load_model(tmp_path / "model").classes
    assert classes is None if labels else classes.tolist() == list(range(count))


def test_what_cannot_be_imported_is_refused(tmp_path):
    numbers, ordered = TRAIN[NUMBERS], TRAIN.assign(zone=TRAIN.zone.cat.as_ordered())
    plain = lgb.train(QUIET, lgb.Dataset(numbers, AMOUNT), 2)
    (tmp_path / "short").write_text(plain.model_to_string()[:900])
    (tmp_path / "other").write_bytes(b"\x80\x04")
    ct.import_model(plain).save(tmp_path / "own")
    for source, message in [
        (lgb.train(QUIET | {"linear_tree": True}, lgb.Dataset(numbers, AMOUNT), 2), "linear"),
        (xgb.train({"booster": "gblinear", "nthread": 1}, xgb.DMatrix(numbers, AMOUNT), 1), "linear"),
        (lgb.train(QUIET, lgb.Dataset(ordered, AMOUNT), 1), "unordered categories"),
        (tmp_path / "short", "cut short"),
        (tmp_path / "other", "neither"),
        (tmp_path / "own", "load_model"),
        (tmp_path / "absent", "there is no model"),
        (numbers, "not this DataFrame"),
    ]:
        with pytest.raises(errors.ColtileError, match=message):
            ct.import_model(source)
    with pytest.raises(errors.ArgumentError, match="3 features"):
        ct.import_model(plain, names=["x"])


def test_an_xgboost_classifier_gives_chances_whatever_its_booster_gives():
    pytest.importorskip("sklearn")
    rows, classes = TRAIN[NUMBERS], np.digitize(AMOUNT, [1, 3])
    theirs = xgb.XGBClassifier(n_estimators=3, objective="multi:softmax", n_jobs=1).fit(rows, classes)
    np.testing.assert_allclose(ct.import_model(theirs).predict(rows), theirs.predict_proba(rows), 1e-5)
    np.testing.assert_array_equal(ct.import_model(theirs.get_booster()).predict(rows), theirs.predict(rows))


def test_a_matrix_that_lightgbm_reads_otherwise_than_a_frame_is_refused(tmp_path):
    days = 20130500 + np.arange(ROWS)[:, None] % 31
    theirs = lgb.train(QUIET, lgb.Dataset(days, days[:, 0] % 100), 6)
    ct.import_model(theirs).save(tmp_path / "model")
    model = ct.load_model(tmp_path / "model")
    with pytest.raises(errors.ArgumentError, match="rounds a matrix of integers to float32"):
        model.predict(days)
    for matrix in days.astype("float32"), days % 100:
        np.testing.assert_array_equal(model.predict(matrix), theirs.predict(matrix))

    theirs = lgb.train(QUIET, lgb.Dataset(TRAIN[["x", "zone"]], AMOUNT), 6)
    with pytest.raises(errors.ArgumentError, match="'zone' could be its categories or"):
        ct.import_model(theirs).predict(np.column_stack([TRAIN.x, TRAIN.zone.cat.codes]))
