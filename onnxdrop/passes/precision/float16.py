"""Products in half precision, with the cheap and bounded work between them.

A product with large float32 weights starts a run of half precision. The run goes on through the operators listed here
while all of their float inputs are in it, or are constants that half precision can hold. Every other operator ends
it, and so normalisations, softmax, reductions, powers, a residual sum with a float32 stream, and the sum with an
attention mask stay in float32. A tensor in half precision has a new name, and the old one always means float32.
"""

from collections import defaultdict
from typing import Final

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.facts import attribute
from onnxdrop.passes.precision.rewrite import Rewrite, Weight, Weights, count_readers

# A product with fewer weights gains nothing, and is often the head, whose rounding would go straight into the result.
LEAST_WEIGHTS: Final = 4096
_LIMITS: Final = np.finfo(np.float16)

_PRODUCTS: Final = ("MatMul", "Gemm", "Conv", "ConvTranspose")
# Their first input is the only float one, and they hand on its values, or some of them.
_MOVES: Final = (
    *("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Split"),
    *("Gather", "DepthToSpace", "SpaceToDepth", "Relu", "MaxPool"),
)
_ON_FIRST: Final = (
    *_MOVES,
    *("LeakyRelu", "Elu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu", "Neg", "Abs", "Resize"),
)
_ON_ALL: Final = (*_PRODUCTS, "Add", "Sub", "Mul", "Div", "Sum", "Min", "Max", "Clip", "PRelu", "Concat")


def to_float16(rewrite: Rewrite) -> int:
    halves = _Halves(rewrite)
    rewrite.each_graph(halves.convert)
    return halves.products


def _is_dropout(node: NodeProto) -> bool:
    return node.domain == schema.DOMAIN and node.op_type == schema.DROPOUT


def _floats(node: NodeProto) -> dict[int, str]:
    """The inputs that share the output's type, by position. There are none if the node must stay as it is."""
    if _is_dropout(node) or flow.is_standard(node, *_ON_FIRST):
        return {0: node.input[0]}
    if flow.is_standard(node, *_ON_ALL, "Where"):
        return {index: name for index, name in enumerate(node.input) if name and (index or node.op_type != "Where")}
    return {}


def _results(node: NodeProto) -> list[str]:
    return list(node.output if node.op_type == "Split" else node.output[:1])


