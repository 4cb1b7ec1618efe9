"""Data flow over a plain list of nodes, for analyses that build new graphs and leave their source alone."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnxdrop import schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.names import Names
from onnxdrop.graph.protos import standard_opset, subgraphs

Nodes = Sequence[NodeProto]

# Operators that read only the shape or the type of one input, and that input's position.
BLIND_TO: Final = {"Shape": 0, "Size": 0, "EyeLike": 0, "RandomNormalLike": 0, "RandomUniformLike": 0, "CastLike": 1}
# Operators that onnxruntime may remove, or fold into a Conv before them.
_FOLDS: Final = ("Add", "BatchNormalization", "Cast", "Div", "Dropout", "Expand", "Identity", "Mul", "Slice", "Sub")


def is_standard(node: NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in schema.STANDARD_DOMAINS


def is_measure(node: NodeProto) -> bool:
    return is_standard(node, "Shape", "Size")


def is_keyed(node: NodeProto) -> bool:
    return node.domain == schema.DOMAIN and node.op_type in schema.KEYED_OPS


def describe(node: NodeProto) -> str:
    return f"{node.op_type} {node.name or next(filter(None, node.output), '')!r}"


def reads(node: NodeProto, blind: Callable[[NodeProto], int | None] | None = None) -> list[str]:
    """A node's inputs, and the outer tensors that its subgraphs use. `blind` names a node's input to leave out."""
    names: list[str] = node.input[:]
    if blind and (skipped := blind(node)) is not None:
        del names[skipped : skipped + 1]
    if "" in names:
        names = [name for name in names if name]
    if not node.attribute:
        return names
    for _, graph in subgraphs(node.attribute):
        own = {*defined(graph), *(name for inner in graph.node for name in inner.output)}
        used = [*(name for each in graph.node for name in reads(each, blind)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return names


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for _, graph in subgraphs(node.attribute):
            yield from nested(graph.node)


def in_order(nodes: Nodes) -> list[NodeProto]:
    """Producers before readers. onnxruntime accepts any order, so files in the wild do not always keep this one."""
    maker = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [{maker[name] for name in reads(node) if name in maker} for node in nodes]
    followers = defaultdict(list)
    for index, each in enumerate(needs):
        for earlier in each:
            followers[earlier].append(index)
    # The earliest that can run goes next, so a valid order stays as it is.
    ready, order = [index for index, each in enumerate(needs) if not each], []
    while ready:
        order.append(nodes[index := heapq.heappop(ready)])
        for later in followers[index]:
            needs[later].discard(index)
            if not needs[later]:
                heapq.heappush(ready, later)
    for node in (node for node, each in zip(nodes, needs, strict=True) if each):
        raise ModelError(f"{describe(node)} depends on its own output, or on one that does. Export the model again.")
    return order


def needed(nodes: Nodes, outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that `outputs` depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output[:]):
            wanted.update(reads(node))
            kept.append(node)
    return kept[::-1]


def downstream(nodes: Nodes, sources: Iterable[str], stop: Callable[[NodeProto], bool] = lambda _: False) -> set[str]:
    """`sources` and every tensor computed from them, but not through a node for which `stop` holds."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(reads(node)) and not stop(node):
            found.update(filter(None, node.output))
    return found


def showing(nodes: Nodes, inputs: Iterable[str], hides: Callable[[NodeProto], bool]) -> set[str]:
    """The tensors of which some part is these inputs in another form, with no node that `hides` in between."""
    shown = set(inputs)
    live = downstream(nodes, shown, is_measure)
    for node in nodes:
        # A sum with hidden values hides the input, and a place beside them does not.
        shows = any if node.op_type in ("Concat", "FeatureVectorizer") else all
        if (data := [name in shown for name in reads(node) if name in live]) and shows(data) and not hides(node):
            shown.update(node.output)
    return shown


def rewired(node: NodeProto, inputs: dict[int, str], outputs: Sequence[str] | None = None, **given: Any) -> NodeProto:
    """A copy with other inputs by position, other outputs, or other attributes."""
    copy = NodeProto()
    copy.CopyFrom(node)
    for index, name in inputs.items():
        copy.input[index] = name
    if outputs is not None:
        copy.output[:] = outputs
    if given:
        del copy.attribute[:]
        copy.attribute.extend(each for each in node.attribute if each.name not in given)
        copy.attribute.extend(helper.make_attribute(*entry) for entry in given.items())
    return copy


