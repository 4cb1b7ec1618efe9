"""Freezing BatchNormalization: making it use its stored statistics, not those of the batch."""

from typing import Final

from onnxdrop.graph.constants import Constants
from onnxdrop.graph.edits import bypass
from onnxdrop.graph.view import Node, View

OP: Final = "BatchNormalization"


def in_training_mode(view: View, constants: Constants) -> list[Node]:
    return [
        node for node in view.nodes() if node.is_standard(OP) and len(node.inputs) == 5 and _trains(node, constants)
    ]


def _trains(node: Node, constants: Constants) -> bool:
    if node.scope.opset >= 14:
        return constants.attribute(node, "training_mode").scalars(0) != [0]
    if node.scope.opset >= 7:
        return any(value.name for value in node.outputs[1:])
    return 0 in (constants.attribute(node, "is_test").scalars(0) or [0])


def freeze(view: View, node: Node) -> None:
    """The outputs after the first are means and variances by turns. Each becomes the stored one."""
    for index in range(len(node.outputs) - 1, 0, -1):
        if node.outputs[index].used:
            bypass(view, node, node.outputs[index], node.inputs[4 - index % 2])
        node.delete_output(index)
    if node.scope.opset >= 14:
        node.set_attribute("training_mode", 0)
    elif node.scope.opset < 7:
        node.set_attribute("is_test", 1)


def frozen_notice(count: int) -> str:
    return f"froze {count} BatchNormalization in training mode: the stored statistics now apply, not the batch's."
