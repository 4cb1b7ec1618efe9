"""What both precisions need: the constants that each graph sees, new weights, and the removal of the old ones."""

import contextlib
import math
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, checker, helper, numpy_helper, shape_inference

from onnxdrop import model_io, schema
from onnxdrop.graph import flow
from onnxdrop.graph.facts import UNKNOWN, Fact, attribute
from onnxdrop.graph.names import Names
from onnxdrop.graph.protos import subgraphs
from onnxdrop.graph.trace import Tracer
from onnxdrop.graph.value_info import declare_dropouts

# The first in which a weight need not be an input too.
_UNLISTED_WEIGHTS_IR: Final = 4
_UNINFERRED: Final = (schema.RESCALE, schema.MULTIPLY_LEVELS, schema.CHANNELS_FIRST)


@dataclass(frozen=True)
class Weight:
    """A stored float32 tensor, with its axes in the order in which a node sees them."""

    tensor: TensorProto
    # Tells it from every other stored tensor of the model.
    number: int
    axes: tuple[int, ...]

    @property
    def key(self) -> object:
        return self.number, self.axes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims[axis] for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.tensor.dims)

    def transposed(self, order: Sequence[int] | None = None) -> "Weight":
        return Weight(self.tensor, self.number, tuple(self.axes[axis] for axis in order) if order else self.axes[::-1])


Weights = Mapping[str, Weight | None]


class Rewrite:
    """A copy of a model, whose graphs get new lists of nodes.

    Attributes:
        facts: what `infer_shapes` and the constants tell of the tensors in the graph that is being changed.
    """

    def __init__(self, model: model_io.Model, precision: str) -> None:
        self.model = replace(model.copy(), store=model.store.branch())
        self.proto = self.model.proto
        self._stem = f"{schema.PREFIX}{precision}."
        self._names = Names(lambda: _names(model.proto.graph))
        self._before = _read(self.proto.graph)
        self._stored = 0
        self._inferred = model.proto.graph
        self._traced: dict[str, Fact] = {}
        self.facts: ChainMap[str, Fact] = ChainMap()
        self.tape = flow.Tape(model.proto, model.proto.graph.node, f"{precision}.map")

    def infer_shapes(self) -> None:
        """Have `each_graph` declare the shapes of what custom operators now make. A runtime's fusions need them."""
        declare_dropouts(self.proto)
        with contextlib.suppress(shape_inference.InferenceError, checker.ValidationError, RuntimeError, ValueError):
            self._inferred = shape_inference.infer_shapes(self.proto, data_prop=True).graph
        # PyTorch spells a constant padding in a dozen nodes, whose values ONNX does not follow.
        nodes = self.proto.graph.node
        if sizes := [name for node in flow.nested(nodes) if flow.is_standard(node, "Pad") for name in node.input[1:]]:
            traced = Tracer(self.proto).run({}, flow.needed(flow.in_order(nodes), sizes))
            self._traced = {name: traced[name] for name in sizes if traced.get(name, UNKNOWN).value is not None}

    def name(self, what: str) -> str:
        return self._names.fresh(self._stem + what)

    def values(self, weight: Weight) -> NDArray[Any]:
        return self.model.array(weight.tensor).transpose(weight.axes)

    def store(self, what: str, values: NDArray[Any]) -> str:
        """A new weight, in the main graph, where every subgraph sees it."""
        self.proto.graph.initializer.append(self.model.store.tensor_of(values, name := self.name(what)))
        return name

    def derived(self, name: str, values: NDArray[Any]) -> Weight:
        """A float32 weight that the model does not hold."""
        weight = self._weight(numpy_helper.from_array(values.astype("float32", copy=False), name))
        assert weight is not None
        return weight

    def each_graph(self, *changes: Callable[[GraphProto, list[NodeProto], Weights], list[NodeProto]]) -> None:
        """Give each graph the nodes that `changes` make of its own, which they get in order. Inner graphs go first."""

        def visit(graph: GraphProto, inferred: GraphProto, outer: ChainMap[str, Weight | None]) -> None:
            nodes = flow.in_order(graph.node)
            weights = outer.new_child(dict.fromkeys(value.name for value in graph.input))
            weights.update({tensor.name: self._weight(tensor) for tensor in graph.initializer})
            for node in nodes:
                weights.update(dict.fromkeys(node.output, self._passed_on(node, weights)))
            self.facts = self.facts.new_child(_facts(inferred) | (self._traced if graph is self.proto.graph else {}))
            for node, twin in zip(graph.node, inferred.node, strict=True):
                for (_, inner), (_, source) in zip(subgraphs(node.attribute), subgraphs(twin.attribute), strict=True):
                    visit(inner, source, weights)
            changed = nodes
            for change in changes:
                changed = change(graph, changed, weights)
            self.facts = self.facts.parents
            del graph.node[:]
            graph.node.extend(changed)
            hidden = {node.output[0] for node in changed if node.op_type in _UNINFERRED}
            hidden -= {value.name for value in (*graph.value_info, *graph.output)}
            graph.value_info.extend(value for value in inferred.value_info if value.name in hidden)

        visit(self.proto.graph, self._inferred, ChainMap())

    def finished(self) -> model_io.Model:
        _drop_unread(self.proto.graph, self._before)
        is_imported = any(each.domain == schema.MC_DOMAIN for each in self.proto.opset_import)
        if not is_imported and any(node.domain == schema.MC_DOMAIN for node in flow.nested(self.proto.graph.node)):
            self.proto.opset_import.add(domain=schema.MC_DOMAIN, version=schema.DOMAIN_VERSION)
        self.proto.ir_version = max(self.proto.ir_version, _UNLISTED_WEIGHTS_IR)
        return self.model

    def _weight(self, tensor: TensorProto | None) -> Weight | None:
        if tensor is None or tensor.data_type != TensorProto.FLOAT:
            return None
        self._stored += 1
        return Weight(tensor, self._stored, tuple(range(len(tensor.dims))))

    def _passed_on(self, node: NodeProto, weights: Weights) -> Weight | None:
        if flow.is_standard(node, "Constant"):
            if (number := attribute(node, "value_float")) is not None:
                return self._weight(helper.make_tensor("", TensorProto.FLOAT, [], [number]))
            return self._weight(attribute(node, "value"))
        if flow.is_standard(node, "Identity", "Transpose") and (weight := weights.get(node.input[0])):
            return weight if node.op_type == "Identity" else weight.transposed(attribute(node, "perm"))
        return None


