"""What each output means: by the caller's word, the model's config, the graph and its name, in that order."""

import re
from collections.abc import Callable, Mapping
from typing import Final

from onnx import ValueInfoProto

from onnxdrop.card.facts import CLASS_SCORES
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph import flow
from onnxdrop.graph.bounds import SOFTMAXES
from onnxdrop.graph.endings import LOGITS, PROBABILITIES, Endings
from onnxdrop.graph.facts import UNKNOWN, declared_shape
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.notices import Notices
from onnxdrop.signature import Array
from onnxdrop.tasks import NAMES, task_named
from onnxdrop.tasks.classification import Classification
from onnxdrop.tasks.common.distributions import EXACTLY, ROUGHLY, distribution
from onnxdrop.tasks.common.task import CLASSES, LABELS, OBJECTS, PIXELS, Task
from onnxdrop.tasks.embedding import Embedding
from onnxdrop.tasks.multilabel import Multilabel
from onnxdrop.tasks.regression import Regression
from onnxdrop.tasks.segmentation import Segmentation

# The values of `problem_type` in a config of transformers.
_PROBLEMS: Final[dict[str | None, type[Task]]] = {
    "single_label_classification": Classification,
    "multi_label_classification": Multilabel,
    "regression": Regression,
}
_EMBEDDING = re.compile("embed|hidden_state|pooler", re.IGNORECASE)


class TaskChooser:
    """Chooses the tasks of one model's outputs.

    Args:
        argmaxes: the tensors whose largest entry the model looks for, with the axis.
        trial: an output's values on a made-up input, or None if the model does not run on one.

    Attributes:
        notices: what had to be assumed, or disagrees.
    """

    def __init__(
        self, tracer: Tracer, argmaxes: Mapping[str, int], problem: str | None, trial: Callable[[str], Array | None]
    ) -> None:
        self._graph, self._argmaxes, self._problem, self._trial = tracer.model.graph, argmaxes, problem, trial
        self._endings = Endings(self._graph.node, tracer.run(example_shapes(tracer.model)), tracer.opsets.get("", 1))
        self.notices = Notices()

    def tasks(self, asked: Mapping[str, str]) -> dict[str, Task]:
        outputs = [value.name for value in self._graph.output]
        for name in (name for name in asked if name not in outputs):
            raise OptionError(f"task names the output {name!r}, but the outputs are {outputs}.")
        wishes = {name: task_named(task) for name, task in asked.items() if task != "auto"}
        return {value.name: self._task(value, wishes.get(value.name)) for value in self._graph.output}

    def _task(self, value: ValueInfoProto, wish: type[Task] | None) -> Task:
        if wish and not wish.is_classifier:
            return wish()
        name, endings = value.name, self._endings
        shape = endings.facts.get(name, UNKNOWN).shape or declared_shape(value) or ()
        path = endings.path(name)
        embedding = not wish and _EMBEDDING.search(name)
        ending = endings.ending(path) or (None if embedding else self._unusual_ending(name, shape))
        if not ending and not embedding and endings.is_scaled_softmax(name):
            scaled = f"{name!r} holds a softmax's probabilities on another scale than 0 to 1"
            way_out = "For the classes' statistics, name the softmax's own tensor with --outputs."
            if wish:
                raise ModelError(
                    f"{scaled}, so they can be neither taken as they are nor squashed a second time. {way_out}"
                )
            self.notices.add("scaled-softmax", f"{scaled}, and is read as regression. {way_out}")
            return Regression()
        kind, axis, independent = ending or (LOGITS, endings.channels(path, shape), False)
        if not ending and name in self._argmaxes and shape:
            axis = self._argmaxes[name] % len(shape) - len(shape)
        many = not shape or (len(shape) > 1 and shape[axis] != 1)
        spatial = len(shape) > 3 and any(size != 1 for size in (*shape[1:axis], *shape[axis:][1:]))
        scores = ending or "logit" in name.lower() or any(each in self._argmaxes for each, _ in path)
        scores = scores or (self._problem == CLASS_SCORES and len(self._graph.output) == 1 and not embedding)
        told = _PROBLEMS.get(self._problem) if scores or len(self._graph.output) == 1 else None
        if wish:
            chosen = wish
        elif told and not ending:
            chosen = told
        elif scores:
            chosen = Multilabel if independent and many else Segmentation if spatial else Classification
            if told and told.name != chosen.name:
                self._disagree(name, f"the config's problem_type is {self._problem}", f"as {chosen.name}")
        elif embedding or (path[-1][1] and flow.is_standard(path[-1][1], "LpNormalization")):
            chosen = Embedding
        else:
            self.notices.add(
                "assumed-task",
                f"nothing in the graph says that {name!r} holds class scores, so it is treated as regression. "
                "If it holds logits, give --task classification.",
            )
            return Regression(assumed=True)
        if not chosen.is_classifier:
            return chosen()
        if independent and many and chosen.exclusive:
            raise OptionError(
                f"{name!r} holds probabilities that do not sum to 1, so its classes do not exclude each other, as "
                f"{chosen.name} needs. Give --task multilabel."
            )
        if kind == PROBABILITIES and "logit" in name.lower():
            self._disagree(name, "its name says logits", "as probabilities, with no second softmax")
        kind = PROBABILITIES if chosen.holds_probabilities and kind == LOGITS else kind
        return chosen(kind, axis, normalised=ending is not None and not independent)

    def _unusual_ending(self, name: str, shape: tuple[int | str | None, ...]) -> tuple[str, int, bool] | None:
        """As `Endings.ending`, for a softmax or a sigmoid that is spelled out, or that further nodes follow."""
        if (tail := self._endings.tail(name)) and (values := self._trial(name)) is not None:
            slack = EXACTLY if tail.isdisjoint(SOFTMAXES) and values.itemsize > 2 else ROUGHLY
            if found := distribution(values, slack):
                return *found, False
        if name in self._endings.chances:
            return PROBABILITIES, self._endings.channels(self._endings.path(name), shape), True
        return None

    def _disagree(self, name: str, claim: str, read: str) -> None:
        self.notices.add(
            "graph-disagrees", f"the graph makes probabilities of {name!r}, though {claim}. It is read {read}."
        )


def whole_task(asked: str | Mapping[str, str]) -> type[Task] | None:
    """The task, if it answers with a list of records. Such a task is that of the whole model."""
    wishes = {
        task_named(each) for each in (asked.values() if isinstance(asked, Mapping) else [asked]) if each != "auto"
    }
    listed = next((task for task in wishes if task.listing), None)
    if listed and isinstance(asked, Mapping) and set(asked.values()) != {listed.name}:
        raise OptionError(f"the task {listed.name} cannot run beside another. Run each by itself.")
    return listed


def suggested_task(nodes: flow.Nodes) -> str | None:
    return next((name for name in NAMES if task_named(name).suits(nodes)), None)


def tasks_taking(option: str) -> list[str]:
    return [name for name in NAMES if hasattr(task_named(name), option)]


def plainest_task(calibrator: str, over: str | None = None) -> str:
    """The one that adds nothing to such classes, labels or values."""
    if calibrator == OBJECTS:
        return next(name for name in NAMES if task_named(name).calibrator == OBJECTS)
    if calibrator != CLASSES:
        return Multilabel.name if calibrator == LABELS else Regression.name
    return Segmentation.name if over == PIXELS else Classification.name
