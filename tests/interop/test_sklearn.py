"""The scikit-learn estimators, in scikit-learn's own checks and tools and against LightGBM's."""

import numpy as np
import pytest

import coltile as ct
from coltile.errors import ArgumentError, ColumnTypeError

pytest.importorskip("sklearn")
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from coltile.interop.sklearn import Classifier, Regressor

X = np.random.default_rng(0).integers(-5, 6, (600, 4)).astype(float)
Y = X[:, 0] * X[:, 1] + 3 * X[:, 2] + np.random.default_rng(1).normal(size=600)
WORDS = np.array(["low", "middle", "high"])[np.digitize(Y, [-5, 5])]
WEIGHTS = np.random.default_rng(2).integers(1, 4, 600).astype(float)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_the_checks_of_scikit_learn(kind):
    results = check_estimator(kind(n_estimators=10, learning_rate=0.3, device="cpu"), on_fail=None, on_skip=None)
    assert {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"} == {}


@pytest.mark.parametrize(("kind", "y"), [(Regressor, Y), (Classifier, Y > 0), (Classifier, WORDS)])
def test_like_the_wrappers_of_lightgbm(kind, y):
    lightgbm = pytest.importorskip("lightgbm")
    params = {"n_estimators": 4, "num_leaves": 5, "reg_lambda": 2.0, "min_child_samples": 5, "n_jobs": 1}
    ours = kind(**params).fit(X, y, WEIGHTS)
    theirs = getattr(lightgbm, f"LGBM{kind.__name__}")(**params, verbosity=-1).fit(X, y, sample_weight=WEIGHTS)
    assert set(theirs.get_params()) - set(ours.get_params()) == {"verbosity"}
    np.testing.assert_allclose(
        ours.predict(X, raw_score=True), theirs.booster_.predict(X, raw_score=True), atol=1e-4
    )
    np.testing.assert_array_equal(ours.feature_importances_, theirs.feature_importances_)


def test_every_kind_of_rows_gives_one_model(tmp_path):
    pandas = pytest.importorskip("pandas")
    np.save(tmp_path / "x.npy", X)
    expected = Classifier(n_estimators=3).fit(X, WORDS, WEIGHTS)
    frame = pandas.DataFrame(X, columns=list("abcd"))
    for rows in (np.load(tmp_path / "x.npy", mmap_mode="r"), csr_array(X), X.tolist(), frame, pandas.DataFrame(X)):
        fitted = Classifier(n_estimators=3).fit(rows, WORDS, WEIGHTS)
        np.testing.assert_array_equal(fitted.predict_proba(rows), expected.predict_proba(X))
    raw = ct.from_numpy(X, names=list("abcd"), y=WORDS, w=WEIGHTS)
    for ds in (raw, raw.bin(raw.fit_bins(list("abcdy")))):
        fitted = Classifier(n_estimators=3).fit(ds, "y", "w")
        assert fitted.feature_names_in_.tolist() == list("abcd")
        for rows in (ds, frame):
            assert fitted.predict(rows).tolist() == expected.predict(X).tolist()


def test_the_text_and_categories_of_a_frame():
    frame = pytest.importorskip("pandas").DataFrame({"word": WORDS, "sign": np.sign(X[:, 0])})
    y = (WORDS == "middle") + 2.0 * (X[:, 0] == 0)
    fitted = Regressor(n_estimators=8, learning_rate=1, min_child_samples=1, min_data_per_group=1)
    fitted.fit(frame, y, categorical_feature=[1])
    assert all(feature.categorical for feature in fitted.model_.bins.values())
    np.testing.assert_allclose(fitted.predict(frame), y, atol=0.01)


def test_early_stopping_and_other_parameters():
    estimator = Regressor(learning_rate=0.9, min_data_in_leaf=2, first_metric_only=True)
    estimator = clone(estimator.set_params(early_stopping_rounds=2))
    estimator.fit(X[:400], Y[:400], eval_set=[(X[400:], Y[400:])], eval_metric="l1")
    errors = estimator.evals_result_["valid_0"]["l1"]
    assert estimator.best_iteration_ == np.argmin(errors) + 1 == len(errors) - 2
    assert np.abs(estimator.predict(X[400:]) - Y[400:]).mean() == pytest.approx(min(errors), rel=1e-5)


@pytest.mark.parametrize("params", [{}, {"metric": "None"}, {"metric": "binary_error"}])
def test_eval_metric_adds_to_the_others_as_in_lightgbm(params):
    theirs = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=2, n_jobs=1, verbose=-1, **params)
    found, expected = (
        list(each.fit(X, Y > 0, eval_set=[(X[:99], Y[:99] > 0)], eval_metric="auc").evals_result_["valid_0"])
        for each in (Classifier(n_estimators=2, **params), theirs)
    )
    assert found == expected


@pytest.mark.parametrize(("kind", "y"), [(Regressor, Y), (Classifier, WORDS)])
def test_the_score_of_a_dataset_is_that_of_its_arrays(kind, y):
    ds = ct.from_numpy(X, y=y, w=WEIGHTS, device="cpu")
    fitted = kind(n_estimators=3).fit(ds, "y", "w")
    assert fitted.score(ds, "y", "w") == kind(n_estimators=3).fit(X, y, WEIGHTS).score(X, y, WEIGHTS)


def test_in_the_tools_of_scikit_learn():
    pipeline = make_pipeline(StandardScaler(), Regressor(n_estimators=10))
    search = GridSearchCV(pipeline, {"regressor__learning_rate": [0.001, 0.3]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"regressor__learning_rate": 0.3}
    assert CalibratedClassifierCV(Classifier(n_estimators=10), cv=2).fit(X, Y > 0).score(X, Y > 0) > 0.85


def test_in_optuna():
    def score(trial):
        rate = trial.suggest_categorical("learning_rate", [0.001, 0.3])
        return cross_val_score(Regressor(n_estimators=10, learning_rate=rate), X, Y, cv=2).mean()

    optuna = pytest.importorskip("optuna")
    sampler = optuna.samplers.GridSampler({"learning_rate": [0.001, 0.3]})
    (study := optuna.create_study(direction="maximize", sampler=sampler)).optimize(score, n_trials=2)
    assert study.best_params == {"learning_rate": 0.3}


def test_refusals():
    with pytest.raises(ArgumentError, match="did you mean 'num_leaves'"):
        Regressor(num_leavs=3).fit(X, Y)
    with pytest.raises(ArgumentError, match="takes functions"):
        Regressor(objective=lambda labels, margins: None).fit(X, Y)
    with pytest.raises(ColumnTypeError, match="names of its columns"):
        Regressor().fit(ct.from_numpy(X), Y)


def test_a_class_that_no_row_has_keeps_its_place():
    rows, y = np.arange(300.0)[:, None], np.arange(300) // 100
    earlier = Classifier(n_estimators=9).fit(rows, y)
    for estimator, options in [
        (Classifier(n_estimators=9, objective="multiclass", num_class=3), {}),
        (Classifier(n_estimators=2), {"init_model": earlier}),
    ]:
        estimator.fit(rows[100:], y[100:], **options)
        assert (estimator.classes_.tolist(), estimator.n_classes_) == ([0, 1, 2], 3)
        assert estimator.predict([[150], [250]]).tolist() == [1, 2]
