import os

import pytest

from onnxdrop import get_library_path
from onnxdrop.runtime.providers import cuda_problem
from tests.native.backends import Backend, library_for

LIBRARY = os.environ.get("ONNXDROP_TEST_LIBRARY")
DEVICE = os.environ.get("ONNXDROP_TEST_DEVICE", "cpu")
NAMES = [DEVICE] if LIBRARY else ["portable", "avx2", "avx512", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="session", params=NAMES)
def backend(request, tmp_path_factory):
    name = request.param
    if name == "cuda" and (problem := cuda_problem()):
        (pytest.fail if LIBRARY else pytest.skip)(problem)
    if LIBRARY or name == "cuda":
        return Backend(name, name, LIBRARY or get_library_path("cuda"))
    if not (library := library_for(name, tmp_path_factory.mktemp(name))):
        pytest.skip(f"this processor lacks {name}")
    return Backend(name, "cpu", library)
