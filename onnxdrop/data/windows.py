"""Cutting a long text into the overlapping windows that a tagger reads."""

import re
from collections.abc import Iterator
from typing import Final

import numpy as np

from onnxdrop.signature import Array

# Taggers are mostly tuned on sentences, and grow worse towards the end of a long input.
TAGGING_LENGTH: Final = 128
_SENTENCE_END: Final = re.compile(r"""[.!?]["')\]\u201d\u2019]*\s|[\n\u3002\uff01\uff1f]""")


def tagging_windows(text: str, firsts: Array, spans: Array, room: int) -> Iterator[range]:
    """Ranges of at most `room` tokens. They begin and end with a sentence if one is near, or else with a word.

    Args:
        firsts: the first token of each word, and then the number of tokens.
        spans: each word's start and end in the text.
    """
    ends = [found.end() for found in _SENTENCE_END.finditer(text)]
    sentences, total = np.unique(firsts[np.searchsorted(spans[:, 0], ends)]), int(firsts[-1])

    def last_break(least: int, most: int) -> int:
        for breaks in (sentences, firsts):
            if (at := np.searchsorted(breaks, most, "right")) and breaks[at - 1] >= least:
                return int(breaks[at - 1])
        return most

    start = 0
    while start + room < total:
        stop = last_break(start + max(room * 3 // 4, 1), start + room)
        yield range(start, stop)
        start = last_break(start + max(room // 3, 1), max(stop - room // 4, start + 1))
    yield range(start, total)
