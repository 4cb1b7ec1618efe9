"""Large products with constant weights, in 8 bits: QuantizeRows, then MatMulInteger and Rescale, or MultiplyLevels.

A MatMul or Gemm is changed if its second factor is a finite float32 matrix that is large enough, and not spared.
Nothing else counts, so a part of a model is changed as the whole would be, and gives the same bits.
"""

from collections.abc import Collection
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, helper

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.facts import attribute
from onnxdrop.graph.protos import standard_opset
from onnxdrop.graph.view import View
from onnxdrop.passes.portable.opset import raise_opset
from onnxdrop.passes.precision.conv import convolution_pass
from onnxdrop.passes.precision.rewrite import Rewrite, Weight, Weights, count_readers
from onnxdrop.passes.precision.weights import quantize_weights
from onnxdrop.reference.int8 import ZERO_LEVEL, Floats, as_panels

# With fewer rows or columns, rounding and rescaling cost what the product saves.
LEAST_SIDE: Final = 64
# With more rows, a sum might not fit 32 bits.
_MOST_DEPTH: Final = 1 << 17
# The first with MatMulInteger.
_LEAST_OPSET: Final = 10


def to_int8(rewrite: Rewrite, portable: bool, spared: Collection[str]) -> int:
    products = _Products(rewrite, spared, own=not portable and _own_product_is_faster())
    convolutions = convolution_pass(rewrite, portable, spared)
    rewrite.infer_shapes()
    rewrite.each_graph(*[convolutions.convert] if convolutions else [], products.convert)
    if products.count and standard_opset(rewrite.proto) < _LEAST_OPSET:
        raise_opset(View(rewrite.proto), _LEAST_OPSET)
    return products.count + (convolutions.count if convolutions else 0)


@cache
def _own_product_is_faster() -> bool:
    """Whether this processor has AVX2 and nothing better. With VNNI or AVX-512, the runtime's product should win."""
    try:
        flags = set(Path("/proc/cpuinfo").read_text(errors="replace").split())
    except OSError:
        return False
    return "avx2" in flags and flags.isdisjoint({"avx_vnni", "avx512bw"})


class _Products:
    def __init__(self, rewrite: Rewrite, spared: Collection[str], own: bool) -> None:
        self.count = 0
        self._rewrite, self._spared, self._own = rewrite, spared, own
        self._stored: dict[object, tuple[list[str], Floats] | None] = {}

    def convert(self, graph: GraphProto, nodes: list[NodeProto], weights: Weights) -> list[NodeProto]:
        uses = count_readers(graph, nodes)
        adders = {name: node for node in nodes if flow.is_standard(node, "Add") for name in node.input}
        written: list[NodeProto] = []
        rows: dict[tuple[str, bool], list[str]] = {}
        absorbed: set[str] = set()

        def op(op_type: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any) -> str:
            outputs = outputs or [self._rewrite.name(op_type)]
            written.append(helper.make_node(op_type, inputs, outputs, **attributes))
            return outputs[0]

        for node in nodes:
            if not (stored := self._factor(node, weights)):
                written += [node] if absorbed.isdisjoint(node.output) else []
                continue
            (factor, steps), (result,) = stored, node.output
            if (source := (node.input[0], bool(attribute(node, "transA")))) not in rows:
                x = op("Transpose", source[0], perm=[1, 0]) if source[1] else source[0]
                rows[source] = [self._rewrite.name("rows"), self._rewrite.name("row_steps")]
                op(schema.QUANTIZE_ROWS, x, outputs=rows[source], domain=schema.MC_DOMAIN)
            levels, row_steps = rows[source]

            beta = np.float32(attribute(node, "beta", 1))
            addend = "".join(node.input[2:]) if beta else ""
            bias = self._bias(weights.get(addend), len(steps), rank=2)
            if bias is not None:
                bias, addend = bias * beta, ""
            elif not addend and uses[result] == 1 and (adder := adders.get(result)):
                other = adder.input[adder.input[0] == result]
                if (bias := self._bias(weights.get(other), len(steps), rank=1)) is not None:
                    absorbed.add(result := adder.output[0])

            scale = self._rewrite.store("column_steps", steps * np.float32(attribute(node, "alpha", 1)))
            shift = self._rewrite.store("bias", np.zeros(len(steps), np.float32) if bias is None else bias)
            ends = None if addend else [result]
            if self._own:
                last, given = schema.MULTIPLY_LEVELS, [levels, *factor]
            else:
                last, given = schema.RESCALE, [op("MatMulInteger", levels, *factor, self._zero_level)]
            y = op(last, *given, row_steps, scale, shift, outputs=ends, domain=schema.MC_DOMAIN)
            if addend:
                addend = addend if beta == 1 else op("Mul", addend, self._rewrite.store("beta", np.asarray(beta)))
                op("Add", y, addend, outputs=[result])
            self.count += 1
        return written

    @cached_property
    def _zero_level(self) -> str:
        return self._rewrite.store("zero_level", np.array(ZERO_LEVEL, np.uint8))

    def _factor(self, node: NodeProto, weights: Weights) -> tuple[list[str], Floats] | None:
        """The names of a product's weights in 8 bits, and their steps. None if the node stays as it is."""
        weight = weights.get(node.input[1]) if flow.is_standard(node, "MatMul", "Gemm") else None
        if not weight or len(weight.shape) != 2 or min(weight.shape) < LEAST_SIDE or node.input[1] in self._spared:
            return None
        weight = weight.transposed() if attribute(node, "transB") else weight
        if weight.key not in self._stored:
            found = quantize_weights(self._rewrite.values(weight)) if weight.shape[0] <= _MOST_DEPTH else None
            self._stored[weight.key] = found and (self._store(weight.tensor.name, found[0]), found[1])
        return self._stored[weight.key]

    def _store(self, name: str, levels: NDArray[np.int8]) -> list[str]:
        forms = [as_panels(levels), levels.sum(axis=0, dtype=np.int32)] if self._own else [levels]
        return [self._rewrite.store(name, form) for form in forms]

    def _bias(self, weight: Weight | None, columns: int, rank: int) -> Floats | None:
        """A constant as a value for each column, if it is that, and cannot raise a result's rank above `rank`."""
        if not weight or len(weight.shape) > rank or weight.shape not in ((), (1,), (columns,), (1, columns)):
            return None
        return np.broadcast_to(self._rewrite.values(weight).ravel(), columns)
