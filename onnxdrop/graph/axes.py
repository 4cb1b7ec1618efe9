"""Which axes an operator treats slice by slice.

`carried` answers for one axis of one output. An answer `{input: axis}` promises that each stretch of the output along
that axis is computed from the matching stretch of those inputs and from the whole of the others, in the same way
wherever the stretch lies. Such an axis can be tiled, or cut, before the operator instead of after it. Every operator
that has no rule here is assumed to mix.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final

from onnx import NodeProto

from onnxdrop import schema
from onnxdrop.graph.facts import UNKNOWN, Fact, attribute
from onnxdrop.graph.trace_foreign import MICROSOFT, ML, standard_twin

Carried = dict[int, int] | None

# The input that only says how large the output is.
SHAPE_OPERAND: Final = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3, "Tile": 1}
RESHAPES: Final = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# Exporters spell an open end of a slice as this, or as more.
_NO_END: Final = 10**9


class _UnknownError(Exception):
    """A rule needs a shape or value that tracing did not find."""


@dataclass(frozen=True)
class _Query:
    node: NodeProto
    output: int
    axis: int
    facts: Mapping[str, Fact]
    opset: int

    @property
    def out(self) -> tuple[int, ...]:
        return self._sizes(self.node.output[self.output])

    @property
    def given(self) -> list[int]:
        return [index for index, name in enumerate(self.node.input) if name]

    def shape(self, index: int) -> tuple[int, ...]:
        return self._sizes(self.node.input[index])

    def get(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def operand(self, name: str, index: int) -> list[Any] | None:
        """A list that older opsets hold as an attribute and newer ones as an input."""
        if index not in self.given:
            return self.get(name)  # type: ignore[no-any-return]
        value = self.facts[self.node.input[index]].value
        if value is None:
            raise _UnknownError
        return list(value.reshape(-1).tolist())

    def own_axis(self, default: int) -> int:
        return int(self.get("axis", default)) % len(self.shape(0))

    def first_if(self, holds: bool) -> Carried:
        return {0: self.axis} if holds else None

    def broadcast(self, indices: list[int]) -> dict[int, int]:
        """The inputs that span the axis, when aligned with the output from the right."""
        places = {index: self.axis - len(self.out) + len(self.shape(index)) for index in indices}
        return {i: axis for i, axis in places.items() if axis >= 0 and self.shape(i)[axis] == self.out[self.axis]}

    def _sizes(self, name: str) -> tuple[int, ...]:
        sizes = self.facts[name].sizes if name in self.facts else None
        if sizes is None:
            raise _UnknownError
        return sizes


def carried(node: NodeProto, output: int, axis: int, facts: Mapping[str, Fact], opset: int) -> Carried:
    """The inputs' axes behind one axis of an output, or None if the operator mixes along it, or might."""
    if twin := standard_twin(node):
        # The twin knows nothing of the other inputs, such as QGemm's scale for each column.
        others = [name for i, name in enumerate(node.input) if name and i not in twin.places]
        if any(facts.get(name, UNKNOWN).size != 1 for name in others) and (node.op_type, axis) != ("QGemm", 0):
            return None
        found = carried(twin.node, output, axis, facts, opset)
        return None if found is None else {twin.places[i]: at for i, at in found.items()}
    rule = _RULES.get(("" if node.domain in schema.STANDARD_DOMAINS else node.domain, node.op_type))
    try:
        return rule(_Query(node, output, axis, facts, opset)) if rule else None
    except (_UnknownError, IndexError, ZeroDivisionError):
        return None


def _elementwise(q: _Query) -> Carried:
    # Before opset 7, broadcasting could align anywhere.
    return None if q.get("broadcast") else q.broadcast(q.given)


def _first(q: _Query) -> Carried:
    return {0: q.axis}


def _leading(q: _Query) -> Carried:
    return q.first_if(q.axis == 0 and q.output == 0 and not q.get("training_mode"))


def _batch_norm(q: _Query) -> Carried:
    return _leading(q) if sum(map(bool, q.node.output)) == 1 else None


def _all_but_last(q: _Query) -> Carried:
    return q.first_if(q.axis < len(q.out) - 1)