def renamed(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    """A copy that reads other tensors, in its subgraphs too."""
    copy = rewired(node, {index: names[name] for index, name in enumerate(node.input) if name in names})
    for _, graph in subgraphs(copy.attribute):
        own = set(defined(graph))
        for inner in graph.node:
            inner.CopyFrom(renamed(inner, {old: new for old, new in names.items() if old not in own}))
    return copy


def assemble(
    base: ModelProto, nodes: Nodes, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
) -> ModelProto:
    """A model of these nodes, with those of `base`'s weights that they read."""
    used = {name for node in nodes for name in reads(node)} | {value.name for value in outputs}
    used -= {value.name for value in inputs}
    graph = helper.make_graph(
        nodes,
        base.graph.name or "graph",
        inputs,
        outputs,
        [tensor for tensor in base.graph.initializer if tensor.name in used],
        sparse_initializer=[tensor for tensor in base.graph.sparse_initializer if tensor.values.name in used],
    )
    # Before IR 4, weights had to be inputs as well.
    return ModelProto(
        ir_version=max(base.ir_version, 4), opset_import=base.opset_import, graph=graph, functions=base.functions
    )


class Tape:
    """A growing list of nodes. New tensors get names that neither `base` nor `others` use."""

    def __init__(self, base: ModelProto, others: Nodes, stem: str) -> None:
        self.nodes: list[NodeProto] = []
        self._opset = standard_opset(base)
        self._stem = f"{schema.PREFIX}{stem}."

        def in_use() -> Iterator[str]:
            yield from defined(base.graph)
            for node in nested(others):
                yield from (*node.input, *node.output)
                yield from (name for _, graph in subgraphs(node.attribute) for name in defined(graph))

        self._names = Names(in_use)

    def name(self, what: str) -> str:
        return self._names.fresh(self._stem + what)

    def op(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or self.name(op_type)
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def constant(self, value: ArrayLike, dtype: Any = np.int64, output: str | None = None) -> str:
        return self.op("Constant", output=output, value=numpy_helper.from_array(np.asarray(value, dtype)))

    def size(self, tensor: str, axis: int) -> str:
        """The size of one axis, shaped [1]."""
        return self.op("Gather", self.op("Shape", tensor), self.constant([axis]))

    def reshape(self, tensor: str, *sizes: str | int) -> str:
        """Each of `sizes` is a number, or a vector of them."""
        if not any(isinstance(size, str) for size in sizes):
            return self.op("Reshape", tensor, self.constant(sizes))
        parts = [size if isinstance(size, str) else self.constant([size]) for size in sizes]
        return self.op("Reshape", tensor, self.op("Concat", *parts, axis=0))

    def moveaxis(self, tensor: str, rank: int, source: int, target: int) -> str:
        order = [axis for axis in range(rank) if axis != source]
        order.insert(target, source)
        return tensor if source == target else self.op("Transpose", tensor, perm=order)

    def reduce(self, op_type: str, tensor: str, axis: int | Sequence[int], keep: bool = False) -> str:
        axes = [axis] if isinstance(axis, int) else list(axis)
        if self._opset >= (13 if op_type == "ReduceSum" else 18):
            return self.op(op_type, tensor, self.constant(axes), keepdims=int(keep))
        return self.op(op_type, tensor, axes=axes, keepdims=int(keep))

    def unsqueeze(self, tensor: str, axis: int = 0) -> str:
        """With a new axis of 1."""
        if self._opset >= 13:
            return self.op("Unsqueeze", tensor, self.constant([axis]))
        return self.op("Unsqueeze", tensor, axes=[axis])

    def count_to(self, vector: str) -> str:
        """0, 1, ... up to, but without, the one entry of `vector`."""
        return self.op("Range", self.constant(0), self.op("Gather", vector, self.constant(0)), self.constant(1))

    def loop(
        self, trips: str, carried: Mapping[str, int], stacked: Sequence[int], body: Callable[..., Sequence[str]]
    ) -> list[str]:
        """A Loop of the nodes that `body(trip, *values)` writes. It returns the new values, then those to stack.

        `trips` is shaped [1]. `carried` gives each first value's element type, and `stacked` the others'.
        """
        start, info = len(self.nodes), helper.make_tensor_value_info
        trip, going, *values = (self.name("carried") for _ in range(2 + len(carried)))
        inputs = [info(trip, TensorProto.INT64, []), info(going, TensorProto.BOOL, [])]
        inputs += [info(name, dtype, None) for name, dtype in zip(values, carried.values(), strict=True)]
        ends = zip(body(trip, *values), [*carried.values(), *stacked], strict=True)
        # A GPU would be sent `going` to copy it, and would send it back, in each turn.
        outputs = [info(self.constant(True, np.bool_), TensorProto.BOOL, None)]
        outputs += [info(self.op("Identity", name), dtype, None) for name, dtype in ends]
        graph = helper.make_graph(self._unfoldable(self.nodes[start:], going), self.name("body"), inputs, outputs)
        del self.nodes[start:]
        limits = [self.op("Gather", trips, self.constant(0)), self.constant(True, np.bool_)]
        results = [self.name("Loop") for _ in outputs[1:]]
        loop = self._apart_from_convs(helper.make_node("Loop", [*limits, *carried], results, body=graph))
        self.nodes.append(loop)
        return results

    def _apart_from_convs(self, loop: NodeProto) -> NodeProto:
        """The Loop reads a copy of each Conv's result: onnxruntime 1.21 aborts where a Loop is its only reader."""
        results = (node.output[0] for node in self.nodes if is_standard(node, "Conv"))
        results_once_folded = downstream(self.nodes, results, lambda node: not is_standard(node, *_FOLDS))
        names = sorted(results_once_folded.intersection(reads(loop)))
        return renamed(loop, {name: self.op("Concat", name, axis=0) for name in names}) if names else loop

    def _unfoldable(self, nodes: Nodes, going: str) -> list[NodeProto]:
        """An If whose result both a Shape and a later subgraph read gets a condition that is no constant.

        In a Loop's body, onnxruntime would fold that If and the Shape, and then delete the branch's nodes as unused.
        """
        measured = {node.input[0] for node in nodes if is_measure(node)}
        measured &= {name for node in nodes for name in reads(node)[len(node.input) :]}
        written = []
        for node in nodes:
            if is_standard(node, "If") and not measured.isdisjoint(node.output):
                written.append(helper.make_node("And", [node.input[0], going], [self.name("And")]))
                node = rewired(node, {0: written[-1].output[0]})
            written.append(node)
        return written

    def replace_entry(self, vector: str, place: ArrayLike, entry: str, output: str | None = None) -> str:
        """An int64 vector with `entry` where the booleans of `place` are true."""
        others = self.op("Mul", vector, self.constant(np.logical_not(place)))
        return self.op("Add", others, self.op("Mul", entry, self.constant(place)), output=output)


def defined(graph: GraphProto) -> Iterator[str]:
    yield from (value.name for value in (*graph.input, *graph.initializer))
    yield from (tensor.values.name for tensor in graph.sparse_initializer)
