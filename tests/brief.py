"""A plug-in that runs every test, but only a few of its cases: `pytest -p tests.brief --cases 1`.

It is for running a suite again in another setting. With ONNXDROP_ALL_CASES=1 it does nothing.
"""

import os

import pytest
from hypothesis import settings

EXAMPLES_PER_CASE = 10


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=3, choices=(1, 2, 3), help="of a test: the first, last and middle")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if os.environ.get("ONNXDROP_ALL_CASES") == "1":
        return
    count, cases = config.getoption("cases"), {}
    for item in items:
        if not item.get_closest_marker("gpu"):
            cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
    kept = {each[at] for each in cases.values() for at in (0, -1, len(each) // 2)[:count]}
    items[:] = [item for item in items if item in kept]
    for test in {item.function for item in items}:
        # Hypothesis has no public way to change a test's own settings.
        if own := getattr(test, "_hypothesis_internal_use_settings", None):
            examples = min(own.max_examples, EXAMPLES_PER_CASE * count)
            test._hypothesis_internal_use_settings = settings(own, max_examples=examples)
