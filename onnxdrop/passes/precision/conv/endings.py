"""The nodes that do the same to every pixel of a channel, as steps that a layer can take in."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onnxdrop.graph import flow
from onnxdrop.graph.facts import attribute
from onnxdrop.passes.precision.conv.layer import Affine, Curve, Map
from onnxdrop.passes.precision.rewrite import Rewrite, Weights
from onnxdrop.reference.conv import Activation
from onnxdrop.reference.int8 import Floats


class Ending(NamedTuple):
    """`steps` do the work of `nodes`, which read their input `reads` times."""

    steps: list[Affine | Curve]
    nodes: list[NodeProto]
    reads: int = 1


class Endings:
    def __init__(self, rewrite: Rewrite, nodes: flow.Nodes, weights: Weights, uses: Counter[str]) -> None:
        self._rewrite, self._weights = rewrite, weights
        self._sole_readers = {name: node for node in nodes for name in node.input if uses[name] == 1}

    def at(self, node: NodeProto, name: str, x: Map) -> Ending | None:
        """What starts with this node, which reads the map `x` by its old name."""
        if gate := self._gate(node, name, x):
            return gate
        steps = self._steps(node, name, x)
        return Ending(steps, [node]) if steps else None

    def _gate(self, node: NodeProto, name: str, x: Map) -> Ending | None:
        """x times a function of x. Exporters spell swish and hard swish in this way."""
        chain, steps, read = [node], [], name
        while found := self._steps(chain[-1], read, x) or _swish_if_sigmoid(chain[-1]):
            steps += found
            read = chain[-1].output[0]
            if (reader := self._sole_readers.get(read)) is None:
                return None
            chain.append(reader)
        if not steps or not flow.is_standard(chain[-1], "Mul") or set(chain[-1].input) != {name, read}:
            return None
        match steps:
            case [Curve(Activation.SWISH)]:
                return Ending(steps, chain, 2)
            case [Affine(slope, offset), Curve(Activation.CLIP, low, high), *rest] if all(map(_only_scales, rest)):
                return Ending([Curve(Activation.GATE, low, high, slope, offset), *rest], chain, 2)
        return None

    def _steps(self, node: NodeProto, name: str, x: Map) -> list[Affine | Curve]:
        if not flow.is_standard(node, node.op_type) or len(node.output) != 1 or list(node.input).count(name) != 1:
            return []
        if node.op_type in ("Add", "Sub", "Mul", "Div"):
            return self._arithmetic(node, name, x)
        if node.input[0] != name:
            return []
        match node.op_type:
            case "Relu":
                return [Curve(Activation.CLIP, low=0)]
            case "LeakyRelu":
                return [Curve(Activation.LEAKY, slope=attribute(node, "alpha", 0.01))]
            case "PRelu" if (slope := self._by_channel(node.input[1], x)) is not None:
                return [Curve(Activation.LEAKY, slope=slope)]
            case "HardSigmoid":
                line = Affine(attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5))
                return [line, Curve(Activation.CLIP, 0, 1)]
            case "HardSwish":
                return [Curve(Activation.GATE, 0, 1, 1 / 6, 0.5)]
            case "Clip":
                return self._clip(node, x)
            case "BatchNormalization":
                return self._norm(node, x)
        return []

    def _arithmetic(self, node: NodeProto, name: str, x: Map) -> list[Affine | Curve]:
        is_first = node.input[0] == name
        if (other := self._by_channel(node.input[is_first], x)) is None or not np.isfinite(other).all():
            return []
        match node.op_type:
            case "Add":
                return [Affine(shift=other)]
            case "Sub":
                return [Affine(shift=-other) if is_first else Affine(-1, other)]
            case "Mul":
                return [Affine(other)]
        return [Affine(1 / other)] if is_first and (np.abs(other) > 1e-30).all() else []

    def _clip(self, node: NodeProto, x: Map) -> list[Affine | Curve]:
        limits = [attribute(node, "min", -np.inf), attribute(node, "max", np.inf)]
        for place, name in enumerate(node.input[1:]):
            limits[place] = self._by_channel(name, x) if name else limits[place]
        return [] if any(each is None for each in limits) else [Curve(Activation.CLIP, *limits)]

    def _norm(self, node: NodeProto, x: Map) -> list[Affine | Curve]:
        given = [weight for name in node.input[1:] if (weight := self._weights.get(name))]
        if attribute(node, "training_mode") or [weight.shape for weight in given] != [(x.channels,)] * 4:
            return []
        scale, shift, mean, variance = map(self._rewrite.values, given)
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
            return [Affine(factor, shift - mean * factor)]

    def _by_channel(self, name: str, x: Map) -> Floats | None:
        """A constant that holds one value, or one for each of x's channels."""
        weight = self._weights.get(name)
        if not weight or len(weight.shape) > x.rank:
            return None
        channels = (1,) * (x.rank - len(weight.shape)) + weight.shape
        return self._rewrite.values(weight).ravel() if weight.size == channels[1] in (1, x.channels) else None


def _swish_if_sigmoid(node: NodeProto) -> list[Affine | Curve]:
    return [Curve(Activation.SWISH)] if flow.is_standard(node, "Sigmoid") else []


def _only_scales(step: Affine | Curve) -> bool:
    return isinstance(step, Affine) and not np.any(step.shift)
