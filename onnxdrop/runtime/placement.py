"""Which operators a CUDA session has left on the CPU. onnxruntime does that in silence where it has no kernel."""

from collections.abc import Collection, Iterator
from typing import Any, Final

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto

from onnxdrop import model_io
from onnxdrop.graph import flow
from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.protos import name_nodes, subgraphs
from onnxdrop.notices import Notice
from onnxdrop.runtime.providers import CPU, CUDA

# The entry of a session's options that makes it keep a record of its placement. Older runtimes ignore it.
RECORD: Final = "session.record_ep_graph_assignment_info"


def with_named_nodes(model: model_io.Model) -> model_io.Model:
    """The record knows a node only by its name."""
    model = model.copy()
    name_nodes(model.proto)
    return model


def left_on_cpu(session: Any, graph: GraphProto) -> set[str]:
    """The operators that read data there. Sizes do not count: a GPU's kernels want those on the host."""
    if CUDA not in session.get_providers() or not hasattr(session, "get_provider_graph_assignment_info"):
        return set()
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU)
    on_cpu = {(node.name, node.op_type) for part in parts for node in part.get_nodes()}
    return {node.op_type for node in _data_nodes(graph, ()) if (node.name, node.op_type) in on_cpu}


def on_cpu_notice(op_types: Collection[str]) -> Notice:
    return Notice(
        "on-cpu",
        f"onnxruntime runs the model's {', '.join(sorted(op_types))} on the CPU, and copies tensors from the GPU and "
        "back for that. --device cpu may be faster.",
    )


def _data_nodes(graph: GraphProto, outer: Collection[str]) -> Iterator[NodeProto]:
    """The nodes, at any depth, that read more of an input than its shape. `outer` holds the enclosing graphs' data."""
    nodes = flow.in_order(graph.node)
    data = flow.downstream(nodes, [*outer, *(value.name for value in graph.input if _is_data(value))], flow.is_measure)
    for node in nodes:
        if not data.isdisjoint(node.output):
            yield node
        for _, inner in subgraphs(node.attribute):
            yield from _data_nodes(inner, data)


def _is_data(value: ValueInfoProto) -> bool:
    """A scalar or a vector of integers may be a size that an earlier session worked out."""
    shape, is_whole = declared_shape(value), value.type.tensor_type.elem_type in (TensorProto.INT32, TensorProto.INT64)
    return not is_whole if shape is None else len(shape) > int(is_whole)
