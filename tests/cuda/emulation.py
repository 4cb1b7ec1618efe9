"""The emulated CUDA library's controls, and gpu-check's devices with the host's memory in place of a GPU's."""

import ctypes
import importlib
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from benchmarks.gpu_check.device import BYTE, Tensor
from benchmarks.gpu_check.direct import DirectDevice, TorchDevice
from benchmarks.gpu_check.provider import ProviderDevice

CPU = "CPUExecutionProvider"


class LaunchShape(NamedTuple):
    threads: int
    max_blocks: int
    wide_indices: bool
    reversed: bool


LAUNCH_SHAPES = {
    "as-shipped": LaunchShape(256, 2**31 - 1, False, False),
    "one-warp-wide": LaunchShape(32, 3, True, False),
    "one-block-reversed": LaunchShape(96, 1, False, True),
}


class Shim:
    def __init__(self, path):
        self.path = path
        self._library = ctypes.CDLL(str(path))
        self._library.OnnxdropShimOperations.restype = ctypes.c_int64
        self._library.OnnxdropShimLastStream.restype = ctypes.c_void_p

    def __getattr__(self, name):
        return getattr(self._library, "OnnxdropShim" + name.title().replace("_", ""))

    @contextmanager
    def launching(self, shape):
        self.set_launch_shape(*shape)
        try:
            yield
        finally:
            self.set_launch_shape(*LAUNCH_SHAPES["as-shipped"])

    def capture(self, submit):
        self.begin_capture()
        try:
            submit()
        finally:
            graph = self.end_capture()
        return lambda: self.replay(graph)


class HostMemory(DirectDevice):
    """Each allocation is exactly as long as was asked, so AddressSanitizer sees a step past its end."""

    stream = 0x57EA

    def __init__(self, library, provider=CPU):
        self.library, self.provider, self.description = library, provider, "The host's memory"

    def allocate(self, size):
        array = np.empty(size, BYTE)
        return Tensor(array.ctypes.data, BYTE, (size,), array)

    def send(self, data):
        allocation = self.allocate(data.size)
        allocation.owner[:] = data
        return allocation

    def fetch(self, allocation):
        return allocation.owner.copy()

    def copier(self, source, target):
        return lambda: ctypes.memmove(target.pointer, source.pointer, source.nbytes)

    def wait(self):
        pass

    def capture(self, submit):
        return Shim(self.library).capture(submit)


class EmulatedTorch(TorchDevice):
    provider, place, stream = CPU, "cpu", HostMemory.stream
    wait, capture = HostMemory.wait, HostMemory.capture

    def __init__(self, library):
        self._torch, self.library = importlib.import_module("torch"), library


class EmulatedProvider(ProviderDevice):
    provider, place = CPU, "cpu"

    def send(self, data):
        # On the CPU onnxruntime borrows the array instead of copying it.
        return super().send(data.copy())

    def bind(self, node, inputs, outputs, *, graph=False):
        run = super().bind(node, inputs, outputs)
        if not graph:
            return run
        replay, warm_ups = Shim(self._library).capture(run), [run, run]

        def replay_as_the_cuda_provider_does(session=run):
            while warm_ups:
                warm_ups.pop()()
            replay()

        return replay_as_the_cuda_provider_does
