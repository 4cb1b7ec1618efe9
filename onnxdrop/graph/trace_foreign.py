"""Output shapes of the operators that the onnx package does not know: ours, scikit-learn's and onnxruntime's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnxdrop import schema
from onnxdrop.graph.facts import UNKNOWN, Fact, attribute

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
_SHAPE_KEEPING = {
    *((schema.DOMAIN, name) for name in (schema.DROPOUT, schema.DROPOUT_GRAD, schema.DROPOUT_APPLY)),
    *((MICROSOFT, name) for name in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "QLinearSoftmax")),
    *((ML, name) for name in ("Binarizer", "Imputer")),
    ("", "SimplifiedLayerNormalization"),
}
_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")

# The standard operator that reads and writes the same places, and where its inputs are among the other's.
_TWINS = {
    "FusedConv": ("Conv", slice(3)),
    "FusedGemm": ("Gemm", slice(3)),
    "QGemm": ("Gemm", slice(0, 7, 3)),
    "QLinearAveragePool": ("AveragePool", slice(1)),
    "QLinearConcat": ("Concat", slice(2, None, 3)),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", slice(1)),
    "QLinearLeakyRelu": ("Identity", slice(1)),
    "QLinearSigmoid": ("Identity", slice(1)),
}
_TWIN_ATTRIBUTES = (
    "auto_pad",
    "axis",
    "ceil_mode",
    "dilations",
    "group",
    "kernel_shape",
    "pads",
    "strides",
    "transA",
    "transB",
)


class Twin(NamedTuple):
    node: NodeProto
    places: Sequence[int]


def standard_twin(node: NodeProto) -> Twin | None:
    """A standard node that stands for a fused or quantised one in all but its values and types."""
    if node.domain != MICROSOFT or node.op_type not in _TWINS or attribute(node, "channels_last"):
        return None
    op_type, chosen = _TWINS[node.op_type]
    places = range(len(node.input))[chosen]
    twin = helper.make_node(op_type, node.input[chosen], node.output)
    twin.attribute.extend(each for each in node.attribute if each.name in _TWIN_ATTRIBUTES)
    return Twin(twin, places)


def twin_dtype(node: NodeProto, given: Sequence[Fact | None], twin: Twin) -> int:
    """QGemm gives floats unless it has a zero point for its output. The others keep their input's type."""
    if node.op_type == "QGemm":
        return next((fact.dtype for fact in given[8:] if fact), TensorProto.FLOAT)
    return (given[twin.places[0]] or UNKNOWN).dtype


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
    if kind in ((ML, "Normalizer"), (ML, "Scaler")):
        return [Fact(TensorProto.FLOAT, shape)]
    if kind == (ML, "OneHotEncoder"):
        return [
            Fact(TensorProto.FLOAT, (*shape, len(attribute(node, "cats_strings") or attribute(node, "cats_int64s"))))
        ]
    if node.domain == ML and len(shape) == 2:
        if node.op_type == "ArrayFeatureExtractor" and inputs[1].size > 0:
            return with_last(inputs[1].size)
        if node.op_type == "FeatureVectorizer":
            return with_last(sum(attribute(node, "inputdimensions")), TensorProto.FLOAT)
        if node.op_type in ("LinearRegressor", "SVMRegressor"):
            return with_last(attribute(node, "targets", 1), TensorProto.FLOAT)
        if node.op_type == "TreeEnsembleRegressor":
            return with_last(attribute(node, "n_targets"), TensorProto.FLOAT)
    if node.domain != MICROSOFT:
        return None
    if node.op_type in _SKIP_NORMS:
        return [like, UNKNOWN, UNKNOWN, like]
    if node.op_type == "DynamicQuantizeLSTM":
        state = (size_of(1, 0), shape[1], attribute(node, "hidden_size"))
        return [Fact(like.dtype, (shape[0], *state)), Fact(like.dtype, state), Fact(like.dtype, state)]
    if node.op_type == "MatMulNBits":
        return with_last(attribute(node, "N"))
    if node.op_type in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat") and len(inputs[1].shape or ()) == 2:
        return with_last(size_of(1, 1), TensorProto.FLOAT)
    if node.op_type == "FusedMatMul" and not attribute(node, "transBatchA") and not attribute(node, "transBatchB"):
        rows, columns = size_of(0, attribute(node, "transA", 0) - 2), size_of(1, -1 - attribute(node, "transB", 0))
        left, right = (inputs[index].sizes or () for index in (0, 1))
        if min(len(left), len(right)) > 1:
            return [Fact(like.dtype, (*np.broadcast_shapes(left[:-2], right[:-2]), rows, columns))]
    if node.op_type == "MultiHeadAttention" and len(shape) == 3 and len(inputs[2].shape or ()) == 3:
        return with_last(size_of(2, 2))
    if node.op_type == "Attention":
        return with_last(attribute(node, "qkv_hidden_sizes", [size_of(1, 1) // 3])[-1])
    if node.op_type == "EmbedLayerNormalization":
        return [Fact(inputs[2].dtype, (*shape, size_of(2, 1))), Fact(TensorProto.INT32, shape[:1])]
    if node.op_type in ("QLinearAdd", "QLinearMul") and inputs[0].sizes is not None and inputs[3].sizes is not None:
        return [Fact(like.dtype, np.broadcast_shapes(inputs[0].sizes, inputs[3].sizes))]
    return None
