"""The arithmetic of `ConvolveLevels` in standard operators. It is no faster than float32, but runs anywhere."""

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from onnxdrop.graph import flow
from onnxdrop.passes.precision.conv.kernels import Kernel, Rounds, after_dropout
from onnxdrop.passes.precision.rewrite import Rewrite, Weights
from onnxdrop.reference.conv import TOP_LEVEL
from onnxdrop.reference.int8 import LEAST_REACH


class RoundedConvolutions:
    """It rounds the convolutions that `FusedLayers` would, and counts them."""

    def __init__(self, rewrite: Rewrite, rounds: Rounds) -> None:
        self.count = 0
        self._rewrite, self._rounds = rewrite, rounds

    def convert(self, graph: GraphProto, nodes: list[NodeProto], weights: Weights) -> list[NodeProto]:
        tape, sampled = self._rewrite.tape, after_dropout(nodes)
        tape.nodes = []
        for node in nodes:
            kernel = None if sampled.isdisjoint(node.input[:1]) else Kernel.of(node, weights, self._rewrite)
            if kernel and self._rounds(node, kernel):
                self._write(node, kernel)
                self.count += 1
            else:
                tape.nodes.append(node)
        return tape.nodes

    def _write(self, node: NodeProto, kernel: Kernel) -> None:
        tape, store, pixel = self._rewrite.tape, self._rewrite.store, [1] * (kernel.values.ndim - 3)
        op, (levels, steps, input_scales) = tape.op, kernel.rounded()
        zero, top, least = (tape.constant(each, np.float32) for each in (0, TOP_LEVEL, LEAST_REACH))

        def by_sample(op_type: str, values: str) -> str:
            return tape.reduce(op_type, values, range(1, len(pixel) + 2), keep=True)

        scales = store("input_scales", input_scales.reshape(-1, *pixel))
        scaled = op("Mul", node.input[0], scales)
        low, high = op("Min", by_sample("ReduceMin", scaled), zero), op("Max", by_sample("ReduceMax", scaled), zero)
        reach = op("Max", op("Sub", high, low), least)
        factor = op("Div", top, reach)
        # Levels are counted from the one that stands for 0, which is then what the padding holds.
        lowest = op("Round", op("Mul", low, factor))
        rounded = op("Round", op("Mul", node.input[0], op("Mul", scales, factor)))
        rounded = op("Min", op("Max", rounded, lowest), op("Add", lowest, top))
        # Zero for a finite sample, and NaN for another. A maximum may skip a NaN.
        step = op("Add", op("Div", reach, top), by_sample("ReduceSum", op("Mul", scaled, zero)))

        levels = levels.swapaxes(1, 2) if node.op_type == "ConvTranspose" else levels
        whole = op("Cast", store("levels", levels.reshape(-1, *levels.shape[2:])), to=TensorProto.FLOAT)
        tape.nodes.append(flow.rewired(node, {0: rounded, 1: whole}, [sums := tape.name("sums")]))
        del tape.nodes[-1].input[2:]
        values = op("Mul", sums, op("Mul", store("steps", steps.reshape(-1, *pixel)), step))
        op("Add", values, store("bias", kernel.bias.reshape(-1, *pixel)), output=node.output[0])
