"""What a small tensor can hold at run time, as far as the model alone decides it."""

import contextlib
import itertools
import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, FunctionProto, NodeProto, SparseTensorProto, TensorProto, helper

from onnxdrop.errors import ModelError
from onnxdrop.graph.view import Node, Scope, Value
from onnxdrop.model_io import Model

Array = NDArray[Any]

_MAX_ELEMENTS: Final = 1024
_MAX_CASES: Final = 64
# Deterministic operators. Only those in _GROWING can give much more than they are given.
_GROWING: Final = ("ConstantOfShape", "Expand", "Tile", "Range")
_FOLDED: Final = frozenset(
    """Abs Add And ArgMax ArgMin Cast CastLike Ceil Clip Concat Cos Div Equal Exp Flatten Floor Gather GatherElements
    GatherND Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Log Max Mean Min Mod Mul Neg Not Or Pow Reciprocal
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Round Shape Sigmoid Sign Sin Size Slice Split Sqrt
    Squeeze Sub Sum Tanh Transpose Unsqueeze Where Xor""".split()  # noqa: SIM905
) | frozenset(_GROWING)


@dataclass(frozen=True)
class Known:
    """The values that a tensor can have: one, or one for each way in which a function is called.

    Attributes:
        cases: None among them stands for an input that a call omits. Empty when the value is not known.
        why: where an unknown value comes from, worded to follow "it".
    """

    cases: tuple[Array | None, ...] = ()
    why: str = "is computed at run time"

    def scalars(self, omitted: float) -> list[float] | None:
        """The distinct numbers, if every case is one number."""
        if not self.cases or any(case is not None and not _is_number(case) for case in self.cases):
            return None
        return list(dict.fromkeys(omitted if case is None else float(case.flat[0]) for case in self.cases))

    @property
    def only(self) -> Array | None:
        return self.cases[0] if len(self.cases) == 1 else None


OMITTED: Final = Known((None,))
_Steps = Generator[Value | None, Known, Known]


