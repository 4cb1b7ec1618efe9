"""What each output means. The graph or the caller says so; the values never do."""

import re
from collections.abc import Mapping
from typing import Final

from onnxdrop.errors import OptionError
from onnxdrop.graph import flow
from onnxdrop.graph.endings import LOGITS, PROBABILITIES, Endings
from onnxdrop.graph.facts import UNKNOWN, declared_shape
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.tasks import TASKS
from onnxdrop.tasks.classes import Classification, Segmentation
from onnxdrop.tasks.embeddings import Embedding
from onnxdrop.tasks.labels import Multilabel
from onnxdrop.tasks.values import Regression, Task

# What a caller may ask for. "probabilities" is classification, of an output that already holds them.
CHOICES: Final[dict[str, type[Task]]] = {**TASKS, PROBABILITIES: Classification}
_EMBEDDING = re.compile("embed|hidden_state|pooler", re.IGNORECASE)


def read_tasks(
    tracer: Tracer, argmax_inputs: frozenset[str], task: str | Mapping[str, str]
) -> tuple[dict[str, Task], list[str]]:
    """A task for each output, and notices about what had to be assumed."""
    outputs = [value.name for value in tracer.model.graph.output]
    asked = dict(task) if isinstance(task, Mapping) else dict.fromkeys(outputs, task)
    for name, value in asked.items():
        if name not in outputs:
            raise OptionError(f"task names the output {name!r}, but the outputs are {outputs}.")
        if value not in ("auto", *CHOICES):
            raise OptionError(f"task must be one of auto, {', '.join(CHOICES)}, but is {value!r}.")
    graph = tracer.model.graph
    reader = Endings(graph.node, tracer.run(example_shapes(tracer.model)), tracer.opsets.get("", 1))
    tasks: dict[str, Task] = {}
    notices = []
    for value in graph.output:
        name, wish = value.name, asked.get(value.name, "auto")
        shape = reader.facts.get(name, UNKNOWN).shape or declared_shape(value) or ()
        path = reader.path(name)
        ending = reader.ending(path)
        kind, axis, independent = ending or (LOGITS, reader.channels(path, shape), False)
        many = not shape or (len(shape) > 1 and shape[axis] != 1)
        if wish in CHOICES:
            chosen = CHOICES[wish]
        elif ending or "logit" in name.lower() or not argmax_inputs.isdisjoint(each for each, _ in path):
            spatial = len(shape) > 3 and any(size != 1 for size in (*shape[1:axis], *shape[axis:][1:]))
            chosen = Multilabel if independent and many else Segmentation if spatial else Classification
        elif _EMBEDDING.search(name) or (path[-1][1] and flow.is_standard(path[-1][1], "LpNormalization")):
            chosen = Embedding
        else:
            chosen = Regression
            notices.append(
                f"nothing in the graph says that {name!r} holds class scores, so it is treated as regression. "
                "For probabilities and entropy, give --task classification."
            )
        if chosen in (Regression, Embedding):
            tasks[name] = chosen()
        elif independent and many and chosen.exclusive:
            raise OptionError(
                f"{name!r} comes from a Sigmoid, so its classes do not exclude each other, as {wish} needs. "
                "Give --task multilabel."
            )
        else:
            kind = PROBABILITIES if (wish, kind) == (PROBABILITIES, LOGITS) else kind
            tasks[name] = chosen(kind, axis, normalised=ending is not None and not independent)
    return tasks, notices
