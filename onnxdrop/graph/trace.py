"""Concrete shapes, element types and small values of a graph's tensors, for one example of its inputs' shapes.

ONNX's own inference is symbolic, and loses the batch at the first computed Reshape. Given concrete sizes, and the
values of the shape arithmetic, it gets through whole transformers. No runtime is needed and no weight is read.
"""

import math
import warnings
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.facts import SMALL, UNKNOWN, Fact, attribute, declared_shape, named_batch_axis
from onnxdrop.graph.trace_foreign import infer_foreign, standard_twin, twin_dtype

RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# Stands for a size that the model leaves open. Convolutional nets often need a multiple of 32.
_EXAMPLE_SIZES = {False: 32, True: 224}
_MOST_MEMORIES = 20_000
# From this opset on, ONNX's inference leaves out a window that starts in the padding, as onnxruntime does in all.
_POOLS, _POOL_OPSET = ("AveragePool", "LpPool", "MaxPool"), 22

Shapes = Mapping[str, Sequence[int]]


def example_shapes(model: ModelProto, extra: int = 0, rows: int = 1) -> dict[str, tuple[int, ...]]:
    """A likely shape for each required input of known rank: a short sequence or a usual image, plus `extra`.

    `rows` is the size of the axis that is named like a batch, or else of the first, if that is open.
    """
    weights = {tensor.name for tensor in model.graph.initializer}
    shapes = {}
    for value in model.graph.input:
        shape = declared_shape(value)
        if value.name not in weights and shape is not None:
            batch = named_batch_axis(shape) or 0
            shapes[value.name] = tuple(
                size if isinstance(size, int) else rows if axis == batch else _EXAMPLE_SIZES[len(shape) == 4] + extra
                for axis, size in enumerate(shape)
            )
    return shapes


