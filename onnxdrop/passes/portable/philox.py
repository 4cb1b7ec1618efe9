"""Philox4x32-10 and the derivation of a part's key, in standard operators.

Some runtimes, such as OpenVINO, hold every integer in 32 bits and divide in float32. So words are int32, a product's
upper half is put together from 16-bit pieces, and only multiples of 65536 are divided. Words travel in pairs along axis
0, and Loops make the rounds and the stages: a file loads in a time that follows its number of nodes.
"""

from typing import Final

import numpy as np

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

# The rows of a stage's sources: the lower words of the key's fields, the site and 0, their upper words, and the last
# stage's result. A plan gives the two sources whose XOR is each counter word, and how many counters are drawn.
_SEED, _ROW, _SAMPLE, _STREAM, _SITE, _NONE, _UPPER, _LAST = 0, 1, 2, 3, 4, 5, 6, 12
_PLANS: Final = [
    [_ROW, _SAMPLE, _UPPER + _ROW, _UPPER + _SAMPLE, *[_NONE] * 4, 1],
    [_STREAM, _SITE, _UPPER + _STREAM, _UPPER + _SITE, _LAST + 1, _NONE, _LAST + 3, _NONE, 1],
    [*[_NONE] * 8, 2**31 - 1],
]

CONSTANTS: Final = {
    "FACTORS": _pair(_FACTORS),
    "LOWER": _pair(_LOWER),
    "UPPER": _pair((_FACTORS - _LOWER - 2**32) >> 16),
    "LIFTED": np.int32(_LIFT << 16),
    "LIFT": np.int32(_LIFT),
    "KEY_STEPS": _pair(KEY_STEPS),
    "ROUNDS": np.int64(ROUNDS),
    "LOW": np.int32(0xFFFF),
    "HIGH": np.int32(-0x10000),
    "BASE": np.int32(0x10000),
    "LONG_HIGH": np.int64(-0x10000),
    "LONG_BASE": np.int64(0x10000),
    "STAGES": np.int64(len(_PLANS)),
    "PLANS": np.array(_PLANS, np.int64),
    "ONE_AND_NONE": np.array([[1], [0]], np.int64),
    "PLAN_PARTS": np.array([8, 1], np.int64),
    "SEED": np.array([_SEED, _SEED, _UPPER + _SEED, _SEED], np.int64),
    "SWAP": np.array([1, 0], np.int64),
    "EVEN": np.array([0, 2], np.int64),
}


def _shift(value: str, result: str, width: str = "") -> str:
    """Right by 16 bits, keeping the sign."""
    return f"{result}_whole = BitwiseAnd ({value}, {width}HIGH) {result} = Div ({result}_whole, {width}BASE)"


# Counter words (0, 2) and (1, 3) as [2, parts, blocks], and the key's two words as [2, parts, 1].
_ROUNDS: Final = f"""
    last_even, last_odd, last_key = Loop (ROUNDS, TRUE, first_even, first_odd, first_key) <
        body = round (int64 number, bool going, int32[2, ?, ?] even, int32[2, ?, ?] odd, int32[2, ?, ?] key) => (
            bool still_going, int32[2, ?, ?] next_even, int32[2, ?, ?] next_odd, int32[2, ?, ?] next_key
        ) {{
            still_going = Identity (going)
            word = Gather (even, SWAP)
            next_odd = Mul (word, FACTORS)
            low_piece = BitwiseAnd (word, LOW)
            {_shift("word", "signed_piece")}
            high_piece = BitwiseAnd (signed_piece, LOW)
            bottom = Mul (low_piece, LOWER)
            {_shift("bottom", "carry")}
            one_cross = Mul (low_piece, UPPER)
            other_cross = Mul (high_piece, LOWER)
            lifted = Add (one_cross, LIFTED)
            crosses = Add (lifted, other_cross)
            middle = Add (crosses, carry)
            {_shift("middle", "lifted_carry")}
            middle_carry = Sub (lifted_carry, LIFT)
            top = Mul (high_piece, UPPER)
            carried = Add (top, middle_carry)
            upper_half = Add (carried, word)
            mixed = BitwiseXor (upper_half, odd)
            next_even = BitwiseXor (mixed, key)
            next_key = Add (key, KEY_STEPS)
        }}
    >
"""

# keys [parts, 4], site, and int32 counters [4, 1, blocks] -> words [4, parts, blocks], both in the order 0, 2, 1, 3.
# Two stages make a part's key, each keyed by the one before, and the third draws. The first counter is 0.
WORDS: Final = f"""
    by_field = Transpose (keys)
    site_and_none = Mul (site, ONE_AND_NONE)
    sites = Expand (site_and_none, count)
    columns = Concat <axis = 0> (by_field, sites)
    {_shift("columns", "halfway", "LONG_")}
    {_shift("halfway", "upper_words", "LONG_")}
    long_fields = Concat <axis = 0> (columns, upper_words)
    short_fields = Cast <to = 6> (long_fields)
    fields = Unsqueeze (short_fields, V2)
    seeded = Gather (fields, SEED)
    words = Loop (STAGES, TRUE, seeded) <
        body = stage (int64 step, bool staging, int32[4, ?, ?] before) => (bool again, int32[4, ?, ?] after) {{
            again = Identity (staging)
            plan = Gather (PLANS, step)
            places, reach = Split (plan, PLAN_PARTS)
            first_key = Gather (before, EVEN)
            sources = Concat <axis = 0> (fields, before)
            terms = Gather (sources, places)
            given_words, fed_words = Split <num_outputs = 2> (terms)
            base = BitwiseXor (given_words, fed_words)
            offsets_used = Slice (counters, V0, reach, V2)
            counter = BitwiseXor (base, offsets_used)
            first_even, first_odd = Split <num_outputs = 2> (counter)
            {_ROUNDS}
            after = Concat <axis = 0> (last_even, last_odd)
        }}
    >
"""
