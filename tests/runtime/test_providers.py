"""Each way in which CUDA fails to come up is named, and none ends on the CPU in silence."""

import ctypes
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import onnxdrop
from onnxdrop import ops
from onnxdrop.errors import OptionError, SetupError
from onnxdrop.runtime import library, providers
from onnxdrop.runtime.providers import CPU, CUDA, cuda_problem, resolve_device
from tests.native.backends import make_model

MODEL = make_model([ops.seed("value")], {}, {"value": np.int64}).SerializeToString()
# These tests pretend that a driver is there, and rely on the provider failing all the same.
without_gpu = pytest.mark.skipif(cuda_problem() is None, reason="this machine has a working GPU")


@pytest.fixture(autouse=True)
def unprobed():
    cuda_problem.cache_clear()
    yield
    cuda_problem.cache_clear()


@pytest.fixture
def driver(monkeypatch):
    """Sets what cuInit returns. None is a machine with no driver."""

    def install(status):
        def name_error(_, name):
            name._obj.value = b"CUDA_ERROR_NO_DEVICE"

        def load(name):
            if status is None:
                raise OSError(name)
            return SimpleNamespace(cuInit=lambda _: status, cuGetErrorName=name_error, cuDeviceGet=lambda _, n: n > 1)

        monkeypatch.setattr(providers, "ctypes", SimpleNamespace(**{**vars(ctypes), "CDLL": load}))

    return install


def assert_refused(reason):
    with pytest.raises(SetupError, match=f"cannot run on CUDA: .*{reason}"):
        resolve_device("cuda")
    for asked in ([CUDA], [(CUDA, {"device_id": 0}), CPU]):
        with pytest.raises(SetupError, match=reason):
            onnxdrop.InferenceSession(MODEL, providers=asked)
    chosen = resolve_device("auto")
    assert (chosen.name, chosen.providers, chosen.notice) == ("cpu", [CPU], f"running on the CPU: {cuda_problem()}")


@pytest.mark.parametrize(("status", "reason"), [(None, "no NVIDIA driver"), (100, "CUDA_ERROR_NO_DEVICE")])
def test_no_driver_or_no_gpu(driver, status, reason):
    driver(status)
    assert_refused(reason)


def test_a_runtime_without_the_provider(driver, monkeypatch):
    driver(0)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    assert_refused("pip install onnxruntime-gpu")


def test_a_build_without_nvcc(driver, monkeypatch):
    driver(0)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(library, "find_library", lambda device: None)
    assert_refused("no CUDA operator library")


@without_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_onnxruntime_drops(driver, monkeypatch, capfd):
    driver(0)
    path = library.find_library("cpu")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(library, "find_library", lambda device: path)
    assert_refused("onnxruntime")
    assert capfd.readouterr().out == ""

    # The same, after a probe that passed.
    monkeypatch.setattr(providers, "cuda_problem", lambda index=0: None)
    with pytest.raises(Exception, match="CUDA"):
        onnxdrop.InferenceSession(MODEL, providers=[CUDA, CPU])


def test_auto_says_so_when_it_takes_cuda(monkeypatch):
    monkeypatch.setattr(providers, "cuda_problem", lambda index=0: None)
    chosen = resolve_device("auto")
    (first, options), second = chosen.providers
    assert (chosen.name, first, second, chosen.notice) == ("cuda", CUDA, CPU, "running on CUDA.")
    assert options["use_tf32"] == "0"
    assert [resolve_device(name).notice for name in ("cpu", "cuda")] == [None, None]


def test_a_gpu_by_its_number(driver, monkeypatch):
    driver(0)
    with pytest.raises(SetupError, match="there is no GPU 2"):
        resolve_device("cuda:2")
    probed = []
    monkeypatch.setattr(providers, "_package_problem", lambda: None)
    monkeypatch.setattr(providers, "_provider_problem", probed.append)
    chosen = resolve_device("cuda:1")
    assert (probed, str(chosen), chosen.memory, chosen.providers[0][1]["device_id"]) == (
        [1],
        "cuda:1",
        ("cuda", 1),
        "1",
    )


def test_each_device_has_its_precisions(monkeypatch):
    monkeypatch.setattr(providers, "cuda_problem", lambda index=0: None)
    assert [resolve_device(name, "fast").precision for name in ("cpu", "cuda")] == ["int8", "float16"]
    assert resolve_device("cuda", "tf32").providers[0][1]["use_tf32"] == "1"
    for name, precision in (("cpu", "tf32"), ("cuda", "int8"), ("cpu", "half")):
        with pytest.raises(OptionError, match="precision must be one of exact"):
            resolve_device(name, precision)


def test_an_unknown_device():
    with pytest.raises(OptionError, match="cpu, cuda, auto, but is 'gpu'"):
        resolve_device("gpu")
