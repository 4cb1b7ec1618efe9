"""A Hugging Face tokenizer, read alike by every version of the package `tokenizers`.

Its versions share the format of tokenizer.json and the plain encoding of a text, but not the calls that cut and pad.
So the package only ever encodes whole texts, and cutting and padding are done here.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxdrop.data.feed import reading
from onnxdrop.data.hub import find_file, load_config
from onnxdrop.data.words import Words
from onnxdrop.errors import InputError
from onnxdrop.extras import require
from onnxdrop.signature import Array

_DEFAULT_LENGTH = 512
# Where a tokenizer's config overrides its tokenizer.json, as in transformers.
_CONFIGURED = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}
_PAD_LEFT = ("llama", "codellama", "cohere", "gemma", "xlnet")
_AFTER_PADDING = re.compile("roberta|camembert|mpnet|longformer|data2vec|luke|xmod|ibert|^esm")
_TRIALS = ("a b", "A B", "The Café's  2,024 naïve\ttests!", "中文 ①")
_BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    type_ids: list[int]
    truncated: bool


class Tokenizer:
    """From a tokenizer.json or BERT's vocab.txt, their folder, or a Hugging Face name.

    Attributes:
        size: the number of tokens that it knows.
        limit: the most tokens that its model takes.
        pad_id: the id of its padding token, or 0 if it has none.
        pads_left: padding comes before the text.
    """

    def __init__(self, place: str) -> None:
        package = require("tokenizers", "text", "reading text")
        path = Path(place) if Path(place).is_file() else None
        for name, needed in (("tokenizer.json", False), ("vocab.txt", False), ("tokenizer.json", True)):
            path = path or find_file(place, name, "text", needed)
        if path is None:
            raise InputError(
                f"found no tokenizer.json or vocab.txt in {place}. Check the name and the connection, "
                "or give the path of a tokenizer.json."
            )
        self._place = place
        config = self._config = self._companion("tokenizer_config.json")
        with reading(path, "a tokenizer"):
            text = path.read_bytes().decode("utf-8")
            document = _bert_document(place, text, config) if path.suffix == ".txt" else json.loads(text)
            if (normalizer := document.get("normalizer") or {}).get("type") == "BertNormalizer":
                normalizer |= {key: config[name] for key, name in _CONFIGURED.items() if name in config}
            self._kind = str(config.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer").lower()
            self._kind += str((document.get("post_processor") or {}).get("type")).lower() * (self._kind == "none")
            self.pads_left, self._cuts_left = (
                self._side(document, step) == "left" for step in ("padding", "truncation")
            )
            loaded = package.Tokenizer.from_str(json.dumps({**document, "truncation": None, "padding": None}))
            # From version 1.0, only a compiled tokenizer encodes.
            self._backend = loaded.compile() if hasattr(loaded, "compile") else loaded
            self._vocabulary = (document.get("model") or {}).get("vocab") or ()
            added = (token["id"] + 1 for token in document.get("added_tokens") or ())
            self.size = max([len(self._vocabulary), *added])
            self._words = Words(document, self._backend)
            self.limit = _limit(document, config)
            self.pad_id = self._pad_id(document, config)
            self._specials = {parts: len(self._encode([("",) * parts])[0]) for parts in (1, 2)}

    def behaviour(self) -> object:
        """Equal for two tokenizers that give the same ids, in whatever files they come."""
        words = self._vocabulary
        # A unigram model lists its words with their scores, in the order of their ids.
        in_order = sorted(words, key=words.__getitem__) if isinstance(words, dict) else [word for word, *_ in words]
        trials = []
        for text in _TRIALS:
            # One without a token for the unknown refuses what it lacks.
            with contextlib.suppress(Exception):
                trials.append(list(self._encode([(text,)])[0].ids))
        return in_order, trials, self._specials, self.pad_id, self.pads_left, self._cuts_left

    def first_position(self) -> int:
        """RoBERTa and its kin count positions from the one after the padding token's id, which padding gets."""
        kind = str(self._companion("config.json").get("model_type", self._kind))
        return self.pad_id + 1 if _AFTER_PADDING.search(kind) else 0

    def special_tokens(self, parts: int) -> int:
        """How many it adds to a single text, or to a pair."""
        return self._specials[parts]

    def encode(self, texts: Sequence[tuple[str, ...]], length: int) -> list[Tokens]:
        """Single texts or pairs, each in at most `length` tokens, which must be more than the special ones."""
        rows = []
        for parts, encoding in zip(texts, self._encode(texts), strict=True):
            ids, type_ids = encoding.ids, encoding.type_ids
            truncated = len(ids) > length
            if truncated:
                for surplus in reversed(self._surplus(parts, ids, length)):
                    del ids[surplus], type_ids[surplus]
            rows.append(Tokens(ids, type_ids, truncated))
        return rows

    def whole(self, texts: Sequence[tuple[str, ...]]) -> list[tuple[Tokens, range]]:
        """Single texts or pairs at any length, each with the places of its last text's own tokens."""
        rows = zip(texts, self._encode(texts), strict=True)
        return [(Tokens(each.ids, each.type_ids, False), self._places(parts, each.ids)[-1]) for parts, each in rows]

    def words(self, text: str, ids: Sequence[int]) -> tuple[Array, Array]:
        """As `Words.find`, for the text's ids without the special ones. It may raise LostError."""
        return self._words.find(text, ids)

    def joined(self, text: str, spans: Array) -> Array:
        """As `Words.joined`."""
        return self._words.joined(text, spans)

    def _encode(self, texts: Sequence[tuple[str, ...]], specials: bool = True) -> list[Any]:
        inputs = [parts if len(parts) == 2 else parts[0] for parts in texts]
        return list(self._backend.encode_batch(inputs, add_special_tokens=specials))

    def _surplus(self, parts: tuple[str, ...], ids: list[int], length: int) -> list[slice]:
        """What does not fit of each part, as places in `ids`."""
        places = self._places(parts, ids)
        sizes = list(map(len, places))
        return [
            slice(each.start, each.stop - kept) if self._cuts_left else slice(each.start + kept, each.stop)
            for each, kept in zip(places, _shares(sizes, length - len(ids) + sum(sizes)), strict=True)
        ]

    def _places(self, parts: tuple[str, ...], ids: list[int]) -> list[range]:
        """Where each part lies in `ids`. Only special tokens lie around the parts."""
        bare = [each.ids for each in self._encode([(part,) for part in parts], specials=False)]
        specials = len(ids) - sum(map(len, bare))
        places, end = [], 0
        for part in bare:
            starts = [at for at in range(end, end + specials + 1) if ids[at : at + len(part)] == part]
            if not starts:
                raise InputError("this tokenizer reorders or changes the texts of a row, so they cannot be cut to fit.")
            end = starts[0] + len(part)
            places.append(range(starts[0], end))
        return places

    def _companion(self, name: str) -> dict[str, Any]:
        return load_config(path) if (path := find_file(self._place, name, "text")) else {}

    def _side(self, document: dict[str, Any], step: str) -> str:
        usual = "left" if step == "padding" and self._kind in _PAD_LEFT else "right"
        return str(self._config.get(f"{step}_side") or (document.get(step) or {}).get("direction", usual)).lower()

    def _pad_id(self, document: dict[str, Any], config: dict[str, Any]) -> int:
        if document.get("padding"):
            return int(document["padding"]["pad_id"])
        named = config.get("pad_token")
        tokens = (named.get("content") if isinstance(named, dict) else named, "[PAD]", "<pad>")
        found = (self._backend.token_to_id(token) for token in tokens if isinstance(token, str))
        return next((token_id for token_id in found if token_id is not None), 0)