class _Halves:
    def __init__(self, rewrite: Rewrite) -> None:
        self.products = 0
        self._rewrite = rewrite
        self._fitting: dict[int, bool] = {}
        self._stored: dict[object, str] = {}

    def convert(self, graph: GraphProto, nodes: list[NodeProto], weights: Weights) -> list[NodeProto]:
        nodes, weights = self._fold_batch_norms(graph, nodes, weights)
        chosen = self._choose(graph, nodes, weights)
        # What is read in float32. A tensor's shape can be taken from either form.
        wide = {value.name for value in graph.output}
        for index, node in enumerate(nodes):
            if index not in chosen and not flow.is_measure(node):
                wide.update(flow.reads(node))
            elif index in chosen:
                wide.update(name for place, name in enumerate(node.input) if place not in _floats(node))
        half: dict[str, str] = {}
        written = []

        def narrowed(name: str) -> str:
            if weight := weights.get(name):
                return self._store(weight)
            if name not in half:
                half[name] = self._rewrite.name(name)
                written.append(helper.make_node("Cast", [name], [half[name]], to=TensorProto.FLOAT16))
            return half[name]

        for index, node in enumerate(nodes):
            if index not in chosen:
                measures = flow.is_measure(node) and node.input[0] in half
                written.append(flow.rewired(node, {0: half[node.input[0]]}) if measures else node)
                continue
            inputs = {place: narrowed(name) for place, name in _floats(node).items()}
            made = {name: self._rewrite.name(name) for name in _results(node)}
            written.append(flow.rewired(node, inputs, [made.get(name, name) for name in node.output]))
            written += [helper.make_node("Cast", [made[n]], [n], to=TensorProto.FLOAT) for n in made if n in wide]
            half |= made
            self.products += node.op_type in _PRODUCTS
        _declare(graph, half, [node for node in written if _is_dropout(node)])
        return written

    def _fold_batch_norms(
        self, graph: GraphProto, nodes: list[NodeProto], weights: Weights
    ) -> tuple[list[NodeProto], Weights]:
        """Merge fixed statistics into the convolution before them. A runtime does that too, but not across a Cast."""
        uses, known = count_readers(graph, nodes), dict(weights)
        norms = {node.input[0]: node for node in nodes if flow.is_standard(node, "BatchNormalization")}
        written, absorbed = [], set()
        for node in nodes:
            alone = flow.is_standard(node, "Conv") and uses[node.output[0]] == 1
            if alone and (norm := norms.get(node.output[0])) and (folded := self._folded(node, norm, weights)):
                names = [self._rewrite.name("folded") for _ in folded]
                known.update(zip(names, folded, strict=True))
                written.append(flow.rewired(node, {}, norm.output))
                written[-1].input[1:] = names
                absorbed.add(norm.output[0])
            elif absorbed.isdisjoint(node.output):
                written.append(node)
        return written, known

    def _folded(self, conv: NodeProto, norm: NodeProto, weights: Weights) -> list[Weight] | None:
        """The kernel and the bias of one convolution that does the work of both, if it can run in half precision."""
        names = [name for name in (conv.input[1], *norm.input[1:], *conv.input[2:]) if name]
        given = [weight for name in names if (weight := weights.get(name))]
        live = len(norm.output) > 1 or attribute(norm, "training_mode")
        if live or weights.get(conv.input[0]) or len(given) < len(names) or given[0].size < LEAST_WEIGHTS:
            return None
        if any(weight.shape != given[0].shape[:1] for weight in given[1:]):
            return None
        kernel, scale, shift, mean, variance, *bias = map(self._rewrite.values, given)
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + np.float32(attribute(norm, "epsilon", 1e-5)))
            values = kernel * factor.reshape(-1, *[1] * (kernel.ndim - 1)), (sum(bias) - mean) * factor + shift
        folded = [self._rewrite.derived(given[0].tensor.name, each) for each in values]
        return folded if all(map(self._fits, folded)) else None

    def _choose(self, graph: GraphProto, nodes: list[NodeProto], weights: Weights) -> set[int]:
        """The positions of the nodes that run in half precision."""
        chosen: set[int] = set()
        half: set[str] = set()
        # A residual sum may take a float32 tensor that a convolution has taken already.
        rounded: set[str] = set()
        for index, node in enumerate(nodes):
            if self._joins(node, weights, half, rounded):
                chosen.add(index)
                rounded.update(node.input[:1] if node.op_type == "Conv" else ())
                half.update(_results(node))
        # Where a value is rounded anyway, that may as well happen before it is moved or dropped.
        readers: dict[str, set[int]] = defaultdict(set)
        for index, node in enumerate(nodes):
            for name in () if flow.is_measure(node) else flow.reads(node):
                readers[name].add(index if name in _floats(node).values() else -1)
        for value in graph.output:
            readers[value.name].add(-1)
        for index, node in reversed(list(enumerate(nodes))):
            keeps_size = _is_dropout(node) or flow.is_standard(node, "Identity", "Reshape", "Transpose", "Relu")
            if keeps_size and not weights.get(node.input[0]) and set() < readers[node.output[0]] <= chosen:
                chosen.add(index)
        return chosen

    def _joins(self, node: NodeProto, weights: Weights, half: set[str], rounded: set[str]) -> bool:
        inputs = list(_floats(node).values())
        constants = [weight for name in inputs if (weight := weights.get(name))]
        computed = [name for name in inputs if not weights.get(name)]
        if not computed:
            return False
        if node.op_type in _PRODUCTS:
            factors = [weight for name in inputs[:2] if (weight := weights.get(name))]
            joins = factors[0].size >= LEAST_WEIGHTS if factors else not half.isdisjoint(inputs[:2])
        elif node.op_type == "Mul" and inputs[0] == inputs[1]:
            # A square overflows from 256, and is the start of a normalisation.
            joins = False
        elif node.op_type == "Add":
            joins = not half.isdisjoint(computed) and all(name in half or name in rounded for name in computed)
        else:
            joins = half.issuperset(computed) and not (node.op_type == "Div" and inputs[1] in computed)
        return joins and all(map(self._fits, constants))

    def _fits(self, weight: Weight) -> bool:
        """Whether its largest value neither overflows nor, like an epsilon, loses its digits."""
        if weight.number not in self._fitting:
            values = self._rewrite.values(weight)
            largest = max(values.max(initial=0), -values.min(initial=0))
            self._fitting[weight.number] = bool(largest == 0 or _LIMITS.smallest_normal <= largest <= _LIMITS.max)
        return self._fitting[weight.number]

    def _store(self, weight: Weight) -> str:
        if weight.key not in self._stored:
            values = self._rewrite.values(weight).astype(np.float16)
            self._stored[weight.key] = self._rewrite.store(weight.tensor.name or "constant", values)
        return self._stored[weight.key]


def _declare(graph: GraphProto, half: dict[str, str], dropouts: list[NodeProto]) -> None:
    """Carry the dropouts' `value_info` over to the new names."""
    wanted = {name for node in dropouts for name in (node.input[0], node.output[0])}
    for value in {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}.values():
        if half.get(value.name) in wanted:
            note = graph.value_info.add(name=half[value.name], type=value.type)
            note.type.tensor_type.elem_type = TensorProto.FLOAT16
