"""Philox4x32-10 and the derivation of a part's key, in standard operators.

Words are held in int64, the one 64-bit type that every runtime multiplies; only the shift needs uint64. A word's upper
half may hold anything until it is multiplied. Words travel in pairs along axis 0, which halves the number of nodes.
"""

from typing import Final

import numpy as np

from onnxdrop import schema
from onnxdrop.passes.portable.definition import Definition
from onnxdrop.reference.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

# The first opset with bitwise operators.
OPSET: Final = 18

_CONSTANTS: Final = {
    "MULTIPLIERS": np.array(MULTIPLIERS[::-1], np.int64).reshape(2, 1, 1),
    "KEY_STEPS": np.outer(range(ROUNDS), KEY_STEPS).astype(np.int64).reshape(-1, 1, 1),
    "KEY_COPIES": np.tile(np.arange(2, dtype=np.int64), ROUNDS),
    "LOW": np.int64(0xFFFFFFFF),
    "HALF": np.uint64(32),
    "HALVES": np.array([0, 32], np.uint64).reshape(2, 1, 1),
    "SWAP": np.array([1, 0], np.int64),
    "EVEN": np.array([0, 2], np.int64),
    "ODD": np.array([1, 3], np.int64),
}


def _round(index: int) -> str:
    even, odd = ("last_even", "last_odd") if index == ROUNDS - 1 else (f"even{index + 1}", f"odd{index + 1}")
    return f"""
        swapped{index} = Gather (even{index}, SWAP)
        word{index} = BitwiseAnd (swapped{index}, LOW)
        {odd} = Mul (word{index}, MULTIPLIERS)
        product{index} = Cast <to = 13> ({odd})
        shifted{index} = BitShift <direction = "RIGHT"> (product{index}, HALF)
        high{index} = Cast <to = 7> (shifted{index})
        mixed{index} = BitwiseXor (high{index}, odd{index})
        {even} = BitwiseXor (mixed{index}, key{index})
    """


# Counter words (0, 2) and (1, 3), and the key's two words, as [2, parts or 1, blocks or 1].
_PHILOX: Final = Definition(
    schema.DOMAIN,
    "Philox",
    OPSET,
    "(even0, odd0, key) => (last_even, last_odd)",
    f"""
    copies = Gather (key, KEY_COPIES)
    schedule = Add (copies, KEY_STEPS)
    {", ".join(f"key{index}" for index in range(ROUNDS))} = Split <num_outputs = {ROUNDS}> (schedule)
    {"".join(map(_round, range(ROUNDS)))}
    """,
    _CONSTANTS,
)

# keys [parts, 4] -> key [2, parts, 1]
_PART_KEYS: Final = Definition(
    schema.DOMAIN,
    "PartKeys",
    OPSET,
    "(keys, site) => (key)",
    """
    unsigned = Cast <to = 13> (keys)
    shifted = BitShift <direction = "RIGHT"> (unsigned, HALVES)
    halves = Cast <to = 7> (shifted)
    seed, row, sample, stream = Split <axis = 2, num_outputs = 4> (halves)
    site_unsigned = Cast <to = 13> (site)
    site_shifted = BitShift <direction = "RIGHT"> (site_unsigned, HALVES)
    site_halves = Cast <to = 7> (site_shifted)

    counter = Concat <axis = 0> (row, sample)
    even = Gather (counter, EVEN)
    odd = Gather (counter, ODD)
    a_even, a_odd = ai.onnxdrop.Philox (even, odd, seed)
    a = Concat <axis = 0> (a_even, a_odd)
    a01 = Gather (a, EVEN)
    a23 = Gather (a, ODD)

    mixed = BitwiseXor (stream, a23)
    shape = Shape (mixed)
    sites = Expand (site_halves, shape)
    second_counter = Concat <axis = 0> (mixed, sites)
    second_even = Gather (second_counter, EVEN)
    second_odd = Gather (second_counter, ODD)
    b_even, b_odd = ai.onnxdrop.Philox (second_even, second_odd, a01)
    b = Concat <axis = 0> (b_even, b_odd)
    key = Gather (b, EVEN)
    """,
    _CONSTANTS,
)

DEFINITIONS: Final = (_PHILOX, _PART_KEYS)
