"""What each operator does, as far as finding sites needs to know. Names of the domains in `DOMAINS` do not clash."""

from typing import Final

from onnx import TensorProto

from onnxdrop import schema
from onnxdrop.graph.flat import ENTER, LEAVE
from onnxdrop.graph.protos import OWN_DOMAINS

DOMAINS: Final = (*schema.STANDARD_DOMAINS, "ai.onnx.ml", "com.microsoft", *OWN_DOMAINS)
FLOATS: Final = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


QUANTIZERS: Final = _names("QuantizeLinear DynamicQuantizeLinear")
RESHAPES: Final = _names("Reshape Flatten Squeeze Unsqueeze Transpose")
# The first output holds the first input's values in the same positions.
COPIES: Final = QUANTIZERS | _names("Identity Cast CastLike Dropout DequantizeLinear")
CARRIERS: Final = COPIES | RESHAPES
# Each of their results is one of the values that they were given.
PICKS: Final = CARRIERS | {*_names("Concat Expand Gather Pad Slice Split Tile"), ENTER, LEAVE}
# The outputs have the first input's element type.
KEEP_TYPE: Final = RESHAPES | _names(
    "Identity MaxPool Concat Gather Slice Split Resize Pad Expand Tile Add Sub Mul Div Neg CumSum ReduceSum"
)
NEVER_FLOAT: Final = QUANTIZERS | _names(
    "MatMulInteger ConvInteger QGemm ArgMax ArgMin NonZero Equal Less LessOrEqual Greater GreaterOrEqual "
    "Not And Or Xor IsNaN IsInf ZipMap"
)
# Operators whose result is quantised statically, and the position of its scale. The zero point comes next.
SCALES: Final = {
    "QLinearConcat": 0,
    "QuantizeLinear": 1,
    **dict.fromkeys(_names("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax"), 3),
    **dict.fromkeys(_names("QLinearAveragePool QLinearGlobalAveragePool"), 3),
    **dict.fromkeys(_names("QLinearConv QLinearMatMul QLinearAdd QLinearMul"), 6),
    "QGemm": 7,
}
LOWEST: Final[dict[int, int]] = {
    TensorProto.UINT8: 0,
    TensorProto.INT8: -128,
    TensorProto.UINT16: 0,
    TensorProto.INT16: -32768,
}

GATES: Final = _names("Sigmoid HardSigmoid")
ACTIVATIONS: Final = GATES | _names(
    "Relu LeakyRelu PRelu ThresholdedRelu Clip Elu Celu Selu Gelu Erf Tanh Softplus Softsign HardSwish Swish Mish "
    "BiasGelu FastGelu QuickGelu BiasSplitGelu QLinearSigmoid QLinearLeakyRelu"
)
# Elementwise products, and the position of their second factor.
MULTIPLIES: Final = {"Mul": 1, "QLinearMul": 3}
# What an activation is spelled out in.
ELEMENTWISE: Final = ACTIVATIONS | COPIES | _names("Add Sub Mul Div Pow Neg Exp Log Max Min QLinearAdd QLinearMul")
# The first step towards a length or a variance.
MAGNITUDES: Final = _names("Pow ReduceL1 ReduceL2 ReduceSumSquare")
SOFTMAXES: Final = _names("Softmax BiasSoftmax QLinearSoftmax")

# Matrix products, and the positions of their two factors. With one fixed factor, a product is a dense layer.
PRODUCTS: Final = {
    **dict.fromkeys(
        _names(
            "MatMul Gemm Einsum MatMulInteger FusedMatMul FusedGemm GemmFastGelu TransposeMatMul MatMulNBits "
            "MatMulBnb4 MatMulIntegerToFloat DynamicQuantizeMatMul"
        ),
        (0, 1),
    ),
    "QLinearMatMul": (0, 3),
    "QGemm": (0, 3),
}
# Dense layers of their first input, wherever their weights come from.
DENSE: Final = _names("WindowSparse LinearClassifier LinearRegressor")
# Convolutions, and the position of their weights.
CONVOLUTIONS: Final = {
    **dict.fromkeys(_names("Conv ConvTranspose ConvInteger DeformConv FusedConv NhwcConv NhwcFusedConv"), 1),
    "QLinearConv": 3,
}
RECURRENT: Final = _names("LSTM GRU RNN DynamicQuantizeLSTM")
LOOKUPS: Final = _names("Gather GatherBlockQuantized")

FUSED_EMBEDDINGS: Final = _names("EmbedLayerNormalization QEmbedLayerNormalization")
FUSED_ATTENTION: Final = _names(
    "Attention QAttention MultiHeadAttention GroupQueryAttention PackedAttention PackedMultiHeadAttention "
    "DecoderAttention DecoderMaskedSelfAttention DecoderMaskedMultiHeadAttention LongformerAttention SparseAttention"
)
LAYERS: Final = frozenset({*PRODUCTS, *CONVOLUTIONS, *DENSE, *RECURRENT, *FUSED_ATTENTION})
# Sums, and the positions of their two terms.
SUMS: Final = {
    **dict.fromkeys(("Add", "Sum", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (0, 1)),
    "QLinearAdd": (0, 3),
}
# The position of the bias that a fused sum adds to its branch.
FUSED_BIAS: Final = {"SkipLayerNormalization": 4, "SkipSimplifiedLayerNormalization": 3}
