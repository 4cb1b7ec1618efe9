"""Streaming a pool of rows, and keeping only those that may be labelled next."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final

import numpy as np

from onnxdrop.data import Batch, ReadOptions, Source
from onnxdrop.data.listed import Listed, Listing
from onnxdrop.engine.layout import TOGETHER
from onnxdrop.engine.monte_carlo import MonteCarlo, layout_of, settings_of, task_of, twin_of
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.pipeline.answers import Block, column
from onnxdrop.pipeline.infer import Results, notices_of
from onnxdrop.pipeline.opening import Inputs
from onnxdrop.pipeline.prints import of_rows
from onnxdrop.pipeline.rate import settle_rate
from onnxdrop.pipeline.stream import Runner
from onnxdrop.pipeline.summary import Summary
from onnxdrop.signature import Array
from onnxdrop.tasks import selection
from onnxdrop.tasks.selection import BATCH_BALD, MARGIN, MEASURES, METHODS, POWER
from onnxdrop.writers.text import records

# BatchBALD chooses among the rows with the most information: this many for each pick, and at least so many in all.
_CHOICE, _LEAST_CHOICE = 4, 1024
_SCORE: Final = "score"


@dataclass(frozen=True, order=True)
class Candidate:
    """The greater is the better: by its rank, and then the earlier row. Equal rows have one `content`."""

    order: tuple[float, int]
    content: tuple[bytes, str] = field(compare=False)
    record: dict[str, Any] = field(compare=False)
    samples: Array | None = field(compare=False)


@dataclass
class Findings:
    """What some of the pool holds.

    Attributes:
        best: by content.
        labelled: the contents of the rows to skip.
        met: the entries of the list that they matched.
        unusable: the number of rows that could not be read, or that gave NaN.
        example: the id of a row, if they have any.
    """

    best: dict[tuple[bytes, str], Candidate] = field(default_factory=dict)
    labelled: set[tuple[bytes, str]] = field(default_factory=set)
    met: set[str | int] = field(default_factory=set)
    rows: int = 0
    unusable: int = 0
    example: str = ""


def needed_by(method: str) -> dict[str, Any]:
    """The settings that a method needs. BatchBALD compares rows sample by sample, so each must be one model."""
    if method not in METHODS:
        raise OptionError(f"method must be one of {', '.join(METHODS)}, but is {method!r}.")
    return {"shared_masks": True, "row_keys": None, "tolerance": None, "sure": None} if method == BATCH_BALD else {}


class Picker:
    """Its memory follows the number of picks and of rows to skip, and not the size of the pool."""

    def __init__(
        self,
        sampler: MonteCarlo,
        n: int,
        method: str,
        listed: Listed,
        options: ReadOptions | None,
        names: Sequence[str] | None,
    ) -> None:
        if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < 1:
            raise OptionError(f"n must be a whole number of rows, at least 1, but is {n!r}.")
        settings, needed = settings_of(sampler), needed_by(method)
        sampler = twin_of(sampler, replace(settings, **needed))
        if method in (BATCH_BALD, MARGIN) and settings.listed:
            raise _needs_classes(method, f"the task {settings.listed.name} gives lists")
        self.runner = Runner(sampler, options, class_names=names, keep_samples=method == BATCH_BALD)
        self._n, self._method, self._listed = n, method, listed
        self._choice = max(_CHOICE * n, _LEAST_CHOICE) if method == BATCH_BALD else n
        # The copy of a row to skip may come before it, and take up a place.
        self._room = self._choice + len(self._listed)
        self.found, self._least = Findings(met=self._listed.met), -np.inf

    def scan(self, source: Source, batch_size: int | None, progress: Callable[[float], None]) -> None:
        settle_rate(self.runner.sampler, source)
        held = 0
        for window in self.runner.rows.windows(source, batch_size, lambda rows: rows * held):  # noqa: B023
            held = max((self.offer(batch, progress) for batch in window), default=held)

    def offer(self, batch: Batch, progress: Callable[[float], None]) -> int:
        """Sample the rows that are not to be skipped, and return the bytes that one's results took."""
        found, rows, listed = self.found, self.runner.rows, self._listed.holds(batch)
        found.rows += len(listed)
        if listed.any() and not batch.errors:
            found.labelled.update(self._contents(batch, np.flatnonzero(listed)))
        if listed.all() or (listed.any() and not batch.errors and self._are_apart(batch)):
            progress(int(listed.sum()))
            batch = rows.take(batch, np.flatnonzero(~listed))
        size = 0
        for part in self.runner.salvaged(batch, progress) if len(batch.rows) else ():
            if isinstance(part, Batch):
                found.unusable += len(part.rows)
                if found.unusable == len(part.rows):
                    rows.notice(f"some rows cannot be picked. The first: {(part.errors or [''])[0]}")
            else:
                self._rank(batch, part)
                size = part.nbytes // len(part)
        return size

    def hand_over(self) -> Findings:
        """What was found since the last call, for another picker's `add`."""
        found, self._listed.met = self.found, set()
        self.found, found.example = Findings(met=self._listed.met), self._listed.example or ""
        return found

    def add(self, other: Findings) -> None:
        self._listed.settle(other.example)
        self.found.labelled |= other.labelled
        self.found.met |= other.met
        self.found.rows += other.rows
        self.found.unusable += other.unusable
        self._keep(other.best.values())

    def picks(self) -> list[dict[str, Any]]:
        found, notices = self.found, self.runner.notices
        best = heapq.nlargest(self._choice, (c for content, c in found.best.items() if content not in found.labelled))
        if not best:
            raise InputError(f"no row is left to pick: all {found.rows:,} are skipped, or equal a row that is.")
        if self._method == BATCH_BALD:
            samples = np.stack([np.asarray(each.samples) for each in best])
            best = [best[at] for at in selection.batch_bald(samples, self._n, self.runner.sampler.seed)]
        notices += self._listed.notices()
        if len(best) < self._n:
            notices.append(f"only {len(best):,} different rows are left to pick, not {self._n:,}.")
        return [each.record for each in best]

    def _are_apart(self, batch: Batch) -> bool:
        return layout_of(self.runner.sampler, batch.inputs).rows != TOGETHER

    def _rank(self, batch: Batch, block: Block) -> None:
        output = next((name for name, answer in block.answers.items() if answer.task.class_count(2)), None)
        output = next(iter(block.answers)) if output is None else output
        scores, rows = self._scores(block, output), block.columns["row"]
        ranks = selection.ranks(self._method, scores, rows, self.runner.sampler.seed)
        self.found.unusable += int(np.isnan(ranks).sum())
        if not len(chosen := np.flatnonzero(ranks >= self._least)):
            return
        keys = {name: values[chosen] for name, values in block.keys().items() if name != "error"}
        keys = {"input." * (name == _SCORE) + name: values for name, values in keys.items()} | {_SCORE: scores[chosen]}
        order = np.argsort(batch.rows)
        contents = self._contents(batch, order[np.searchsorted(batch.rows, rows[chosen], sorter=order)])
        self._keep(
            Candidate((ranks[at], -rows[at]), content, record, self._samples(block, output, at))
            for at, content, record in zip(chosen.tolist(), contents, records(keys), strict=True)
        )

    def _scores(self, block: Block, output: str) -> Array:
        """By row. For many tokens, pixels, labels or values, the mean over them."""
        answer, fields = block.answers[output], block.fields(output)
        if self._method in (BATCH_BALD, MARGIN):
            if "confidence" not in fields or fields["confidence"][0].size != 1:
                shape = ", ".join(map(str, fields["mean"].shape[1:]))
                raise _needs_classes(self._method, f"{output!r} is read as {answer.task.name}, shaped [rows, {shape}]")
            if self._method == MARGIN:
                return selection.margins(
                    selection.distributions(fields["probs"].reshape(len(block), -1), "probabilities")
                )
        measure = next(name for name in MEASURES[self._method] if name in fields)
        if fields[measure].ndim == 1:
            return fields[measure]
        flat = Summary().columns(block, brief=True)
        return flat.get(column(output, f"mean_{measure}"), flat.get(column(output, measure), np.empty(0)))

    def _samples(self, block: Block, output: str, at: int) -> Array | None:
        if self._method != BATCH_BALD:
            return None
        values = block.columns[column(output, "samples")][at]
        return selection.distributions(values.reshape(len(values), -1), task_of(self.runner.sampler, output).kind)

    def _contents(self, batch: Batch, rows: Array) -> list[tuple[bytes, str]]:
        """Long texts can differ past their first window."""
        part = self.runner.rows.take(batch, rows)
        texts = part.texts if part.texts and self.runner.listed else [""] * len(rows)
        return list(zip(of_rows(part.inputs, self.runner.sampler.inputs).tolist(), texts, strict=True))

    def _keep(self, candidates: Iterable[Candidate]) -> None:
        best = self.found.best
        for each in candidates:
            best[each.content] = max(each, best.get(each.content, each))
        if len(best) > 2 * self._room:
            kept = heapq.nlargest(self._room, best.values())
            self.found.best, self._least = {each.content: each for each in kept}, kept[-1].order[0]


def select(
    monte_carlo: MonteCarlo,
    inputs: Inputs,
    n: int,
    *,
    method: str = POWER,
    skip: Listing = (),
    read_options: ReadOptions | None = None,
    class_names: Sequence[str] | None = None,
) -> Results:
    """The `n` rows to label next, in the order that they were chosen. No two are equal, and none equals a row to skip.

    Args:
        inputs: as for `infer`.
        method: "power", "bald", "batchbald", "entropy" or "margin".
        skip: the rows that have labels already: their numbers or ids, or files that list those.
    """
    picker = Picker(monte_carlo, n, method, Listed(skip, read_options), read_options, class_names)
    source = picker.runner.opener.open(inputs)
    picker.scan(source, None, lambda _: None)
    return Results(picker.picks(), notices_of(picker.runner, source.notices))


def _needs_classes(method: str, problem: str) -> ModelError:
    return ModelError(f"the method {method} needs one class for each row, but {problem}. Use power, bald or entropy.")