def _shares(sizes: list[int], room: int) -> list[int]:
    """The tokens that each part keeps, by Hugging Face's rule `longest_first`. Together they exceed the room."""
    if len(sizes) == 1:
        return [room]
    shorter = min(*sizes, room // 2)
    return [shorter, room - shorter] if sizes[0] <= sizes[1] else [room - shorter, shorter]


def _limit(document: dict[str, Any], config: dict[str, Any]) -> int:
    # Configs without a limit hold a huge number instead.
    for length in (config.get("model_max_length"), (document.get("truncation") or {}).get("max_length")):
        if isinstance(length, int) and 0 < length < 1 << 24:
            return length
    return _DEFAULT_LENGTH


def _bert_document(place: str, vocabulary: str, config: dict[str, Any]) -> dict[str, Any]:
    """The tokenizer.json that older BERT checkpoints lack. They hold only their vocabulary, a token on each line."""
    ids = {line.rstrip(): at for at, line in enumerate(vocabulary.removesuffix("\n").split("\n"))}
    kind = str(config.get("tokenizer_class", "Bert")).removesuffix("Fast")
    if not kind.endswith(("Bert", "BertTokenizer")) or not {"[CLS]", "[SEP]"} <= ids.keys():
        raise InputError(f"{place} has no tokenizer.json, and its vocab.txt is not BERT's. Give a tokenizer.json.")
    # Lower-casing text for a cased model gives valid ids and wrong answers. Special tokens are in brackets.
    uncased = not re.search(r"^[A-Z][a-z]", vocabulary, re.MULTILINE)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[token], "content": token, **flags} for token in _BERT_SPECIALS if token in ids],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": uncased,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", ids["[CLS]"]], "sep": ["[SEP]", ids["[SEP]"]]},
    }
