"""A graphsurgeon view of a model, whose edits go into the model's own proto.

graphsurgeon's importer and exporter lose fields and confuse scopes. So the view is built here from graphsurgeon's
nodes and variables, each tied to the message that it stands for, and only what a pass edits is written back.
"""

from __future__ import annotations

import graphlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

import onnx_graphsurgeon as gs
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from onnxdrop import schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.names import Names
from onnxdrop.graph.protos import OWN_DOMAINS, standard_opset, subgraphs

_TRAINING_DOMAIN: Final = "ai.onnx.preview.training"


class Value(gs.Variable):  # type: ignore[misc]
    """One definition of a name. The empty name stands for an omitted input or output.

    Attributes:
        initializer: the stored tensor, which is only a default if the value is also an input.
        is_input: it is an input of its scope.
        pinned: something other than a node's input names it, such as a graph output: the name must survive.
    """

    initializer: TensorProto | SparseTensorProto | None = None
    is_input = False
    pinned = False

    def __init__(self, name: str, scope: Scope) -> None:
        super().__init__(_text(name))
        self.scope = scope

    # graphsurgeon compares by content, which confuses equal names in two scopes. Its hook for assigning whole lists of
    # inputs and outputs is not needed, and takes a fifth of the time that a view takes to build.
    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __setattr__ = object.__setattr__

    @property
    def producer(self) -> Node | None:
        return next((node for node in reversed(self.inputs) if not node.removed), None)

    @property
    def readers(self) -> list[Node]:
        """The nodes that have it as an input, in its scope and below."""
        return [node for node in dict.fromkeys(self.outputs) if not node.removed]

    @property
    def used(self) -> bool:
        # Dropping removed readers as they are met keeps a constant that every node shares from costing quadratic time.
        while self.outputs and self.outputs[-1].removed:
            list.pop(self.outputs)
        return bool(self.name) and (self.pinned or bool(self.outputs))


class Node(gs.Node):  # type: ignore[misc]
    """A node. `domain` is empty for standard operators, and `callee` is the local function that it calls, if any."""

    removed = False
    callee: Scope | None = None
    bodies: Sequence[Scope] = ()

    def __init__(self, proto: NodeProto, scope: Scope, order: tuple[float, ...]) -> None:
        op, name, domain = map(_text, (proto.op_type, proto.name, proto.domain))
        inputs, outputs = [scope.find(name) for name in proto.input], [scope.define(name) for name in proto.output]
        super().__init__(op, name, None, inputs, outputs, "" if domain == "ai.onnx" else domain)
        self.proto, self.scope, self.order = proto, scope, order

    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __setattr__ = object.__setattr__

    def is_standard(self, *ops: str) -> bool:
        return self.op in ops and not self.domain and self.callee is None

    def is_own(self, *ops: str) -> bool:
        return self.op in ops and self.domain == schema.DOMAIN

    def input(self, index: int) -> Value | None:
        """An input, or None if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index].name else None

    def attribute(self, name: str) -> AttributeProto | None:
        return next((each for each in self.proto.attribute if each.name == name), None)

    def literal(self, name: str, default: Any = None) -> Any:
        """An attribute's value, or None if a function's caller supplies it."""
        attribute = self.attribute(name)
        if attribute is None:
            return default
        return None if attribute.ref_attr_name else helper.get_attribute_value(attribute)

    @property
    def label(self) -> str:
        return str(self.name or next((name for name in self.proto.output if name), self.op))

    def set_input(self, index: int, value: Value) -> None:
        old = self.proto.input[index]
        self.inputs[index] = value
        self.proto.input[index] = value.name
        for configuration in self.proto.device_configurations:
            for spec in configuration.sharding_spec:
                if spec.tensor_name == old:
                    spec.tensor_name = value.name

    def insert_input(self, index: int, value: Value) -> None:
        self.inputs.insert(index, value)
        self.proto.input.insert(index, value.name)

    def delete_input(self, index: int) -> Value:
        del self.proto.input[index]
        value: Value = self.inputs.pop(index)
        return value

    def insert_output(self, index: int, name: str) -> None:
        self.outputs.insert(index, self.scope.define(name))
        self.proto.output.insert(index, name)

    def rename_output(self, old: Value, name: str) -> Value:
        """`old` keeps its readers, and needs another producer."""
        index = self.outputs.index(old)
        self.outputs[index], self.proto.output[index] = self.scope.define(name), name
        return self.scope.find(name)

    def delete_output(self, index: int) -> None:
        del self.proto.output[index]
        value = self.outputs.pop(index)
        if value.producer is None:
            self.scope.forget(value)

    def set_attribute(self, name: str, value: int) -> None:
        (self.attribute(name) or self.proto.attribute.add()).CopyFrom(helper.make_attribute(name, value))

    @property
    def holders(self) -> list[Node]:
        """This node, then each one that has it in a subgraph."""
        return [self, *(self.scope.holder.holders if self.scope.holder else ())]

    def branches(self) -> tuple[Scope, Scope] | None:
        """An If's then and else. In a function, the caller may supply one, and then there are none."""
        bodies = dict(zip((name for name, _ in subgraphs(self.proto.attribute)), self.bodies, strict=False))
        whole = self.is_standard("If") and bodies.keys() == {"then_branch", "else_branch"}
        return (bodies["then_branch"], bodies["else_branch"]) if whole else None


