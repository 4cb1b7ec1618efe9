import gc
import os
from pathlib import Path

import pytest

from onnxdrop.runtime import kernel_check
from onnxdrop.runtime.library import find_library
from tests.cuda.emulation import HostMemory, Shim
from tests.cuda.standin.card import Card, in_force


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


@pytest.fixture
def card():
    """The stand-in GPU, with nothing counted yet. A fault on it fails the test."""
    if not in_force():
        pytest.skip("needs the stand-ins for CUDA: run .ci/checks/long/cuda-provider.sh")
    card = Card()
    # A test may switch the kernels off, and they would then fail their check.
    for domain in kernel_check.DOMAINS:
        kernel_check.check_kernels(domain, 0)
    # Sessions of earlier tests would otherwise give back their memory in the middle of this one.
    gc.collect()
    card.clear()
    yield card
    card.restore()
    if faults := card.take_faults():
        pytest.fail("\n".join(["The stand-in card saw faults:", *faults]), pytrace=False)
