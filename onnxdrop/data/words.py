"""Finding a text's words and their characters from its tokens. From version 1.0, `tokenizers` gives no offsets.

Tokenizers change case, accents and spacing. So tokens are looked up in the text with all of that taken out of both.
"""

import bisect
import codecs
import functools
import json
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, Final

import numpy as np

from onnxdrop.signature import Array

# How far past the last token the next one is looked for, in characters.
_REACH: Final = 256
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE: Final = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES: Final = {byte: byte for byte in _PRINTABLE} | dict(enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256))
_BYTE_TOKEN: Final = re.compile(r"<0x([0-9A-F]{2})>")
_IDEOGRAPH: Final = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")
# Thai, Lao, Tibetan, Burmese, Khmer and kana have no spaces between words, so each token counts as one.
_UNSPACED: Final = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")
_WIDE_MARK: Final = re.compile("[\u3001-\u303f\uff01-\uff65]")
_SPACE: Final = "\u2581"


class LostError(Exception):
    """A token is not in the text, since the tokenizer rewrites it."""


class Words:
    """For the tokenizer that a tokenizer.json describes. `backend` is that tokenizer."""

    def __init__(self, document: dict[str, Any], backend: Any) -> None:
        model, self._token_of, self._id_of = document["model"], backend.id_to_token, backend.token_to_id
        self._prefix = model.get("continuing_subword_prefix") or ""
        self._suffix = model.get("end_of_word_suffix") or ""
        self._unknown = model.get("unk_token") if model.get("unk_id") is None else self._token_of(model["unk_id"])
        self._added = {each["content"] for each in document.get("added_tokens") or ()}
        splitting = json.dumps(document.get("pre_tokenizer"))
        self._byte_level = "ByteLevel" in splitting
        self._has_pieces = model.get("type") != "WordLevel"
        self._fuses = bool(model.get("fuse_unk")) or "unk_id" in model
        self._splits = "Whitespace" if '"Whitespace"' in splitting else "BERT" if "Bert" in splitting else None
        self._runs_to_space = self._has_pieces and not (
            self._prefix or self._suffix or self._splits or '"Punctuation"' in splitting
        )
        steps = document.get("normalizer") or {}
        self._keeps_accents = not (
            steps.get("lowercase") if steps.get("strip_accents") is None else steps["strip_accents"]
        )

    def find(self, text: str, ids: Sequence[int]) -> tuple[Array, Array]:
        """Each word's first token and then the number of tokens, and each word's start and end in the text."""
        firsts: list[int] = []
        spans: list[list[int]] = []
        opener = None
        for at, (token, start, end) in enumerate(self._located(text, ids)):
            if start == end:
                # A lone space belongs to the word that follows.
                opener = at if token == _SPACE else None
                continue
            if spans and self._continues(token, text, spans[-1][1], start):
                spans[-1][1] = max(end, spans[-1][1])
            else:
                firsts.append(at if opener is None else opener)
                spans.append([start, end])
            opener = None
        return np.array([*firsts, len(ids)], np.int64), np.array(spans, np.int64).reshape(-1, 2)

    def joined(self, text: str, spans: Array) -> Array:
        """Which of the words that `find` gave continue the one before, for the tokenizer.

        SentencePiece and byte-level BPE mark nothing but spaces, so their words run on through punctuation.
        """
        joined = np.zeros(len(spans), bool)
        if self._runs_to_space:
            for at in np.flatnonzero(spans[1:, 0] == spans[:-1, 1]) + 1:
                edge = text[spans[at, 0] - 1 : spans[at, 0] + 1]
                joined[at] = not any(each.search(edge) for each in (_IDEOGRAPH, _UNSPACED, _WIDE_MARK))
        return joined

    def _continues(self, token: str, text: str, last_end: int, start: int) -> bool:
        if self._prefix or not self._has_pieces:
            return self._has_pieces and token.startswith(self._prefix) and token != self._prefix
        edge = text[start - 1 : start + 1]
        return start < last_end or not (start > last_end or any(map(_parts_words, edge)) or _UNSPACED.search(edge))

    def _located(self, text: str, ids: Sequence[int]) -> Iterator[tuple[str, int, int]]:
        """Each token with its characters. One that holds nothing but spacing or accents has none."""
        parts = list(map(_bare, text))
        bare, places = "".join(parts), [at for at, part in enumerate(parts) for _ in part]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        cursor = last = 0
        for token in map(self._token_of, ids):
            piece = "".join(map(_bare, decoder.decode(self._bytes(token))))
            if token == self._unknown and not bare.startswith(piece, cursor):
                # An accent is a token of its own only after punctuation, and only if accents are kept.
                own = self._keeps_accents and last and _parts_words(text[last - 1])
                start, last = self._unknown_at(text, last if own else _past_accents(text, last))
                cursor = bisect.bisect_left(places, last)
                yield token, start, last
                continue
            if (found := bare.find(piece, cursor, cursor + _REACH + len(piece))) < 0:
                raise LostError(token)
            cursor = found + len(piece)
            # A token may end within a character, and then shares it with the next.
            stop = min(cursor + bool(decoder.getstate()[0]), len(bare))
            if stop == found:
                yield token, last, last
                continue
            last = places[stop - 1] + 1
            yield token, places[found], _past_accents(text, last)

    def _unknown_at(self, text: str, start: int) -> tuple[int, int]:
        """What an unknown token stands for, from `start` on: a word, a run of unknown characters, or one of them."""
        while start < len(text) and _is_blank(text[start]):
            start += 1
        end = min(start + 1, len(text))
        if self._has_pieces and not self._prefix:
            end = start
            while end < len(text) and (self._fuses or end == start) and self._is_unknown(text[end]):
                end += 1
        else:
            while end < len(text) and not text[end].isspace() and self._joins(text[start], text[end]):
                end += 1
        while end > start and _is_blank(text[end - 1]):
            end -= 1
        return start, end

    def _joins(self, first: str, other: str) -> bool:
        """Whether the tokenizer leaves two characters in one word, where no space lies between them."""
        if self._splits == "Whitespace":
            return len({each == "_" or unicodedata.category(each)[0] in "LMN" for each in (first, other)}) == 1
        return not self._splits or not (_parts_words(first) or _parts_words(other))

    def _is_unknown(self, character: str) -> bool:
        spellings = character, unicodedata.normalize("NFKC", character)[0]
        return not character.isspace() and all(self._id_of(each) is None for each in spellings)

    def _bytes(self, token: str) -> bytes:
        if token in self._added:
            return token.encode()
        token = (token.removeprefix(self._prefix) or token).removesuffix(self._suffix)
        if self._byte_level:
            return token.translate(_BYTES).encode("latin-1", "replace")
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return (token if self._prefix else token.replace(_SPACE, " ")).encode()


@functools.lru_cache(1 << 16)
def _bare(character: str) -> str:
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(each for each in folded if not _is_blank(each) and unicodedata.category(each) != "Mn")


def _is_blank(character: str) -> bool:
    return character.isspace() or character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf", "Co")


def _parts_words(character: str) -> bool:
    """It is a word by itself."""
    return (
        character in string.punctuation
        or unicodedata.category(character)[0] == "P"
        or bool(_IDEOGRAPH.match(character))
    )


def _past_accents(text: str, at: int) -> int:
    while at < len(text) and unicodedata.category(text[at]) == "Mn":
        at += 1
    return at
