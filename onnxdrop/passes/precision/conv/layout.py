"""What becomes of each node in a net whose channels come last.

A convolution after a dropout starts a run of that layout. The run goes on through every node that a rule here takes,
and any other node gets its inputs back in the model's own layout.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Final

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.facts import attribute
from onnxdrop.passes.precision.conv.endings import Endings
from onnxdrop.passes.precision.conv.gain import gains
from onnxdrop.passes.precision.conv.kernels import CONVOLUTIONS, Kernel, Rounds, Window, after_dropout, window_of
from onnxdrop.passes.precision.conv.layer import Affine, Layer, Map
from onnxdrop.passes.precision.conv.maps import Maps, to_first, to_last
from onnxdrop.passes.precision.conv.pads import with_pads_merged
from onnxdrop.passes.precision.rewrite import Rewrite, Weights, count_readers

_BY_VALUE: Final = (
    *("Identity", "Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Gelu", "Mish", "Softplus", "Softsign", "Clip"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Tanh", "Erf", "Exp", "Log", "Sqrt", "Neg", "Abs", "Reciprocal"),
)
_BROADCASTING: Final = ("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Mean", "Min", "Max", "PRelu")
_POOLS: Final = ("MaxPool", "AveragePool")
_GLOBAL_POOLS: Final = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_REDUCTIONS: Final = ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum")


class FusedLayers:
    """`count` is the number of convolutions that run in 8 bits."""

    def __init__(self, rewrite: Rewrite, rounds: Rounds) -> None:
        self.count = 0
        self._rewrite, self._rounds = rewrite, rounds

    def convert(self, graph: GraphProto, nodes: list[NodeProto], weights: Weights) -> list[NodeProto]:
        if not gains(self._rewrite, nodes, weights, self._rounds):
            return nodes
        nodes = with_pads_merged(graph, nodes, self._rewrite.facts)
        rules = _Rules(self._rewrite, graph, nodes, weights, self._rounds)
        written = rules.apply()
        self.count += sum(node.op_type == schema.CONVOLVE_LEVELS for node in written)
        return written


class _Rules:
    """Each rule says whether it took the node."""

    def __init__(
        self,
        rewrite: Rewrite,
        graph: GraphProto,
        nodes: list[NodeProto],
        weights: Weights,
        rounds: Rounds,
    ) -> None:
        self._rewrite, self._graph, self._nodes, self._weights, self._rounds = rewrite, graph, nodes, weights, rounds
        self._tape, uses = rewrite.tape, count_readers(graph, nodes)
        self._maps, self._endings = Maps(rewrite, self._tape, weights, uses), Endings(rewrite, nodes, weights, uses)
        self._sampled = after_dropout(nodes)
        self._windowed = {node.input[0] for node in nodes if flow.is_standard(node, *CONVOLUTIONS, *_POOLS)}
        self._taken: set[str] = set()
        self._by_operator: dict[str, Callable[[NodeProto, Map], bool]] = {
            **dict.fromkeys(_BY_VALUE, self._by_value),
            **dict.fromkeys([*_GLOBAL_POOLS, *_REDUCTIONS], self._reduction),
            **dict.fromkeys(_POOLS, self._pool),
            "Split": self._split,
            "Slice": self._slice,
            "Pad": self._pad,
            "Resize": self._resize,
            "Shape": self._shape,
            "Transpose": self._to_last,
        }

    def apply(self) -> list[NodeProto]:
        self._tape.nodes, rules = [], (self._convolution, self._on_maps, self._from_last)
        for node in self._nodes:
            if self._taken.isdisjoint(node.output) and not any(rule(node) for rule in rules):
                for name in flow.reads(node):
                    self._maps.restore(name)
                self._tape.nodes.append(node)
        for value in self._graph.output:
            self._maps.restore(value.name)
        return self._tape.nodes

    def _on_maps(self, node: NodeProto) -> bool:
        name, x = next(((name, made) for name in node.input if (made := self._maps.get(name))), ("", None))
        if x is None:
            return False
        if node.domain == schema.DOMAIN and node.op_type == schema.DROPOUT:
            return name == node.input[0] and self._dropout(node, x)
        if self._ending(node, name, x):
            return True
        if flow.is_standard(node, *_BROADCASTING):
            return self._fused_pair(node, x.rank) or self._broadcast(node, x.rank)
        if flow.is_standard(node, "Concat"):
            return self._concat(node, x.rank)
        rule = self._by_operator.get(node.op_type) if flow.is_standard(node, node.op_type) else None
        return rule is not None and not any(map(self._maps.get, node.input[1:])) and rule(node, x)

    def _convolution(self, node: NodeProto) -> bool:
        is_sampled = not self._sampled.isdisjoint(node.input[:1])
        if not is_sampled or not (kernel := Kernel.of(node, self._weights, self._rewrite)):
            return False
        op_type, line, further = schema.CONVOLVE, Affine(1, kernel.bias), []
        if kernel.is_depthwise:
            op_type = schema.CONVOLVE_CHANNELS
        elif self._rounds(node, kernel):
            levels, steps, input_scales = kernel.rounded()
            kernel = replace(kernel, values=levels)
            op_type, line = schema.CONVOLVE_LEVELS, Affine(steps, kernel.bias)
            further = [input_scales, kernel.column_sums()]
        panels, window = kernel.as_panels()
        layer = self._layer(op_type, node.input[0], node.output[0], len(kernel.bias), window, [panels, *further])
        return layer.take(line)

    def _layer(
        self, op_type: str, name: str, result: str, channels: int, window: Window, weights: list[NDArray[np.generic]]
    ) -> Layer:
        x, sources = self._maps.read_parts(name, len(window["kernel"]) + 2)
        is_pooled = x.is_pooled and set(window["kernel"]) == {1} and "phases" not in window
        made = self._maps.add(result, Map("", x.rank, channels, is_pooled, x.measured))
        layer = Layer(op_type, sources, made, window, [self._rewrite.store("weights", each) for each in weights])
        self._maps.hold(result, layer)
        return layer

    def _averaging(self, name: str, result: str, x: Map, window: Window) -> Layer:
        """A layer that gives the mean under a window. With a window of one pixel, it only takes in what follows."""
        assert x.channels
        weights = np.full((x.channels, 1, 1, *window["kernel"]), 1 / math.prod(window["kernel"]), np.float32)
        panels, _ = Kernel(weights, np.zeros(x.channels, np.float32), window, None).as_panels()
        return self._layer(schema.CONVOLVE_CHANNELS, name, result, x.channels, window, [panels])

    def _host(self, name: str, result: str, x: Map, takes: Callable[[Layer], bool], reads: int = 1) -> Layer:
        """The layer that makes `result` of `name`: the one that makes `name`, if it `takes` the step, or a new one."""
        if (layer := self._maps.open_layer(name, reads)) and takes(layer):
            self._maps.extend(name, result)
            return layer
        layer = self._averaging(name, result, x, {"kernel": [1] * (x.rank - 2)})
        takes(layer)
        return layer

    def _ending(self, node: NodeProto, name: str, x: Map) -> bool:
        if not x.channels or not (ending := self._endings.at(node, name, x)):
            return False
        reads, result = ending.reads, ending.nodes[-1].output[0]
        for place, step in enumerate(ending.steps, 1):
            made = result if place == len(ending.steps) else self._maps.step_name()
            self._host(name, made, x, lambda layer, step=step: layer.take(step), reads)  # type: ignore[misc]
            name, reads = made, 1
        self._taken.update(each.output[0] for each in ending.nodes)
        return True

    def _dropout(self, node: NodeProto, x: Map) -> bool:
        """A mask that all pixels share is drawn for a single pixel, which gives the same bits."""
        shared = {axis % x.rank for axis in attribute(node, schema.SHARED_AXES, [])}
        is_linear = attribute(node, schema.VARIANT, 0) != schema.VARIANTS.index("alpha")
        if not x.channels or not is_linear or not shared.issuperset(range(2, x.rank)):
            return False
        layer, mask = self._host(node.input[0], node.output[0], x, Layer.takes_factors), self._tape.name("mask")
        ones = self._maps.ones(layer.result)
        self._tape.nodes.append(flow.rewired(node, {0: ones}, [mask]))
        layer.take_mask(self._tape.reshape(mask, 0, *[1] * (x.rank - 2), x.channels))
        return True

    def _fused_pair(self, node: NodeProto, rank: int) -> bool:
        """A sum or product of two maps with the same channels."""
        if node.op_type not in ("Add", "Sum", "Mul") or len(set(node.input)) != 2 or len(node.input) != 2:
            return False
        known = {name: each for name in node.input if (each := self._maps.described(name, rank))}
        counts = [each.channels for each in known.values()]
        if len(counts) < 2 or not counts[0] or counts[0] != counts[1]:
            return False
        is_product = node.op_type == "Mul"

        def takes(layer: Layer) -> bool:
            # The kernels cannot repeat the outputs of a transposed convolution.
            return "phases" not in layer.window and (layer.takes_factors() if is_product else layer.takes_addend())

        def fitness(name: str) -> tuple[bool, bool]:
            # A pooled layer would be computed again for each pixel of the other map.
            layer = self._maps.open_layer(name)
            return not known[name].is_pooled, bool(layer and takes(layer))

        other_name, name = sorted(known, key=fitness)
        other = self._maps.read(other_name, rank)
        layer = self._host(name, node.output[0], known[name], takes)
        (layer.take_factors if is_product else layer.take_addend)(other)
        return True

    def _broadcast(self, node: NodeProto, rank: int) -> bool:
        def fits(name: str) -> bool:
            weight = self._weights.get(name)
            return len(weight.shape) <= rank if weight else self._maps.described(name, rank) is not None

        shaped = {place: name for place, name in enumerate(node.input) if self._maps.fact(name).shape not in ((), (1,))}
        if not all(map(fits, shaped.values())):
            return False
        maps = {place: self._maps.read(name, rank) for place, name in shaped.items()}
        counts, is_pooled = [each.channels for each in maps.values()], all(each.is_pooled for each in maps.values())
        # What is broadcast with more than one channel has as many.
        channels = max(filter(None, counts), default=1)
        batch = frozenset(name for each in maps.values() for name in each.measured)
        like = Map("", rank, channels if channels > 1 or all(counts) else None, is_pooled, batch)
        inputs = {place: each.name for place, each in maps.items()}
        self._tape.nodes.append(flow.rewired(node, inputs, [self._maps.add(node.output[0], like).name]))
        return True

    def _concat(self, node: NodeProto, rank: int) -> bool:
        parts, axis = [self._maps.read(name, rank) for name in node.input], to_first(rank)[attribute(node, "axis")]
        counts = [part.channels or 0 for part in parts]
        if axis == rank - 1:
            like = Map("", rank, sum(counts) if all(counts) else None, parts[0].is_pooled, parts[0].measured)
            self._maps.join(node.output[0], like, parts)
        else:
            made = self._maps.add(node.output[0], Map("", rank, max(counts) or None))
            self._tape.op("Concat", *(part.name for part in parts), output=made.name, axis=axis)
        return True

    def _rewired(self, node: NodeProto, like: Map, inputs: dict[int, str] | None = None, **given: int) -> bool:
        """The same operator, on its first input's map. `like` describes its results."""
        inputs = {0: self._maps.read(node.input[0], like.rank).name} | (inputs or {})
        made = [self._maps.add(name, like._replace(name="")).name for name in node.output]
        self._tape.nodes.append(flow.rewired(node, inputs, made, **given))
        return True

    def _part(self, node: NodeProto, rank: int, axes: Collection[int]) -> Map:
        """What is known of the node's first input once these axes of its map have changed their sizes."""
        x = self._maps.read(node.input[0], rank)
        channels, batch = None if rank - 1 in axes else x.channels, frozenset() if 0 in axes else x.measured
        return Map("", rank, channels, x.is_pooled and not axes, batch)

    def _by_value(self, node: NodeProto, x: Map) -> bool:
        return self._rewired(node, self._part(node, x.rank, ()))

    def _split(self, node: NodeProto, x: Map) -> bool:
        axis = to_first(x.rank)[attribute(node, "axis", 0)]
        return self._rewired(node, self._part(node, x.rank, [axis]), axis=axis)

    def _slice(self, node: NodeProto, x: Map) -> bool:
        if len(node.input) < 4 or (given := self._maps.fact(node.input[3]).value) is None:
            return False
        axes = [to_first(x.rank)[axis] for axis in given]
        return self._rewired(node, self._part(node, x.rank, axes), {3: self._tape.constant(axes, given.dtype)})

    def _pad(self, node: NodeProto, x: Map) -> bool:
        if len(node.input) < 2 or any(node.input[3:]):
            return False
        order = self._tape.constant(np.add.outer([0, x.rank], to_last(x.rank)).ravel())
        given = self._maps.fact(node.input[1]).value
        channels = x.channels if given is not None and not given[1 :: x.rank].any() else None
        return self._rewired(node, Map("", x.rank, channels), {1: self._tape.op("Gather", node.input[1], order)})

    def _reduction(self, node: NodeProto, x: Map) -> bool:
        pixels = range(2, x.rank)
        given: Collection[int] | None
        if node.op_type in _GLOBAL_POOLS:
            given = pixels
        else:
            given = self._maps.fact(node.input[1]).value if any(node.input[1:]) else attribute(node, "axes")
        if given is None or not len(given) or not attribute(node, "keepdims", 1):
            return False
        axes = {axis % x.rank for axis in given}
        op_type, source = _GLOBAL_POOLS.get(node.op_type, node.op_type), self._maps.read(node.input[0], x.rank)
        reduced = self._tape.reduce(op_type, source.name, sorted(to_first(x.rank)[axis] for axis in axes), keep=True)
        batch = frozenset() if 0 in axes else source.measured
        self._maps.add(node.output[0], Map(reduced, x.rank, 1 if 1 in axes else x.channels, axes >= {*pixels}, batch))
        return True

    def _pool(self, node: NodeProto, x: Map) -> bool:
        window = window_of(node, list(attribute(node, "kernel_shape")))
        if not window or not x.channels or any(node.output[1:]):
            return False
        if node.op_type == "MaxPool":
            self._layer(schema.POOL_MAXIMUM, node.input[0], node.output[0], x.channels, window, [])
        elif window["padding"] or (any(window["pads"]) and not attribute(node, "count_include_pad")):
            return False
        else:
            self._averaging(node.input[0], node.output[0], x, window)
        return True

    def _resize(self, node: NodeProto, x: Map) -> bool:
        """The runtime resizes a ramp for each axis, and so itself says where each output lies in the input."""
        mode, transform = attribute(node, "mode", b"nearest"), attribute(node, "coordinate_transformation_mode")
        is_unusual = any(attribute(node, name) for name in ("antialias", "axes", "exclude_outside"))
        is_stretched = attribute(node, "keep_aspect_ratio_policy", b"stretch") == b"stretch"
        if len(node.input) < 3 or mode == b"cubic" or transform == b"tf_crop_and_resize":
            return False
        if is_unusual or not is_stretched:
            return False
        tape, source, place = self._tape, self._maps.read(node.input[0], x.rank), 3 if any(node.input[3:]) else 2
        copies, lines = tape.constant([1]) if place == 3 else self._ramp_copies(source, node.input[2]), []
        for last, axis in enumerate(to_last(x.rank)):
            ramp = tape.op("Cast", tape.count_to(tape.size(source.name, last)), to=TensorProto.FLOAT)
            wanted = tape.op("Concat", copies, tape.op("Gather", node.input[place], tape.constant([axis])), axis=0)
            inputs = {0: tape.reshape(ramp, 1, -1), place: wanted}
            lines.append(tape.name("coordinates"))
            tape.nodes.append(flow.rewired(node, inputs, lines[-1:]))
            tape.nodes[-1].ClearField("name")
        sizes = tape.op("Concat", *(tape.size(line, 1) for line in lines), axis=0)
        given = self._maps.fact(node.input[place]).value
        channels = None if given is None else int(given[1] * (1 if place == 3 else x.channels or 0))
        made = self._maps.add(node.output[0], Map("", x.rank, channels or None))
        coordinates = tape.op("Gather", tape.op("Concat", *lines, axis=1), tape.constant([0]))
        tape.op(schema.RESAMPLE, source.name, sizes, coordinates, output=made.name, domain=schema.MC_DOMAIN)
        return True

    def _ramp_copies(self, x: Map, scales: str) -> str:
        """[1] if these scales leave every size as it is, and otherwise [2].

        onnxruntime only copies a tensor that keeps its shape. A scale such as 1.1 can keep one axis's size, and its
        ramp must still be stretched if another size changes.
        """
        tape = self._tape
        sizes = tape.op("Cast", tape.op("Shape", x.name), to=TensorProto.FLOAT)
        scaled = tape.op("Mul", sizes, tape.op("Gather", scales, tape.constant(to_last(x.rank))))
        change = tape.reduce(
            "ReduceMax", tape.op("Abs", tape.op("Sub", tape.op("Floor", scaled), sizes)), [0], keep=True
        )
        return tape.op("Add", tape.op("Sign", change), tape.constant([1], np.float32))

    def _to_last(self, node: NodeProto, x: Map) -> bool:
        """The model itself wants the channels last, as TensorFlow's exports do between their layers."""
        if attribute(node, "perm") != to_last(x.rank):
            return False
        self._tape.op("Identity", self._maps.read(node.input[0], x.rank).name, output=node.output[0])
        return True

    def _from_last(self, node: NodeProto) -> bool:
        if not flow.is_standard(node, "Transpose") or self._maps.get(node.input[0]):
            return False
        order, result = attribute(node, "perm", []), node.output[0]
        is_read_as_map = result in self._sampled and result in self._windowed
        if not is_read_as_map or order != to_first(len(order)) or self._maps.fact(result).dtype != TensorProto.FLOAT:
            return False
        self._maps.add(result, Map(node.input[0], len(order), None))
        return True

    def _shape(self, node: NodeProto, x: Map) -> bool:
        order = to_first(x.rank)[attribute(node, "start", 0) : attribute(node, "end")]
        shape = self._tape.op("Shape", self._maps.read(node.input[0], x.rank).name)
        self._tape.op("Gather", shape, self._tape.constant(order), output=node.output[0])
        return True
