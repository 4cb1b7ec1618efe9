"""Freeing a graph from a fixed batch size."""

import math
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from onnxdrop.graph import flow
from onnxdrop.graph.axes import carried
from onnxdrop.graph.facts import UNKNOWN, Fact
from onnxdrop.graph.rows import with_rows
from onnxdrop.graph.trace import Shapes, Tracer


def loosened(
    tracer: Tracer, nodes: flow.Nodes, shapes: Shapes, row_axes: Mapping[str, int], batch: int
) -> list[NodeProto]:
    """Nodes that compute the same at the batch size `batch`, and that have a chance of working at any other.

    A constant Reshape target learns the batch size, and so does a constant that stands in for one row, such as a class
    token or an initial state. This only guesses: `RowAnalysis` decides whether the result keeps rows apart.
    """
    before = tracer.run(with_rows(shapes, row_axes, batch), nodes)
    # At another batch size, the rows are where a shape has changed.
    after = tracer.start(with_rows(shapes, row_axes, 3 * batch))
    tape = flow.Tape(tracer.model, nodes, "loose")
    rows = tape.size(*next(iter(row_axes.items())))
    traced = 0

    def scaled(vector: str, length: int, place: int) -> str:
        entry = tape.op("Div", tape.op("Mul", vector, rows), tape.constant([batch]))
        return tape.replace_entry(vector, np.arange(length) == place, entry)

    for node in nodes:
        grown = {i: axis for i, name in enumerate(node.input) if (axis := _grown(before, after, name)) is not None}
        out = before.get(node.output[0], UNKNOWN).sizes
        edits = {}
        if out is not None and 0 in grown and flow.is_standard(node, "Reshape") and len(node.input) == 2:
            target = before[node.input[1]]
            leading = math.prod((before[node.input[0]].sizes or ())[: grown[0]])
            place = next((at for at in range(len(out)) if math.prod(out[:at]) == leading), None)
            stiff = target.value is not None and target.key == after[node.input[1]].key
            if stiff and place is not None and target.value[place] > 0:  # type: ignore[index]
                edits[1] = scaled(node.input[1], len(out), place)
        elif out is not None and grown and batch == 1 and flow.is_standard(node, "Concat", "GRU", "LSTM", "RNN"):
            for axis in range(len(out)):
                sources = carried(node, 0, axis, before, tracer.opsets.get("", 1)) or {}
                for index, at in sources.items() if grown.items() <= sources.items() else ():
                    if index not in grown and (shape := before[node.input[index]].shape):
                        repeats = scaled(tape.constant([1] * len(shape)), len(shape), at)
                        edits[index] = tape.op("Tile", node.input[index], repeats)
        tape.nodes.append(flow.rewired(node, edits) if edits else node)
        for new in tape.nodes[traced:]:
            tracer.step(new, after)
        traced = len(tape.nodes)
    return tape.nodes


def _grown(before: Mapping[str, Fact], after: Mapping[str, Fact], name: str) -> int | None:
    old, new = before.get(name, UNKNOWN).sizes, after.get(name, UNKNOWN).sizes
    if old is None or new is None or len(old) != len(new):
        return None
    return next((axis for axis in range(len(old)) if old[axis] != new[axis]), None)
