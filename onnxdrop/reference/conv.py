"""The layers of a convolutional net whose channels come last, in NumPy.

The last inputs of each are the parts of `X` [samples, one to three axes of pixels, channels], which it joins along the
channels. It sums over a window, and then gives

    (activation(sums * scale + bias + addend) * gain + shift) * factors + last

`table` has a value of each `Row` for each output channel. `addend` and `factors` have the output's rank and channels,
and are otherwise broadcast with it. The kernels fuse each multiplication with its addition, so their last bits differ
from these, but not from each other's.
"""

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from onnxdrop.reference.int8 import LEAST_REACH, Floats

TOP_LEVEL: Final = np.float32(255)
# The most that the weights of channels 2i and 2i + 1 may add up to, either way: x86 without VNNI sums in 16 bits.
PAIR_BOUND: Final = 128
# Of the numbers in a window's attributes.
LARGEST_SETTING: Final = 1 << 12


class Row(enum.IntEnum):
    SCALE = 0
    BIAS = 1
    LOW = 2
    HIGH = 3
    SLOPE = 4
    OFFSET = 5
    GAIN = 6
    SHIFT = 7
    LAST = 8


class Activation(enum.IntEnum):
    CLIP = 0
    LEAKY = 1
    GATE = 2
    SWISH = 3


class Padding(enum.IntEnum):
    """The first two use `pads`, and round the number of positions as ceil_mode says. The others are auto_pad's."""

    FLOOR = 0
    CEIL = 1
    SAME_UPPER = 2
    SAME_LOWER = 3


