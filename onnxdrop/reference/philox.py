"""Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011), and the keys made from it."""

from collections.abc import Sequence
from typing import Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

# 32-bit words are held in uint64, so that a product fits.
Words = NDArray[np.uint64]

MULTIPLIERS: Final = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS: Final = (0x9E3779B9, 0xBB67AE85)
ROUNDS: Final = 10

_LOW: Final = np.uint64(0xFFFFFFFF)
_HALF: Final = np.uint64(32)


def philox(counter: Sequence[ArrayLike], key: Sequence[ArrayLike]) -> tuple[Words, Words, Words, Words]:
    """Four output words from four counter words and two key words, which broadcast and are taken modulo 2^32."""
    c0, c1, c2, c3, k0, k1 = (np.asarray(word).astype(np.uint64) & _LOW for word in (*counter, *key))
    for _ in range(ROUNDS):
        p0, p1 = c0 * np.uint64(MULTIPLIERS[0]), c2 * np.uint64(MULTIPLIERS[1])
        c0, c1, c2, c3 = (p1 >> _HALF) ^ c1 ^ k0, p1 & _LOW, (p0 >> _HALF) ^ c3 ^ k1, p0 & _LOW
        k0, k1 = (k0 + np.uint64(KEY_STEPS[0])) & _LOW, (k1 + np.uint64(KEY_STEPS[1])) & _LOW
    return c0, c1, c2, c3


def part_keys(keys: ArrayLike, site: int) -> tuple[Words, Words]:
    """The two key words of each part, from its (seed, row, sample, stream): int64 [R, 4] -> [R], [R]."""
    seed, row, sample, stream = (_halves(field) for field in np.asarray(keys).T)
    a = philox((*row, *sample), seed)
    b = philox((stream[0] ^ a[2], stream[1] ^ a[3], *_halves(site)), a[:2])
    return b[0], b[1]


def seed_value(seed: int, run: int) -> NDArray[np.int64]:
    """What a Seed node with the attribute `seed` gives on its run number `run`, counted from 0."""
    low, high, _, _ = philox((*_halves(run), 0, 0), _halves(seed))
    return np.asarray(low | high << _HALF).astype(np.int64)


def _halves(value: ArrayLike) -> tuple[Words, Words]:
    bits = np.asarray(value, np.int64).astype(np.uint64)
    return bits & _LOW, bits >> _HALF
