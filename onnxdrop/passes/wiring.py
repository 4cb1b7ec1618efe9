"""Bringing keys, ratios and the switch to custom nodes at any depth, and taking that wiring out again.

All keys derive from `onnxdrop.keys`. Each call of a function, and each iteration of a Loop, Scan or SequenceMap, mixes
its number into their last column, so that one node draws another mask each time that it runs.
"""

import json
from collections.abc import Collection
from typing import Final

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from onnxdrop import ops, schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.edits import Builder, bypass, sweep
from onnxdrop.graph.view import Node, Scope, Value, View

INPUTS: Final = {"keys": schema.KEYS, "ratio": schema.RATIO, "active": schema.ACTIVE}
STREAM_FACTOR: Final = 1099511628211
UNTYPED: Final = f"{schema.PREFIX}untyped."

_STEP: Final = f"{schema.PREFIX}step"
_RATES_VERSION: Final = 1


class Wiring:
    """Makes each tensor where it is first needed. `inputs` names those that the model's caller supplies."""

    def __init__(self, view: View, inputs: Collection[str], sites: int) -> None:
        self._view = view
        self._inputs = {INPUTS[name] for name in inputs}
        self._made: dict[tuple[Scope, str], Value] = {}
        view.names.refresh()
        for name in INPUTS.values():
            if view.names.fresh(name) != name:
                raise ModelError(
                    f"the model uses the name {name!r} for something other than its dropout's wiring. "
                    "Start from the original model, or rename that tensor."
                )
        for info in (
            helper.make_tensor_value_info(schema.KEYS, TensorProto.INT64, [f"{schema.PREFIX}parts", 4]),
            helper.make_tensor_value_info(schema.RATIO, TensorProto.FLOAT, [sites]),
            helper.make_tensor_value_info(schema.ACTIVE, TensorProto.BOOL, []),
        ):
            if info.name in self._inputs:
                self._made[view.main, info.name] = view.main.insert_input(len(view.main.inputs), info)

    def keys(self, scope: Scope) -> Value:
        if (scope, schema.KEYS) in self._made:
            return self._made[scope, schema.KEYS]
        if scope.is_function:
            return self._parameter(scope, schema.KEYS)
        build = Builder(self._view, scope, schema.KEYS)
        if scope.parent is None:
            seed = build.add(ops.seed(build.name("seed")))
            scope.declare(seed, TensorProto.INT64, [])
            zeros = build.constant(np.zeros((1, 3), np.int64))
            keys = build.op("Concat", build.reshape(seed, [1, 1]), zeros, axis=1, output=schema.KEYS)
        else:
            keys = self.keys(scope.parent)
            if (step := self._step(scope)) is not None:
                keys = _mixed(build, keys, step)
        self._made[scope, schema.KEYS] = keys
        return keys

    def active(self, scope: Scope) -> Value:
        root = scope.root
        if (root, schema.ACTIVE) not in self._made:
            if schema.ACTIVE in self._inputs:
                return self._parameter(root, schema.ACTIVE)
            name = schema.ACTIVE if root is self._view.main else None
            self._made[root, schema.ACTIVE] = Builder(self._view, root, schema.ACTIVE).constant(np.array(True), name)
        return self._made[root, schema.ACTIVE]

    def ratio(self, before: Node, index: int, rate: float) -> Value:
        """The ratio of the site at `index` in the report."""
        build = Builder(self._view, before.scope, f"{schema.RATIO}.{index}", before)
        if schema.RATIO not in self._inputs:
            return build.constant(np.array(rate, np.float32))
        return build.op(
            "Gather", self._parameter(before.scope.root, schema.RATIO), build.constant(np.array(index, np.int64))
        )

    def _parameter(self, root: Scope, name: str) -> Value:
        """An input of the model, handed down to a function. It comes first, as a call may omit the last inputs."""
        if (root, name) not in self._made:
            info = helper.make_empty_tensor_value_info(self._view.names.fresh(name))
            self._made[root, name] = root.insert_input(0, info)
            for number, call in enumerate(root.calls):
                if name == schema.KEYS:
                    keys = self.keys(call.scope)
                    argument = _mixed(Builder(self._view, call.scope, name, call), keys, number)
                else:
                    argument = self._parameter(call.scope.root, name)
                call.insert_input(0, argument)
        return self._made[root, name]

    def _step(self, body: Scope) -> Value | None:
        """The number of the iteration, if `body` is a loop's."""
        node = body.holder
        if node is None or not node.is_standard("Loop", "Scan", "SequenceMap") or not body.inputs:
            return None
        if node.op == "Loop":
            return body.inputs[0]
        outside, inside = Builder(self._view, node.scope, _STEP, node), Builder(self._view, body, _STEP)
        if node.op == "SequenceMap":
            zero, one = (outside.constant(np.array(number, np.int64)) for number in (0, 1))
            steps = outside.op("Range", zero, outside.op("SequenceLength", node.inputs[0]), one)
            node.insert_input(len(node.inputs), outside.op("SplitToSequence", steps))
            return body.insert_input(len(body.inputs), _counter(inside.name("now")))
        if body.opset < 9:
            raise ModelError(
                f"dropout cannot be enabled in {body.place}: a Scan of opset 8 cannot count its iterations. "
                "Raise the opset with onnx.version_converter first."
            )
        # A Scan has no iteration number, so it gets one more state.
        node.insert_input(0, outside.constant(np.zeros(1, np.int64)))
        node.insert_output(0, outside.name("last"))
        step = body.insert_input(0, _counter(inside.name("now")))
        body.insert_output(0, _counter(inside.op("Add", step, inside.constant(np.ones(1, np.int64))).name))
        return step


