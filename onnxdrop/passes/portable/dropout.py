"""The operators of `ai.onnxdrop` in standard operators, with the masks and values of `onnxdrop.reference`.

One body serves every rank, so shapes are handled as vectors, with four 1s in front. No size is left for Reshape to
infer, since tensors may be empty. The functions are written for the nodes that the model has: an If that none of them
needs is left out, as onnxruntime takes long to fold one away.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxdrop import schema
from onnxdrop.graph.types import Types
from onnxdrop.graph.view import Node
from onnxdrop.passes.portable import philox
from onnxdrop.passes.portable.definition import Definition
from onnxdrop.reference.dropout import ALPHA, CLASSIC, SELU_FLOOR


def _vector(*values: int) -> object:
    return np.array(values, np.int64)


_CONSTANTS: Final = {
    **philox.CONSTANTS,
    **{name: np.int64(value) for name, value in {"ZERO": 0, "ONE": 1, "SEVEN": 7, "EIGHT": 8}.items()},
    **{f"V{value}": _vector(value) for value in range(5)},
    **{f"BACK{value}": _vector(-value) for value in range(1, 4)},
    "V8": _vector(8),
    "END": _vector(2**31 - 1),
    "ONES": _vector(1, 1, 1, 1),
    "LAST_BY_EIGHT": _vector(1, 1, 1, 8),
    "LAST_SEVEN": _vector(0, 0, 0, 7),
    "MINUS_FOUR": np.int64(-4),
    "COUNTER_WORDS": np.array([[3], [1], [2], [0]], np.int64),
    "LANES": _vector(0, 4, 2, 6, 1, 5, 3, 7),
    "SIGN": np.int32(-(2**31)),
    "MIDDLE_DRAW": np.int32(32768),
    "DRAWS_FLOAT": np.float32(65536),
    "BITS": (1 << np.arange(8)).astype(np.int32),
    "NO_BITS": np.int32(0),
    "TRUE": np.True_,
    "FALSE": np.False_,
    "CLASSIC": np.int64(CLASSIC),
    "ALPHA": np.int64(ALPHA),
    # Only float64 holds this.
    "TINY": np.float64(1e-300),
    **{
        f"{name}{suffix}": real(value)
        for suffix, real in (("32", np.float32), ("64", np.float64))
        for name, value in {"NIL": 0, "UNIT": 1, "FLOOR": SELU_FLOOR, "NAN": np.nan}.items()
    },
}

_ATTRIBUTES: Final = "<site, batch_axis, shared_axes, variant>"


def _define(name: str, signature: str, body: str, opset: int = philox.OPSET) -> Definition:
    return Definition(schema.DOMAIN, name, opset, signature, body, _CONSTANTS)


def _attribute(name: str) -> str:
    return f"{name} = Constant <value_int: int = @{name}> ()"


class Needs(NamedTuple):
    """What some node of the model may be."""

    idle: bool = True
    rows_inside: bool = True
    shared: bool = True
    alpha: bool = True
    double: bool = True

    @classmethod
    def of(cls, nodes: Sequence[Node], types: Types) -> "Needs":
        scaling = [node for node in nodes if node.is_own(schema.DROPOUT, schema.DROPOUT_GRAD, schema.DROPOUT_APPLY)]
        makers = [switch.producer if (switch := node.input(3)) else None for node in scaling]
        stored = [maker.literal("value") if maker and maker.is_standard("Constant") else None for maker in makers]
        return cls(
            not all(isinstance(each, TensorProto) and numpy_helper.to_array(each).all() for each in stored),
            any(node.literal(schema.BATCH_AXIS, 0) != 0 for node in nodes),
            any(node.literal(schema.SHARED_AXES, []) != [] for node in nodes),
            any(node.literal(schema.VARIANT, 0) in (ALPHA, None) for node in scaling),
            any(types.element(node.outputs[0]) in (TensorProto.UNDEFINED, TensorProto.DOUBLE) for node in scaling),
        )


def _layout(needs: Needs) -> str:
    """`part` is the padded shape of one of `count` parts. `axes` numbers its axes from the end, as `batch` does."""
    anywhere = f"""
        {_attribute("batch_axis")}
        from_end = Less (batch_axis, ZERO)
        turned = Sub (batch_axis, rank)
        batch = Where (from_end, batch_axis, turned)
        before_batch = Less (axes, batch)
    """
    return f"""
        shape = Shape (X)
        rank = Size (shape)
        padded = Concat <axis = 0> (ONES, shape)
        lowest = Sub (MINUS_FOUR, rank)
        axes = Range (lowest, ZERO, ONE)
        {anywhere if needs.rows_inside else "batch = Neg (rank)"}
        is_batch = Equal (axes, batch)
        parts = Max (count, ONE)
        divisors = Where (is_batch, parts, ONE)
        part = Div (padded, divisors)
    """


# `drawn` is the shape of a part's draws.
_SHARING: Final = """
    shared_axes = Constant <value_ints: ints = @shared_axes> ()
    # The extra entry matches no axis, and keeps the list from being empty.
    shared_list = Concat <axis = 0> (shared_axes, END)
    shared_column = Unsqueeze (shared_list, V1)
    from_front = Add (axes, rank)
    named_from_end = Equal (shared_column, axes)
    named_from_front = Equal (shared_column, from_front)
    matches = Or (named_from_end, named_from_front)
    choices = Where (matches, ONE, part)
    drawn = ReduceMin <keepdims = 0> (choices, V0)
