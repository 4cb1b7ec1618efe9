"""Output shapes of the operators that the onnx package does not know: ours, and onnxruntime's usual fusions."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto

from onnxdrop import schema
from onnxdrop.graph.facts import UNKNOWN, Fact, attribute

MICROSOFT = "com.microsoft"
_SHAPE_KEEPING = {
    *((schema.DOMAIN, name) for name in (schema.DROPOUT, schema.DROPOUT_GRAD, schema.DROPOUT_APPLY)),
    *((MICROSOFT, name) for name in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "QLinearSigmoid", "QLinearSoftmax")),
    ("", "SimplifiedLayerNormalization"),
}
_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


def infer_foreign(node: NodeProto, given: Sequence[Fact | None]) -> list[Fact] | None:
    """Facts of the first outputs, or None for any other operator. It may raise where the inputs do not fit."""
    inputs = [fact or UNKNOWN for fact in given]
    kind = node.domain, node.op_type
    if kind == (schema.DOMAIN, schema.SEED):
        return [Fact(TensorProto.INT64, ())]
    if not inputs or (shape := inputs[0].shape) is None:
        return None
    like = Fact(inputs[0].dtype, shape)

    def with_last(size: int | None, dtype: int = like.dtype) -> list[Fact]:
        return [Fact(dtype, (*shape[:-1], size))]

    def size_of(index: int, axis: int) -> int:
        return (inputs[index].sizes or ())[axis]

    if kind in _SHAPE_KEEPING:
        return [like]
    if kind == (schema.SPARSE_DOMAIN, "WindowSparse"):
        return with_last(attribute(node, "output_window"))
    if node.domain != MICROSOFT:
        return None
    if node.op_type in _SKIP_NORMS:
        return [like, UNKNOWN, UNKNOWN, like]
    if node.op_type == "MatMulNBits":
        return with_last(attribute(node, "N"))
    if node.op_type in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat") and len(inputs[1].shape or ()) == 2:
        return with_last(size_of(1, 1), TensorProto.FLOAT)
    if node.op_type == "Attention":
        return with_last(attribute(node, "qkv_hidden_sizes", [size_of(1, 1) // 3])[-1])
    if node.op_type == "EmbedLayerNormalization":
        return [Fact(inputs[2].dtype, (*shape, size_of(2, 1))), Fact(TensorProto.INT32, shape[:1])]
    if node.op_type in ("QLinearAdd", "QLinearMul") and inputs[0].sizes is not None and inputs[3].sizes is not None:
        return [Fact(like.dtype, np.broadcast_shapes(inputs[0].sizes, inputs[3].sizes))]
    return None
