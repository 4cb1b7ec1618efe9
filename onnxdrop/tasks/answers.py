"""Extractive question answering: scores for a start and an end, read as spans of the context."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxdrop.batch import Batch
from onnxdrop.cells import objects
from onnxdrop.errors import NotANumberError
from onnxdrop.origins import Passage, Window
from onnxdrop.signature import Array, InputSpec
from onnxdrop.tasks.common.findings import RowList, as_records, disagreement, entropy, misfit, with_rest
from onnxdrop.tasks.common.task import Sample, Task
from onnxdrop.tasks.common.windows import most_samples, sample_windows

# As in transformers: the answers that are listed, the token spans that are tried for them, and the longest of those.
_LISTED, _TRIED, _LONGEST = 5, 20, 15
_EXPECTED: Final = "start_logits and end_logits, each shaped [batch, tokens], or both as [batch, tokens, 2]"


class Answers(Task):
    name = listing = "answers"
    texts = 2
    shown, is_ranking = 3, True

    @classmethod
    def pick(cls, outputs: Sequence[InputSpec]) -> list[str]:
        """The start comes first."""
        flat = [each.name for each in outputs if each.shape is None or len(each.shape) == 2 or each.shape[2:] == (1,)]
        named = [name for end in ("start", "end") for name in flat if end in name.lower()]
        paired = [each.name for each in outputs if each.shape is None or each.shape[2:] == (2,)]
        for names, count in ((named, 2), (flat, 2), (paired, 1)):
            if len(set(names)) == len(names) == count:
                return names
        raise misfit(cls.name, _EXPECTED, outputs)

    def answer(self, batch: Batch, specs: Sequence[InputSpec], sample: Sample) -> list[RowList]:
        rows = sample_windows(self, batch, specs, sample, keep_samples=True)
        return [find_answers(passage, windows) for passage, windows in rows]


TASK = Answers


class _Span(NamedTuple):
    start: int
    end: int
    chances: Array  # by sample


def find_answers(passage: Passage, windows: Sequence[Mapping[str, Mapping[str, Array]]]) -> RowList:
    """`windows` holds the statistics and the samples of each, by output."""
    best: dict[str, _Span] = {}
    nothing = []
    for window, outputs in zip(passage.windows, windows, strict=True):
        starts, ends = _probabilities(window, {name: fields["samples"] for name, fields in outputs.items()})
        nothing.append(starts[:, 0] * ends[:, 0])
        # Windows overlap, so a sum over them would count an answer twice.
        for text, span in _spans(passage, window, starts[:, 1:], ends[:, 1:]).items():
            if text not in best or span.chances.mean() > best[text].chances.mean():
                best[text] = span
    # Every window but the one with the answer says that it has none.
    none = _Span(0, 0, min(nothing, key=np.mean))
    spans = sorted(best.values(), key=lambda span: -span.chances.mean())[:_LISTED]
    everything = with_rest(np.stack([span.chances for span in (*spans, none)], -1))
    if none.chances.mean() > spans[0].chances.mean():
        spans = [none, *spans[: _LISTED - 1]]
    chances = np.stack([span.chances for span in spans], -1)
    records = as_records(
        text=objects([passage.text[span.start : span.end] for span in spans]),
        start=np.array([span.start for span in spans], np.int64),
        end=np.array([span.end for span in spans], np.int64),
        probability=chances.mean(0),
        mutual_information=disagreement(with_rest(chances[..., None])),
    )
    told = {"answer": records["text"][0], "probability": records["probability"][0], "no_answer": none.chances.mean()}
    told |= {"entropy": entropy(everything.mean(0)), "mutual_information": disagreement(everything)}
    return RowList(records, told | {"samples_used": most_samples(windows)})


def _probabilities(window: Window, samples: Mapping[str, Array]) -> Array:
    """[start and end, samples, 1 + the context's tokens]. The first place stands for no answer."""
    length, count = len(next(iter(window.inputs.values()))), len(next(iter(samples.values())))
    if any(each.shape[1:2] != (length,) or each[0].size * len(samples) != 2 * length for each in samples.values()):
        raise misfit(Answers.name, _EXPECTED, {name: each[:1] for name, each in samples.items()})
    logits = np.concatenate([each.reshape(count, length, -1) for each in samples.values()], -1).transpose(2, 0, 1)
    logits = logits[..., np.r_[window.lead, window.start : window.start + len(window.tokens)]].astype(np.float64)
    if not np.isfinite(top := logits.max(-1, keepdims=True)).all():
        raise NotANumberError(f"the output {next(iter(samples))!r} holds NaN, so it points at no answer.")
    weights = np.exp(logits - top)
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _spans(passage: Passage, window: Window, starts: Array, ends: Array) -> dict[str, _Span]:
    """The likeliest spans, widened to whole words. Those that read alike are one answer."""
    ahead = sliding_window_view(np.pad(ends, ((0, 0), (0, _LONGEST - 1))), _LONGEST, axis=1)
    sums = np.einsum("st,stl->tl", starts, ahead)
    firsts, lengths = np.unravel_index(np.argsort(-sums, axis=None, kind="stable")[:_TRIED], sums.shape)
    tokens = np.stack([firsts, firsts + lengths], 1)[firsts + lengths < len(window.tokens)]
    words = np.maximum(np.searchsorted(passage.firsts, tokens + window.tokens.start, "right") - 1, 0)
    found: dict[str, _Span] = {}
    for (first, last), (start, end) in zip(tokens, passage.spans[words, [0, 1]].tolist(), strict=True):
        text, chances = passage.text[start:end].lower(), starts[:, first] * ends[:, last]
        earlier = found.get(text, _Span(start, end, np.zeros(len(starts))))
        found[text] = earlier._replace(chances=earlier.chances + chances)
    return found
