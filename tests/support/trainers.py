"""One vocabulary for XGBoost and LightGBM, and small tables to train on."""

import importlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

import coltile as ct

ROWS = 3001


@dataclass
class Trainer:
    name: str

    @property
    def module(self):
        return importlib.import_module(f"coltile.interop.{self.name}")

    @property
    def library(self):
        return importlib.import_module(self.name)

    def params(self, task="regression"):
        if self.name == "xgboost":
            objective = {"regression": "reg:squarederror", "binary": "binary:logistic"}.get(task, "multi:softprob")
            params = {"nthread": 1, "max_depth": 6}
        else:
            objective = task
            params = {"num_threads": 1, "num_leaves": 63, "verbose": -1, "force_col_wise": True}
        return {**params, "objective": objective, **({"num_class": 3} if task == "multiclass" else {})}

    def train(self, ds, task="regression", rounds=12, params=None, label="y", **kwargs):
        if self.name == "xgboost":
            kwargs["verbose_eval"] = False
        params = self.params(task) | (params or {})
        return self.module.train(params, ds, label=label, num_boost_round=rounds, **kwargs)

    def raw(self, booster, matrix):
        return booster.inplace_predict(matrix) if self.name == "xgboost" else booster.predict(matrix)

    def reloaded(self, booster, folder):
        booster.save_model(path := folder / "booster.json")
        return self.library.Booster(model_file=path)


def binned(table, device="cpu", partition_rows=None, **options):
    ds = ct.from_arrow(table, device=device, partition_rows=partition_rows)
    return ds.bin(ds.fit_bins([name for name in table.column_names if name not in ("y", "w")], **options))


def simple(rows=ROWS, seed=0):
    random = np.random.default_rng(seed)
    x, tree = random.normal(size=rows), random.choice(["ash", "elm", "oak", "yew", "fir"], rows)
    y = x + 3 * np.isin(tree, ["ash", "oak"]) + random.normal(size=rows)
    return pa.table({"x": np.where(random.random(rows) < 0.1, np.nan, x), "tree": tree, "y": y})


def with_label(table, values):
    return table.drop_columns("y").append_column("y", pa.array(values))


def as_matrix(table, bins):
    """Raw rows as the docs tell a booster's user to give them."""
    columns = []
    for name, feature in bins.items():
        column = table[name]
        if feature.categorical:
            places = {label: place for place, label in enumerate(feature.categories.tolist())}
            columns.append([places.get(label, np.nan) for label in column.to_pylist()])
        else:
            ticks = column.cast(f"int{column.type.bit_width}") if pa.types.is_temporal(column.type) else column
            columns.append([np.nan if value is None else float(value) for value in ticks.to_pylist()])
    return np.array(columns).T.copy()
