"""Moving the selection of one position, such as a classifier's first token, up through the nodes before it."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from onnx import NodeProto, TensorProto

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.axes import SHAPE_OPERAND, carried
from onnxdrop.graph.facts import attribute
from onnxdrop.graph.rows import RowAnalysis, Rows

# (axis, index): only this position along this axis is read.
_Pick = tuple[int, int]


def narrowed(tape: flow.Tape, nodes: flow.Nodes, outputs: Iterable[str], analysis: RowAnalysis) -> int:
    """Write equivalent nodes to `tape`, and return how many of them now compute one position instead of all."""
    picks, wants = _plan(nodes, outputs, analysis)
    # For each narrowed tensor, a whole one that is as long, to answer those who ask for its shape.
    measures: dict[str, tuple[str, int]] = {}
    cuts: dict[tuple[str, _Pick], str] = {}
    for position, node in enumerate(nodes):
        inputs = {}
        if node.output and (pick := picks.get(node.output[0])):
            for index, want in wants[position].items():
                name = node.input[index]
                measures[node.output[0]] = measures.get(name, (name, want[0]))
                if name not in picks:
                    if (name, want) not in cuts:
                        cuts[name, want] = tape.op("Gather", name, tape.constant([want[1]]), axis=want[0])
                    inputs[index] = cuts[name, want]
            if flow.is_standard(node, "Reshape"):
                place = np.arange(len(analysis.facts[node.output[0]].shape or ())) == pick[0]
                inputs[1] = tape.replace_entry(node.input[1], place, tape.constant([1]))
        elif node.input and (pick := picks.get(node.input[0])):
            if flow.is_standard(node, "Shape"):
                axes = np.arange(len(analysis.facts[node.input[0]].shape or ()))
                place = axes[attribute(node, "start") : attribute(node, "end")] == pick[0]
                tape.nodes.append(flow.rewired(node, {}, [short := tape.name("shape")]))
                tape.replace_entry(short, place, tape.size(*measures[node.input[0]]), node.output[0])
                continue
            if flow.is_standard(node, "Slice"):
                tape.op("Identity", node.input[0], output=node.output[0])
                continue
            inputs[1] = tape.constant(np.zeros(analysis.facts[node.input[1]].sizes or ()))
        tape.nodes.append(flow.rewired(node, inputs) if inputs else node)
    return len(picks)


def _plan(
    nodes: flow.Nodes, outputs: Iterable[str], analysis: RowAnalysis
) -> tuple[dict[str, _Pick], dict[int, dict[int, _Pick]]]:
    """The tensors of which every reader wants the same position, and what their producers want in turn."""
    demands: dict[str, set[_Pick | None]] = defaultdict(set, {name: {None} for name in outputs})
    picks, wants = {}, {}
    varying = flow.downstream(nodes, analysis.inputs)
    # onnxruntime fuses these weights into their reader, which then rounds otherwise. A cut would lie in between.
    quantised = {node.output[0] for node in nodes if flow.is_standard(node, "DequantizeLinear")} - varying
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        if flow.is_standard(node, "Shape"):
            continue
        wanted: dict[int, _Pick] = {}
        demand = demands[node.output[0]]
        if len(demand) == 1 and (pick := next(iter(demand))) and not any(node.output[1:]):
            wanted = _through(node, pick, analysis)
            if any(node.input[index] in quantised for index in wanted):
                wanted = {}
            if wanted:
                picks[node.output[0]], wants[position] = pick, wanted
        if not wanted and varying.isdisjoint(node.input[1:]) and (pick := _selection(node, analysis)):
            wanted = {0: pick}
        given = [index for index, name in enumerate(node.input) if name]
        for index, name in enumerate(flow.reads(node)):
            demands[name].add(wanted.get(given[index]) if index < len(given) else None)
    return picks, wants


def _selection(node: NodeProto, analysis: RowAnalysis) -> _Pick | None:
    """The one position that a Gather or Slice reads, along an axis that is not the rows'."""
    if not flow.is_standard(node, "Gather", "Slice") or (role := analysis.role(node.input[0])) is None:
        return None
    values = [_fixed(name, analysis) for name in node.input[1:] if name]
    if any(len(value) != 1 for value in values) or not all(node.input):
        return None
    if node.op_type == "Gather":
        axis, index = attribute(node, "axis", 0), values[0][0]
    else:
        values = values or [attribute(node, name, [0]) for name in ("starts", "ends", "axes")]
        index, end, axis, step = (value[0] for value in values + [[0], [1]][len(values) - 2 :])
        if len(values[0]) != 1 or step != 1 or not (end == index + 1 != 0 or (index == -1 and end >= 2**31 - 1)):
            return None
    shape = analysis.facts[node.input[0]].sizes or ()
    if not isinstance(role, Rows) or not -len(shape) <= axis < len(shape):
        return None
    axis %= len(shape)
    return (axis, index) if axis != role.axis and shape[axis] > 1 and -shape[axis] <= index < shape[axis] else None


def _fixed(name: str, analysis: RowAnalysis) -> list[int]:
    value = analysis.facts[name].value
    return [] if value is None else list(value.reshape(-1).tolist())


def _through(node: NodeProto, pick: _Pick, analysis: RowAnalysis) -> dict[int, _Pick]:
    """What a node needs of its inputs to compute one position of its output. Empty if it cannot do that."""
    axis, index = pick
    facts = analysis.facts
    sources = carried(node, 0, axis, facts, analysis.opset) or {}
    out = facts[node.output[0]].sizes or ()
    for i, at in sources.items():
        source = facts[node.input[i]]
        # Gather takes none of the types that came after bfloat16: 8-bit floats, and those of under 8 bits.
        if source.sizes is None or source.sizes[at] != out[axis] or source.dtype > TensorProto.BFLOAT16:
            return {}
    if flow.is_keyed(node):
        # A draw follows from its coordinates, and axes before the last three count as one.
        shared = axis in [each % len(out) for each in attribute(node, schema.SHARED_AXES, [])]
        if not shared and (index != 0 or axis < len(out) - 3):
            return {}
    elif flow.is_standard(node, "Reshape"):
        target = facts[node.input[1]].value if len(node.input) > 1 else None
        # A 0 copies the size of the input's axis, which is about to become 1.
        if target is None or any(at != axis and at < len(target) and target[at] == 0 for at in sources.values()):
            return {}
    elif node.op_type in SHAPE_OPERAND:
        return {}
    elif flow.is_standard(node, "Squeeze"):
        axes = _fixed(node.input[1], analysis) if any(node.input[1:]) else attribute(node, "axes")
        if not axes:
            return {}  # It would remove the narrowed axis too.
    return {i: (at, index) for i, at in sources.items()}
