"""The operators of `ai.onnxdrop` in standard operators, with the masks and values of `onnxdrop.reference`.

One body serves every rank, so shapes are handled as vectors, with four 1s in front. No size is left for Reshape to
infer, since tensors may be empty. The functions are written for the nodes that the model has: an If that none of them
needs is left out, as onnxruntime takes long to fold one away.
"""

from collections.abc import Iterable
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
    **{name: np.int64(value) for name, value in {"ZERO": 0, "ONE": 1, "SEVEN": 7, "EIGHT": 8}.items()},
    **{f"V{value}": _vector(value) for value in range(5)},
    **{f"BACK{value}": _vector(-value) for value in range(1, 4)},
    "V8": _vector(8),
    "END": _vector(2**31 - 1),
    "ONES": _vector(1, 1, 1, 1),
    "LAST_BY_EIGHT": _vector(1, 1, 1, 8),
    "LAST_SEVEN": _vector(0, 0, 0, 7),
    "AXES_012": _vector(0, 1, 2),
    "AXES_123": _vector(1, 2, 3),
    "AXES_023": _vector(0, 2, 3),
    "AXES_013": _vector(0, 1, 3),
    "LOW_DRAW": np.int32(0xFFFF),
    "SIGN": np.int32(-(2**31)),
    "MIDDLE_DRAW": np.int32(32768),
    "DRAWS": np.int32(65536),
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


# `axes` numbers the padded axes from the end, as `batch` does. `count` is the number of parts, as a vector.
_LAYOUT: Final = f"""
    {_attribute("batch_axis")}
    shape = Shape (X)
    rank = Size (shape)
    padded = Concat <axis = 0> (ONES, shape)
    padded_rank = Size (padded)
    lowest = Neg (padded_rank)
    axes = Range (lowest, ZERO, ONE)
    from_end = Less (batch_axis, ZERO)
    turned = Sub (batch_axis, rank)
    batch = Where (from_end, batch_axis, turned)
    is_batch = Equal (axes, batch)
    before_batch = Less (axes, batch)
    parts = Max (count, ONE)
    divisors = Where (is_batch, parts, ONE)
    part = Div (padded, divisors)
"""

# `drawn` is the shape of a part's draws, and `whole` that of all parts' draws, with the rank of X.
_SHARING: Final = """
    shared_axes = Constant <value_ints: ints = @shared_axes> ()
    # The extra entry matches no axis, and keeps the list from being empty.
    shared_list = Concat <axis = 0> (shared_axes, END)
    shared_from_end = Less (shared_list, ZERO)
    shared_turned = Sub (shared_list, rank)
    shared = Where (shared_from_end, shared_list, shared_turned)
    shared_column = Unsqueeze (shared, V1)
    matches = Equal (shared_column, axes)
    match_counts = Cast <to = 6> (matches)
    any_match = ReduceMax <keepdims = 0> (match_counts, V0)
    is_shared = Cast <to = 9> (any_match)
    drawn = Where (is_shared, ONE, part)
"""

# The draws of each part, compared with the ratio: key [2, parts, 1] -> kept [parts, draws / width, width].
_DRAW: Final = _define(
    "Draw",
    "(drawn, ratio, key) => (kept)",
    """
    scaled = Mul (ratio, DRAWS_FLOAT)
    rounded = Round (scaled)
    unbounded = Cast <to = 6> (rounded)
    least = Min (unbounded, LOW_DRAW)
    centred = Sub (least, MIDDLE_DRAW)
    least_high = Mul (centred, DRAWS)

    leading = Slice (drawn, V0, BACK3)
    flattened = ReduceProd (leading)
    trailing = Slice (drawn, BACK3, END)
    sizes = Concat <axis = 0> (flattened, trailing)
    filled = Add (sizes, LAST_SEVEN)
    grid = Div (filled, LAST_BY_EIGHT)
    count = Shape <start = 1, end = 2> (key)
    blocks = ReduceProd (grid)
    size3, size2, size1, size0 = Split <num_outputs = 4> (grid)
    """
    + "".join(
        f"""
        limit{word} = Squeeze (size{word}, V0)
        range{word} = Range (ZERO, limit{word}, ONE)
        line{word} = Unsqueeze (range{word}, AXES_{"".join(str(axis) for axis in range(4) if axis != 3 - word)})
        counter{word} = Expand (line{word}, grid)
        """
        for word in range(4)
    )
    + """
    long_grid = Concat <axis = 0> (counter0, counter2, counter1, counter3)
    short_grid = Cast <to = 6> (long_grid)
    by_pair = Concat <axis = 0> (V4, V1, blocks)
    counter = Reshape <allowzero = 1> (short_grid, by_pair)
    by_part = Concat <axis = 0> (V4, count, blocks)
    counters = Expand (counter, by_part)
    even_counter, odd_counter = Split <num_outputs = 2> (counters)
    even, odd = ai.onnxdrop.Philox (even_counter, odd_counter, key)

    words = Concat <axis = 1> (even, odd)
    all_blocks = Mul (count, blocks)
    by_word = Concat <axis = 0> (V4, V1, all_blocks)
    ordered = Reshape <allowzero = 1> (words, by_word)
    low = BitwiseAnd (ordered, LOW_DRAW)
    # With the sign flipped, signed words are in the order of unsigned ones.
    high = BitwiseXor (ordered, SIGN)
    low_kept = GreaterOrEqual (low, least)
    high_kept = GreaterOrEqual (high, least_high)
    halves = Concat <axis = 1> (low_kept, high_kept)
    by_draw = Concat <axis = 0> (V8, all_blocks)
    lanes = Reshape <allowzero = 1> (halves, by_draw)
    interleaved = Transpose <perm = [1, 0]> (lanes)

    outer = Slice (grid, V0, V3)
    lines = ReduceProd (outer)
    room = Mul (size0, EIGHT)
    by_line = Concat <axis = 0> (count, lines, room)
    overlong = Reshape <allowzero = 1> (interleaved, by_line)
    width = Slice (drawn, BACK1, END)
    kept = Slice (overlong, V0, width, V2)
    """,
)


