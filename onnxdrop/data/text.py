"""Text as input, through a Hugging Face tokenizer."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from onnxdrop import limits
from onnxdrop.cells import listing, objects
from onnxdrop.data import fit
from onnxdrop.data.feed import Chunk, Context, Role, reading
from onnxdrop.data.tokenizer import Tokenizer, Tokens
from onnxdrop.data.windows import TAGGING_LENGTH, tagging_windows
from onnxdrop.data.words import LostError
from onnxdrop.errors import InputError, RowError
from onnxdrop.options.reading import TEXT, ReadOptions
from onnxdrop.origins import Passage, Window
from onnxdrop.signature import Array, InputSpec, takes_text

# A part of an input's name, and the field of an encoding that it stands for. The first match wins.
_FIELDS = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions"}
# Models for question answering are trained on windows of this length, which overlap by so many tokens.
_ANSWERING_LENGTH: Final = 384
_OVERLAP: Final = 128


class Encoder:
    """Turns texts into a model's inputs. Nothing is padded unless the model has a fixed length."""

    def __init__(self, tokenizer: Tokenizer, specs: Sequence[InputSpec], context: Context) -> None:
        context.used |= TEXT
        self._context = context
        self._fields = _match_inputs(specs)
        self.inputs = [spec.name for spec in self._fields]
        self.tokenizer = tokenizer
        fixed = _fixed_length(self._fields)
        usual = min(tokenizer.limit, _ANSWERING_LENGTH) if context.texts == 2 else tokenizer.limit
        self.length = context.options.max_length or fixed or usual
        if fixed and self.length > fixed:
            raise InputError(f"--max-length is {self.length}, but the model takes exactly {fixed} tokens.")
        self._fixed = fixed
        self._first_position = self.tokenizer.first_position() if "positions" in self._fields.values() else 0

    def encode(self, texts: Sequence[tuple[str, ...]], cells: Sequence[str], first_row: int, where: str) -> Chunk:
        """`cells` holds each row's last text with the spaces around it, which a passage's offsets count."""
        if self.length <= self.tokenizer.special_tokens(len(texts[0])):
            raise InputError(f"{self.length} tokens leave no room beside the special tokens. Raise --max-length.")
        for row, parts in enumerate(texts, first_row + 1):
            if max(map(len, parts)) > limits.TEXT_CHARACTERS:
                raise RowError(
                    f"row {row} of {where} is over the limit of {limits.TEXT_CHARACTERS:,} characters for a text. "
                    "Split it into rows."
                )
        chunk: Chunk = {Role.TEXT: objects([" | ".join(parts) for parts in texts])}
        if self._context.texts:
            with reading(where, "text for this tokenizer"):
                whole = zip(cells, self.tokenizer.whole(texts), strict=True)
            passages = [
                self._passage(cell, *found, f"row {row} of {where}")
                for row, (cell, found) in enumerate(whole, first_row + 1)
            ]
            # The first window stands for the row wherever one input is needed.
            inputs = [each.windows[0].inputs for each in passages]
            chunk[Role.ORIGIN] = objects(passages)
            if len(texts[0]) == 1:
                chunk[Role.TEXT] = objects(cells)
        else:
            encodings = self._cut_to_fit(texts, first_row, where)
            chunk[Role.TRUNCATED] = objects([each.truncated for each in encodings])
            padded = list(map(self._pad, encodings))
            inputs = list(map(self._inputs, padded))
            chunk[Role.TOKEN_MASK] = objects([np.array(fields["attention_mask"], bool) for fields in padded])
        return chunk | {name: objects([each[name] for each in inputs]) for name in self.inputs}

    def _passage(self, text: str, tokens: Tokens, own: range, where: str) -> Passage:
        room = self.length - len(tokens.ids) + len(own)
        if room < min(len(own), self.length // 4):
            raise RowError(
                f"the question in {where} takes {self.length - room} of a window's {self.length} tokens. Shorten it, "
                "raise --max-length, or check that --columns names the question first."
            )
        try:
            firsts, spans = self.tokenizer.words(text, tokens.ids[own.start : own.stop])
        except LostError as error:
            raise RowError(f"the tokenizer rewrites {where}, so its token {error} has no place in the text.") from None
        if not len(spans):
            raise RowError(f"{where} gives no tokens. Fill it in, or remove the row.")
        if self._context.texts == 2:
            overlap = min(_OVERLAP, self.length // 2, room * 3 // 4)
            parts = [range(at, at + room) for at in range(0, max(len(own) - overlap, 1), room - overlap)]
        else:
            is_ours = len(own) > room and not (self._fixed or self._context.options.max_length)
            parts = list(tagging_windows(text, firsts, spans, min(room, TAGGING_LENGTH) if is_ours else room))
        windows = []
        for part in parts:
            first, held = part.start, own[part.start : part.stop]
            ids, types = (
                each[: own.start] + each[held.start : held.stop] + each[own.stop :]
                for each in (tokens.ids, tokens.type_ids)
            )
            padded = self._pad(Tokens(ids, types, False))
            lead = padded["attention_mask"].index(1)
            windows.append(Window(self._inputs(padded), range(first, first + len(held)), lead + own.start, lead))
        return Passage(text, firsts, spans, self.tokenizer.joined(text, spans), windows)

    def _cut_to_fit(self, texts: Sequence[tuple[str, ...]], first_row: int, where: str) -> list[Tokens]:
        with reading(where, "text for this tokenizer"):
            encodings = self.tokenizer.encode(list(map(self._prompted, texts)), self.length)
        for row, encoding in enumerate(encodings, first_row + 1):
            if not encoding.ids and not self._fixed:
                raise RowError(f"row {row} of {where} gives no tokens. Fill it in, or remove the row.")
        return encodings

    def _prompted(self, parts: tuple[str, ...]) -> tuple[str, ...]:
        options = self._context.options
        parts = ((options.prompt or "") + parts[0], *parts[1:])
        return tuple(map(str.lower, parts)) if options.lower_case else parts

    def _inputs(self, padded: dict[str, list[int]]) -> dict[str, Array]:
        return {spec.name: np.array(padded[field], spec.dtype) for spec, field in self._fields.items()}

    def _pad(self, tokens: Tokens) -> dict[str, list[int]]:
        count, first, pad = len(tokens.ids), self._first_position, self.tokenizer.pad_id
        missing = (self._fixed or count) - count

        def padded(values: list[int], filler: int) -> list[int]:
            return [filler] * missing + values if self.tokenizer.pads_left else values + [filler] * missing

        return {
            "ids": padded(tokens.ids, pad),
            "type_ids": padded(tokens.type_ids, 0),
            "attention_mask": padded([1] * count, 0),
            "positions": padded([*range(first, first + count)], pad) if first else [*range(count + missing)],
        }


def text_steps(tokenizer: Tokenizer, specs: Sequence[InputSpec], options: ReadOptions) -> object:
    """What decides the ids that a text becomes."""
    return tokenizer.behaviour(), options.max_length or _fixed_length(_match_inputs(specs)) or tokenizer.limit


def _fixed_length(fields: dict[InputSpec, str]) -> int | None:
    (length,) = fit.row_pattern(next(iter(fields))) or (None,)
    return length if isinstance(length, int) else None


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
