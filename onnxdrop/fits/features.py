"""Finding the tensors behind an output that a calibration reads: the last features, and the logits."""

import math
from collections import deque
from typing import Final, NamedTuple

from onnx import ModelProto, NodeProto

from onnxdrop import model_io
from onnxdrop.graph import flow
from onnxdrop.graph.facts import UNKNOWN
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.passes.sites import operators
from onnxdrop.passes.strip import strip

MOST_FEATURES: Final = 1 << 14
_LAYERS: Final = frozenset({*operators.PRODUCTS, *operators.DENSE, *operators.CONVOLUTIONS})
_LAST_LAYERS: Final = _LAYERS | {
    *("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor"),
    *("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
}
_ACTIVATIONS: Final = frozenset({*operators.ACTIVATIONS, *operators.SOFTMAXES, "Erf"})


class Inner(NamedTuple):
    """The input of the last layer or estimator, or else of the model; and the input of a final softmax or sigmoid."""

    features: str | None
    logits: str | None


class Features(NamedTuple):
    """The tensors in which novelty is measured, and whether the first lies behind a hidden layer."""

    tensor: str
    is_hidden: bool
    logits: str | None

    @property
    def taps(self) -> tuple[str, ...]:
        return (self.tensor, self.logits) if self.logits else (self.tensor,)


def find_inner(model: model_io.Model, output: str) -> Inner:
    """The model is read without its dropout, so these are tensors from before any."""
    proto = strip(model, force=True).loaded.proto
    nodes = flow.in_order(proto.graph.node)
    producer = {name: node for node in nodes for name in node.output}
    inputs = list(example_shapes(proto))
    live = flow.downstream(nodes, inputs, flow.is_measure)

    def fed(node: NodeProto) -> list[str]:
        return [name for name in flow.reads(node) if name in live]

    def origins(name: str) -> list[str]:
        """The tensor, and those that it is a copy of, in any type or shape."""
        node = producer.get(name)
        return [name, *origins(node.input[0])] if node and node.op_type in {*operators.CARRIERS, "ZipMap"} else [name]

    waiting, seen, candidates = deque([output]), {output}, list[str]()
    while waiting and not candidates:
        if node := producer.get(waiting.popleft()):
            candidates = origins(fed(node)[0]) if node.op_type in _LAST_LAYERS and fed(node) else []
            waiting += [name for name in fed(node) if name not in seen]
            seen.update(fed(node))
    last = producer.get(origins(output)[-1])
    ending = last and flow.is_standard(last, "Softmax", "LogSoftmax", "Sigmoid")
    return Inner(_first_usable(proto, [*candidates, *inputs]), last.input[0] if last and ending else None)


def is_hidden(model: model_io.Model, tensor: str) -> bool:
    """Whether a layer and its activation lie before every part of this tensor. If not, it shows the input."""
    nodes = flow.needed(flow.in_order(model.proto.graph.node), [tensor])
    after_layers = flow.downstream(nodes, [name for node in nodes if node.op_type in _LAYERS for name in node.output])

    def hides(node: NodeProto) -> bool:
        is_activated = node.op_type in _ACTIVATIONS and not after_layers.isdisjoint(node.input)
        return is_activated or node.op_type in operators.RECURRENT

    return tensor not in flow.showing(nodes, example_shapes(model.proto), hides)


def unseen_inputs(model: model_io.Model, output: str, taps: tuple[str, ...]) -> list[str]:
    """The inputs on which the output depends, and none of these tensors does."""
    nodes = flow.in_order(model.proto.graph.node)
    reach = {name: flow.downstream(nodes, [name], flow.is_measure) for name in example_shapes(model.proto)}
    return [name for name, reached in reach.items() if output in reached and reached.isdisjoint(taps)]


def _first_usable(proto: ModelProto, names: list[str]) -> str | None:
    """A tensor of floats, with a number of values in a row that is bounded and does not follow the input's size."""
    tracer = Tracer(proto)
    traces = [tracer.run(example_shapes(proto, extra)) for extra in (0, 32)]
    for name in names:
        one, other = (facts.get(name, UNKNOWN) for facts in traces)
        size = math.prod(each for each in one.shape or () if isinstance(each, int))
        if one.dtype in operators.FLOATS and one.shape == other.shape and size <= MOST_FEATURES:
            return name
    return None
