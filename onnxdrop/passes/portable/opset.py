"""Raise a model's opset, from 7 up to 18, by rewriting only the nodes whose meaning would change.

onnx.version_converter rebuilds the whole model, needs its shapes, and cannot convert model-local functions. These rules
need neither shapes nor weights, so they hold inside subgraphs and functions too.
"""

from collections.abc import Callable
from typing import Final

import numpy as np
from onnx import AttributeProto, FunctionProto, ModelProto, TensorProto, helper, numpy_helper

from onnxdrop import schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.edits import Builder
from onnxdrop.graph.types import Types
from onnxdrop.graph.view import Node, Value, View

_OLDEST: Final = 7
_SOFTMAXES: Final = ("Softmax", "LogSoftmax", "Hardmax")
_CONSTANT_FIELDS: Final = {
    AttributeProto.INT: "value_int",
    AttributeProto.INTS: "value_ints",
    AttributeProto.FLOAT: "value_float",
    AttributeProto.FLOATS: "value_floats",
}


class _Edit:
    """One node, and what its rules share."""

    def __init__(self, view: View, node: Node, target: int, types: Types | None) -> None:
        self.node, self.target, self.types = node, target, types
        self.before = Builder(view, node.scope, f"{schema.PREFIX}opset", node)

    def take(self, name: str) -> Value | None:
        """Turn an attribute into a tensor, even one that a function's caller supplies."""
        attribute = self.node.attribute(name)
        if attribute is None:
            return None
        constant = helper.make_node("Constant", [], [self.before.name(name)])
        constant.attribute.append(attribute)
        constant.attribute[0].name = _CONSTANT_FIELDS[attribute.type]
        self.node.proto.attribute.remove(attribute)
        return self.before.add(constant)

    def append(self, *values: Value | None) -> None:
        """Add inputs, where None is an omitted one."""
        last = max((index for index, value in enumerate(values) if value is not None), default=-1)
        for value in values[: last + 1]:
            self.node.insert_input(len(self.node.inputs), self.node.scope.find("") if value is None else value)

    def like_input(self, value: Value | None) -> Value | None:
        return None if value is None else self.before.op("CastLike", value, self.node.inputs[0])

    def set(self, **attributes: object) -> None:
        self.node.proto.attribute.extend(helper.make_attribute(*each) for each in attributes.items())

    def rename(self, op: str) -> None:
        self.node.op = self.node.proto.op_type = op

    def refuse(self, what: str) -> ModelError:
        return ModelError(
            f"the portable functions need opset {self.target}, where the {self.node.op} node {self.node.label!r} "
            f"cannot {what}. Export the model again with opset {self.target}, or leave out --portable."
        )


def raise_opset(view: View, least: int) -> int:
    """Edit the view's model, end the view's use, and return the new opset. `least` is at most 18."""
    # The rules for opset 11 write CastLike, which came in 15.
    target = max(least, 15) if view.main.opset < 11 else least
    if 0 < view.main.opset < _OLDEST:
        raise ModelError(
            f"the portable functions need opset {target}, and the model's opset {view.main.opset} is too old to "
            f"raise. Convert it to opset {_OLDEST} or later with onnx.version_converter first."
        )
    nodes = [node for node in view.nodes() if node.is_standard(*_RULES)]
    types = Types(view) if view.main.opset < 13 and any(node.op in _SOFTMAXES for node in nodes) else None
    for node in nodes:
        edit = _Edit(view, node, target, types)
        for version, rule in _RULES[node.op].items():
            if node.scope.opset < version <= target:
                rule(edit)
    view.write_back()
    owners: list[ModelProto | FunctionProto] = [view.model, *view.model.functions]
    for owner in owners:
        imports = [each for each in owner.opset_import if each.domain in schema.STANDARD_DOMAINS]
        for each in imports or [owner.opset_import.add(domain="")]:
            each.version = max(each.version, target)
    return target


def _to_inputs(*names: str) -> Callable[[_Edit], None]:
    return lambda edit: edit.append(*map(edit.take, names))


def _clip(edit: _Edit) -> None:
    edit.append(edit.like_input(edit.take("min")), edit.like_input(edit.take("max")))


def _pad(edit: _Edit) -> None:
    edit.append(edit.take("pads"), edit.like_input(edit.take("value")))


def _top_k(edit: _Edit) -> None:
    count = edit.take("k")
    edit.append(None if count is None else edit.before.reshape(count, [1]))


def _split(edit: _Edit) -> None:
    if edit.node.input(1) is None:
        del edit.node.proto.input[1:]
        edit.set(num_outputs=len(edit.node.outputs))


