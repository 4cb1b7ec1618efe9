import os
from pathlib import Path

import pytest

from onnxdrop.runtime.library import find_library
from tests.cuda.emulation import HostMemory, Shim


def pytest_collection_modifyitems(items):
    """ctypes only prints what a callback raises, and hands the library a value of no meaning."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"))


@pytest.fixture
def shim():
    if os.environ.get("ONNXDROP_TEST_DEVICE") != "emulated":
        pytest.skip("needs the emulated CUDA library: run .ci/checks/long/cuda-emulated.sh")
    return Shim(Path(os.environ["ONNXDROP_TEST_LIBRARY"]))


@pytest.fixture
def device(shim):
    return HostMemory(shim.path)


@pytest.fixture
def cuda_library():
    return find_library("cuda") or pytest.skip("the CUDA library was not built")
