"""What a tile cannot see: the means that some layers take over all of an image.

Squeeze-and-excitation, a pooled branch and instance or group normalisation would each see only the tile. So they get
further inputs, which turn the tile's own moments into those of the whole image. Plain passes over the tiles find them
first. That is exact with dropout off. With dropout on, a sample still moves the moments as it moves them in the tile.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from onnxdrop import schema
from onnxdrop.engine.prepared import PreparedModel
from onnxdrop.engine.sessions import Sessions
from onnxdrop.graph import flow
from onnxdrop.graph.facts import Fact, attribute
from onnxdrop.graph.geometry import Geometry, Size
from onnxdrop.origins import window_of
from onnxdrop.signature import Array

CONTEXT: Final = f"{schema.PREFIX}context."
_NORM: Final = "InstanceNormalization"
# A mean that these read is part of a normalisation that is spelled out, whose variance no shift may make negative.
_NORMALISING: Final = ("Add", "Div", "Pow", "Sqrt", "Sub")

Feeds = dict[str, Array]
# A tile's inputs, and the shares of its height and width between which it alone stands for the image.
Tile = tuple[Feeds, tuple[tuple[float, float], tuple[float, float]]]


class GlobalLayer(NamedTuple):
    """One that averages `reads` over `axes`.

    Attributes:
        name: its new inputs are NAME.shift and, for a normalisation, NAME.scale. They are shaped as `neutral`.
        epsilon: that of a normalisation.
        depth: how many such layers lie before it, on the longest path.
    """

    name: str
    reads: str
    axes: Size
    neutral: Array
    epsilon: float | None
    depth: int


def with_context(prepared: PreparedModel, geometry: Geometry) -> tuple[PreparedModel, list[GlobalLayer]]:
    """The new inputs are optional, and by default change nothing."""
    graph, layers, depths = prepared.model.proto.graph, list[GlobalLayer](), dict[str, int]()
    tape = flow.Tape(prepared.model.proto, graph.node, "context")
    normalising = {name for node in graph.node if flow.is_standard(node, *_NORMALISING) for name in node.input}
    reshaped = {node.output[0]: node.input[0] for node in graph.node if flow.is_standard(node, "Reshape")}
    for node in graph.node:
        depth = max((depths.get(name, 0) for name in flow.reads(node)), default=0)
        is_pool = flow.is_standard(node, "GlobalAveragePool", "ReduceMean") and node.output[0] not in normalising
        is_norm = flow.is_standard(node, _NORM)
        reads = node.input[0] if is_pool or is_norm else ""
        # PyTorch spells a group normalisation as one of instances, after a Reshape to [rows, groups, all the rest].
        if is_norm and len(geometry.fact_of(reads).sizes or ()) == 3:
            reads = reshaped.get(reads, reads)
        axes = geometry.axes_of(reads) if reads else None
        if axes and (geometry.is_of_one_size(node.output[0]) if is_pool else axes == (-2, -1)):
            layers.append(_layer(node, f"{CONTEXT}{len(layers)}", reads, axes, geometry.fact_of(node.output[0]), depth))
            _write(tape, node, layers[-1])
            depth += 1
        else:
            tape.nodes.append(node)
        depths |= dict.fromkeys(node.output, depth)
    if not layers:
        return prepared, []
    proto = ModelProto()
    proto.CopyFrom(prepared.model.proto)
    del proto.graph.node[:]
    proto.graph.node.extend(tape.nodes)
    for layer in layers:
        for name, values in _corrections(layer, layer.neutral, layer.neutral + 1).items():
            proto.graph.initializer.append(stored := numpy_helper.from_array(values, name))
            proto.graph.input.append(helper.make_tensor_value_info(name, stored.data_type, values.shape))
    return replace(prepared, model=prepared.model.with_proto(proto)), layers


def find_context(sessions: Sessions, layers: Sequence[GlobalLayer], tiles: Callable[[], Iterable[Tile]]) -> list[Feeds]:
    """The further inputs of each tile. A layer's moments depend on those before it, so each depth takes a pass."""
    context: dict[int, Feeds] = {}
    for depth in sorted({layer.depth for layer in layers}):
        alike, runner = [layer for layer in layers if layer.depth == depth], None
        moments: list[list[tuple[Array, Array, int]]] = []
        for at, (feeds, owned) in enumerate(tiles()):
            feeds = feeds | context.setdefault(at, {})
            feeds |= {schema.KEYS: np.zeros((1, 4), np.int64), schema.ACTIVE: np.array(False)}
            if runner is None:
                ends, inputs = list({layer.reads: 0 for layer in alike}), sessions.opened(dict.fromkeys(feeds, 0))
                runner = sessions.load(flow.needed(sessions.model.proto.graph.node, ends), list(inputs.values()), ends)
            values = runner.run(feeds)
            moments.append([_moments(layer, values[layer.reads], owned) for layer in alike])
        for layer, of_tiles in zip(alike, zip(*moments, strict=True), strict=True):
            whole = np.sum([sums for _, sums, _ in of_tiles], 0) / sum(count for *_, count in of_tiles)
            for at, (own, _, _) in enumerate(of_tiles):
                context[at] |= _corrections(layer, *_difference(layer, own, whole))
    return list(context.values())


