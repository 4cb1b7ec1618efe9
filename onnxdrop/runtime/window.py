"""The CPU kernels of WindowSparse as functions of NumPy arrays. Contiguous arrays are not copied."""

import functools
import os
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import helper

from onnxdrop import schema
from onnxdrop.runtime.session import InferenceSession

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
    dtypes = tuple(tensor.dtype for tensor in inputs)
    # A forked process has none of its parent's threads, so it needs sessions of its own.
    session = _session(op_type, dtypes, len(outputs), threads, os.getpid(), **attributes)
    binding = session.io_binding()
    contiguous = [np.ascontiguousarray(tensor) for tensor in inputs]
    for index, tensor in enumerate(contiguous):
        binding.bind_cpu_input(f"input{index}", tensor)
    for index, tensor in enumerate(outputs):
        binding.bind_output(f"output{index}", "cpu", 0, tensor.dtype, tensor.shape, tensor.ctypes.data)
    session.run_with_iobinding(binding)


@functools.lru_cache(maxsize=32)
def _session(
    op_type: str, dtypes: tuple[np.dtype[Any], ...], output_count: int, threads: int, process: int, **attributes: int
) -> InferenceSession:
    types = [helper.np_dtype_to_tensor_dtype(dtype) for dtype in dtypes]
    inputs = [helper.make_tensor_value_info(f"input{index}", kind, None) for index, kind in enumerate(types)]
    outputs = [helper.make_tensor_value_info(f"output{index}", types[0], None) for index in range(output_count)]
    node = helper.make_node(op_type, [i.name for i in inputs], [o.name for o in outputs], domain=schema.SPARSE_DOMAIN)
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(schema.SPARSE_DOMAIN, schema.DOMAIN_VERSION)]
    model = helper.make_model(helper.make_graph([node], op_type, inputs, outputs), opset_imports=opsets, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # The caller has threads of its own, which spinning ones would hold up.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return InferenceSession(model.SerializeToString(), options)
