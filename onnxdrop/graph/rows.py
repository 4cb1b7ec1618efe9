"""Where each tensor holds the input's rows, and whether a stretch of the graph keeps them apart."""

import enum
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.axes import RESHAPES, SHAPE_OPERAND, carried
from onnxdrop.graph.facts import UNKNOWN, Fact
from onnxdrop.graph.trace import Shapes, Tracer

# One row shows what a size of 1 changes, such as a bare Squeeze. The last is a prime that no other size will match, and
# is above any batch that is built on the strength of these traces, so it shows slices and clamps on the batch.
BATCHES: Final = (1, 2, 4099)
MOST_ROWS: Final = 4096
# These take one scale from a whole batch.
DYNAMIC_QUANTISERS: Final = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
# These pass sizes on without computing with them, so a result that is equal in every trace is free of the batch size.
_MOVES: Final = ("Shape", "Size", "Gather", "Slice", "Split")
# Along the rows' axis, these mix by their nature, even where some input happens not to show it.
_POOLING: Final = re.compile(
    "Reduce.*|(Log)?Softmax|CumSum|TopK|GRU|LSTM|RNN|Gemm|MatMul|Conv(Transpose|Integer)?|(Global)?(Max|Average|Lp)Pool"
    "|(Layer|Instance|Group|Lp)Normalization"
)
FLOATS: Final = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


@dataclass(frozen=True)
class Rows:
    """Each row owns `count` consecutive places along `axis`."""

    axis: int
    count: int


class Whole(enum.Enum):
    SHARED = "its shape does not depend on the batch size"
    SIZES = "a small tensor whose values do"


Role = Rows | Whole | None


