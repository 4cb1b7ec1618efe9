"""PyTorch's dropout layers, with a backward pass that computes the mask again.

Each is a subclass of the layer that it replaces, so code that looks for PyTorch's layers finds the same ones.
"""

from collections.abc import Sequence
from typing import Any, Final, NoReturn

import torch
from onnx import helper
from torch import Tensor, nn
from torch.fx import Proxy

from onnxdrop import ops, schema
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.torch._dropout_op import dropout
from onnxdrop.torch._export import export_dropout, is_exporting

# From here on a rate is 1 as a float32, which the operator does not take.
_DROPS_ALL: Final = 1 - 2**-25


class Replacement(nn.Module):
    """How a layer that stands in for one of PyTorch's meets the tools that read its code."""

    def _as_leaf(self, x: Proxy, *others: Any) -> Any:
        """`torch.fx` must record the call, as for PyTorch's layers, or its graph would be fixed to one mode."""
        tracer: Any = x.tracer
        if tracer.root is self:
            raise ModelError("torch.fx cannot trace this layer alone. Put it in a torch.nn.Sequential.")
        return tracer.create_proxy("call_module", tracer.path_of_module(self), (x, *others), {})

    def __prepare_scriptable__(self) -> NoReturn:
        raise ModelError("onnxdrop's dropout cannot be scripted. Use torch.export, torch.compile or torch.jit.trace.")


class _Layer(Replacement):
    """What the layers share. They differ in their variant, and in the axes that share one draw."""

    p: float
    inplace = False
    variant = "inverted"

    def forward(self, input: Tensor, keys: Tensor | None = None) -> Tensor:
        """`keys`, int64 [R, 4], fixes the masks of R equal parts of axis 0. Otherwise PyTorch draws one key."""
        if isinstance(input, Proxy):
            return self._as_leaf(input) if keys is None else self._as_leaf(input, keys)
        if keys is not None and keys.dtype != torch.int64:
            raise InputError(f"keys must be int64, but is {keys.dtype}.")
        if not _has_kernels(input):
            return self._by_pytorch(input, keys)
        shared_axes = self.axes_shared_in(input) if self.training or is_exporting() else ()
        y = drop(input, self.p, self.training, self.variant, shared_axes, keys)
        return input.copy_(y) if self.overwrites_input() and y is not input else y

    def axes_shared_in(self, x: Tensor) -> Sequence[int]:
        return ()

    def overwrites_input(self) -> bool:
        return self.inplace

    def _by_pytorch(self, x: Tensor, keys: Tensor | None) -> Tensor:
        if keys is not None:
            raise InputError(_no_kernel("keys", x))
        y: Tensor = super().forward(x)
        return y


class Dropout(_Layer, nn.Dropout):
    """A `torch.nn.Dropout` that keeps 32 bytes of keys for the backward pass instead of a mask.

    `variant` is "inverted", "classic" or "alpha". One draw is shared along `shared_axes`: (2, 3) drops the channels of
    images. Both of PyTorch's ONNX exporters write the operator `ai.onnxdrop.Dropout`, inactive in eval mode.
    """

    shared_axes: tuple[int, ...] = ()

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, variant: str = "inverted", shared_axes: Sequence[int] = ()
    ) -> None:
        super().__init__(_checked_rate(p), inplace)
        self.variant = variant
        node = ops.dropout("x", "ratio", "keys", "active", "y", variant=variant, shared_axes=shared_axes)
        self.shared_axes = tuple(helper.get_node_attr_value(node, schema.SHARED_AXES))

    def axes_shared_in(self, x: Tensor) -> Sequence[int]:
        return self.shared_axes

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, variant={self.variant!r}, shared_axes={self.shared_axes}"

    def _by_pytorch(self, x: Tensor, keys: Tensor | None) -> Tensor:
        if self.variant == "classic" or (self.training and (self.variant == "alpha" or self.shared_axes)):
            raise InputError(_no_kernel("a variant or shared_axes", x))
        return super()._by_pytorch(x, keys)


class Dropout1d(_Layer, nn.Dropout1d):
    def axes_shared_in(self, x: Tensor) -> Sequence[int]:
        return channel_axes(x, 1)


class Dropout2d(_Layer, nn.Dropout2d):
    def axes_shared_in(self, x: Tensor) -> Sequence[int]:
        return channel_axes(x)


