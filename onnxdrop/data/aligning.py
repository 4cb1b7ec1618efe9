"""Where the tokens and the words of a labelled row lie in a model's input."""

import re
from dataclasses import dataclass

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.data.source import Source
from onnxdrop.data.tokenizer import Tokenizer
from onnxdrop.data.words import LostError
from onnxdrop.signature import Array


@dataclass(frozen=True)
class TokenPositions:
    """One row. A position is -1 for what the model does not get.

    Attributes:
        length: of the input, with its padding.
        tokens: the position of each token of the whole text, with the special ones.
        words: the position of the first piece of each word between spaces, if the row is a single text.
        lead: how many special tokens come before the text.
    """

    length: int
    tokens: Array
    words: Array | None = None
    lead: int = 0


def tokens_of(source: Source, batch: Batch) -> list[TokenPositions] | None:
    """For each row, unless nothing says which of its tokens are padding."""
    if (real := batch.token_mask) is None:
        return None
    rows = [TokenPositions(len(flags), np.flatnonzero(flags)) for flags in real]
    encoder = source.opened.encoder
    if encoder is None or batch.texts is None:
        return rows
    name = encoder.inputs[0]
    ids = np.moveaxis(np.atleast_2d(batch.inputs[name]), source.opened.specs[name].row_axis or 0, 0)
    return [_with_words(encoder.tokenizer, *each) for each in zip(rows, ids, batch.texts, strict=True)]


def _with_words(tokenizer: Tokenizer, row: TokenPositions, ids: Array, text: str) -> TokenPositions:
    ((whole, own),) = tokenizer.whole([(text,)])
    surplus = max(len(whole.ids) - len(row.tokens), 0)
    # The text was cut at one of its ends. A pair of texts matches neither.
    for cut in (slice(own.stop - surplus, own.stop), slice(own.start, own.start + surplus)):
        kept = np.delete(np.arange(len(whole.ids)), cut)
        if np.array_equal(np.array(whole.ids)[kept], ids[row.tokens]):
            break
    else:
        return row
    positions = np.full(len(whole.ids), -1)
    positions[kept] = row.tokens
    try:
        firsts, spans = tokenizer.words(text, whole.ids[own.start : own.stop])
    except LostError:
        return TokenPositions(row.length, positions, None, own.start)
    starts, ends = np.array([word.span() for word in re.finditer(r"\S+", text)]).reshape(-1, 2).T
    # The tokenizer's words are finer, as it splits off punctuation. A word of control characters has no token.
    piece = np.searchsorted(spans[:, 0], starts)
    has_token = np.append(spans[:, 0], len(text))[piece] < ends
    words = np.where(has_token, np.append(positions, -1)[own.start + firsts[piece]], -1)
    return TokenPositions(row.length, positions, words, own.start)
