"""A graphsurgeon Graph as a pass's argument and result, for other people's pipelines."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import onnx_graphsurgeon as gs
from onnx import ModelProto, TensorProto, helper

from onnxdrop import schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.flow import is_standard
from onnxdrop.graph.protos import node_protos
from onnxdrop.graph.trace import RANDOM_OPS
from onnxdrop.passes.result import Result

_Pass = TypeVar("_Pass", bound=Callable[..., Result[Any]])


class RewrittenGraph(gs.Graph):  # type: ignore[misc]
    """A Graph that holds the `report` of the pass that made it."""

    report: Any

    def fold_constants(self, *arguments: Any, should_exclude_node: Any = None, **keywords: Any) -> Self:
        """graphsurgeon takes a node with no inputs for a constant, and would give every run the same masks."""

        def is_excluded(node: gs.Node) -> bool:
            draws = node.op in RANDOM_OPS or (node.domain, node.op) == (schema.DOMAIN, schema.SEED)
            return draws or bool(should_exclude_node and should_exclude_node(node))

        super().fold_constants(*arguments, should_exclude_node=is_excluded, **keywords)
        return self


def takes_graphs(rewrite: _Pass) -> _Pass:
    """Given a Graph, the pass returns a new one. graphsurgeon has no types by which to declare that."""

    @functools.wraps(rewrite)
    def for_any_model(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(model, gs.Graph):
            return rewrite(model, *arguments, **keywords)
        if keywords.get("portable"):
            # The functions need every attribute, even one that is an empty list.
            keywords["inline"] = True
        result = rewrite(_exported(model), *arguments, **keywords)
        graph = gs.import_onnx(_without_empty_lists(result.model))
        graph.__class__, graph.report = RewrittenGraph, result.report
        return graph

    return cast(_Pass, for_any_model)


def _exported(graph: gs.Graph) -> ModelProto:
    try:
        proto: ModelProto = gs.export_onnx(graph, do_type_check=False)
    except Exception as error:  # Most of them come from onnx's helpers, and have no common class.
        raise ModelError(
            f"graphsurgeon cannot export this Graph: {error}. Mend it, or give the model that it was imported from."
        ) from error
    return proto


def _without_empty_lists(proto: ModelProto) -> ModelProto:
    """graphsurgeon cannot export an attribute that is an empty list, so such a Constant gets a tensor."""
    empty = helper.make_tensor("", TensorProto.INT64, [0], [])
    for node in node_protos(proto):
        if is_standard(node, "Constant") and node.attribute[0].name == "value_ints" and not node.attribute[0].ints:
            node.attribute[0].CopyFrom(helper.make_attribute("value", empty))
    return proto
