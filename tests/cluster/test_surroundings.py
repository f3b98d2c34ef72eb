"""What coltile reads from inside Dask may change without harm."""

import types

import distributed.utils
import pyarrow as pa
import pytest

import coltile as ct


@pytest.mark.parametrize("state", [None, {}, {"worker": object()}, {"worker": types.SimpleNamespace(state=[])}])
def test_a_job_runs_whatever_has_become_of_a_workers_task_state(state, monkeypatch):
    monkeypatch.setattr(distributed.utils, "thread_state", types.SimpleNamespace(execution_state=state, key="k"))
    assert ct.from_arrow(pa.table({"x": [1, 2, 3]})).filter(ct.col("x") > 1).count() == 2