def _softmax(q: _Query) -> Carried:
    return q.first_if(q.axis < q.own_axis(1)) if q.opset < 13 else _along_one(q)


def _along_one(q: _Query) -> Carried:
    return q.first_if(q.axis != q.own_axis(0 if q.node.op_type == "Split" else -1))


def _cumulative(q: _Query) -> Carried:
    return q.first_if(q.axis != (q.operand("axis", 1) or [])[0] % len(q.out))


def _layer_norm(q: _Query) -> Carried:
    return q.broadcast(q.given) if q.axis < q.own_axis(-1) else None


def _reduce(q: _Query) -> Carried:
    rank = len(q.shape(0))
    axes = [q.own_axis(0)] if q.node.op_type.startswith("Arg") else q.operand("axes", 1)
    reduced = {axis % rank for axis in axes or ([] if q.get("noop_with_empty_axes") else range(rank))}
    if q.get("keepdims", 1):
        return q.first_if(q.axis not in reduced)
    return {0: [axis for axis in range(rank) if axis not in reduced][q.axis]}


def _quantize(q: _Query) -> Carried:
    return q.first_if(math.prod(q.shape(1)) == 1 or (not q.get("block_size") and q.axis != q.own_axis(1)))


def _matmul(q: _Query) -> Carried:
    right = 3 if q.node.op_type == "QLinearMatMul" else 1
    if any(len(q.shape(index)) > 1 for index in q.given if index not in (0, right)):
        return None
    if len(q.shape(right)) == 1:
        return {0: q.axis}
    if len(q.shape(0)) == 1:
        return None
    from_end = len(q.out) - q.axis
    if from_end > 2:
        return q.broadcast([0, right])
    if from_end == 2:
        # A zero point can be given for each row of the left operand.
        of_left = (1, 2) if right == 3 else (2,)
        scalars = all(math.prod(q.shape(index)) == 1 for index in q.given if index in of_left)
        return {0: len(q.shape(0)) - 2} if scalars or q.node.op_type == "MatMul" else None
    return {1: len(q.shape(1)) - 1} if q.node.op_type == "MatMul" else None


def _fused_matmul(q: _Query) -> Carried:
    leading = q.axis < len(q.out) - 2 and not q.get("transBatchA") and not q.get("transBatchB")
    return q.broadcast([0, 1]) if leading else None


def _gemm(q: _Query) -> Carried:
    flipped = q.get("transB" if q.axis else "transA", 0)
    return {q.axis: q.axis ^ bool(flipped), **q.broadcast(q.given[2:])}


def _einsum(q: _Query) -> Carried:
    sources, arrow, result = q.get("equation").decode().replace(" ", "").partition("->")
    if not arrow:
        return None

    def labels(term: str, rank: int) -> list[str | int]:
        head, dots, tail = term.partition("...")
        return [*head, *(range(len(head) + len(tail) - rank, 0) if dots else ()), *tail]

    label, found = labels(result, len(q.out))[q.axis], {}
    for index, term in enumerate(sources.split(",")):
        names = labels(term, len(q.shape(index)))
        if names.count(label) > 1:
            return None
        if label in names and q.shape(index)[names.index(label)] == q.out[q.axis]:
            found[index] = names.index(label)
    return found


def _transpose(q: _Query) -> Carried:
    return {0: q.get("perm", range(len(q.out))[::-1])[q.axis]}


def _reshape(q: _Query) -> Carried:
    """Two axes match when as many elements lie before each. Of several, only the last can be longer than 1."""
    shape, before = q.shape(0), math.prod(q.out[: q.axis])
    matches = [axis for axis in range(len(shape)) if math.prod(shape[:axis]) == before]
    return {0: matches[-1]} if matches and q.out[q.axis] > 1 else None


def _concat(q: _Query) -> Carried:
    return dict.fromkeys(q.given, q.axis) if q.axis != q.own_axis(0) else None


