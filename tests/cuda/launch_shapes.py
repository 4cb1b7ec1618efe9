"""A plug-in that runs every test once for each launch shape: `pytest -p tests.cuda.launch_shapes tests/native`."""

import os

import pytest

from tests.cuda.emulation import LAUNCH_SHAPES, Shim


@pytest.fixture(scope="session", autouse=True, params=LAUNCH_SHAPES)
def _launch_shape(request):
    shim = Shim(os.environ["ONNXDROP_TEST_LIBRARY"])
    before = shim.operations()
    with shim.launching(LAUNCH_SHAPES[request.param]):
        yield
    assert shim.operations() > before, "no test reached the emulated kernels"
