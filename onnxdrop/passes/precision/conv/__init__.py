"""The convolutions after a dropout, on onnxdrop's own CPU kernels.

onnxruntime leaves its blocked layout at each dropout, and has no 8-bit convolution with a scale for each sample. Here
the maps keep their channels last from layer to layer, and a layer applies its activation and its mask as it stores.

- `kernels.py` reads a node's window, and arranges and rounds its weights.
- `layer.py` is one fused operator, and `endings.py` finds what it can take in.
- `maps.py` knows which tensors have their channels last, and `layout.py` has a rule for each operator on them.
- `gain.py` says whether a graph is worth changing, and `pads.py` first merges padding into its convolutions.
- `standard.py` writes the 8-bit arithmetic in standard operators, for portable exports.
"""

from collections.abc import Collection
from typing import Final

from onnx import ModelProto, NodeProto

from onnxdrop.graph.protos import standard_opset
from onnxdrop.passes.precision.conv.kernels import Kernel, has_sampled_convolutions
from onnxdrop.passes.precision.conv.layout import FusedLayers
from onnxdrop.passes.precision.conv.standard import RoundedConvolutions
from onnxdrop.passes.precision.rewrite import Rewrite
from onnxdrop.runtime.library import has_vector_kernels

__all__ = ["FusedLayers", "can_fuse", "convolution_pass"]

# The first with Expand.
_LEAST_OPSET: Final = 8


def can_fuse(model: ModelProto) -> bool:
    """Without vector kernels, onnxruntime's own convolutions are faster."""
    return standard_opset(model) >= _LEAST_OPSET and has_sampled_convolutions(model.graph) and has_vector_kernels()


def convolution_pass(
    rewrite: Rewrite, portable: bool, spared: Collection[str]
) -> FusedLayers | RoundedConvolutions | None:
    """For 8 bits. `spared` names the weights of the convolutions that are to stay in float32."""

    def rounds(node: NodeProto, kernel: Kernel) -> bool:
        return node.input[1] not in spared and kernel.gains_from_levels

    if portable:
        return RoundedConvolutions(rewrite, rounds)
    return FusedLayers(rewrite, rounds) if can_fuse(rewrite.proto) else None
