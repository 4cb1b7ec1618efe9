"""Running a source through a sampler, and handing the results on in the order of the rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from onnxdrop.cells import objects
from onnxdrop.data import Batch, Source
from onnxdrop.engine.estimate import Estimate
from onnxdrop.engine.monte_carlo import MonteCarlo
from onnxdrop.errors import ModelError
from onnxdrop.pipeline.answers import Block, in_order, named_outputs
from onnxdrop.pipeline.rows import Rows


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
        self._class_names = class_names
        self._keep_samples = keep_samples
        self._calibration = calibration
        self._coverage = coverage
        self.rows = Rows(sampler, self.notices)

    def stream(
        self, source: Source, batch_size: int | None = None, progress: Callable[[float], None] | None = None
    ) -> Iterator[Block]:
        held = 0  # bytes for each row
        for window in self.rows.windows(source, batch_size, lambda rows: rows * held):  # noqa: B023
            blocks = [self.run(batch, progress) for batch in window]
            held = sum(values.nbytes for block in blocks for values in block.columns.values()) // sum(map(len, blocks))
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
        keys = {name: objects(cells[:count]) for name, cells in (("id", batch.ids), ("text", batch.texts)) if cells}
        pictures = (batch.inputs.get(spec.name) for spec in self.sampler.inputs if spec.row_axis == 0)
        picture = next((values for values in pictures if values is not None and values.ndim == 4), None)
        block = Block({"row": batch.rows[:count]} | keys, {}, picture)
        named = named_outputs(estimates, self._class_names) if self._class_names else ()
        for name, estimate in estimates.items():
            block.add(name, estimate, self._class_names if name in named else None)
            if not np.isfinite(estimate.mean).all():
                self.rows.notice(f"output {name!r} is NaN or infinite for some rows. Check their input.")
        return block
