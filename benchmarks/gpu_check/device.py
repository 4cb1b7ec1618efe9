"""What the checks need of a GPU, however it is reached."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxdrop import schema

# ONNX's codes, written out as onnx may not be installed.
ELEMENT_TYPES = {
    np.dtype(np.float32): 1,
    np.dtype(np.uint8): 2,
    np.dtype(np.int32): 6,
    np.dtype(np.int64): 7,
    np.dtype(np.bool_): 9,
    np.dtype(np.float16): 10,
    np.dtype(np.float64): 11,
    np.dtype(ml_dtypes.bfloat16): 16,
}

BYTE = np.dtype(np.uint8)

# Does some work on the device and waits for it.
Run = Callable[[], object]


class UnavailableError(Exception):
    """This way to a GPU does not work here."""


@dataclass(frozen=True)
class Node:
    op_type: str
    attributes: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    domain: str = schema.DOMAIN


@dataclass(frozen=True)
class Tensor:
    """A view of device memory, which `owner` keeps alive."""

    pointer: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    owner: object = field(repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, dtype: DTypeLike, shape: Sequence[int], skipped_bytes: int = 0) -> "Tensor":
        return Tensor(self.pointer + skipped_bytes, np.dtype(dtype), tuple(shape), self.owner)


class Device(ABC):
    description: str

    @abstractmethod
    def allocate(self, size: int) -> Tensor:
        """Bytes of no particular value. Raises MemoryError when they do not fit."""

    @abstractmethod
    def send(self, data: NDArray[np.uint8]) -> Tensor:
        """A new allocation that holds these bytes."""

    @abstractmethod
    def fetch(self, allocation: Tensor) -> NDArray[np.uint8]:
        """The bytes of a whole allocation."""

    @abstractmethod
    def copier(self, source: Tensor, target: Tensor) -> Run:
        """The device's own copy, from one view to another."""

    @abstractmethod
    def bind(self, node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, graph: bool = False) -> Run:
        """Load one operator. With `graph`, later calls replay a CUDA graph, and the first may run it several times."""

    def upload(self, array: NDArray[Any], skipped_elements: int = 0) -> Tensor:
        """`skipped_elements` moves the start off its aligned address."""
        skipped = skipped_elements * array.itemsize
        data = np.concatenate([np.zeros(skipped, np.uint8), np.ascontiguousarray(array).reshape(-1).view(np.uint8)])
        return self.send(data).view(array.dtype, array.shape, skipped)

    def write(self, target: Tensor, array: NDArray[Any]) -> None:
        self.copier(self.upload(array), target)()

    def read(self, source: Tensor) -> NDArray[Any]:
        staging = self.allocate(source.nbytes)
        self.copier(source, staging)()
        return self.fetch(staging).view(source.dtype).reshape(source.shape)
