"""Where a run's results go: into a file by way of its journal, into overlays, and into a list of rows."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxdrop.errors import OptionError
from onnxdrop.notices import Notice, Notices
from onnxdrop.predict import coco
from onnxdrop.predict.block import Block, column, ranking_outputs
from onnxdrop.predict.coco import Annotated
from onnxdrop.predict.fields import Fields
from onnxdrop.predict.journal import Entry, Journal
from onnxdrop.predict.overlays import write_maps
from onnxdrop.predict.predictor import Predictor, Request
from onnxdrop.predict.results import with_notices
from onnxdrop.predict.shortlist import Shortlist
from onnxdrop.predict.summary import Summary, varying_outputs
from onnxdrop.signature import Array
from onnxdrop.tasks.common.task import VALUES
from onnxdrop.writers.results import DELIMITERS, check_suffix, write_results
from onnxdrop.writers.text import records

_SPREADS = ("std", "predictive_std")


class Step(NamedTuple):
    """The results of some consecutive rows, in their order. The other fields are those of their `Stretch`."""

    blocks: list[Block]
    end: int = 0
    row_bytes: int = 0
    is_flawed: bool = False


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """
    Attributes:
        top: list so many of the most uncertain rows, by the column `top_by`.
        first: without `top`, list so many of the first rows. None is all of them, unless there is an `output`.
        labels: COCO's annotations, which give the ids of an output in that format.
        for_terminal: a listed row has only what fits one.
    """

    output: Path | None = None
    resume: bool = False
    keep_samples: bool = False
    overlays: Path | None = None
    top: int | None = None
    top_by: str | None = None
    first: int | None = None
    labels: Annotated | None = None
    for_terminal: bool = False

    def __post_init__(self) -> None:
        if self.resume and not self.output:
            raise OptionError("--resume has no effect without -o. Add that, or leave it out.")
        if self.labels is not None and not self.is_coco:
            raise OptionError(f"--labels has no effect without -o NAME{coco.SUFFIX}. Add that, or leave it out.")
        if self.top_by and not self.top:
            raise OptionError("--top-by has no effect without --top. Add that, or leave it out.")
        if self.top is not None and (not isinstance(self.top, int) or self.top < 1):
            raise OptionError(f"top must be a number of rows, at least 1, but is {self.top!r}.")
        if self.keep_samples and (self.is_flat or (self.for_terminal and not self.output)):
            raise OptionError(
                "--keep-samples needs a place for them: --json, or -o with .npz, .parquet, .jsonl or .json."
            )

    @property
    def suffix(self) -> str | None:
        return check_suffix(self.output) if self.output else None

    @property
    def is_flat(self) -> bool:
        return self.suffix in DELIMITERS

    @property
    def is_coco(self) -> bool:
        return self.output is not None and self.output.name.lower().endswith(coco.SUFFIX)

    def request(self, predictor: Predictor) -> Request:
        """With the fields that the results are to have, and those that it takes to rank and to draw them."""
        wanted, needed = predictor.options.decision.fields, list[str]()
        if wanted and self.top:
            by = _ranked_by(predictor, self)
            # A column such as mean_entropy or probs.7 is made of a field.
            needed += re.split(r"[.]|(?:mean|max)_", by) if by else ["entropy", "angular_spread"]
            needed += [] if by else [f"{name}.{field}" for name in _of_values(predictor) for field in _SPREADS]
        if wanted and self.overlays:
            needed += [f"{name}.mean" for name in _of_values(predictor)]
        return Request(keep_samples=self.keep_samples, fields=Fields(wanted, needed))

    def journal(self) -> contextlib.AbstractContextManager[Journal | None]:
        return Journal(self.output) if self.output else contextlib.nullcontext()


class Collector:
    """Takes a run's steps in order. With an output, `journal` is open.

    Attributes:
        notices: those of the loop, which a resumed run must tell again.
    """

    def __init__(self, predictor: Predictor, delivery: Delivery, journal: Journal | None, notices: Notices) -> None:
        self._predictor, self._delivery, self._journal, self.notices = predictor, delivery, journal, notices
        self._skips = predictor.options.reading.on_error == "skip"
        outputs, by = ranking_outputs(predictor), _ranked_by(predictor, delivery)
        wanted = predictor.options.decision.fields
        self._fields = Fields(wanted and (*wanted, *coco.NEEDED) if delivery.is_coco else wanted)
        self._shortlist = Shortlist(delivery.top or delivery.first or 0, outputs, ranked=bool(delivery.top), by=by)
        lists_all = delivery.top is None and delivery.first is None and not delivery.output
        self._every_row: list[dict[str, Any]] | None = [] if lists_all else None
        self._summary = Summary(self._fields.wanted or ())
        self._row_axes: dict[str, int] = {}
        self._counts: Counter[str] = Counter()

    def is_usable(self, entry: Entry) -> bool:
        """What became of a flawed row depends on `on_error`, which may have changed."""
        return not entry["is_flawed"] or bool(entry["skips"] == self._skips)

    def replay(self, entries: Iterable[Entry]) -> dict[int, int]:
        """Take in what an earlier run did, and return each step's `row_bytes` by its end."""
        done = {}
        for entry in entries:
            for scores, shown in entry["listed"]:
                self._shortlist.add(scores, shown)
            done[entry["end"]], self._counts = entry["row_bytes"], Counter(entry["counts"])
            self.notices.merge(Notice(*each) for each in entry["notices"])
        return done

    def add(self, step: Step) -> None:
        if not self._row_axes:
            self._look_at(step.blocks[0])
        listed, written = [], []
        for block in step.blocks:
            wanted = block.shown(self._fields)
            if not self._shortlist.is_complete:
                scores, shown = self._summary.columns(block, for_terminal=True), wanted.columns
                if self._delivery.for_terminal:
                    shown = scores if wanted is block else self._summary.columns(wanted, for_terminal=True)
                if len(best := np.sort(self._shortlist.add(scores, shown))):
                    listed.append([{name: values[best] for name, values in each.items()} for each in (scores, shown)])
            if self._every_row is not None:
                self._every_row += records(self._with_or_without_errors(wanted.columns))
            if self._delivery.overlays:
                covers = self._predictor.output_covers
                self._counts["overlays"] += write_maps(block, self._delivery.overlays, covers, self._fields)
            if self._journal:
                written.append(self._as_written(wanted))
            self._counts.update(_counts(block))
        if self._journal:
            state = {"counts": dict(self._counts), "notices": [(each.code, str(each)) for each in self.notices]}
            place = {"end": step.end, "row_bytes": step.row_bytes, "is_flawed": step.is_flawed, "skips": self._skips}
            self._journal.append(place | state | {"listed": listed, "written": written})

    def about_the_file(self) -> Iterator[Notice]:
        for name in sorted(self._summary.wide):
            yield Notice(
                "summarised",
                f"the file holds a summary of {name!r}. For all its values, write .npz, .parquet or .jsonl.",
            )

    def write(self, metadata: Mapping[str, Any], notices: Iterable[Notice]) -> None:
        if self._journal and self._delivery.output:
            with write_results(self._delivery.output, with_notices(metadata, notices), self._row_axes) as write:
                for entry in self._journal.entries():
                    # A large image's results are let go of before the next are read.
                    while entry["written"]:
                        write(self._with_or_without_errors(entry["written"].pop(0)))

    def write_coco(self, results: coco.CocoResults) -> None:
        assert self._journal is not None
        assert self._delivery.output is not None
        results.write(self._delivery.output, (each for entry in self._journal.entries() for each in entry["written"]))

    def rows(self) -> list[dict[str, Any]]:
        if self._every_row is not None:
            return self._every_row
        return list(map(self._with_or_without_errors, self._shortlist.rows()))

    def totals(self) -> dict[str, Any]:
        """`samples_used` is the mean over the rows that were not skipped. Only calibrated rows can abstain."""
        counts = self._counts
        return {
            "row_count": counts["rows"],
            "samples_used": counts["samples"] / (counts["rows"] - counts["skipped"]),
            "abstained": counts.get("abstained"),
            "overlays": counts["overlays"],
            "skipped": counts["skipped"],
            "ranked_by": self._shortlist.column,
        }

    def _look_at(self, block: Block) -> None:
        engine = self._predictor.engine
        if self._journal or not self._shortlist.is_complete:
            varying = varying_outputs(engine.model.proto, engine.inputs, engine.report.row_axes)
            self._summary.varying = varying | engine.prepared.ragged
        for output, answer in block.answers.items():
            self._row_axes |= {column(output, name): axis for name, axis in answer.row_axes.items()}

    def _as_written(self, block: Block) -> dict[str, Array]:
        if self._delivery.is_flat:
            columns = self._summary.columns(block)
            if self._fields.wanted and columns.keys() == block.keys().keys() and any(map(block.fields, block.answers)):
                raise OptionError("a flat table has no room for these --fields. Write .npz, .parquet or .jsonl.")
            return columns
        # An .npz array is as wide as its longest text, so the texts stay in the input.
        has_no_texts = self._delivery.suffix == ".npz" and "text" not in block.kept
        return {name: values for name, values in block.columns.items() if not (has_no_texts and name == "text")}

    def _with_or_without_errors(self, columns: dict[str, Any]) -> dict[str, Any]:
        return columns if self._skips else {name: values for name, values in columns.items() if name != "error"}


def _ranked_by(predictor: Predictor, delivery: Delivery) -> str | None:
    record = predictor.calibration
    is_by_novelty = record and record.novelty and record.monte_carlo.ignores_mc_variance
    return delivery.top_by or ("novelty" if is_by_novelty else None)


def _of_values(predictor: Predictor) -> list[str]:
    return [name for name, task in predictor.engine.tasks.items() if task.calibrator == VALUES]


def _counts(block: Block) -> dict[str, int]:
    fields, failed = block.fields(next(iter(block.answers))), block.failed()
    counts = {"rows": len(block), "samples": int(fields["samples_used"].sum()), "skipped": int(failed.sum())}
    if "abstain" in fields and fields["abstain"].ndim == 1:
        counts["abstained"] = int(fields["abstain"][~failed].sum())
    return counts
