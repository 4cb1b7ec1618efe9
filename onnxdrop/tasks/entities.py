"""Named entities: a tagger's classes for word pieces, joined into words and then into spans of the text."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Final, Self

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.cells import listing, objects
from onnxdrop.errors import OptionError
from onnxdrop.notices import Notices
from onnxdrop.origins import Passage
from onnxdrop.signature import Array, InputSpec
from onnxdrop.tasks.classification import Classification
from onnxdrop.tasks.common.findings import RowList, as_records, misfit
from onnxdrop.tasks.common.task import TOKENS, Sample
from onnxdrop.tasks.common.windows import most_samples, sample_windows

OUTSIDE: Final = "O"
_EXPECTED: Final = "one output with a score for each token and label, shaped [batch, tokens, labels]"
# A word begins an entity, is inside it, ends it (or is its last), or is a single one (or a unit).
_SCHEMES: Final = [
    re.compile(each, re.IGNORECASE | re.DOTALL)
    for each in (
        r"(?P<place>[BIELSU])[-_](?P<kind>.+)",
        r"(?P<kind>.+)[-_](?P<place>[BIELSU])",
        "(?P<place>[BI])(?P<kind>)",
    )
]
_BY_TOKEN: Final = ("probs", "entropy", "mutual_information", "abstain")


class Entities(Classification):
    name = listing = "entities"
    texts = 1
    labelled_by = TOKENS
    config_beside = "tokenizer"

    @classmethod
    def pick(cls, outputs: Sequence[InputSpec]) -> list[str]:
        fitting = [each.name for each in outputs if each.shape is None or len(each.shape) == 3]
        fitting = [name for name in fitting if not re.search("hidden|embed", name, re.IGNORECASE)]
        if len(fitting) != 1:
            raise misfit(cls.name, _EXPECTED, outputs)
        return fitting

    def configured(self, class_names: Sequence[str] | None, options: Mapping[str, Any], notices: Notices) -> Self:
        if class_names and OUTSIDE not in class_names:
            notices.add(
                "no-outside-label",
                f"no label is called {OUTSIDE}, so every word is part of an entity. The labels are "
                f"{listing(class_names, 3)}; --class-names gives others.",
            )
        return super().configured(class_names, options, notices)

    def answer(self, batch: Batch, specs: Sequence[InputSpec], sample: Sample) -> list[RowList]:
        if not self.class_names:
            raise OptionError("the task entities needs the labels' names, such as O and B-PER. Give --class-names.")
        rows = sample_windows(self, batch, specs, sample, keep_samples=False)
        return [find_entities(passage, windows, self.class_names) for passage, windows in rows]


TASK = Entities


def find_entities(
    passage: Passage, windows: Sequence[Mapping[str, Mapping[str, Array]]], names: Sequence[str]
) -> RowList:
    """`windows` holds the statistics of each, by output. A word has the label of its first piece, as in training."""
    words = _by_word(passage, windows)
    tags = _tags(tuple(names))
    groups: list[range] = []
    kinds: list[str] = []
    is_open = False
    for at, best in enumerate(words["probs"].argmax(1).tolist()):
        place, kind = tags[best]
        if is_open and kind == kinds[-1] and place not in ("B", "S", "U"):
            groups[-1] = range(groups[-1].start, at + 1)
        elif kind != OUTSIDE:
            groups.append(range(at, at + 1))
            kinds.append(kind)
        is_open = kind != OUTSIDE and place not in ("E", "L", "S", "U")
    starts, ends = passage.spans[[each[0] for each in groups], 0], passage.spans[[each[-1] for each in groups], 1]
    confidence = words["probs"].max(1)
    fields = {
        "text": objects([passage.text[start:end] for start, end in zip(starts, ends, strict=True)]),
        "start": starts,
        "end": ends,
        "label": objects(kinds),
        "confidence": np.array([confidence[each].mean() for each in groups], np.float64),
        "mutual_information": np.array([words["mutual_information"][each].max() for each in groups], np.float64),
    }
    if "abstain" in words:
        fields["abstain"] = np.array([words["abstain"][each].any() for each in groups], bool)
    # A word that is left outside can be as doubtful as one that is found.
    of_row = {name: words[name].max() for name in ("entropy", "mutual_information")}
    return RowList(as_records(**fields), of_row | {"samples_used": most_samples(windows)})


@functools.lru_cache(8)
def _tags(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each label's place in an entity, and its type, by the scheme that most of the labels follow."""
    scheme = max(_SCHEMES, key=lambda each: sum(bool(each.fullmatch(name)) for name in names))
    return [
        (found["place"].upper(), found["kind"] or "entity") if (found := scheme.fullmatch(name)) else ("", name)
        for name in names
    ]


def _by_word(passage: Passage, windows: Sequence[Mapping[str, Mapping[str, Array]]]) -> dict[str, Array]:
    """Each word's first token takes its statistics from the window in which it is farthest from an end."""
    firsts = passage.firsts[:-1]
    margins, words = np.full(len(firsts), -1), dict[str, Array]()
    for window, outputs in zip(passage.windows, windows, strict=True):
        ((name, fields),) = outputs.items()
        if fields["probs"].ndim != 2 or len(fields["probs"]) != len(next(iter(window.inputs.values()))):
            raise misfit(Entities.name, _EXPECTED, {name: fields["probs"][None].astype(np.float32)})
        held = np.arange(*np.searchsorted(firsts, [window.tokens.start, window.tokens.stop]))
        tokens = firsts[held] - window.tokens.start
        margin = np.minimum(tokens, len(window.tokens) - 1 - tokens)
        better = margin > margins[held]
        margins[held[better]] = margin[better]
        for field in filter(fields.__contains__, _BY_TOKEN):
            values = fields[field]
            if field not in words:
                words[field] = np.empty((len(firsts), *values.shape[1:]), values.dtype)
            words[field][held[better]] = values[window.start + tokens[better]]
    return words
