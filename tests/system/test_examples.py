"""Every script in examples/ runs, and prints what it should."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPECTED = {
    "cluster_job.py": [r"same bins without the cluster: True", r"same bag without the cluster: True"],
    "cross_validation.py": [r"(?s)(AUC 0\.[6-9]\d+ .* over 5 folds.*){2}"],
    "decision_tree.py": [r"rows +late +held out", r"sched_dep_time"],
    "demo.py": [r"Bins for 15 columns", r"an AUC of 0\.7\d+", r"'prediction': 0\.\d"],
    "int8_tiles.py": [r"the \(1000, 100\) product of the tiles is exact: True"],
    "late_flights.py": [r"(?s)(: True\n.*){4}", r"best trial has 63 leaves", r"JFK +\d+ +0\.[67]"],
    "quick_start.py": [r"336,776 rows and 16 columns", r"JFK: 111,279 flights, 25,050 late"],
    "scorecard.py": [r"age_in_years +\[25, 35\)", r"held-out AUC 0\.[78]\d+ over 250"],
    "windows.py": [r"agrees with NumPy: True", r"up to 2013-07-17"],
    "year_of_a_store.py": [
        r"July: .* in 'temp'",
        r"December: 336,776 flights of 4,043 aircraft",
        r"feature *\ntemp ",
        r"codes agree with pandas: True\nno aircraft was lost: True\ndrift agrees with pandas: True",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"flights.py"}))
def test_example(name, tmp_path):
    patterns = EXPECTED[name]
    done = subprocess.run([sys.executable, EXAMPLES / name], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [pattern for pattern in patterns if not re.search(pattern, done.stdout)] == [], done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("args", "expected"), [([], "usage:"), (["--help"], "usage:"), (["."], ". exists already")]
)
def test_the_data_script_explains_a_mistake(args, expected, tmp_path):
    command = [sys.executable, EXAMPLES / "flights.py", *args]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr[: len(expected)]) == (1, expected)


@pytest.mark.slow
def test_the_scorecard_agrees_with_pandas(tmp_path):
    from examples.scorecard import scorecard

    card, bins, train, scored = scorecard(tmp_path)

    def codes(values, feature):
        if feature.categorical:
            by_label = {label: code for code, group in enumerate(feature.groups, 1) for label in group}
            return values.map(by_label).fillna(feature.other).astype(int)
        return pd.cut(values, [-np.inf, *feature.edges, np.inf], right=False, labels=False) + 1

    points = 0
    for name, lines in card.set_index("code").groupby("feature"):
        shares = pd.crosstab(codes(train[name], bins[name]), train["bad"], normalize="columns")
        np.testing.assert_allclose(lines["woe"][shares.index], np.log(shares[False] / shares[True]))
        points += codes(scored[name], bins[name]).map(lines["points"])
    assert (scored["points"] - points).nunique() == 1