def _layer(node: NodeProto, name: str, reads: str, axes: Size, result: Fact, depth: int) -> GlobalLayer:
    shape, is_norm = result.sizes or (), node.op_type == _NORM
    neutral = np.zeros(shape[1:2] if is_norm else shape, helper.tensor_dtype_to_np_dtype(result.dtype))
    return GlobalLayer(name, reads, axes, neutral, attribute(node, "epsilon", 1e-5) if is_norm else None, depth)


def _write(tape: flow.Tape, node: NodeProto, layer: GlobalLayer) -> None:
    if layer.epsilon is None:
        tape.nodes.append(flow.rewired(node, {}, [own := tape.name("mean")]))
        tape.op("Add", own, f"{layer.name}.shift", output=node.output[0])
        return
    scale = tape.op("Mul", node.input[1], f"{layer.name}.scale")
    bias = tape.op("Add", node.input[2], tape.op("Mul", node.input[1], f"{layer.name}.shift"))
    tape.nodes.append(flow.rewired(node, {1: scale, 2: bias}))


def _moments(layer: GlobalLayer, values: Array, owned: Sequence[tuple[float, float]]) -> tuple[Array, Array, int]:
    """The means of a tile's values and of any squares; their sums over the part that it owns; and the size of that."""
    rows, columns = (
        slice(round(start * values.shape[axis]), round(stop * values.shape[axis]))
        for (start, stop), axis in zip(owned, layer.axes, strict=True)
    )
    powers = [values] if layer.epsilon is None else [values, np.square(values, dtype=np.float64)]
    means = np.stack([each.mean(layer.axes, np.float64) for each in powers])
    sums = np.stack([each[window_of(layer.axes, rows, columns)].sum(layer.axes, np.float64) for each in powers])
    if layer.epsilon is not None:
        means, sums = (each.reshape(len(powers), len(layer.neutral), -1).mean(-1) for each in (means, sums))
    return means, sums, (rows.stop - rows.start) * (columns.stop - columns.start)


def _difference(layer: GlobalLayer, own: Array, whole: Array) -> tuple[Array, Array | None]:
    """The shift and the scale that lead from a tile's moments to the image's."""
    if layer.epsilon is None:
        return whole[0] - own[0], None
    own_spread, spread = (np.sqrt(np.maximum(each[1] - each[0] ** 2, 0) + layer.epsilon) for each in (own, whole))
    return (own[0] - whole[0]) / spread, own_spread / spread


def _corrections(layer: GlobalLayer, shift: Array, scale: Array | None) -> Feeds:
    found = {"shift": shift} if layer.epsilon is None or scale is None else {"shift": shift, "scale": scale}
    return {
        f"{layer.name}.{name}": v.reshape(layer.neutral.shape).astype(layer.neutral.dtype) for name, v in found.items()
    }