class Dropout3d(_Layer, nn.Dropout3d):
    def axes_shared_in(self, x: Tensor) -> Sequence[int]:
        return channel_axes(x, 3)


class AlphaDropout(_Layer, nn.AlphaDropout):
    variant = "alpha"

    def overwrites_input(self) -> bool:
        """PyTorch's alpha layers take `inplace`, and ignore it."""
        return False


class FeatureAlphaDropout(_Layer, nn.FeatureAlphaDropout):
    variant = "alpha"
    overwrites_input = AlphaDropout.overwrites_input

    def axes_shared_in(self, x: Tensor) -> Sequence[int]:
        return channel_axes(x)


def channel_axes(x: Tensor, dimensions: int | None = None) -> Sequence[int]:
    """The axes within a channel, as PyTorch reads them.

    Its 1d and 3d forms take an input without a batch if the rank is not theirs. The others always expect a batch.
    """
    if (dimensions == 1 and x.dim() not in (2, 3)) or (dimensions is None and x.dim() < 2):
        expected = "[batch, channels, ...]" if dimensions is None else "[batch, channels, length] or [channels, length]"
        raise InputError(f"dropout of channels expects {expected}, but got the shape {list(x.shape)}.")
    has_batch = dimensions is None or x.dim() == dimensions + 2
    return range(2 if has_batch else 1, x.dim())


def drop(
    x: Tensor,
    p: float,
    training: bool,
    variant: str = "inverted",
    shared_axes: Sequence[int] = (),
    keys: Tensor | None = None,
) -> Tensor:
    """Dropout as a function. It returns `x` itself where nothing would change, and then draws no key."""
    p, is_exported = _checked_rate(p), is_exporting()
    changes_x = p > 0 and (training or variant == "classic")
    if p >= _DROPS_ALL:
        if is_exported and not changes_x:
            raise ModelError("a dropout with p=1 cannot be exported switched off. Lower p, or remove the layer.")
        return x * 0 if changes_x else x
    if is_exported and x.is_floating_point():
        return export_dropout(x, keys, p, training, variant, shared_axes)
    if not changes_x:
        return x
    if keys is None:
        return _with_drawn_key(x, p, training, variant, list(shared_axes))
    y: Tensor = dropout(x, keys, p, training, variant, list(shared_axes), False)
    return y


def _with_drawn_key(x: Tensor, p: float, training: bool, variant: str, shared_axes: list[int]) -> Tensor:
    """No caller knows this key, so the mask may follow whichever order of the elements is quickest."""
    # The classic variant only scales in eval mode, and so must leave the generator alone.
    keys = torch.randint(2**62, (1, 4), device=x.device) if training else x.new_zeros(1, 4, dtype=torch.int64)
    if x.is_contiguous():
        y: Tensor = dropout(x, keys, p, training, variant, shared_axes or None, False)
        return y
    if not all(-x.dim() <= axis < x.dim() for axis in shared_axes):
        raise InputError(f"shared_axes is {shared_axes}, but the tensor has the shape {list(x.shape)}.")
    order = _memory_order(torch.empty_like(x))
    places = [order.index(axis) for axis in range(x.dim())]
    axes = [places[axis] for axis in shared_axes]
    permuted: Tensor = dropout(x.permute(order), keys, p, training, variant, axes or None, False)
    return permuted.permute(places)


def _memory_order(x: Tensor) -> list[int]:
    """The axes, outermost first. `torch.compile` cannot follow `sorted` where strides are symbols."""
    order: list[int] = []
    for axis in range(x.dim()):
        order.insert(len([other for other in order if x.stride(other) >= x.stride(axis)]), axis)
    return order


def _has_kernels(x: Tensor) -> bool:
    return (x.is_cpu or x.is_cuda or x.is_meta) and x.layout == torch.strided and not x.is_nested


def _no_kernel(option: str, x: Tensor) -> str:
    kind = "nested" if x.is_nested else str(x.layout)
    return f"with {option}, dropout needs a dense tensor on the CPU or on CUDA, but got a {kind} one on {x.device}."


def _checked_rate(p: Any) -> float:
    if not (isinstance(p, (float, int)) or hasattr(p, "__float__")) or not 0 <= p <= 1:
        raise OptionError(f"p must be from 0 to 1, but is {p!r}.")
    return float(p)
