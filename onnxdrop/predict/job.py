"""One whole run: every row of an input, from its survey to its results."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Final

import numpy as np

from onnxdrop.atomic import files_read
from onnxdrop.batch import Batch
from onnxdrop.data.opening import Inputs
from onnxdrop.data.source import Source
from onnxdrop.data.tables.frames import as_frame, columns_of
from onnxdrop.errors import NanRowError, RowError
from onnxdrop.notices import Notices
from onnxdrop.origins import window_of
from onnxdrop.predict import batching
from onnxdrop.predict.block import Block, blank, block_of, in_order
from onnxdrop.predict.coco import CocoResults
from onnxdrop.predict.delivery import Collector, Delivery, Step
from onnxdrop.predict.journal import Header, Journal, digest
from onnxdrop.predict.loop import Loop, Stretch
from onnxdrop.predict.predictor import Predictor, Request
from onnxdrop.predict.results import Results, check_result_file, metadata_of
from onnxdrop.predict.survey import survey
from onnxdrop.progress import Progress, no_progress

# A row costs weights times samples. On a CPU it counts as a byte for so many of those, which makes a step of about a
# minute at most: that is what a kill can cost.
_WEIGHTS_FOR_A_BYTE: Final = 1 << 15
_LARGE_PIXELS, _CORNER = 1 << 21, 256


@contextlib.contextmanager
def naming_the_way_out() -> Iterator[None]:
    try:
        yield
    except (RowError, NanRowError) as error:
        raise type(error)(f"{error} To go on past such rows, give --on-error skip.") from error


class Job:
    """It opens its input at once. Use it within `atomic.guarding`.

    Attributes:
        predictor: after `run`, it holds what the data decided.
        total: the number of rows, or an estimate.
    """

    def __init__(self, predictor: Predictor, inputs: Inputs, delivery: Delivery) -> None:
        self.predictor, self._inputs, self._delivery = predictor, inputs, delivery
        check_result_file(delivery.output, predictor)
        before = len(files_read())
        self.predictor, self._source = predictor.opened(inputs)
        self._files, self.total = files_read()[before:], self._source.total
        self._of_the_rows, self._of_this_run = Notices(), Notices()
        self._coco = (
            CocoResults(self.predictor, self._source, delivery.labels, self._of_this_run) if delivery.is_coco else None
        )

    @property
    def notices(self) -> Notices:
        """So far. What was skipped or assumed often explains an error."""
        return Notices(self._lasting_notices(), self._of_this_run)

    def run(self, progress: Progress = no_progress, on_start: Callable[[], object] | None = None) -> Results:
        """`on_start` is called once all is decided, before the long part."""
        delivery = self._delivery
        with delivery.journal() as journal, naming_the_way_out():
            earlier = journal.earlier if journal and delivery.resume else None
            if earlier and self.predictor.drew_seed:
                self.predictor = self.predictor.with_options({"seed": earlier.seed})
            request = delivery.request(self.predictor)
            if request.fields.wanted:
                _check_fields(self.predictor, self._source, request)
            self.predictor, known = survey(self.predictor, self._source, request)
            collector = Collector(self.predictor, delivery, journal, self._of_the_rows)
            done = self._start(journal, collector) if journal else {}
            if on_start:
                on_start()
            loop = Loop(self.predictor, request, progress, self._of_the_rows, known=known)
            del known
            for step in batching.overlapped(self._steps(loop, done), self.predictor.engine):
                collector.add(step)
                # A large image's results are not to be held beside the next one's.
                step.blocks.clear()
            self._of_the_rows.merge(collector.about_the_file())
            metadata = metadata_of(self.predictor, self._source.opened.context.decided)
            if self._coco:
                collector.write_coco(self._coco)
            else:
                collector.write(metadata, self._lasting_notices())
        return Results(collector.rows(), tuple(self.notices), metadata, collector.totals(), self._source.opened.index)

    def _lasting_notices(self) -> Notices:
        return Notices(self.predictor.notices, self._source.notices, self._of_the_rows)

    def _start(self, journal: Journal, collector: Collector) -> dict[int, int]:
        """The steps of an earlier run that need not be run again."""
        delivery = self._delivery
        header = Header(self.predictor.options.sampling.seed, self._facts())
        journal.start(header, [delivery.overlays] if delivery.overlays else [])
        if not delivery.resume:
            return {}
        if not journal.earlier:
            self._of_this_run.add(
                "resume", f"no stopped run of {delivery.output} was found, so this one starts at the first row."
            )
            return {}
        if done := collector.replay(journal.resume(header, collector.is_usable)):
            self._of_this_run.add("resume", f"resumed after {max(done):,} rows.")
        return done

    def _facts(self) -> dict[str, str]:
        """A digest of each thing that a resumed run must have as it was."""
        predictor, delivery = self.predictor, self._delivery
        metadata = metadata_of(predictor, {})
        metadata["settings"].pop("on_error", None)
        rows = self._inputs if (frame := as_frame(self._inputs)) is None else columns_of(frame)
        calibration = predictor.calibration and predictor.calibration.members()
        listing = delivery.keep_samples, delivery.top, delivery.top_by, delivery.first, delivery.for_terminal
        return {
            "the model": predictor.engine.model_hash,
            "an input": digest(self._files, _hash(rows) if isinstance(rows, Mapping) else rows),
            "a setting": digest((), metadata, calibration, predictor.card.class_names, listing, delivery.overlays),
        }

    def _steps(self, loop: Loop, done: Mapping[int, int]) -> Iterator[Step]:
        """Those after the ones that are `done`."""
        predictor, start = self.predictor, max(done, default=0)
        work = predictor.engine.weights * predictor.options.sampling.samples
        least_bytes = work // _WEIGHTS_FOR_A_BYTE if predictor.engine.device.name == "cpu" else 0
        wanted = (lambda batch: batch.rows >= start) if start else None
        like: Block | None = None
        # Skipped rows take their columns from a sound one, so they wait for the next.
        waiting: list[Batch] = []
        for stretch in loop.stream(self._source, wanted, least_bytes=least_bytes, earlier=done):
            waiting += stretch.failed
            if blocks := [block_of(predictor, outcome, loop.request.fields) for outcome in stretch.outcomes]:
                stretch.outcomes.clear()
                like = blocks[0].emptied()
                blocks = list(in_order([*blocks, *(blank(batch, like) for batch in waiting)]))
                yield Step(blocks, stretch.end, stretch.row_bytes, stretch.is_flawed or bool(waiting))
                waiting = []
        if waiting and like is None:
            raise batching.nothing_left((waiting[0].errors or [""])[0])
        if waiting and like is not None:
            yield Step(list(in_order([blank(batch, like) for batch in waiting])), stretch.end, stretch.row_bytes, True)


def _check_fields(predictor: Predictor, source: Source, request: Request) -> None:
    """The first results show an unknown field. A large image's would take minutes, so a corner of it goes ahead."""
    geometry = predictor.engine.geometry
    if predictor.whole_task or predictor.engine.settings.tiled or not geometry or geometry.fixed != (None, None):
        return
    first, _ = batching.first_rows(predictor.engine, source)
    if geometry.maps and math.prod(geometry.size_of(first.inputs[geometry.image.name].shape)) > _LARGE_PIXELS:
        side = slice(max(4 * geometry.stride, _CORNER))
        corners = {name: first.inputs[name][window_of(geometry.axes, side, side)].copy() for name in geometry.alike}
        Loop(predictor, request, skips=True).run(replace(first, inputs=first.inputs | corners), stretch := Stretch())
        for outcome in stretch.outcomes:
            block_of(predictor, outcome, request.fields)


def _hash(rows: Mapping[str, Any]) -> str:
    found = hashlib.sha256()
    for name, cells in rows.items():
        values = np.asarray(cells, object if isinstance(cells, list) else None)
        found.update(ascii((name, values.shape, values.dtype)).encode())
        found.update(ascii(values.tolist()).encode() if values.dtype == object else values.tobytes())
    return found.hexdigest()
