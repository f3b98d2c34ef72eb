"""A credit scorecard: fine bins once, supervised bins from one histogram, and points for each of them.

The data is Statlog (German Credit), by Hans Hofmann, from the UCI Machine Learning Repository under CC BY 4.0. It
comes from the scorecardpy package. The example needs that and scikit-learn.
"""

import tempfile
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import coltile as ct
from coltile import col

AGE_EDGES = [25, 35, 50]
LEAST_INFORMATION = 0.1
BASE_POINTS, POINTS_TO_DOUBLE_THE_ODDS = 500, 20


def credit_frame():
    return pd.read_csv(distribution("scorecardpy").locate_file("scorecardpy/data/germancredit.csv"))


def coarse_histogram(train, features, folder):
    """By supervised bins, and for age by the lender's own. The store is recoded to both without raw values."""
    fine = train.fit_bins(features, max_bins=1_000, other=True)
    store = train.bin(fine).save(folder / "applicants.coltile")
    merged = store.histogram(weights="bad").merge_bins("bad", max_bins=5, monotone=True)
    bins = merged | train.fit_bins([], edges={"age_in_years": AGE_EDGES})
    return bins, store.bin(bins).histogram(weights="bad")


def scorecard(folder):
    """The card, its bins, the training rows, and the held-out rows with their points."""
    applicants = ct.from_arrow(credit_frame()).with_columns(bad=col("creditability") == "bad").drop("creditability")
    train, test = applicants.kfold(4, stratify="bad")[0]
    bins, histogram = coarse_histogram(train, applicants.drop("bad").schema.names, folder)
    woe = histogram.woe("bad").to_pandas()
    information = woe.groupby("feature", sort=False)["iv"].sum()
    features = [name for name in histogram if information[name] >= LEAST_INFORMATION or name == "age_in_years"]
    card = {name: woe[woe["feature"] == name].reset_index(drop=True) for name in features}

    def looked_up(rows, column):
        codes = rows.bin(bins).codes().to_arrow()
        return np.column_stack([card[name][column].to_numpy()[codes[name]] for name in features]), codes["bad"]

    model = LogisticRegression().fit(*looked_up(train, "woe"))
    scale = -POINTS_TO_DOUBLE_THE_ODDS / np.log(2)
    for name, weight in zip(features, model.coef_[0], strict=True):
        card[name]["bin"] = histogram.table(name)["bin"]
        card[name]["points"] = (scale * weight * card[name]["woe"]).round().astype(int)
    points = BASE_POINTS + round(scale * model.intercept_[0]) + looked_up(test, "points")[0].sum(axis=1)
    return (
        pd.concat(card.values()),
        bins,
        train.to_arrow().to_pandas(),
        test.to_arrow().to_pandas().assign(points=points),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        card, _, _, scored = scorecard(Path(scratch))
    print(
        card[card["rows"] > 0].to_string(columns=["feature", "bin", "rows", "points"], index=False, max_colwidth=40)
    )
    print(f"held-out AUC {roc_auc_score(scored['bad'], -scored['points']):.3f} over {len(scored)} applicants")
