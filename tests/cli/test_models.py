"""`coltile train` and `coltile score`."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.cli import main

ROWS = 600
KEPT = "id,late,amount,word,grade,query,w,gappy"
ONE_THREAD = {
    "coltile": "num_threads=1",
    "xgboost": "nthread=1",
    "lightgbm": "num_threads=1",
    "catboost": "thread_count=1",
}


def rows(seed):
    random = np.random.default_rng(seed)
    x, zip_code = random.normal(size=ROWS), random.choice(["007", "010", "123"], ROWS)
    amount = 3 * x + (zip_code == "007") + random.normal(size=ROWS)
    return pa.table(
        {
            "id": np.arange(ROWS),
            "noise": random.random(ROWS),
            "x": x,
            "zip": zip_code,
            "late": amount > 0,
            "amount": amount,
            "word": np.array(["low", "mid", "top"])[np.digitize(amount, [-1, 1])],
            "grade": np.digitize(amount, [-1, 1]),
            "query": np.arange(ROWS) // 10,
            "w": random.random(ROWS),
            "gappy": pa.array(np.where(np.arange(ROWS) == 9, np.nan, amount > 0), mask=np.arange(ROWS) < 2),
        }
    )


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    def run(line, status=0):
        found, (out, err) = main(shlex.split(line)), capsys.readouterr()
        assert found == status, err
        return err if status else out

    monkeypatch.chdir(tmp_path)
    pq.write_table(rows(0), "old.parquet")
    pq.write_table(rows(1), "new.parquet")
    run(f"build old.parquet old --keep {KEPT}")
    return run


@pytest.fixture(params=ONE_THREAD)
def trainer(request):
    pytest.importorskip(request.param)
    return f"--trainer {request.param} --param {ONE_THREAD[request.param]}"


def test_from_a_folder_to_scores(run, trainer):
    lines = run(f"train old model --label late --rounds 5 --folds 3 {trainer}").splitlines()
    scores = [float(re.fullmatch(rf"fold {n}: auc (\S+) after 5 rounds", lines[n], re.I)[1]) for n in (1, 2, 3)]
    mean, deviation = map(float, re.fullmatch(r"mean: auc (\S+), deviation (\S+)", lines[4], re.I).groups())
    assert lines[0].endswith("on 600 rows and 3 features")
    assert min(scores) > 0.85
    assert (mean, deviation) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)), abs=1e-3)
    assert (lines[5], lines[7].split()[0]) == ("model: 5 rounds, for True against False", "x")
    assert run("score model new.parquet scores --keep id") == "scores: 600 rows of id, prediction\n"
    expected = {"id": list(range(ROWS)), "prediction": ct.load_model("model").predict(rows(1)).tolist()}
    assert pq.read_table("scores").to_pydict() == expected


@pytest.mark.parametrize("name", ["coltile", "lightgbm"])
def test_the_rounds_are_those_that_found_a_split(run, name):
    pytest.importorskip(name)
    flags = f"--label amount --trainer {name} --rounds 9 --folds 2 --param num_threads=1"
    # Half of the rows cannot fill two leaves, and all of them can.
    lines = run(f"train old model {flags} --param min_data_in_leaf=200").splitlines()
    assert [line.partition(" after ")[2] for line in lines[1:3]] == ["1 round"] * 2
    assert lines[4] == "model: 9 rounds"
    assert "\nstump: 1 round\n" in run(f"train old stump {flags} --param min_data_in_leaf=400")


def test_the_metric_on_a_validation_store_is_the_saved_models(run, trainer):
    run("build new.parquet new --bins old")
    out = run(f"train old model --label amount --valid new --rounds 300 --early-stop 3 --param eta=0.5 {trainer}")
    score, rounds = re.search(r"^new: rmse (\S+) after (\d+) round", out, re.I | re.M).groups()
    model = ct.load_model("model")
    errors = model.predict(rows(1)) - rows(1)["amount"].to_numpy()
    assert float(score) == pytest.approx(np.mean(errors**2) ** 0.5, abs=1e-4)
    booster = model.booster
    count = getattr(booster, "num_boosted_rounds", None) or getattr(
        booster, "num_trees", lambda: booster.tree_count_
    )
    assert int(rounds) == count() < 300


@pytest.mark.parametrize(
    ("flags", "metric", "classes"),
    [
        ("--label amount --weight w --offset w --fold-time id", "rmse", None),
        ("--label word --fold-key query", "multiclass|mlogloss|multi_logloss", ["low", "mid", "top"]),
        ("--label grade --task multiclass --features x,zip", "multiclass|mlogloss|multi_logloss", [0, 1, 2]),
        ("--label grade --group query", "ndcg(@|:top=)10", None),
        ("--label grade --group query --early-stop 1", "ndcg(@|:top=)10", None),
        ("--label gappy --skip-unlabelled --early-stop 1", "auc", [0, 1]),
    ],
)
def test_the_label_decides_the_task(run, trainer, flags, metric, classes):
    out = run(f"train old model --rounds 2 --folds 2 {flags} {trainer}")
    assert re.search(f"^mean: ({metric})", out, re.I | re.M)
    found = ct.load_model("model").classes
    assert (found if found is None else found.tolist()) == classes


def test_the_default_trainer_needs_no_other(run, monkeypatch):
    for name in "xgboost", "lightgbm", "catboost":
        monkeypatch.setitem(sys.modules, name, None)
        for module in [module for module in sys.modules if module.startswith(f"coltile.interop.{name}")]:
            monkeypatch.delitem(sys.modules, module)
    line = "train old model --label late --rounds 3 --folds 2"
    assert 'pip install ".[xgboost]"' in run(f"{line} --trainer xgboost", 1)
    assert run(line).startswith("coltile, binary,")
    assert run("score model new.parquet scores --keep id") == "scores: 600 rows of id, prediction\n"


def test_the_shares_of_the_gain_are_lightgbms(run):
    pytest.importorskip("lightgbm")
    shown = dict(re.findall(r"^(\w+) +(\S+)%$", run("train old model --label amount --folds 0"), re.M))
    booster = ct.load_model("model").booster
    shares = booster.feature_importance("gain") / booster.feature_importance("gain").sum()
    assert [float(shown[name]) for name in booster.feature_name()] == pytest.approx(100 * shares, abs=0.051)


def test_folds_that_split_queries_are_refused(run, trainer):
    for flags in "--fold-key id", "--fold-time w", "--valid new":
        run("build new.parquet new --bins old --overwrite")
        error = run(f"train old model --label grade --group query --rounds 1 {flags} {trainer}", 1)
        assert re.search("have other rows in the training set.*--fold-key query", error)


def test_catboosts_model_of_all_rows_has_the_learning_rate_that_was_validated(run):
    pytest.importorskip("catboost")
    rates = []
    for flags in "--folds 0", "--folds 3 --early-stop 1":
        out = run(f"train old model --label w --rounds 500 --trainer catboost --param thread_count=1 {flags}")
        rates.append(ct.load_model("model").booster.get_all_params()["learning_rate"])
        Path("model").unlink()
    assert int(re.search(r"^model: (\d+) round", out, re.M)[1]) < 30
    assert rates[1] == pytest.approx(rates[0], abs=0.05)


def test_parameters_reach_the_trainer(run):
    params = """--param objective=reg:absoluteerror --param 'eval_metric=["rmse", "mae"]' --param max_depth=1"""
    out = run(f"train old model --label amount --rounds 3 --folds 2 --trainer xgboost --param nthread=1 {params}")
    assert out.startswith("xgboost, reg:absoluteerror,")
    assert "mean: mae" in out
    assert [len(tree.splitlines()) for tree in ct.load_model("model").booster.get_dump()] == [3, 3, 3]


def test_a_store_or_csv_is_scored_as_parquet_is(run):
    run("train old model --label word --rounds 3 --folds 0 --param nthread=1")
    pyarrow.csv.write_csv(rows(0), "old.csv", pyarrow.csv.WriteOptions(quoting_style="none"))
    expected = ct.load_model("model").predict(rows(0), margin=True)
    for source in "old.parquet", "old", "old.csv":
        run(f"score model {source} scores --name p --margin --overwrite")
        written = pq.read_table("scores")
        assert written.column_names == [*KEPT.split(","), "p_low", "p_mid", "p_top"]
        np.testing.assert_array_equal(np.stack(written.columns[-3:], axis=1), expected)


def test_a_binned_label_whose_codes_tell_its_values_gives_the_model_of_a_kept_one(run, trainer):
    run(f"build old.parquet all --drop {KEPT.replace('word,', '').replace('gappy', 'w')}")
    for label in "word", "gappy --skip-unlabelled":
        flags = f"--label {label} --features x,zip --rounds 2 --folds 2 --overwrite {trainer}"
        reports = [run(f"train {store} model {flags}") for store in ("old", "all")]
        assert reports[0] == reports[1]
    assert ct.load_model("model").classes.tolist() == [0, 1]


def test_a_kept_column_can_be_named_as_a_feature(run):
    run("train old model --label late --features amount,x --param max_bin=4 --rounds 2 --folds 2")
    assert [each.num_codes for each in ct.load_model("model").bins.values()] == [5, 256]


def test_a_flag_says_whether_bytes_are_values_or_codes(run):
    run("train old model --label late --features grade --rounds 3 --folds 0")
    model, grades = ct.load_model("model"), rows(1)["grade"].to_numpy()
    for flag, column in ("--no-binned", grades), ("--binned", grades + 1):
        pq.write_table(pa.table({"grade": column.astype(np.uint8)}), "bytes.parquet")
        assert "pass --binned if all features are codes, or --no-binned" in run("score model bytes.parquet s", 1)
        run(f"score model bytes.parquet scores --overwrite {flag}")
        np.testing.assert_array_equal(pq.read_table("scores")["prediction"], model.predict(rows(1)))


def test_a_trainers_error_comes_without_its_stack(run):
    error = run("train old model --label amount --group query --folds 0 --trainer xgboost --param nthread=1", 1)
    assert "positive integer" in error
    assert "libxgboost" not in error


def test_scores_that_are_named_like_another_format_are_warned_of(run, capsys):
    run("train old model --label late --rounds 1 --folds 0 --param nthread=1")
    for dest, warned in ("scores.csv", True), ("scores.parquet", False):
        assert main(["score", "model", "new.parquet", dest]) == 0
        assert ("a folder of Parquet files, and not as a" in capsys.readouterr().err) == warned


def test_bad_requests_are_refused_and_change_nothing(run):
    run("train old model --label late --rounds 1 --folds 0 --param nthread=1")
    pq.write_table(rows(0).drop_columns("x"), "thin.parquet")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    for line, status, message in [
        ("train old model --label late", 1, "add --overwrite"),
        ("train old old --label late --overwrite", 1, "is a folder"),
        ("train old new.parquet --label late --overwrite", 1, "is not a coltile model"),
        ("train old absent/model --label late", 1, "folder is missing"),
        ("train old.parquet other --label late", 1, "store"),
        ("train old other --label x", 1, "build it with --keep"),
        ("train old other --label lat", 1, "did you mean 'late'"),
        ("train old other --label gappy", 1, "missing in 3 rows of old: add --skip-unlabelled"),
        ("train old other --label late --features amout", 1, "did you mean 'amount'"),
        ("train old other --label late --param max_dept=3", 1, "did you mean 'max_depth'"),
        ("train old other --label late --param gamma=3", 1, "but --trainer xgboost has"),
        ("train old other --label late --param objective=reg:logistic", 1, "but --trainer xgboost has"),
        ("train old other --label late --param n_estimators=3", 1, "pass --rounds"),
        ("train old other --label late --param objective=reg:logistic --task binary", 1, "leave one of them out"),
        ("train old other --label word --task regression", 1, "needs numbers"),
        ("train old other --label late --param depth", 2, "NAME=VALUE"),
        ("train old other --label amount --param scale_pos_weight=9", 1, "scale_pos_weight has no effect"),
        ("train old other --label late --seed 1 --param random_state=2", 1, "--seed sets it too"),
        (
            "train old other --label late --trainer lightgbm --param boosting=dart --early-stop 2",
            1,
            "no early stopping",
        ),
        ("train old other --label late --param eta=0.1 --param eta=0.2", 2, "given twice"),
        ("train old other --label late --open-ports", 2, "is for a cluster"),
        ("train old other --label late --folds 1", 2, "at least 2"),
        ("train old other --label late --rounds 0", 2, "at least 1"),
        ("train old other --label late --valid old --folds 3", 2, "together"),
        ("train old other --label late --folds 0 --early-stop 3", 2, "together"),
        ("train old other --label late --trainer forest", 2, "lightgbm"),
        ("score old new.parquet scores", 1, "cannot read the model"),
        ("score new.parquet new.parquet scores", 1, "not a file that Model.save"),
        ("score model new.parquet old --overwrite", 1, "not a folder that"),
        ("score model thin.parquet scores", 1, "no column 'x'"),
        ("score model old scores --keep x", 1, "binned in the store"),
        ("score model new.parquet scores --name id", 1, "--name"),
    ]:
        assert message in run(line, status), line
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.filterwarnings("default::coltile.ColtileWarning")
def test_both_commands_run_on_workers(run, capsys):
    line = "train old model --label late --rounds 2 --folds 2 --workers 2 --overwrite"
    assert "fold 2: auc" in run(line)
    for flag in "", "--open-ports":
        assert main(shlex.split(f"{line} --trainer xgboost {flag}")) == 0
        out, err = capsys.readouterr()
        assert "fold 2: auc" in out
        assert len(re.findall("XGBoost trains in this process.*--open-ports", err)) == (not flag)
    run("score model old scores --workers 2")
    np.testing.assert_array_equal(pq.read_table("scores")["prediction"], ct.load_model("model").predict(rows(0)))


@pytest.mark.parametrize("type", [int, float])
def test_a_file_that_has_lost_its_leading_zeros_scores_alike(run, type):
    run("train old model --label amount --folds 0 --rounds 30")
    new = rows(1)
    new.to_pandas().astype({"zip": type}).to_csv("new.csv", index=False)
    run("score model new.csv scores")
    np.testing.assert_allclose(pq.read_table("scores")["prediction"], ct.load_model("model").predict(new))


def test_lost_zeros_come_back_where_another_feature_is_made_of_the_column(run):
    made = ct.from_arrow(rows(0)).with_columns(is_far=ct.col("zip") == "010")
    model = ct.train({}, made.bin(made.fit_bins(["zip", "is_far"])), label="amount")
    model.save("model")
    new = rows(1)
    pyarrow.csv.write_csv(new.set_column(3, "zip", new["zip"].cast(pa.int64())), "new.csv")
    run("score model new.csv scores")
    np.testing.assert_allclose(pq.read_table("scores")["prediction"], model.predict(new))


def test_memory_is_the_budget_of_the_built_in_trainer(run):
    pq.write_table(pa.table({"x": np.arange(60_000) / 7, "y": np.arange(60_000) % 5}), "fine.parquet")
    run("build fine.parquet fine --keep y --max-bins 60000")
    # Reading fits, and four histograms of 60,000 codes do not.
    assert "--memory" in run("train fine model --label y --folds 0 --rounds 1 --memory 4MiB", 1)
    run("train fine model --label y --folds 0 --rounds 1 --memory 64MiB")
