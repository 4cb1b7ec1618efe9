"""A stand-in for onnxruntime that loads the operator library and runs single operators on memory that it is given.

It speaks the same C ABI, so the adapters and launchers that run are the ones that ship.
"""

import ctypes
import functools
import inspect
import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from .device import ELEMENT_TYPES, Node, Tensor

_DECLARATIONS = (Path(__file__).parents[2] / "custom_ops/ort/c_api.h").read_text()
_API_SLOTS = {name: int(slot) for slot, name in re.findall(r"F\((\d+), (\w+),", _DECLARATIONS)}
# An operator is a table of functions after one word that holds its version.
_OPERATOR_MEMBERS = re.findall(r"\(\*(\w+)\)\(", _DECLARATIONS.split("struct CustomOp {")[1].split("};")[0])


class OperatorError(RuntimeError):
    """The library returned a status."""


def _function_type(result: Any, count: int) -> Any:
    # Every argument in this ABI travels in an integer register.
    return ctypes.CFUNCTYPE(result, *[c_size_t] * count)


def _ask(operator: int, member: str, result: Any, *arguments: int) -> Any:
    address = (c_void_p * 64).from_address(operator)[1 + _OPERATOR_MEMBERS.index(member)]
    return _function_type(result, len(arguments))(address)(*arguments)


def _types(operator: int, side: str) -> tuple[int, ...]:
    count = _ask(operator, f"Get{side}TypeCount", c_size_t, operator)
    return tuple(_ask(operator, f"Get{side}Type", c_int, operator, index) for index in range(count))


def _store(address: int, value: int, kind: Any = c_size_t) -> int:
    kind.from_address(address).value = value
    return 0


def _store_integers(address: int, values: Sequence[int]) -> int:
    (c_int64 * len(values)).from_address(address)[:] = list(values)
    return 0


