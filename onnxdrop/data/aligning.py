"""Where the tokens and the words of a labelled row lie in a model's input."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxdrop.data.feed import Role
from onnxdrop.data.source import Batch, Source
from onnxdrop.data.words import LostError
from onnxdrop.signature import Array


@dataclass(frozen=True)
class Tokens:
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


def label_parts(source: Source) -> Iterator[Array]:
    """The label column as it is written, in runs of rows."""
    for feed in source._feeds:
        parts = (chunk[Role.LABEL] for chunk in feed.chunks(False) if Role.LABEL in chunk)
        if (first := next(parts, None)) is not None:
            yield first
            yield from parts
            return


def tokens_of(source: Source, batch: Batch) -> list[Tokens] | None:
    """For each row, unless nothing says which of its tokens are padding."""
    real = batch.inputs.get("attention_mask") if batch._real is None else batch._real
    if real is None or np.atleast_2d(real).shape[:-1] != batch.rows.shape:
        return None
    rows = [Tokens(len(flags), np.flatnonzero(flags)) for flags in np.atleast_2d(real)]
    if source._encoder is None or batch.texts is None:
        return rows
    name = source._encoder.inputs[0]
    ids = np.moveaxis(np.atleast_2d(batch.inputs[name]), source._specs[name].row_axis or 0, 0)
    return [_with_words(source, *each) for each in zip(rows, ids, batch.texts, strict=True)]


def _with_words(source: Source, row: Tokens, ids: Array, text: str) -> Tokens:
    assert source._encoder is not None
    tokenizer = source._encoder._tokenizer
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
        return Tokens(row.length, positions, None, own.start)
    starts, ends = np.array([word.span() for word in re.finditer(r"\S+", text)]).reshape(-1, 2).T
    # The tokenizer's words are finer, as it splits off punctuation. A word of control characters has no token.
    piece = np.searchsorted(spans[:, 0], starts)
    has_token = np.append(spans[:, 0], len(text))[piece] < ends
    words = np.where(has_token, np.append(positions, -1)[own.start + firsts[piece]], -1)
    return Tokens(row.length, positions, words, own.start)
