"""Named entities: a tagger's classes for word pieces, joined into words and then into spans of the text."""

import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Final, Self

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.cells import listing, objects
from onnxdrop.errors import OptionError
from onnxdrop.notices import Notices
from onnxdrop.origins import Passage
from onnxdrop.signature import Array, InputSpec
from onnxdrop.tasks.classification import Classification
from onnxdrop.tasks.common.findings import RowList, as_records, misfit
from onnxdrop.tasks.common.schemes import BEGINNINGS, ENDS, OUTSIDE, tags_of
from onnxdrop.tasks.common.task import TOKENS, Sample
from onnxdrop.tasks.common.windows import most_samples, sample_windows

_ABBREVIATION: Final = re.compile(r"(\w{1,2}\.){2,}")
_EXPECTED: Final = "one output with a score for each token and label, shaped [batch, tokens, labels]"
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

    def configured(self, class_names: Sequence[str] | None, notices: Notices) -> Self:
        if class_names and OUTSIDE not in class_names:
            notices.add(
                "no-outside-label",
                f"no label is called {OUTSIDE}, so every word is part of an entity. The labels are "
                f"{listing(class_names, 3)}; --class-names gives others.",
            )
        return super().configured(class_names, notices)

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
    tags, best = tags_of(tuple(names)), words["probs"].argmax(1)
    is_outside = np.array([kind == OUTSIDE for _, kind in tags])[best]
    entities: list[list[range]] = []
    kinds: list[str] = []
    is_open = False
    whole = _whole_words(passage, is_outside)
    for word in whole:
        place, kind = tags[best[word[0]]]
        if is_open and kind == kinds[-1] and place not in BEGINNINGS:
            entities[-1].append(word)
        elif kind != OUTSIDE:
            entities.append([word])
            kinds.append(kind)
        is_open = kind != OUTSIDE and place not in ENDS
    groups = [[word[0] for word in each] for each in entities]
    starts = passage.spans[[each[0] for each in groups], 0]
    ends = passage.spans[[_last_word(passage, each[-1], is_outside) for each in entities], 1]
    confidence, labelled = words["probs"].max(1), [word[0] for word in whole]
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
    of_row = {name: words[name][labelled].max() for name in ("entropy", "mutual_information")}
    return RowList(as_records(**fields), of_row | {"samples_used": most_samples(windows)})


def _whole_words(passage: Passage, is_outside: Array) -> list[range]:
    """The tokenizer's words, as ranges of the passage's. Training labels only the first piece of each.
    A bracket or a quotation mark before a word is one by itself, unless the model takes it into an entity.
    """
    starts, whole = np.flatnonzero(~passage.joined).tolist(), []

    for start, stop in itertools.pairwise([*starts, len(passage.spans)]):
        while stop - start > 1 and is_outside[start] and _is_mark(passage, start):
            whole.append(range(start, start + 1))
            start += 1
        whole.append(range(start, stop))
    return whole


def _last_word(passage: Passage, word: range, is_outside: Array) -> int:
    """That of an entity which ends with `word`. An abbreviation keeps its last full stop."""
    last, (start, _) = word[-1], passage.spans[word[0]]
    while last > word[0] and is_outside[last] and _is_mark(passage, last):
        if _ABBREVIATION.fullmatch(passage.text, start, passage.spans[last, 1]):
            break
        last -= 1
    return last


def _is_mark(passage: Passage, at: int) -> bool:
    return all(unicodedata.category(each)[0] == "P" for each in passage.text[slice(*passage.spans[at])])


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