class RowAnalysis:
    """Traces a graph at several batch sizes, and reads each tensor's role from how it changes."""

    def __init__(self, tracer: Tracer, nodes: flow.Nodes, shapes: Shapes, row_axes: Mapping[str, int]) -> None:
        self.traces = [tracer.run(with_rows(shapes, row_axes, batch), nodes) for batch in BATCHES]
        self.facts = self.traces[-1]
        self.opset = tracer.opsets.get("", 1)
        self.inputs = tuple(shapes)
        self._nodes, self._row_axes = nodes, row_axes
        self._roles: dict[str, Role] = {}
        self._walks: dict[tuple[str, ...], tuple[list[NodeProto], dict[str, int]]] = {}

    @property
    def first_rows(self) -> tuple[str, int]:
        """An input that holds rows, and their axis."""
        return next(iter(self._row_axes.items()))

    def role(self, name: str) -> Role:
        if name not in self._roles:
            self._roles[name] = _role([facts.get(name, UNKNOWN) for facts in self.traces])
        return self._roles[name]

    def per_row(self, name: str) -> NDArray[np.int64] | None:
        """What one row adds to a tensor of sizes, if each entry is fixed or in proportion to the batch size."""
        one, *others = values = [facts[name].value for facts in self.traces]
        if one is None or others[0] is None or one.dtype.kind != "i":
            return None
        step = np.where(one == others[0], 0, one).astype(np.int64)
        exact = all(np.array_equal(value, one + step * (n - 1)) for value, n in zip(values, BATCHES, strict=True))  # type: ignore[arg-type]
        return step if exact else None

    def ordered(self) -> set[str]:
        """The tensors whose rows stand in the input's order, though they may hold something of other rows too."""
        found = set(self._row_axes)
        for node in self._nodes:
            for index, name in enumerate(node.output):
                if isinstance(role := self.role(name), Rows):
                    sources = carried(node, index, role.axis, self.facts, self.opset) or {}
                    if node.op_type in DYNAMIC_QUANTISERS[:2]:
                        sources = {0: role.axis}
                    if any(node.input[i] in found and self._axis(node.input[i]) == at for i, at in sources.items()):
                        found.add(name)
        return found

    def pinned(self) -> set[str]:
        """The tensors that look shared but may hold rows, as a Reshape before them spells the batch size out."""
        pins = [
            node.output[0]
            for node in self._nodes
            if flow.is_standard(node, "Reshape")
            and self.role(node.output[0]) is Whole.SHARED
            and not isinstance(self.role(node.input[0]), Whole)
        ]
        return {name for name in flow.downstream(self._nodes, pins) if self.role(name) is Whole.SHARED}

    def pooling(self) -> dict[str, NodeProto]:
        """The tensors that depend on a node which is certain to compute one row's floats from others, and that node."""
        found: dict[str, NodeProto] = {}
        for node in self._nodes:
            cause = next((found[name] for name in flow.reads(node) if name in found), None)
            if not cause and node.domain in schema.STANDARD_DOMAINS and _POOLING.fullmatch(node.op_type):
                index = next(index for index, name in enumerate(node.output) if name)
                shape, floats = self.facts[node.output[index]].sizes, self.facts[node.input[0]].dtype in FLOATS
                if shape is not None and (floats or node.op_type == "ConvInteger"):
                    sources = (carried(node, index, at, self.facts, self.opset) or {} for at in range(len(shape)))
                    kept = {pair for each in sources for pair in each.items()}
                    held = {
                        (i, axis)
                        for i, name in enumerate(node.input)
                        if name and (axis := self._axis(name)) is not None
                    }
                    cause = node if held - kept else None
            if cause and not flow.is_measure(node):
                found.update(dict.fromkeys(node.output, cause))
        return found

    def unproved(self, outputs: Sequence[str]) -> dict[str, int] | None:
        """The row axes of the tensors on which it depends whether each output keeps its rows apart.

        They are all that the rest of the graph gets from nodes without a proof, so there are none if it has one
        throughout. None if they, or the outputs, do not hold rows.
        """
        if not all(isinstance(role, Rows) and role.count == 1 for role in map(self.role, outputs)):
            return None
        made = [name for node in self._walk(outputs)[0] for name in node.output if name]
        early = flow.needed(self._nodes, made)
        doubtful = flow.downstream(early, made, flow.is_measure)
        before = {name for node in early for name in node.output if name}
        rest = (node for node in self._nodes if before.isdisjoint(node.output) and not flow.is_measure(node))
        read = {name for node in rest for name in flow.reads(node)}
        axes = {name: self._axis(name) for name in sorted(doubtful & {*read, *outputs})}
        return None if None in axes.values() else {name: axis or 0 for name, axis in axes.items()}

    def obstacle(self, nodes: flow.Nodes, outputs: Iterable[str]) -> NodeProto | None:
        """The first of these nodes that is not shown to treat each row alone, and alike at any batch size."""
        return next(self._obstacles(nodes, outputs, {}), None)

    def separates(self, outputs: Sequence[str]) -> bool:
        """Whether the whole graph has no obstacle."""
        return not self._walk(outputs)[0]

    def merged_sites(self, outputs: Sequence[str]) -> dict[str, int]:
        """The dropouts' outputs whose axis runs through all the rows more than once, and how often."""
        obstacles, rounds = self._walk(outputs)
        sites = (node.output[0] for node in obstacles if flow.is_keyed(node))
        return {name: rounds[name] for name in sites if rounds.get(name, 1) > 1}

    def _walk(self, outputs: Sequence[str]) -> tuple[list[NodeProto], dict[str, int]]:
        """The whole graph's obstacles, and each tensor's `_rounds`."""
        if (key := tuple(outputs)) not in self._walks:
            rounds: dict[str, int] = {}
            self._walks[key] = list(self._obstacles(self._nodes, outputs, rounds)), rounds
        return self._walks[key]

    def _obstacles(self, nodes: flow.Nodes, outputs: Iterable[str], rounds: dict[str, int]) -> Iterator[NodeProto]:
        ends = set(outputs)
        used = ends | {name for node in nodes for name in flow.reads(node)}
        sized: set[str] = set()
        for node in nodes:
            roles = {i: self.role(name) for i, name in enumerate(node.input) if name}
            if flow.is_keyed(node):
                roles.pop(2)
            elif flow.is_standard(node, "CastLike"):
                roles.pop(1)
            if None in roles.values() or len(flow.reads(node)) > sum(map(bool, node.input)):
                yield node
                continue
            axes = {i: role.axis for i, role in roles.items() if isinstance(role, Rows)}
            sizes = {i for i, role in roles.items() if role is Whole.SIZES or node.input[i] in sized}
            for index, name in enumerate(node.output):
                if name not in used:
                    continue
                role = self.role(name)
                if isinstance(role, Rows):
                    rounds[name] = self._rounds(node, index, role, axes, rounds)
                    crossed = not rounds[name] or sizes - {SHAPE_OPERAND.get(node.op_type)}
                    if crossed or (rounds[name] > 1 and name in ends):
                        rounds[name] = 1
                        yield node
                    elif rounds[name] > 1 and flow.is_keyed(node):
                        yield node
                elif role is None or flow.is_keyed(node) or (axes and not flow.is_measure(node)):
                    yield node
                elif sizes:
                    moved = flow.is_standard(node, *_MOVES) and sizes == {0} and node.input[0] not in sized
                    # Values that are unknown look equal in every trace.
                    if not moved or self.facts[name].value is None:
                        sized.add(name)

    def _rounds(
        self, node: NodeProto, index: int, role: Rows, axes: Mapping[int, int], known: Mapping[str, int]
    ) -> int:
        """How many times an output's axis runs through all the rows, or 0 if the node mixes them.

        That is once, unless an axis before the rows' was merged into it, as when [length, rows] is flattened.
        """
        given = {known.get(node.input[i], 1) for i in axes} or {1}
        if flow.is_standard(node, *RESHAPES) and list(axes) == [0]:
            old, new = (self.facts[name].sizes or () for name in (node.input[0], node.output[0]))
            rounds, rest = divmod(math.prod(old[: axes[0]]) * given.pop(), math.prod(new[: role.axis]) or 1)
            return rounds if rounds and not rest and role.count % rounds == 0 else 0
        alike = len(given) == 1 and carried(node, index, role.axis, self.facts, self.opset) == axes
        return given.pop() if alike else 0

    def _axis(self, name: str) -> int | None:
        return role.axis if isinstance(role := self.role(name), Rows) else None


def with_rows(shapes: Shapes, row_axes: Mapping[str, int], batch: int) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(batch if axis == row_axes.get(name) else size for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def _role(facts: list[Fact]) -> Role:
    shapes = [fact.sizes for fact in facts if fact.sizes is not None]
    if len(shapes) < len(facts) or len({len(shape) for shape in shapes}) > 1:
        return None
    varying = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if not varying:
        return Whole.SHARED if len({fact.key for fact in facts}) == 1 else Whole.SIZES
    axis, count = varying[0], shapes[0][varying[0]]
    if len(varying) == 1 and [shape[axis] for shape in shapes] == [count * batch for batch in BATCHES]:
        return Rows(axis, count)
    return None
