"""The inputs that index a table. onnxruntime's Gather checks them on the CPU, but on a GPU gives zeros in silence."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto

from onnxdrop.errors import RunError
from onnxdrop.graph import flow
from onnxdrop.graph.facts import attribute
from onnxdrop.passes.sites.operators import RESHAPES


def table_sizes(graph: GraphProto) -> dict[str, int]:
    """For each input whose values are looked up as they are, the length of the smallest table that they index."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    origins, sizes = {value.name: value.name for value in graph.input}, dict[str, int]()
    for node in flow.in_order(graph.node):
        if flow.is_standard(node, "Cast", "Identity", *RESHAPES) and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
        elif flow.is_standard(node, "Gather") and node.input[0] in shapes and (name := origins.get(node.input[1])):
            size = shapes[node.input[0]][attribute(node, "axis", 0)]
            sizes[name] = min(size, sizes.get(name, size))
    return sizes


def check_indices(feeds: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
    """An array that is on the device already is left there."""
    for name, size in sizes.items():
        values = feeds.get(name)
        if isinstance(values, np.ndarray) and len(outside := values[(values < -size) | (values >= size)]):
            raise RunError(
                f"the model fails on this input: {name!r} holds {outside[0]}, but the table that it indexes has "
                f"{size:,} entries. Check the input's values, and that the tokenizer is the model's."
            )
