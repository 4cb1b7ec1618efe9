"""Putting the rows in order at a dropout whose input merges them with an earlier axis.

A flattened [length, rows] runs through all the rows again and again, so no cut of that axis gives each row its key. It
is turned into [rows, length] for the dropout, and back. One row's elements keep their places, and so their mask.
"""

from collections.abc import Sequence

from onnx import NodeProto

from onnxdrop.graph import flow
from onnxdrop.graph.rows import RowAnalysis, Rows


def unmerged(tape: flow.Tape, nodes: flow.Nodes, outputs: Sequence[str], analysis: RowAnalysis) -> bool:
    """Write the nodes to `tape`, if any dropout is to change."""
    merged = analysis.merged_sites(outputs)
    if not merged:
        return False
    rows = tape.size(*analysis.first_rows)
    for node in nodes:
        role = analysis.role(node.input[0]) if node.output[0] in merged else None
        if isinstance(role, Rows):
            rank = len(analysis.facts[node.input[0]].shape or ())
            _write_in_order(tape, node, role.axis, rank, rows, role.count // merged[node.output[0]])
        else:
            tape.nodes.append(node)
    return True


def _write_in_order(tape: flow.Tape, node: NodeProto, axis: int, rank: int, rows: str, width: int) -> None:
    """In each round, a row has `width` places."""
    shape = tape.op("Shape", node.input[0])
    before, after = (
        [tape.op("Gather", shape, tape.constant(axes))] if axes else [] for axes in (range(axis), range(axis + 1, rank))
    )

    def swapped(tensor: str, *pair: str | int) -> str:
        return tape.moveaxis(tape.reshape(tensor, *before, *pair, width, *after), rank + 2, axis, axis + 1)

    ordered, dropped = tape.op("Reshape", swapped(node.input[0], -1, rows), shape), tape.name("dropped")
    tape.nodes.append(flow.rewired(node, {0: ordered}, [dropped]))
    tape.op("Reshape", swapped(dropped, rows, -1), shape, output=node.output[0])