class Scope:
    """A graph or the body of a function.

    Attributes:
        parent: the scope whose names it sees.
        holder: the node that has it as an attribute.
        place: for messages; empty for the main graph.
        opset: the version of the standard operators in it, or 0 if they are not imported.
        calls: for a function, the nodes that call it.
    """

    def __init__(
        self, proto: GraphProto | FunctionProto, parent: Scope | None, holder: Node | None, place: str, opset: int
    ) -> None:
        self.proto, self.parent, self.holder, self.place, self.opset = proto, parent, holder, place, opset
        self.root: Scope = parent.root if parent else self
        self.values: dict[str, Value] = {}
        self.nodes: list[Node] = []
        self.calls: list[Node] = []
        self.outputs: list[Value] = []
        self._forgotten: set[str] = set()
        self._declarations: dict[str, ValueInfoProto] = {}
        self._edited = False
        if isinstance(proto, GraphProto):
            for tensor in proto.initializer:
                self.define(tensor.name).initializer = tensor
            for sparse in proto.sparse_initializer:
                self.define(sparse.values.name).initializer = sparse
        self.inputs = [self.define(name) for name in _names(proto.input)]
        for value in self.inputs:
            value.is_input = True
        # Runtimes accept unsorted nodes, so every name is defined before any is looked up.
        for node in proto.node:
            for name in node.output:
                self.define(name)

    @property
    def is_function(self) -> bool:
        return isinstance(self.proto, FunctionProto)

    def lies_in(self, other: Scope) -> bool:
        """Whether it is `other`, or sees its names."""
        return self is other or (self.parent is not None and self.parent.lies_in(other))

    def define(self, name: str) -> Value:
        value = self.values.get(name)
        if value is None:
            value = Value(name, self)
            if name:
                self.values[name] = value
        return value

    def find(self, name: str) -> Value:
        """What `name` means here. A name that nothing defines is a value with no source."""
        scope: Scope | None = self
        while scope is not None:
            if (value := scope.values.get(name)) is not None:
                return value
            scope = scope.parent
        return Value(name, self)

    def add(self, proto: NodeProto, before: Node | None = None) -> Node:
        """Add a node just before another one, or else after those that were added at the start."""
        stored = self.proto.node.add()
        stored.CopyFrom(proto)
        node = Node(stored, self, (*(before.order[:-1] if before else (-1,)), len(self.nodes), math.inf))
        self.nodes.append(node)
        self._edited = True
        return node

    def remove(self, node: Node) -> None:
        """Remove a node, and the names that no other node has taken over."""
        node.removed = self._edited = True
        for value in node.outputs:
            if value.producer is None:
                self.forget(value)

    def forget(self, value: Value) -> None:
        """Remove a name, with its initializer and its declared type."""
        if self.values.pop(value.name, None) is not None:
            self._forgotten.add(value.name)

    def insert_input(self, index: int, info: ValueInfoProto) -> Value:
        """Add the input that a ValueInfoProto describes."""
        self.proto.input.insert(index, info.name if self.is_function else info)
        value = self.define(info.name)
        value.is_input = True
        self.inputs.insert(index, value)
        return value

    def delete_input(self, index: int) -> None:
        del self.proto.input[index]
        self.forget(self.inputs.pop(index))

    def insert_output(self, index: int, info: ValueInfoProto) -> None:
        self.proto.output.insert(index, info)
        self.outputs.insert(index, self.find(info.name))
        self.outputs[index].pinned = True

    def copy_output(self, value: Value, name: str) -> Node:
        """Return `value` through a last Identity, which others can then be put before."""
        node = self.add(helper.make_node("Identity", [value.name], [name]))
        node.order = (math.inf, len(self.nodes), math.inf)
        for index in (at for at, each in enumerate(self.outputs) if each is value):
            self.proto.output[index].name, self.outputs[index] = name, node.outputs[0]
        node.outputs[0].pinned = True
        return node

    def delete_output(self, index: int) -> Value:
        del self.proto.output[index]
        value = self.outputs.pop(index)
        value.pinned = value in self.outputs
        return value

    def declare(self, value: Value, element: int, shape: Sequence[int | str | None] | None) -> None:
        """State a tensor's type, unless the graph does."""
        if element:
            self._declarations[value.name] = helper.make_tensor_value_info(value.name, element, shape)

    def write_back(self) -> None:
        if self._edited:
            self.nodes = sorted((node for node in self.nodes if not node.removed), key=lambda node: node.order)
            _arrange(self.proto.node, [node.proto for node in self.nodes])
        if (gone := self._forgotten) and isinstance(self.proto, GraphProto):
            dense, sparse = self.proto.initializer, self.proto.sparse_initializer
            _arrange(dense, [each for each in dense if each.name not in gone])
            _arrange(sparse, [each for each in sparse if each.values.name not in gone])
        value_info = self.proto.value_info
        if len(kept := [each for each in value_info if not self._is_gone(each.name)]) < len(value_info):
            _arrange(value_info, kept)
        if self._declarations:
            declared = {*_names(self.proto.value_info), *_names(self.proto.output)}
            self.proto.value_info.extend(info for name, info in self._declarations.items() if name not in declared)

    def _is_gone(self, name: str) -> bool:
        """A subgraph may declare the type of a name from outside."""
        if name in self._forgotten:
            return True
        return name not in self.values and self.parent is not None and self.parent._is_gone(name)


