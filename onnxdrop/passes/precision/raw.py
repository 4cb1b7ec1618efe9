"""The products that read a model's input as it comes. Its columns can have any scales, which 8 bits cannot share."""

from onnx import ModelProto, NodeProto

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.trace import example_shapes
from onnxdrop.passes.precision.conv.kernels import CONVOLUTIONS
from onnxdrop.passes.sites import operators


def weights_on_raw_input(model: ModelProto) -> frozenset[str]:
    """The weights of the products and convolutions before which no layer lies. Looked-up vectors are no raw input."""
    nodes, inputs = flow.in_order(model.graph.node), set(example_shapes(model)) - {schema.KEYS, schema.ACTIVE}

    def is_layer(node: NodeProto) -> bool:
        return node.op_type in operators.LAYERS or (node.op_type in operators.LOOKUPS and node.input[0] not in live)

    live = flow.downstream(nodes, inputs, flow.is_measure)
    raw = flow.showing(nodes, inputs, is_layer)
    return frozenset(
        node.input[1]
        for node in nodes
        if flow.is_standard(node, "MatMul", "Gemm", *CONVOLUTIONS) and node.input[0] in raw
    )


def convolution_weights(model: ModelProto) -> frozenset[str]:
    return frozenset(node.input[1] for node in flow.nested(model.graph.node) if flow.is_standard(node, *CONVOLUTIONS))
