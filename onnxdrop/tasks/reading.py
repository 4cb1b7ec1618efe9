"""What each output means. The graph or the caller says so; the values never do."""

import re
from collections.abc import Mapping
from typing import Final

from onnx import NodeProto

from onnxdrop.errors import OptionError
from onnxdrop.graph import flow
from onnxdrop.graph.axes import RESHAPES
from onnxdrop.graph.facts import UNKNOWN, Fact, attribute, declared_shape
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.tasks import TASKS
from onnxdrop.tasks.classes import Classification, Segmentation
from onnxdrop.tasks.embeddings import Embedding
from onnxdrop.tasks.labels import Multilabel
from onnxdrop.tasks.values import LOG_PROBABILITIES, LOGITS, PROBABILITIES, Regression, Task

# What a caller may ask for. "probabilities" is classification, of an output that already holds them.
CHOICES: Final[dict[str, type[Task]]] = {**TASKS, PROBABILITIES: Classification}
_EMBEDDING = re.compile("embed|hidden_state|pooler", re.IGNORECASE)
_MOVES: Final = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Transpose", *RESHAPES)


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
    reader = _Reader(graph.node, tracer.run(example_shapes(tracer.model)), tracer.opsets.get("", 1))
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
        elif _EMBEDDING.search(name) or _is(path[-1][1], "LpNormalization"):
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


def _is(node: NodeProto | None, *op_types: str) -> bool:
    return node is not None and flow.is_standard(node, *op_types)


_Path = list[tuple[str, NodeProto | None]]


class _Reader:
    def __init__(self, nodes: flow.Nodes, facts: dict[str, Fact], opset: int) -> None:
        self.facts, self._opset = facts, opset
        self._makers = {name: node for node in nodes for name in node.output}

    def path(self, name: str) -> _Path:
        """The tensors and their makers, from `name` back to the first node that does more than move values."""
        path: _Path = [(name, self._makers.get(name))]
        while (node := path[-1][1]) is not None and _is(node, *_MOVES):
            path.append((node.input[0], self._makers.get(node.input[0])))
        return path

    def ending(self, path: _Path) -> tuple[str, int, bool] | None:
        """The kind, the classes' axis, and whether the classes are independent, if the graph ends in an activation."""
        name, node = path[-1]
        if node is None or not node.input:
            return None
        source = self._makers.get(node.input[0])
        shape = self.facts.get(name, UNKNOWN).shape or ()
        if _is(node, "Log") and (inner := self.ending(path + self.path(node.input[0]))):
            return (LOG_PROBABILITIES, *inner[1:]) if inner[0] == PROBABILITIES else None
        if _is(node, "Sigmoid"):
            return PROBABILITIES, self.channels(path + self.path(node.input[0]), self._shape(path[0][0])), True
        if _is(node, "Softmax", "LogSoftmax"):
            axis = attribute(node, "axis", 1 if self._opset < 13 else -1)
            # Before opset 13 it ran over all the axes from that one on.
            if self._opset < 13 and any(size != 1 for size in shape[axis:][1:]):
                return None
            return PROBABILITIES if node.op_type == "Softmax" else LOG_PROBABILITIES, self._moved(path, axis), False
        other = self._makers.get(node.input[-1])
        if _is(node, "Div") and _is(source, "Exp") and other is not None and _is(other, "ReduceSum"):
            axes = self.facts[other.input[1]].value if any(other.input[1:]) else attribute(other, "axes")
            if other.input[0] == node.input[0] and axes is not None and len(axes) == 1:
                return PROBABILITIES, self._moved(path, int(axes[0])), False
        # scikit-learn's two classes: 1 - p, then p.
        pair = _is(node, "Concat") and source is not None and source.input[1:] == node.input[1:]
        if pair and _is(source, "Sub") and _is(self.path(node.input[1])[-1][1], "Sigmoid"):
            return PROBABILITIES, -1, False
        return None

    def channels(self, path: _Path, shape: tuple[int | str | None, ...]) -> int:
        """The classes' axis of an output that no Softmax marks: a convolution's or a dense layer's, or else by rank."""
        name, node = path[-1]
        if node is not None and _is(node, "Add") and len(node.input) == 2:
            node = self._makers.get(node.input[0])
        rank = len(self._shape(name))
        if _is(node, "Conv", "ConvTranspose") or (rank > 3 and not _is(node, "MatMul")):
            return self._moved(path, 1)
        before, after = (sorted(str(size) for size in each if size != 1) for each in (self._shape(name), shape))
        if _is(node, "Gemm", "MatMul") and rank > 1 and before == after:
            return self._moved(path, -1)
        return -1 if rank or len(shape) < 4 else 1 - len(shape)

    def _moved(self, path: _Path, axis: int) -> int:
        """Where an axis of the path's last tensor is in its first, counted from the end."""
        shape = self._shape(path[-1][0]) or self._shape(path[0][0])
        axis = axis if axis < 0 else axis - len(shape) if shape else -1
        for name, node in reversed(path[:-1]):
            if node is not None and _is(node, "Transpose"):
                rank = len(attribute(node, "perm") or self._shape(name))
                order = list(attribute(node, "perm") or range(rank)[::-1])
                axis = order.index(axis % rank) - rank if rank else -1
            elif node is not None and _is(node, *RESHAPES):
                old, new = self._shape(node.input[0]), self._shape(name)
                same = [at for at in range(-len(new), 0) if old and new[at] == old[axis]]
                axis = axis if axis in same else same[-1] if same else -1
        return axis

    def _shape(self, name: str) -> tuple[int | None, ...]:
        return self.facts.get(name, UNKNOWN).shape or ()