@dataclass(frozen=True)
class _Layer:
    """The attributes. An absent list holds ones, or zeros for `pads` and `crops`, which are laid out as ONNX's pads.

    Along an axis, each position of the window gives `phases` outputs in a row, each from weights of its own. `crops`
    then cuts outputs off the ends. That is a transposed convolution.
    """

    kernel: Sequence[int]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    phases: Sequence[int] = ()
    crops: Sequence[int] = ()
    padding: int = 0
    activation: int = 0
    groups: int = 1

    def taps(self, x: NDArray[Any], filler: float = 0) -> Iterator[NDArray[Any]]:
        """For each place of the window, what it holds at each position."""
        rank = len(self.kernel)
        pads, widths, slices = self.pads or [0] * 2 * rank, [], []
        for axis, size in enumerate(x.shape[1:-1]):
            stride, dilation = ((each or [1] * rank)[axis] for each in (self.strides, self.dilations))
            reach, before = (self.kernel[axis] - 1) * dilation + 1, pads[axis]
            room = size + before + pads[rank + axis] - reach
            count = max(room, 0) // stride + 1
            if self.padding == Padding.CEIL:
                count += room > 0 and room % stride > 0 and count * stride < size + before
            elif self.padding != Padding.FLOOR:
                count = -(-size // stride)
                before = (max((count - 1) * stride + reach - size, 0) + (self.padding == Padding.SAME_LOWER)) // 2
            widths.append((before, count * stride + reach))
            slices.append([slice(at, at + count * stride, stride) for at in range(0, reach, dilation)])
        padded = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=filler)
        return (padded[:, *chosen] for chosen in itertools.product(*slices))

    def products(self, x: NDArray[Any], weights: NDArray[Any], columns: int) -> NDArray[Any]:
        """`weights` is [phases, groups, panels, taps, channels of a group, 16]."""
        phases, groups, _, taps, depth, _ = weights.shape
        weights = weights.transpose(3, 0, 1, 4, 2, 5).reshape(taps, phases, groups, depth, -1)
        weights = weights[..., : x.shape[-1] // groups, : columns // groups]
        grouped = (tap.reshape(*tap.shape[:-1], groups, x.shape[-1] // groups) for tap in self.taps(x))
        sums = np.sum([np.einsum("...gi,pgio->...pgo", *each) for each in zip(grouped, weights, strict=True)], axis=0)
        rank, samples, positions = len(self.kernel), len(x), sums.shape[1:-3]
        counts, crops = self.phases or [1] * rank, self.crops or [0] * 2 * rank
        order = np.arange(1, 2 * rank + 1).reshape(2, rank).T.ravel()
        sizes = np.multiply(positions, counts)
        sums = sums.reshape(samples, *positions, *counts, columns).transpose(0, *order, -1)
        kept = map(slice, crops[:rank], sizes - crops[rank:])
        return sums.reshape(samples, *sizes, columns)[:, *kept]  # type: ignore[no-any-return]

    def finish(self, sums: NDArray[Any], table: Floats, addend: Floats, factors: Floats) -> Floats:
        scale, bias, low, high, slope, offset, gain, shift, last = table
        curves: list[Callable[[Floats], NDArray[Any]]] = [
            lambda x: np.minimum(np.maximum(x, low), high),
            lambda x: np.minimum(x, 0) * slope + np.maximum(x, 0),
            lambda x: x * np.minimum(np.maximum(x * slope + offset, low), high),
            lambda x: x / (1 + np.exp(np.minimum(-x, 88))),
        ]
        with np.errstate(invalid="ignore"):
            activated = curves[self.activation](sums * scale + bias + addend)
            return np.asarray((activated * gain + shift) * factors + last, np.float32)


def convolve(table: Floats, addend: Floats, factors: Floats, panels: Floats, *parts: Floats, **given: Any) -> Floats:
    """`panels` is [phases, groups, panels, taps, channels of a group, 16], and holds 16 outputs of a group in each."""
    layer, x = _Layer(**given), np.concatenate(parts, -1)
    return layer.finish(layer.products(x, panels, table.shape[1]), table, addend, factors)


def quantize_samples(x: Floats, input_scales: Floats) -> tuple[NDArray[np.int64], Floats]:
    """Each sample's levels, less the one that stands for 0, and its step. That is NaN if a value is not finite."""
    axes = tuple(range(1, x.ndim))
    with np.errstate(invalid="ignore", over="ignore"):
        low, high = (end(x * input_scales, axes, keepdims=True, initial=0) for end in (np.min, np.max))
        reach = np.maximum(high - low, LEAST_REACH)
        factor, is_finite = TOP_LEVEL / reach, np.isfinite(reach)
        lowest = np.rint(low * factor)
        levels = np.clip(np.rint(x * (input_scales * factor)), lowest, lowest + TOP_LEVEL)
    return np.where(is_finite, levels, 0).astype(np.int64), np.where(is_finite, reach / TOP_LEVEL, np.float32("nan"))


def convolve_levels(
    table: Floats,
    addend: Floats,
    factors: Floats,
    panels: NDArray[np.int8],
    input_scales: Floats,
    column_sums: NDArray[np.int32],
    *parts: Floats,
    **given: Any,
) -> Floats:
    """`convolve` of `x * input_scales`, rounded to 256 levels that span each sample's values and 0.

    `panels` ends in [runs of 4 channels, 16, 4]. The result is defined only for weights within `PAIR_BOUND`, and if
    `column_sums`, which is [phases, outputs], holds their sums.
    """
    layer, (levels, steps) = _Layer(**given), quantize_samples(np.concatenate(parts, -1), input_scales)
    weights = panels.swapaxes(-1, -2).reshape(*panels.shape[:4], -1, panels.shape[-2])
    return layer.finish(layer.products(levels, weights, column_sums.shape[1]) * steps, table, addend, factors)


def convolve_channels(
    table: Floats, addend: Floats, factors: Floats, panels: Floats, *parts: Floats, **given: Any
) -> Floats:
    """Each channel by itself. `panels` is [panels, taps, 16]."""
    layer, x = _Layer(**given), np.concatenate(parts, -1)
    weights = panels.swapaxes(0, 1).reshape(math.prod(layer.kernel), -1)[:, : x.shape[-1]]
    sums = np.sum([tap * each for tap, each in zip(layer.taps(x), weights, strict=True)], axis=0)
    return layer.finish(sums, table, addend, factors)


def pool_maximum(table: Floats, addend: Floats, factors: Floats, *parts: Floats, **given: Any) -> Floats:
    """The greatest value under the window. It is not defined for a NaN."""
    layer, x = _Layer(**given), np.concatenate(parts, -1)
    return layer.finish(np.max(list(layer.taps(x, -np.inf)), axis=0), table, addend, factors)


def resample(x: Floats, sizes: NDArray[np.int64], coordinates: Floats) -> Floats:
    """`x` at other places, interpolated linearly. `coordinates` holds `sizes` places for each axis in turn."""
    for axis, places in enumerate(np.split(coordinates.ravel(), np.cumsum(sizes))[:-1]):
        places = np.clip(places, 0, x.shape[axis] - 1)
        low, high = (np.take(x, each(places).astype(np.int64), axis) for each in (np.floor, np.ceil))
        share = (places % 1).reshape(-1, *[1] * (x.ndim - axis - 1))
        x = np.where(share == 0, low, low * (1 - share) + high * share)
    return x


def channels_last(x: Floats) -> Floats:
    return np.moveaxis(x, 1, -1)


def channels_first(x: Floats) -> Floats:
    return np.moveaxis(x, -1, 1)
