"""Streaming a pool of rows, and keeping only those that may be labelled next."""

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final

import numpy as np

from onnxdrop import model_io
from onnxdrop.atomic import guarding
from onnxdrop.batch import Batch
from onnxdrop.cells import objects
from onnxdrop.data.listed import Listed, Listing
from onnxdrop.data.opening import Inputs, PathLike
from onnxdrop.data.source import Source
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.notices import Notices
from onnxdrop.options import FOR_SELECT
from onnxdrop.options.keywords import with_keywords
from onnxdrop.predict import acquisition
from onnxdrop.predict.acquisition import BATCH_BALD, MARGIN, MEASURES, METHODS, POWER
from onnxdrop.predict.block import Block, block_of, column, ranking_outputs
from onnxdrop.predict.hashes import row_hashes
from onnxdrop.predict.job import naming_the_way_out
from onnxdrop.predict.loop import Loop, Stretch
from onnxdrop.predict.monte_carlo import MonteCarlo, predictor_for, remember
from onnxdrop.predict.predictor import Predictor, Request
from onnxdrop.predict.resolving import CalibrationSource, record_of
from onnxdrop.predict.results import Results, check_result_file, metadata_of, with_notices
from onnxdrop.predict.summary import Summary
from onnxdrop.predict.survey import survey
from onnxdrop.progress import Progress, no_progress
from onnxdrop.signature import Array
from onnxdrop.writers.results import write_results
from onnxdrop.writers.text import records

# BatchBALD chooses among rows drawn by their information: this many for each pick, and at least so many in all.
_CHOICE, _LEAST_CHOICE = 4, 1024
_SCORE: Final = "score"


@dataclass(frozen=True, order=True)
class Candidate:
    """The greater is the better: by its rank, and then the earlier row. Equal rows have one `content`."""

    order: tuple[float, int]
    content: tuple[int, str] = field(compare=False)
    record: dict[str, Any] = field(compare=False)
    samples: Array | None = field(compare=False)


@dataclass
class Pool:
    """What some of the pool holds.

    Attributes:
        best: by content.
        labelled: the contents of the rows to skip.
        met: the entries of the list that they matched.
        unusable: the number of rows that could not be read, or that gave NaN.
        example: the id of a row, if they have any.
    """

    best: dict[tuple[int, str], Candidate] = field(default_factory=dict)
    labelled: set[tuple[int, str]] = field(default_factory=set)
    met: set[str | int] = field(default_factory=set)
    rows: int = 0
    unusable: int = 0
    example: str = ""


def selecting(
    model: MonteCarlo | model_io.Source, asked: Mapping[str, Any], calibration: CalibrationSource, method: str
) -> Predictor:
    """One with the options that a method needs. BatchBALD compares rows sample by sample, so each must be one model."""
    if method not in METHODS:
        raise OptionError(f"method must be one of {', '.join(METHODS)}, but is {method!r}.")
    if method != BATCH_BALD:
        return predictor_for(model, asked, calibration)
    if asked.keys() & {"sure", "tolerance", "row_keys"}:
        raise OptionError(
            f"--method {method} draws every sample, with shared masks. Leave out --sure, --tolerance and --row-keys."
        )
    if (record := record_of(calibration)) and not record.fixed.get("shared_masks"):
        raise OptionError(
            f"--method {method} samples with shared masks, for which the calibration does not hold. Leave out "
            "--calibration, choose another --method, or calibrate again with --shared-masks."
        )
    return predictor_for(
        model, {**asked, "shared_masks": True, "row_keys": None, "tolerance": None, "sure": None}, calibration
    )


