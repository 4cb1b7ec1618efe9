"""What an output means: how its samples are reduced, and how a row is decoded. One file a task."""

from typing import Final

from onnxdrop.tasks.answers import Answers
from onnxdrop.tasks.boxes import Boxes
from onnxdrop.tasks.classes import Classification, Segmentation
from onnxdrop.tasks.embeddings import Embedding
from onnxdrop.tasks.entities import Entities
from onnxdrop.tasks.labels import Multilabel
from onnxdrop.tasks.values import Regression, Task

__all__ = ["TASKS", "Task"]

TASKS: Final[dict[str, type[Task]]] = {
    task.name: task
    for task in (Classification, Multilabel, Segmentation, Regression, Embedding, Entities, Answers, Boxes)
}
