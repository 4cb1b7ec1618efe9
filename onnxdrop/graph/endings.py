"""How a graph ends: in which activation, if any, and on which axis its classes lie."""

from functools import cached_property
from typing import Final

from onnx import NodeProto

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.axes import RESHAPES
from onnxdrop.graph.bounds import MOVES, SIGMOIDS, SOFTMAXES, bounded, chances
from onnxdrop.graph.facts import UNKNOWN, Fact, attribute
from onnxdrop.graph.protos import subgraphs

LOGITS, LOG_PROBABILITIES, PROBABILITIES = "logits", "log_probabilities", "probabilities"
_LAYERS: Final = (
    *("Conv", "ConvInteger", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "MatMulInteger", "RNN"),
    *("FusedConv", "FusedGemm", "FusedMatMul", "MatMulNBits", "QGemm", "QLinearConv", "QLinearMatMul"),
)
# A distribution needs one of these, or an operator that ONNX itself does not define.
_NORMALISERS: Final = (*SOFTMAXES, "Div", "Exp", "LogSoftmax", "LpNormalization", "Reciprocal", "ReduceLogSumExp")


def _is(node: NodeProto | None, *op_types: str) -> bool:
    return node is not None and flow.is_standard(node, *op_types)


_Path = list[tuple[str, NodeProto | None]]


class Endings:
    def __init__(self, nodes: flow.Nodes, facts: dict[str, Fact], opset: int) -> None:
        self.facts, self._opset, self._nodes = facts, opset, nodes
        self._makers = {name: node for node in nodes for name in node.output}

    def path(self, name: str) -> _Path:
        """The tensors and their makers, from `name` back to the first node that does more than move values."""
        path: _Path = [(name, self._makers.get(name))]
        while (node := path[-1][1]) is not None and _is(node, *MOVES, "Clip", "Expand"):
            path.append((node.input[0], self._makers.get(node.input[0])))
        return path

    def tail(self, name: str) -> set[str]:
        """The operators that may make a distribution of `name`: those since the last layers, or just before them."""
        return self._tail({name})

    def _tail(self, wanted: set[str]) -> set[str]:
        """`wanted` gains the tensors that are passed on the way."""
        found: set[str] = set()
        for node in reversed(self._nodes):
            if wanted.isdisjoint(node.output) or _is(node, "Shape", "Size"):
                continue
            if _is(node, "If"):
                outer = flow.reads(node)
                for _, branch in subgraphs(node.attribute):
                    ends = {end.name for end, name in zip(branch.output, node.output, strict=False) if name in wanted}
                    found |= Endings(flow.in_order(branch.node), {}, self._opset)._tail(ends)
                    wanted |= ends.intersection(outer)
                continue
            if node.op_type in _LAYERS:
                # A product can merge classes. That of attention has no constant weights.
                before = self.path(node.input[0])[-1][1]
                merges = _is(before, "Softmax") and self._makers.get(node.input[1]) is None
                found |= {"Softmax"} if merges else set()
                continue
            wanted.update(flow.reads(node))
            for each in flow.nested([node]):
                if each.op_type in _NORMALISERS or each.domain not in (*schema.STANDARD_DOMAINS, schema.DOMAIN):
                    found.add(each.op_type)
        return found

    @cached_property
    def _ranges(self) -> dict[str, tuple[float, float]]:
        return bounded(self._nodes, self.facts)

    @cached_property
    def chances(self) -> set[str]:
        return chances(self._ranges)

    def is_scaled_softmax(self, name: str) -> bool:
        """As percentages are, or the sum of several heads."""
        return name in self._ranges and name not in self.chances and not self.tail(name).isdisjoint(SOFTMAXES)

    def ending(self, path: _Path) -> tuple[str, int, bool] | None:
        """The kind, the classes' axis, and whether the classes are independent, if the graph ends in an activation."""
        name, node = path[-1]
        if node is None or not node.input:
            return None
        source = self.path(node.input[0])[-1][1]
        shape = self.facts.get(name, UNKNOWN).shape or ()
        if _is(node, "Log") and (inner := self.ending(path + self.path(node.input[0]))):
            return (LOG_PROBABILITIES, *inner[1:]) if inner[0] == PROBABILITIES else None
        if node.op_type in SIGMOIDS:
            return PROBABILITIES, self.channels(path + self.path(node.input[0]), self._shape(path[0][0])), True
        if node.op_type in (*SOFTMAXES, "LogSoftmax"):
            opset = attribute(node, "opset", self._opset)
            axis = attribute(node, "axis", 1 if opset < 13 else -1)
            # Before opset 13 it ran over all the axes from that one on.
            if opset < 13 and any(size != 1 for size in shape[axis:][1:]):
                return None
            return PROBABILITIES if node.op_type in SOFTMAXES else LOG_PROBABILITIES, self._moved(path, axis), False
        other = self.path(node.input[-1])[-1][1]
        if _is(node, "Div") and _is(source, "Exp") and other is not None and _is(other, "ReduceSum"):
            axes = self.facts[other.input[1]].value if any(other.input[1:]) else attribute(other, "axes")
            if other.input[0] == node.input[0] and axes is not None and len(axes) == 1:
                return PROBABILITIES, self._moved(path, int(axes[0])), False
        # scikit-learn's two classes: 1 - p, then p.
        pair = _is(node, "Concat") and source is not None and source.input[1:] == node.input[1:]
        if pair and _is(source, "Sub") and _is(self.path(node.input[1])[-1][1], "Sigmoid"):
            return PROBABILITIES, -1, False
        return None

    def channels(self, path: _Path, shape: tuple[int | str | None, ...]) -> int:
        """The classes' axis of an output that no Softmax marks: a convolution's or a dense layer's, or else by rank."""
        name, node = path[-1]
        if node is not None and _is(node, "Add") and len(node.input) == 2:
            node = self._makers.get(node.input[0])
        rank = len(self._shape(name))
        if _is(node, "Conv", "ConvTranspose") or (rank > 3 and not _is(node, "MatMul")):
            return self._moved(path, 1)
        before, after = (sorted(str(size) for size in each if size != 1) for each in (self._shape(name), shape))
        if _is(node, "Gemm", "MatMul") and rank > 1 and before == after:
            return self._moved(path, -1)
        return -1 if rank or len(shape) < 4 else 1 - len(shape)

    def _moved(self, path: _Path, axis: int) -> int:
        """Where an axis of the path's last tensor is in its first, counted from the end."""
        shape = self._shape(path[-1][0]) or self._shape(path[0][0])
        axis = axis if axis < 0 else axis - len(shape) if shape else -1
        for name, node in reversed(path[:-1]):
            if node is not None and _is(node, "Transpose"):
                rank = len(attribute(node, "perm") or self._shape(name))
                order = list(attribute(node, "perm") or range(rank)[::-1])
                axis = order.index(axis % rank) - rank if rank else -1
            elif node is not None and _is(node, *RESHAPES):
                old, new = self._shape(node.input[0]), self._shape(name)
                same = [at for at in range(-len(new), 0) if old and new[at] == old[axis]]
                axis = axis if axis in same else same[-1] if same else -1
        return axis

    def _shape(self, name: str) -> tuple[int | None, ...]:
        return self.facts.get(name, UNKNOWN).shape or ()
