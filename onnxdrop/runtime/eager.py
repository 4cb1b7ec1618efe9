"""Running one operator on memory that another framework owns, without copying it."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnxruntime
from onnx import NodeProto, helper

from onnxdrop import schema
from onnxdrop.errors import InputError
from onnxdrop.runtime.providers import CPU, cuda_provider
from onnxdrop.runtime.session import InferenceSession


class Buffer(NamedTuple):
    """A contiguous tensor, which the caller keeps alive."""

    address: int
    shape: Sequence[int]
    dtype: int
    """A value of TensorProto.DataType."""
    gpu: int | None = None
    """The index of the CUDA device that holds it."""


def run_node(
    node: NodeProto, inputs: Sequence[Buffer], outputs: Sequence[Buffer], *, threads: int, stream: int = 0
) -> None:
    """Fill `outputs`, on their device: with `threads` threads on the CPU, or on the CUDA stream `stream`.

    The node's inputs and outputs must all have different names.
    """
    dtypes = tuple(buffer.dtype for buffer in (*inputs, *outputs))
    # A forked process has none of its parent's threads, so it needs sessions of its own.
    session = _session(node.SerializeToString(), dtypes, threads, outputs[0].gpu, stream, os.getpid())
    binding = session.io_binding()
    for bind, names, buffers in ((binding.bind_input, node.input, inputs), (binding.bind_output, node.output, outputs)):
        for name, buffer in zip(names, buffers, strict=True):
            device = "cpu" if buffer.gpu is None else "cuda"
            bind(name, device, buffer.gpu or 0, buffer.dtype, buffer.shape, buffer.address)
    try:
        session.run_with_iobinding(binding, _run_options())
    except RuntimeError as error:
        raise InputError(f"{node.op_type}: {str(error).rpartition('Status Message: ')[2]}") from error


@functools.cache
def _run_options() -> Any:
    options = onnxruntime.RunOptions()
    # The exception says what the log would.
    options.log_severity_level = 4
    # No graph capture. Newer runtimes look this up on every run, and an absent entry costs them a C++ exception.
    options.add_run_config_entry("gpu_graph_id", "-1")
    return options


@functools.lru_cache(maxsize=64)
def _session(
    serialized: bytes, dtypes: tuple[int, ...], threads: int, gpu: int | None, stream: int, process: int
) -> InferenceSession:
    node = NodeProto.FromString(serialized)
    tensors = [
        helper.make_tensor_value_info(name, dtype, None)
        for name, dtype in zip((*node.input, *node.output), dtypes, strict=True)
    ]
    graph = helper.make_graph([node], node.op_type, tensors[: len(node.input)], tensors[len(node.input) :])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(node.domain, schema.DOMAIN_VERSION)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads if gpu is None else 1
    # The caller has threads of its own, which spinning ones would hold up.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A null stream is CUDA's legacy default one, which also has the handle 1.
    provider = CPU if gpu is None else cuda_provider(gpu, user_compute_stream=str(stream or 1))
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return InferenceSession(model.SerializeToString(), options, [provider])
