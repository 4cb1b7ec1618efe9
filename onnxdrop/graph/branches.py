"""The branch of each If that a call's inputs decide, laid out in line, so that it can be planned like any graph."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, helper

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.axes import SHAPE_OPERAND
from onnxdrop.graph.facts import SMALL, UNKNOWN, Fact, attribute
from onnxdrop.graph.rows import BATCHES, with_rows
from onnxdrop.graph.trace import Shapes, Tracer
from onnxdrop.signature import Array, InputSpec, fixed_batch, row_axes, takes_text

# These pass on entries of their first input without computing with them. Concat does so with all its inputs.
_MOVES: Final = ("Cast", "Gather", "Identity", "Shape", "Size", "Slice", "Split", "Squeeze", "Unsqueeze")


class Branches(NamedTuple):
    """`taken` holds each decided condition, in the order of the nodes. Equal ones give equal nodes."""

    taken: tuple[tuple[str, bool], ...]
    nodes: list[NodeProto]


def switch_names(nodes: flow.Nodes, specs: Sequence[InputSpec]) -> list[str]:
    """The inputs without rows on whose values the condition of some If may depend."""
    everything = list(flow.nested(nodes))
    found = {node.input[0] for node in everything if flow.is_standard(node, "If")}
    for node in reversed(everything):
        if not found.isdisjoint(node.output) and not flow.is_measure(node):
            found.update(flow.reads(node))
    return [spec.name for spec in specs if spec.name in found and spec.row_axis is None and not takes_text(spec)]


def switch_values(names: Sequence[str], feeds: Mapping[str, Array]) -> dict[str, Fact]:
    small = (name for name in names if name in feeds and math.prod(feeds[name].shape) <= SMALL)
    return {name: Fact.of_array(np.array(feeds[name])) for name in small}


def take_branches(
    tracer: Tracer,
    nodes: flow.Nodes,
    specs: Sequence[InputSpec],
    shapes: Shapes,
    switches: Mapping[str, Fact],
    kept: Collection[str] = (),
) -> Branches:
    """Replace each If whose condition follows from `shapes` and `switches`, whatever the number of rows.

    An If that makes one of the tensors `kept` stays.
    """
    group, axes = fixed_batch(specs), row_axes(specs)
    traces = [
        tracer.start(with_rows(shapes, axes, count)) | dict(switches) for count in ([group] if group else BATCHES)
    ]
    pending, laid, taken = deque(nodes), [], []
    # Computed from the batch size, so they may differ at a size that is not traced.
    sized: set[str] = set()
    waiting = sum(flow.is_standard(node, "If") for node in nodes)

    def varies(name: str) -> bool:
        first, *others = (facts.get(name, UNKNOWN) for facts in traces)
        return first.value is not None and any(first.key != other.key for other in others)

    while waiting:
        node = pending.popleft()
        if flow.is_standard(node, "If"):
            waiting -= 1
            name = node.input[0]
            condition = traces[0].get(name, UNKNOWN).value
            is_decided = condition is not None and condition.size == 1 and name not in sized and not varies(name)
            if condition is not None and is_decided and not any(output in kept for output in node.output):
                taken.append((name, bool(condition.all())))
                branch = _in_line(node, attribute(node, "then_branch" if condition.all() else "else_branch"))
                waiting += sum(flow.is_standard(inner, "If") for inner in branch)
                pending.extendleft(reversed(branch))
                continue
            sized.update(node.output)
        for facts in traces:
            tracer.step(node, facts)
        if any(name in sized or varies(name) for name in _computed_with(node)) or _moves_any(node, sized):
            sized.update(node.output)
        laid.append(node)
    return Branches(tuple(taken), [*laid, *pending])


def _computed_with(node: NodeProto) -> list[str]:
    if flow.is_standard(node, "Concat"):
        return []
    skipped = 0 if flow.is_standard(node, *_MOVES) else SHAPE_OPERAND.get(node.op_type)
    return flow.reads(node, lambda each: skipped if each is node else None)


def _moves_any(node: NodeProto, names: set[str]) -> bool:
    """A target shape is left out, as it is in the proof that rows stay apart: the traced shapes show what it does."""
    return flow.is_standard(node, "Concat", *_MOVES) and not names.isdisjoint(node.input)


def _in_line(holder: NodeProto, branch: GraphProto) -> list[NodeProto]:
    """The branch's nodes, with names that no other branch has, and then the If's outputs."""
    own = [*flow.defined(branch), *(name for node in branch.node for name in node.output if name)]
    stem = next(filter(None, holder.output)).removeprefix(f"{schema.PREFIX}in.")
    names = {name: f"{schema.PREFIX}in.{stem}/{name}" for name in own}
    nodes = [helper.make_node("Constant", [], [names[each.name]], value=each) for each in branch.initializer]
    nodes += [
        helper.make_node("Constant", [], [names[each.values.name]], sparse_value=each)
        for each in branch.sparse_initializer
    ]
    for node in flow.in_order(branch.node):
        nodes.append(flow.renamed(node, names))
        nodes[-1].output[:] = [names.get(name, name) for name in node.output]
    ends = zip(branch.output, holder.output, strict=False)
    return nodes + [helper.make_node("Identity", [names.get(end.name, end.name)], [name]) for end, name in ends if name]
