"""Which tensors are chances: the results of a sigmoid or a softmax, however they were averaged, cut or joined since."""

import math
from collections.abc import Iterable, Mapping
from typing import Final

import numpy as np
from onnx import NodeProto

from onnxdrop.graph import flow
from onnxdrop.graph.axes import RESHAPES
from onnxdrop.graph.facts import UNKNOWN, Fact, attribute
from onnxdrop.graph.protos import subgraphs

MOVES: Final = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Transpose", *RESHAPES)
SIGMOIDS: Final = ("Sigmoid", "QLinearSigmoid")
SOFTMAXES: Final = ("Softmax", "QLinearSoftmax")
# Each result lies between the least and the greatest value of the first input, or of all the inputs.
_WITHIN_FIRST: Final = (
    *(*MOVES, "Clip", "Relu", "Expand", "Tile", "Slice", "Split", "Gather", "Resize", "Upsample"),
    *("ReduceMean", "ReduceMax", "ReduceMin", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"),
    *("Compress", "GatherElements", "GatherND", "TopK"),
)
_WITHIN_ALL: Final = ("Concat", "Mean", "Max", "Min")

_Range = tuple[float, float]


def bounded(nodes: flow.Nodes, facts: Mapping[str, Fact]) -> dict[str, _Range]:
    """The least and the greatest value of each tensor that is made of chances and constants."""
    ranges: dict[str, _Range] = {}
    _follow(nodes, dict(facts), ranges)
    return {name: ends for name, ends in ranges.items() if np.isfinite(ends).all()}


def chances(ranges: Mapping[str, _Range]) -> set[str]:
    """Their range is all of 0 to 1: a sigmoid that is scaled to another range gives a bounded regression."""
    return {name for name, (low, high) in ranges.items() if -1e-6 <= low < 0.01 and 0.99 < high <= 1 + 1e-6}


def _follow(nodes: flow.Nodes, facts: dict[str, Fact], ranges: dict[str, _Range]) -> None:
    def known(name: str) -> _Range | None:
        value = facts.get(name, UNKNOWN).value
        return ranges.get(name) if value is None or not value.size else (float(value.min()), float(value.max()))

    for node in nodes:
        if flow.is_standard(node, "If"):
            ends = []
            for _, branch in subgraphs(node.attribute):
                inner = dict(ranges)
                _follow(branch.node, facts | {each.name: Fact.of_tensor(each) for each in branch.initializer}, inner)
                ends.append([inner.get(value.name) for value in branch.output])
            ranges |= {name: _hull(each) for name, *each in zip(node.output, *ends, strict=False) if all(each)}
        elif flow.is_standard(node, "Constant") and (tensor := attribute(node, "value")) is not None:
            facts[node.output[0]] = Fact.of_tensor(tensor)
        elif node.op_type in (*SIGMOIDS, *SOFTMAXES, "Exp"):
            ranges[node.output[0]] = (0, math.inf if node.op_type == "Exp" else 1)
        elif not ranges.keys().isdisjoint(node.input) and (found := _through(node, list(map(known, node.input)))):
            ranges |= dict.fromkeys(node.output[: None if node.op_type == "Split" else 1], found)


@np.errstate(all="ignore")
def _through(node: NodeProto, inputs: list[_Range | None]) -> _Range | None:
    if flow.is_standard(node, *_WITHIN_FIRST):
        return inputs[0]
    if None in inputs:
        return None
    if flow.is_standard(node, *_WITHIN_ALL):
        return _hull(inputs)
    given = np.array(inputs)
    if flow.is_standard(node, "Add", "Sum"):
        return _hull([given.sum(axis=0)])
    if flow.is_standard(node, "Sub"):
        return _hull([given[0] - given[1][::-1]])
    if flow.is_standard(node, "Div", "Reciprocal") and given[-1][0] > 0:
        return _hull(np.outer(given[0] if len(given) > 1 else 1, 1 / given[-1]))
    return _hull(np.outer(*given)) if flow.is_standard(node, "Mul") else None


def _hull(ranges: Iterable[object]) -> _Range:
    ends = np.array(list(ranges), np.float64)
    return float(ends.min()), float(ends.max())