def _slice(q: _Query) -> Carried:
    axes = q.operand("axes", 3)
    if axes is None:
        axes = list(range(q.shape(1)[0] if 1 in q.given else len(q.get("starts"))))
    axes = [axis % len(q.out) for axis in axes]
    if q.axis not in axes:
        return {0: q.axis}
    at = axes.index(q.axis)
    start, end = (q.operand("starts", 1) or [])[at], (q.operand("ends", 2) or [])[at]
    return q.first_if(start == 0 and end >= _NO_END and (q.operand("steps", 4) or [1] * len(axes))[at] == 1)


def _gather(q: _Query) -> Carried:
    own, rank = q.own_axis(0), len(q.shape(1))
    if q.axis < own:
        return {0: q.axis}
    return {1: q.axis - own} if q.axis < own + rank else {0: q.axis - rank + 1}


def _gather_elements(q: _Query) -> Carried:
    matched = q.axis != q.own_axis(0) and q.shape(0)[q.axis] == q.out[q.axis]
    return {0: q.axis, 1: q.axis} if matched else None


def _gather_nd(q: _Query) -> Carried:
    if q.axis < q.get("batch_dims", 0):
        return {0: q.axis, 1: q.axis}
    return {1: q.axis} if q.axis < len(q.shape(1)) - 1 else {0: q.axis - len(q.out) + len(q.shape(0))}


def _scatter_elements(q: _Query) -> Carried:
    matched = q.axis != q.own_axis(0) and q.shape(1)[q.axis] == q.out[q.axis]
    return dict.fromkeys(range(3), q.axis) if matched else None


def _one_hot(q: _Query) -> Carried:
    own = q.get("axis", -1) % len(q.out)
    return None if q.axis == own else {0: q.axis - (q.axis > own)}


def _reverse_sequence(q: _Query) -> Carried:
    return {0: q.axis, 1: 0} if q.axis == q.get("batch_axis", 1) else None


def _rotary(q: _Query) -> Carried:
    """With positions, the tables are shared. Without them, each row has its own."""
    return _rows_of(0, 3, most=4)(q) if 3 in q.given else _rows_of(0, 1, 2, most=3)(q)


def _pad(q: _Query) -> Carried:
    pads = q.operand("pads", 1) or []
    axes = [axis % len(q.out) for axis in q.operand("axes", 3) or range(len(q.out))]
    return q.first_if(q.axis not in axes or not any(pads[axes.index(q.axis) :: len(axes)]))


def _resize(q: _Query) -> Carried:
    mode = q.get("coordinate_transformation_mode", b"")
    shifted = mode in (b"tf_crop_and_resize", b"tf_half_pixel_for_nn")
    return q.first_if(q.axis == 0 and q.shape(0)[0] == q.out[0] and not shifted)


def _repeat(q: _Query) -> Carried:
    axis = q.axis - len(q.out) + len(q.shape(0))
    if axis >= 0 and q.shape(0)[axis] == q.out[q.axis]:
        return {0: axis}
    return {} if axis < 0 or q.shape(0)[axis] == 1 else None


def _recurrent(q: _Query) -> Carried:
    batch = 0 if q.get("layout") else 1
    if q.axis != (2 if batch and q.output == 0 else batch):
        return None
    return {index: axis for index, axis in {0: batch, 4: 0, 5: batch, 6: batch}.items() if index in q.given}


def _attention(q: _Query) -> Carried:
    if q.axis or q.output or len(q.given) > 4 or q.given[-1] > 3:
        return None
    masked = 3 in q.given and len(q.shape(3)) == 4 and q.shape(3)[0] == q.out[0]
    return dict.fromkeys(range(4 if masked else 3), 0)


def _table(q: _Query) -> Carried:
    """For an operator that takes [rows, features]. A vector would be one row."""
    return q.first_if(q.axis == 0 and len(q.shape(0)) == 2)


def _tables(q: _Query) -> Carried:
    is_tables = all(len(q.shape(index)) == 2 and q.shape(index)[0] == q.out[0] for index in q.given)
    return dict.fromkeys(q.given, 0) if q.axis == 0 and is_tables else None


