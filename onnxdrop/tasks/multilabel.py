"""Labels that each apply or not."""

from collections.abc import Mapping

from onnxdrop.graph.endings import LOG_PROBABILITIES, LOGITS, PROBABILITIES
from onnxdrop.graph.flow import Tape
from onnxdrop.schema import Reading
from onnxdrop.signature import Array
from onnxdrop.tasks.common.damage import Evidence, compare_classes
from onnxdrop.tasks.common.estimate import Estimate, rows_first
from onnxdrop.tasks.common.task import LABELS, Task

INDEPENDENT = {
    LOGITS: Reading.INDEPENDENT_LOGITS,
    LOG_PROBABILITIES: Reading.INDEPENDENT_LOG_PROBABILITIES,
    PROBABILITIES: Reading.INDEPENDENT_PROBABILITIES,
}


class Multilabel(Task):
    name = "multilabel"
    is_classifier = has_axis = True
    exclusive = False
    calibrator = LABELS

    def reading(self, classes: int | None) -> Reading:
        return INDEPENDENT[self.kind]

    @classmethod
    def class_count(cls, columns: int) -> int:
        return columns

    def compare(self, plain: Estimate, sampled: Estimate, token_mask: Array | None) -> list[Evidence]:
        return compare_classes(rows_first(plain)["probs"], rows_first(sampled)["probs"], None, token_mask)

    def decode(self, fields: Mapping[str, Array], axis: int | None) -> dict[str, Array]:
        return {"prediction": fields["probs"] > 0.5}

    def write_decode(self, tape: Tape, probs: str, axis: int | None, classes: int | None) -> dict[str, str]:
        return {"prediction": tape.op("Greater", probs, tape.constant(0.5, float))}


TASK = Multilabel
