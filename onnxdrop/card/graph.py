"""What a model's graph states."""

import math
from dataclasses import replace

from onnx import ModelProto, helper

from onnxdrop.card import detectors, evidence
from onnxdrop.card.classes import class_labels
from onnxdrop.card.facts import CLASS_SCORES, ModelCard
from onnxdrop.graph import flow
from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.features import features_of
from onnxdrop.model_io import Model


def card_of(model: Model) -> ModelCard:
    card = detectors.card_of_layers(model).over(_card_of_pipeline(model.proto))
    return replace(card, reading={**card.reading, "image_scale": 1.0}) if _scales_pixels(model) else card


def _card_of_pipeline(proto: ModelProto) -> ModelCard:
    graph = proto.graph
    # skl2onnx names a regressor's only output "variable" unless told otherwise. No classifier's has a single column.
    is_regressor = (
        proto.producer_name == "skl2onnx"
        and len(graph.output) == 1
        and (graph.output[0].name == "variable" or (declared_shape(graph.output[0]) or ())[1:] == (1,))
    )
    # Its scores may be margins, which nothing squashes.
    is_linear = any(node.op_type == "LinearClassifier" for node in graph.node)
    return ModelCard(
        class_names=class_labels(graph),
        problem_type="regression" if is_regressor else CLASS_SCORES if is_linear else None,
        features=features_of(graph),
    )


def _scales_pixels(model: Model) -> bool:
    """Whether the first thing that it does to an image is to divide it by 255."""
    graph = model.proto.graph
    if len(inputs := evidence.picture_inputs(model.proto)) != 1:
        return False
    pixels = {inputs[0].name}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if flow.is_standard(node, "Constant") and node.attribute[0].name == "value":
            stored[node.output[0]] = node.attribute[0].t
        elif pixels.isdisjoint(node.input) or flow.is_measure(node):
            continue
        elif flow.is_standard(node, "Cast", "Identity", "Transpose"):
            pixels.add(node.output[0])
        else:
            factors = [stored[name] for name in node.input if name in stored and math.prod(stored[name].dims) == 1]
            wanted = 1 / 255 if node.op_type == "Mul" else 255
            is_scaling = node.op_type == "Mul" or (node.op_type == "Div" and node.input[0] in pixels)
            return is_scaling and any(math.isclose(model.array(f).item(), wanted, rel_tol=1e-3) for f in factors)
    return False


def trims_margins(model: ModelProto) -> bool:
    """Whether some convolution is unpadded, and wider than its stride."""
    weights = {tensor.name: tensor.dims[2:] for tensor in model.graph.initializer}
    padded = {name for node in model.graph.node if node.op_type == "Pad" for name in node.output}
    for node in (each for each in model.graph.node if each.op_type == "Conv" and each.input[0] not in padded):
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        kernel = given.get("kernel_shape") or weights.get(node.input[1], ())
        is_padded = any(given.get("pads", ())) or given.get("auto_pad", b"").startswith(b"SAME")
        if not is_padded and max(kernel, default=1) > max(given.get("strides", [1])):
            return True
    return False