class Tracer:
    """Traces one model at many shapes. Equal nodes with equal inputs are worked out once, here or in `like`."""

    def __init__(self, model: ModelProto, like: "Tracer | None" = None) -> None:
        self.model = model
        self.opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        self._functions = {
            (function.domain, function.name, function.overload): function
            for function in model.functions
            if function.domain not in (schema.DOMAIN, schema.SPARSE_DOMAIN, schema.MC_DOMAIN)
        }
        for function in self._functions.values():
            self.opsets = {**{_domain(entry.domain): entry.version for entry in function.opset_import}, **self.opsets}
        self._stored = _stored(model.graph)
        self._declared = {value.name: value for value in model.graph.value_info}
        self._memo: dict[object, list[Fact]] = like._memo if like and like.opsets == self.opsets else {}

    def start(self, shapes: Shapes) -> dict[str, Fact]:
        """Facts of the inputs and initializers."""
        facts = dict(self._stored)
        for value in self.model.graph.input:
            if value.name in shapes or value.name not in facts:
                shape = shapes.get(value.name)
                facts[value.name] = Fact(value.type.tensor_type.elem_type, None if shape is None else tuple(shape))
        return facts

    def run(self, shapes: Shapes, nodes: Sequence[NodeProto] | None = None) -> dict[str, Fact]:
        """`nodes` stand in for the graph's own."""
        graph, declared = self.model.graph, self._declared
        if len(self._memo) > _MOST_MEMORIES:
            self._memo = {}
        facts = self.start(shapes)
        symbols: dict[object, int] = {}
        for value in graph.input:
            symbols.update(zip(declared_shape(value) or (), shapes.get(value.name, ()), strict=False))
        for node in graph.node if nodes is None else nodes:
            self.step(node, facts)
            if node.domain in schema.STANDARD_DOMAINS:
                continue
            # For an operator that nobody here knows, the file's own `value_info` is all there is.
            for name in node.output:
                if name in declared and facts[name].shape is None and (shape := declared_shape(declared[name])):
                    sizes = tuple(symbols.get(size) if isinstance(size, str) else size for size in shape)
                    facts[name] = Fact(declared[name].type.tensor_type.elem_type, sizes)
        return facts

    def step(self, node: NodeProto, facts: MutableMapping[str, Fact], depth: int = 0) -> None:
        """Add the facts of one node's outputs."""
        # A slice of a repeated field is a list, which is read several times as fast.
        inputs = [facts.get(name, UNKNOWN) if name else None for name in node.input[:]]
        domain, op_type, names = node.domain, node.op_type, node.output[:]
        if op_type == "If" and domain in schema.STANDARD_DOMAINS:
            outputs = self._branches(node, facts, depth)
        elif self._functions and (domain, op_type, node.overload) in self._functions:
            outputs = self._call(node, inputs, depth)
        else:
            key = (
                domain,
                op_type,
                *map(bool, names),
                *[each.SerializeToString() for each in node.attribute[:]],
                *[fact and fact.key for fact in inputs],
            )
            if (known := self._memo.get(key)) is None:
                known = self._memo[key] = self._infer(node, inputs)
            outputs = known
        for index, name in enumerate(names):
            if name:
                facts[name] = outputs[index] if index < len(outputs) else UNKNOWN

    def _branches(self, node: NodeProto, facts: MutableMapping[str, Fact], depth: int) -> list[Fact]:
        condition = facts.get(node.input[0], UNKNOWN).value
        results = []
        for name, taken in (("then_branch", True), ("else_branch", False)):
            if condition is None or bool(condition.all()) == taken:
                branch = attribute(node, name)
                inner = ChainMap(_stored(branch), facts)
                for each in branch.node:
                    self.step(each, inner, depth)
                results.append([inner.get(value.name, UNKNOWN) for value in branch.output])
        return [
            one if one.key == other.key else Fact(one.dtype, one.shape if one.shape == other.shape else None)
            for one, other in zip(results[0], results[-1], strict=False)
        ]

    def _call(self, node: NodeProto, inputs: list[Fact | None], depth: int) -> list[Fact]:
        if depth > len(self._functions):  # A function calls itself.
            return []
        function = self._functions[node.domain, node.op_type, node.overload]
        given = {each.name: each for each in (*function.attribute_proto, *node.attribute)}
        facts = {name: fact for name, fact in zip(function.input, inputs, strict=False) if fact}
        for each in function.node:
            self.step(_bound(each, given), facts, depth + 1)
        return [facts.get(name, UNKNOWN) for name in function.output]

    def _infer(self, node: NodeProto, inputs: list[Fact | None]) -> list[Fact]:
        if flow.is_standard(node, "Constant") and node.attribute and node.attribute[0].name == "value":
            return [Fact.of_tensor(node.attribute[0].t)]
        try:
            if (outputs := infer_foreign(node, inputs)) is not None:
                return outputs
            if twin := standard_twin(node):
                floats = [(fact := inputs[at]) and Fact(TensorProto.FLOAT, fact.shape) for at in twin.places]
                return [Fact(twin_dtype(node, inputs, twin), self._shapes(_positional(twin.node), floats)[0].shape)]
            node = _positional(node)
            # onnxruntime reads an empty list of axes as no list.
            if node.op_type == "Squeeze" and not node.domain and inputs[1:] and (inputs[1] or UNKNOWN).size == 0:
                del node.input[1:], inputs[1:]
            outputs = self._shapes(node, inputs)
            if node.op_type in ("Resize", "Upsample") and not node.domain:
                outputs = [_scaled(node, inputs) or outputs[0]]
        except Exception:  # A rule's way of saying that the node does not fit these inputs varies with the rule.
            return []
        if node.domain != "" or node.op_type in RANDOM_OPS:
            return outputs
        if node.op_type in ("Shape", "Size"):
            shape = (inputs[0] or UNKNOWN).shape
            if shape is None:
                return outputs
            sizes: Any = shape[attribute(node, "start") : attribute(node, "end")]
            if None in sizes:
                return outputs
            return [Fact.of_array(np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64))]
        known = all(fact is None or fact.value is not None for fact in inputs)
        if known and node.op_type != "Dropout" and all(0 <= fact.size <= SMALL for fact in outputs):
            return self._values(node, inputs) or outputs
        return outputs

    def _shapes(self, node: NodeProto, inputs: list[Fact | None]) -> list[Fact]:
        named = {name: fact for name, fact in zip(node.input, inputs, strict=True) if fact}
        opset = self.opsets[node.domain]
        if node.op_type in _POOLS and attribute(node, "ceil_mode"):
            opset = max(opset, _POOL_OPSET)
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset, node.domain),
            node,
            {name: helper.make_tensor_type_proto(fact.dtype, fact.shape) for name, fact in named.items()},
            {name: numpy_helper.from_array(fact.value) for name, fact in named.items() if fact.value is not None},
            opset_imports=[helper.make_opsetid(*entry) for entry in self.opsets.items()],
        )
        return [Fact.of_type(types[name]) if name in types else UNKNOWN for name in node.output]

    def _values(self, node: NodeProto, inputs: list[Fact | None]) -> list[Fact]:
        from onnx.reference import ReferenceEvaluator

        feeds = {name: fact.value for name, fact in zip(node.input, inputs, strict=True) if fact}
        given, made = (
            [helper.make_empty_tensor_value_info(name) for name in names if name] for names in (feeds, node.output)
        )
        graph = helper.make_graph([node], "node", given, made)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                values = ReferenceEvaluator(graph, self.opsets).run(None, feeds)
        except Exception:  # As above.
            return []
        return [Fact.of_array(np.asarray(value)) for value in values]


