"""Which tensors can change a model's outputs."""

from onnxdrop.graph.flow import BLIND_TO
from onnxdrop.graph.view import Node, Value, View


def reaching(view: View) -> set[Value]:
    """The values whose elements, not just their shapes or types, can flow into an output of the main graph."""
    found: set[Value] = set()
    pending = list(view.main.outputs)
    while pending:
        value = pending.pop()
        if value in found:
            continue
        found.add(value)
        scope, node = value.scope, value.producer
        if value.is_input and scope.is_function:
            index = scope.inputs.index(value)
            pending += [call.inputs[index] for call in scope.calls if index < len(call.inputs)]
        elif node is None:
            continue
        elif node.callee is not None:
            index = node.outputs.index(value)
            pending += node.callee.outputs[index : index + 1]
        else:
            pending += _read(node)
        if node is not None:
            pending += [output for body in node.bodies for output in body.outputs]
    return found


def element_readers(value: Value) -> list[Node]:
    """The nodes that read a value's elements, and not just its shape or type."""
    return [node for node in value.readers if value in _read(node)]


def _read(node: Node) -> list[Value]:
    skipped = BLIND_TO[node.op] if node.is_standard(*BLIND_TO) else None
    return [value for index, value in enumerate(node.inputs) if index != skipped]
