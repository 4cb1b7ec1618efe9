"""Which of a detector's outputs holds the boxes, the scores and the classes.

Each is told by its name, its type and its shape beside that of the boxes, so the number of detections changes nothing.
"""

import math
import re
from collections.abc import Mapping
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.signature import Array

_COUNT, _LABEL, _SCORE, _BOX, _OTHER = (
    re.compile(words, re.IGNORECASE)
    for words in ("num|count|valid", "label|class", "score|conf|prob|logit", "box", "hidden|embed|mark|point|kpt|mask")
)
_ROUNDING: Final = 1e-6


class Roles(NamedTuple):
    """The names of outputs.

    Attributes:
        table: the boxes; or, with no `scores`, the one table that holds everything.
        indices: NonMaxSuppression's own result, with an image, a class and a box in each line.
        valid: how many lines of a padded list are real.
    """

    table: str
    scores: str | None
    labels: str | None
    indices: str | None
    valid: str | None


def roles_of(outputs: Mapping[str, Array]) -> Roles | None:
    """None if they are no detector's, or if two outputs could equally be the scores."""
    count = next((name for name, each in outputs.items() if each.size == 1 and _COUNT.search(name)), None)
    rest = {name: each for name, each in outputs.items() if name != count and not _OTHER.search(name)}
    floats = {name: each for name, each in rest.items() if each.dtype.kind == "f"}
    rank = max((each.ndim for each in floats.values()), default=0)
    tables = [name for name, each in floats.items() if each.ndim >= 2 and (each.ndim == rank or _BOX.search(name))]
    boxes = [n for n in tables if floats[n].shape[-1] == 4 and not _SCORE.search(n) and not _LABEL.search(n)]
    apart = len(floats) > 1 and bool(boxes)
    if not apart and len(tables) != 1:
        return None
    table = max(boxes, key=lambda name: (bool(_BOX.search(name)), not are_scores(floats[name]))) if apart else tables[0]
    lead = rest.pop(table).shape[:-1]
    lines = math.prod(lead)
    vectors = {name: each for name, each in rest.items() if each.size == lines and each.ndim >= len(lead)}
    count = count or next((name for name, each in rest.items() if each.size == 1 and name not in vectors), None)
    integers = {name: each for name, each in rest.items() if each.dtype.kind in "iu" and name != count}
    indices = next((name for name, each in integers.items() if each.shape[-1:] == (3,) and each.shape != lead), None)
    whole = [name for name, each in vectors.items() if name != indices and not (each % 1).any()]
    named = [name for name in whole if name in integers or (_LABEL.search(name) and not _SCORE.search(name))]
    # A lone float output beside the boxes is the scores, whatever its name.
    named = [name for name in named if name in integers or len(floats) > 2 or not apart]
    scores = None
    if apart:
        fitting = [
            n for n in floats if n in rest and n not in (count, *named) and (n in vectors or lines in rest[n].shape)
        ]

        def likeness(name: str) -> tuple[bool, ...]:
            values = rest[name]
            shaped = (name in vectors) == bool(named)
            return bool(_SCORE.search(name)), are_scores(values), name not in whole, bool(values.any()), shaped

        ranked = sorted(fitting, key=likeness, reverse=True)
        if not ranked or (ranked[1:] and likeness(ranked[0]) == likeness(ranked[1]) and ranked[0] not in whole):
            return None
        scores = ranked[0]
    return Roles(table, scores, next((name for name in (*named, *whole) if name != scores), None), indices, count)


def are_scores(values: Array) -> bool:
    return bool(values.min(initial=0) >= -_ROUNDING and values.max(initial=0) <= 1 + _ROUNDING)


def background_of(scores: Array) -> int | None:
    """Of [candidates, classes]. What a softmax leaves over must go to a background, which comes first or last."""
    if scores.shape[1] < 2 or not np.allclose(scores.sum(axis=1), 1, atol=1e-2):
        return None
    return 0 if scores[:, 0].sum() >= scores[:, -1].sum() else scores.shape[1] - 1


def table_of(values: Array) -> Array:
    """Without the leading axes of size 1 that a batch adds."""
    while values.ndim > 2 and len(values) == 1:
        values = values[0]
    return values
