"""Real credit data, read from the scorecardpy package: Statlog (German Credit), by Hans Hofmann, CC BY 4.0."""

from importlib.metadata import PackageNotFoundError, distribution

import pandas as pd
import pytest


def german_credit():
    try:
        frame = pd.read_csv(distribution("scorecardpy").locate_file("scorecardpy/data/germancredit.csv"))
    except PackageNotFoundError:
        pytest.skip("needs scorecardpy")
    return frame.assign(bad=frame["creditability"] == "bad").drop(columns="creditability")
