"""A Pad of zeros before a convolution becomes part of its window. TensorFlow's nets pad in this way."""

from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, NodeProto

from onnxdrop.graph import flow
from onnxdrop.graph.facts import UNKNOWN, Fact, attribute


def with_pads_merged(graph: GraphProto, nodes: flow.Nodes, facts: Mapping[str, Fact]) -> list[NodeProto]:
    padded = {node.output[0]: node for node in nodes if flow.is_standard(node, "Pad")}
    if not padded:
        return list(nodes)
    merged = []
    for node in nodes:
        is_explicit = flow.is_standard(node, "Conv") and attribute(node, "auto_pad", b"NOTSET") == b"NOTSET"
        if is_explicit and (pad := padded.get(node.input[0])) and (pads := _pixel_pads(pad, facts)):
            node = flow.rewired(node, {0: pad.input[0]}, pads=np.add(pads, attribute(node, "pads", 0)).tolist())
        merged.append(node)
    return flow.needed(merged, [value.name for value in graph.output])


def _pixel_pads(pad: NodeProto, facts: Mapping[str, Fact]) -> list[int] | None:
    """As a convolution lists them, if the node only puts zeros around the pixels."""
    sizes, filler = attribute(pad, "pads"), attribute(pad, "value", 0)
    if len(pad.input) > 1:
        sizes = facts.get(pad.input[1], UNKNOWN).value
        filler = facts.get(pad.input[2], UNKNOWN).value if any(pad.input[2:3]) else 0
    if sizes is None or filler != 0 or any(pad.input[3:]) or attribute(pad, "mode", b"constant") != b"constant":
        return None
    ends = np.reshape(sizes, (2, -1))
    return None if ends[:, :2].any() or (ends < 0).any() else list(ends[:, 2:].ravel())