class Picker:
    """Its memory follows the number of picks and of rows to skip, and not the size of the pool.

    Attributes:
        predictor: after `scan`, it holds what the data decided.
    """

    def __init__(self, predictor: Predictor, n: int, method: str, listed: Listed) -> None:
        if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < 1:
            raise OptionError(f"n must be a whole number of rows, at least 1, but is {n!r}.")
        if method in (BATCH_BALD, MARGIN) and predictor.whole_task:
            raise _needs_classes(method, f"the task {predictor.whole_task.name} gives lists")
        self.predictor, self._n, self._method, self._listed = predictor, n, method, listed
        self.request, self.notices = Request(keep_samples=method == BATCH_BALD), Notices()
        self._choice = max(_CHOICE * n, _LEAST_CHOICE) if method == BATCH_BALD else n
        # The copy of a row to skip may come before it, and take up a place.
        self._room = self._choice + len(self._listed)
        self.found, self._least = Pool(met=self._listed.met), -np.inf

    def scan(self, source: Source, progress: Progress = no_progress) -> None:
        with naming_the_way_out():
            self.predictor, known = survey(self.predictor, source, self.request)
            loop = Loop(self.predictor, self.request, progress, self.notices, known=known)
            for stretch in loop.stream(source, self.wanted):
                self.offer(stretch)

    def wanted(self, batch: Batch) -> Array:
        """By row, whether it is not to be skipped."""
        listed = self._listed.holds(batch)
        self.found.rows += len(listed)
        if listed.any() and not batch.errors:
            self.found.labelled.update(self._contents(batch, np.flatnonzero(listed)))
        return ~listed

    def offer(self, stretch: Stretch) -> None:
        for batch in stretch.failed:
            if not self.found.unusable:
                self.notices.add("unusable-rows", f"some rows cannot be picked. The first: {(batch.errors or [''])[0]}")
            self.found.unusable += len(batch.rows)
        for outcome in stretch.outcomes:
            self._rank(outcome.batch, block_of(self.predictor, outcome))

    def hand_over(self) -> Pool:
        """What was found since the last call, for another picker's `add`."""
        found, self._listed.met = self.found, set()
        self.found, found.example = Pool(met=self._listed.met), self._listed.example or ""
        return found

    def add(self, other: Pool) -> None:
        self._listed.interpret(other.example)
        self.found.labelled |= other.labelled
        self.found.met |= other.met
        self.found.rows += other.rows
        self.found.unusable += other.unusable
        self._keep(other.best.values())

    def finish(self, notices: Notices, decided: Mapping[str, Any], output: Path | None) -> Results:
        """The picks. `notices` and `decided` are those of the reading."""
        picks = self._picks()
        notices = Notices(self.predictor.notices, notices, self.notices)
        metadata = metadata_of(self.predictor, decided)
        metadata["settings"] = {"method": self._method} | metadata["settings"]
        if output:
            columns = {name: [pick[name] for pick in picks] for name in picks[0]}
            with write_results(output, with_notices(metadata, notices)) as write:
                write({name: objects(v) if isinstance(v[0], str) else np.array(v) for name, v in columns.items()})
        return Results(picks, tuple(notices), metadata, {"row_count": self.found.rows, "skipped": self.found.unusable})

    def _picks(self) -> list[dict[str, Any]]:
        found = self.found
        best = heapq.nlargest(self._choice, (c for content, c in found.best.items() if content not in found.labelled))
        if not best:
            raise InputError(f"no row is left to pick: all {found.rows:,} are skipped, or equal a row that is.")
        if self._method == BATCH_BALD:
            samples = np.stack([np.asarray(each.samples) for each in best])
            best = [best[at] for at in acquisition.batch_bald(samples, self._n, self.predictor.options.sampling.seed)]
        self.notices.merge(self._listed.notices())
        if len(best) < self._n:
            self.notices.add("few-left", f"only {len(best):,} different rows are left to pick, not {self._n:,}.")
        return [each.record for each in best]

    def _rank(self, batch: Batch, block: Block) -> None:
        outputs = ranking_outputs(self.predictor)
        output = next((name for name in outputs if block.answers[name].task.is_classifier), outputs[0])
        scores, rows = self._scores(block, output), block.columns["row"]
        ranks = acquisition.ranks(self._method, scores, rows, self.predictor.options.sampling.seed)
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
                return acquisition.margins(
                    acquisition.distributions(fields["probs"].reshape(len(block), -1), "probabilities")
                )
        measure = next(name for name in MEASURES[self._method] if name in fields)
        if fields[measure].ndim == 1:
            return fields[measure]
        flat = Summary().columns(block, for_terminal=True)
        return flat.get(column(output, f"mean_{measure}"), flat.get(column(output, measure), np.empty(0)))

    def _samples(self, block: Block, output: str, at: int) -> Array | None:
        if self._method != BATCH_BALD:
            return None
        values = block.columns[column(output, "samples")][at]
        return acquisition.distributions(values.reshape(len(values), -1), self.predictor.task_of(output).kind)

    def _contents(self, batch: Batch, rows: Array) -> list[tuple[int, str]]:
        """Long texts can differ past their first window."""
        specs = self.predictor.engine.inputs
        part = batch.take(rows, specs)
        texts = part.texts if part.texts and self.predictor.whole_task else [""] * len(rows)
        return list(zip(row_hashes(part.inputs, specs).tolist(), texts, strict=True))

    def _keep(self, candidates: Iterable[Candidate]) -> None:
        best = self.found.best
        for each in candidates:
            best[each.content] = max(each, best.get(each.content, each))
        if len(best) > 2 * self._room:
            kept = heapq.nlargest(self._room, best.values())
            self.found.best, self._least = {each.content: each for each in kept}, kept[-1].order[0]


@with_keywords(FOR_SELECT)
def select(
    monte_carlo: MonteCarlo | model_io.Source,
    inputs: Inputs,
    n: int,
    *,
    method: str = POWER,
    skip: Listing = (),
    calibration: CalibrationSource = None,
    output: PathLike | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Results:
    """The `n` rows to label next, in the order that they were chosen. No two are equal, and none equals a row to skip.

    Args:
        method: "power", "bald", "batchbald", "entropy" or "margin".
        skip: the rows that have labels already: their numbers or ids, or files that list those.

    The other arguments are those of `infer`.
    """
    with guarding():
        picker = open_picker(selecting(monte_carlo, options, calibration, method), n, method, skip, output)
        picker.predictor, source = picker.predictor.opened(inputs)
        picker.scan(source, progress or no_progress)
        results = picker.finish(source.notices, source.opened.context.decided, Path(output) if output else None)
    remember(monte_carlo, picker.predictor)
    return replace(results, index=source.opened.index)


def open_picker(predictor: Predictor, n: int, method: str, skip: Listing, output: PathLike | None) -> Picker:
    check_result_file(output, predictor)
    return Picker(predictor, n, method, Listed(skip, predictor.options.reading))


def _needs_classes(method: str, problem: str) -> ModelError:
    return ModelError(f"the method {method} needs one class for each row, but {problem}. Use power, bald or entropy.")
