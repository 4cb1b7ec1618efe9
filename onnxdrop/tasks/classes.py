"""One class for each row, token or pixel. A single score is that of the second of two classes."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxdrop.graph.endings import PROBABILITIES
from onnxdrop.schema import Reading
from onnxdrop.signature import Array
from onnxdrop.tasks.labels import INDEPENDENT
from onnxdrop.tasks.values import Task


class Classification(Task):
    name = "classification"

    def reading(self, classes: int | None) -> Reading:
        if classes in (0, 1):
            return INDEPENDENT[self.kind]
        return Reading.PROBABILITIES if self.kind == PROBABILITIES else Reading.LOGITS

    @classmethod
    def class_count(cls, columns: int) -> int:
        return max(columns, 2)

    @classmethod
    def decode(cls, fields: Mapping[str, Array], axis: int | None, names: Sequence[str] | None) -> dict[str, Array]:
        probs = fields["probs"]
        if axis is None or probs.shape[axis] == 1:
            probs = probs if axis is None else probs.squeeze(axis)
            decided = {"prediction": (probs > 0.5).astype(np.int64), "confidence": np.maximum(probs, 1 - probs)}
        else:
            decided = {"prediction": probs.argmax(axis).astype(np.int64), "confidence": probs.max(axis)}
        if names and decided["prediction"].ndim <= 2:
            decided["label"] = np.array(names, object)[decided["prediction"]]
        return decided


class Segmentation(Classification):
    name = "segmentation"
