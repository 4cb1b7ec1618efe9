"""Recognising dropout that an exporter has spelled out in random operators.

A uniform draw is cut at a constant into a mask. From there each tensor is `slope * x + offset`, with one pair of
numbers for dropped elements and one for kept ones. The chain is dropout if those numbers become the inverted or the
alpha variant's, in whatever order the arithmetic is written. It is left alone if anything else uses the draw, or if
nothing scales the mask, as then it may be masking that the model needs.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from onnxdrop.graph.constants import Constants
from onnxdrop.graph.types import Shape, Types
from onnxdrop.graph.view import Node, Value
from onnxdrop.passes.found import CHAIN, DEAD, LIVE, DropoutInfo, Found, kind_of
from onnxdrop.reference.dropout import SELU_FLOOR

RANDOM_OPS: Final = ("RandomUniformLike", "RandomUniform", "Bernoulli")

_ARITHMETIC: Final[dict[str, Callable[[Any, Any], Any]]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
}
_FLOATS: Final = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_MAX_NODES: Final = 256
_MAX_RANK: Final = 64
# bfloat16 constants have 8 bits.
_TOLERANCE: Final = 2**-7


@dataclass(frozen=True)
class _Term:
    """`slope * x + offset`. Each array is [dropped, kept]; `entry` is where x is read, once it has been."""

    slope: NDArray[np.float64]
    offset: NDArray[np.float64]
    entry: tuple[Node, int] | None = None


def match(random: Node, constants: Constants, types: Types) -> list[Found]:
    """The dropouts that use the draw of `random`: usually one, or none."""
    cut = _cut(random, constants)
    if cut is None:
        return []
    mask, share = cut
    # A mask's ones most often mark what is kept, but may mark what is dropped.
    for values, keep in (([0.0, 1.0], share), ([1.0, 0.0], 1 - share)):
        terms = {mask: _Term(np.zeros(2), np.array(values))}
        if 0 < keep <= 1 and (found := _follow(random, terms, keep, constants, types)):
            return found
    return []


def _follow(random: Node, terms: dict[Value, _Term], keep: float, constants: Constants, types: Types) -> list[Found]:
    """`terms` holds the mask, and gains what is computed from it."""
    (mask,) = terms
    pending, found = mask.readers, []
    visited: set[Node] = set()
    while pending and len(visited) < _MAX_NODES:
        node = pending.pop(0)
        if node in visited or (term := _step(node, terms, constants)) is None:
            continue
        visited.add(node)
        if (finished := _finish(term, keep, constants)) is None:
            terms[node.outputs[0]] = term
            pending += node.outputs[0].readers
            continue
        entry, variant = finished
        shared = _shared_axes(random, entry[0].inputs[entry[1]], constants, types)
        if shared is None:
            return []
        ratio = round(1 - keep, 6)
        state, reason = (LIVE, f"its {random.op} draws on every run") if ratio else (DEAD, "its ratio is 0")
        info = DropoutInfo(node.label, node.scope.place, CHAIN, kind_of(shared, variant), ratio, state, reason)
        found.append(Found(info, node, entry, random, shared, variant))
    closed = all(value.used and not value.pinned and visited.issuperset(_readers(value)) for value in terms)
    # The data must not itself come from the mask.
    return found if closed and not any(each.x in terms for each in found) else []


def _cut(random: Node, constants: Constants) -> tuple[Value, float] | None:
    """The mask that the draw becomes, and the share of it that is 1."""
    if len(random.outputs) != 1:
        return None
    draw = random.outputs[0]
    if random.op == "Bernoulli":
        keep = _fill(random.input(0), constants)
        return None if keep is None else (draw, keep)
    if random.literal("low", 0) != 0 or random.literal("high", 1) != 1:
        return None
    node = _only_reader(draw)
    while node is not None and _casts_to_float(node):
        draw = node.outputs[0]
        node = _only_reader(draw)
    if node is None or len(node.inputs) != 2:
        return None
    first = node.inputs[0] is draw
    level = _number(node.inputs[first], constants)
    if level is None:
        return None
    if node.is_standard("Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        return node.outputs[0], level if node.op.startswith("Less") == first else 1 - level
    floor = _only_reader(node.outputs[0]) if node.is_standard("Add") else None
    return (floor.outputs[0], level) if floor is not None and floor.is_standard("Floor") else None


def _readers(value: Value) -> list[Node]:
    """Those that read the elements, and not just their type."""
    return [node for node in value.readers if not node.is_standard("CastLike") or node.inputs[0] is value]


def _uncast(value: Value | None, *casts: str) -> Value | None:
    for _ in range(_MAX_NODES):
        if value is None or (node := value.producer) is None or not node.is_standard(*casts):
            break
        value = node.input(0)
    return value


def _number(value: Value | None, constants: Constants) -> float | None:
    """An export that was not optimised casts each constant to the data's type as it runs."""
    return constants.number(_uncast(value, "CastLike"))


def _only_reader(value: Value) -> Node | None:
    readers = _readers(value)
    return readers[0] if len(readers) == 1 and not value.pinned and len(readers[0].outputs) == 1 else None


def _casts_to_float(node: Node) -> bool:
    return node.is_standard("Identity") or (node.is_standard("Cast") and node.literal("to") in _FLOATS)


def _fill(value: Value | None, constants: Constants) -> float | None:
    """The one number that fills a tensor."""
    node = value.producer if value else None
    if node is not None and node.is_standard("Expand"):
        return _number(node.input(0), constants)
    if node is not None and node.is_standard("ConstantOfShape"):
        return next(iter(constants.attribute(node, "value").scalars(0) or ()), None)
    array = constants.of(value).only
    return float(array.flat[0]) if array is not None and len(np.unique(array)) == 1 else None


