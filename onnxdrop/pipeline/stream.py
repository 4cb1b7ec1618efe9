"""Running a source through a sampler, and handing the results on in the order of the rows."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdrop.calibration.calibration import Calibration
from onnxdrop.data import Batch, Source
from onnxdrop.data.feed import objects
from onnxdrop.data.source import windows
from onnxdrop.errors import ModelError
from onnxdrop.mc.monte_carlo import MonteCarlo
from onnxdrop.pipeline.answers import Answer, make_answer, named_outputs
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
        self._alone = sampler.couples_rows
        if self._alone:
            self._notice("the model quantises each batch as a whole, so rows run one at a time to stay independent.")

    def stream(
        self, source: Source, batch_size: int | None = None, progress: Callable[[float], None] | None = None
    ) -> Iterator[Block]:
        held = 0

        def held_bytes() -> int:
            return held

        for window in windows(source, batch_size, held_bytes):
            blocks = [block for batch in window for block in self.run(batch, progress)]
            held = sum(values.nbytes for block in blocks for values in block.columns().values())
            yield from in_order(blocks)

    def run(self, batch: Batch, progress: Callable[[float], None] | None = None) -> list[Block]:
        if self._alone and len(batch.rows) > 1:
            return [block for row in range(len(batch.rows)) for block in self.run(self._row(batch, row), progress)]
        estimates = self.sampler.run(batch.inputs, batch.rows, keep_samples=self._keep_samples, progress=progress)
        if whole := [name for name, estimate in estimates.items() if estimate.row_axis is None]:
            if any(spec.row_axis is not None for spec in self.sampler.inputs):
                self._notice(
                    f"output {whole[0]!r} has no axis of rows, so rows run one at a time. --outputs can omit it."
                )
            self._alone = True
            if len(batch.rows) > 1:
                return self.run(batch)
        if self._calibration is not None:
            output = self._calibration.output
            if output not in estimates:
                raise ModelError(f"the calibration is for the output {output!r}, which the sampler does not compute.")
            estimates[output] = self._calibration.apply(estimates[output], coverage=self._coverage)
        if self._class_names:
            self.names_by_output = dict.fromkeys(named_outputs(estimates, self._class_names), self._class_names)
        answers = {name: make_answer(estimate, self.names_by_output.get(name)) for name, estimate in estimates.items()}
        for name, estimate in estimates.items():
            if not np.isfinite(estimate.mean).all():
                self._notice(f"output {name!r} is NaN or infinite for some rows. Check their input.")
        keys = {"id": batch.ids, "text": batch.texts}
        pictures = (batch.inputs.get(spec.name) for spec in self.sampler.inputs if spec.row_axis == 0)
        return [
            Block(
                {"row": batch.rows} | {name: objects(cells) for name, cells in keys.items() if cells is not None},
                answers,
                next((values for values in pictures if values is not None and values.ndim == 4), None),
            )
        ]

    def _row(self, batch: Batch, row: int) -> Batch:
        axes = {spec.name: spec.row_axis for spec in self.sampler.inputs}
        inputs = {
            name: values if (axis := axes[name]) is None else values.take([row], axis)
            for name, values in batch.inputs.items()
        }
        ids, texts = (cells and cells[row : row + 1] for cells in (batch.ids, batch.texts))
        return Batch(inputs=inputs, rows=batch.rows[row : row + 1], ids=ids, texts=texts)

    def _notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)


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
