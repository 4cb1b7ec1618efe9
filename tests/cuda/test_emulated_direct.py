"""The C interface on the emulated GPU: streams, capture and failures, and PyTorch's way to it."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from onnxdrop.errors import SetupError
from onnxdrop.reference import dropout as reference
from onnxdrop.runtime import eager
from tests.native.backends import assert_same_bits, onnx_type
from tests.native.test_direct import run_dropout

STREAM = 0x57EA
KEYS = np.array([[1, 2, 3, 4]])


def test_a_call_is_one_launch_that_a_graph_replays_with_new_keys(shim):
    kernels, x, keys = eager.Kernels(str(shim.path)), np.ones(5000, np.float32), KEYS.copy()
    y, before = np.zeros_like(x), shim.operations()
    spec = eager.dropout_spec.__wrapped__(onnx_type(x.dtype), x.shape, 1, 0.25, True, "inverted", (), False)
    queue = eager.Queue(on_gpu=True, stream=STREAM)
    replay = shim.capture(lambda: kernels.dropout(spec, x.ctypes.data, keys.ctypes.data, y.ctypes.data, queue))
    assert (shim.operations() - before, shim.last_stream(), y.any()) == (1, STREAM, False)
    # The graph must hold nothing of the host's memory.
    spec.ratio, spec.active = 0.75, False
    for keys[0, 2] in range(2):
        replay()
        assert_same_bits(y, reference.dropout(x, 0.25, keys, True))


def test_a_failed_launch_is_reported(shim):
    shim.fail_call(0)
    with pytest.raises(SetupError, match="Dropout: CUDA could not launch a kernel"):
        run_dropout(eager.Kernels(str(shim.path)), eager.Queue(on_gpu=True), np.ones(4), KEYS)


@pytest.fixture
def on_gpu(shim, monkeypatch):
    """Tensors that say they are on a GPU, stand-ins for PyTorch's streams, and the emulated CUDA library."""
    import torch

    from onnxdrop.torch import _kernels

    class OnGpu(torch.Tensor):
        is_cpu, device = False, torch.device("cuda", 1)

        def cpu(self):
            return self.as_subclass(torch.Tensor)

        def to(self, target):
            return self if target == self.device else super().to(target)

    def arange(size, device, real=torch.arange):
        return real(size).as_subclass(OnGpu if device.type == "cuda" else torch.Tensor)

    state = SimpleNamespace(capturing=False, devices=[], tensor=lambda array: torch.tensor(array).as_subclass(OnGpu))
    libraries = {"cpu": eager.kernels("cpu"), "cuda": eager.Kernels(str(shim.path))}
    monkeypatch.setattr(eager, "kernels", libraries.get)
    monkeypatch.setattr(_kernels, "_checked_gpus", set())
    monkeypatch.setattr(torch, "arange", arange)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext(state.devices.append(device.index)))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=STREAM))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    state.dropout = lambda x: _kernels.dropout(state.tensor(x), state.tensor(KEYS), 0.25, True, "alpha", [], False)
    return state


@pytest.mark.real
def test_pytorch_checks_a_gpu_once_and_never_during_a_capture(shim, on_gpu):
    x, launches = np.ones((3, 50), np.float32), []
    for on_gpu.capturing in (True, False, False):
        before = shim.operations()
        assert_same_bits(on_gpu.dropout(x).cpu().numpy(), reference.dropout(x, 0.25, KEYS, True, variant=2))
        launches.append(shim.operations() - before)
    assert launches[0] == launches[2] == 1 < launches[1]
    assert (shim.last_stream(), set(on_gpu.devices)) == (STREAM, {1})


@pytest.mark.real
def test_pytorch_refuses_a_gpu_that_computes_nothing(shim, on_gpu):
    def refused():
        with pytest.raises(SetupError, match="wrong results on cuda:1"):
            on_gpu.dropout(np.ones(4))

    # Under a capture no kernel runs.
    for _ in range(2):
        shim.capture(refused)
