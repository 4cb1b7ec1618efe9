"""From a random operator to a mask: which share of it is 1, and along which axes it repeats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from onnxdrop.graph.constants import Constants
from onnxdrop.graph.reach import element_readers
from onnxdrop.graph.trials import Numbers, Trials
from onnxdrop.graph.types import Shape
from onnxdrop.graph.view import Node, Value
from onnxdrop.passes.chains.terms import ARITHMETIC, casts_to_float, unscaled

_MOST_STEPS: Final = 16
_MAX_RANK: Final = 64


@dataclass(frozen=True)
class Cut:
    """`level` is the tensor that decides `ones`, the share of the mask that is 1 in each trial."""

    random: Node
    mask: Value
    level: Value
    ones: Numbers


def cut_of(random: Node, trials: Trials) -> Cut | None:
    """A uniform draw may be stretched and shifted, and is then compared with a number or rounded down."""
    if len(random.outputs) != 1:
        return None
    draw, level = random.outputs[0], random.input(0)
    if random.op == "Bernoulli":
        ones = trials.fill(level)
        return None if level is None or ones is None else Cut(random, draw, level, ones)
    low, high, level = random.literal("low", 0.0), random.literal("high", 1.0), None
    for _ in range(_MOST_STEPS):
        readers = element_readers(draw)
        if len(readers) != 1 or draw.pinned or len(readers[0].outputs) != 1 or low is None or high is None:
            break
        (node,) = readers
        first, draw = node.inputs[0] is draw, node.outputs[0]
        if casts_to_float(node):
            continue
        if node.is_standard("Floor"):
            spans_one = level is not None and np.allclose(high - low, 1) and np.all((low >= 0) & (low <= 1))
            return Cut(random, draw, level, low) if level and spans_one else None
        level = node.input(first)
        if level is None or len(node.inputs) != 2 or (number := trials.fill(level)) is None or np.any(low >= high):
            break
        if node.is_standard("Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
            below = np.clip((number - low) / (high - low), 0, 1)
            return Cut(random, draw, level, below if node.op.startswith("Less") == first else 1 - below)
        if node.is_standard("Add", "Mul") or (first and node.is_standard("Sub", "Div") and number.all()):
            low, high = (ARITHMETIC[node.op](end, number) for end in (low, high))
        elif not (node.is_standard("Max") and np.all(number <= low)):
            break
    return None


def shared_axes(random: Node, moves: Sequence[Node], x: Value, trials: Trials) -> tuple[int, ...] | None:
    """The axes of `x` along which one draw is repeated. None if the draw's shape is unknown, or would enlarge `x`."""
    template = _uncast(random.input(0))
    filler = template.producer if template else None
    sizes = filler.inputs[-1] if filler and filler.is_standard("ConstantOfShape", "Expand") and filler.inputs else None
    sizes = _uncast(sizes)
    measure = sizes.producer if sizes else None
    if measure and measure.is_standard("Shape") and _is_whole(measure):
        template = _uncast(measure.input(0))
    like = [template, *(node.inputs[at] for node, at, _ in unscaled(template, trials))] if template else []
    if _uncast(x) in like and all(move.op == "Expand" for move in moves):
        return ()
    types = trials.types
    drawn = random.literal("shape") or (sizes and _listed_sizes(sizes, trials.constants))
    drawn = drawn or types.shape(random.outputs[0]) or (template and types.shape(template))
    for index, move in enumerate(moves):
        if move.op == "Transpose" and isinstance(drawn, list):
            order = move.literal("perm") or range(len(drawn))[::-1]
            drawn = [drawn[axis] for axis in order] if sorted(order) == list(range(len(drawn))) else None
        elif move.op != "Expand":
            # A reshape after a broadcast mixes the axes that are shared with the others.
            drawn = None if any(each.op == "Expand" for each in moves[:index]) else types.shape(move.outputs[0])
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


def _uncast(value: Value | None) -> Value | None:
    for _ in range(_MOST_STEPS):
        if value is None or (node := value.producer) is None or not node.is_standard("Cast", "CastLike"):
            break
        value = node.input(0)
    return value


def _is_whole(shape: Node) -> bool:
    return bool(shape.literal("start", 0) == 0 and shape.attribute("end") is None)


def _listed_sizes(sizes: Value, constants: Constants) -> Shape | None:
    """The entries of a shape that is constant, or is put together from constants and single sizes."""
    node = sizes.producer
    result: Shape = []
    for piece in node.inputs if node is not None and node.is_standard("Concat") else [sizes]:
        source = (_uncast(piece) or piece).producer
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
