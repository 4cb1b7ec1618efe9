"""A convolution's window and weights, in the forms that the operators of `onnxdrop.reference.conv` take."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto

from onnxdrop.graph import flow
from onnxdrop.graph.facts import attribute
from onnxdrop.graph.protos import subgraphs
from onnxdrop.passes.precision.rewrite import Rewrite, Weights
from onnxdrop.reference.conv import LARGEST_SETTING, PAIR_BOUND, Padding
from onnxdrop.reference.int8 import DEPTH_RUN, LEAST_REACH, PANEL_COLUMNS, Floats

CONVOLUTIONS: Final = ("Conv", "ConvTranspose")
# With fewer products for each value that a layer reads or writes, 8 bits save little time, and cause the most error.
_LEAST_REUSE: Final = 50
# With more products, a sum might not fit 32 bits.
_MOST_DEPTH: Final = 1 << 16
_PADDINGS: Final = {b"SAME_UPPER": Padding.SAME_UPPER, b"SAME_LOWER": Padding.SAME_LOWER}

# The attributes that say which values each output is made of.
Window = dict[str, Any]


def after_dropout(nodes: flow.Nodes) -> set[str]:
    """The tensors that differ from sample to sample. The others are made once for a row, and take little time."""
    dropping = (node for node in nodes if any(map(flow.is_keyed, flow.nested([node]))))
    return flow.downstream(nodes, [name for node in dropping for name in node.output], flow.is_measure)


def has_sampled_convolutions(graph: GraphProto) -> bool:
    if any(has_sampled_convolutions(inner) for node in graph.node for _, inner in subgraphs(node.attribute)):
        return True
    read = [node.input[0] for node in graph.node if flow.is_standard(node, *CONVOLUTIONS)]
    return bool(read) and not after_dropout(flow.in_order(graph.node)).isdisjoint(read)


def window_of(node: NodeProto, kernel: list[int]) -> Window | None:
    """That of a convolution or a pool, if the operators can have it."""
    rank, auto = len(kernel), attribute(node, "auto_pad", b"NOTSET")
    window: Window = {name: list(attribute(node, name) or [1] * rank) for name in ("strides", "dilations")}
    pads = attribute(node, "pads") if auto in (b"NOTSET", b"") else None
    window |= {"kernel": kernel, "pads": list(pads or [0] * 2 * rank)}
    is_usual = all(0 <= size <= LARGEST_SETTING for sizes in window.values() for size in sizes)
    # onnxruntime pads a dilated window otherwise than the standard says, and rounds up only if it is given pads.
    is_disputed = (auto in _PADDINGS and max(window["dilations"]) > 1) or (attribute(node, "ceil_mode") and not pads)
    if not 1 <= rank <= 3 or not is_usual or (is_disputed and auto not in (b"NOTSET", b"")):
        return None
    if auto in _PADDINGS and any(stride > size for stride, size in zip(window["strides"], kernel, strict=True)):
        return None
    return window | {"padding": int(_PADDINGS.get(auto, Padding(attribute(node, "ceil_mode", 0))))}


class Rounded(NamedTuple):
    """Weights are `levels * steps[output] * input_scales[input]`, and levels have the weights' shape."""

    levels: NDArray[np.int8]
    steps: Floats
    input_scales: Floats