def count_readers(graph: GraphProto, nodes: flow.Nodes) -> Counter[str]:
    """How often each tensor is read. Being an output counts."""
    return Counter([*(name for node in nodes for name in flow.reads(node)), *(value.name for value in graph.output)])


def _facts(graph: GraphProto) -> dict[str, Fact]:
    facts = {value.name: Fact.of_type(value.type) for value in (*graph.value_info, *graph.output)}
    facts |= {tensor.name: Fact.of_tensor(tensor) for tensor in graph.initializer}
    facts |= {value.name: Fact.of_type(value.type) for value in graph.input}
    constants = {node.output[0]: attribute(node, "value") for node in graph.node if flow.is_standard(node, "Constant")}
    return facts | {name: Fact.of_tensor(tensor) for name, tensor in constants.items() if tensor is not None}


def _names(graph: GraphProto) -> Iterator[str]:
    yield from (each.name for each in (*graph.input, *graph.initializer, *graph.value_info))
    yield from (tensor.values.name for tensor in graph.sparse_initializer)
    for node in graph.node:
        yield from node.output
        for _, inner in subgraphs(node.attribute):
            yield from _names(inner)


def _read(graph: GraphProto) -> set[str]:
    """Every name that is read, in any scope."""
    inner = (_read(body) for node in graph.node for _, body in subgraphs(node.attribute))
    return {name for node in graph.node for name in node.input}.union((value.name for value in graph.output), *inner)


def _drop_unread(graph: GraphProto, before: set[str]) -> None:
    """Remove the weights that have lost their last reader, and the nodes that only handed them on."""
    wanted = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if flow.is_standard(node, "Constant", "Identity", "Transpose") and node.output[0] not in wanted:
            del graph.node[index]
            continue
        for _, inner in subgraphs(node.attribute):
            _drop_unread(inner, before)
        wanted.update(flow.reads(node))
    gone = {tensor.name for tensor in graph.initializer if tensor.name in before} - wanted
    kept = {name for node in graph.node for name in node.output}
    kept.update(each.name for each in (*graph.input, *graph.initializer) if each.name not in gone)
    for entries in (graph.initializer, graph.input, graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name not in kept:
                del entries[index]
