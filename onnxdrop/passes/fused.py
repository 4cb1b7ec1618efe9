"""onnxruntime's fused dropouts: BiasDropout is Dropout(data + bias) + residual, and a Bitmask form packs its mask."""

from dataclasses import replace
from typing import Final

from onnxdrop.errors import ModelError
from onnxdrop.graph import flow
from onnxdrop.graph.edits import Builder
from onnxdrop.graph.view import View
from onnxdrop.passes.found import FUSED, Found

DOMAIN: Final = "com.microsoft"
# The position of the ratio, which training_mode follows.
OPS: Final = {"BiasDropout": 3, "BitmaskBiasDropout": 3, "BitmaskDropout": 1}


def without_sums(view: View, found: Found) -> Found:
    """The same dropout, with its bias and residual as Add nodes of their own. Any other form stays as it is."""
    old = found.node
    if found.info.form != FUSED:
        return found
    if found.mask is not None and old.op.startswith("Bitmask"):
        raise ModelError(
            f"{found.describe()} hands its packed mask to another node, as a graph with gradients does. "
            "Give the model without its training step."
        )
    if OPS[old.op] == 1:
        return found
    build, bias, residual = Builder(view, old.scope, found.y.name, old), old.input(1), old.input(2)
    data = build.op("Add", found.x, bias) if bias else found.x
    outputs = [build.name("dropped") if residual else found.y.name, *old.proto.output[1:]]
    sums = {index: "" for index in (1, 2) if index < len(old.inputs)}
    node = build.add(flow.rewired(old.proto, {0: data.name} | sums, outputs)).producer
    assert node is not None
    if residual:
        build.op("Add", node.outputs[0], residual, output=found.y.name)
    old.scope.remove(old)
    return replace(found, node=node, entry=(node, 0), draw=node)
