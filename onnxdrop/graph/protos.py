"""What can be read from a model's messages as they are, without a view."""

from collections.abc import Iterable, Iterator
from typing import Any, Final

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from onnxdrop import schema

OWN_DOMAINS: Final = (schema.DOMAIN, schema.SPARSE_DOMAIN, schema.MC_DOMAIN)


def standard_opset(owner: ModelProto | FunctionProto) -> int:
    return max((each.version for each in owner.opset_import if each.domain in schema.STANDARD_DOMAINS), default=0)


def subgraphs(attributes: Iterable[AttributeProto]) -> Iterator[tuple[str, GraphProto]]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        for graph in attribute.graphs:
            yield attribute.name, graph


def node_protos(model: ModelProto) -> Iterator[NodeProto]:
    """Every node at any depth, in no order and without the cost of a view."""
    pending: list[Any] = [model.graph, *model.functions]
    pending += [graph for info in model.training_info for graph in (info.algorithm, info.initialization)]
    pending += [graph for function in model.functions for _, graph in subgraphs(function.attribute_proto)]
    while pending:
        for node in pending.pop().node:
            yield node
            if node.attribute:
                pending += [graph for _, graph in subgraphs(node.attribute)]


def name_nodes(model: ModelProto) -> None:
    """Each node without a name is named after its outputs."""
    for node in node_protos(model):
        node.name = node.name or schema.PREFIX + "+".join(node.output)
