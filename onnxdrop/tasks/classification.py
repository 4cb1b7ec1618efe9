"""One class for each row, token or pixel. A single score is that of the second of two classes."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import TensorProto

from onnxdrop.graph.endings import PROBABILITIES
from onnxdrop.graph.flow import Tape
from onnxdrop.schema import Reading
from onnxdrop.signature import Array
from onnxdrop.tasks.common.damage import Evidence, compare_classes
from onnxdrop.tasks.common.estimate import Estimate, class_axis_of, rows_first
from onnxdrop.tasks.common.task import CLASSES, Task
from onnxdrop.tasks.multilabel import INDEPENDENT


class Classification(Task):
    name = "classification"
    is_classifier = has_axis = True
    calibrator = CLASSES

    def reading(self, classes: int | None) -> Reading:
        if classes in (0, 1):
            return INDEPENDENT[self.kind]
        return Reading.PROBABILITIES if self.kind == PROBABILITIES else Reading.LOGITS

    @classmethod
    def class_count(cls, columns: int) -> int:
        return max(columns, 2)

    def compare(self, plain: Estimate, sampled: Estimate, token_mask: Array | None) -> list[Evidence]:
        probs, axis = rows_first(plain)["probs"], class_axis_of(plain)
        axis = axis if axis and probs.shape[axis] > 1 else None
        return compare_classes(probs, rows_first(sampled)["probs"], axis, token_mask)

    def decode(self, fields: Mapping[str, Array], axis: int | None) -> dict[str, Array]:
        probs = fields["probs"]
        if axis is None or probs.shape[axis] == 1:
            probs = probs if axis is None else probs.squeeze(axis)
            decided = {"prediction": (probs > 0.5).astype(np.int64), "confidence": np.maximum(probs, 1 - probs)}
        else:
            decided = {"prediction": probs.argmax(axis).astype(np.int64), "confidence": probs.max(axis)}
        prediction = decided["prediction"]
        if self.class_names and (rank := self.label_rank(prediction.shape[1:])):
            decided["label"] = np.array(self.class_names, object)[prediction.reshape(prediction.shape[:rank])]
        return {name: np.asarray(values) for name, values in decided.items()}

    def label_rank(self, places: Sequence[int | None]) -> int | None:
        if len(places) < 2:
            return 1 + len(places)
        return 1 if set(places) == {1} and not self.labelled_by else None

    def write_decode(self, tape: Tape, probs: str, axis: int | None, classes: int | None) -> dict[str, str]:
        best = probs if axis is None else tape.reduce("ReduceMax", probs, axis)
        if axis is not None and classes != 1:
            return {"prediction": tape.op("ArgMax", probs, axis=axis, keepdims=0), "confidence": best}
        half, one = (tape.constant(value, np.float64) for value in (0.5, 1))
        return {
            "prediction": tape.op("Cast", tape.op("Greater", best, half), to=TensorProto.INT64),
            "confidence": tape.op("Max", best, tape.op("Sub", one, best)),
        }


TASK = Classification
