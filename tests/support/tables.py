"""Generated tables."""

import numpy as np
import pyarrow as pa


def synthetic_table(rows, columns, seed):
    """float32 columns that take turns: normal, log-normal, uniform with 5% NaN, and small integers."""
    random = np.random.default_rng(seed)
    kinds = [
        lambda: random.normal(size=rows),
        lambda: random.lognormal(size=rows),
        lambda: np.where(random.random(rows) < 0.05, np.nan, random.random(rows)),
        lambda: random.integers(0, 20, rows),
    ]
    return pa.table({f"f{number}": kinds[number % 4]().astype(np.float32) for number in range(columns)})