class View:
    """Every scope of a model, outer ones first. The functions that define onnxdrop's own operators are left out."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.scopes: list[Scope] = []
        opset = standard_opset(model) or (0 if model.opset_import else 1)
        self.main = self._enter(model.graph, None, None, "", opset)
        self.training: set[Scope] = set()
        for index, info in enumerate(model.training_info):
            first = len(self.scopes)
            algorithm = self._enter(info.algorithm, self.main, None, f"training_info {index} algorithm", opset)
            self._enter(info.initialization, None, None, f"training_info {index} initialization", opset)
            self.training.update(self.scopes[first:])
            for binding in (*info.update_binding, *info.initialization_binding):
                # A training step overwrites this initializer, so it is no more constant than an input's default.
                target = algorithm.find(binding.key)
                target.pinned = target.is_input = True
        functions = {}
        for function in model.functions:
            if function.domain not in OWN_DOMAINS:
                place = f"function {function.domain}.{function.name}" + (function.overload and f":{function.overload}")
                scope = self._enter(function, None, None, place, standard_opset(function) or opset)
                functions[function.domain, function.name, function.overload] = scope
        if functions:
            for node in self.nodes():
                node.callee = functions.get((node.proto.domain, node.op, node.proto.overload))
                if node.callee is not None:
                    node.callee.calls.append(node)
            _refuse_recursion(functions.values())
        self.names = Names(self._names_in_use)

    def nodes(self) -> Iterator[Node]:
        return (node for scope in self.scopes for node in scope.nodes if not node.removed)

    def write_back(self) -> None:
        """Put added nodes in their places, and take removed ones out. This ends the view's use."""
        for scope in reversed(self.scopes):
            scope.write_back()

    def _names_in_use(self) -> Iterator[str]:
        for scope in self.scopes:
            yield from scope.values
        yield from (node.name for node in self.nodes())

    def _enter(
        self, proto: GraphProto | FunctionProto, parent: Scope | None, holder: Node | None, place: str, opset: int
    ) -> Scope:
        scope = Scope(proto, parent, holder, place, opset)
        self.scopes.append(scope)
        scope.nodes = [Node(node, scope, (index, math.inf)) for index, node in enumerate(proto.node)]
        scope.outputs = [scope.find(name) for name in _names(proto.output)]
        for value in (*scope.outputs, *map(scope.find, _annotated(proto))):
            value.pinned = True
        prefix = place and f"{place} > "
        if isinstance(proto, FunctionProto):
            for name, graph in subgraphs(proto.attribute_proto):
                self._enter(graph, scope, None, f"{prefix}default of {name}", opset)
        for node in scope.nodes:
            if node.proto.attribute:
                node.bodies = [
                    self._enter(graph, scope, node, f"{prefix}{node.op} {node.label} {name}", opset)
                    for name, graph in subgraphs(node.proto.attribute)
                ]
            if node.domain == _TRAINING_DOMAIN and node.op == "Gradient":
                for raw in (*(node.literal("xs") or ()), *(node.literal("zs") or ()), node.literal("y") or b""):
                    scope.find(raw.decode(errors="replace")).pinned = True
        return scope


def _refuse_recursion(functions: Iterable[Scope]) -> None:
    try:
        graphlib.TopologicalSorter({each: [call.scope.root for call in each.calls] for each in functions}).prepare()
    except graphlib.CycleError as error:
        place = error.args[1][0].place
        raise ModelError(f"the {place} calls itself, which ONNX does not allow. Export the model again.") from error


def _text(name: str | bytes) -> str:
    """Protobuf hands out a string that is not UTF-8 as bytes, and takes no such string back."""
    if isinstance(name, bytes):
        raise ModelError(f"the name {name!r} is not UTF-8 text. The model is damaged: export it again.")
    return name


def _names(entries: Iterable[Any]) -> list[str]:
    """A graph lists ValueInfoProtos where a function lists names."""
    return [getattr(entry, "name", entry) for entry in entries]


def _annotated(proto: GraphProto | FunctionProto) -> Iterator[str]:
    for annotation in getattr(proto, "quantization_annotation", ()):
        yield annotation.tensor_name
        yield from (entry.value for entry in annotation.quant_parameter_tensor_names)


def _arrange(field: Any, wanted: list[Any]) -> None:
    """Make a repeated field hold these of its messages, in this order. Sorting moves them, where extending copies."""
    ranks = {id(message): rank for rank, message in enumerate(wanted)}
    field.sort(key=lambda message: ranks.get(id(message), len(wanted)))
    del field[len(wanted) :]