def _rows_of(*indices: int, most: int) -> Callable[[_Query], Carried]:
    """A rule for an operator whose listed inputs hold a row each, if it has no input past the first `most`."""

    def rule(q: _Query) -> Carried:
        if q.axis or q.given[-1] >= most:
            return None
        return {index: 0 for index in indices if index in q.given and q.shape(index)[0] == q.out[0]}

    return rule


_ELEMENTWISE = """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity
IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal
RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StringConcat Sub Sum Swish Tan Tanh
ThresholdedRelu Where Xor"""
_SPATIAL = """AveragePool Col2Im Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
GlobalMaxPool GroupNormalization InstanceNormalization LRN LpPool MaxPool QLinearConv STFT SpaceToDepth"""
_REDUCING = """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
ReduceSum ReduceSumSquare"""
_ESTIMATORS = """ArrayFeatureExtractor LinearClassifier LinearRegressor SVMClassifier SVMRegressor TreeEnsemble
TreeEnsembleClassifier TreeEnsembleRegressor"""
_TABLE: list[tuple[str, str, Callable[[_Query], Carried]]] = [
    ("", _ELEMENTWISE, _elementwise),
    ("", _SPATIAL, _leading),
    ("", _REDUCING, _reduce),
    ("", "Attention", _attention),
    ("", "BatchNormalization", _batch_norm),
    ("", "CastLike", _first),
    ("", "Concat", _concat),
    ("", "ConstantOfShape", lambda q: {}),
    ("", "CumProd CumSum", _cumulative),
    ("", "DeformConv", _rows_of(0, 2, 4, most=5)),
    ("", "DequantizeLinear QuantizeLinear", _quantize),
    ("", "Einsum", _einsum),
    ("", "Expand Tile", _repeat),
    ("", " ".join(RESHAPES), _reshape),
    ("", "GRU LSTM RNN", _recurrent),
    ("", "Gather", _gather),
    ("", "GatherElements", _gather_elements),
    ("", "GatherND", _gather_nd),
    ("", "Gemm", _gemm),
    ("", "GridSample", _rows_of(0, 1, most=2)),
    ("", "Hardmax LogSoftmax Softmax", _softmax),
    ("", "LayerNormalization RMSNormalization SimplifiedLayerNormalization", _layer_norm),
    ("", "LpNormalization Split TopK", _along_one),
    ("", "MatMul MatMulInteger QLinearMatMul", _matmul),
    ("", "OneHot", _one_hot),
    ("", "Pad", _pad),
    ("", "Resize Upsample", _resize),
    ("", "ReverseSequence", _reverse_sequence),
    ("", "RotaryEmbedding", _rotary),
    ("", "Scatter ScatterElements", _scatter_elements),
    ("", "Slice", _slice),
    ("", "TfIdfVectorizer", _table),
    ("", "Transpose", _transpose),
    ("", "Trilu", lambda q: q.first_if(q.axis < len(q.out) - 2)),
    (ML, "Binarizer Imputer Normalizer OneHotEncoder Scaler", _all_but_last),
    (ML, "CategoryMapper LabelEncoder", _first),
    (ML, "FeatureVectorizer", _tables),
    (ML, _ESTIMATORS, _table),
    (MICROSOFT, "Attention", _rows_of(0, 3, most=4)),
    (MICROSOFT, "BiasGelu FastGelu Gelu QLinearAdd QLinearMul QuickGelu", _elementwise),
    (MICROSOFT, "EmbedLayerNormalization", _rows_of(0, 1, 7, 8, most=9)),
    (MICROSOFT, "FusedMatMul", _fused_matmul),
    (MICROSOFT, "MultiHeadAttention", _rows_of(0, 1, 2, 4, 5, most=6)),
    (MICROSOFT, "MatMulNBits", _all_but_last),
    (MICROSOFT, "SkipLayerNormalization SkipSimplifiedLayerNormalization", _layer_norm),
    # Masks are the caller's business: it sets the keys.
    (schema.DOMAIN, f"{schema.DROPOUT} {schema.DROPOUT_GRAD}", _first),
    (schema.SPARSE_DOMAIN, "WindowSparse", _rows_of(0, 2, 3, most=5)),
]
_RULES = {(domain, name): rule for domain, names, rule in _TABLE for name in names.split()}
