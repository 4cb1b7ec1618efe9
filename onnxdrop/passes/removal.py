"""Replacing dropouts with what they do in eval mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from onnxdrop import schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.edits import Builder, bypass, remove_with_bodies, sweep
from onnxdrop.graph.protos import node_protos
from onnxdrop.graph.view import Value, View
from onnxdrop.passes import fused, headroom, wiring
from onnxdrop.passes.find import Analysis
from onnxdrop.passes.found import FUSED, OWN, STANDARD, Found


def needs_types(found: Found) -> bool:
    return found.variant == "classic" or (found.mask is not None and found.node.scope.opset < 10)


def remove(analysis: Analysis, dropouts: Sequence[Found]) -> None:
    """Call `analysis.types` first if any of them `needs_types`, and the view has been edited."""
    elements = {each: _element(analysis, each) for each in dropouts if needs_types(each)}
    # A stored mask goes last: by then the nodes that apply it are gone, and most often nothing else reads it.
    for found in sorted(dropouts, key=lambda each: each.node.op == schema.DROPOUT_MASK):
        if found.node.removed:
            continue
        if found.info.form == OWN:
            headroom.remove(analysis.view, found.node)
        element, found = elements.get(found, TensorProto.UNDEFINED), fused.without_sums(analysis.view, found)
        build = Builder(analysis.view, found.node.scope, found.y.name.removeprefix(schema.PREFIX), found.node)
        restorers = found.y.readers if found.y.name.startswith(wiring.UNTYPED) else []
        if found.node.op == schema.DROPOUT_MASK:
            if found.y.used:
                _packed_ones(build, found)
        elif found.variant == "classic" and found.info.ratio != 0:
            _scale(build, found, element)
        elif found.y.used:
            bypass(analysis.view, found.node, found.y, found.x)
        if found.mask is not None:
            build.filled_like(found.x, mask_one(found, element), found.mask.name)
        discard(analysis, found)
        _remove_requantization(analysis.view, found.x)
        for node in restorers:
            if node.is_standard("CastLike", "Where", "Identity"):
                wiring.remove_restorer(analysis.view, node)
    if any(found.info.form == OWN for found in dropouts):
        wiring.remove_unused(analysis.view)


def discard(analysis: Analysis, found: Found) -> None:
    """Remove a dropout's node, and what served it alone. Whatever makes its data stays."""
    x = found.x
    read = remove_with_bodies(found.node)

    def removable(value: Value) -> bool:
        return value is not x and (found.info.form not in (STANDARD, FUSED) or bool(analysis.constants.of(value).cases))

    sweep(read, removable)


def mask_one(found: Found, element: int) -> NDArray[Any] | None:
    """A kept element of a standard mask, which has the data's type until opset 10. None if that is unknown."""
    if found.node.scope.opset >= 10:
        return np.array(True)
    return np.ones((), helper.tensor_dtype_to_np_dtype(element)) if element else None


def drop_unused_import(model: ModelProto) -> None:
    """Remove the import of onnxdrop's domain, once no node is in it."""
    if any(node.domain == schema.DOMAIN for node in node_protos(model)):
        return
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        for index in reversed(range(len(imports))):
            if imports[index].domain == schema.DOMAIN:
                del imports[index]


def _remove_requantization(view: View, x: Value) -> None:
    """`enable` puts a dropout on quantised values between two nodes. With nothing between them, they cancel."""
    source = x.producer if wiring.is_ours(x) else None
    if source is None or not source.is_standard("DequantizeLinear"):
        return
    for node in x.readers:
        if node.is_standard("QuantizeLinear") and wiring.is_ours(node.outputs[0]):
            bypass(view, node, node.outputs[0], source.inputs[0])
            node.scope.remove(node)
    sweep([x], wiring.is_ours)


def _element(analysis: Analysis, found: Found) -> int:
    return analysis.types.element(found.x) or analysis.types.element(found.y)


def _scale(build: Builder, found: Found, element: int) -> None:
    """The classic variant multiplies by 1 - p in eval mode."""
    if found.info.ratio is None:
        factor = build.op("Sub", build.constant(np.array(1, np.float32)), found.node.inputs[1])
    else:
        real = np.float64 if element == TensorProto.DOUBLE else np.float32
        factor = build.constant(np.array(real(1) - real(np.float32(found.info.ratio))))
    if not element and build.opset < 15:
        raise ModelError(
            f"{found.describe()} must become a multiplication, but the type of {found.x.name!r} is not known. "
            "Declare it in the graph's value_info, or raise the opset to 15."
        )
    if not element:
        factor = build.op("CastLike", factor, found.x)
    elif element != TensorProto.FLOAT:
        factor = build.cast(factor, element)
    if wiring.is_ours(found.y):
        bypass(build.view, found.node, found.y, build.broadcast("Mul", found.x, factor))
    else:
        build.broadcast("Mul", found.x, factor, found.y.name)


def _packed_ones(build: Builder, found: Found) -> None:
    """DropoutMask's output when all is kept: [R, bytes], with zeros in the bits past the end."""
    if build.opset < 11:
        raise ModelError(f"{found.describe()} needs opset 11 to become a mask of ones. Raise the model's opset first.")
    zero, eight, row = (build.constant(np.array(each, np.int64)) for each in (0, 8, [1, 0]))
    parts = build.op("Gather", build.op("Shape", found.node.inputs[2]), zero)
    bits = build.op("Div", build.op("Size", found.x), parts)
    left = build.op("Sub", bits, build.op("Range", zero, bits, eight))
    counts = build.op("Where", build.op("Less", left, eight), left, eight)
    packed = build.op("Gather", build.constant(((1 << np.arange(9)) - 1).astype(np.int32)), counts)
    shape = build.op("Add", build.op("Mul", row, parts), build.constant(np.array([0, 1], np.int64)))
    build.cast(build.op("Expand", packed, shape), TensorProto.UINT8, found.y.name)
