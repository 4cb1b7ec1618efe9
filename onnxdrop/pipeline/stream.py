"""Running a source through a sampler, and handing the results on in the order of the rows."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from onnxdrop.cells import listing, objects
from onnxdrop.data import Batch, ReadOptions, Source
from onnxdrop.engine.estimate import Estimate
from onnxdrop.engine.layout import TOGETHER
from onnxdrop.engine.monte_carlo import MonteCarlo, class_names_of, keys_by_content, layout_of, settings_of, twin_of
from onnxdrop.errors import ModelError, NotANumberError, OptionError
from onnxdrop.origins import Frame, images_in
from onnxdrop.pipeline import lists, skipping
from onnxdrop.pipeline.answers import Block, in_order, named_outputs
from onnxdrop.pipeline.opening import Opener, as_names, names_for, with_names
from onnxdrop.pipeline.rows import Rows, nothing_left
from onnxdrop.signature import Array
from onnxdrop.tasks.entities import OUTSIDE, Entities


class Calibration(Protocol):
    """What the pipeline uses of `onnxdrop.Calibration`."""

    @property
    def output(self) -> str: ...
    @property
    def class_names(self) -> tuple[str, ...] | None: ...
    def read_options(self, options: ReadOptions | None = None) -> ReadOptions: ...
    def check(self, model_hash: str, coverage: float | None = None, risk: float | None = None) -> None: ...
    def _completed(self, sampler: MonteCarlo) -> MonteCarlo: ...
    def apply(self, estimate: Estimate, *, coverage: float | None = None, risk: float | None = None) -> Estimate: ...


class Step(NamedTuple):
    """The results of the rows up to `end`, and the bytes that each took, which size the next run of rows."""

    blocks: list[Block]
    end: int
    row_bytes: int


class Runner:
    """A sampler, with all else that decides a row's results, so that every way in gives the same.

    Args:
        numbered: the rows' numbers tell them from all other rows, as in a whole data set and unlike in a request.
    """

    def __init__(
        self,
        sampler: MonteCarlo,
        options: ReadOptions | None,
        *,
        class_names: Sequence[str] | None = None,
        keep_samples: bool = False,
        calibration: Calibration | None = None,
        coverage: float | None = None,
        risk: float | None = None,
        numbered: bool = True,
    ) -> None:
        self.notices: list[str] = []
        class_names = as_names(class_names)
        # The one output that the names are for, if they are not for any that has as many classes.
        self._named: str | None = None
        if isinstance(calibration, str | os.PathLike):
            raise OptionError("calibration must be a Calibration. Give `onnxdrop.Calibration.load(path)`.")
        if calibration is not None:
            calibration.check(sampler.model_hash, coverage, risk)
            sampler, options = calibration._completed(sampler), calibration.read_options(options)
            if calibration.class_names and not class_names:
                class_names, self._named = calibration.class_names, calibration.output
            elif calibration.class_names and tuple(class_names or ()) != calibration.class_names:
                self.notices.append("--class-names differs from the calibration's names, or their order, and is used.")
        elif coverage is not None or risk is not None:
            self.notices.append("coverage and risk have no effect without a calibration.")
        self.listed = listed = settings_of(sampler).listed
        if listed and keep_samples:
            raise OptionError(f"the task {listed.name} gives lists, and keeps no samples. Leave that option out.")
        self._class_names = class_names = names_for(listed, class_names, options) or class_names_of(sampler)
        if listed is Entities and not class_names:
            raise OptionError("the task entities needs the labels' names, such as O and B-PER. Give --class-names.")
        if listed is Entities and class_names and OUTSIDE not in class_names:
            self.notices.append(
                f"no label is called {OUTSIDE}, so every word is part of an entity. The labels are "
                f"{listing(class_names, 3)}; --class-names gives others."
            )
        self.sampler = twin_of(sampler, with_names(settings_of(sampler), class_names, None))
        self.opener = Opener(sampler, options)
        self._by_content = keys_by_content(self.sampler, numbered)
        self._keep_samples = keep_samples
        self._calibration = calibration
        self._coverage, self._risk = coverage, risk
        self.skips = self.opener.options.on_error == "skip"
        self.rows = Rows(self.sampler, self.notices)

    def steps(
        self,
        source: Source,
        batch_size: int | None,
        progress: Callable[[float], None],
        done: Mapping[int, int],
        least_bytes: int,
    ) -> Iterator[Step]:
        """Every row after those that are `done`, which has the `row_bytes` of each earlier step by its end.

        A row counts as at least `least_bytes`, so that costly rows come in short steps.
        """
        held, start, end = least_bytes, max(done, default=0), 0
        like: Block | None = None
        # Skipped rows take their columns from a sound one, so they wait for the next.
        waiting: list[Batch] = []
        for window in self.rows.windows(source, batch_size, lambda rows: rows * held):  # noqa: B023
            first, end = end, end + sum(len(batch.rows) for batch in window)
            if first < start:
                held = done.get(end, held)
                progress(min(end, start) - first)
                window = [
                    self.rows.take(each, new) for each in window if len(new := np.flatnonzero(each.rows >= start))
                ]
            found = [part for batch in window for part in self.salvaged(batch, progress)]
            waiting += [each for each in found if isinstance(each, Batch)]
            if blocks := [each for each in found if isinstance(each, Block)]:
                size = sum(block.nbytes for block in blocks)
                like, held = blocks[0], max(size // sum(map(len, blocks)), least_bytes)
                yield Step(list(in_order([*blocks, *(skipping.blank(each, like) for each in waiting)])), end, held)
                waiting = []
        if waiting and like is None:
            raise nothing_left((waiting[0].errors or [""])[0])
        if waiting and like is not None:
            yield Step(list(in_order([skipping.blank(each, like) for each in waiting])), end, held)

    def run(self, batch: Batch, progress: Callable[[float], None] | None = None) -> Block:
        """For a batch that `rows` gave. Rows that have one result between them become one row."""
        if self.listed:
            found = lists.find(self.listed, batch, self.sampler.inputs, self._estimates, self._class_names)
            block = self._block(batch, len(found), {str(self.listed.listing), *found[0].fields}, ())
            block.add_lists(self.listed, found)
            (progress or float)(len(found))
            return block
        estimates = self._estimates(batch.inputs, batch.rows, self._keep_samples, progress)
        count = 1 if all(estimate.row_axis is None for estimate in estimates.values()) else len(batch.rows)
        block = self._block(batch, count, set(), tuple(f"{name}." for name in estimates))
        candidates = {self._named: estimates[self._named]} if self._named else estimates
        named = named_outputs(candidates, self._class_names) if self._class_names else ()
        for name, estimate in estimates.items():
            block.add(name, estimate, self._class_names if name in named else None)
        return block

    def _estimates(
        self, inputs: dict[str, Array], ids: Array, keep: bool, progress: Callable[[float], None] | None = None
    ) -> dict[str, Estimate]:
        estimates = self.sampler.run(inputs, None if self._by_content else ids, keep_samples=keep, progress=progress)
        if self._calibration is not None:
            output = self._calibration.output
            if output not in estimates:
                raise ModelError(f"the calibration is for the output {output!r}, which the sampler does not compute.")
            estimates[output] = self._calibration.apply(estimates[output], coverage=self._coverage, risk=self._risk)
        return estimates

    def _block(self, batch: Batch, count: int, fields: set[str], outputs: tuple[str, ...]) -> Block:
        """With no results yet. A kept column gives way to `fields`, and to names that start with `outputs`."""
        keys = {"row": batch.rows} | {
            n: objects(cells) for n, cells in (("id", batch.ids), ("text", batch.texts)) if cells
        }
        taken = {*keys, *fields, "error", "metadata"}
        kept = {"input." * (name in taken or name.startswith(outputs)) + name: v for name, v in batch.kept.items()}
        keys |= kept | ({"error": objects([""] * count)} if self.skips else {})
        picture = images_in(batch.inputs, self.sampler.inputs)
        frames = batch._origins if batch._origins is not None and isinstance(batch._origins[0], Frame) else None
        real = None if self.listed else _real(batch, count)
        return Block({name: v[:count] for name, v in keys.items()}, {}, picture, real, tuple(kept), frames)

    def salvaged(self, batch: Batch, progress: Callable[[float], None]) -> Iterator[Block | Batch]:
        """The results of the sound rows, and the other rows with their errors."""
        if batch.errors:
            progress(len(batch.rows))
            yield batch
            return
        try:
            block = self.run(batch, progress)
        except NotANumberError as error:
            if len(batch.rows) > 1 and layout_of(self.sampler, batch.inputs).rows == TOGETHER:
                raise
            if len(batch.rows) > 1:
                for half in np.array_split(np.arange(len(batch.rows)), 2):
                    yield from self.salvaged(self.rows.take(batch, half), lambda _: None)
            elif self.skips:
                yield skipping.failed(batch, str(error))
            else:
                raise ModelError(f"on row {batch.rows[0]}, counting from 0, {error} {skipping.WAY_OUT}") from error
            return
        sound = np.ones(len(block), bool)
        for name in block.answers:
            reason, bad = (
                f"output {name or self.sampler.outputs[0]!r} is NaN or infinite",
                np.flatnonzero(skipping.not_finite(block, name) & sound),
            )
            if len(bad) and self.skips:
                sound[bad] = False
                yield skipping.failed(self.rows.take(batch, bad), f"{reason}.")
            elif len(bad) and not any(text.startswith(reason) for text in self.notices):
                self.notices.append(
                    f"{reason} for some rows, first for row {batch.rows[bad[0]]}, counting from 0. Check their input. "
                    "--on-error skip marks such rows."
                )
        if sound.any():
            yield block if sound.all() else block.take(sound)


def _real(batch: Batch, count: int) -> Array | None:
    if batch._real is not None:
        return batch._real[:count]
    mask = batch.inputs.get("attention_mask")
    return mask[:count] != 0 if mask is not None and mask.ndim == 2 and len(mask) == len(batch.rows) else None
