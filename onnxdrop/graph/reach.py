"""Which tensors can change a model's outputs."""

from onnxdrop.graph.view import Value, View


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
        elif node is None or node.is_standard("Shape", "Size", "RandomUniformLike", "RandomNormalLike", "EyeLike"):
            continue
        elif node.callee is not None:
            index = node.outputs.index(value)
            pending += node.callee.outputs[index : index + 1]
        else:
            pending += node.inputs[:1] if node.is_standard("CastLike") else node.inputs
        if node is not None:
            pending += [output for body in node.bodies for output in body.outputs]
    return found