def _resize(edit: _Edit) -> None:
    # The old operator rounds down where it enlarges, and up where it shrinks. An Upsample never shrinks.
    may_shrink = edit.node.op == "Resize" and edit.node.literal("mode") != b"linear"
    rounding = _old_rounding(edit) if may_shrink else "floor"
    edit.rename("Resize")
    edit.node.insert_input(1, edit.before.constant(np.zeros(0, np.float32)))
    edit.set(coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


def _old_rounding(edit: _Edit) -> str:
    scales = edit.node.inputs[1]
    maker = scales.producer
    stored = scales.initializer or (maker.literal("value") if maker and maker.is_standard("Constant") else None)
    if not isinstance(stored, TensorProto) or stored.data_location == TensorProto.EXTERNAL:
        raise edit.refuse("round as it does, since its scales are not constant")
    values = numpy_helper.to_array(stored)
    if values.min() < 1 < values.max():
        raise edit.refuse("enlarge one axis and shrink another")
    return "ceil" if values.min() < 1 else "floor"


def _resize_mode(edit: _Edit) -> None:
    if edit.node.literal("coordinate_transformation_mode") == b"tf_half_pixel_for_nn":
        raise edit.refuse("have the mode tf_half_pixel_for_nn")
    if edit.node.input(3) is not None:
        edit.node.set_input(2, edit.node.scope.find(""))


def _softmax(edit: _Edit) -> None:
    """It used to work on all the axes from `axis` on, as one."""
    node, build = edit.node, edit.before
    shape = edit.types and edit.types.shape(node.inputs[0])
    # The default axis was 1 and is now the last, so it too stays right where they are the same.
    if node.literal("axis", 1) in (-1, len(shape) - 1 if shape else -1):
        return
    flatten = helper.make_node("Flatten", node.proto.input, [build.name("flatten")])
    flatten.attribute.extend(node.proto.attribute)
    result = build.op(node.op, build.add(flatten), axis=-1)
    sizes = build.op("Shape", node.inputs[0])
    edit.rename("Reshape")
    del node.proto.attribute[:]
    edit.set(allowzero=1)
    node.set_input(0, result)
    edit.append(sizes)


def _dropout_mask(edit: _Edit) -> None:
    """The mask used to have the data's type."""
    if len(edit.node.outputs) > 1:
        if edit.node.outputs[1].used:
            raise edit.refuse("give a float mask")
        edit.node.delete_output(1)


def _spatial(edit: _Edit) -> None:
    if edit.node.literal("spatial", 1) != 1:
        raise edit.refuse("have spatial=0")
    if attribute := edit.node.attribute("spatial"):
        edit.node.proto.attribute.remove(attribute)


def _training_mode(edit: _Edit) -> None:
    """More than one output used to mean training mode."""
    node = edit.node
    if any(each.used for each in node.outputs[3:]):
        raise edit.refuse("give its saved mean and variance")
    training = any(each.name for each in node.outputs[1:])
    for index in reversed(range(3 if training else 1, len(node.outputs))):
        node.delete_output(index)
    if training:
        edit.set(training_mode=1)


def _scan(edit: _Edit) -> None:
    raise edit.refuse("have a batch axis")


def _retired(edit: _Edit) -> None:
    raise edit.refuse("be written, since it is of an experimental form that was retired")


# The onnx package no longer knows these, but onnxruntime runs them up to opset 9.
_EXPERIMENTAL: Final = (
    "Affine", "Crop", "DynamicSlice", "GivenTensorFill", "GRUUnit", "ImageScaler", "ParametricSoftplus", "Scale",
    "ScaledTanh",
)  # fmt: skip
_REDUCTIONS: Final = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# By operator, the rule that carries a node into each version that changed it.
_RULES: Final[dict[str, dict[int, Callable[[_Edit], None]]]] = {
    "BatchNormalization": {9: _spatial, 14: _training_mode},
    "Clip": {11: _clip},
    "Dropout": {10: _dropout_mask, 12: _to_inputs("ratio")},
    "MeanVarianceNormalization": {9: _retired},
    "Pad": {11: _pad},
    "ReduceSum": {13: _to_inputs("axes")},
    "Resize": {11: _resize, 13: _resize_mode},
    "RoiAlign": {16: lambda edit: edit.set(coordinate_transformation_mode="output_half_pixel")},
    "Scan": {9: _scan},
    "Scatter": {11: lambda edit: edit.rename("ScatterElements")},
    "Slice": {10: _to_inputs("starts", "ends", "axes")},
    "Split": {13: _to_inputs("split"), 18: _split},
    "Squeeze": {13: _to_inputs("axes")},
    "TopK": {10: _top_k},
    "Unsqueeze": {13: _to_inputs("axes")},
    "Upsample": {9: _to_inputs("scales"), 11: _resize},
    **{op: {10: _retired} for op in _EXPERIMENTAL},
    **{op: {13: _softmax} for op in _SOFTMAXES},
    **{f"Reduce{name}": {18: _to_inputs("axes")} for name in _REDUCTIONS},
}
