"""How a net for images treats space: its stride, how far it looks, and where its outputs lie in the image.

All of it is read from traces, which cost the same at any size.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Final, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.facts import UNKNOWN, Fact, attribute
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.origins import image_inputs, spatial_axes
from onnxdrop.signature import Array, InputSpec

Size = tuple[int, int]  # height, width
_Facts = dict[str, Fact]

# A multiple of every usual stride, patch and window.
_SIDE: Final = 256 * 3 * 7
# Attention in windows needs a multiple of the stride.
_WINDOWS: Final = (1, 2, 3, 4, 7, 8)
_MOST_SIZES: Final = 2048
_WITH_WEIGHTS: Final = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "FusedConv": 1, "QLinearConv": 3}
_SLIDING: Final = (*_WITH_WEIGHTS, "AveragePool", "LpPool", "MaxPool")
_RESIZING: Final = ("Resize", "Upsample")


class Map(NamedTuple):
    """An output with an entry for each part of the image. Its side is the image's times `scale`, less `trim`.

    Attributes:
        axes: those of its height and width, counted from the end.
        trim: what unpadded convolutions take off both ends together.
    """

    axes: Size
    scale: tuple[Fraction, Fraction]
    trim: Size = (0, 0)


class Geometry:
    """For a model with an image among its inputs, whose height and width lie on `axes`, counted from the end.

    Attributes:
        fixed: the height and the width, where the model fixes them.
    """

    def __init__(self, tracer: Tracer, specs: Sequence[InputSpec], image: InputSpec) -> None:
        assert image.shape is not None
        self._tracer, self._specs, self.image = tracer, specs, image
        self.axes = spatial_axes([size for axis, size in enumerate(image.shape) if axis != image.row_axis])
        height, width = (size if isinstance(size := image.shape[axis], int) else None for axis in self.axes)
        self.fixed = height, width
        self._padded: dict[Size, Size] = {}
        self.bytes_at = functools.lru_cache(_MOST_SIZES)(self._bytes_at)

    @classmethod
    def of(cls, tracer: Tracer, specs: Sequence[InputSpec]) -> "Geometry | None":
        """An input of three axes may be a sequence, unless some layer slides over two."""
        for image in (each for each in image_inputs(specs) if each.row_axis in (0, None)):
            rank, kernels = len(image.shape or ()), (attribute(n, "kernel_shape", ()) for n in tracer.model.graph.node)
            if (rank == 4 and image.row_axis == 0) or (rank == 3 and any(len(each) == 2 for each in kernels)):
                return cls(tracer, specs, image)
        return None

    def size_of(self, shape: Sequence[int]) -> Size:
        return shape[self.axes[0]], shape[self.axes[1]]

    @cached_property
    def alike(self) -> list[str]:
        """The inputs that have the image's height and width, such as a second image or a mask."""

        def sides(spec: InputSpec) -> object:
            shape = spec.shape or ()
            return len(shape) > 2 and [shape[axis] if isinstance(shape[axis], int) else None for axis in self.axes]

        return [spec.name for spec in self._specs if sides(spec) == sides(self.image) and not spec.optional]

    @cached_property
    def stride(self) -> int:
        """The pixels between two entries of its coarsest layer. Shifting an image by that shifts all layers alike."""
        steps = [*self._steps.values(), *(1 / scale for each in self.maps.values() for scale in each.scale)]
        return math.lcm(*(int(step) for step in steps if step == int(step) and _SIDE % step == 0))

    @cached_property
    def reach(self) -> float:
        """From how many pixels away the image still has much of a say, along the path that reaches farthest.

        Each layer blurs, and the widths of blurs add as squares. So this is far less than the receptive field.
        """
        squares = dict.fromkeys(self.alike, 0.0)
        for node in self._nodes:
            if read := [squares[name] for name in flow.reads(node) if name in squares and not flow.is_measure(node)]:
                squares |= dict.fromkeys(node.output, max(read) + self._radius(node) ** 2)
        return math.sqrt(max(squares.values()))

    @cached_property
    def attends(self) -> bool:
        """It has attention, which reaches over all that it is given."""
        softmaxes = [node.output[0] for node in self._nodes if flow.is_standard(node, "Softmax")]
        after = flow.downstream(self._nodes, softmaxes)
        products = (node for node in self._nodes if node.op_type in ("Einsum", "MatMul"))
        return any("Attention" in node.op_type for node in self._nodes) or any(n.output[0] in after for n in products)

    @cached_property
    def maps(self) -> dict[str, Map]:
        """By output. Where the image's size is fixed, a map is taken to cover all of it."""
        found = {value.name: self._map(value.name) for value in self._tracer.model.graph.output}
        return {name: each for name, each in found.items() if each}

    def padded(self, size: Size) -> Size:
        """The size itself if the net takes it and its maps cover it. Otherwise the next one that is so."""
        if None not in self.fixed:
            return size
        if size not in self._padded:
            if len(self._padded) >= _MOST_SIZES:
                self._padded.clear()
            larger = (self._rounded(size, self.stride * window) for window in _WINDOWS)
            self._padded[size] = size if self._takes(size) else next(filter(self._takes, larger), size)
        return self._padded[size]

    def remainders(self) -> Array:
        """bool [2, multiple]: whether `padded` leaves a height, and a width, that is so much over a multiple."""
        larger = (self.stride * window for window in _WINDOWS)
        multiple = next((each for each in larger if self._takes(self._rounded((_SIDE + each,) * 2, 1))), 1)
        taken = np.ones((2, multiple), bool)
        for side, over in np.ndindex(taken.shape):
            if over and not self.fixed[side]:
                taken[side, over] = self._takes(self._rounded((_SIDE + over * (1 - side), _SIDE + over * side), 1))
        return taken

    def fact_of(self, name: str) -> Fact:
        """That of a tensor, for one image of a size that the net takes."""
        return self._small.get(name, UNKNOWN)

    def is_of_one_size(self, name: str) -> bool:
        return (sizes := self.fact_of(name).sizes) is not None and sizes == self._large[name].sizes

    def axes_of(self, name: str) -> Size | None:
        """Those of a tensor of four that grow with the image, counted from the end, if they are two."""
        before, after = self.fact_of(name).sizes or (), self._large.get(name, UNKNOWN).sizes or ()
        grown = tuple(axis for axis in range(-4, 0) if len(before) == len(after) == 4 and before[axis] != after[axis])
        return (grown[0], grown[1]) if grown in ((-2, -1), (-3, -2)) else None

    def map_size(self, name: str, size: Size) -> Size:
        """That of one of the `maps` for an image of this size, without the cells that lie wholly over padding."""
        padded, (axes, scales, _) = self.padded(size), self.maps[name]
        shape = self._trace(padded)[name].sizes or (0, 0, 0)
        height, width = (shape[axes[at]] - math.floor((padded[at] - size[at]) * scales[at]) for at in (0, 1))
        return height, width

    def _bytes_at(self, size: Size) -> tuple[int, int]:
        """For one image: the most that its tensors take at a time, and the number of values in its outputs."""
        facts = self._trace(size)
        last_read = {name: at for at, node in enumerate(self._nodes) for name in flow.reads(node)}
        live: dict[str, int] = {}
        most = 0
        for at, node in enumerate(self._nodes):
            live |= {name: _bytes(facts.get(name, UNKNOWN)) for name in node.output}
            most = max(most, sum(live.values()))
            live = {name: held for name, held in live.items() if last_read.get(name, 0) > at}
        return most, sum(max(facts[value.name].size, 0) for value in self._tracer.model.graph.output)

    @cached_property
    def _nodes(self) -> list[NodeProto]:
        return list(self._tracer.model.graph.node)

    def _rounded(self, size: Size, multiple: int) -> Size:
        height, width = (fixed or side + -side % multiple for side, fixed in zip(size, self.fixed, strict=True))
        return height, width

    def _trace(self, size: Size) -> _Facts:
        shapes = {name: list(shape) for name, shape in example_shapes(self._tracer.model).items()}
        for name in self.alike:
            shapes[name][self.axes[0]], shapes[name][self.axes[1]] = size
        if len(pattern := self.image.shape or ()) == 4 and not isinstance(pattern[1], int) and self.axes[1] == -1:
            shapes[self.image.name][1] = 3
        return self._tracer.run(shapes | {schema.KEYS: [1, 4], schema.ACTIVE: []})

    @cached_property
    def _sizes(self) -> tuple[Size, Size]:
        """Two that any net takes. The width grows twice as much as the height, which tells their axes apart."""
        return self._rounded((_SIDE, _SIDE), 1), self._rounded((2 * _SIDE, 3 * _SIDE), 1)

    @cached_property
    def _small(self) -> _Facts:
        return self._trace(self._sizes[0])

    @cached_property
    def _large(self) -> _Facts:
        return self._small if None not in self.fixed else self._trace(self._sizes[1])

    @cached_property
    def _steps(self) -> dict[str, Fraction]:
        """For the tensors before and after sliding layers: the image's pixels between two of their entries."""
        (small, large), steps = self._sizes, {}
        side = int(small[1] != large[1])
        for node in (each for each in self._nodes if each.op_type in (*_SLIDING, *_RESIZING)):
            for name in (node.input[0], node.output[0]):
                before, after = (facts.get(name, UNKNOWN).sizes or () for facts in (self._small, self._large))
                if len(before) != 4 or len(after) != 4:
                    continue
                if small == large and before[2] > 1:
                    steps[name] = _ratio(small[0], before[2])
                elif grown := after[2 + side] - before[2 + side]:
                    steps[name] = Fraction(large[side] - small[side], grown)
        return steps

    def _radius(self, node: NodeProto) -> float:
        """How far one layer looks to each side, in the image's pixels."""
        if node.op_type not in (*_SLIDING, *_RESIZING) or node.input[0] not in self._steps:
            return 0
        step = float(self._steps[node.input[0]])
        if node.op_type in _RESIZING:
            return step / 2
        weights = self._small.get(node.input[_WITH_WEIGHTS.get(node.op_type, 0)], UNKNOWN).sizes or ()
        kernel = max(attribute(node, "kernel_shape") or weights[2:] or [1])
        step = min(step, float(self._steps.get(node.output[0], step)))
        return float((kernel - 1) * max(attribute(node, "dilations", [1])) / 2 * step)

    def _map(self, name: str) -> Map | None:
        (small, large), before, after = self._sizes, self._small[name].sizes, self._large[name].sizes
        if before is None or after is None or len(before) != len(after) or not 2 <= len(before) <= 4:
            return None
        for axes in ((-2, -1), (-3, -2))[: len(before) - 1]:
            cells, grown = [before[axis] for axis in axes], [after[axis] - before[axis] for axis in axes]
            if min(cells) < 2 or sum(map(bool, grown)) != sum(
                one != two for one, two in zip(before, after, strict=True)
            ):
                continue
            down, across = (
                1 / _ratio(small[at], cells[at]) if self.fixed[at] else Fraction(grown[at], large[at] - small[at])
                for at in (0, 1)
            )
            if down == across > 0 and abs(cells[0] - cells[1] - (small[0] - small[1]) * down) < 2:
                top, left = (0 if self.fixed[at] else round(small[at] * down - cells[at]) for at in (0, 1))
                return Map(axes, (down, across), (top, left))
        return None

    def _takes(self, size: Size) -> bool:
        facts = self._trace(size)
        for name, fact in self._small.items():
            if fact.size > 0 and min(facts[name].sizes or [facts[name].size]) < 1:
                return False
        for node in (each for each in self._nodes if each.op_type == "Reshape"):
            if not _keeps_count(node, facts) and _keeps_count(node, self._small):
                return False
        return all(
            abs((facts[name].sizes or ())[axis] - side * scale) < 1
            for name, each in self.maps.items()
            for axis, side, scale, trim in zip(each.axes, size, each.scale, each.trim, strict=True)
            if not trim
        )


def _ratio(pixels: int, cells: int) -> Fraction:
    """The pixels for a cell, where only one size is known: a whole number, or one over that."""
    return Fraction(round(pixels / cells)) if pixels >= cells else Fraction(1, round(cells / pixels))


def _keeps_count(node: NodeProto, facts: Mapping[str, Fact]) -> bool:
    return facts.get(node.input[0], UNKNOWN).size == facts[node.output[0]].size


def _bytes(fact: Fact) -> int:
    return max(fact.size, 0) * int(helper.tensor_dtype_to_np_dtype(fact.dtype or TensorProto.FLOAT).itemsize)
