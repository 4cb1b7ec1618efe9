"""An index of a model: who makes and reads each tensor, and which tensors hold the rows' data."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, numpy_helper
from onnx.helper import make_node

from onnxdrop.graph.facts import SMALL, Fact, attribute, declared_shape
from onnxdrop.graph.flat import ENTER, LEAVE, flattened
from onnxdrop.graph.flow import BLIND_TO, nested, reads
from onnxdrop.graph.protos import subgraphs
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.passes.sites import operators


@dataclass(eq=False)
class FlowNode:
    """
    Attributes:
        op: the operator's name, with its domain in front if that is not a known one.
        reads: every tensor whose values the node reads, inside its subgraphs too.
        data: those of `reads` that vary with the values of the model's inputs.
    """

    proto: NodeProto
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reads: tuple[str, ...]
    data: tuple[str, ...] = ()

    @property
    def output(self) -> str:
        return self.outputs[0]

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.proto, name, default)


class Flow:
    """
    Attributes:
        nodes: in an order in which they can run. Unless `main_only`, subgraphs that hold layers are among them.
        carried: the inputs of loops' bodies.
        filled: with `fixed_queries`, the constants that are repeated for each row. They then count as varying.
        varying: the position of each tensor that depends on the inputs' values, not only on their shapes.
        readers: for each varying tensor, the nodes that read its values.
        integers: the varying tensors that are known not to be floats.
    """

    def __init__(self, model: ModelProto, main_only: bool = False, *, fixed_queries: bool = False) -> None:
        graph = model.graph
        self.model, self.main_only, self.fixed_queries = model, main_only, fixed_queries
        self.outputs = {each.name for each in graph.output}
        nodes, inner = flattened(
            graph, lambda node: not main_only and any(_op(each) in operators.LAYERS for each in nested([node]))
        )
        self.nodes = [_node(each) for each in nodes if any(each.output)]
        self.carried = [node.output for node in self.nodes if node.op == ENTER]
        self.producer = {name: node for node in self.nodes for name in node.outputs}
        self._stored = {each.name: each for each in graph.initializer}
        fixed = {*self._stored, *(each.values.name for each in graph.sparse_initializer)}
        self.inputs = [each.name for each in graph.input if each.name not in fixed]
        self.varying = dict.fromkeys(self.inputs, -1)
        self.readers: dict[str, list[FlowNode]] = defaultdict(list)
        self._declared = {each.name: each for each in (*inner, *graph.value_info, *graph.output, *graph.input)}
        self.integers = {name for name in self.inputs if self._declared_integer(name)}
        self.filled = _filled(self.nodes, self.inputs) if fixed_queries else []
        for position, node in enumerate(self.nodes):
            node.data = tuple(name for name in node.reads if name in self.varying)
            for name in node.data:
                self.readers[name].append(node)
            if node.data or node.op == ENTER or node.output in self.filled:
                self.varying.update(dict.fromkeys(node.outputs, position))
                integer = self._makes_integers(node)
                self.integers.update(name for name in node.outputs if integer or self._declared_integer(name))
            elif node.op in operators.COPIES and node.inputs:
                self._stored_copy(node)
            elif node.op == "Constant" and node.proto.attribute and node.proto.attribute[0].HasField("t"):
                self._stored[node.output] = node.proto.attribute[0].t

    @cached_property
    def facts(self) -> dict[str, Fact]:
        """Shapes and types for one example row. Sites are found without them, since tracing can fail."""
        nodes = [make_node("Identity", n.inputs[:1], n.outputs) if n.op == LEAVE else n.proto for n in self.nodes]
        return Tracer(self.model).run(example_shapes(self.model), nodes)

    @cached_property
    def returned(self) -> set[str]:
        """The tensors whose values come out of the model as they are."""
        found = set(self.outputs)
        for node in reversed(self.nodes):
            found |= _handed_on(node.proto, found)
        return found

    def inner_readers(self, tensor: str) -> tuple[FlowNode, ...]:
        """Those that do not just hand it on to an output, which dropout must leave as it is."""
        return tuple(node for node in self.readers[tensor] if tensor not in _handed_on(node.proto, self.returned))

    def holds_floats(self, tensor: str) -> bool:
        """True unless it is known not to."""
        traced = self.facts[tensor].dtype if tensor in self.facts else TensorProto.UNDEFINED
        return traced in operators.FLOATS if traced else tensor not in self.integers

    def carries(self, node: FlowNode) -> bool:
        """Whether the node only copies, converts or rearranges a varying tensor."""
        return node.op in operators.CARRIERS and node.input(0) in self.varying

    def upstream(self, tensor: str) -> Iterator[str]:
        """`tensor`, then each tensor that it is the only copy of."""
        yield tensor
        while (node := self.producer.get(tensor)) and self.carries(node) and tensor == node.output:
            tensor = node.inputs[0]
            if len(self.readers[tensor]) > 1:
                return
            yield tensor

    def only_reader(self, tensor: str) -> FlowNode | None:
        readers = self.readers[tensor]
        return readers[0] if len(readers) == 1 else None

    def stored(self, tensor: str) -> TensorProto | None:
        """The weights that a fixed tensor is a copy of. Their values may be in another file."""
        return self._stored.get(tensor)

    def numbers(self, tensor: str) -> list[Any] | None:
        """The values of a small constant."""
        stored = self._stored.get(tensor)
        if stored is None or stored.data_location == TensorProto.EXTERNAL or len(stored.dims) > 1:
            return None
        if any(size > SMALL for size in stored.dims):
            return None
        try:
            return list(numpy_helper.to_array(stored).reshape(-1).tolist())
        except (ValueError, TypeError, KeyError):
            return None

    def declared_shape(self, tensor: str) -> tuple[int | str | None, ...] | None:
        return declared_shape(self._declared[tensor]) if tensor in self._declared else None

    def _stored_copy(self, node: FlowNode) -> None:
        if node.inputs[0] in self._stored:
            self._stored[node.output] = self._stored[node.inputs[0]]

    def _declared_integer(self, tensor: str) -> bool:
        declared = self._declared[tensor].type if tensor in self._declared else None
        if declared is None or declared.WhichOneof("value") is None:
            return False
        if not declared.HasField("tensor_type"):
            return True
        return declared.tensor_type.elem_type not in (TensorProto.UNDEFINED, *operators.FLOATS)

    def _makes_integers(self, node: FlowNode) -> bool:
        if node.op == "Cast":
            return node.attribute("to") not in operators.FLOATS
        if node.op in (*operators.KEEP_TYPE, ENTER, LEAVE):
            stored = self._stored.get(node.input(0))
            if stored is not None and node.input(0) not in self.producer:
                return stored.data_type not in operators.FLOATS
            return node.input(0) in self.integers
        if node.op == "QGemm":
            return bool(node.input(7))
        return node.op in operators.NEVER_FLOAT or node.op.startswith("QLinear")


def _filled(nodes: list[FlowNode], inputs: list[str]) -> list[str]:
    """What is made from nothing but constants and the inputs' sizes, and has one of those sizes."""
    varying, sized, found = set(inputs), set[str](), []
    for node in nodes:
        if not varying.isdisjoint(node.reads):
            varying.update(node.outputs)
        elif not (varying.isdisjoint(node.inputs) and sized.isdisjoint(node.inputs)):
            sized.update(node.outputs)
            found += [node.output] * (node.op in ("ConstantOfShape", "Expand", "Tile"))
    return found


def _handed_on(proto: NodeProto, wanted: set[str]) -> set[str]:
    """The tensors whose values the node puts into one of `wanted` as they are, through the branches of an If too."""
    op = _op(proto)
    if wanted.isdisjoint(proto.output):
        return set()
    if op in operators.PICKS:
        return set(proto.input if op in ("Concat", LEAVE) else proto.input[:1])
    handed: set[str] = set()
    for _, branch in subgraphs(proto.attribute) if op == "If" else ():
        found = {each.name for each, name in zip(branch.output, proto.output, strict=False) if name in wanted}
        for node in reversed(branch.node):
            found |= _handed_on(node, found)
        handed |= found.intersection(reads(proto))
    return handed


def _op(proto: NodeProto) -> str:
    if proto.name in (ENTER, LEAVE):
        return proto.name
    return proto.op_type if proto.domain in operators.DOMAINS else f"{proto.domain}::{proto.op_type}"


def _node(proto: NodeProto) -> FlowNode:
    read = dict.fromkeys(reads(proto, lambda each: BLIND_TO.get(_op(each))))
    return FlowNode(proto, _op(proto), tuple(proto.input), tuple(filter(None, proto.output)), tuple(read))
