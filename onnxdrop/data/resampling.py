"""Pillow's resizing as ONNX nodes, with the same pixels.

ONNX's own Resize rounds otherwise, and not every runtime heeds its antialiasing. One pixel that differs would give a
row other masks where those follow from its content.
"""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto, helper

from onnxdrop.data.preprocess import is_height_first
from onnxdrop.errors import InputError
from onnxdrop.graph.flow import Tape
from onnxdrop.graph.numbers import Number

# Pillow rounds each weight to a multiple of one over this.
_WEIGHT_STEPS: Final = 2.0**22
# So many pixels of a line are made in one turn of a Loop. Only the strip that they read is ever held as float64.
_STRIP: Final = 16
_HEIGHT, _WIDTH = 2, 3


class Axis(NamedTuple):
    """`start` and `stop` bound what is wanted of the resized side, and may lie past it.

    What is known beforehand stays an int, as OpenVINO never finishes compiling float64 arithmetic on constants.
    """

    length: Any
    resized: Any
    start: Any
    stop: Any


def _triangle(distance: Any) -> Any:
    return np.maximum(1 - distance, 0)


def _cubic(distance: Any) -> Any:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _lanczos(distance: Any) -> Any:
    angle = np.maximum(distance, 1e-30) * np.pi
    return np.where(distance < 3, np.sin(angle) / angle * (np.sin(angle / 3) / (angle / 3)), 0)


# By Pillow's number for it: how far a filter reaches, and its weight at a distance.
_FILTERS: Final[dict[int, tuple[int, Callable[[Any], Any]]]] = {1: (3, _lanczos), 2: (1, _triangle), 3: (2, _cubic)}


def write_resize(tape: Tape, planes: str, rows: Axis, columns: Axis, resample: int) -> str:
    """`Image.resize`, then `Image.crop`, of uint8 [n, channels, height, width]."""
    if resample not in _FILTERS:
        raise InputError(
            f"the model's images are resized with Pillow's filter {resample}, but an export holds only the bilinear, "
            "bicubic and Lanczos ones. Leave out --with-preprocessing, and resize on the server."
        )

    def branch(*order: int) -> GraphProto:
        start, made = len(tape.nodes), planes
        for at in order:
            made = _resize_along(tape, made, at, columns if at == _WIDTH else rows, *_FILTERS[resample])
        end = helper.make_tensor_value_info(made, TensorProto.UINT8, None)
        graph = helper.make_graph(tape.nodes[start:], tape.name("passes"), [], [end])
        del tape.nodes[start:]
        return graph

    condition = is_height_first((rows.length, columns.length), (rows.resized, columns.resized)).name
    return tape.op("If", condition, then_branch=branch(_HEIGHT, _WIDTH), else_branch=branch(_WIDTH, _HEIGHT))


def _resize_along(tape: Tape, planes: str, at: int, axis: Axis, reach: int, weight_at: Callable[[Any], Any]) -> str:
    length, resized, start, stop = axis
    scale = length / resized
    blur = np.maximum(scale, 1)
    # The weights are made as MatMul reads them: onnxruntime 1.21 would fuse a Transpose into a kernel that it lacks.
    read_axis, read_shape, made_shape = (0, (-1, 1), (_STRIP,)) if at == _WIDTH else (1, (1, -1), (_STRIP, 1))

    def strip(trip: str) -> list[str]:
        first = start + Number.of(tape, trip) * _STRIP
        made = first + np.arange(_STRIP).reshape(made_shape)
        low = np.minimum(np.maximum(np.floor(first * scale - reach * blur), 0), length - 1)
        high = np.minimum(np.maximum(np.floor((first + _STRIP) * scale + reach * blur) + 1, low + 1), length)
        read: Any = Number.of(tape, tape.reshape(tape.count_to((high - low).cast()), *read_shape)) + low
        weights: Any = weight_at(abs((read - (made + 0.5) * scale + 0.5) * (1 / blur)))
        weights = weights / Number(tape, tape.reduce("ReduceSum", weights.name, read_axis, keep=True)) * _WEIGHT_STEPS
        weights = np.where(weights < 0, -np.floor(0.5 - weights), np.floor(weights + 0.5)) / _WEIGHT_STEPS
        weights = Number.of(tape, np.where(made < 0, 0, np.where(made < resized, weights, 0)))
        pixels = Number.of(tape, tape.op("Slice", planes, low.cast(), high.cast(), tape.constant([at])))
        factors = (pixels.name, weights.name) if at == _WIDTH else (weights.name, pixels.name)
        sums: Any = Number(tape, tape.op("MatMul", *factors))
        return [np.minimum(np.maximum(sums + 0.5, 0), 255).cast(TensorProto.UINT8)]

    count = stop - start
    (strips,) = tape.loop(Number.of(tape, (count + _STRIP - 1) // _STRIP).cast(), {}, [TensorProto.UINT8], strip)
    sizes = (0, -1) if at == _WIDTH else (-1, tape.size(planes, _WIDTH))
    joined = tape.reshape(tape.moveaxis(strips, 5, 0, at), 0, 0, *sizes)
    return tape.op("Slice", joined, tape.constant([0]), Number.of(tape, count).cast(), tape.constant([at]))


def write_interpolation(tape: Tape, planes: str, rows: Axis, columns: Axis, fill: int) -> str:
    """A bilinear `Image.transform` of uint8 [n, channels, height, width], which reads only the nearest four pixels."""
    (above, below, down, in_rows), (left, right, across, in_columns) = (_neighbours(tape, a) for a in (rows, columns))

    def line(which: str) -> Any:
        pixels = tape.op("Gather", planes, which, axis=_HEIGHT)
        first, second = (Number.of(tape, tape.op("Gather", pixels, each, axis=_WIDTH)) for each in (left, right))
        return first + (second - first) * across

    def upright(vector: Number) -> Any:
        return Number(tape, tape.reshape(vector.name, -1, 1))

    upper, lower = line(above), line(below)
    values = np.where(in_columns, np.where(upright(in_rows), upper + (lower - upper) * upright(down), fill), fill)
    return Number.of(tape, values).cast(TensorProto.UINT8)


def _neighbours(tape: Tape, axis: Axis) -> tuple[str, str, Any, Any]:
    """For each wanted pixel: the two that it lies between, how far from the first, and whether it is no padding."""
    length, resized, start, stop = axis
    centres = Number.of(tape, tape.count_to(Number.of(tape, stop - start).cast())) + start + 0.5
    place = length / resized * centres - 0.5
    before = np.floor(place)
    first, second = (np.minimum(np.maximum(each, 0), length - 1).cast() for each in (before, before + 1))
    return first, second, place - before, np.minimum(centres, resized - centres) > 0
