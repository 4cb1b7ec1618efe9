"""Some rows on their way from a reader to a model, with what their results need of the input."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onnxdrop.signature import Array, InputSpec, take_rows


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Rows of one shape, ready for `MonteCarlo.run(batch.inputs, row_ids=batch.rows)`.

    Attributes:
        rows: each row's position in the whole source, from 0. Where rows differ in length they are not consecutive.
        ids: the cells of the id column, or the images' paths.
        texts: the texts, before tokenising. `truncated` says which of them were cut.
        labels: the label column, rows first. From a table they are strings.
        kept: the cells of `keep_columns` as text, by name.
        errors: why these rows cannot be read. Such a batch has no inputs.
        token_mask: bool [rows, tokens], false for padding. The model may have no input that says so.
        origins: for each row, the Frame of an image file, or the Passage of a text that is read whole.
        scenes: for each row, the Scene of an image that is run in tiles. `inputs` then holds only one of those.
    """

    inputs: dict[str, NDArray[Any]]
    rows: NDArray[np.int64]
    ids: list[str] | None = None
    texts: list[str] | None = None
    truncated: NDArray[np.bool_] | None = None
    labels: NDArray[Any] | None = None
    kept: dict[str, NDArray[Any]] = field(default_factory=dict)
    errors: list[str] | None = None
    token_mask: NDArray[np.bool_] | None = None
    origins: NDArray[Any] | None = None
    scenes: NDArray[Any] | None = None

    def take(self, positions: Array, specs: Sequence[InputSpec]) -> Self:
        """The rows at these positions of the batch. `specs` says where each input has its rows."""
        taken: dict[str, Any] = {}
        for name, cells in vars(self).items():
            if isinstance(cells, np.ndarray):
                taken[name] = cells[positions]
            elif isinstance(cells, list):
                taken[name] = [cells[at] for at in positions]
        kept = {name: cells[positions] for name, cells in self.kept.items()}
        return replace(self, inputs=take_rows(self.inputs, specs, positions), kept=kept, **taken)

    def failed(self, reason: str) -> Self:
        return replace(self, inputs={}, errors=[reason] * len(self.rows))
