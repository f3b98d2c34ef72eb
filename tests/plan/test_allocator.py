"""Under the nanny's malloc setting, batches reuse memory during a task and only then."""

import json
import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")

PROGRAM = """
import json, resource, numpy as np
from coltile.plan.allocator import reusing

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(100):
        np.ones(1 << 20, np.uint8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with reusing(1 << 25):
    with reusing(1 << 25):
        pass
    during = faults()
print(json.dumps([during, faults()]))
"""
PAGES_OF_TEN_ARRAYS = 10 * (1 << 20) // os.sysconf("SC_PAGESIZE")


def faults(**settings):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")} | settings
    return json.loads(
        subprocess.run([sys.executable, "-c", PROGRAM], env=env, check=True, capture_output=True).stdout
    )


def test_the_setting_is_lifted_until_the_last_task_ends():
    during, after = faults(MALLOC_TRIM_THRESHOLD_="65536")
    assert during < PAGES_OF_TEN_ARRAYS < after


def test_a_users_own_threshold_is_left_alone():
    assert min(faults(MALLOC_TRIM_THRESHOLD_="65536", MALLOC_MMAP_THRESHOLD_="131072")) > PAGES_OF_TEN_ARRAYS