class Constants:
    """Evaluates constant expressions on demand, through outer scopes, branches, loops and function calls."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._known: dict[Value, Known] = {}

    def assuming(self, given: Mapping[Value, Array]) -> "Constants":
        """What is constant once some inputs are given."""
        other = Constants(self._model)
        other._known = {value: Known((array,)) for value, array in given.items()}
        return other

    def of(self, value: Value | None) -> Known:
        # Each evaluation yields the values that it needs, so a long chain uses this stack and not Python's.
        stack: list[tuple[Value, _Steps]] = []
        while True:
            answer = OMITTED if value is None or not value.name else self._known.get(value)
            if answer is None:
                assert value is not None
                self._known[value] = Known()  # What a cycle sees.
                stack.append((value, self._evaluate(value)))
            while stack:
                try:
                    value = stack[-1][1].send(answer)  # type: ignore[arg-type]
                    break
                except StopIteration as stop:
                    answer = self._known[stack.pop()[0]] = stop.value
            else:
                assert answer is not None
                return answer

    def number(self, value: Value | None) -> float | None:
        """The one number that `value` always is."""
        numbers = self.of(value).scalars(math.nan)
        return numbers[0] if numbers and len(numbers) == 1 and not math.isnan(numbers[0]) else None

    def fill(self, value: Value) -> float | None:
        """The one number that always fills a tensor, which may be large or of an unknown shape."""
        node, stored = value.producer, None if value.is_input else value.initializer
        if node is not None and node.is_standard("ConstantOfShape"):
            numbers = self.attribute(node, "value").scalars(0)
            return numbers[0] if numbers and len(numbers) == 1 else None
        if node is not None and node.is_standard("Constant"):
            stored = node.literal("value")
        array = self.of(value).only
        if array is None and isinstance(stored, TensorProto):
            with contextlib.suppress(ModelError):
                array = self._model.array(stored)
        if array is None or not array.size or array.dtype.kind in "OSUc" or (array != array.flat[0]).any():
            return None
        return float(array.flat[0])

    def attribute(self, node: Node, name: str) -> Known:
        """A numeric attribute, which a function's callers may supply."""
        return self._attribute(node.attribute(name), node.scope, ())

    def _attribute(self, attribute: AttributeProto | None, scope: Scope, seen: tuple[Scope, ...]) -> Known:
        if attribute is None:
            return OMITTED
        if not attribute.ref_attr_name:
            return self._stored(helper.get_attribute_value(attribute), attribute.type)
        function, name = scope.root, attribute.ref_attr_name
        if not function.calls or function in seen or not isinstance(function.proto, FunctionProto):
            return Known(why=f"is the attribute {name!r} of a function that nothing calls")
        default = next((each for each in function.proto.attribute_proto if each.name == name), None)
        fallback = self._attribute(default, function, (*seen, function))
        given = _union(
            [self._attribute(call.attribute(name), call.scope, (*seen, function)) for call in function.calls]
        )
        return _union([fallback if case is None else Known((case,)) for case in given.cases]) if given.cases else given

    def _stored(self, stored: Any, kind: int = AttributeProto.TENSOR) -> Known:
        if isinstance(stored, TensorProto | SparseTensorProto) and math.prod(stored.dims) > _MAX_ELEMENTS:
            return Known(why="comes from a large tensor")
        if isinstance(stored, TensorProto):
            if stored.data_location == TensorProto.EXTERNAL and self._model.path is None:
                return Known(why="is in external data, which a ModelProto does not lead to")
            return Known((self._model.array(stored),))
        if isinstance(stored, SparseTensorProto):
            values, indices = self._stored(stored.values).only, self._stored(stored.indices).only
            if values is not None and indices is not None:
                with contextlib.suppress(IndexError, ValueError):
                    dense = np.zeros(tuple(stored.dims), values.dtype)
                    dense.flat[np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim > 1 else indices] = (
                        values
                    )
                    return Known((dense,))
        elif kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            return Known((np.array(stored, np.float32),))
        elif kind in (AttributeProto.INT, AttributeProto.INTS):
            return Known((np.array(stored, np.int64),))
        return Known()

    def _evaluate(self, value: Value) -> _Steps:
        if value.is_input:
            return (yield from self._input(value))
        if value.initializer is not None:
            return self._stored(value.initializer)
        node = value.producer
        if node is None:
            return Known()
        index = node.outputs.index(value)
        # In a function, an If may get a branch from the caller, and then has fewer bodies here.
        if node.callee is not None or (node.is_standard("If") and len(node.bodies) == 2):
            bodies = [node.callee] if node.callee else node.bodies
            if node.callee is None and (taken := (yield node.input(0)).scalars(0)):
                branches = [node.literal("then_branch" if each else "else_branch") for each in taken]
                bodies = [body for body in bodies if any(body.proto is branch for branch in branches)]
            return (yield from _all_of([body.outputs[index] for body in bodies if index < len(body.outputs)]))
        if node.domain:
            return Known()
        if node.op == "Constant" and node.proto.attribute:
            # A Constant has one attribute, but in a function all of them may refer to the caller's.
            given = _union([self._attribute(each, node.scope, ()) for each in node.proto.attribute])
            return Known(tuple(case for case in given.cases if case is not None), given.why)
        if node.op == "Identity":
            return (yield node.input(0))
        if node.op not in _FOLDED:
            return Known()
        arguments = []
        for each in node.inputs:
            arguments.append((yield each))
        return _fold(node, index, arguments)

    def _input(self, value: Value) -> _Steps:
        scope = value.scope
        if value not in scope.inputs:
            return Known(why=f"comes from {value.name!r}, which training updates")
        index = scope.inputs.index(value)
        if scope.is_function:
            if not scope.calls:
                return Known(why=f"comes from the input {value.name!r} of a function that nothing calls")
            return (yield from _all_of([call.input(index) for call in scope.calls]))
        if scope.holder is None:
            overridable = value.initializer is not None
            what = "initializer {!r}, which a caller can override" if overridable else "graph input {!r}"
            return Known(why=f"comes from the {what.format(value.name)}")
        holder, result = scope.holder, None
        if value.initializer is not None and index >= _inputs_fed(holder):
            # IR 3 lists a body's initializers among its inputs, after those that the node feeds.
            return self._stored(value.initializer)
        # A carried value is constant if it starts so, and each iteration hands on itself or a constant.
        if holder.is_standard("Loop") and 2 <= index <= len(scope.outputs):
            result = scope.outputs[index - 1]
        elif holder.is_standard("Scan") and scope.opset > 8:
            states = len(scope.inputs) - (holder.literal("num_scan_inputs") or len(scope.inputs))
            result = scope.outputs[index] if index < min(states, len(scope.outputs)) else None
        if result is None:
            return Known(why=f"comes from the input {value.name!r} of the {holder.op}'s body")
        for _ in scope.nodes:
            if not ((node := result.producer) and node.is_standard("Identity") and node.inputs):
                break
            result = node.inputs[0]
        return (yield from _all_of([holder.input(index)] + ([] if result is value else [result])))