@dataclass(frozen=True)
class Kernel:
    """A convolution with stored weights. `values` is [groups, outputs, inputs, ...], counted within a group."""

    values: NDArray[Any]
    bias: Floats
    window: Window
    output_padding: list[int] | None

    @staticmethod
    def of(node: NodeProto, weights: Weights, rewrite: Rewrite) -> "Kernel | None":
        given = [weights.get(name) for name in node.input[1:] if name]
        stored = [weight for weight in given if weight]
        if not flow.is_standard(node, *CONVOLUTIONS) or len(stored) < len(given) or not stored[0].size:
            return None
        shape, groups, is_transposed = stored[0].shape, attribute(node, "group", 1), node.op_type == "ConvTranspose"
        if len(shape) < 3 or shape[0] % groups or not (window := window_of(node, list(shape[2:]))):
            return None
        if is_transposed and (window["padding"] or attribute(node, "output_shape")):
            return None
        values = rewrite.values(stored[0]).reshape(groups, -1, *shape[1:])
        values = values.swapaxes(1, 2) if is_transposed else values
        columns = groups * values.shape[1]
        bias = rewrite.values(stored[1]) if stored[1:] else np.zeros(columns, np.float32)
        # The kernels skip a channel of zeros, whose product with such a weight would be NaN.
        if bias.shape != (columns,) or not np.isfinite([values.min(), values.max()]).all():
            return None
        extra = list(attribute(node, "output_padding") or [0] * len(shape[2:])) if is_transposed else None
        return Kernel(values, bias, window, extra)

    @property
    def is_depthwise(self) -> bool:
        return self.values.shape[1:3] == (1, 1) and self.output_padding is None

    @property
    def gains_from_levels(self) -> bool:
        groups, outputs, inputs = self.values.shape[:3]
        phases = 1 if self.output_padding is None else math.prod(self.window["strides"])
        joined = self._joined_groups()
        fits = groups == 1 or (inputs % 2 == 0 and (joined == groups or joined * inputs % DEPTH_RUN == 0))
        reuse = joined * self.values[0].size / (inputs + outputs * phases)
        return bool(fits and reuse >= _LEAST_REUSE and self.values[0, 0].size <= _MOST_DEPTH)

    def rounded(self) -> Rounded:
        """A channel with large values tends to have small weights, so the two split its scale evenly between them.

        Steps are as small as `PAIR_BOUND` allows, so that no processor's sums can saturate.
        """
        values = self.values.reshape(*self.values.shape[:3], -1)
        squares = np.einsum("goit,goit->goi", values, values)
        shares = squares / np.maximum(squares.sum(axis=2, keepdims=True), LEAST_REACH)
        used = shares.sum(axis=1, dtype=np.float64)
        # Coarse scales are the same on every machine, whatever the order of the sums.
        with np.errstate(divide="ignore"):
            scales = np.float32(2 ** (np.rint(np.log2(used / max(used.max(), 1e-300))) / 4))
        even = values * np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)[:, None, :, None]
        pairs = even[:, :, :-1:2] + even[:, :, 1::2]
        ends = (end for each in (even, pairs) for end in (each.max((2, 3), initial=0), -each.min((2, 3), initial=0)))
        # Rounding may add half a step to each weight of a pair.
        steps = np.maximum(np.max(list(ends), axis=0), LEAST_REACH) / np.float32(PAIR_BOUND - 1)
        even /= steps[:, :, None, None]
        return Rounded(
            np.rint(even, out=even).astype(np.int8).reshape(self.values.shape), steps.ravel(), scales.ravel()
        )

    def as_panels(self) -> tuple[NDArray[Any], Window]:
        """The weights as an operator's `panels`, with its attributes."""
        if self.is_depthwise:
            by_channel = _padded(self.values.reshape(len(self.values), -1), 0, PANEL_COLUMNS)
            return by_channel.reshape(-1, PANEL_COLUMNS, by_channel.shape[1]).swapaxes(1, 2), self.window
        values, window = self._with_wide_groups()._by_phase()
        runs = DEPTH_RUN if values.dtype == np.int8 else 1
        values = _padded(_padded(values, 2, PANEL_COLUMNS), 3, runs)
        phases, groups, outputs, inputs, taps = values.shape
        if runs > 1:
            # A run moves as one word, which is four times as fast.
            values = np.ascontiguousarray(values.swapaxes(3, 4)).view(np.int32).swapaxes(3, 4)
        split = values.reshape(phases, groups, outputs // PANEL_COLUMNS, PANEL_COLUMNS, inputs // runs, taps)
        panels = np.ascontiguousarray(split.swapaxes(3, 5))
        return panels[..., None].view(np.int8) if runs > 1 else panels, window | {"groups": groups}

    def column_sums(self) -> NDArray[np.int32]:
        values = self._by_phase()[0]
        return np.reshape(values.sum(axis=(3, 4), dtype=np.int32), (len(values), -1))

    def _joined_groups(self) -> int:
        """How many groups run as one, with zeros between them: those that one panel can hold."""
        groups, outputs = self.values.shape[:2]
        return max((count for count in range(1, PANEL_COLUMNS // outputs + 1) if groups % count == 0), default=1)

    def _with_wide_groups(self) -> "Kernel":
        if (count := self._joined_groups()) == 1:
            return self
        groups, outputs, inputs, *kernel = self.values.shape
        wide = np.zeros((groups // count, count, outputs, count, inputs, *kernel), self.values.dtype)
        for place in range(count):
            wide[:, place, :, place] = self.values[place::count]
        return replace(self, values=wide.reshape(-1, count * outputs, count * inputs, *kernel))

    def _by_phase(self) -> tuple[NDArray[Any], Window]:
        """[phases, groups, outputs, inputs, taps], and the window.

        A transposed convolution of stride s is s plain ones, which give every s-th output. Its output `q * s + phase`
        is the sum over j of the input `q - j` times the weight `j * s + phase`.
        """
        lead, window = self.values.shape[:3], self.window
        if self.output_padding is None:
            return self.values.reshape(1, *lead, -1), window
        strides, rank = window["strides"], len(self.output_padding)
        reaches = [(size - 1) * gap + 1 for size, gap in zip(window["kernel"], window["dilations"], strict=True)]
        taps = [-(-reach // stride) for reach, stride in zip(reaches, strides, strict=True)]
        spread = np.zeros((*lead, *np.multiply(taps, strides)), self.values.dtype)
        places = [slice(0, reach, gap) for reach, gap in zip(reaches, window["dilations"], strict=True)]
        spread[:, :, :, *places] = self.values
        split = spread.reshape(*lead, *np.column_stack([taps, strides]).ravel())
        tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
        values = np.flip(split, tuple(tap_axes)).transpose(*phase_axes, 0, 1, 2, *tap_axes)
        before = np.subtract(taps, 1)
        surplus = np.multiply(taps, strides) - reaches + window["pads"][rank:] - self.output_padding
        # Where the outputs would end too soon, the window takes further positions.
        further = -(np.minimum(surplus, 0) // strides)
        pads, crops = np.r_[before, before + further], np.r_[window["pads"][:rank], surplus + further * strides]
        plain = {"kernel": taps, "phases": strides, "pads": pads.tolist(), "crops": crops.tolist()}
        return values.reshape(math.prod(strides), *lead, -1), plain


# Says whether a convolution runs in 8 bits.
Rounds = Callable[[NodeProto, Kernel], bool]


def _padded(values: NDArray[Any], axis: int, unit: int) -> NDArray[Any]:
    widths = [(0, -size % unit * (each == axis)) for each, size in enumerate(values.shape)]
    return np.pad(values, widths) if widths[axis][1] else values
