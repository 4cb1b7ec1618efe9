"""Edits that respect ONNX's scoping rules and write valid nodes for any opset."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxdrop.graph.protos import standard_opset
from onnxdrop.graph.view import Node, Scope, Value, View

# The opset that a model gets when it imports no standard operator, and needs one.
_DEFAULT_OPSET = 13


class Builder:
    """Adds nodes to a scope, just before one node or else at its start. New tensors are named `STEM.op`."""

    def __init__(self, view: View, scope: Scope, stem: str, before: Node | None = None) -> None:
        self.view, self.scope, self._stem, self._before = view, scope, stem, before

    @property
    def opset(self) -> int:
        return self.scope.opset or _DEFAULT_OPSET

    def name(self, what: str) -> str:
        return self.view.names.fresh(f"{self._stem}.{what}")

    def add(self, proto: NodeProto) -> Value:
        """Add a node, import its domain if need be, and return its first output."""
        for owner in (self.view.model, self.scope.root.proto):
            if isinstance(owner, ModelProto | FunctionProto) and not _imports(owner, proto.domain):
                if proto.domain:
                    owner.opset_import.add(domain=proto.domain, version=1)
                else:
                    owner.opset_import.add(domain="", version=self.opset)
        value: Value = self.scope.add(proto, self._before).outputs[0]
        return value

    def op(self, op_type: str, *inputs: Value, output: str | None = None, **attributes: Any) -> Value:
        names = [value.name for value in inputs]
        return self.add(helper.make_node(op_type, names, [output or self.name(op_type.lower())], **attributes))

    def constant(self, array: NDArray[Any], output: str | None = None) -> Value:
        if self.opset < 9 and array.dtype.kind != "f":
            # Until opset 9 a Constant holds only floats. Every integer that is stored here fits a double.
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            return self.cast(self.constant(array.astype(np.float64)), element, output)
        return self.op("Constant", output=output, value=numpy_helper.from_array(array))

    def cast(self, value: Value, element: int, output: str | None = None) -> Value:
        to = element if self.opset >= 6 else TensorProto.DataType.Name(element)
        return self.op("Cast", value, output=output, to=to)

    def broadcast(self, op_type: str, large: Value, small: Value, output: str | None = None) -> Value:
        return self.op(op_type, large, small, output=output, broadcast=1 if self.opset < 7 else None)

    def reshape(self, value: Value, shape: list[int]) -> Value:
        if self.opset < 5:
            return self.op("Reshape", value, shape=shape)
        return self.op("Reshape", value, self.constant(np.array(shape, np.int64)))

    def filled_like(self, value: Value, one: NDArray[Any] | None, output: str | None = None) -> Value:
        """Ones in the shape of `value`, with the type of the scalar `one`, or else with its own type."""
        if one is not None and self.opset >= 9:
            fill = numpy_helper.from_array(one.reshape(1))
            return self.op("ConstantOfShape", self.op("Shape", value), output=output, value=fill)
        # Any number to the power 0 is 1, NaN too. Only opsets below 10 get here.
        zero = self.constant(np.zeros_like(one)) if one is not None else self._zero_like(value)
        return self.broadcast("Pow", value, zero, output)

    def _zero_like(self, value: Value) -> Value:
        """A scalar 0 of a type that is not known: the sum of none of the elements."""
        nothing = self.op("Slice", self.op("Flatten", value, axis=0), starts=[0], ends=[0], axes=[1])
        return self.op("ReduceSum", nothing, keepdims=0)


def bypass(view: View, node: Node, old: Value, new: Value) -> None:
    """Make everything that reads `old`, an output of `node`, get `new`.

    An Identity keeps the old name where it is pinned, or where an inner graph's own names hide the new one.
    """
    readers = old.readers
    if old.pinned or any(reader.scope.find(new.name) is not new for reader in readers):
        name = node.name if old is node.outputs[0] else ""
        Builder(view, node.scope, old.name, node).op("Identity", new, output=old.name, name=name or None)
        return
    for reader in readers:
        redirect(reader, old, new)


def redirect(reader: Node, old: Value, new: Value) -> None:
    for index, value in enumerate(reader.inputs):
        if value is old:
            reader.set_input(index, new)


def sweep(values: Iterable[Value], removable: Callable[[Value], bool] = lambda _: True) -> None:
    """Remove each of `values` that nothing uses any more, and then what only it used. Inputs stay."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if not value.name or value.is_input or value.used or not removable(value):
            continue
        node = value.producer
        if node is None:
            value.scope.forget(value)
        elif (not node.domain or node.is_own(node.op) or node.callee) and not any(each.used for each in node.outputs):
            pending += remove_with_bodies(node)


def remove_with_bodies(node: Node) -> list[Value]:
    """Returns what the node and its subgraphs read."""
    node.scope.remove(node)
    if node.callee is not None:
        node.callee.calls.remove(node)
    inner = (each for body in node.bodies for each in body.nodes if not each.removed)
    return [*node.inputs, *(value for each in inner for value in remove_with_bodies(each))]


def _imports(owner: ModelProto | FunctionProto, domain: str) -> bool:
    if domain:
        return any(each.domain == domain for each in owner.opset_import)
    return bool(standard_opset(owner)) or (isinstance(owner, ModelProto) and owner.ir_version < 3)
