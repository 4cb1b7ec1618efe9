"""What a model's graph states."""

from onnx import ModelProto, helper

from onnxdrop.card.facts import ModelCard
from onnxdrop.model_io import Model


def card_of(model: Model) -> ModelCard:
    return ModelCard()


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
