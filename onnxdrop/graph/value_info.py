"""`value_info` for the custom operators' outputs, which no runtime can infer."""

import contextlib

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.protos import subgraphs


def declare_dropouts(model: ModelProto) -> None:
    """Declare, in place, that each dropout keeps its input's shape. Fusions and the reuse of buffers need that."""
    if not any(map(_keeps_shape, flow.nested(model.graph.node))):
        return
    twin = ModelProto()
    twin.CopyFrom(model)
    for node in filter(_keeps_shape, flow.nested(twin.graph.node)):
        node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        _copy_notes(onnx.shape_inference.infer_shapes(twin, data_prop=True).graph, model.graph)


def _keeps_shape(node: NodeProto) -> bool:
    return node.domain == schema.DOMAIN and node.op_type in (schema.DROPOUT, schema.DROPOUT_GRAD, schema.DROPOUT_APPLY)


def _copy_notes(inferred: GraphProto, graph: GraphProto) -> None:
    wanted = {name for node in filter(_keeps_shape, graph.node) for name in (node.input[0], node.output[0])}
    wanted -= {value.name for value in graph.value_info}
    graph.value_info.extend(
        value for value in inferred.value_info if value.name in wanted and value.type.tensor_type.elem_type
    )
    for twin, node in zip(inferred.node, graph.node, strict=True):
        for (_, source), (_, inner) in zip(subgraphs(twin.attribute), subgraphs(node.attribute), strict=True):
            _copy_notes(source, inner)