"""


def _draw(needs: Needs, ratio: str) -> str:
    """The draws of each part, compared with the ratio: `flags` [parts, draws / width, width]."""
    return f"""
        count = Shape <end = 1> (keys)
        {_layout(needs)}
        {_SHARING if needs.shared else "drawn = Identity (part)"}
        {_attribute("site")}
        scaled = Mul ({ratio}, DRAWS_FLOAT)
        rounded = Round (scaled)
        unbounded = Cast <to = 6> (rounded)
        least = Min (unbounded, LOW)
        centred = Sub (least, MIDDLE_DRAW)
        least_high = Mul (centred, BASE)

        leading = Slice (drawn, V0, BACK3)
        flattened = ReduceProd (leading)
        trailing = Slice (drawn, BACK3, END)
        lengths = Concat <axis = 0> (flattened, trailing)
        filled_up = Add (lengths, LAST_SEVEN)
        grid = Div (filled_up, LAST_BY_EIGHT)
        blocks = Expand (TRUE, grid)
        positions = NonZero (blocks)
        long_counters = Gather (positions, COUNTER_WORDS)
        counters = Cast <to = 6> (long_counters)
        {philox.WORDS}

        low = BitwiseAnd (words, LOW)
        # With the sign flipped, signed words are in the order of unsigned ones.
        high = BitwiseXor (words, SIGN)
        low_kept = GreaterOrEqual (low, least)
        high_kept = GreaterOrEqual (high, least_high)
        halves = Concat <axis = 0> (low_kept, high_kept)
        lanes = Gather (halves, LANES)
        interleaved = Transpose <perm = [1, 2, 0]> (lanes)
        rooms = Mul (grid, LAST_BY_EIGHT)
        by_line = Concat <axis = 0> (count, rooms)
        overlong = Reshape <allowzero = 1> (interleaved, by_line)
        width = Gather (drawn, BACK1)
        flags = Slice (overlong, V0, width, BACK1)
    """


def _join(needs: Needs, flags: str, part: str, shape: str, joined: str) -> str:
    """[parts, *part] -> `shape`. Parts that do not fill that shape make the runtime fail."""
    moves = f"""
        front_sizes = Where (before_batch, {part}, ONE)
        back_sizes = Where (before_batch, ONE, {part})
        front = ReduceProd (front_sizes)
        back = ReduceProd (back_sizes)
        split_shape = Concat <axis = 0> (count, front, back)
        split = Reshape <allowzero = 1> ({flags}, split_shape)
        moved = Transpose <perm = [1, 0, 2]> (split)
    """
    source = "moved" if needs.rows_inside else flags
    return f"{moves * needs.rows_inside} {joined} = Reshape <allowzero = 1> ({source}, {shape})"


_ALPHA_DIVISOR: Final = """
    square# = Mul (FLOOR#, FLOOR#)
    spread# = Mul (square#, p#)
    widened# = Add (spread#, UNIT#)
    variance# = Mul (widened#, rest#)
    deviation# = Sqrt (variance#)
    divisor# = Where (is_alpha, deviation#, unless_alpha#)
