"""Room for a dropout's kept values in the static quantisers that follow it.

Their scales were calibrated with dropout off, so they would clip values that are 1 / (1 - p) times as large. Each gets
a scale that is larger by that gain, and what reads its integers makes up for it. With dropout off the gain is 1.
The gains of several dropouts multiply.
"""

from collections.abc import Iterator
from typing import Final

import numpy as np
from onnx import TensorProto

from onnxdrop import schema
from onnxdrop.graph.axes import RESHAPES
from onnxdrop.graph.edits import Builder, bypass, redirect, sweep
from onnxdrop.graph.reach import element_readers
from onnxdrop.graph.types import Types
from onnxdrop.graph.view import Node, Value, View
from onnxdrop.reference.dropout import INVERTED

_GAIN: Final = f"{schema.PREFIX}gain."
_KEPT: Final = f"{schema.PREFIX}kept"
# Their results are some of their first input's values.
_PICKS: Final = (*RESHAPES, "Expand", "Gather", "Identity", "MaxPool", "Pad", "Resize", "Slice", "Split", "Transpose")
# Their results grow with their inputs, so the gain is still there.
_CARRIES: Final = ("Cast", "CastLike", "Clip", "Concat", "Div", "LeakyRelu", "Mul", "Neg", "PRelu", "Relu")
# The position of a bias, which is stored in units of the input's scale.
_BIASES: Final = {"QLinearConv": 8, "QGemm": 6}


def add(view: View, dropout: Node, types: Types) -> list[str]:
    """Returns the quantisers that cannot be given room, and so clip. `dropout` has its ratio and its switch."""
    if not dropout.is_own(schema.DROPOUT) or dropout.literal(schema.VARIANT, 0) != INVERTED:
        return []
    stem, clipping, pending = _stem(dropout), [], [dropout.outputs[0]]
    widened: set[Node] = set()

    def gain(node: Node, element: int) -> tuple[Builder, Value]:
        """Where to write before `node`, and the share that is kept."""
        build = Builder(view, node.scope, stem, node)
        factor = Builder(view, node.scope, _KEPT, node)
        one = factor.constant(np.array(1, np.float32))
        kept = factor.op("Where", dropout.inputs[3], factor.op("Sub", one, dropout.inputs[1]), one)
        return build, factor.cast(kept, element or TensorProto.FLOAT)

    def widen(node: Node, index: int) -> None:
        build, kept = gain(node, types.element(node.inputs[index]))
        node.set_input(index, build.op("Div", node.inputs[index], kept))

    while pending:
        for quantiser, _ in list(_reads(pending.pop(), *_CARRIES)):
            if quantiser is None or not quantiser.is_standard("QuantizeLinear") or quantiser in widened:
                continue
            widened.add(quantiser)
            found = list(_reads(quantiser.outputs[0]))
            reads = [(node, index) for node, index in found if node is not None and _has_scale(node)]
            if len(reads) < len(found):
                clipping.append(quantiser.label)
                continue
            widen(quantiser, 1)
            for node, index in reads:
                if node.op == "DequantizeLinear":
                    # With another scale here, the runtime would fuse the next layer and misread its bias.
                    for reader in (floats := node.outputs[0]).readers:
                        build, kept = gain(reader, types.element(node.inputs[1]))
                        redirect(reader, floats, gained := build.op("Div", floats, kept))
                        pending.append(gained)
                    continue
                widen(node, index + 1)
                if index == 0 and node.op in _BIASES and (bias := node.input(_BIASES[node.op])):
                    build, kept = gain(node, TensorProto.DOUBLE)
                    exact = build.op("Mul", build.cast(bias, TensorProto.DOUBLE), kept)
                    rounded = build.op("Floor", build.op("Add", exact, build.constant(np.array(0.5))))
                    node.set_input(_BIASES[node.op], build.cast(rounded, TensorProto.INT32))
    return clipping


def remove(view: View, dropout: Node) -> None:
    """Undo `add`."""
    stem = _stem(dropout)
    scopes = dict.fromkeys(reader.scope for reader in dropout.inputs[1].readers if reader.op == "Sub")
    for value in [each for scope in scopes for each in scope.values.values() if each.name.startswith(stem)]:
        if not all(node.outputs[0].name.startswith(stem) for node in value.readers) and (maker := value.producer):
            source = value
            while source.name.startswith(stem) and source.producer:
                source = source.producer.inputs[0]
            bypass(view, maker, value, source)
            sweep([value], lambda each: each.name.startswith((stem, _KEPT)))


def _stem(dropout: Node) -> str:
    return f"{_GAIN}{dropout.literal(schema.SITE, 0)}.of"


def _has_scale(node: Node) -> bool:
    """Whether each quantised input is followed by its scale, and the result can be given the gain."""
    if node.op == "DequantizeLinear":
        return not node.outputs[0].pinned
    return node.op == "QGemm" or bool(node.op.startswith("QLinear"))


def _reads(value: Value, *more: str) -> Iterator[tuple[Node | None, int]]:
    """Each node and position at which these values end up, past the nodes that only pick them. None is an output."""
    seen, pending = {value}, [value]
    while pending:
        value = pending.pop()
        if value.pinned:
            yield None, 0
        for node in element_readers(value):
            passes = node.is_standard(*_PICKS) or (bool(more) and node.is_own(schema.DROPOUT))
            if node.is_standard(*more) or (passes and node.inputs[0] is value):
                picked = [each for each in node.outputs[: None if node.op == "Split" else 1] if each not in seen]
                seen.update(picked)
                pending += picked
            else:
                yield from ((node, index) for index, each in enumerate(node.inputs) if each is value)
