"""Cross-validate XGBoost and LightGBM on the flights: bin once, then train every fold from the saved codes.

It needs the xgboost and lightgbm extras, and scikit-learn.
"""

import tempfile
from pathlib import Path

import numpy as np
from flights import FEATURES, write_flights
from sklearn.metrics import roc_auc_score

import coltile as ct
from coltile.interop import lightgbm, xgboost

ROUNDS = 20
TRAINERS = {
    "XGBoost": (xgboost, {"objective": "binary:logistic", "max_depth": 6, "learning_rate": 0.25}),
    "LightGBM": (lightgbm, {"objective": "binary", "num_leaves": 63, "learning_rate": 0.25, "verbosity": -1}),
}


def main(folder):
    # A flight that never arrived has no label.
    flights = ct.read_parquet(write_flights(folder / "flights")).filter(~ct.col("late").is_null())
    store = flights.select(*FEATURES, "late").bin(flights.fit_bins(FEATURES)).save(folder / "flights.coltile")

    for name, (trainer, params) in TRAINERS.items():
        scores = []
        for train, test in store.kfold(5, seed=0):
            model = trainer.train(params, train, label="late", num_boost_round=ROUNDS)
            scores.append(roc_auc_score(test.select("late").to_arrow()["late"], model.predict(test)))
        print(f"{name}: AUC {np.mean(scores):.4f} +/- {np.std(scores):.4f} over 5 folds")

        # The bins travel with the model, so it takes raw rows.
        model.save(folder / "late.model")
        chances = trainer.load(folder / "late.model").predict(flights.slice(0, 3).to_arrow())
        print(f"{name}: the first three flights are late with chances {chances.round(3)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
