"""Labels that each apply or not."""

from collections.abc import Mapping, Sequence

from onnxdrop.graph.endings import LOG_PROBABILITIES, LOGITS, PROBABILITIES
from onnxdrop.graph.flow import Tape
from onnxdrop.schema import Reading
from onnxdrop.signature import Array
from onnxdrop.tasks.values import Task

INDEPENDENT = {
    LOGITS: Reading.INDEPENDENT_LOGITS,
    LOG_PROBABILITIES: Reading.INDEPENDENT_LOG_PROBABILITIES,
    PROBABILITIES: Reading.INDEPENDENT_PROBABILITIES,
}


class Multilabel(Task):
    name = "multilabel"
    exclusive = False

    def reading(self, classes: int | None) -> Reading:
        return INDEPENDENT[self.kind]

    @classmethod
    def class_count(cls, columns: int) -> int:
        return columns

    @classmethod
    def decode(cls, fields: Mapping[str, Array], axis: int | None, names: Sequence[str] | None) -> dict[str, Array]:
        return {"prediction": fields["probs"] > 0.5}

    @classmethod
    def write_decode(cls, tape: Tape, probs: str, axis: int | None, classes: int | None) -> dict[str, str]:
        return {"prediction": tape.op("Greater", probs, tape.constant(0.5, float))}
