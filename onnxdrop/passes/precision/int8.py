"""Large products with constant weights, in 8 bits."""

import os
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper

from onnxdrop.graph import flow
from onnxdrop.graph.facts import attribute
from onnxdrop.graph.view import View, standard_opset
from onnxdrop.passes.portable.opset import raise_opset
from onnxdrop.passes.precision.rewrite import Rewrite, Weights

LEAST_SIDE: Final = 64


def to_int8(rewrite: Rewrite) -> int:
    if standard_opset(rewrite.proto) < 11:
        raise_opset(View(rewrite.proto), 11)
    changed = 0
    stored: dict[object, tuple[str, str]] = {}
    stages = int(os.environ.get("ONNXDROP_STAGES", 4))

    def convert(graph: GraphProto, nodes: list[NodeProto], weights: Weights) -> list[NodeProto]:
        nonlocal changed
        written: list[NodeProto] = []
        rows: dict[str, tuple[str, str]] = {}

        def op(kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
            written.append(helper.make_node(kind, inputs, [output or rewrite.name(kind)], **attributes))
            return written[-1].output[0]

        def constant(value: Any, dtype: Any = np.float32) -> str:
            return rewrite.store("constant", np.asarray(value, dtype))

        def reduce(kind: str, x: str) -> str:
            if standard_opset(rewrite.proto) >= (13 if kind == "ReduceSum" else 18):
                return op(kind, x, constant([-1], np.int64))
            return op(kind, x, axes=[-1])

        for node in nodes:
            weight = weights.get(node.input[1]) if flow.is_standard(node, "MatMul", "Gemm") else None
            if not weight or len(weight.shape) != 2 or min(weight.shape) < LEAST_SIDE:
                written.append(node)
                continue
            weight = weight.transposed() if attribute(node, "transB") else weight
            depth = weight.shape[0]
            widths = [depth >> stage for stage in range(1, stages + 1) if depth % (1 << stage) == 0]
            if weight.key not in stored:
                levels, steps = _quantize(rewrite.values(weight), widths)
                stored[weight.key] = rewrite.store("levels", levels), rewrite.store("steps", steps)
            x = op("Transpose", node.input[0]) if attribute(node, "transA") else node.input[0]
            if x not in rows:
                mixed = x
                for width in widths:
                    mixed = op("MatMul", constant([[1, 1], [1, -1]]), op("Reshape", mixed, constant([-1, 2, width], np.int64)))
                mixed = op("Reshape", mixed, op("Shape", x))
                step = op("Div", op("Max", reduce("ReduceMax", op("Abs", mixed)), constant(1e-30)), constant(127))
                q = op("QuantizeLinear", op("Div", mixed, step), constant(1), constant(128, np.uint8))
                rows[x] = q, op("Add", step, reduce("ReduceSum", op("Sub", mixed, mixed)))
            sums = op("MatMulInteger", rows[x][0], stored[weight.key][0], constant(128, np.uint8))
            y = op("Mul", op("Mul", op("Cast", sums, to=TensorProto.FLOAT), stored[weight.key][1]), rows[x][1])
            if (alpha := attribute(node, "alpha", 1.0)) != 1:
                y = op("Mul", y, constant(alpha))
            if len(node.input) > 2 and node.input[2]:
                op("Add", y, op("Mul", node.input[2], constant(attribute(node, "beta", 1.0))))
            written[-1].output[0] = node.output[0]
            changed += 1
        return written

    rewrite.each_graph(convert)
    return changed


def _quantize(values: NDArray[Any], widths: list[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    columns = values.shape[1]
    for width in widths:
        pairs = values.reshape(-1, 2, width * columns)
        values = (np.array([[0.5, 0.5], [0.5, -0.5]], np.float32) @ pairs).reshape(-1, columns)
    pairs = values[: len(values) // 2 * 2]
    reach = np.maximum(np.abs(values).max(axis=0), np.abs(pairs[::2] + pairs[1::2]).max(axis=0))
    steps = np.maximum(reach, 1e-30) / np.float32(127)
    return np.rint(values / steps).astype(np.int8), steps
