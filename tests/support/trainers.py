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
    def package(self):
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
        return self.package.Booster(model_file=path)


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


def task_table(rows):
    """Columns for every task, and the features as a matrix. Any trainer gives each of their values a bin."""
    random = np.random.default_rng(6)
    matrix = np.where(random.random((rows, 3)) < 0.1, np.nan, 10 + 3 * random.integers(0, 12, (rows, 3)))
    y = np.sin(np.nan_to_num(matrix) / 5) @ [1, 2, 0.5] + random.normal(size=rows)
    columns = {
        **dict(zip("abc", matrix.T, strict=True)),
        "y": y,
        "grade": np.digitize(y, [-1, 0.5, 2]),
        "query": np.sort(random.integers(0, rows // 25, rows)),
        "w": 2 * random.random(rows),
        "offset": random.normal(size=rows) / 2,
    }
    return pa.table(columns), matrix


def alone(trainer, params, matrix, y, rounds, offset=None, **fields):
    """The predicting function of a model that the library makes of raw values, and its metric on those rows."""
    library, params, history = trainer.package, trainer.params() | params, {}
    if trainer.name == "xgboost":
        rows = library.DMatrix(matrix, y, base_margin=offset, nthread=1, **fields)
        booster = library.train(params, rows, rounds, evals=[(rows, "a")], evals_result=history, verbose_eval=False)
        predict = booster.inplace_predict
    else:
        rows, record = library.Dataset(matrix, y, init_score=offset, **fields), library.record_evaluation(history)
        predict = library.train(
            params, rows, rounds, valid_sets=[rows], valid_names=["a"], callbacks=[record]
        ).predict
    (scores,) = history["a"].values()
    return predict, scores[-1]


def counts(ds):
    """The Dataset with one more feature, and a list that gets the rows of each batch in which that is read."""
    reads = []

    def noting(columns):
        reads.append(len(columns["w"]))
        return {"noted": columns["w"] * 0}

    ds = ds.map_batches(noting, reads="w", adds={"noted": "float64"})
    ds = ds.bin(ds.fit_bins("noted"))
    reads.clear()
    return ds, reads