"""
_ALPHA_SHIFT: Final = """
    y# = If (shifts) <
        then_branch = shifted# () => (sum#) {
            lift# = Mul (FLOOR#, scale#)
            minus_rest# = Sub (p#, UNIT#)
            if_kept# = Mul (lift#, p#)
            if_dropped# = Mul (lift#, minus_rest#)
            offsets# = Where (kept, if_kept#, if_dropped#)
            sum# = Add (product#, offsets#)
        },
        else_branch = plain# () => (same#) { same# = Identity (product#) }
    >
"""


def _arithmetic(needs: Needs, element: int, result: str) -> str:
    """Its steps are those of the reference, one rounding each."""
    return f"""
        given# = Cast <to = {element}> (ratio)
        from_nil# = GreaterOrEqual (given#, NIL#)
        below_unit# = Less (given#, UNIT#)
        valid# = And (from_nil#, below_unit#)
        p# = Where (valid#, given#, NAN#)
        rest# = Sub (UNIT#, p#)
        unit# = Where (valid#, UNIT#, NAN#)
        unless_alpha# = Where (is_classic, unit#, rest#)
        {_ALPHA_DIVISOR * needs.alpha}
        scale# = Div (UNIT#, {"divisor#" if needs.alpha else "unless_alpha#"})
        idle# = Where (is_classic, rest#, unit#)
        factor# = Where (active, scale#, idle#)
        flags# = Cast <to = {element}> (kept)
        factors# = Mul (flags#, factor#)
        x# = Cast <to = {element}> (X)
        product# = Mul (x#, factors#)
        {_ALPHA_SHIFT * needs.alpha}
        {result} = CastLike ({"y#" if needs.alpha else "product#"}, X)
    """.replace("#", "64" if element == TensorProto.DOUBLE else "32")


def _scale(needs: Needs, forward: bool) -> str:
    """A ratio outside [0, 1) gives NaN, as on CUDA: a function has no way to raise an error."""
    alpha = f"is_alpha = Equal (variant, ALPHA) shifts = And (is_alpha, {'active' if forward else 'FALSE'})"
    either = f"""
        narrowed = CastLike (TINY, X)
        probe = Cast <to = 11> (narrowed)
        is_double = Greater (probe, NIL64)
        Y = If (is_double) <
            then_branch = in_float64 () => (wide) {{ {_arithmetic(needs, TensorProto.DOUBLE, "wide")} }},
            else_branch = in_float32 () => (narrow) {{ {_arithmetic(needs, TensorProto.FLOAT, "narrow")} }}
        >
    """
    body = either if needs.double else _arithmetic(needs, TensorProto.FLOAT, "Y")
    return f"{_attribute('variant')} is_classic = Equal (variant, CLASSIC) {alpha * needs.alpha} {body}"


def _multiplying(name: str, needs: Needs) -> Definition:
    whole = "own = Equal (drawn, part) padded_whole = Where (own, padded, ONE) whole = Slice (padded_whole, V4, END)"
    joined = _join(needs, "flags", "drawn", "whole" if needs.shared else "shape", "joined" if needs.idle else "kept")
    draw = f"{_draw(needs, 'ratio')} {whole * needs.shared} {joined}"
    switched = f"""
        kept = If (active) <
            then_branch = draw () => (joined) {{ {draw} }},
            else_branch = idle () => (all) {{
                sizes = Shape (X)
                dimensions = Shape (sizes)
                singles = Expand (ONE, dimensions)
                all = Expand (TRUE, singles)
            }}
        >
    """
    body = f"{switched if needs.idle else draw} {_scale(needs, name == schema.DROPOUT)}"
    return _define(name, f"{_ATTRIBUTES} (X, ratio, keys, active) => (Y)", body)


_MASK: Final = _define(
    schema.DROPOUT_MASK,
    f"{_ATTRIBUTES} (X, ratio, keys, active) => (mask)",
    f"""
    effective = Where (active, ratio, NIL32)
    {_draw(Needs(), "effective")}
    drawn_shape = Concat <axis = 0> (count, drawn)
    part_shape = Concat <axis = 0> (count, part)
    shaped = Reshape <allowzero = 1> (flags, drawn_shape)
    spread = Expand (shaped, part_shape)
    # X's own size makes this fail unless the parts are equal.
    total = ReduceProd (padded)
    rounded_up = Add (total, parts)
    numerator = Sub (rounded_up, ONE)
    size = Div (numerator, parts)
    flat_shape = Concat <axis = 0> (count, size)
    flat = Reshape <allowzero = 1> (spread, flat_shape)
    filled = Add (size, SEVEN)
    bytes = Div (filled, EIGHT)
    room = Mul (bytes, EIGHT)
    spare = Sub (room, size)
    spare_shape = Concat <axis = 0> (count, spare)
    padding = Expand (FALSE, spare_shape)
    whole_bytes = Concat <axis = 1> (flat, padding)
    byte_shape = Concat <axis = 0> (count, bytes, V8)
    by_byte = Reshape <allowzero = 1> (whole_bytes, byte_shape)
    numbers = Cast <to = 6> (by_byte)
    weighted = Mul (numbers, BITS)
    sums = ReduceSum <keepdims = 0> (weighted, V2)
    mask = Cast <to = 2> (sums)
    """,
)

_APPLY: Final = _define(
    schema.DROPOUT_APPLY,
    f"{_ATTRIBUTES} (X, ratio, mask, active) => (Y)",
    f"""
    count = Shape <end = 1> (mask)
    {_layout(Needs())}
    numbers = Cast <to = 6> (mask)
    column = Unsqueeze (numbers, V2)
    bits = BitwiseAnd (column, BITS)
    set = Greater (bits, NO_BITS)
    size = ReduceProd (part)
    filled = Add (size, SEVEN)
    bytes = Div (filled, EIGHT)
    room = Mul (bytes, EIGHT)
    flat_shape = Concat <axis = 0> (count, room)
    flat = Reshape <allowzero = 1> (set, flat_shape)
    flags = Slice (flat, V0, size, V1)
    {_join(Needs(), "flags", "part", "shape", "joined")}
    idle = Not (active)
    kept = Or (joined, idle)
    {_scale(Needs(), forward=False)}
    """,
)


def _seed(opset: int) -> Definition:
    """Three digits of 21 bits, which a float32 holds exactly. From opset 22, onnxruntime draws only in Dropout."""
    uniform = "draws = RandomUniform <shape = [3], high = 2097152.0> ()"
    tossed = """
        ignored, heads = Dropout (COINS, HALF, TRUE)
        bits = Cast <to = 1> (heads)
        draws = MatMul (bits, BITS)
    """
    body = """
        digits = Cast <to = 7> (draws)
        first = Gather (digits, ZERO)
        second = Gather (digits, ONE)
        third = Gather (digits, TWO)
        raised = Mul (first, BASE)
        pair = Add (raised, second)
        raised_pair = Mul (pair, BASE)
        value = Add (raised_pair, third)
    """
    constants: dict[str, object] = {"BASE": np.int64(2**21), "TWO": np.int64(2), "HALF": np.float32(0.5)}
    constants |= {"COINS": np.ones((3, 21), np.float32), "BITS": 2 ** np.arange(21, dtype=np.float32)}
    text = (uniform if opset < 22 else tossed) + body
    return Definition(schema.DOMAIN, schema.SEED, 9, "<seed> () => (value)", text, {**_CONSTANTS, **constants})


def definitions(needs: Needs, opset: int) -> tuple[Definition, ...]:
    return _multiplying(schema.DROPOUT, needs), _multiplying(schema.DROPOUT_GRAD, needs), _MASK, _APPLY, _seed(opset)