def _step(node: Node, terms: dict[Value, _Term], constants: Constants) -> _Term | None:
    """The node's output as a term; None if it is not one, or not yet."""
    if len(node.outputs) != 1 or not node.inputs:
        return None
    if node.is_standard("Cast", "CastLike", "Identity"):
        term = terms.get(node.inputs[0])
        # Once x is in, a cast would change the result's type. Before, only 0 and 1 survive every type.
        if term is None or term.entry is not None:
            return None
        return term if _casts_to_float(node) or set(term.offset) <= {0, 1} else None
    selects = node.is_standard("Where") and node.inputs[0] in terms
    if not (selects or node.is_standard(*_ARITHMETIC)) or len(node.inputs) != 2 + selects:
        return None
    operands = []
    for index, value in enumerate(node.inputs):
        if value in terms:
            operands.append(terms[value])
        elif (number := _number(value, constants)) is not None:
            operands.append(_Term(np.zeros(2), np.full(2, number)))
        elif node.op in ("Mul", "Where"):
            operands.append(_Term(np.ones(2), np.zeros(2), (node, index)))
        else:
            return None
    left, right = operands[-2:]
    if right.entry is not None and (left.entry is not None or node.op == "Div"):
        return None
    if selects:
        chosen = operands[0].offset != 0
        slope, offset = np.where(chosen, left.slope, right.slope), np.where(chosen, left.offset, right.offset)
        return _Term(slope, offset, left.entry or right.entry)
    apply = _ARITHMETIC[node.op]
    with np.errstate(all="ignore"):
        if node.op in ("Add", "Sub"):
            slope = apply(left.slope, right.slope)
        else:
            slope = apply(left.slope, right.offset) if right.entry is None else left.offset * right.slope
        return _Term(slope, apply(left.offset, right.offset), left.entry or right.entry)


def _finish(term: _Term, keep: float, constants: Constants) -> tuple[tuple[Node, int], str] | None:
    """Where the data enters and which variant this is, if `term` is a whole dropout."""
    if term.entry is None:
        return None

    def equals(slope: float, offsets: tuple[float, float]) -> bool:
        return bool(np.allclose([*term.slope, *term.offset], [0, slope, *offsets], rtol=_TOLERANCE, atol=0))

    # The scale may have been applied to x before the mask.
    scaling = term.entry[0].inputs[term.entry[1]].producer
    if scaling is not None and scaling.is_standard("Div", "Mul") and len(scaling.inputs) == 2 and equals(1, (0, 0)):
        for index in (0, 1) if scaling.op == "Mul" else (0,):
            factor = _number(scaling.inputs[1 - index], constants)
            if factor and _makes_up_for(1 / factor if scaling.op == "Div" else factor, keep):
                return (scaling, index), "inverted"
    if equals(term.slope[1], (0, 0)) and _makes_up_for(term.slope[1], keep):
        return term.entry, "inverted"
    scale = 1 / math.sqrt((SELU_FLOOR**2 * (1 - keep) + 1) * keep)
    if equals(scale, (-SELU_FLOOR * scale * keep, SELU_FLOOR * scale * (1 - keep))):
        return term.entry, "alpha"
    return None


def _makes_up_for(scale: float, keep: float) -> bool:
    # At a low rate the tolerance alone would take an unscaled mask for a scaled one.
    return math.isclose(scale * keep, 1, rel_tol=_TOLERANCE) and (scale != 1 or keep == 1)


def _shared_axes(random: Node, x: Value, constants: Constants, types: Types) -> tuple[int, ...] | None:
    """The axes of `x` along which one draw is repeated. None if the draw's shape is unknown, or would enlarge `x`."""
    template = _uncast(random.input(0), "Cast", "CastLike")
    filler = template.producer if template else None
    sizes = filler.inputs[-1] if filler and filler.is_standard("ConstantOfShape", "Expand") and filler.inputs else None
    measure = sizes.producer if sizes else None
    if template is _uncast(x, "Cast", "CastLike") or (
        measure and measure.is_standard("Shape") and measure.input(0) is x and _is_whole(measure)
    ):
        return ()
    drawn = random.literal("shape") or (sizes and _listed_sizes(sizes, constants)) or types.shape(random.outputs[0])
    if not isinstance(drawn, list):
        return None
    shape = types.shape(x)
    if shape is None:
        shape = [None] * len(drawn)
    if len(drawn) > len(shape):
        return None
    pairs = list(zip([1] * (len(shape) - len(drawn)) + list(drawn), shape, strict=True))
    if any(size == 1 and draws != 1 for draws, size in pairs):
        return None
    # A first axis that x fixes at 1 is not shared: it is the batch of a model that was exported for one row.
    return tuple(axis for axis, (draws, size) in enumerate(pairs) if draws == 1 and (size != 1 or axis > 0))


def _is_whole(shape: Node) -> bool:
    return bool(shape.literal("start", 0) == 0 and shape.attribute("end") is None)


def _listed_sizes(sizes: Value, constants: Constants) -> Shape | None:
    """The entries of a shape that is constant, or is put together from constants and single sizes."""
    node = sizes.producer
    result: Shape = []
    for piece in node.inputs if node is not None and node.is_standard("Concat") else [sizes]:
        source = piece.producer
        if (array := constants.of(piece).only) is not None:
            result += array.ravel().tolist()
        elif source is not None and source.is_standard("Unsqueeze"):
            result.append(None)
        elif source is not None and source.is_standard("Shape") and (count := _sizes_taken(source)):
            result += [None] * count
        else:
            return None
    return result


def _sizes_taken(shape: Node) -> int:
    """The length of a Shape node's output, or 0 if it depends on the input's rank."""
    start, end = shape.literal("start", 0), shape.literal("end")
    return end - start if isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= _MAX_RANK else 0