def _counter(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, [1])


def _mixed(build: Builder, keys: Value, number: Value | int) -> Value:
    """`keys` with stream = stream * STREAM_FACTOR + number + 1, wrapping at 64 bits."""

    def row(others: int, stream: int) -> Value:
        return build.constant(np.array([others, others, others, stream], np.int64))

    scaled = build.broadcast("Mul", keys, row(1, STREAM_FACTOR))
    if isinstance(number, int):
        return build.broadcast("Add", scaled, row(0, number + 1))
    unit = row(0, 1)
    return build.broadcast("Add", scaled, build.op("Add", build.broadcast("Mul", unit, number), unit))


def restore_type(build: Builder, untyped: Value, x: Value, output: str) -> None:
    """Pass on a custom node's result through a standard node that shows it to have the type of `x`.

    Type inference reads no declarations inside a function, and onnxruntime refuses a call whose result has no type.
    """
    if build.opset >= 15:
        build.op("CastLike", untyped, x, output=output)
    elif build.opset >= 9:
        build.op("Where", build.constant(np.array(False), build.view.names.fresh(UNTYPED)), x, untyped, output=output)
    else:
        build.op("Identity", untyped, output=output)


def remove_restorer(view: View, node: Node) -> None:
    """Undo `restore_type`, whose node this is, once the custom node is gone."""
    result = node.inputs[2 if node.op == "Where" else 0]
    if node.outputs[0].used:
        bypass(view, node, node.outputs[0], result)
    node.scope.remove(node)
    sweep(node.inputs, is_ours)


def remove_unused(view: View) -> None:
    """Take out the inputs and counters that no custom node needs any more."""
    changed = True
    while changed:
        changed = False
        for scope in view.scopes:
            freed = _remove_step(scope) if scope.holder else _remove_inputs(scope)
            changed = changed or bool(freed)
            sweep(freed, is_ours)
    if schema.RATIO not in view.main.values:
        store_rates(view.model, {})


def is_ours(value: Value) -> bool:
    return bool(value.name.startswith(schema.PREFIX))


def _remove_inputs(scope: Scope) -> list[Value]:
    freed = []
    for index, value in reversed(list(enumerate(scope.inputs))):
        if is_ours(value) and not value.used:
            scope.delete_input(index)
            freed += [call.delete_input(index) for call in scope.calls if index < len(call.inputs)]
    return freed


def _remove_step(body: Scope) -> list[Value]:
    node = body.holder
    assert node is not None
    if node.removed or not body.inputs:
        return []
    first, last = body.inputs[0], body.inputs[-1]
    if node.is_standard("SequenceMap") and last.name.startswith(_STEP) and not last.used:
        body.delete_input(-1)
        return [node.delete_input(-1)]
    if node.is_standard("Scan") and first.name.startswith(_STEP) and first.readers == [body.outputs[0].producer]:
        body.delete_input(0)
        node.delete_output(0)
        return [body.delete_output(0), node.delete_input(0)]
    return []


def store_rates(model: ModelProto, rates: dict[int, float]) -> None:
    """Record the site and the rate behind each entry of the input `onnxdrop.ratio`. No rates remove the record."""
    for index, entry in reversed(list(enumerate(model.metadata_props))):
        if entry.key == schema.RATIO:
            del model.metadata_props[index]
    if rates:
        record = {"version": _RATES_VERSION, "sites": list(rates), "rates": list(rates.values())}
        model.metadata_props.add(key=schema.RATIO, value=json.dumps(record))


def stored_rates(model: ModelProto) -> dict[int, float]:
    """Rates by site. Without a sound record they count as given at run time."""
    try:
        record = json.loads(next(entry.value for entry in model.metadata_props if entry.key == schema.RATIO))
        rates = dict(zip(record["sites"], map(float, record["rates"]), strict=True))
        return rates if record["version"] == _RATES_VERSION and all(0 <= rate < 1 for rate in rates.values()) else {}
    except (StopIteration, ValueError, KeyError, TypeError):
        return {}
