"""A GPU without onnxruntime's CUDA provider: CuPy or PyTorch lends the memory, the stream and the graphs."""

import importlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import host
from .device import BYTE, Device, Node, Run, Tensor, UnavailableError


class DirectDevice(Device):
    provider = "CUDAExecutionProvider"
    library: Path
    stream: int

    @abstractmethod
    def wait(self) -> None:
        """Wait for the stream."""

    @abstractmethod
    def capture(self, submit: Run) -> Run:
        """Record what `submit` puts on the stream. The result puts the same there again."""

    def bind(self, node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, graph: bool = False) -> Run:
        compute = host.load(self.library).bind(self.provider, node, inputs, outputs, self.stream)
        replay: Run | None = None

        def run() -> None:
            nonlocal replay
            (replay or compute)()
            self.wait()
            # After an ordinary run, as onnxruntime does it.
            if graph and replay is None:
                replay = self.capture(compute)

        return run


class CupyDevice(DirectDevice):
    def __init__(self, library: Path) -> None:
        try:
            self._cupy = importlib.import_module("cupy")
            name = self._cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        except (ImportError, RuntimeError) as error:
            raise UnavailableError(f"CuPy: {error}") from error
        self._stream = self._cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        self.library, self.stream, self.description = library, self._stream.ptr, f"{name}, through CuPy"

    def allocate(self, size: int) -> Tensor:
        array = self._cupy.empty(size, BYTE)
        return Tensor(array.data.ptr, BYTE, (size,), array)

    def send(self, data: NDArray[np.uint8]) -> Tensor:
        array = self._cupy.asarray(data)
        self.wait()
        return Tensor(array.data.ptr, BYTE, data.shape, array)

    def fetch(self, allocation: Tensor) -> NDArray[np.uint8]:
        return np.asarray(self._cupy.asnumpy(allocation.owner))

    def copier(self, source: Tensor, target: Tensor) -> Run:
        runtime = self._cupy.cuda.runtime

        def run() -> None:
            runtime.memcpyAsync(
                target.pointer, source.pointer, source.nbytes, runtime.memcpyDeviceToDevice, self.stream
            )
            self.wait()

        return run

    def wait(self) -> None:
        self._stream.synchronize()

    def capture(self, submit: Run) -> Run:
        self._stream.begin_capture()
        try:
            submit()
        finally:
            graph = self._stream.end_capture()
        return lambda: graph.launch(self._stream)


def cuda_torch() -> Any:
    """PyTorch, if it has a GPU."""
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise UnavailableError(f"PyTorch: {error}") from error
    if not torch.cuda.is_available():
        raise UnavailableError(f"PyTorch {torch.__version__} sees no GPU")
    return torch


class TorchDevice(DirectDevice):
    place = "cuda"

    def __init__(self, library: Path) -> None:
        self._torch = cuda_torch()
        self._stream = self._torch.cuda.Stream()
        self._torch.cuda.set_stream(self._stream)
        self.library, self.stream = library, self._stream.cuda_stream
        self.description = f"{self._torch.cuda.get_device_name()}, through PyTorch"

    def allocate(self, size: int) -> Tensor:
        try:
            array = self._torch.empty(size, dtype=self._torch.uint8, device=self.place)
        except self._torch.cuda.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error
        return Tensor(array.data_ptr(), BYTE, (size,), array)

    def send(self, data: NDArray[np.uint8]) -> Tensor:
        allocation = self.allocate(data.size)
        self._bytes(allocation).copy_(self._torch.from_numpy(data))
        self.wait()
        return allocation

    def fetch(self, allocation: Tensor) -> NDArray[np.uint8]:
        return np.asarray(self._bytes(allocation).cpu().numpy())

    def copier(self, source: Tensor, target: Tensor) -> Run:
        read, written = self._bytes(source), self._bytes(target)[: source.nbytes]

        def run() -> None:
            written.copy_(read)
            self.wait()

        return run

    def wait(self) -> None:
        self._stream.synchronize()

    def capture(self, submit: Run) -> Run:
        graph = self._torch.cuda.CUDAGraph()
        with self._torch.cuda.graph(graph, stream=self._stream):
            submit()
        return lambda: graph.replay()

    @staticmethod
    def _bytes(tensor: Tensor) -> Any:
        owner: Any = tensor.owner
        start = tensor.pointer - owner.data_ptr()
        return owner[start : start + tensor.nbytes]