class _Api:
    """The functions that the library calls, under their names in the ABI. Each returns a status, 0 for success."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.operators: list[tuple[str, int]] = []
        self._handles = itertools.count(8, 8)

    def lend(self, value: object) -> int:
        handle = next(self._handles)
        self.objects[handle] = value
        return handle

    def _failure(self, message: str) -> int:
        return self.lend(ctypes.create_string_buffer(message.encode()))

    def CreateStatus(self, code: int, message: int) -> int:
        return self._failure(ctypes.string_at(message).decode())

    def GetErrorMessage(self, status: int) -> int:
        return ctypes.addressof(self.objects[status])

    def ReleaseStatus(self, handle: int) -> int:
        del self.objects[handle]
        return 0

    ReleaseTensorTypeAndShapeInfo = ReleaseCustomOpDomain = ReleaseValue = ReleaseStatus

    def HasSessionConfigEntry(self, options: int, key: int, out: int) -> int:
        return _store(out, 0, c_int)

    def AddSessionConfigEntry(self, options: int, key: int, value: int) -> int:
        return 0

    def CreateCustomOpDomain(self, name: int, out: int) -> int:
        return _store(out, self.lend(ctypes.string_at(name).decode()))

    def CustomOpDomain_Add(self, domain: int, operator: int) -> int:
        self.operators.append((self.objects[domain], operator))
        return 0

    def AddCustomOpDomain(self, options: int, domain: int) -> int:
        return 0

    def KernelInfoGetAttribute_int64(self, node: int, name: int, out: int) -> int:
        value = self.objects[node].attributes.get(ctypes.string_at(name).decode())
        return _store(out, value, c_int64) if isinstance(value, int) else self._failure("No attribute")

    def KernelInfoGetAttributeArray_int64(self, node: int, name: int, out: int, count: int) -> int:
        values = self.objects[node].attributes.get(ctypes.string_at(name).decode())
        if not isinstance(values, Sequence):
            return self._failure("No attribute")
        return _store_integers(out, values) if out else _store(count, len(values))

    # Nodes here have integer attributes alone.
    def KernelInfoGetAttribute_float(self, node: int, name: int, out: int) -> int:
        return self._failure("No attribute")

    def KernelInfoGetAttribute_string(self, node: int, name: int, first: int, second: int) -> int:
        return self._failure("No attribute")

    KernelInfoGetAttributeArray_float = KernelInfoGetAttribute_tensor = KernelInfoGetAttribute_string

    def GetAllocatorWithDefaultOptions(self, out: int) -> int:
        return _store(out, 0)

    def KernelContext_GetInputCount(self, context: int, out: int) -> int:
        return _store(out, len(self.objects[context]["inputs"]))

    def KernelContext_GetInput(self, context: int, index: int, out: int) -> int:
        return _store(out, self.objects[context]["inputs"][index])

    def KernelContext_GetOutput(self, context: int, index: int, sizes: int, rank: int, out: int) -> int:
        output = self.objects[context]["outputs"][index]
        shape = tuple((c_int64 * rank).from_address(sizes)) if rank else ()
        if shape != self.objects[output].shape:
            return self._failure(f"output {index} has the shape {shape}, not {self.objects[output].shape}.")
        return _store(out, output)

    def KernelContext_GetGPUComputeStream(self, context: int, out: int) -> int:
        return _store(out, self.objects[context]["stream"])

    def KernelContext_ParallelFor(self, context: int, task: int, count: int, batches: int, closure: int) -> int:
        for index in range(count):
            _function_type(None, 2)(task)(closure, index)
        return 0

    def GetTensorMutableData(self, tensor: int, out: int) -> int:
        return _store(out, self.objects[tensor].pointer)

    def GetTensorTypeAndShape(self, tensor: int, out: int) -> int:
        return _store(out, self.lend(self.objects[tensor].shape))

    def GetDimensionsCount(self, shape: int, out: int) -> int:
        return _store(out, len(self.objects[shape]))

    def GetDimensions(self, shape: int, out: int, count: int) -> int:
        return _store_integers(out, self.objects[shape][:count])


class Host:
    def __init__(self, library: Path) -> None:
        self._api = _Api()
        self._callbacks: list[object] = []
        self._table = (c_void_p * (max(_API_SLOTS.values()) + 1))()
        for name, slot in _API_SLOTS.items():
            self._table[slot] = self._callback(getattr(self._api, name))
        base = (c_void_p * 2)(self._callback(lambda version: ctypes.addressof(self._table)))
        register = _function_type(c_size_t, 2)(("RegisterCustomOps", ctypes.CDLL(str(library))))
        self._check(register(0, ctypes.addressof(base)))
        # By provider, domain, name and input types.
        self.operators = {
            (
                _ask(operator, "GetExecutionProviderType", ctypes.c_char_p, operator).decode(),
                domain,
                _ask(operator, "GetName", ctypes.c_char_p, operator).decode(),
                _types(operator, "Input"),
            ): operator
            for domain, operator in self._api.operators
        }

    @property
    def lent_objects(self) -> int:
        """How many statuses, shapes and domains the library has been given and has not released."""
        return len(self._api.objects)

    def bind(
        self, provider: str, node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor], stream: int
    ) -> Callable[[], None]:
        """A function that puts the operator's work on the stream."""
        api = self._api
        types = tuple(ELEMENT_TYPES[tensor.dtype] for tensor in inputs)
        key = provider, node.domain, node.op_type
        # A last input whose value is ignored has the type 0, which stands for any.
        operator = self.operators.get((*key, types)) or self.operators[*key, (*types[:-1], 0)]
        kernel, info = c_size_t(), api.lend(node)
        table = ctypes.addressof(self._table)
        status = _ask(operator, "CreateKernelV2", c_size_t, operator, table, info, ctypes.addressof(kernel))
        del api.objects[info]
        self._check(status)

        def compute() -> None:
            handles = [api.lend(tensor) for tensor in (*inputs, *outputs)]
            context = api.lend({"inputs": handles[: len(inputs)], "outputs": handles[len(inputs) :], "stream": stream})
            status = _ask(operator, "KernelComputeV2", c_size_t, kernel.value, context)
            for handle in (*handles, context):
                del api.objects[handle]
            self._check(status)

        weakref.finalize(compute, _ask, operator, "KernelDestroy", None, kernel.value)
        return compute

    def _callback(self, function: Callable[..., int]) -> int | None:
        callback = _function_type(c_size_t, len(inspect.signature(function).parameters))(function)
        self._callbacks.append(callback)
        return ctypes.cast(callback, c_void_p).value

    def _check(self, status: int) -> None:
        if status:
            raise OperatorError(self._api.objects.pop(status).value.decode())


@functools.cache
def load(library: Path) -> Host:
    """A library remembers its host for as long as the process lives."""
    return Host(library)
