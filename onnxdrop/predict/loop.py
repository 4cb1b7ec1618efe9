"""The one loop that takes rows through a predictor. Every command, function and Ray worker is a reader of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.data.source import Source
from onnxdrop.engine.layout import TOGETHER
from onnxdrop.errors import NanRowError, NotANumberError
from onnxdrop.notices import Notices
from onnxdrop.predict import batching
from onnxdrop.predict.predictor import Outcome, Predictor, Request
from onnxdrop.progress import Progress, no_progress
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import rows_first


@dataclass
class Stretch:
    """What came of some consecutive rows.

    Attributes:
        failed: the rows that were skipped, with their errors.
        end: the number of rows up to the last of these.
        row_bytes: what each took, which sizes the next stretch.
        is_flawed: some row has no sound result, whether or not it was skipped.
    """

    outcomes: list[Outcome] = field(default_factory=list)
    failed: list[Batch] = field(default_factory=list)
    end: int = 0
    row_bytes: int = 0
    is_flawed: bool = False


@dataclass
class Loop:
    """One pass of a predictor over some rows.

    Attributes:
        skips: a row that gives NaN is set aside with its reason. By default, as `on_error` says.
        known: outcomes that a survey has already paid for. One that is used whole is let go of.
    """

    predictor: Predictor
    request: Request = field(default_factory=Request)
    progress: Progress = no_progress
    notices: Notices = field(default_factory=Notices)
    skips: bool | None = None
    known: Sequence[Outcome] = ()

    def __post_init__(self) -> None:
        if self.skips is None:
            self.skips = self.predictor.options.reading.on_error == "skip"
        self._known_rows = np.concatenate([np.zeros(0, np.int64), *(each.batch.rows for each in self.known)])
        self._owners = np.repeat(np.arange(len(self.known)), [len(each.batch.rows) for each in self.known])
        self._unused, self.known = dict(enumerate(self.known)), ()

    def stream(
        self,
        source: Source,
        wanted: Callable[[Batch], Array] | None = None,
        *,
        least_bytes: int = 0,
        earlier: Mapping[int, int] | None = None,
    ) -> Iterator[Stretch]:
        """Every row of a source, in stretches of a few megabytes.

        Args:
            wanted: tells by row which are needed. Rows that mix run with all the others.
            least_bytes: a row counts as so many, so that costly rows come in short stretches.
            earlier: the `row_bytes` of an earlier pass by each stretch's end, so that this one is cut alike.
        """
        engine, size = self.predictor.engine, self.predictor.options.runtime.batch_size
        held, end = least_bytes, 0
        for window in batching.windows(engine, source, self.notices, size, lambda rows: rows * held):  # noqa: B023
            end += sum(len(batch.rows) for batch in window)
            stretch = Stretch(end=end)
            for batch in window:
                self.run(batch, stretch, wanted(batch) if wanted else None)
            if rows := sum(len(each.batch.rows) for each in stretch.outcomes):
                held = max(sum(each.nbytes for each in stretch.outcomes) // rows, least_bytes)
            held = stretch.row_bytes = (earlier or {}).get(end, held)
            yield stretch

    def outcomes(self, source: Source, wanted: Callable[[Batch], Array] | None = None) -> Iterator[Outcome]:
        for stretch in self.stream(source, wanted):
            yield from stretch.outcomes

    def run(self, batch: Batch, stretch: Stretch, wanted: Array | None = None) -> None:
        """Add what comes of a batch that `batching` gave."""
        engine = self.predictor.engine
        needed = np.ones(len(batch.rows), bool) if wanted is None else wanted.copy()
        if (
            needed.any()
            and not needed.all()
            and not batch.errors
            and batching.is_inseparable(engine.layout(batch.inputs))
        ):
            needed[:] = True
        for known in self._known_among(batch.rows[needed]) if not batch.errors else ():
            needed &= ~np.isin(batch.rows, known.batch.rows)
            self._add(known, stretch)
        self.progress(len(needed) - int(needed.sum()))
        if needed.any():
            self._salvage(
                batch if needed.all() else batch.take(np.flatnonzero(needed), engine.inputs), stretch, self.progress
            )

    def _known_among(self, rows: Array) -> Iterator[Outcome]:
        if not self._unused:
            return
        for at in sorted(self._unused.keys() & self._owners[np.isin(self._known_rows, rows)].tolist()):
            is_used = np.isin(self._unused[at].batch.rows, rows)
            outcome = self._unused.pop(at) if is_used.all() else self._unused[at]
            yield outcome.take(np.flatnonzero(is_used), self.predictor.engine.inputs)

    def _salvage(self, batch: Batch, stretch: Stretch, progress: Progress) -> None:
        """A classifier's NaN stops a whole batch, which is then halved until the row is found."""
        engine = self.predictor.engine
        if batch.errors:
            progress(len(batch.rows))
            stretch.failed.append(batch)
            stretch.is_flawed = True
            return
        try:
            outcome = self.predictor.predict(batch, self.request, progress)
        except NotANumberError as error:
            if len(batch.rows) > 1 and engine.layout(batch.inputs).rows == TOGETHER:
                raise
            if len(batch.rows) > 1:
                for half in np.array_split(np.arange(len(batch.rows)), 2):
                    self._salvage(batch.take(half, engine.inputs), stretch, no_progress)
            elif self.skips:
                self._salvage(batch.failed(str(error)), stretch, no_progress)
            else:
                raise NanRowError(f"on row {batch.rows[0]}, counting from 0, {error}") from error
        else:
            self._add(outcome, stretch)

    def _add(self, outcome: Outcome, stretch: Stretch) -> None:
        batch, specs = outcome.batch, self.predictor.engine.inputs
        sound = np.ones(len(batch.rows), bool)
        for name, is_finite in _finite_rows(outcome, self.predictor.engine.outputs[0]):
            if not len(bad := np.flatnonzero(sound & ~is_finite)):
                continue
            reason, stretch.is_flawed = f"output {name!r} is NaN or infinite", True
            if self.skips:
                sound[bad] = False
                stretch.failed.append(batch.take(bad, specs).failed(f"{reason}."))
            elif not self.notices.has("not-finite"):
                self.notices.add(
                    "not-finite",
                    f"{reason} for some rows, first for row {batch.rows[bad[0]]}, counting from 0. Check their input. "
                    "--on-error skip marks such rows.",
                )
        if sound.any():
            stretch.outcomes.append(outcome.take(np.flatnonzero(sound), specs))


def _finite_rows(outcome: Outcome, first_output: str) -> Iterator[tuple[str, Array]]:
    """By output. A logit of minus infinity is no fault, as long as the probabilities are numbers."""
    if outcome.lists is not None:
        yield first_output, np.isfinite([each.fields["entropy"] for each in outcome.lists])
    for name, (answer, fields) in outcome.maps.items():
        if not answer.task.is_classifier:
            yield name, np.array([all(np.isfinite(fields.get(each, 0)).all() for each in ("mean", "std", "variance"))])
    for name, estimate in outcome.estimates.items():
        if estimate.entropy is None:
            means = rows_first(estimate)["mean"]
            yield name, np.isfinite(means).all(axis=tuple(range(1, means.ndim)))