def _scaled(node: NodeProto, inputs: list[Fact | None]) -> Fact | None:
    """The result of resizing by scales. onnxruntime multiplies in float32, where 10 * 0.7 is 7; ONNX makes it 6."""
    data, given = inputs[0] or UNKNOWN, inputs[min(len(inputs) - 1, 2)] or UNKNOWN
    scales = given.value if len(inputs) > 1 else attribute(node, "scales")
    if data.sizes is None or scales is None or len(scales) == 0:
        return None
    sizes = list(data.sizes)
    for axis, scale in zip(attribute(node, "axes", range(len(sizes))), scales, strict=True):
        sizes[axis] = int(np.float32(scale) * np.float32(sizes[axis]))
    return Fact(data.dtype, tuple(sizes))


def _domain(name: str) -> str:
    return "" if name in schema.STANDARD_DOMAINS else name


def _stored(graph: GraphProto) -> dict[str, Fact]:
    facts = {tensor.name: Fact.of_tensor(tensor) for tensor in graph.initializer}
    for sparse in graph.sparse_initializer:
        facts[sparse.values.name] = Fact(sparse.values.data_type or TensorProto.FLOAT, tuple(sparse.dims))
    return facts


def _positional(node: NodeProto) -> NodeProto:
    """The node with tensors named by position, so that one tensor in two places needs no care."""
    copy = helper.make_node(
        node.op_type,
        [name and f"input{index}" for index, name in enumerate(node.input)],
        [name and f"output{index}" for index, name in enumerate(node.output)],
        domain=_domain(node.domain),
    )
    copy.attribute.extend(node.attribute)
    return copy


def _bound(node: NodeProto, given: Mapping[str, AttributeProto]) -> NodeProto:
    """A function's node, with the caller's attributes in place of references to them."""
    if not any(each.ref_attr_name for each in node.attribute):
        return node
    copy = helper.make_node(node.op_type, node.input, node.output, domain=node.domain, overload=node.overload)
    for each in node.attribute:
        if source := given.get(each.ref_attr_name) if each.ref_attr_name else each:
            copy.attribute.append(source)
            copy.attribute[-1].name = each.name
    return copy
