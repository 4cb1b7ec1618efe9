"""Labels by token or by word, as the labels of an output's tokens."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxdrop.calibration import labels as label_forms
from onnxdrop.calibration.examples import Examples
from onnxdrop.calibration.label_sample import Truth, ignored
from onnxdrop.data.aligning import TokenPositions, tokens_of
from onnxdrop.errors import InputError
from onnxdrop.notices import Notices
from onnxdrop.signature import Array
from onnxdrop.tasks.common.task import TOKENS, WORDS

# One label of a list that was saved as text: quoted as Python or JSON does it, or bare.
LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")


class TokenTruth(Truth):
    """`written` holds each row's labels, as a sequence or as a text with spaces between them."""

    def __init__(
        self, written: Sequence[Any], examples: Examples, classes: int, class_names: Sequence[str] | None,
        ignore_index: int | None, notices: Notices,
    ) -> None:  # fmt: skip
        if len(written) != examples.count:
            raise InputError(
                f"there are {examples.count} input rows, but labels for {len(written)}. Give a list of labels for "
                "each row, in the same order."
            )
        self._labels = _encoded(list(map(_split, written)), classes, class_names, ignore_index, notices)
        found: dict[int, TokenPositions] = {}
        for batch in examples.source:
            found |= zip(batch.rows.tolist(), tokens_of(examples.source, batch) or (), strict=False)
        self.over = WORDS if _are_by_word([(self._labels[row], each) for row, each in found.items()]) else TOKENS
        self._lengths = {row: tokens.length for row, tokens in found.items()}
        for row, tokens in sorted(found.items()):
            self._labels[row] = _placed(self._labels[row], tokens, self.over, row)
        if self.over == WORDS:
            notices.add("label-reading", "the labels are by word, so each word is judged by its first token.")

    def labels(self, row: int) -> Array:
        return self._labels[row]

    def cells(self, row: int, grid: tuple[int, ...]) -> tuple[Array, ...]:
        labels = self._labels[row]
        if len(grid) != 1 or self._lengths.get(row, grid[0]) != grid[0] or not _fits(labels, grid[0]):
            raise InputError(
                f"row {row} (counting from 0) has labels for {len(labels)} tokens, but the model gives {list(grid)} "
                "answers for it. Give a label for each, with -100 where none applies."
            )
        return (np.minimum(np.arange(len(labels)), grid[0] - 1),)


def _split(written: Any) -> Array:
    """As text, since one row may hold both names and -100."""
    if isinstance(written, np.ndarray) and written.ndim == 0:
        written = written.item()
    if isinstance(written, bytes):
        written = written.decode(errors="replace")
    if isinstance(written, str):
        text = written.strip()
        listed = text.startswith("[") and text.endswith("]") and not re.match(r"\[\w+\]\s", text)
        return np.array(["".join(item) for item in LIST_ITEM.findall(text[1:-1])] if listed else text.split(), str)
    with contextlib.suppress(ValueError):
        if (values := np.asarray(written)).size == max(values.shape, default=1) or not values.size:
            return values.ravel() if values.dtype.kind in "iuf" else values.ravel().astype(str)
    raise InputError(
        "the model gives a class for each token, but a row's labels are not one list. Give a class number or a name "
        "for each token, with no axis of classes."
    )


def _encoded(
    rows: list[Array], classes: int, class_names: Sequence[str] | None, ignore_index: int | None, notices: Notices
) -> list[Array]:
    """Class indices, with -1 for what does not count. The rows are read together, so that all are read alike."""
    label_forms.check_count(class_names, classes)
    ends = np.cumsum(list(map(len, rows)))
    as_text = any(row.dtype.kind == "U" for row in rows)
    cells = np.concatenate([np.char.strip(row.astype(str)) if as_text else row for row in rows])
    numbers, skipped = label_forms.as_numbers(cells), ignored(ignore_index, classes)
    counted = np.flatnonzero(~((numbers < 0) | (numbers == skipped) | (as_text and cells == "")))

    def place(at: int) -> str:
        row = int(np.searchsorted(ends, counted[at], "right"))
        return f"label {counted[at] - ends[row] + len(rows[row])} of row {row} (both counting from 0)"

    found = np.full(len(cells), -1, np.int64)
    if len(counted):
        found[counted] = label_forms.as_classes(cells[counted], classes, class_names, notices, place)
    return np.split(np.where(found == skipped, -1, found), ends[:-1])


def _fits(labels: Array, count: int) -> bool:
    """There are so many, but for ignored ones that pad them."""
    return len(labels) >= count and not (labels[count:] >= 0).any()


def _differ(tokens: TokenPositions) -> bool:
    """Some word's number is not that of its first token."""
    return tokens.words is not None and not np.array_equal(tokens.words, tokens.tokens[: len(tokens.words)])


def _are_by_word(rows: Sequence[tuple[Array, TokenPositions]]) -> bool:
    """By the vote of the rows on which it matters: padded labels are as long under both readings."""
    votes = [
        _fits(labels, len(words)) and (len(labels) == len(words) or labels[len(words) - 1] >= 0)
        for labels, tokens in rows
        if (words := tokens.words) is not None and _differ(tokens)
    ]
    return 2 * sum(votes) > len(votes)


def _placed(labels: Array, tokens: TokenPositions, over: str, row: int) -> Array:
    """A label for each position of the input."""
    real = tokens.tokens[tokens.tokens >= 0]
    if over == WORDS:
        readings = [] if tokens.words is None else [tokens.words]
    elif len(labels) > len(real) and tokens.lead and labels[0] >= 0 > labels[len(real) - 1]:
        # Padded labels that start on the first special token but miss the last have left those out.
        readings = []
    elif len(labels) == tokens.length:
        labels, readings = labels[real], [real]
    else:
        readings = [real, tokens.tokens, *([tokens.words] if tokens.words is not None and not _differ(tokens) else [])]
    for positions in (each for each in readings if _fits(labels, len(each))):
        placed = np.full(tokens.length, -1, np.int64)
        placed[positions[positions >= 0]] = labels[: len(positions)][positions >= 0]
        return placed
    words = "" if tokens.words is None else f" and {len(tokens.words)} words"
    given = len(np.trim_zeros(labels >= 0, "b")) if len(labels) > tokens.length else len(labels)
    raise InputError(
        f"row {row} (counting from 0) has {given} labels, but {len(tokens.tokens)} tokens{words}. Label all rows by "
        "token, with -100 for special tokens such as [CLS], or all by the words between the spaces of a single text."
    )
