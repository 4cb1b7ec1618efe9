"""The operators of a product in 8 bits, in standard operators, with the bits of `onnxdrop.reference.int8`."""

from typing import Final

import numpy as np

from onnxdrop import schema
from onnxdrop.passes.portable.definition import Definition
from onnxdrop.reference import int8

# The first in which every reduction takes its axes as an input.
_OPSET: Final = 18
_CONSTANTS: Final = {
    "LAST": np.array([-1], np.int64),
    "TWO": np.array([2], np.int64),
    "PARTS": np.array([int8.PARTS], np.int64),
    "NO_PADS": np.zeros(3, np.int64),
    "ANY_PAIRS": np.array([-1, 2], np.int64),
    "FIRST": np.array([0], np.int64),
    "ZERO_OFFSET": np.int32(int8.ZERO_LEVEL),
    "BUTTERFLY": np.array([[1, 1], [1, -1]], np.float32),
    "ZERO": np.float32(0),
    "ZERO_LEVEL": np.float32(int8.ZERO_LEVEL),
    "TOP_LEVEL": int8.TOP_LEVEL,
    "LEAST_REACH": int8.LEAST_REACH,
}

_ROUNDS: Final = int8.PARTS.bit_length() - 1
# One round at a time, since a product with the whole matrix would add in an order of the runtime's choosing.
_ROUND: Final = """
    width{next} = Div (width{this}, TWO)
    form{next} = Concat <axis = 0> (ANY_PAIRS, width{next})
    halves{next} = Reshape (mixed{this}, form{next})
    mixed{next} = MatMul (BUTTERFLY, halves{next})
"""

_QUANTIZE: Final = f"""
    outer = Shape <end = -1> (X)
    depth = Shape <start = -1> (X)
    flat = Flatten <axis = -1> (X)
    negative = Neg (depth)
    missing = Mod (negative, PARTS)
    pads = Concat <axis = 0> (NO_PADS, missing)
    mixed0 = Pad (flat, pads)
    width0 = Add (depth, missing)
    {"".join(_ROUND.format(this=each, next=each + 1) for each in range(_ROUNDS))}
    form = Concat <axis = 0> (outer, width0)
    mixed = Reshape <allowzero = 1> (mixed{_ROUNDS}, form)
    sizes = Abs (mixed)
    largest = ReduceMax (sizes, LAST)
    reach = Max (largest, LEAST_REACH)
    # Zero for a finite row, and NaN for another. A maximum may skip a NaN.
    zeros = Sub (mixed, mixed)
    fault = ReduceSum (zeros, LAST)
    step = Div (reach, TOP_LEVEL)
    steps = Add (step, fault)
    factor = Div (TOP_LEVEL, reach)
    scaled = Mul (mixed, factor)
    rounded = Round (scaled)
    faulty = IsNaN (fault)
    whole = Where (faulty, ZERO, rounded)
    shifted = Add (whole, ZERO_LEVEL)
    levels = Cast <to = 2> (shifted)
"""

_RESCALE: Final = """
    real = Cast <to = 1> (sums)
    by_column = Mul (real, column_steps)
    by_row = Mul (by_column, row_steps)
    Y = Add (by_row, bias)
"""

_MULTIPLY: Final = f"""
    depth = Shape <start = -1> (levels)
    form = Concat <axis = 0> (depth, LAST)
    turned = Transpose <perm = [1, 3, 0, 2]> (panels)
    padded = Reshape (turned, form)
    columns = Shape (column_sums)
    weights = Slice (padded, FIRST, columns, LAST)
    shifted = MatMulInteger (levels, weights)
    offsets = Mul (column_sums, ZERO_OFFSET)
    sums = Sub (shifted, offsets)
    {_RESCALE}
"""
_STEPS: Final = "row_steps, column_steps, bias"

DEFINITIONS: Final = (
    Definition(schema.MC_DOMAIN, schema.QUANTIZE_ROWS, _OPSET, "(X) => (levels, steps)", _QUANTIZE, _CONSTANTS),
    Definition(schema.MC_DOMAIN, schema.RESCALE, _OPSET, f"(sums, {_STEPS}) => (Y)", _RESCALE, {}),
    Definition(
        schema.MC_DOMAIN,
        schema.MULTIPLY_LEVELS,
        _OPSET,
        f"(levels, panels, column_sums, {_STEPS}) => (Y)",
        _MULTIPLY,
        _CONSTANTS,
    ),
)
