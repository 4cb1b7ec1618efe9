"""Text as input, through a Hugging Face tokenizer."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxdrop.data import fit, limits
from onnxdrop.data.feed import Chunk, Context, listing, objects, reading
from onnxdrop.data.hub import find_file, load_config
from onnxdrop.data.options import TEXT
from onnxdrop.errors import InputError
from onnxdrop.extras import require
from onnxdrop.signature import InputSpec, takes_text

_DEFAULT_LENGTH = 512
# A part of an input's name, and the field of an encoding that it stands for. The first match wins.
_FIELDS = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions"}


class Encoder:
    """Turns texts into a model's inputs. Nothing is padded unless the model has a fixed length."""

    def __init__(self, place: str, specs: Sequence[InputSpec], context: Context) -> None:
        context.used |= TEXT
        self._context = context
        self._fields = _match_inputs(specs)
        self.inputs = [spec.name for spec in self._fields]
        self._tokenizer, config = _load(place)
        (fixed,) = fit.row_pattern(next(iter(self._fields))) or (None,)
        fixed = fixed if isinstance(fixed, int) else None
        self._length = context.options.max_length or fixed or _own_length(self._tokenizer, config)
        if fixed and self._length > fixed:
            raise InputError(f"--max-length is {self._length}, but the model takes exactly {fixed} tokens.")
        if fixed:
            self._tokenizer.enable_padding(length=fixed, pad_id=_pad_id(self._tokenizer, config))
        else:
            self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._length)
        self._cut: dict[str, tuple[int, int]] = {}

    def restart(self) -> None:
        self._cut.clear()

    def encode(self, texts: Sequence[tuple[str, ...]], first_row: int, where: str) -> Chunk:
        if self._length <= self._tokenizer.num_special_tokens_to_add(len(texts[0]) == 2):
            raise InputError(f"{self._length} tokens leave no room beside the special tokens. Raise --max-length.")
        for row, parts in enumerate(texts, first_row + 1):
            if max(map(len, parts)) > limits.TEXT_CHARACTERS:
                raise InputError(
                    f"row {row} of {where} is over the limit of {limits.TEXT_CHARACTERS:,} characters for a text. "
                    "Split it into rows."
                )
        with reading(where, "text for this tokenizer"):
            encodings = self._tokenizer.encode_batch([text if len(text) == 2 else text[0] for text in texts])
        for row, encoding in enumerate(encodings, first_row + 1):
            if not len(encoding):
                raise InputError(f"row {row} of {where} gives no tokens. Fill it in, or remove the row.")
            if encoding.overflowing:
                count, first = self._cut.get(where, (0, row))
                self._cut[where] = count + 1, first
        if where in self._cut:
            count, first = self._cut[where]
            self._context.notice(
                f"{where}: truncated {count} {'text' if count == 1 else 'texts'} to {self._length} tokens, "
                f"the first in row {first}. --max-length sets the limit.",
                f"truncation of {where}",
            )
        return {
            spec.name: objects(
                [
                    np.array(range(len(encoding)) if field == "positions" else getattr(encoding, field), spec.dtype)
                    for encoding in encodings
                ]
            )
            for spec, field in self._fields.items()
        }


def _match_inputs(specs: Sequence[InputSpec]) -> dict[InputSpec, str]:
    """The field of an encoding for each input that takes one, with the token ids first."""
    sequences = [spec for spec in specs if not takes_text(spec) and (spec.shape is None or len(spec.shape) == 2)]
    fields = {
        spec: field
        for spec in sequences
        if (field := next((field for part, field in _FIELDS.items() if part in spec.name.lower()), None))
    }
    rest = [spec for spec in sequences if spec not in fields and spec.dtype.kind in "iu"]
    ids = [spec for spec in rest if spec.name == "input_ids"] or rest
    if len(ids) != 1:
        found = listing([f"{spec.name}: {spec.describe()}" for spec in specs])
        raise InputError(
            f"--tokenizer needs a model with one input of token ids, such as input_ids: int64 [batch, length], "
            f"but this one has {found}."
        )
    return {ids[0]: "ids", **fields}


def _load(place: str) -> tuple[Any, dict[str, Any]]:
    tokenizers = require("tokenizers", "text", "reading text")
    path = Path(place) if Path(place).is_file() else None
    path = path or find_file(place, "tokenizer.json", "text") or find_file(place, "vocab.txt", "text")
    if path is None:
        raise InputError(
            f"found no tokenizer.json or vocab.txt in {place}. Check the name and the connection, "
            "or give the path of a tokenizer.json."
        )
    config_path = find_file(place, "tokenizer_config.json", "text")
    config = load_config(config_path) if config_path else {}
    with reading(path, "a tokenizer"):
        if path.suffix != ".txt":
            return tokenizers.Tokenizer.from_file(str(path)), config
        # Older BERT checkpoints hold only their vocabulary.
        if not str(config.get("tokenizer_class", "Bert")).removesuffix("Fast").endswith(("Bert", "BertTokenizer")):
            raise InputError(f"{place} has no tokenizer.json, and its vocab.txt is not BERT's. Give a tokenizer.json.")
        bert = tokenizers.BertWordPieceTokenizer(
            str(path),
            lowercase=config["do_lower_case"] if "do_lower_case" in config else _is_uncased(path),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        )
        return tokenizers.Tokenizer.from_str(bert.to_str()), config


def _is_uncased(vocabulary: Path) -> bool:
    """Lower-casing text for a cased model gives valid ids and wrong answers. Special tokens are in brackets."""
    return not re.search(r"^[A-Z][a-z]", vocabulary.read_text("utf-8"), re.MULTILINE)


def _own_length(tokenizer: Any, config: dict[str, Any]) -> int:
    # Configs without a limit hold a huge number instead.
    for length in (config.get("model_max_length"), (tokenizer.truncation or {}).get("max_length")):
        if isinstance(length, int) and 0 < length < 1 << 24:
            return length
    return _DEFAULT_LENGTH


def _pad_id(tokenizer: Any, config: dict[str, Any]) -> int:
    if tokenizer.padding:
        return int(tokenizer.padding["pad_id"])
    named = config.get("pad_token")
    tokens = (named.get("content") if isinstance(named, dict) else named, "[PAD]", "<pad>")
    found = (tokenizer.token_to_id(token) for token in tokens if isinstance(token, str))
    return next((token_id for token_id in found if token_id is not None), 0)
