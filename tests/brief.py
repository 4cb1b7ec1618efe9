"""A plug-in that runs every test, but only three of its cases: `pytest -p tests.brief`.

It is for running a suite again in another setting. With ONNXDROP_ALL_CASES=1 it does nothing.
"""

import os

import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if os.environ.get("ONNXDROP_ALL_CASES") == "1":
        return
    cases = {}
    for item in items:
        if not item.get_closest_marker("gpu"):
            cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
    kept = {each[at] for each in cases.values() for at in (0, len(each) // 2, -1)}
    items[:] = [item for item in items if item in kept]
