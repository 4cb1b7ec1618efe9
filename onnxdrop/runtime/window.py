"""The CPU kernels of WindowSparse as functions of NumPy arrays. Contiguous arrays are not copied."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from onnxdrop import schema
from onnxdrop.runtime.eager import Buffer, run_node

Tensor = NDArray[Any]


def forward(x: Tensor, w: Tensor, a: Tensor, c: Tensor, b: Tensor, *, height: int, threads: int) -> Tensor:
    y = np.empty((len(x), height), x.dtype)
    _run(schema.WINDOW_SPARSE, [x, w, a, c, b], [y], threads, **{schema.OUTPUT_WINDOW: height})
    return y


def grad(dy: Tensor, w: Tensor, a: Tensor, c: Tensor, *, width: int, threads: int) -> Tensor:
    dx = np.empty((len(dy), width), dy.dtype)
    _run(schema.WINDOW_SPARSE_GRAD, [dy, w, a, c], [dx], threads, **{schema.INPUT_WINDOW: width})
    return dx


def accumulate(w: Tensor, b: Tensor, x: Tensor, dy: Tensor, a: Tensor, c: Tensor, *, threads: int) -> None:
    """Add the gradients to `w` and `b`, which must be contiguous, in place."""
    scale = np.ones(1, w.dtype)
    _run(schema.WINDOW_SPARSE_ACCUMULATE, [w, b, x, dy, a, c, scale, scale], [w, b], threads)


def _run(op_type: str, inputs: list[Tensor], outputs: list[Tensor], threads: int, **attributes: int) -> None:
    if not any(output.size for output in outputs):
        return
    contiguous = [np.ascontiguousarray(tensor) for tensor in inputs]
    node = _node(op_type, len(inputs), len(outputs), **attributes)
    run_node(node, list(map(_buffer, contiguous)), list(map(_buffer, outputs)), threads=threads)


def _buffer(tensor: Tensor) -> Buffer:
    return Buffer(tensor.ctypes.data, tensor.shape, helper.np_dtype_to_tensor_dtype(tensor.dtype))


@functools.lru_cache(maxsize=32)
def _node(op_type: str, input_count: int, output_count: int, **attributes: int) -> NodeProto:
    inputs = [f"input{index}" for index in range(input_count)]
    outputs = [f"output{index}" for index in range(output_count)]
    node = helper.make_node(op_type, inputs, outputs, domain=schema.SPARSE_DOMAIN)
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    return node
