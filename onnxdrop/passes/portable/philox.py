"""Philox4x32-10 and the derivation of a part's key, in standard operators.

Some runtimes, such as OpenVINO, hold every integer in 32 bits and divide in float32. So words are int32, a product's
upper half is put together from 16-bit pieces, and only multiples of 65536 are divided. Words travel in pairs along axis
0, and the rounds are a Loop: a file loads in a time that follows its number of nodes.
"""

from typing import Final

import numpy as np

from onnxdrop import schema
from onnxdrop.passes.portable.definition import Definition
from onnxdrop.reference.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

# The first opset with bitwise operators.
OPSET: Final = 18


def _pair(words: object) -> object:
    return np.array(words, np.int64).astype(np.int32).reshape(2, 1, 1)


# A multiplier is 2^32 + 2^16 * upper + lower, with both pieces in the range of int16.
_FACTORS: Final = np.array(MULTIPLIERS[::-1])
_LOWER: Final = _FACTORS.astype(np.int16)
# Keeps the middle sum within int32.
_LIFT: Final = 1 << 14

_CONSTANTS: Final = {
    "FACTORS": _pair(_FACTORS),
    "LOWER": _pair(_LOWER),
    "UPPER": _pair((_FACTORS - _LOWER - 2**32) >> 16),
    "LIFTED": np.int32(_LIFT << 16),
    "LIFT": np.int32(_LIFT),
    "KEY_STEPS": _pair(KEY_STEPS),
    "ROUNDS": np.int64(ROUNDS),
    "TRUE": np.True_,
    "LOW": np.int32(0xFFFF),
    "HIGH": np.int32(-0x10000),
    "BASE": np.int32(0x10000),
    "LONG_HIGH": np.int64(-0x10000),
    "LONG_BASE": np.int64(0x10000),
    "V0": np.array([0], np.int64),
    "SWAP": np.array([1, 0], np.int64),
    "EVEN": np.array([0, 2], np.int64),
    "ODD": np.array([1, 3], np.int64),
}


def _shift(value: str, result: str, width: str = "") -> str:
    """Right by 16 bits, keeping the sign."""
    return f"{result}_whole = BitwiseAnd ({value}, {width}HIGH) {result} = Div ({result}_whole, {width}BASE)"


# Counter words (0, 2) and (1, 3) as [2, parts, blocks], and the key's two words as [2, parts, 1].
_PHILOX: Final = Definition(
    schema.DOMAIN,
    "Philox",
    OPSET,
    "(first_even, first_odd, first_key) => (last_even, last_odd)",
    f"""
    last_even, last_odd, last_key = Loop (ROUNDS, TRUE, first_even, first_odd, first_key) <
        body = round (int64 number, bool going, int32[2, ?, ?] even, int32[2, ?, ?] odd, int32[2, ?, ?] key) => (
            bool still_going, int32[2, ?, ?] next_even, int32[2, ?, ?] next_odd, int32[2, ?, ?] next_key
        ) {{
            x = Gather (even, SWAP)
            next_odd = Mul (x, FACTORS)
            low = BitwiseAnd (x, LOW)
            {_shift("x", "signed_high")}
            high = BitwiseAnd (signed_high, LOW)
            bottom = Mul (low, LOWER)
            {_shift("bottom", "carry")}
            one_cross = Mul (low, UPPER)
            other_cross = Mul (high, LOWER)
            lifted = Add (one_cross, LIFTED)
            crosses = Add (lifted, other_cross)
            middle = Add (crosses, carry)
            {_shift("middle", "lifted_carry")}
            middle_carry = Sub (lifted_carry, LIFT)
            top = Mul (high, UPPER)
            carried = Add (top, middle_carry)
            upper_half = Add (carried, x)
            mixed = BitwiseXor (upper_half, odd)
            next_even = BitwiseXor (mixed, key)
            next_key = Add (key, KEY_STEPS)
            still_going = Identity (going)
        }}
    >
    """,
    _CONSTANTS,
)

# keys [parts, 4] -> key [2, parts, 1]
_PART_KEYS: Final = Definition(
    schema.DOMAIN,
    "PartKeys",
    OPSET,
    "(keys, site) => (key)",
    f"""
    parts = Shape <end = 1> (keys)
    single = Constant <value_ints = [1]> ()
    column = Concat <axis = 0> (parts, single)
    sites = Expand (site, column)
    table = Concat <axis = 1> (keys, sites)
    lower = Unsqueeze (table, V0)
    {_shift("lower", "middle", "LONG_")}
    {_shift("middle", "upper", "LONG_")}
    long_halves = Concat <axis = 0> (lower, upper)
    halves = Cast <to = 6> (long_halves)
    seed, row, sample, stream, place = Split <axis = 2, num_outputs = 5> (halves)

    counter = Concat <axis = 0> (row, sample)
    even = Gather (counter, EVEN)
    odd = Gather (counter, ODD)
    a_even, a_odd = ai.onnxdrop.Philox (even, odd, seed)
    a = Concat <axis = 0> (a_even, a_odd)
    a01 = Gather (a, EVEN)
    a23 = Gather (a, ODD)

    mixed = BitwiseXor (stream, a23)
    second_counter = Concat <axis = 0> (mixed, place)
    second_even = Gather (second_counter, EVEN)
    second_odd = Gather (second_counter, ODD)
    b_even, b_odd = ai.onnxdrop.Philox (second_even, second_odd, a01)
    b = Concat <axis = 0> (b_even, b_odd)
    key = Gather (b, EVEN)
    """,
    _CONSTANTS,
)

DEFINITIONS: Final = (_PHILOX, _PART_KEYS)
