"""The arithmetic of each node for one example row: multiply-adds for a layer, and else the size of its output."""

import math

from onnxdrop import schema
from onnxdrop.graph.facts import UNKNOWN
from onnxdrop.graph.flat import LEAVE
from onnxdrop.passes.sites import operators
from onnxdrop.passes.sites.flow import Flow, FlowNode
from onnxdrop.passes.sites.unseen import nodes_holding

_FREE = operators.RESHAPES - {"Transpose"} | {"Identity", "Dropout"}


class _UnknownShapeError(Exception):
    pass


def work_by_node(flow: Flow) -> dict[FlowNode, int] | None:
    """None if the work of any layer is unknown. What depends only on weights and shapes is not counted."""
    if any(nodes_holding(flow, operators.LAYERS)) or any(node.op == LEAVE for node in flow.nodes):
        return None
    try:
        return {node: _work(flow, node) for node in flow.nodes if node.data and node.op not in _FREE}
    except (_UnknownShapeError, IndexError):
        return None


def _work(flow: Flow, node: FlowNode) -> int:
    def shape(name: str) -> tuple[int, ...]:
        sizes = flow.facts.get(name, UNKNOWN).sizes
        if sizes is None:
            raise _UnknownShapeError
        return sizes

    if node.op not in operators.LAYERS:
        return max(flow.facts.get(node.output, UNKNOWN).size, 0)
    first = shape(node.input(0))
    if node.op in operators.RECURRENT:
        return math.prod(first[:-1]) * sum(math.prod(shape(node.input(index))) for index in (1, 2))
    if node.op in operators.CONVOLUTIONS:
        weights = shape(node.input(operators.CONVOLUTIONS[node.op]))
        return math.prod(first if node.op == "ConvTranspose" else shape(node.output)) * math.prod(weights[1:])
    if node.proto.domain == "ai.onnx.ml":
        return math.prod(first[:-1]) * len(node.attribute("coefficients", ()))
    result = shape(node.output)
    if node.op in operators.FUSED_ATTENTION:
        projects = node.op in ("Attention", "QAttention") and node.proto.domain not in schema.STANDARD_DOMAINS
        return math.prod(result) * (2 * result[-2] + 3 * first[-1] * projects)
    if node.op == "Einsum":
        # Each multiply-add touches one element of each factor and of the result: exact for a batch of one.
        return math.isqrt(math.prod(math.prod(shape(name)) for name in (*node.inputs[:2], node.output)))
    return math.prod(result) * first[-2 if node.attribute("transA") else -1]
