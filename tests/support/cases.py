"""A pytest plugin for runs that repeat the suite: `--one-case` runs each test with one set of its parameters."""

from collections import defaultdict
from zlib import crc32

import pytest


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run each test with only one set of its parameters")
    parser.addoption("--all-cases", action="append", default=[], metavar="PREFIX", help="exempt these from that")


# After -m and -k, so that the choice is among the cases that they leave.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--one-case"):
        return
    exempt, cases = tuple(config.getoption("--all-cases")), defaultdict(list)
    if unknown := [prefix for prefix in exempt if not any(config.rootpath.glob(f"{prefix}*"))]:
        raise pytest.UsageError(f"--all-cases: no file or folder begins with {unknown}")
    for item in items:
        if not item.nodeid.startswith(exempt):
            cases[item.nodeid.partition("[")[0]].append(item)
    # By a hash, since the first case would be that of the same trainer or type in every test.
    left_out = {item for group in cases.values() for item in sorted(group, key=_hash)[1:]}
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def _hash(item):
    return crc32(item.nodeid.encode())
