"""Running a source through a sampler, and handing the results on in the order of the rows."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from onnxdrop.data import Batch, Source
from onnxdrop.data.feed import objects
from onnxdrop.engine.estimate import Estimate
from onnxdrop.engine.monte_carlo import MonteCarlo
from onnxdrop.errors import ModelError
from onnxdrop.pipeline.answers import Answer, make_answer, named_outputs
from onnxdrop.pipeline.rows import Rows
from onnxdrop.signature import Array


@dataclass(frozen=True)
class Block:
    """The results of some rows, which have one shape.

    Attributes:
        keys: `row`, and `id` and `text` where the input has them.
        picture: the rows' input, if it is an image.
    """

    keys: dict[str, Array]
    answers: dict[str, Answer]
    picture: Array | None = None

    def __len__(self) -> int:
        return len(self.keys["row"])

    def columns(self) -> dict[str, Array]:
        """Every field, under OUTPUT.FIELD."""
        return self.keys | {
            f"{output}.{name}": values
            for output, answer in self.answers.items()
            for name, values in answer.fields.items()
        }

    def row_axes(self) -> dict[str, int]:
        return {
            f"{output}.{name}": axis
            for output, answer in self.answers.items()
            for name, axis in answer.row_axes.items()
        }


class Calibration(Protocol):
    """What the pipeline uses of `onnxdrop.Calibration`."""

    @property
    def output(self) -> str: ...
    def check(self, model_hash: str, coverage: float | None = None) -> None: ...
    def apply(self, estimate: Estimate, *, coverage: float | None = None) -> Estimate: ...


class Runner:
    """A sampler, with all else that decides a row's results."""

    def __init__(
        self,
        sampler: MonteCarlo,
        *,
        class_names: Sequence[str] | None = None,
        keep_samples: bool = False,
        calibration: Calibration | None = None,
        coverage: float | None = None,
    ) -> None:
        if calibration is not None:
            calibration.check(sampler.model_hash, coverage)
        self.sampler = sampler
        self.notices: list[str] = []
        self.names_by_output: dict[str, Sequence[str]] = {}
        self._class_names = class_names
        self._keep_samples = keep_samples
        self._calibration = calibration
        self._coverage = coverage
        self.rows = Rows(sampler, self.notices)

    def stream(
        self, source: Source, batch_size: int | None = None, progress: Callable[[float], None] | None = None
    ) -> Iterator[Block]:
        held = 0
        for window in self.rows.windows(source, batch_size, lambda: held):  # noqa: B023
            blocks = [self.run(batch, progress) for batch in window]
            held = sum(values.nbytes for block in blocks for values in block.columns().values())
            yield from in_order(blocks)

    def run(self, batch: Batch, progress: Callable[[float], None] | None = None) -> Block:
        """For a batch that `rows` gave. Rows that have one result between them become one row."""
        estimates = self.sampler.run(batch.inputs, batch.rows, keep_samples=self._keep_samples, progress=progress)
        count = 1 if all(estimate.row_axis is None for estimate in estimates.values()) else len(batch.rows)
        if self._calibration is not None:
            output = self._calibration.output
            if output not in estimates:
                raise ModelError(f"the calibration is for the output {output!r}, which the sampler does not compute.")
            estimates[output] = self._calibration.apply(estimates[output], coverage=self._coverage)
        if self._class_names:
            self.names_by_output = dict.fromkeys(named_outputs(estimates, self._class_names), self._class_names)
        answers = {name: make_answer(each, self.names_by_output.get(name), count) for name, each in estimates.items()}
        for name, estimate in estimates.items():
            text = f"output {name!r} is NaN or infinite for some rows. Check their input."
            if text not in self.notices and not np.isfinite(estimate.mean).all():
                self.notices.append(text)
        keys = {name: objects(cells[:count]) for name, cells in (("id", batch.ids), ("text", batch.texts)) if cells}
        pictures = (batch.inputs.get(spec.name) for spec in self.sampler.inputs if spec.row_axis == 0)
        picture = next((values for values in pictures if values is not None and values.ndim == 4), None)
        return Block({"row": batch.rows[:count]} | keys, answers, picture)


def in_order(blocks: list[Block]) -> Iterator[Block]:
    """The same rows, sorted: as one block if they have one shape, else one by one."""
    if len(blocks) == 1:
        yield blocks[0]
        return
    shapes = {tuple(values.shape[1:] for values in block.columns().values()) for block in blocks}
    if len(shapes) == 1 and blocks[0].picture is None:
        order = np.argsort(np.concatenate([block.keys["row"] for block in blocks]))
        yield _combine(blocks, lambda arrays: np.concatenate(arrays)[order])
        return
    places = sorted((row, at, index) for at, block in enumerate(blocks) for index, row in enumerate(block.keys["row"]))
    for _, at, index in places:
        yield _one_row(blocks[at], index)


def _one_row(block: Block, index: int) -> Block:
    return _combine([block], lambda arrays: arrays[0][index : index + 1])


def _combine(blocks: list[Block], merge: Callable[[list[Array]], Array]) -> Block:
    first = blocks[0]
    answers = {
        output: dataclasses.replace(
            answer,
            fields={name: merge([block.answers[output].fields[name] for block in blocks]) for name in answer.fields},
        )
        for output, answer in first.answers.items()
    }
    keys = {name: merge([block.keys[name] for block in blocks]) for name in first.keys}
    return Block(keys, answers, None if first.picture is None else merge([first.picture]))