def _join(flags: str, part: str, shape: str, joined: str) -> str:
    """[parts, *part] -> `shape`. Parts that do not fill that shape make the runtime fail."""
    return f"""
        front_sizes = Where (before_batch, {part}, ONE)
        back_sizes = Where (before_batch, ONE, {part})
        front = ReduceProd (front_sizes)
        back = ReduceProd (back_sizes)
        split_shape = Concat <axis = 0> (count, front, back)
        split = Reshape <allowzero = 1> ({flags}, split_shape)
        moved = Transpose <perm = [1, 0, 2]> (split)
        {joined} = Reshape <allowzero = 1> (moved, {shape})
    """


class Needs(NamedTuple):
    """What some node of the model may be."""

    idle: bool = True
    alpha: bool = True
    double: bool = True

    @classmethod
    def of(cls, nodes: Iterable[Node], types: Types) -> "Needs":
        scaling = [node for node in nodes if node.is_own(schema.DROPOUT, schema.DROPOUT_GRAD, schema.DROPOUT_APPLY)]
        makers = [switch.producer if (switch := node.input(3)) else None for node in scaling]
        stored = [maker.literal("value") if maker and maker.is_standard("Constant") else None for maker in makers]
        return cls(
            not all(isinstance(each, TensorProto) and numpy_helper.to_array(each).all() for each in stored),
            any(node.literal(schema.VARIANT, 0) in (ALPHA, None) for node in scaling),
            any(types.element(node.outputs[0]) in (TensorProto.UNDEFINED, TensorProto.DOUBLE) for node in scaling),
        )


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
        {"idle# = Where (is_classic, rest#, unit#) factor# = Where (active, scale#, idle#)" * needs.idle}
        flags# = Cast <to = {element}> (kept)
        factors# = Mul (flags#, {"factor#" if needs.idle else "scale#"})
        x# = Cast <to = {element}> (X)
        product# = Mul (x#, factors#)
        {_ALPHA_SHIFT * needs.alpha}
        {result} = CastLike ({"y#" if needs.alpha else "product#"}, X)
    """.replace("#", "64" if element == TensorProto.DOUBLE else "32")


def _scale(needs: Needs) -> Definition:
    """A ratio outside [0, 1) gives NaN, as on CUDA: a function has no way to raise an error."""
    alpha = "is_alpha = Equal (variant, ALPHA) may_shift = And (is_alpha, forward) shifts = And (may_shift, active)"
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
    signature = "(X, kept, ratio, active, variant, forward) => (Y)"
    return _define("Scale", signature, f"is_classic = Equal (variant, CLASSIC) {alpha * needs.alpha} {body}")


_KEYED_DRAW: Final = f"""
    count = Shape <end = 1> (keys)
    {_LAYOUT}
    {_SHARING}
    {_attribute("site")}
    key = ai.onnxdrop.PartKeys (keys, site)
"""


def _multiplying(name: str, forward: str, needs: Needs) -> Definition:
    draw = f"""
        {_KEYED_DRAW}
        flags = ai.onnxdrop.Draw (drawn, ratio, key)
        padded_whole = Where (is_shared, ONE, padded)
        whole = Slice (padded_whole, V4, END)
        {_join("flags", "drawn", "whole", "joined" if needs.idle else "kept")}
    """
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
    scale = f"{_attribute('variant')} Y = ai.onnxdrop.Scale (X, kept, ratio, active, variant, {forward})"
    return _define(
        name, f"{_ATTRIBUTES} (X, ratio, keys, active) => (Y)", f"{switched if needs.idle else draw} {scale}"
    )


_MASK: Final = _define(
    schema.DROPOUT_MASK,
    f"{_ATTRIBUTES} (X, ratio, keys, active) => (mask)",
    f"""
    {_KEYED_DRAW}
    effective = Where (active, ratio, NIL32)
    flags = ai.onnxdrop.Draw (drawn, effective, key)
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
    {_LAYOUT}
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
    {_join("flags", "part", "shape", "joined")}
    idle = Not (active)
    kept = Or (joined, idle)
    {_attribute("variant")}
    Y = ai.onnxdrop.Scale (X, kept, ratio, active, variant, FALSE)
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
    """Each comes after those that it calls."""
    both = (_multiplying(schema.DROPOUT, "TRUE", needs), _multiplying(schema.DROPOUT_GRAD, "FALSE", needs))
    return (*philox.DEFINITIONS, _DRAW, _scale(needs), *both, _MASK, _APPLY, _seed(opset))
