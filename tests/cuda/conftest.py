import os
from pathlib import Path

import pytest

from onnxdrop.runtime.library import find_library
from tests.cuda.emulation import HostMemory, Shim


@pytest.fixture
def shim():
    if os.environ.get("ONNXDROP_TEST_DEVICE") != "emulated":
        pytest.skip("needs the emulated CUDA library: run .ci/checks/cuda-emulated.sh")
    return Shim(Path(os.environ["ONNXDROP_TEST_LIBRARY"]))


@pytest.fixture
def device(shim):
    return HostMemory(shim.path)


@pytest.fixture
def cuda_library():
    return find_library("cuda") or pytest.skip("the CUDA library was not built")