def _inputs_fed(holder: Node) -> float:
    if holder.is_standard("If"):
        return 0
    if holder.is_standard("Loop"):
        return max(len(holder.inputs), 2)
    return len(holder.inputs) if holder.is_standard("Scan", "SequenceMap") else math.inf


def _all_of(values: list[Value | None]) -> _Steps:
    found = []
    for value in values:
        found.append((yield value))
    return _union(found)


def _union(alternatives: list[Known]) -> Known:
    for each in alternatives:
        if not each.cases:
            return each
    distinct = {
        None if case is None else (case.dtype, case.shape, case.tobytes()): case
        for each in alternatives
        for case in each.cases
    }
    return Known(tuple(distinct.values()))


def _fold(node: Node, index: int, arguments: list[Known]) -> Known:
    for each in arguments:
        if not each.cases:
            return each
    if math.prod(len(each.cases) for each in arguments) > _MAX_CASES:
        return Known()
    results = []
    for case in itertools.product(*(each.cases for each in arguments)):
        result = _run(node, index, case)
        if result is None or result.size > _MAX_ELEMENTS:
            return Known()
        results.append(Known((result,)))
    return _union(results)


def _run(node: Node, index: int, arguments: tuple[Any, ...]) -> Array | None:
    if any(attribute.ref_attr_name for attribute in node.proto.attribute):
        return None
    # The reference evaluator takes a third of a second to import, and few models need it.
    from onnx.reference import ReferenceEvaluator

    proto = NodeProto()
    proto.CopyFrom(node.proto)
    proto.domain = ""
    proto.input[:] = ["" if each is None else f"input{position}" for position, each in enumerate(arguments)]
    proto.output[:] = [f"output{position}" for position in range(len(proto.output))]
    feeds = {name: each for name, each in zip(proto.input, arguments, strict=True) if name}
    graph = helper.make_graph([proto], "fold", list(map(helper.make_empty_tensor_value_info, feeds)), [])
    try:
        with np.errstate(all="ignore"):
            if node.op in _GROWING and not _growth(node.op, arguments) <= _MAX_ELEMENTS:
                return None
            evaluator = ReferenceEvaluator(graph, opsets={"": node.scope.opset})
            return np.asarray(evaluator.run([proto.output[index]], feeds)[0])  # type: ignore[index]
    except Exception:
        # Whatever the evaluator cannot do is simply not known to be constant.
        return None


def _growth(op: str, arguments: tuple[Any, ...]) -> float:
    if op == "Range":
        start, limit, step = (np.float64(each.item()) for each in arguments)
        return float((limit - start) / step)
    return float(np.prod(arguments[-1], dtype=np.float64))


def _is_number(array: Array) -> bool:
    return array.size == 1 and array.dtype.kind not in "OSUc"
