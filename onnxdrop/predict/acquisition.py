"""Which rows to label next: how each method ranks them, and BatchBALD's choice of a whole set."""

from typing import Final

import numpy as np

from onnxdrop.graph.endings import LOG_PROBABILITIES, LOGITS
from onnxdrop.reference.philox import philox
from onnxdrop.signature import Array
from onnxdrop.tasks.common.findings import disagreement, entropy

POWER, BALD, BATCH_BALD, ENTROPY, MARGIN = METHODS = ("power", "bald", "batchbald", "entropy", "margin")
_SPREADS: Final = ("angular_spread", "std")
# The fields that a method can go by. The first that the output has counts.
MEASURES: Final = dict.fromkeys(METHODS, ("mutual_information", *_SPREADS)) | {ENTROPY: ("entropy", *_SPREADS)}

# BatchBALD follows this many ways in which the picks' labels may turn out.
_OUTCOMES: Final = 256
# S samples can tell at most log S nats apart. Past this share of that, the gains are noise, and a new set begins.
_SATURATED: Final = 0.75
_PIECE_VALUES: Final = 1 << 20
_LOGS: Final = (LOGITS, LOG_PROBABILITIES)


def margins(probs: Array) -> Array:
    """1 less the lead of the likeliest class over the next, for [rows, classes]."""
    second, first = np.partition(probs, -2, axis=1)[:, -2:].T
    return np.asarray(1 - (first - second))


def ranks(method: str, scores: Array, rows: Array, seed: int) -> Array:
    """The highest are picked. Gumbel noise on the logarithm draws rows in proportion to their scores.

    A row's noise follows from its number, so that no batching changes it (Kirsch et al., 2023, "Stochastic batch
    acquisition"). BatchBALD chooses among rows that are drawn so, as the very highest can all be near copies.
    """
    if method not in (POWER, BATCH_BALD):
        return scores
    high, low, _, _ = philox((rows, rows >> 32, 0, 0), (seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF))
    uniform = (high.astype(np.float64) * 2**20 + (low >> np.uint64(12)) + 0.5) / 2**52
    return np.asarray(np.log(np.maximum(scores, np.finfo(np.float64).tiny)) - np.log(-np.log(uniform)))


def distributions(values: Array, kind: str) -> Array:
    """A classifier's output of this kind, as probabilities along the last axis. One column is the second of two."""
    values = values.astype(np.float64)
    if values.shape[-1] == 1:
        chance = np.exp(-np.logaddexp(0, -values) if kind == LOGITS else values) if kind in _LOGS else values
        return np.concatenate([1 - chance, chance], -1)
    weights = np.exp(values - values.max(-1, keepdims=True)) if kind in _LOGS else values
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def batch_bald(probs: Array, count: int, seed: int) -> list[int]:
    """Of [rows, samples, classes] under shared masks, the rows that tell most together (Kirsch et al., 2019).

    Each pick is the row whose label adds most to what those of the earlier picks will say about the masks. So few
    samples soon have no more to tell, and a new set then begins. What lasts is the correlation of a row's samples
    with each pick's: only the share of its variation that the closest pick leaves unexplained counts towards its gain.
    """
    generator, samples = np.random.default_rng(seed % 2**64), probs.shape[1]
    own, picks = entropy(probs).mean(1), list[int]()
    # For each outcome of the labels so far: its chance, and the weight that it leaves to each sample.
    chances, weights = fresh = np.ones(1), np.full((1, samples), 1 / samples)
    alone = disagreement(probs.swapaxes(0, 1))
    swings = (probs - probs.mean(1, keepdims=True)).reshape(len(probs), -1)
    swings /= np.maximum(np.linalg.norm(swings, axis=1, keepdims=True), np.finfo(np.float64).tiny)
    unexplained = np.ones(len(probs))
    for _ in range(min(count, len(probs))):
        # Another pick can only lower a row's gain, so the rows that tell little even alone need no look.
        most = alone * unexplained
        order, gains = np.argsort(-most, kind="stable"), np.full(len(probs), -np.inf)
        order = order[~np.isin(order, picks)]
        step = min(max(_PIECE_VALUES // (len(chances) * probs.shape[2]), 1), 64)
        for part in (order[start : start + step] for start in range(0, len(order), step)):
            if most[part[0]] > gains.max():
                gains[part] = (entropy(weights @ probs[part]) @ chances - own[part]) * unexplained[part]
        picks.append(int(gains.argmax()))
        unexplained = np.minimum(unexplained, np.maximum(1 - np.square(swings @ swings[picks[-1]]), 0))
        joint = (weights[:, None] * probs[picks[-1]].T).reshape(-1, samples)
        likelihoods = joint.sum(1)
        chances = np.repeat(chances, probs.shape[2]) * likelihoods
        kept = np.flatnonzero(chances > 0)
        if len(kept) > _OUTCOMES:
            drawn = generator.choice(len(chances), _OUTCOMES, p=chances / chances.sum())
            kept, chances = np.unique(drawn), np.bincount(drawn, minlength=len(chances)) / _OUTCOMES
        chances, weights = chances[kept], joint[kept] / likelihoods[kept, None]
        if chances @ entropy(weights) < (1 - _SATURATED) * np.log(samples):
            chances, weights = fresh
    return picks
