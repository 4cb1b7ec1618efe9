"""Whether a graph's sampled convolutions run faster on onnxdrop's kernels than on onnxruntime's."""

from typing import Final

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.facts import attribute
from onnxdrop.passes.precision.conv.kernels import Kernel, Rounds, after_dropout
from onnxdrop.passes.precision.rewrite import Rewrite, Weights

# With fewer outputs, most of each vector is wasted.
_LEAST_OUTPUTS: Final = 8


def gains(rewrite: Rewrite, nodes: flow.Nodes, weights: Weights, rounds: Rounds) -> bool:
    """They do if one is rounded, if onnxruntime has no blocked layout for it, or if a channel dropout would end that.

    Otherwise the two are about as fast, and moving the channels only adds to the time.
    """
    sampled = after_dropout(nodes)
    channel_dropouts = {node.input[0] for node in nodes if flow.is_keyed(node) and attribute(node, schema.SHARED_AXES)}
    before_dropout = {name for node in flow.needed(nodes, channel_dropouts) for name in node.output}
    for node in nodes:
        if sampled.isdisjoint(node.input[:1]) or not (kernel := Kernel.of(node, weights, rewrite)):
            continue
        if rounds(node, kernel):
            return True
        is_blocked = len(kernel.window["kernel"]) == 2 and node.output[0] not in before_dropout
        if len(kernel.bias) >= _LEAST_OUTPUTS and not is_blocked:
            return True
    return False
